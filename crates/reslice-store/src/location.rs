//! A path together with the store that it lies in.

use std::ffi::OsStr;
use std::fmt::{self, Debug, Display};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::local::Local;
use crate::{
    Entry, Error, Kind, Result, Span, Stat, Store, Writer, is_staging_name, parallel, url,
};

/// The largest index, tracker or rules file that is read, in bytes.
const TEXT_LIMIT: u64 = 256 << 20;

/// A file or folder in some store. It need not exist.
#[derive(Clone)]
pub struct Location {
    store: Arc<dyn Store>,
    path: PathBuf,
}

impl Location {
    /// A local path or a URL, as a user typed it.
    pub fn parse(text: impl AsRef<OsStr>) -> Result<Self> {
        Self::refuse_credentials(&text)?;
        text.as_ref()
            .to_str()
            .and_then(url::parse)
            .unwrap_or_else(|| Ok(Self::local(text.as_ref())))
    }

    /// Fails, without repeating them, if a URL anywhere in `text` holds credentials, as `s3://ID:SECRET@bucket` does.
    ///
    /// Ask this of all that a user typed, before any message can quote it.
    pub fn refuse_credentials(text: impl AsRef<OsStr>) -> Result<()> {
        url::refuse_credentials(&text.as_ref().to_string_lossy())
    }

    /// A path on this machine.
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self::new(Arc::new(Local), path)
    }

    /// A path in any store.
    pub fn new(store: Arc<dyn Store>, path: impl Into<PathBuf>) -> Self {
        Self {
            store,
            path: path.into().components().collect(),
        }
    }

    /// The store that it lies in.
    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    /// Its path within the store.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The last part of the path; for `.` and `..`, the name of the folder meant.
    pub fn name(&self) -> String {
        let name = |path: &Path| {
            path.file_name()
                .map(|name| name.to_string_lossy().into_owned())
        };
        name(&self.path)
            .or_else(|| name(&self.store.canonical(&self.path)))
            .unwrap_or_default()
    }

    /// The folder that holds it. For a link that is the link's folder, not its target's.
    pub fn parent(&self) -> Self {
        match (self.path.file_name(), self.path.parent()) {
            (Some(_), Some(parent)) if parent.as_os_str().is_empty() => self.with_path("."),
            (Some(_), Some(parent)) => self.with_path(parent),
            _ => self.with_path(self.store.canonical(&self.path.join(".."))),
        }
    }

    /// A name that the program chose, or that a listing gave, under this folder.
    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        self.with_path(self.path.join(name))
    }

    /// A relative path that a file gave, under this folder. Refuses one that would leave it.
    pub fn inside(&self, name: &str) -> Result<Self> {
        let stays = Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if stays && Path::new(name).file_name().is_some() && !name.contains('\0') {
            return Ok(self.join(name));
        }
        Err(Error::Escapes {
            folder: self.to_string(),
            name: name.into(),
        })
    }

    /// The same place in its one spelling: absolute, and through all links.
    pub fn canonical(&self) -> Self {
        self.with_path(self.store.canonical(&self.path))
    }

    /// Whether `other` is this or lies under it, by spelling. Make both [canonical](Self::canonical) first.
    pub fn contains(&self, other: &Self) -> bool {
        let root = Path::new("/");
        self.store.display(root) == other.store.display(root) && other.path.starts_with(&self.path)
    }

    /// What is here; `None` if nothing is.
    pub fn stat(&self) -> Result<Option<Stat>> {
        self.store.stat(&self.path)
    }

    /// Whether a file is here.
    pub fn is_file(&self) -> Result<bool> {
        Ok(self.stat()?.is_some_and(|stat| !stat.is_folder))
    }

    /// Whether a folder is here.
    pub fn is_folder(&self) -> Result<bool> {
        Ok(self.stat()?.is_some_and(|stat| stat.is_folder))
    }

    /// What this folder holds, sorted by name. Unfinished output is left out.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let mut entries = self.store.list(&self.path)?;
        entries.retain(|entry| !is_staging_name(&entry.name));
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// Every file under this folder, named by its relative path.
    pub fn walk(&self) -> Result<Vec<Entry>> {
        let mut files = Vec::new();
        let mut folders = vec![(String::new(), vec![self.canonical().path])];
        while !folders.is_empty() {
            let level = std::mem::take(&mut folders);
            let listings = parallel::map(&level, |(prefix, _)| self.join(prefix).list())?;
            for ((prefix, above), entries) in level.iter().zip(listings) {
                for Entry { name, stat } in entries {
                    let name = format!("{prefix}{name}");
                    if !stat.is_folder {
                        files.push(Entry { name, stat });
                        continue;
                    }
                    // A link to a folder above it would be walked for ever.
                    let real = self.join(&name).canonical().path;
                    if !above.iter().any(|folder| folder.starts_with(&real)) {
                        folders.push((name + "/", above.iter().cloned().chain([real]).collect()));
                    }
                }
            }
        }
        files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }

    /// Opens this file, and reads nothing yet.
    pub fn open(&self) -> Result<Span> {
        Ok(Span::new(self.store.open(&self.path)?))
    }

    /// Fails if nothing can be written to this store. It asks no server.
    pub fn check_writable(&self) -> Result<()> {
        match self.store.writer() {
            Some(_) => Ok(()),
            None => Err(Error::refused(
                self,
                "this store can only be read; write to a folder, and upload that",
            )),
        }
    }

    /// Removes this file, if it is there.
    pub fn remove_file(&self) -> Result<()> {
        let removed = match self.store.writer() {
            Some(Writer::Folders(folders)) => folders.remove(&self.path, Kind::File),
            Some(Writer::Objects(objects)) => objects.delete(&self.path),
            None => Err(Error::refused(self, "this store can only be read")),
        };
        if matches!(removed, Err(Error::NotFound { .. })) {
            Ok(())
        } else {
            removed
        }
    }

    /// Reads a text file as editors save it: UTF-8, or UTF-16 behind a byte order mark. The mark is left out.
    pub fn read_text(&self) -> Result<String> {
        let span = self.open()?;
        if span.len() > TEXT_LIMIT {
            return Err(Error::refused(
                self,
                format!("a text file may have at most {TEXT_LIMIT} bytes"),
            ));
        }
        let bytes = span.read_all()?;
        // A byte order mark overrules the encoding that is named here.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            return Err(Error::refused(
                self,
                "it is not UTF-8 text; save it as UTF-8",
            ));
        }
        Ok(text.into_owned())
    }

    fn with_path(&self, path: impl Into<PathBuf>) -> Self {
        Self::new(self.store.clone(), path)
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.store.display(&self.path))
    }
}

impl Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}
