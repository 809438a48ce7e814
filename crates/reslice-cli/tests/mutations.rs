//! Seeded damage to real checkpoints of every family never makes reslice panic, hang or leave files behind.
//!
//! `RESLICE_MUTATIONS=2000` tries that many for each family.
#![allow(clippy::unwrap_used)]

mod support;

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use fastrand::Rng;
use support::{HANG, Scratch, corpus};

const MUTATIONS_PER_FAMILY: u64 = 24;

/// A call that succeeds on a case as it is.
struct Call {
    case: String,
    args: Vec<String>,
}

#[test]
fn damaged_checkpoints_are_read_or_refused() {
    let count = std::env::var("RESLICE_MUTATIONS")
        .map_or(MUTATIONS_PER_FAMILY, |count| count.parse().unwrap());
    let families = folders(&corpus(""));
    assert!(families.len() >= 6, "{families:?}");
    for family in families {
        let calls = calls(&family);
        let refused = (0..count).filter(|&seed| is_refused(&calls, seed)).count();
        assert!(
            refused > 0,
            "no mutation of {family} touched a file that is read"
        );
    }
}

fn is_refused(calls: &[Call], seed: u64) -> bool {
    let mut random = Rng::with_seed(seed);
    let call = &calls[random.usize(..calls.len())];
    let scratch = Scratch::of(&call.case);
    let is_named = |file: &PathBuf| call.args.iter().any(|arg| file.starts_with(arg));
    let file = random
        .choice(
            scratch
                .snapshot("")
                .into_keys()
                .filter(is_named)
                .collect::<Vec<_>>(),
        )
        .unwrap();
    let mut bytes = fs::read(scratch.path(&file)).unwrap();
    mutate(&mut bytes, &mut random);
    fs::write(scratch.path(&file), bytes).unwrap();
    fs::create_dir(scratch.path("out")).unwrap();

    let before = scratch.snapshot("");
    let args = match random.u8(..6) {
        0 => vec!["inspect", &call.args[1]],
        1 => vec!["verify", &call.args[1]],
        _ => call
            .args
            .iter()
            .map(String::as_str)
            .chain(["--no-sync"])
            .collect(),
    };
    let (status, stderr) = run(&scratch, &args);
    let context = format!(
        "seed {seed}, {} of {}: reslice {}\n{stderr}",
        file.display(),
        call.case,
        args.join(" ")
    );
    assert!(
        matches!(status, Some(0..=2)) && !stderr.contains("panicked"),
        "exit {status:?}: {context}"
    );
    assert!(!stderr.contains("Usage:"), "{context}");

    let mut after = scratch.snapshot("");
    after.retain(|path, _| !path.starts_with("out"));
    assert_eq!(after, before, "{context}");
    let left: Vec<_> = fs::read_dir(scratch.path("out"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    let is_result =
        |name: &std::ffi::OsString| status == Some(0) && !name.to_string_lossy().starts_with('.');
    assert!(left.iter().all(is_result), "left {left:?}: {context}");
    status != Some(0)
}

fn mutate(bytes: &mut Vec<u8>, random: &mut Rng) {
    if bytes.is_empty() {
        return bytes.push(random.u8(..));
    }
    // Headers and directories lie at the ends of a file.
    let near = random.usize(..bytes.len().min(1500));
    let at = [
        near,
        near,
        bytes.len() - 1 - near,
        random.usize(..bytes.len()),
    ][random.usize(..4)];
    let end = bytes.len().min(at + random.usize(1..=8));
    match random.u8(..8) {
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(at..end)),
        2 => bytes[at..end].fill(0xff),
        3 => bytes[at..end].fill(0),
        4 => bytes[at] ^= 1 << random.u8(..8),
        // Changing a number mostly leaves a file that parses, and so reaches the checks behind the parser.
        _ => {
            let is_number =
                |at: &usize| bytes[*at].is_ascii_digit() || matches!(bytes[at - 1], b'K' | 0x08);
            let at = (at.max(1)..bytes.len()).find(is_number).unwrap_or(at);
            bytes[at] = if bytes[at].is_ascii_digit() {
                random.u8(b'0'..=b'9')
            } else {
                [0, 1, 3, 127][random.usize(..4)]
            };
        }
    }
}

/// The exit status, or `None` after a signal or a hang, and what was said.
fn run(scratch: &Scratch, args: &[&str]) -> (Option<i32>, String) {
    let mut log: File = tempfile::tempfile().unwrap();
    let mut child = scratch
        .command(args)
        .stdout(Stdio::null())
        .stderr(log.try_clone().unwrap())
        .spawn()
        .unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < HANG {
        std::thread::sleep(Duration::from_millis(2));
    }
    child.kill().unwrap();
    let status = child.wait().unwrap();
    let mut said = Vec::new();
    log.rewind().unwrap();
    log.read_to_end(&mut said).unwrap();
    (status.code(), String::from_utf8_lossy(&said).into())
}

/// The family's checks that write tensors and need no preparing.
fn calls(family: &str) -> Vec<Call> {
    let mut calls = Vec::new();
    for case in folders(&corpus(family))
        .into_iter()
        .map(|case| format!("{family}/{case}"))
    {
        let json: serde_json::Value =
            serde_json::from_slice(&fs::read(corpus(&case).join("case.json")).unwrap()).unwrap();
        for check in json["checks"].as_array().unwrap() {
            let args: Vec<String> = serde_json::from_value(check["args"].clone()).unwrap();
            let is_ready = check.get("tensors").is_some()
                && check.get("prepare").or(check.get("first")).is_none();
            if is_ready
                && matches!(args[0].as_str(), "convert" | "reshard")
                && args.get(2).is_some_and(|to| to.starts_with("out/"))
            {
                calls.push(Call {
                    case: case.clone(),
                    args,
                });
            }
        }
    }
    assert!(!calls.is_empty(), "{family} has no call to mutate");
    calls
}

fn folders(parent: &Path) -> Vec<String> {
    let entries = fs::read_dir(parent)
        .unwrap()
        .map(|entry| entry.unwrap())
        .filter(|entry| entry.path().is_dir());
    let mut names: Vec<String> = entries
        .map(|entry| entry.file_name().into_string().unwrap())
        .collect();
    names.retain(|name| name != "__pycache__");
    names.sort();
    names
}
