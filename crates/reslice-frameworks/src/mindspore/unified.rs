//! Unified folders: whole tensors in a few parts, which MindSpore cuts again as it loads them.

use std::collections::{BTreeMap, HashSet};

use reslice_conventions::mindspore::{self as convention, COUNTERS, GRADIENTS, is_gradient};
use reslice_core::{
    Checkpoint, Entry, Error, Location, Notes, Optional, Output, OutputFile, Result, Setting,
    State, Tensor, message,
};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};
use serde_json::{Map, Value, json};

use super::contents::Contents;
use super::names::Format;
use super::origin::Origin;
use super::roles;
use super::write::{Encoder, SAFETENSORS};
use crate::common::support::read_number;
use crate::common::support::some_of;
use crate::common::support::{in_parallel, read_json};
use crate::{Audit, Framework, ReadOptions, WriteOptions, Writer};

const NAME: &str = "mindspore-unified";
const MAP: &str = "param_name_map.json";
/// Holds what no strategy lists. It is not in the map.
const HYPER: &str = "hyper_param.safetensors";
/// MindSpore's own size for a part.
const PART_SIZE: u64 = 3 << 30;

pub(super) struct Unified;

impl Family for Unified {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, _: &Selection) -> Result<Option<Found>> {
        let is_mine = [MAP, HYPER, "part0.safetensors"]
            .iter()
            .any(|name| folder.has_file(name));
        Ok(is_mine.then(|| Save::new(NAME, &folder.location, folder.location.clone()).into()))
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        Ok((file.name() == MAP).then(|| Save::new(NAME, &file.parent(), file.parent())))
    }

    fn check(&self, save: &Save, _: Need) -> Vec<Error> {
        match parts(&save.path) {
            Ok(parts) => in_parallel(&parts, Part::open)
                .into_iter()
                .filter_map(Result::err)
                .collect(),
            Err(problem) => vec![problem],
        }
    }
}

impl Framework for Unified {
    fn file_patterns(&self) -> &'static [&'static str] {
        &[r"(part\d+|hyper_param)\.safetensors|param_name_map\.json"]
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        if options.strategy.is_some() || options.stage.is_some() || !options.source_files.is_empty()
        {
            return Err(Error::invalid(message!(
                "{} holds whole tensors, so {}, {} and {} do not apply; {} cuts it",
                &save.path,
                Setting::Strategy,
                Setting::Stage,
                Setting::SourceFiles,
                Setting::ToStrategy
            )));
        }
        let mut checkpoint = Checkpoint::default();
        let Gathered {
            tensors,
            texts,
            unlisted,
            gradients,
        } = gather(&parts(&save.path)?)?;
        checkpoint.extras.metadata = texts;
        if options.state != State::Model && !gradients.is_empty() {
            notes.warn(format!(
                "left out, as {HYPER} has only rank 0's pieces of them: {}",
                some_of(&gradients)
            ));
        }
        checkpoint.extras.training = convention::read_training(|counter| {
            match tensors.iter().find(|(name, _)| name == counter) {
                Some((_, tensor)) => read_number(tensor),
                None => Ok(None),
            }
        })?;
        checkpoint.entries = roles::entries(tensors, options.state, |_| false);
        checkpoint.extras.format = NAME;
        checkpoint.extras.step = save.step;
        checkpoint.extras.asset_folders = vec![save.path.clone()];
        let origin = Origin {
            unlisted: Some(unlisted),
            ..Origin::default()
        };
        checkpoint.extras.training.remainder = origin.into_remainder();
        Ok(checkpoint)
    }

    fn audit(&self, save: &Save) -> Audit {
        // A map that is absent or damaged is what `check` reports.
        let parts = match parts(&save.path).optional() {
            Ok(parts) => parts.unwrap_or_default(),
            Err(problem) => {
                return Audit {
                    problems: vec![problem],
                    ..Audit::default()
                };
            }
        };
        let files: Vec<_> = parts.into_iter().map(|part| part.file).collect();
        Audit::of_files(&files, Contents::checksums)
    }

    fn reshards_to(&self, _: &Save) -> Option<&'static str> {
        Some(SAFETENSORS.name)
    }

    fn preferred_formats(&self) -> &'static [&'static str] {
        &[super::NAME]
    }

    fn writers(&self) -> &'static [Writer] {
        const WRITER: Writer = Writer {
            default_state: State::All,
            convert: Some(describe),
            settings: &[Setting::MaxShardSize],
            is_flat: true,
            ..Writer::named(NAME)
        };
        &[WRITER]
    }
}

/// What the parts of a folder hold together.
#[derive(Default)]
struct Gathered {
    tensors: Vec<(String, Tensor)>,
    texts: BTreeMap<String, String>,
    /// The names of the tensors that come from [`HYPER`].
    unlisted: HashSet<String>,
    /// The gradients in [`HYPER`], which are left out.
    gradients: Vec<String>,
}

/// The map decides among copies. A tensor that it does not name at all is taken from the first part that has it.
fn gather(parts: &[Part]) -> Result<Gathered> {
    let mapped: HashSet<&String> = parts
        .iter()
        .filter_map(|part| part.names.as_ref())
        .flatten()
        .collect();
    let mut unmapped = HashSet::new();
    let mut gathered = Gathered::default();
    for (part, opened) in parts.iter().zip(in_parallel(parts, Part::open)) {
        let mut contents = match (opened, &part.names) {
            (Ok(contents), _) => contents,
            (Err(fault), None) => return Err(fault),
            (Err(fault), Some(names)) => {
                // A lost or damaged part fails only the tensors in it, but a store that is down fails all.
                let fault = fault.unless_outage()?;
                let refused = Tensor::refused(reslice_core::DType::F32, Vec::new(), fault);
                gathered
                    .tensors
                    .extend(names.iter().map(|name| (name.clone(), refused.clone())));
                continue;
            }
        };
        let own: HashSet<&String> = part.names.iter().flatten().collect();
        for (name, tensor) in contents.tensors {
            if !own.contains(&name) && (mapped.contains(&name) || !unmapped.insert(name.clone())) {
                continue;
            }
            if part.names.is_none() {
                if is_gradient(&name) {
                    gathered.gradients.push(name);
                    continue;
                }
                gathered.unlisted.insert(name.clone());
            }
            gathered.tensors.push((name, tensor));
        }
        gathered.texts.append(&mut contents.texts);
    }
    Ok(gathered)
}

struct Part {
    file: Location,
    /// What the map puts in it. `None` for [`HYPER`].
    names: Option<Vec<String>>,
}

impl Part {
    fn open(&self) -> Result<Contents> {
        let contents = Contents::open(&self.file)?;
        let Some(names) = &self.names else {
            return Ok(contents);
        };
        let held: HashSet<&String> = contents.tensors.iter().map(|(name, _)| name).collect();
        match names.iter().find(|name| !held.contains(name)) {
            Some(name) => Err(Error::damaged(
                &self.file,
                format!("it lacks {name}, which {MAP} puts there"),
            )),
            None => Ok(contents),
        }
    }
}

/// The parts in the order of their numbers, and then [`HYPER`] if it is there.
fn parts(folder: &Location) -> Result<Vec<Part>> {
    let file = folder.join(MAP);
    let json: Map<String, Value> = read_json(&file)?;
    // Older releases wrote the inner map alone.
    let map = json
        .get("weight_map")
        .and_then(Value::as_object)
        .unwrap_or(&json);
    let mut names_in: BTreeMap<(usize, &str), Vec<String>> = BTreeMap::new();
    for (name, part) in map {
        let part = part.as_str().ok_or_else(|| {
            Error::damaged(&file, format!("{name} is not mapped to a file's name"))
        })?;
        names_in
            .entry((part.len(), part))
            .or_default()
            .push(name.clone());
    }
    let part = |((_, part), names)| {
        Ok(Part {
            file: folder.inside(part)?,
            names: Some(names),
        })
    };
    let mut parts = names_in.into_iter().map(part).collect::<Result<Vec<_>>>()?;
    if folder.join(HYPER).is_file()? {
        parts.push(Part {
            file: folder.join(HYPER),
            names: None,
        });
    }
    Ok(parts)
}

fn describe(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    if let Some(stage) = options.stage {
        notes.warn(format!(
            "{MAP} will list only the tensors of stage {stage}, and no other stage can add to it"
        ));
    }
    let unlisted = Origin::of(&checkpoint.extras.training.remainder).unlisted;
    let is_hyper = |name: &str| match &unlisted {
        Some(unlisted) => unlisted.contains(name),
        None => COUNTERS.contains(&name),
    };
    let kept = checkpoint
        .entries
        .iter()
        .filter(|entry| !is_gradient(&entry.name));
    let (hyper, listed): (Vec<_>, Vec<_>) = kept
        .map(|Entry { name, tensor, .. }| (name.as_str(), tensor.clone()))
        .partition(|(name, _)| is_hyper(name));
    if hyper.is_empty() && listed.is_empty() {
        return Err(Error::invalid(format!(
            "a unified folder leaves out {GRADIENTS}, and there is nothing else"
        )));
    }
    let limit = options.max_shard_size.unwrap_or(PART_SIZE);
    let mut filled = 0u64;
    let mut total = 0u64;
    let mut parts: Vec<Vec<(&str, Tensor)>> = Vec::new();
    for (name, tensor) in listed {
        filled = filled.saturating_add(tensor.byte_len());
        total = total.saturating_add(tensor.byte_len());
        match parts.last_mut() {
            Some(part) if filled <= limit => part.push((name, tensor)),
            _ => {
                filled = tensor.byte_len();
                parts.push(vec![(name, tensor)]);
            }
        }
    }
    let mut encoder = Encoder::new(checkpoint, Format::Safetensors);
    let mut files = Vec::new();
    let mut map = Map::new();
    for (number, tensors) in parts.iter().enumerate() {
        let path = format!("part{number}.safetensors");
        map.extend(
            tensors
                .iter()
                .map(|(name, _)| (name.to_string(), json!(path))),
        );
        files.push(OutputFile::new(path, encoder.segments(tensors)?));
    }
    if !hyper.is_empty() {
        files.push(OutputFile::new(HYPER, encoder.segments(&hyper)?));
    }
    let map = json!({"metadata": {"total_size": total}, "weight_map": map});
    files.push(OutputFile::literal(MAP, format!("{map:#}\n")).marker());
    Ok(Output { files })
}
