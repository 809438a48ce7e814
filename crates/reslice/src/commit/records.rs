//! Small files beside an output that say where its files came from, so that nobody has to compare their bytes again.
//!
//! Each process writes one record of its own, so workers need no lock. A record only ever saves work or grants a right:
//! one that is lost or cannot be read proves nothing, and the bytes are compared.

use std::collections::BTreeMap;
use std::path::Path;

use reslice_core::{Location, Optional, Result};
use reslice_plan::in_parallel;
use reslice_store::{Destination, Layout, RECORDS_FOLDER, Staging, StagingOptions, Writer};
use serde::{Deserialize, Serialize};

use super::origin::{Digest, unique};

/// What one process knows of an output.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Record {
    /// By their paths within the output.
    pub(crate) files: BTreeMap<String, FileRecord>,
    /// Set if `watch` wrote it.
    pub(crate) export: Option<Export>,
    /// Set while its process has more to write. The same job, run again, then keeps these files.
    #[serde(default)]
    pub(crate) is_unfinished: bool,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct FileRecord {
    /// See [`Origins`](super::origin::Origins).
    pub(crate) origin: String,
    /// The file's [stamp](super::origin::stamp). `None` from just before it is put in place until it has been looked at.
    pub(crate) stamp: Option<String>,
}

/// Which `watch` made an output, and of which save.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub(crate) struct Export {
    /// A digest of the run's path and the options.
    pub(crate) watch: String,
    /// The save's epoch, or else 0, and its step.
    pub(crate) position: Option<(u64, u64)>,
}

/// All records of one output.
pub(crate) struct Records {
    pub(crate) own: Record,
    others: Vec<(Location, Record)>,
    /// Where records may lie. The first that can be written takes this process's.
    folders: Vec<Location>,
    own_name: String,
    sync: bool,
}

impl Records {
    /// Those of `target`, which are kept beside `home`: the target itself, or a folder that holds it. Reads nothing yet.
    pub(crate) fn of(target: &Location, home: &Location, sync: bool) -> Result<Self> {
        let folders = folders(target, home)?;
        Ok(Self {
            own: Record::default(),
            others: Vec::new(),
            folders,
            own_name: format!("{}.json", unique()),
            sync,
        })
    }

    /// Reads those of other processes anew.
    pub(crate) fn load(&mut self) {
        self.others = self.read_others().unwrap_or_else(|error| {
            // One that could not be read may be a rival's, so the rest prove nothing either.
            tracing::debug!(%error, "read no record");
            Vec::new()
        });
    }

    fn read_others(&self) -> Result<Vec<(Location, Record)>> {
        let mut files = Vec::new();
        for folder in &self.folders {
            let entries = folder.list().optional()?.unwrap_or_default();
            let others = entries.iter().filter(|entry| entry.name != self.own_name);
            files.extend(others.map(|entry| folder.join(&entry.name)));
        }
        let texts = in_parallel(&files, |file| file.read_text().optional());
        let mut records = Vec::new();
        for (file, text) in files.into_iter().zip(texts) {
            if let Some(text) = text?
                && let Ok(record) = serde_json::from_str(&text)
            {
                records.push((file, record));
            }
        }
        Ok(records)
    }

    /// Those of other processes, as last loaded.
    pub(crate) fn others(&self) -> impl Iterator<Item = &Record> {
        self.others.iter().map(|(_, record)| record)
    }

    /// What all records say, by path.
    pub(crate) fn by_path(&self) -> BTreeMap<&str, Vec<&FileRecord>> {
        let mut by_path = BTreeMap::<_, Vec<_>>::new();
        for (path, file) in self
            .others()
            .chain([&self.own])
            .flat_map(|record| &record.files)
        {
            by_path.entry(path.as_str()).or_default().push(file);
        }
        by_path
    }

    /// Writes this process's record, in place of its earlier one.
    pub(crate) fn save(&self) -> Result<()> {
        let text = serde_json::json!(self.own).to_string();
        let mut result = Ok(());
        for folder in &self.folders {
            result = write_file(&folder.join(&self.own_name), text.as_bytes(), self.sync);
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Removes this process's record, as far as that is allowed.
    pub(crate) fn remove_own(&self) {
        for folder in &self.folders {
            let _ = folder.join(&self.own_name).remove_file();
        }
    }

    /// Removes the loaded records of other processes that `is_outdated` picks, as far as that is allowed.
    pub(crate) fn remove(&self, is_outdated: impl Fn(&Record) -> bool) {
        let outdated: Vec<_> = self
            .others
            .iter()
            .filter(|(_, record)| is_outdated(record))
            .collect();
        in_parallel(&outdated, |(file, _)| drop(file.remove_file()));
    }
}

/// Whether `records` of one path prove that the file, which has `stamp` now, is of `origin`.
///
/// A process looks at its file only after the rename, and may then see one that another job has just put there. But that
/// job has announced the file before, so a file that two origins lay claim to is proven to be neither's.
pub(crate) fn proves(records: &[&FileRecord], origin: &str, stamp: &str) -> bool {
    let is_ours =
        |record: &&FileRecord| record.origin == origin && record.stamp.as_deref() == Some(stamp);
    let is_rival = |record: &&FileRecord| {
        record.origin != origin && record.stamp.as_deref().is_none_or(|it| it == stamp)
    };
    records.iter().any(is_ours) && !records.iter().any(is_rival)
}

/// Records lie beside `home`, which so holds nothing but checkpoints. A mount point or a bucket has them inside.
fn folders(target: &Location, home: &Location) -> Result<Vec<Location>> {
    let within = target
        .path()
        .strip_prefix(home.path())
        .unwrap_or(target.path());
    let is_folder = home.is_folder()?;
    // A link to a file is replaced, and not followed.
    let home = if is_folder {
        home.canonical()
    } else {
        home.parent().canonical().join(home.name())
    };
    let mut parents: Vec<_> = home.path().parent().into_iter().collect();
    if is_folder {
        let is_pinned =
            matches!(home.store().writer(), Some(Writer::Folders(it)) if it.is_pinned(home.path()));
        parents.insert(if is_pinned { 0 } else { parents.len() }, home.path());
    }
    // Under the target's own name, the folder would match a pattern such as `**/*.safetensors`.
    let mut name = Digest::default();
    name.add(home.name());
    name.add(within.as_os_str().as_encoded_bytes());
    let name = name.finish();

    let folder = |parent: &Path| {
        Location::new(
            home.store().clone(),
            parent.join(RECORDS_FOLDER).join(&name),
        )
    };
    Ok(parents.into_iter().map(folder).collect())
}

fn write_file(file: &Location, bytes: &[u8], sync: bool) -> Result<()> {
    let len = bytes.len() as u64;
    let options = StagingOptions {
        force: true,
        sync,
        is_replaceable: |_| false,
    };
    let staging = Staging::begin(file, Layout::File, &[(String::new(), len)], options)?;
    let sink = staging.create("", len)?;
    sink.write_at(0, bytes)?;
    sink.finish()?;
    Ok(staging.commit(&[])?)
}

#[cfg(test)]
mod tests {
    use super::{FileRecord, proves};

    #[test]
    fn a_file_that_two_jobs_claim_is_proven_to_be_neithers() {
        let record = |origin: &str, stamp: Option<&str>| FileRecord {
            origin: origin.into(),
            stamp: stamp.map(Into::into),
        };
        let ours = record("a", Some("now"));
        assert!(proves(&[&ours], "a", "now"));
        assert!(proves(
            &[&ours, &record("b", Some("earlier")), &record("a", None)],
            "a",
            "now"
        ));
        assert!(!proves(&[&ours], "a", "later"));
        assert!(!proves(&[&ours], "b", "now"));
        assert!(!proves(&[&record("a", None)], "a", "now"));
        assert!(!proves(&[&ours, &record("b", Some("now"))], "a", "now"));
        assert!(!proves(&[&ours, &record("b", None)], "a", "now"));
    }
}
