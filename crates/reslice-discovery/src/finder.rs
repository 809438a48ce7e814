//! What a search is made with.

use reslice_core::{Error, Location, Notes, Result};

use crate::{Family, Folder, Found, Save, Selection};

/// Searches folders for the saves of some families.
pub struct Finder<'a> {
    pub(crate) families: Vec<&'a dyn Family>,
    pub(crate) selection: Selection,
    pub(crate) notes: Notes,
    pub(crate) contents: Option<&'a dyn Contents>,
}

/// What only reading a save can tell. Asked only where names do not settle it.
///
/// A save that cannot be read gives `None`. Only a failure of the store is an error.
pub trait Contents: Sync {
    /// The step that the save records.
    fn step(&self, save: &Save) -> Result<Option<u64>>;
    /// Whether it holds optimizer state, if that can be told.
    fn has_optimizer(&self, save: &Save) -> Result<Option<bool>>;
}

impl<'a> Finder<'a> {
    /// A folder is offered to `families` in order. Saves that are passed over are named in `notes`.
    pub fn new(families: Vec<&'a dyn Family>, selection: Selection, notes: Notes) -> Self {
        Self {
            families,
            selection,
            notes,
            contents: None,
        }
    }

    /// The same finder, able to look into saves.
    pub fn with_contents(self, contents: &'a dyn Contents) -> Self {
        Self {
            contents: Some(contents),
            ..self
        }
    }

    /// The family that found `save`.
    pub(crate) fn family(&self, save: &Save) -> Result<&'a dyn Family> {
        let family = self
            .families
            .iter()
            .find(|family| family.name() == save.family);
        family.copied().ok_or_else(|| {
            Error::unsupported(format!("{} is in no format that can be read", save.path))
        })
    }

    /// What the first family to see a sign of itself finds in `folder`.
    pub(crate) fn offer(&self, folder: &Folder) -> Result<Option<Found>> {
        for family in &self.families {
            if let Some(found) = family.find(folder, &self.selection)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The save that `file` stands for, in the first family that takes it.
    pub(crate) fn offer_file(&self, file: &Location) -> Result<Save> {
        for family in &self.families {
            if let Some(save) = family.find_by_file(file)? {
                return Ok(save);
            }
        }
        Err(Error::damaged(
            file,
            "it is not a checkpoint in a known format",
        ))
    }

    /// The step of `save`, by its name or else by its contents.
    pub(crate) fn step_of(&self, save: &Save) -> Result<Option<u64>> {
        match (save.step, self.contents) {
            (None, Some(contents)) => contents.step(save),
            (step, _) => Ok(step),
        }
    }
}
