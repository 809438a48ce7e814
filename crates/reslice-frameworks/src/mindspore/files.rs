//! The files of one save, by rank.

use std::collections::{BTreeMap, BTreeSet};

use reslice_core::{Error, Location, Rank, Result};
use reslice_discovery::{Folder, Save};

use super::find::{self, part_of, patterns, rank_folders};
use super::names::{FileName, folder_rank};

/// The files of one save.
pub(super) struct Files {
    pub(super) root: Location,
    tag: String,
    /// A rank has several if stages were written apart. Outside rank folders, there is only rank 0.
    pub(super) by_rank: BTreeMap<Rank, Vec<Location>>,
    /// The ranks that have a folder, with a file of this save or without.
    pub(super) folders: BTreeSet<Rank>,
}

impl Files {
    pub(super) fn of(save: &Save) -> Result<Self> {
        let mut files = Self {
            root: save.root.clone(),
            tag: save.tag.clone(),
            by_rank: BTreeMap::new(),
            folders: BTreeSet::new(),
        };
        if save.path.parent().canonical().path() == save.root.canonical().path() {
            files.by_rank.insert(0, save.files.clone());
            return Ok(files);
        }
        files.folders = rank_folders(&Folder::list(&save.root)?)
            .into_keys()
            .collect();
        for file in &save.files {
            files
                .by_rank
                .entry(folder_rank(&file.parent().name()).unwrap_or(0))
                .or_default()
                .push(file.clone());
        }
        Ok(files)
    }

    /// The files of all ranks, if `save` was found within one rank's folder.
    pub(super) fn of_whole_step(save: &Save) -> Result<Self> {
        let files = Self::of(save)?;
        if !files.folders.is_empty() {
            return Ok(files);
        }
        let Some(rank) = folder_rank(&save.root.name()) else {
            return Ok(files);
        };
        let root = Folder::list(&save.root.parent())?;
        match find::save_with(&root, rank, &save.path.name())? {
            Some(whole) => Self::of(&whole),
            None => Ok(Self {
                by_rank: BTreeMap::from([(rank, save.files.clone())]),
                ..files
            }),
        }
    }

    /// Puts `given` in the place of those ranks' files. If the source is one of them, they are all that there is.
    pub(super) fn with_given(save: &Save, given: &[(Rank, Location)]) -> Result<Self> {
        let source = save.path.canonical();
        let mut files = Self::of(save)?;
        if files.folders.is_empty()
            && given
                .iter()
                .any(|(_, file)| file.canonical().path() == source.path())
        {
            files.by_rank.clear();
        } else {
            files = Self::of_whole_step(save)?;
        }
        files
            .by_rank
            .retain(|rank, _| given.iter().all(|(other, _)| other != rank));
        for (rank, file) in given {
            file.open()?;
            files.by_rank.entry(*rank).or_default().push(file.clone());
        }
        let placed =
            |file: &Location| Some((FileName::parse(&file.name())?.position?, file.clone()));
        let positions: BTreeMap<_, _> = files
            .by_rank
            .values()
            .flatten()
            .filter_map(placed)
            .collect();
        match positions.values().collect::<Vec<_>>()[..] {
            [a, b, ..] => Err(Error::mismatch(format!(
                "by their names, {a} and {b} are of different steps"
            ))),
            _ => Ok(files),
        }
    }

    /// The stem of the files, with `{rank}` where they have their rank.
    pub(super) fn stem(&self) -> Option<String> {
        let named = |(&rank, files): (&Rank, &Vec<Location>)| {
            let name = FileName::parse(&files.first()?.name())?;
            Some((name.declared_rank().unwrap_or(rank), name))
        };
        let names: Vec<_> = self.by_rank.iter().filter_map(named).collect();
        let patterns = patterns(
            &names
                .iter()
                .map(|(rank, name)| (*rank, name))
                .collect::<Vec<_>>(),
        );
        Some(format!(
            "{}{}",
            patterns.first()?,
            names.first()?.1.ending()
        ))
    }

    /// An error for each rank that has a folder, but no file of this save.
    pub(super) fn absent_files(&self) -> impl Iterator<Item = Error> {
        self.folders
            .iter()
            .filter(|rank| !self.by_rank.contains_key(rank))
            .map(|&rank| self.lacking(rank))
    }

    /// An error if stages were written apart, and one before the last has no file. The last one's loss cannot be seen.
    pub(super) fn lacking_part(&self) -> Option<Error> {
        let in_folders = self
            .folders
            .iter()
            .filter_map(|rank| self.by_rank.get(rank));
        let parts: BTreeSet<_> = in_folders.flatten().filter_map(part_of).collect();
        let (absent, _) = (0..).zip(parts).find(|(expected, part)| expected != part)?;
        let Self { tag, root, .. } = self;
        Some(Error::incomplete(format!(
            "the save {tag} in {root} is in parts, but has no _part{absent} files"
        )))
    }

    pub(super) fn lacking(&self, rank: Rank) -> Error {
        Error::incomplete(format!(
            "rank {rank} has no file of the save {} in {}",
            self.tag, self.root
        ))
    }
}
