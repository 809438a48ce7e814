//! The files that name the save to resume from.

use std::path::{Component, Path};

use reslice_core::{Error, Location, Result, Setting, message};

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
            Ok(text) => tag_within(&folder.location, text.trim()),
            // What is not text names no save, and neither does a broken link.
            Err(reslice_store::Error::Refused { .. } | reslice_store::Error::NotFound { .. }) => {
                String::new()
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Some(Self { file, tag }))
    }

    /// Fails if it names a path outside its folder.
    pub(crate) fn check(&self) -> Result<()> {
        let Self { file, tag } = self;
        let path = Path::new(tag);
        if !path.is_absolute() && path.components().all(|part| part != Component::ParentDir) {
            return Ok(());
        }
        Err(Error::invalid(message!(
            "{file} names {tag:?}, which lies outside {}; give that path itself, or pick a save here with {}",
            file.parent(),
            Setting::Tag
        )))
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

/// DeepSpeed joins the tag to the root with `os.path.join` (`runtime/engine.py`, 0.20), and so follows an absolute
/// path. One that lies in `root` becomes a tag like any other.
fn tag_within(root: &Location, text: &str) -> String {
    if !Path::new(text).is_absolute() || root.store().is_remote() {
        return text.into();
    }
    let root = root.canonical();
    let named = Location::new(root.store().clone(), text);
    // The tag itself may be a link to another disk.
    for save in [
        named.parent().canonical().join(named.name()),
        named.canonical(),
    ] {
        if let Ok(tag) = save.path().strip_prefix(root.path())
            && !tag.as_os_str().is_empty()
        {
            return tag.to_string_lossy().into_owned();
        }
    }
    text.into()
}
