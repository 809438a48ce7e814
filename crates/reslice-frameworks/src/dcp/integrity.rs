//! Megatron's `integrity.json`, which a job that verifies its saves writes and checks: the SHA-256 of every other file in the
//! folder (`dist_checkpointing/validation.py` in megatron-core 0.19).

use std::collections::BTreeMap;

use reslice_core::{Error, Location, OutputFile, Result, Segment};
use serde::Deserialize;

use crate::Audit;
use crate::common::support::read_json;

const FILE: &str = "integrity.json";
const ALGORITHM: &str = "sha256";
const HEX_DIGITS: usize = 64;

#[derive(Deserialize)]
struct Manifest {
    algorithm: Option<String>,
    files: BTreeMap<String, String>,
}

/// Adds what the manifest of a Megatron folder records, if it has one.
pub(super) fn audit(folder: &Location, audit: &mut Audit) {
    match recorded(folder) {
        Ok(digests) => audit.sha256.extend(digests),
        Err(problem) => audit.problems.push(problem),
    }
}

fn recorded(folder: &Location) -> Result<Vec<(Location, String)>> {
    let file = folder.join(FILE);
    if !file.is_file()? {
        return Ok(Vec::new());
    }
    let manifest: Manifest = read_json(&file)?;
    if let Some(other) = manifest
        .algorithm
        .filter(|algorithm| algorithm != ALGORITHM)
    {
        return Err(Error::damaged(
            &file,
            format!("its algorithm is {other:?}, but Megatron knows only {ALGORITHM}"),
        ));
    }
    manifest
        .files
        .into_iter()
        .map(|(name, digest)| Ok((folder.inside(&name)?, digest)))
        .collect()
}

/// Replaces the copy of the source's manifest in the folder `prefix` with a manifest of that folder's new files.
pub(super) fn renew(files: &mut [OutputFile], prefix: &str) {
    let path = format!("{prefix}{FILE}");
    let Some(index) = files.iter().position(|file| file.path == path) else {
        return;
    };
    let in_folder = files
        .iter()
        .filter_map(|file| file.path.strip_prefix(prefix));
    let mut names: Vec<&str> = in_folder
        .filter(|name| *name != FILE && !name.contains('/'))
        .collect();
    names.sort_unstable();

    // A marker is written last, by the worker that finds all other files there.
    let mut manifest = OutputFile::literal(
        path,
        format!("{{\n  \"algorithm\": \"{ALGORITHM}\",\n  \"files\": {{"),
    )
    .marker();
    for (number, name) in names.into_iter().enumerate() {
        let comma = if number == 0 { "" } else { "," };
        let key = serde_json::Value::from(name);
        manifest
            .segments
            .push(Segment::Literal(format!("{comma}\n    {key}: \"").into()));
        manifest
            .sha256_slots
            .push((manifest.segments.len(), format!("{prefix}{name}")));
        manifest
            .segments
            .push(Segment::Literal(vec![b'0'; HEX_DIGITS]));
        manifest.segments.push(Segment::Literal(b"\"".into()));
    }
    manifest.segments.push(Segment::Literal(b"\n  }\n}".into()));
    files[index] = manifest;
}
