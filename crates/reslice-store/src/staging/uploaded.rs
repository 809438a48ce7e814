//! Staging in a store with no rename: upload everything unseen, then publish it, markers last.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use super::manifest::eviction_order;
use super::{Layout, Manifest};
use crate::{Error, Existing, Objects, Result, Sink, Upload, parallel};

pub(super) struct Uploaded {
    store: Arc<dyn Objects>,
    largest: u64,
    uploads: Mutex<BTreeMap<String, Arc<dyn Upload>>>,
}

impl Uploaded {
    pub(super) fn begin(store: Arc<dyn Objects>, manifest: &Manifest) -> Result<Self> {
        survey(manifest, &[])?;
        let largest = manifest.files.values().copied().max().unwrap_or(0);
        Ok(Self {
            store,
            largest,
            uploads: Mutex::default(),
        })
    }

    pub(super) fn files_at_once(&self) -> usize {
        self.store.files_at_once(self.largest)
    }

    pub(super) fn create(
        &self,
        manifest: &Manifest,
        path: &str,
        len: u64,
    ) -> Result<Box<dyn Sink>> {
        let existing = match manifest.layout {
            // The commit deletes the old files first, so one that is there after that is another job's.
            Layout::Folder => Existing::Keep,
            Layout::File if !manifest.options.force => Existing::Keep,
            // Each of a folder's workers may write its markers.
            _ => Existing::Replace,
        };
        let target = manifest.target.join(path);
        let upload = self.store.upload(target.path(), len, existing)?;
        self.uploads
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(path.into(), upload.clone());
        Ok(Box::new(Shared(upload)))
    }

    pub(super) fn commit(self, manifest: &Manifest, markers: &[&str]) -> Result<()> {
        let delete = |path: &Path| self.store.delete(manifest.target.join(path).path());
        // Old files all go before a new one comes, so that a commit that is cut off never leaves a mix of two saves.
        let mut displaced = survey(manifest, markers)?;
        displaced.sort_by_cached_key(|path| eviction_order(path, markers));
        for batch in
            displaced.chunk_by(|a, b| eviction_order(a, markers) == eviction_order(b, markers))
        {
            parallel::each(batch, |path| delete(path))?;
        }
        let published = Mutex::new(Vec::new());
        let result = self.publish(manifest, markers, &published);
        // Half a folder is worth nothing, unless it is all that is left.
        if result.is_err() && manifest.layout == Layout::Folder && displaced.is_empty() {
            let published = published
                .into_inner()
                .unwrap_or_else(PoisonError::into_inner);
            let _ = published
                .iter()
                .rev()
                .try_for_each(|path| delete(Path::new(path)));
        }
        result
    }

    fn publish(
        &self,
        manifest: &Manifest,
        markers: &[&str],
        published: &Mutex<Vec<String>>,
    ) -> Result<()> {
        let uploads = self.uploads.lock().unwrap_or_else(PoisonError::into_inner);
        let uploads = &*uploads;
        let publish = |path: &&str| {
            uploads
                .get(*path)
                .ok_or_else(|| Error::refused(manifest.target.join(path), "it was not written"))?
                .publish()?;
            published
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push((*path).to_owned());
            Ok(())
        };
        let (files, markers) = manifest.split(markers);
        parallel::each(&files, publish)?;
        markers.iter().try_for_each(publish)
    }
}

impl Drop for Uploaded {
    fn drop(&mut self) {
        // Each abort is a request of its own.
        let uploads = std::mem::take(
            self.uploads
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner),
        );
        let uploads: Vec<_> = uploads
            .into_values()
            .map(|upload| Mutex::new(Some(upload)))
            .collect();
        let _ = parallel::each(&uploads, |upload| {
            drop(upload.lock().map(|mut upload| upload.take()));
            Ok(())
        });
    }
}

/// Refuses a target that may not be replaced, and else returns the files that must go first.
fn survey(manifest: &Manifest, markers: &[&str]) -> Result<Vec<PathBuf>> {
    let is_folder = |path: &str| {
        Ok(manifest
            .target
            .join(path)
            .stat()?
            .map(|stat| stat.is_folder))
    };
    match (manifest.layout, is_folder("")?) {
        (_, None) => {}
        (Layout::File, found) => manifest.check_file("", found)?,
        (_, Some(false)) => return Err(manifest.is_file("")),
        (Layout::SharedFolder, _) if manifest.options.force => {}
        (Layout::SharedFolder, _) => {
            parallel::each(&manifest.split(markers).0, |path| {
                manifest.check_file(path, is_folder(path)?)
            })?;
        }
        (Layout::Folder, _) => {
            if !manifest.options.force && !manifest.target.list()?.is_empty() {
                return Err(manifest.exists(""));
            }
            let files = manifest
                .target
                .walk()?
                .into_iter()
                .map(|entry| PathBuf::from(entry.name));
            let (displaced, kept): (Vec<_>, Vec<_>) =
                files.partition(|path| manifest.displaces(path));
            kept.iter()
                .try_for_each(|path| manifest.check_can_keep(path))?;
            return Ok(displaced);
        }
    }
    Ok(Vec::new())
}

struct Shared(Arc<dyn Upload>);

impl Sink for Shared {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0.write_at(offset, bytes)
    }

    fn finish(&self) -> Result<()> {
        self.0.finish()
    }
}
