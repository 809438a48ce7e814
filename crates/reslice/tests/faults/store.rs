//! The local store, wrapped so that any one of its calls can fail.

use std::ffi::OsString;
use std::fmt::{self, Debug};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use reslice_store::{
    Claim, Entry, Error, Folders, Kind, Location, Rename, Result, Sink, Source, Stat, Store, Writer,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Call {
    Read,
    Write,
    Sync,
    Rename,
    Remove,
}

/// What the file system can do, which decides how a folder is replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Disk {
    Ordinary,
    WithoutExchange,
    WithoutLinks,
    MountPoint,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    None,
    /// The call of this kind with this number, from 0, fails.
    Once(Call, usize),
    /// From the call with this number on nothing has any effect, as if the process had been killed. Reads do not count.
    Killed(usize),
    /// The same, from the first call whose path holds this text.
    KilledAt(&'static str),
}

#[derive(Clone)]
pub(crate) struct Faulty {
    store: Arc<dyn Store>,
    folders: Arc<dyn Folders>,
    disk: Disk,
    fault: Fault,
    is_on_another_machine: bool,
    calls: Arc<Mutex<Vec<(Call, PathBuf)>>>,
}

impl Faulty {
    pub(crate) fn new(disk: Disk, fault: Fault) -> Self {
        let store = Location::local("/").store().clone();
        let Some(Writer::Folders(folders)) = store.writer() else {
            panic!("the local store has folders")
        };
        Self {
            store,
            folders,
            disk,
            fault,
            is_on_another_machine: false,
            calls: Arc::default(),
        }
    }

    /// As a machine sees a network file system: it has another boot, and no lock tells it that a run is dead.
    pub(crate) fn on_another_machine(self) -> Self {
        Self {
            is_on_another_machine: true,
            ..self
        }
    }

    pub(crate) fn at(&self, path: &Path) -> Location {
        Location::new(Arc::new(self.clone()), path)
    }

    /// The calls so far. A rename is noted with its new name.
    pub(crate) fn calls(&self) -> Vec<(Call, PathBuf)> {
        self.calls.lock().expect("no panic").clone()
    }

    pub(crate) fn has_failed(&self) -> bool {
        let count = |wanted: &dyn Fn(Call) -> bool| {
            self.calls()
                .iter()
                .filter(|(call, _)| wanted(*call))
                .count()
        };
        match self.fault {
            Fault::None => false,
            Fault::Once(kind, number) => count(&|call| call == kind) > number,
            Fault::Killed(number) => count(&|call| call != Call::Read) > number,
            Fault::KilledAt(text) => self.calls().iter().any(|(_, path)| holds(path, text)),
        }
    }

    fn pass(&self, call: Call, path: &Path) -> Result<()> {
        let mut calls = self.calls.lock().expect("no panic");
        let fails = match self.fault {
            Fault::None => false,
            Fault::Once(kind, number) => {
                call == kind && calls.iter().filter(|(call, _)| *call == kind).count() == number
            }
            Fault::Killed(number) => {
                calls.iter().filter(|(call, _)| *call != Call::Read).count() >= number
                    && call != Call::Read
            }
            Fault::KilledAt(text) => {
                let is_dead = holds(path, text) || calls.iter().any(|(_, path)| holds(path, text));
                is_dead && call != Call::Read
            }
        };
        calls.push((call, path.into()));
        if fails {
            Err(Error::io(
                "use",
                path.display(),
                io::Error::other("an injected fault"),
            ))
        } else {
            Ok(())
        }
    }

    fn wrap<T>(&self, path: &Path, inner: T) -> Wrapped<T> {
        Wrapped {
            faulty: self.clone(),
            path: path.into(),
            inner,
        }
    }
}

fn holds(path: &Path, text: &str) -> bool {
    path.to_string_lossy().contains(text)
}

fn unsupported(path: &Path) -> Result<()> {
    Err(Error::io(
        "use",
        path.display(),
        ErrorKind::Unsupported.into(),
    ))
}

impl Debug for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {:?}", self.fault, self.disk)
    }
}

impl Store for Faulty {
    fn display(&self, path: &Path) -> String {
        self.store.display(path)
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        self.pass(Call::Read, path)
            .and_then(|()| self.store.stat(path))
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        self.pass(Call::Read, path)
            .and_then(|()| self.store.list(path))
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        self.pass(Call::Read, path)?;
        Ok(Arc::new(self.wrap(path, self.store.open(path)?)))
    }

    fn canonical(&self, path: &Path) -> PathBuf {
        self.store.canonical(path)
    }

    fn writer(&self) -> Option<Writer> {
        Some(Writer::Folders(Arc::new(self.clone())))
    }
}

impl Folders for Faulty {
    fn kind(&self, path: &Path) -> Result<Option<Kind>> {
        self.pass(Call::Read, path)
            .and_then(|()| self.folders.kind(path))
    }

    fn children(&self, folder: &Path) -> Result<Vec<(OsString, Kind)>> {
        self.pass(Call::Read, folder)
            .and_then(|()| self.folders.children(folder))
    }

    fn create(&self, path: &Path, len: u64, _: bool) -> Result<Box<dyn Sink>> {
        self.pass(Call::Write, path)?;
        Ok(Box::new(
            self.wrap(path, self.folders.create(path, len, false)?),
        ))
    }

    fn create_folder(&self, path: &Path) -> Result<bool> {
        self.pass(Call::Write, path)
            .and_then(|()| self.folders.create_folder(path))
    }

    fn copy_permissions(&self, from: &Path, to: &Path) {
        self.folders.copy_permissions(from, to);
    }

    fn remove_permissions(&self, path: &Path, bits: u32) -> Result<()> {
        self.folders.remove_permissions(path, bits)
    }

    fn inherit_group(&self, from: &Path, folder: &Path) {
        self.folders.inherit_group(from, folder);
    }

    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        if self.disk == Disk::WithoutLinks {
            return unsupported(to);
        }
        self.pass(Call::Write, to)
            .and_then(|()| self.folders.link(from, to))
    }

    fn rename(&self, from: &Path, to: &Path, mode: Rename) -> Result<()> {
        if self.disk == Disk::WithoutExchange && mode == Rename::Exchange {
            return unsupported(to);
        }
        self.pass(Call::Rename, to)
            .and_then(|()| self.folders.rename(from, to, mode))
    }

    fn remove(&self, path: &Path, kind: Kind) -> Result<()> {
        self.pass(Call::Remove, path)
            .and_then(|()| self.folders.remove(path, kind))
    }

    /// Only noted: thousands of real syncs would take minutes.
    fn sync(&self, path: &Path) -> Result<()> {
        assert!(path.exists(), "{} is synced, but absent", path.display());
        self.pass(Call::Sync, path)
    }

    fn claim(&self, lock: &Path) -> Result<Option<Claim>> {
        self.pass(Call::Write, lock)
            .and_then(|()| self.folders.claim(lock))
    }

    fn reclaim(&self, lock: &Path) -> Result<Option<Claim>> {
        if self.is_on_another_machine {
            return Ok(None);
        }
        self.pass(Call::Write, lock)
            .and_then(|()| self.folders.reclaim(lock))
    }

    fn has_same_owner(&self, one: &Path, other: &Path) -> bool {
        self.folders.has_same_owner(one, other)
    }

    fn boot(&self) -> Option<String> {
        let boot = if self.is_on_another_machine {
            "second"
        } else {
            "first"
        };
        Some(boot.into())
    }

    fn is_pinned(&self, _: &Path) -> bool {
        self.disk == Disk::MountPoint
    }

    fn free_bytes(&self, folder: &Path) -> Option<u64> {
        self.folders.free_bytes(folder)
    }

    fn in_order(&self) -> bool {
        self.folders.in_order()
    }

    fn files_at_once(&self) -> usize {
        self.folders.files_at_once()
    }
}

struct Wrapped<T> {
    faulty: Faulty,
    path: PathBuf,
    inner: T,
}

impl Source for Wrapped<Arc<dyn Source>> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.faulty
            .pass(Call::Read, &self.path)
            .and_then(|()| self.inner.read_at(offset, buffer))
    }

    fn check_unchanged(&self) -> Result<()> {
        self.faulty
            .pass(Call::Read, &self.path)
            .and_then(|()| self.inner.check_unchanged())
    }

    fn location(&self) -> Option<Location> {
        Some(self.faulty.at(&self.path))
    }
}

impl Sink for Wrapped<Box<dyn Sink>> {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.faulty
            .pass(Call::Write, &self.path)
            .and_then(|()| self.inner.write_at(offset, bytes))
    }

    fn finish(&self) -> Result<()> {
        self.faulty
            .pass(Call::Write, &self.path)
            .and_then(|()| self.inner.finish())
    }
}
