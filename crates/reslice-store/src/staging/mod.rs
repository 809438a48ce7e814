//! Output that appears whole or not at all.

mod journal;
mod leftovers;
mod listing;
mod manifest;
mod receipts;
mod renamed;
mod replace;
mod tree;
mod uploaded;
mod work;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use self::manifest::Manifest;
use self::renamed::Renamed;
use self::uploaded::Uploaded;
pub use self::work::{RECORDS_FOLDER, is_staging_name};
use crate::{Destination, Error, Location, Privacy, Result, Sink, Writer};

/// What the target of a [`Staging`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// One file, whose relative path is empty.
    File,
    /// A folder that is replaced as a whole.
    Folder,
    /// A folder that others add to. Each file appears on its own, and no other file is touched.
    SharedFolder,
}

/// How a [`Staging`] treats its target.
#[derive(Clone, Debug)]
pub struct StagingOptions {
    /// Whether an earlier output may be replaced.
    pub force: bool,
    /// Whether the output must outlast a power cut once it is committed.
    pub sync: bool,
    /// Whether the file at this path, relative to the target, can be part of a checkpoint.
    /// Replacing a folder removes such files, and keeps all others that the output has no namesake for.
    pub is_replaceable: fn(&str) -> bool,
}

/// An output being written. The target is untouched until [`commit`](Self::commit); dropping it leaves nothing.
///
/// ```
/// use reslice_store::{Destination, Layout, Location, Staging, StagingOptions};
///
/// let folder = tempfile::tempdir()?;
/// let target = Location::local(folder.path().join("model"));
/// let options = StagingOptions { force: false, sync: true, is_replaceable: |_| false };
/// let staging = Staging::begin(&target, Layout::Folder, &[("latest".into(), 2)], options)?;
/// let sink = staging.create("latest", 2)?;
/// sink.write_at(0, b"20")?;
/// sink.finish()?;
/// assert!(target.stat()?.is_none());
/// staging.commit(&["latest"])?;
/// assert_eq!(target.join("latest").read_text()?, "20");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Staging {
    manifest: Manifest,
    method: Method,
    kept: BTreeSet<String>,
    finished: Arc<AtomicUsize>,
}

enum Method {
    Renamed(Renamed),
    Uploaded(Uploaded),
}

impl Staging {
    /// Prepares to write exactly `files`, given as relative path and size, and refuses now what a commit would refuse.
    /// Clears what a killed run left for the same target.
    pub fn begin(
        target: &Location,
        layout: Layout,
        files: &[(String, u64)],
        options: StagingOptions,
    ) -> Result<Self> {
        Self::begin_within(Privacy::default(), target, layout, files, options)
    }

    /// Like [`begin`](Self::begin), for an output whose permissions stay within `privacy`.
    ///
    /// With either call they also stay within those of the files that the output replaces.
    pub fn begin_within(
        privacy: Privacy,
        target: &Location,
        layout: Layout,
        files: &[(String, u64)],
        options: StagingOptions,
    ) -> Result<Self> {
        Self::resume(None, privacy, target, layout, files, options)
    }

    /// Like [`begin_within`](Self::begin_within), but [keeps](Self::kept) the files that a killed run of `job` finished.
    ///
    /// `job` is a digest in hexadecimal. Two runs may have the same one only if they write the same files and bytes.
    pub fn resume(
        job: Option<String>,
        privacy: Privacy,
        target: &Location,
        layout: Layout,
        files: &[(String, u64)],
        options: StagingOptions,
    ) -> Result<Self> {
        let mut manifest = Manifest::new(target, layout, files, options)?;
        manifest.privacy = privacy;
        if let Some(job) = job {
            manifest.set_job(job)?;
        }
        let mut kept = BTreeSet::new();
        let method = match target.store().writer() {
            Some(Writer::Folders(folders)) => {
                Method::Renamed(Renamed::begin(folders, &mut manifest, &mut kept)?)
            }
            Some(Writer::Objects(objects)) => {
                Method::Uploaded(Uploaded::begin(objects, &manifest, &mut kept)?)
            }
            None => {
                return Err(Error::refused(
                    target,
                    "this store can only be read; choose another destination",
                ));
            }
        };
        Ok(Self {
            manifest,
            method,
            finished: Arc::new(AtomicUsize::new(kept.len())),
            kept,
        })
    }

    /// The paths of the files that are finished already, and must not be created.
    pub fn kept(&self) -> &BTreeSet<String> {
        &self.kept
    }

    /// Puts the files in place, once all are finished. Where that takes several steps, `markers` go last.
    ///
    /// In a shared folder a marker replaces one that appeared meanwhile, since several workers may write it.
    pub fn commit(self, markers: &[&str]) -> Result<()> {
        let finished = self.finished.load(Ordering::Acquire);
        let expected = self.manifest.files.len();
        if finished != expected {
            return Err(Error::refused(
                &self.manifest.target,
                format!("{finished} of {expected} files were finished"),
            ));
        }
        match self.method {
            Method::Renamed(renamed) => renamed.commit(&self.manifest, markers),
            Method::Uploaded(uploaded) => uploaded.commit(&self.manifest, markers),
        }
    }
}

impl Destination for Staging {
    fn create(&self, path: &str, len: u64) -> Result<Box<dyn Sink>> {
        let name = self.manifest.target.join(path).to_string();
        if self.manifest.files.get(path) != Some(&len) {
            return Err(Error::refused(
                name,
                format!("no file of {len} bytes was announced under this name"),
            ));
        }
        let sink = match &self.method {
            Method::Renamed(renamed) => renamed.create(&self.manifest, path, len),
            Method::Uploaded(uploaded) => uploaded.create(&self.manifest, path, len),
        };
        let sink = sink.map_err(|error| about(&name, error))?;
        Ok(Box::new(Counted {
            name,
            sink,
            finished: self.finished.clone(),
        }))
    }

    fn in_order(&self) -> bool {
        match &self.method {
            Method::Renamed(renamed) => renamed.folders().in_order(),
            Method::Uploaded(_) => true,
        }
    }

    fn files_at_once(&self) -> usize {
        match &self.method {
            Method::Renamed(renamed) => renamed.folders().files_at_once(),
            Method::Uploaded(uploaded) => uploaded.files_at_once(),
        }
    }
}

struct Counted {
    name: String,
    sink: Box<dyn Sink>,
    finished: Arc<AtomicUsize>,
}

impl Sink for Counted {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.sink
            .write_at(offset, bytes)
            .map_err(|error| about(&self.name, error))
    }

    fn finish(&self) -> Result<()> {
        self.sink
            .finish()
            .map_err(|error| about(&self.name, error))?;
        self.finished.fetch_add(1, Ordering::Release);
        Ok(())
    }
}

/// Names the file as the user knows it, and not by its hidden path.
fn about(name: &str, error: Error) -> Error {
    match error {
        Error::Io { action, cause, .. } => Error::Io {
            action,
            path: name.into(),
            cause,
        },
        other => other,
    }
}
