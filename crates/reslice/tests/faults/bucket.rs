//! An object store over a local folder, whose client can be killed at any request that writes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use reslice_store::{
    Entry, Error, Existing, Location, Objects, Result, Sink, Source, Standing, Stat, Store, Upload,
    Writer, is_staging_name,
};

use crate::resume::{SHARDS, Scene};
use crate::visible;

/// What the server knows besides the objects.
#[derive(Debug, Default)]
struct Server {
    /// The bytes of unpublished uploads, by ticket.
    uploads: BTreeMap<String, Vec<u8>>,
    /// The ticket of each object.
    objects: BTreeMap<PathBuf, String>,
}

#[derive(Clone, Debug)]
struct Bucket {
    local: Arc<dyn Store>,
    server: Arc<Mutex<Server>>,
    requests: Arc<AtomicUsize>,
    /// From the request with this number on, nothing has any effect.
    killed_at: usize,
    /// Whether a folder goes with its last object, as on a real server.
    drops_empty_folders: bool,
}

impl Bucket {
    fn new(killed_at: usize) -> Self {
        Self {
            local: Location::local("/").store().clone(),
            server: Arc::default(),
            requests: Arc::default(),
            killed_at,
            drops_empty_folders: false,
        }
    }

    /// A client of the same server that is never killed.
    fn next_client(&self) -> Self {
        Self {
            server: self.server.clone(),
            drops_empty_folders: self.drops_empty_folders,
            ..Self::new(usize::MAX)
        }
    }

    fn was_killed(&self) -> bool {
        self.requests.load(Ordering::Relaxed) > self.killed_at
    }

    fn server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().expect("no panic")
    }

    fn request(&self) -> Result<MutexGuard<'_, Server>> {
        if self.requests.fetch_add(1, Ordering::Relaxed) >= self.killed_at {
            return Err(Error::io("use", "the bucket", io::Error::other("killed")));
        }
        Ok(self.server())
    }

    /// Makes every object an hour old, so that its writer counts as dead.
    fn wait_an_hour(&self) {
        let then = SystemTime::now() - Duration::from_secs(3600);
        for path in self.server().objects.keys() {
            let aged = File::open(path).and_then(|file| file.set_modified(then));
            aged.expect("set the time");
        }
    }

    fn run(&self, scene: &Scene) -> reslice::Result<reslice::Report> {
        let target = scene.outputs().join("out");
        scene.run_to(&Location::new(Arc::new(self.clone()), target))
    }
}

/// Does `work` in a bucket with the files under `folder`, until the request `killed_at`. If it came so far, gives the
/// place as the next client sees it, once the first one counts as dead.
pub(crate) fn run_until(
    killed_at: usize,
    folder: &Path,
    work: impl FnOnce(&Location),
) -> Option<Location> {
    let bucket = Bucket {
        drops_empty_folders: true,
        ..Bucket::new(killed_at)
    };
    for file in visible(folder).into_keys() {
        let objects = &mut bucket.server().objects;
        objects.insert(folder.join(file), String::new());
    }
    work(&Location::new(Arc::new(bucket.clone()), folder));
    let then = SystemTime::now() - Duration::from_secs(3600);
    for path in bucket.server().objects.keys() {
        if path
            .iter()
            .any(|name| is_staging_name(&name.to_string_lossy()))
        {
            let aged = File::open(path).and_then(|file| file.set_modified(then));
            aged.expect("set the time");
        }
    }
    let next = Location::new(Arc::new(bucket.next_client()), folder);
    bucket.was_killed().then_some(next)
}

impl Store for Bucket {
    fn display(&self, path: &Path) -> String {
        self.local.display(path)
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        self.local.stat(path)
    }

    fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        self.local.list(path)
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        self.local.open(path)
    }

    fn writer(&self) -> Option<Writer> {
        Some(Writer::Objects(Arc::new(self.clone())))
    }
}

impl Objects for Bucket {
    fn upload(&self, path: &Path, _: u64, _: Existing) -> Result<Arc<dyn Upload>> {
        let ticket = fastrand::u64(..).to_string();
        self.request()?.uploads.insert(ticket.clone(), Vec::new());
        self.adopt(path, &ticket)
    }

    fn adopt(&self, path: &Path, ticket: &str) -> Result<Arc<dyn Upload>> {
        Ok(Arc::new(Object {
            bucket: self.clone(),
            path: path.into(),
            ticket: ticket.into(),
        }))
    }

    fn delete(&self, path: &Path) -> Result<()> {
        if self.request()?.objects.remove(path).is_some() {
            fs::remove_file(path).expect("remove");
            if self.drops_empty_folders {
                let mut folders = path.ancestors().skip(1);
                folders.find(|folder| fs::remove_dir(folder).is_err());
            }
        }
        Ok(())
    }

    fn files_at_once(&self, _: u64) -> usize {
        1
    }
}

struct Object {
    bucket: Bucket,
    path: PathBuf,
    ticket: String,
}

impl Sink for Object {
    fn write_at(&self, _: u64, bytes: &[u8]) -> Result<()> {
        let mut server = self.bucket.request()?;
        let upload = server.uploads.get_mut(&self.ticket).expect("an upload");
        upload.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

impl Upload for Object {
    fn publish(&self) -> Result<()> {
        let mut server = self.bucket.request()?;
        let bytes = server.uploads.remove(&self.ticket).expect("an upload");
        fs::create_dir_all(self.path.parent().expect("a parent")).expect("a folder");
        fs::write(&self.path, bytes).expect("write");
        server
            .objects
            .insert(self.path.clone(), self.ticket.clone());
        Ok(())
    }

    fn ticket(&self) -> Option<String> {
        Some(self.ticket.clone())
    }

    fn standing(&self) -> Result<Standing> {
        let server = self.bucket.server();
        Ok(if server.uploads.contains_key(&self.ticket) {
            Standing::Waiting
        } else if server.objects.get(&self.path) == Some(&self.ticket) {
            Standing::Published
        } else {
            Standing::Gone
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let is_waiting = self.bucket.server().uploads.contains_key(&self.ticket);
        if is_waiting && let Ok(mut server) = self.bucket.request() {
            server.uploads.remove(&self.ticket);
        }
    }
}

/// A scene and its bucket, after a job that was killed when it had noted two shards.
fn killed_midway() -> (Scene, Bucket) {
    for number in 0..100 {
        let scene = Scene::new();
        let bucket = Bucket::new(number);
        assert!(bucket.run(&scene).is_err());
        if bucket.server().objects.len() == 2 {
            return (scene, bucket);
        }
    }
    panic!("no job noted two shards");
}

#[test]
fn a_job_killed_at_any_request_goes_on_without_force() {
    let mut counts = Vec::new();
    for number in 0.. {
        let scene = Scene::new();
        let bucket = Bucket::new(number);
        // It succeeds if it is killed only while it removes its notes.
        if bucket.run(&scene).is_ok() {
            break;
        }
        assert!(bucket.was_killed());
        bucket.wait_an_hour();
        let report = bucket.next_client().run(&scene).unwrap();
        let expected = scene.expected();
        assert!(visible(&scene.outputs()) == expected, "{number}");
        assert_eq!(bucket.server().objects.len(), expected.len(), "{number}");
        counts.push(report.skipped.len());
    }
    counts.dedup();
    assert_eq!(counts, [0, 1, 2, SHARDS, SHARDS + 1]);
}

#[test]
fn the_uploads_of_a_run_that_may_be_alive_are_left_alone() {
    let (scene, bucket) = killed_midway();
    let uploads = bucket.server().uploads.clone();
    assert!(bucket.next_client().run(&scene).unwrap().skipped.is_empty());
    assert!(bucket.server().uploads == uploads);
}

#[test]
fn another_job_aborts_the_finished_uploads_of_a_dead_run() {
    let (scene, bucket) = killed_midway();
    bucket.wait_an_hour();
    scene.change_the_source();
    assert!(bucket.next_client().run(&scene).unwrap().skipped.is_empty());
    assert!(visible(&scene.outputs()) == scene.expected());
    assert!(bucket.server().uploads.is_empty());
}

#[test]
fn an_upload_that_the_server_has_dropped_is_made_again() {
    let (scene, bucket) = killed_midway();
    bucket.wait_an_hour();
    bucket.server().uploads.pop_first();
    assert_eq!(bucket.next_client().run(&scene).unwrap().skipped.len(), 1);
    assert!(visible(&scene.outputs()) == scene.expected());
}
