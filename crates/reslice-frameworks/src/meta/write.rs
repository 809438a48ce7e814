//! Describing a release's files for another number of ranks.

use reslice_core::{
    Checkpoint, Error, Notes, Output, OutputFile, Result, Setting, SideFile, Tensor, Value, message,
};
use reslice_layout::cut::Cut;
use reslice_torch_zip::describe;

use super::files::{PARAMS, Shape, file_name};
use super::{EMBEDDING, NAME, cut, is_release, preset};
use crate::common::support::carry;
use crate::common::tensor_parallel::config::Config;
use crate::common::tensor_parallel::{self, ParallelSizes};
use crate::{PresetOptions, WriteOptions, Writer};

/// The vocabularies of Llama 1, Llama 2 and Code Llama, whose loader cuts the embedding by column.
const EARLY_VOCABULARIES: [u64; 2] = [32_000, 32_016];
/// Llama 3's loader cuts it by token.
const LLAMA_3_VOCABULARY: u64 = 128_256;
/// The one earlier model that has a `rope_theta`.
const CODE_LLAMA_THETA: f64 = 1_000_000.0;

pub(super) const WRITER: Writer = tensor_parallel::writer(NAME, convert, reshard);

fn convert(checkpoint: &Checkpoint, options: &WriteOptions, _: &Notes) -> Result<Output> {
    write(checkpoint, 1, options)
}

fn reshard(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let ParallelSizes { tp, pp } =
        ParallelSizes::requested(options, &checkpoint.extras.training, NAME)?;
    if pp != 1 {
        return Err(Error::invalid(message!(
            "Meta's files have no stages, so {} cannot be {pp}",
            Setting::Pp
        )));
    }
    if !is_release(checkpoint) {
        tensor_parallel::lose_run(checkpoint, &[], "Meta's files hold only weights", notes);
    }
    write(checkpoint, tp, options)
}

fn write(checkpoint: &Checkpoint, tp: u32, options: &WriteOptions) -> Result<Output> {
    let training = &checkpoint.extras.training;
    let folders = PresetOptions {
        assets: options.assets.clone(),
        ..PresetOptions::default()
    };
    let config = match Config::find(PARAMS, checkpoint, &folders)? {
        Some(config) if preset::is_implied(checkpoint) => config,
        _ => {
            return Err(Error::invalid(message!(
                "Meta's files need names such as layers.0.attention.wq.weight, and a params.json beside the source or \
                 in {}",
                Setting::Assets
            )));
        }
    };
    let Shape {
        heads, kv_heads, ..
    } = Shape::of(&config)?;
    if heads % u64::from(tp) != 0 || kv_heads % u64::from(tp) != 0 {
        return Err(Error::invalid(message!(
            "{} does not divide {heads} heads and {kv_heads} key heads",
            Setting::Tp.to(tp)
        )));
    }
    let known_dim =
        tensor_parallel::own_placement(training, NAME).and_then(|source| source.embedding_dim);
    // A tensor that was read from several ranks without a cut is known to be a copy.
    let may_copy = tp == 1 || ParallelSizes::of_source(training, NAME).tp > 1;
    let cut_of = |name: &str, tensor: &Tensor| {
        if let Some(cut) = options.rules.cut_for_writing(name, tensor.ndim(), tp)? {
            return Ok(cut);
        }
        let embedding_dim = match known_dim {
            None if name == EMBEDDING && tp > 1 => dim_by_generation(tensor, &config)?,
            known => known.unwrap_or(0),
        };
        match cut(name, tp, embedding_dim) {
            Some(cut) => Ok(cut),
            None if may_copy => Ok(Cut::whole(tp)),
            None => Err(tensor_parallel::unknown_cut(name)),
        }
    };
    let params = tensor_parallel::params(checkpoint, options, cut_of)?;
    if params.iter().any(|param| !param.state.is_empty()) {
        return Err(tensor_parallel::cannot_carry(
            "the optimizer, for which Meta's files have no place",
        ));
    }
    let mut output = Output::default();
    for rank in 0..tp {
        let segments = describe(&Value::dict(tensor_parallel::model_of_rank(&params, rank)?))?;
        output
            .files
            .push(OutputFile::new(file_name(rank), segments).of_rank(rank));
    }
    for file in checkpoint
        .extras
        .side_files
        .iter()
        .filter(|file| is_release(checkpoint) && file.path != PARAMS)
    {
        output.files.push(carry(file)?);
    }
    output.files.push(params_file(config, checkpoint)?.marker());
    Ok(output)
}

/// A copy of `params.json`, unless an edit has changed the vocabulary that it gives.
fn params_file(mut config: Config, checkpoint: &Checkpoint) -> Result<OutputFile> {
    let rows = checkpoint
        .get(EMBEDDING)
        .and_then(|embedding| embedding.tensor.shape().first().copied());
    match rows.zip(config.count("vocab_size")) {
        Some((rows, stated)) if rows != stated => {
            config.json["vocab_size"] = rows.into();
            Ok(OutputFile::literal(PARAMS, format!("{:#}\n", config.json)))
        }
        _ => carry(&SideFile {
            path: PARAMS.into(),
            location: config.file,
        }),
    }
}

/// A source of one rank does not show how its loader cuts the embedding, but it shows the model's generation.
///
/// The vocabulary may have grown in training. Then `params.json` tells: Llama 3's code needs a `vocab_size` there, where
/// earlier releases have -1, and Llama 1 and 2 have no `rope_theta`.
fn dim_by_generation(embedding: &Tensor, params: &Config) -> Result<usize> {
    let rows = embedding.shape().first().copied().unwrap_or(0);
    let theta = params.get("rope_theta").and_then(|theta| theta.as_f64());
    if EARLY_VOCABULARIES.contains(&rows) || params.count("vocab_size").is_none() {
        return Ok(1);
    }
    if rows == LLAMA_3_VOCABULARY || theta.is_some_and(|theta| theta != CODE_LLAMA_THETA) {
        return Ok(0);
    }
    Err(Error::invalid(format!(
        "{} does not show how this model's loader cuts {EMBEDDING}; give a [[split]] rule for it, with dim = 0 for \
         Llama 3's code, or dim = 1 for earlier code",
        params.file
    )))
}
