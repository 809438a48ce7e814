//! What a search is made with.

use reslice_core::{Error, Notes, Result};

use crate::{Family, Folder, Found, Save, Selection};

/// Searches folders for the saves of some families.
pub struct Finder<'a> {
    pub(crate) families: Vec<&'a dyn Family>,
    pub(crate) selection: Selection,
    pub(crate) notes: Notes,
    pub(crate) contents: Option<&'a dyn Contents>,
}

/// What only reading a save can tell. Asked only where names do not settle it.
pub trait Contents: Sync {
    /// The step that the save records.
    fn step(&self, save: &Save) -> Option<u64>;
    /// Whether it holds optimizer state, if that can be told.
    fn has_optimizer(&self, save: &Save) -> Option<bool>;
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
        self.families
            .iter()
            .find_map(|family| family.find(folder, &self.selection).transpose())
            .transpose()
    }

    /// The step of `save`, by its name or else by its contents.
    pub(crate) fn step_of(&self, save: &Save) -> Option<u64> {
        save.step.or_else(|| self.contents?.step(save))
    }
}
