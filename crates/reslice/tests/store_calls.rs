//! Counts what is asked of the store, to show that large runs are not opened whole.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use reslice::{Checkpoint, DType, Entry, Location, Options, Role, Tensor};
use reslice_store::{Result, Source, Stat, Store};
use serde_json::json;

/// The local store, with a list of its calls.
#[derive(Debug)]
struct Logged {
    local: Arc<dyn Store>,
    calls: Mutex<Vec<(&'static str, PathBuf)>>,
}

impl Logged {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            local: Location::local("").store().clone(),
            calls: Mutex::default(),
        })
    }

    fn log(&self, call: &'static str, path: &Path) -> &dyn Store {
        self.calls.lock().unwrap().push((call, path.into()));
        self.local.as_ref()
    }

    /// The entries of `root` in or under which one of `calls` was made.
    fn touched(&self, root: &Path, calls: &[&str]) -> Vec<String> {
        let entry = |path: &Path| {
            Some(
                path.strip_prefix(root)
                    .ok()?
                    .iter()
                    .next()?
                    .to_str()?
                    .to_owned(),
            )
        };
        let log = self.calls.lock().unwrap();
        Vec::from_iter(
            log.iter()
                .filter(|(call, _)| calls.contains(call))
                .filter_map(|(_, path)| entry(path))
                .collect::<BTreeSet<_>>(),
        )
    }
}

impl Store for Logged {
    fn display(&self, path: &Path) -> String {
        self.local.display(path)
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        self.log("stat", path).stat(path)
    }

    fn list(&self, path: &Path) -> Result<Vec<reslice_store::Entry>> {
        self.log("list", path).list(path)
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn Source>> {
        self.log("open", path).open(path)
    }
}

#[test]
fn latest_of_a_thousand_steps_looks_into_the_newest_few() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus");
    for (save, prefix) in [
        ("dcp/fsdp2-adam/input", "global_step_"),
        ("zero/stage3-bf16-w4/input/global_step2", "global_step"),
    ] {
        let root = tempfile::tempdir().unwrap();
        let store = Logged::new();
        for step in 0..999 {
            std::os::unix::fs::symlink(
                corpus.join(save),
                root.path().join(format!("{prefix}{step}")),
            )
            .unwrap();
        }
        fs::create_dir(root.path().join(format!("{prefix}999"))).unwrap();
        let latest = reslice::latest(
            &Location::new(store.clone(), root.path()),
            &Options::default(),
        )
        .unwrap();
        assert_eq!(latest.step, Some(998));
        // Beside the newest three, a family may look into one more to learn whose run this is.
        let mut touched = store.touched(root.path(), &["stat", "list", "open"]);
        touched.retain(|name| name.starts_with(prefix));
        assert!(
            touched.len() <= 4
                && touched.ends_with(&[997, 998, 999].map(|step| format!("{prefix}{step}"))),
            "{touched:?}"
        );
        assert!(store.calls.lock().unwrap().len() < 60, "{:#?}", store.calls);
    }
}

/// A run of 1000 saves, whose one weight is NaN from step 617 on.
fn long_run() -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    let header = br#"{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
    for step in 0..1000 {
        let value = if step < 617 { 1.0 } else { f32::NAN };
        let length = (header.len() as u64).to_le_bytes();
        let save = root.path().join(format!("checkpoint-{step}"));
        fs::create_dir(&save).unwrap();
        let bytes = [&length[..], header, &value.to_le_bytes()].concat();
        fs::write(save.join("model.safetensors"), bytes).unwrap();
    }
    root
}

#[test]
fn the_first_bad_save_of_a_thousand_is_found_in_a_dozen() {
    let (root, store) = (long_run(), Logged::new());
    let mut options = Options::default();
    options.first_bad = true;
    let stats = reslice::stats(&Location::new(store.clone(), root.path()), &options).unwrap();
    assert_eq!(stats.search.unwrap().step, Some(617));
    let opened = store.touched(root.path(), &["open", "list"]);
    assert!(opened.len() <= 12, "{opened:?}");
}

#[test]
fn inspect_names_the_other_saves_without_looking_into_them() {
    let root = long_run();
    for source in [root.path().to_owned(), root.path().join("checkpoint-999")] {
        let store = Logged::new();
        let source = Location::new(store.clone(), source);
        let inspection = reslice::inspect(&source, &Options::default()).unwrap();
        assert_eq!(inspection.other_saves.len(), 999);
        assert_eq!(store.touched(root.path(), &["open"]), ["checkpoint-999"]);
        let calls = store.calls.lock().unwrap();
        let is_listing_of_root =
            |(call, path): &&(_, PathBuf)| *call == "list" && path == root.path();
        assert_eq!(calls.iter().filter(is_listing_of_root).count(), 1);
        assert!(calls.len() < 60, "{calls:#?}");
    }
}

#[test]
fn one_rank_of_a_reshard_opens_only_the_files_that_it_needs() {
    let folder = tempfile::tempdir().unwrap();
    let store = Logged::new();
    let root = folder.path().join("run");
    let strategy = |ranks: u64| {
        let file = folder.path().join(format!("{ranks}.json"));
        let layout = json!({ "dev_matrix": [ranks], "tensor_map": [0] });
        fs::write(
            &file,
            json!({ "parallel_strategy_item": {}, "parallel_layout_item": { "w": layout } })
                .to_string(),
        )
        .unwrap();
        Some(file)
    };
    let entries = vec![Entry::new(
        "w",
        Tensor::zeros(DType::F32, vec![64]).unwrap(),
        Role::Weight,
    )];
    let mut options = Options::default();
    options.to_strategy = strategy(64);
    reslice::write(
        Checkpoint {
            entries,
            ..Checkpoint::default()
        },
        &Location::local(&root),
        &options,
    )
    .unwrap();

    options.strategy = strategy(64);
    options.to_strategy = strategy(32);
    options.rank = Some(5);
    let report = reslice::reshard(
        &Location::new(store.clone(), &root),
        &Location::local(folder.path().join("new")),
        &options,
    )
    .unwrap();
    assert_eq!(report.files[0].source_ranks, [10, 11]);
    assert_eq!(store.touched(&root, &["open"]), ["rank_10", "rank_11"]);
}

#[test]
fn one_rank_opens_no_file_only_to_compare_a_replica() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("run");
    let strategy = folder.path().join("strategy.json");
    let layouts = json!({ "w": { "dev_matrix": [4], "tensor_map": [-1] } });
    fs::write(
        &strategy,
        json!({ "parallel_strategy_item": {}, "parallel_layout_item": layouts }).to_string(),
    )
    .unwrap();
    let entries = vec![Entry::new(
        "w",
        Tensor::zeros(DType::F32, vec![8]).unwrap(),
        Role::Weight,
    )];
    let mut options = Options::default();
    options.to_strategy = Some(strategy.clone());
    reslice::write(
        Checkpoint {
            entries,
            ..Checkpoint::default()
        },
        &Location::local(&root),
        &options,
    )
    .unwrap();
    options.strategy = Some(strategy);
    options.rank = Some(0);

    let store = Logged::new();
    let source = Location::new(store.clone(), &root);
    reslice::reshard(
        &source,
        &Location::local(folder.path().join("new")),
        &options,
    )
    .unwrap();
    let opened = reslice::open(&source, &options).unwrap();
    opened
        .read_into(&opened.entry("w").unwrap().tensor, &mut [0; 32])
        .unwrap();
    assert_eq!(store.touched(&root, &["open"]), ["rank_0"]);
}

/// How many entries are listed while `work` runs on a root of `count` ZeRO tags.
fn entries_listed(count: usize, work: &dyn Fn(&Location, &Path)) -> usize {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus");
    let save = corpus.join("zero/stage2-tags/input/global_step2");
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("run");
    fs::create_dir(&root).unwrap();
    for step in 1..=count {
        std::os::unix::fs::symlink(&save, root.join(format!("global_step{step}"))).unwrap();
    }
    fs::write(root.join("latest"), format!("global_step{count}")).unwrap();
    let store = Logged::new();
    work(&Location::new(store.clone(), &root), folder.path());
    let calls = store.calls.lock().unwrap();
    let listings = calls.iter().filter(|(call, _)| *call == "list");
    listings
        .map(|(_, path)| fs::read_dir(path).map_or(0, Iterator::count))
        .sum()
}

fn assert_is_linear(work: &dyn Fn(&Location, &Path)) {
    let few = entries_listed(10, work);
    let many = entries_listed(40, work);
    assert!(many <= 4 * few, "{few} entries for 10 saves, {many} for 40");
}

#[test]
fn listing_all_saves_costs_the_same_for_each() {
    assert_is_linear(&|root, _| {
        let saves = reslice::saves(root, &Options::default()).unwrap();
        assert!(saves.iter().all(|save| save.complete));
    });
}

#[test]
fn watching_costs_the_same_for_each_save() {
    for (state, pattern) in [
        (reslice::State::Model, "out/{step}"),
        (reslice::State::All, "out/{step}.safetensors"),
    ] {
        assert_is_linear(&|root, folder| {
            let mut options = Options::default();
            options.once = true;
            options.state = Some(state);
            let target = Location::local(folder.join(pattern));
            let tell = |event: &reslice::Watched| {
                assert!(matches!(event, reslice::Watched::Converted(_)), "{event:?}");
            };
            reslice::watch(root, &target, &options, tell).unwrap();
        });
    }
}
