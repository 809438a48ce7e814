//! The files that name the save to resume from.

use reslice_core::{Location, Result};

use crate::Folder;

/// A longer `latest` is no tracker, but perhaps a link to someone's weights.
const MOST_BYTES: u64 = 4096;

/// A file that names the save to resume from.
#[derive(Clone, Debug)]
pub struct Tracker {
    /// The file.
    pub file: Location,
    /// The [tag](crate::Save::tag) that it names, trimmed. That save may be absent.
    pub tag: String,
}

impl Tracker {
    /// The names of those that hold a tag.
    pub const TAG_FILES: [&str; 2] = ["latest", "latest_universal"];
    /// The name of the one that holds a step.
    pub const STEP_FILE: &str = "latest_checkpointed_iteration.txt";

    /// Whether a file of this name is one.
    pub fn is_name(name: &str) -> bool {
        name == Self::STEP_FILE || Self::TAG_FILES.contains(&name)
    }

    /// The one in `folder` that holds a tag.
    pub fn of_tag(folder: &Folder) -> Result<Option<Self>> {
        let is_small_file = |name: &&str| {
            folder
                .entry(name)
                .is_some_and(|entry| !entry.stat.is_folder && entry.stat.len <= MOST_BYTES)
        };
        let Some(name) = Self::TAG_FILES.into_iter().find(is_small_file) else {
            return Ok(None);
        };
        let file = folder.location.join(name);
        let tag = match file.read_text() {
            Ok(text) => text.trim().to_owned(),
            // What is not text names no save, and neither does a broken link.
            Err(reslice_store::Error::Refused { .. } | reslice_store::Error::NotFound { .. }) => {
                String::new()
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Some(Self { file, tag }))
    }

    /// The one in `folder` that holds a step.
    pub(crate) fn of_step(folder: &Folder) -> Result<Option<Self>> {
        if !folder.has_file(Self::STEP_FILE) {
            return Ok(None);
        }
        let file = folder.location.join(Self::STEP_FILE);
        Ok(Some(Self {
            tag: file.read_text()?.trim().into(),
            file,
        }))
    }
}
