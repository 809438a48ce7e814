//! Wherever `prune` is cut off, no save looks complete that is not, no weights are lost, and a rerun finishes the job.

use std::fs;
use std::path::{Path, PathBuf};

use reslice::{Fate, Location, Options};

use crate::store::{Call, Disk, Fault, Faulty};
use crate::{Files, visible};

/// A run, as copies of corpus files and folders.
struct Case {
    /// From `tests/corpus`, and to the run.
    copies: &'static [(&'static str, &'static str)],
    /// A save that is pruned.
    old: &'static str,
}

const TRAINER: Case = Case {
    copies: &[
        ("hf/trainer/input", ""),
        // An export stays, and must not be taken for the save.
        (
            "hf/sharded/input/config.json",
            "checkpoint-9/backup/model.safetensors",
        ),
    ],
    old: "checkpoint-9",
};
const ZERO: Case = Case {
    copies: &[("zero/stage2-tags/input", "")],
    old: "global_step2",
};
const LIGHTNING: Case = Case {
    copies: &[("trainers/nemo-unfinished/input", "")],
    old: "checkpoints/asr--val_loss=0.4151-epoch=0.ckpt",
};
const VERL: Case = Case {
    copies: &[("fsdp/verl-run/input", "")],
    old: "global_step_9",
};
const MINDSPORE: Case = Case {
    copies: &[("mindspore/steps/input", "")],
    old: "rank_0/llama_rank_0-1_2.safetensors",
};

fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        fs::create_dir_all(to.parent().expect("a parent")).expect("a folder");
        return fs::write(to, fs::read(from).expect("read")).expect("write");
    }
    for file in Location::local(from).walk().expect("walk") {
        copy(&from.join(&file.name), &to.join(&file.name));
    }
}

fn options(strips: bool) -> Options {
    let mut options = Options::default();
    options.keep_last = Some(1);
    options.strip_optimizer = strips;
    options.yes = true;
    options.threads = Some(1);
    options
}

/// The files, without the times in markers, and all folders.
fn contents(run: &Path) -> (Files, Vec<PathBuf>) {
    let mut files = visible(run);
    for (path, bytes) in &mut files {
        if path.to_string_lossy().ends_with(".reslice-pruned.json") {
            bytes.clear();
        }
    }
    let mut folders = vec![PathBuf::new()];
    let mut next = 0;
    while let Some(folder) = folders.get(next).cloned() {
        let entries = Location::local(run.join(&folder)).list().expect("list");
        let inner = entries.into_iter().filter(|entry| entry.stat.is_folder);
        folders.extend(inner.map(|entry| folder.join(entry.name)));
        next += 1;
    }
    (files, folders)
}

impl Case {
    fn prepare(&self) -> tempfile::TempDir {
        let scene = tempfile::tempdir().expect("a folder");
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus");
        for (from, to) in self.copies {
            copy(&corpus.join(from), &scene.path().join(to));
        }
        scene
    }

    /// Cuts the job off with `cut(0, ..)`, `cut(1, ..)` and so on, until that says that it never came so far.
    fn survives(&self, strips: bool, cut: impl Fn(usize, &Path, &Options) -> Option<Location>) {
        let options = options(strips);
        let original = self.prepare();
        let before = visible(original.path());
        let newest = |run: &Path| reslice::latest(&Location::local(run), &options).expect("latest");
        let expected = self.prepare();
        reslice::prune(&Location::local(expected.path()), &options).expect("prune");
        let expected = contents(expected.path());
        assert!(expected.0 != before);

        for number in 0.. {
            let scene = self.prepare();
            let run = scene.path();
            let Some(again) = cut(number, run, &options) else {
                return assert!(number > 0);
            };
            assert_eq!(newest(run).tag, newest(original.path()).tag, "{number}");
            assert_complete_saves_are_whole(run, &before, number);
            if strips {
                let [a, b] = [original.path(), run].map(|it| Location::local(it.join(self.old)));
                let diff = reslice::diff(&a, &b, &Options::default());
                assert!(diff.as_ref().is_ok_and(|it| it.equal), "{number}: {diff:?}");
            }
            reslice::prune(&again, &options).expect("the rerun");
            let found = contents(run);
            assert!(
                found == expected,
                "{number}: {:?} {:?}",
                found.0.keys(),
                found.1
            );
            let third = reslice::prune(&again, &options).expect("a third run");
            assert!(third.saves.iter().all(|save| save.fate == Fate::Keep));
        }
    }

    fn survives_faults(&self, strips: bool, fault: impl Fn(usize) -> Fault) {
        self.survives(strips, |number, run, options| {
            let store = Faulty::new(Disk::Ordinary, fault(number));
            let result = reslice::prune(&store.at(run), options);
            assert!(result.is_ok() || store.has_failed(), "{result:?}");
            store.has_failed().then(|| Location::local(run))
        });
    }
}

fn assert_complete_saves_are_whole(run: &Path, before: &Files, number: usize) {
    let now = visible(run);
    for save in reslice::saves(&Location::local(run), &Options::default()).expect("saves") {
        let path = Path::new(&save.path).strip_prefix(run).expect("in the run");
        let is_its = |file: &Path| {
            let ending = format!("-{}.safetensors", save.tag);
            file.starts_with(path) || file.to_string_lossy().ends_with(&ending)
        };
        let mut files = before.iter().filter(|(file, _)| is_its(file));
        let is_whole = files.all(|(file, bytes)| now.get(file) == Some(bytes));
        assert!(is_whole || !save.complete, "{number}: {}", save.tag);
    }
}

#[test]
fn a_killed_deletion_leaves_no_save_that_only_looks_complete() {
    for case in [TRAINER, VERL, MINDSPORE] {
        case.survives_faults(false, Fault::Killed);
    }
}

#[test]
fn a_killed_stripping_loses_no_weights() {
    for case in [TRAINER, ZERO, LIGHTNING] {
        case.survives_faults(true, Fault::Killed);
    }
}

#[test]
fn any_one_call_of_a_prune_may_fail() {
    for call in [Call::Write, Call::Sync, Call::Rename, Call::Remove] {
        TRAINER.survives_faults(false, |number| Fault::Once(call, number));
        ZERO.survives_faults(true, |number| Fault::Once(call, number));
    }
}

#[test]
fn a_failed_read_never_changes_what_prune_would_do() {
    let scene = ZERO.prepare();
    let mut options = options(false);
    options.yes = false;
    let fates = |store: &Faulty| {
        let pruned = reslice::prune(&store.at(scene.path()), &options)?;
        let saves = pruned.saves.into_iter();
        Ok::<_, reslice::Error>(Vec::from_iter(saves.map(|it| (it.fate, it.bytes_freed))))
    };
    let expected = fates(&Faulty::new(Disk::Ordinary, Fault::None)).unwrap();
    for number in 0.. {
        let store = Faulty::new(Disk::Ordinary, Fault::Once(Call::Read, number));
        match fates(&store) {
            Ok(found) => assert_eq!(found, expected, "{store:?}"),
            Err(error) => assert!(error.to_string().contains("injected"), "{store:?}: {error}"),
        }
        if !store.has_failed() {
            return assert!(number > 10);
        }
    }
}

#[test]
fn a_prune_of_a_bucket_may_be_killed_at_any_request() {
    for (case, strips) in [(TRAINER, false), (ZERO, true), (LIGHTNING, true)] {
        case.survives(strips, |number, run, options| {
            crate::bucket::run_until(number, run, |place| drop(reslice::prune(place, options)))
        });
    }
}
