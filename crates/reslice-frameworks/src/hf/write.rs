//! The writer `hf`: a folder that `from_pretrained` loads.

use std::collections::{BTreeMap, HashMap};

use reslice_conventions::diffusers;
use reslice_core::{Checkpoint, Entry, Notes, Output, OutputFile, Result, Setting, message};
use reslice_models::{Form, quantization};

use super::assets::{Assets, CONFIG};
use super::config::{Config, main_dtype, with_dtype};
use super::{agreement, end_token, names};
use crate::common::segments::{safetensors_segments, torch_segments};
use crate::{WriteOptions, Writer};

pub(super) const WRITER: Writer = Writer {
    convert: Some(describe),
    settings: &[Setting::MaxShardSize],
    wants_hf_names: true,
    form: Some(Form::Published),
    ..Writer::named("hf")
};

const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;

fn describe(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    if options.weights_only {
        checkpoint.check_names()?;
        return Ok(Output {
            files: weight_files(&checkpoint.entries, false, options)?,
        });
    }
    let assets = Assets::find(checkpoint, options.assets.as_ref(), options.source.as_ref())?;
    let mut checkpoint = names::unwrapped(checkpoint)?;
    let expected = assets.expected_names(notes)?;
    let expected = expected.map(|names| quantization::names_like(&checkpoint, names));
    names::check(&checkpoint, expected.as_deref())?;
    let mut config = assets.config(&checkpoint, notes)?;
    names::check_wrappers(&checkpoint, config.as_ref(), expected.as_deref(), notes)?;
    match &mut config {
        Some(config) => agreement::check_and_adjust(
            &mut checkpoint,
            config,
            expected.as_deref(),
            options,
            notes,
        )?,
        None => notes.warn(message!(
            "found no config.json, which from_pretrained needs; give its folder with {}",
            Setting::Assets
        )),
    }
    let is_diffusers = config.as_ref().is_some_and(Config::is_diffusers);
    let mut files = weight_files(&checkpoint.entries, is_diffusers, options)?;
    files.extend(assets.companions(config.as_ref(), notes)?);
    if let Some(mut config) = config {
        end_token::add_to_config(&assets, &mut config, &mut files, notes)?;
        files.push(config_file(config, &checkpoint, &files)?);
    }
    Ok(Output { files })
}

/// The config, with the settings that describe the files.
fn config_file(
    mut config: Config,
    checkpoint: &Checkpoint,
    files: &[OutputFile],
) -> Result<OutputFile> {
    // `from_pretrained` loads the file that this key names, and no other (`modeling_utils.py`, transformers 5.27).
    const EXPLICIT_FILE: &str = "transformers_weights";
    if config.json[EXPLICIT_FILE].is_string()
        && let Some(weights) = files.iter().find(|file| file.is_marker).or(files.first())
    {
        config.set(&[EXPLICIT_FILE], &weights.path.as_str().into())?;
    }
    // transformers 5 casts the weights to the config's dtype, whatever the files hold.
    let text = match main_dtype(checkpoint) {
        Some(dtype) => with_dtype(&config.text, dtype),
        None => config.text,
    };
    Ok(OutputFile::literal(CONFIG, text))
}

fn weight_files(
    entries: &[Entry],
    is_diffusers: bool,
    options: &WriteOptions,
) -> Result<Vec<OutputFile>> {
    // `save_pretrained` names them so (`modeling_utils.py`, transformers 5.27).
    let (stem, extension) = if options.bin_shards {
        ("pytorch_model", "bin")
    } else {
        ("model", "safetensors")
    };
    let stem = if is_diffusers {
        diffusers::WEIGHTS_STEM
    } else {
        stem
    };
    let shards = shards(
        entries,
        options.max_shard_size.unwrap_or(DEFAULT_SHARD_BYTES),
        options.bin_shards,
    );
    let mut files = Vec::new();
    let mut weight_map = BTreeMap::new();
    for (index, shard) in shards.iter().enumerate() {
        let path = match shards.len() {
            1 => format!("{stem}.{extension}"),
            count => format!("{stem}-{:05}-of-{count:05}.{extension}", index + 1),
        };
        let entries = shard.entries.iter().copied();
        weight_map.extend(entries.clone().map(|entry| (&entry.name, path.clone())));
        let segments = if options.bin_shards {
            torch_segments(entries)
        } else {
            safetensors_segments(entries, &BTreeMap::new())
        };
        files.push(OutputFile::new(path, segments?));
    }
    if shards.len() > 1 {
        let total_size = shards
            .iter()
            .map(|shard| shard.bytes)
            .fold(0, u64::saturating_add);
        let index = serde_json::json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
        files.push(
            OutputFile::literal(
                format!("{stem}.{extension}.index.json"),
                format!("{index:#}\n"),
            )
            .marker(),
        );
    }
    Ok(files)
}

#[derive(Default)]
struct Shard<'a> {
    entries: Vec<&'a Entry>,
    bytes: u64,
}

/// Fills shards in order, and never splits a tensor. One over the limit gets a shard of its own without ending the
/// open one: with a limit of 5, sizes 2, 9, 3, 1 give [2, 3], [9], [1]. That is as many as `save_pretrained` makes.
fn shards(entries: &[Entry], limit: u64, can_share: bool) -> Vec<Shard<'_>> {
    let mut shards: Vec<Shard<'_>> = Vec::new();
    let mut open: Option<usize> = None;
    let mut shard_of_tensor = HashMap::<usize, usize>::new();
    for entry in entries {
        if can_share && let Some(&index) = shard_of_tensor.get(&entry.tensor.identity()) {
            shards[index].entries.push(entry);
            continue;
        }
        let bytes = entry.tensor.byte_len();
        let index = match open {
            Some(open) if bytes <= limit - shards[open].bytes => open,
            _ => {
                shards.push(Shard::default());
                shards.len() - 1
            }
        };
        if bytes <= limit {
            open = Some(index);
        }
        shards[index].entries.push(entry);
        shards[index].bytes += bytes;
        shard_of_tensor.insert(entry.tensor.identity(), index);
    }
    shards
}

#[cfg(test)]
mod tests {
    use reslice_core::{DType, Role, Tensor};

    use super::*;

    #[test]
    fn shards_fill_in_order_and_tied_weights_stay_together() {
        let entry = |bytes: u64| {
            Entry::new(
                "",
                Tensor::zeros(DType::U8, vec![bytes]).unwrap(),
                Role::Weight,
            )
        };
        let mut entries = [2, 9, 3, 1].map(entry).to_vec();
        entries.push(entries[0].clone());
        let sizes = |can_share| -> Vec<Vec<u64>> {
            let sizes = |shard: &Shard<'_>| {
                shard
                    .entries
                    .iter()
                    .map(|entry| entry.tensor.byte_len())
                    .collect()
            };
            shards(&entries, 5, can_share).iter().map(sizes).collect()
        };
        assert_eq!(sizes(false), [vec![2, 3], vec![9], vec![1, 2]]);
        assert_eq!(sizes(true), [vec![2, 3, 2], vec![9], vec![1]]);
    }
}
