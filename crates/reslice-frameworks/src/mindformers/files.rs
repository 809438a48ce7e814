//! The files of one save, with their headers read.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use reslice_conventions::mindformers::{FileName, METADATA_FILE};
use reslice_core::{Error, Location, Result, State, Tensor};
use reslice_discovery::Folder;
use reslice_safetensors::Header;

use super::metadata::Metadata;
use crate::common::support::in_parallel;

pub(super) struct Files {
    pub(super) metadata: Metadata,
    /// Those that are there and those that the metadata names, by name.
    pub(super) by_name: BTreeMap<String, File>,
}

pub(super) struct File {
    pub(super) name: FileName,
    /// Its tensors, or why it cannot be read. That matters only to a job that needs one of them.
    pub(super) tensors: Result<HashMap<String, Tensor>>,
}

impl Files {
    /// Opens the model's files, and the optimizer's if `state` may want them.
    pub(super) fn open(save: &Location, state: State) -> Result<Self> {
        let folder = Folder::list(save)?;
        let metadata = read_metadata(&folder)?;
        let mut names: BTreeSet<&str> = folder.files().collect();
        names.extend(metadata.holders().map(|holder| holder.file_name.as_str()));
        let mut wanted: Vec<(&str, FileName)> = names
            .into_iter()
            .filter_map(|text| Some((text, FileName::parse(text)?)))
            .collect();
        wanted.retain(|(_, name)| state != State::Model || !name.is_optimizer);
        if wanted.iter().all(|(_, name)| name.is_optimizer) {
            let lack = format!("{save} has no file of the model");
            return Err(Error::incomplete(lack));
        }

        let opened = in_parallel(&wanted, |(text, _)| read_header(&folder, text));
        let mut by_name = BTreeMap::new();
        for ((text, name), tensors) in wanted.into_iter().zip(opened) {
            match tensors {
                Err(why) if why.is_transient() => return Err(why),
                tensors => by_name.insert(text.to_owned(), File { name, tensors }),
            };
        }
        Ok(Self { metadata, by_name })
    }

    /// The tensor `name` in `file`. `None` if the file is sound and lacks it.
    pub(super) fn tensor(&self, file: &str, name: &str) -> Option<Result<Tensor>> {
        match &self.by_name.get(file)?.tensors {
            Ok(tensors) => tensors.get(name).cloned().map(Ok),
            Err(why) => Some(Err(why.clone())),
        }
    }
}

/// Only a save with one file of each kind can do without its metadata.
pub(super) fn read_metadata(folder: &Folder) -> Result<Metadata> {
    if folder.has_file(METADATA_FILE) {
        return Metadata::read(&folder.location.join(METADATA_FILE));
    }
    let names: Vec<FileName> = folder.files().filter_map(FileName::parse).collect();
    let optimizer_files = names.iter().filter(|name| name.is_optimizer).count();
    let model_files = names.len() - optimizer_files;
    if optimizer_files > 1 || model_files > 1 || names.iter().any(|name| name.count > 1) {
        return Err(Error::incomplete(format!(
            "{} has no {METADATA_FILE}, which says how its ranks' files fit together",
            folder.location
        )));
    }
    Ok(Metadata::default())
}

fn read_header(folder: &Folder, name: &str) -> Result<HashMap<String, Tensor>> {
    if !folder.has_file(name) {
        return Err(Error::incomplete(format!(
            "{} lacks {name}, which {METADATA_FILE} names",
            folder.location
        )));
    }
    let header = Header::open(folder.location.join(name).open()?)?;
    Ok(header.tensors.into_iter().collect())
}
