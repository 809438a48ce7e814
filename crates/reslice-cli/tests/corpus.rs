//! Runs every `case.json` under `tests/corpus`: checkpoints that real frameworks wrote, and what must come of them.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod support;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use support::{Scratch, copy, corpus, outcome};

#[derive(Deserialize)]
struct Case {
    checks: Vec<Check>,
}

/// `tests/corpus/README.md` describes the keys.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Check {
    args: Vec<String>,
    first: Vec<Vec<String>>,
    prepare: Prepare,
    tensors: BTreeMap<String, String>,
    stdout_has: Vec<String>,
    fails_naming: Option<Vec<String>>,
    warns_naming: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Prepare {
    mkdir: Vec<String>,
    copy: BTreeMap<String, String>,
    remove: Vec<String>,
    write: BTreeMap<String, String>,
    truncate: BTreeMap<String, u64>,
    flip: BTreeMap<String, usize>,
    symlink: BTreeMap<String, String>,
    mtime: BTreeMap<String, u64>,
}

macro_rules! families {
    ($($family:ident)*) => {
        $(#[test] fn $family() { run_family(stringify!($family)) })*

        #[test]
        fn every_family_is_run() {
            assert_eq!(folders(""), [$(stringify!($family)),*]);
        }
    };
}

families!(align colossalai dcp fsdp gguf hf megatron mindspore torch torchtitan trainers zero);

fn folders(parent: &str) -> Vec<String> {
    let entries = fs::read_dir(corpus(parent))
        .unwrap()
        .map(|entry| entry.unwrap())
        .filter(|entry| entry.path().is_dir());
    let mut names: Vec<_> = entries
        .map(|entry| entry.file_name().into_string().unwrap())
        .filter(|name| name != "__pycache__")
        .collect();
    names.sort();
    names
}

fn run_family(family: &str) {
    let cases = folders(family);
    assert!(!cases.is_empty());
    for name in cases.iter().map(|case| format!("{family}/{case}")) {
        let case: Case =
            serde_json::from_slice(&fs::read(corpus(&name).join("case.json")).unwrap()).unwrap();
        case.checks.iter().for_each(|check| run_check(&name, check));
    }
}

fn run_check(case: &str, check: &Check) {
    let scratch = Scratch::of(case);
    let about = format!("{case}: {}", check.args.join(" "));
    assert!(
        !check.tensors.is_empty() || !check.stdout_has.is_empty() || check.fails_naming.is_some(),
        "{about} expects nothing"
    );
    prepare(&scratch, &check.prepare);
    let input = scratch.snapshot("");
    fs::create_dir(scratch.path("out")).unwrap();
    for args in &check.first {
        let step = outcome(&mut scratch.command(args));
        assert_eq!(step.status, Some(0), "{case}: {args:?}: {}", step.stderr);
    }
    let before = scratch.snapshot("");
    let result = outcome(&mut scratch.command(&check.args));
    let after = scratch.snapshot("");
    assert!(
        input
            .iter()
            .all(|(path, hash)| after.get(path) == Some(hash)),
        "{about} changed its input"
    );
    if check.fails_naming.is_some() {
        assert!(
            matches!(result.status, Some(1 | 2)) && !result.stderr.is_empty(),
            "{about}: {result:?}"
        );
        assert_eq!(after, before, "{about}");
    } else {
        assert_eq!(result.status, Some(0), "{about}: {}", result.stderr);
    }
    for word in check
        .fails_naming
        .iter()
        .flatten()
        .chain(&check.warns_naming)
    {
        assert!(
            result.stderr.to_lowercase().contains(&word.to_lowercase()),
            "{about}: no {word:?} in {}",
            result.stderr
        );
    }
    for text in &check.stdout_has {
        assert!(
            result.stdout.contains(text),
            "{about}: no {text:?} in {}",
            result.stdout
        );
    }
    for (glob, expected) in &check.tensors {
        let glob = globset::GlobBuilder::new(glob)
            .literal_separator(true)
            .build()
            .unwrap()
            .compile_matcher();
        let mut found: Vec<_> = after
            .keys()
            .filter(|path| glob.is_match(path))
            .flat_map(|path| scratch.digests(path))
            .collect();
        found.sort();
        assert_eq!(found, Vec::from_iter(scratch.expected(expected)), "{about}");
    }
}

fn prepare(scratch: &Scratch, steps: &Prepare) {
    steps
        .mkdir
        .iter()
        .for_each(|name| fs::create_dir_all(scratch.path(name)).unwrap());
    steps
        .copy
        .iter()
        .for_each(|(new, old)| copy(&scratch.path(old), &scratch.path(new)));
    for path in steps.remove.iter().map(|name| scratch.path(name)) {
        if path.is_dir() {
            fs::remove_dir_all(path)
        } else {
            fs::remove_file(path)
        }
        .unwrap();
    }
    steps
        .write
        .iter()
        .for_each(|(name, text)| scratch.write(name, text));
    for (name, &len) in &steps.truncate {
        File::options()
            .write(true)
            .open(scratch.path(name))
            .unwrap()
            .set_len(len)
            .unwrap();
    }
    for (name, &offset) in &steps.flip {
        let mut bytes = fs::read(scratch.path(name)).unwrap();
        bytes[offset] ^= 0xFF;
        fs::write(scratch.path(name), bytes).unwrap();
    }
    for (name, target) in &steps.symlink {
        fs::create_dir_all(scratch.path(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, scratch.path(name)).unwrap();
    }
    for (name, &seconds) in &steps.mtime {
        File::open(scratch.path(name))
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
            .unwrap();
    }
}
