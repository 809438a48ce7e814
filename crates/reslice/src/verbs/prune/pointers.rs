//! The saves that something else in the run points to: a tracker or a link.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use reslice_conventions::decimal;
use reslice_core::{Location, Optional, Result};
use reslice_discovery::{Folder, Pruning};

use super::disk::{self, Tree};
use super::fates::Reasons;
use super::survey::Run;

/// How the names of trackers begin: `latest_universal`, `last_checkpoint`, `best_checkpointed_iteration.txt`.
const TRACKER_STARTS: [&str; 3] = ["latest", "last", "best"];
/// A longer file is no tracker.
const TRACKER_BYTES: u64 = 4096;
/// MindFormers' tracker, in each rank's folder, and its key (`record_last_ckpt_to_json` in `core/callback/callback.py`).
const RANK_TRACKER: (&str, &str) = ("meta.json", "last_ckpt_file");
/// As many links in a row as Linux follows.
const MOST_HOPS: usize = 40;

/// Keeps the saves that any tracker names. A run may have several, and discovery follows one.
pub(super) fn keep_tracked(run: &Run, reasons: &mut Reasons) -> Result<()> {
    let mut folders = vec![run.folder.clone(), run.root.clone()];
    for (index, save) in run.saves.iter().enumerate() {
        if save.is_tracked {
            reasons.keep(index, "the tracker names it");
        }
        folders.push(save.candidate.path.parent());
        let roles = save.candidate.other_roles().iter();
        let outside = roles.filter(|role| !save.candidate.path.contains(role));
        folders.extend(outside.map(Location::parent));
    }
    let mut seen = HashSet::new();
    for location in folders.iter().filter(|it| seen.insert(it.path())) {
        let Some(folder) = Folder::list(location).optional()? else {
            continue;
        };
        for entry in &folder.entries {
            let name = &entry.name;
            let is_small = !entry.stat.is_folder && entry.stat.len <= TRACKER_BYTES;
            let is_named_so = TRACKER_STARTS.iter().any(|start| name.starts_with(start));
            if is_small && (is_named_so || name == RANK_TRACKER.0) {
                let target = target_of(&location.join(name))?;
                keep_named(run, &target, &format!("{name} names it"), reasons);
            }
        }
    }
    Ok(())
}

/// The path, tag or step in `tracker`. One that is forbidden is an error, since it may name any save.
fn target_of(tracker: &Location) -> Result<String> {
    use reslice_store::Error::{NotFound, Refused};
    let text = match tracker.read_text() {
        Err(NotFound { .. } | Refused { .. }) => String::new(),
        text => text?,
    };
    let json: serde_json::Value = serde_json::from_str(&text).unwrap_or_default();
    Ok(json[RANK_TRACKER.1].as_str().unwrap_or(text.trim()).into())
}

/// Keeps the saves that `text` names: a step, or a path from any machine.
pub(super) fn keep_named(run: &Run, text: &str, reason: &str, reasons: &mut Reasons) {
    let step = decimal::<u64>(text);
    let names: Vec<_> = text
        .split(['/', '\\'])
        .filter(|it| !it.is_empty())
        .collect();
    // The path may lead into the save.
    let names = &names[names.len().saturating_sub(2)..];
    for (index, save) in run.saves.iter().enumerate() {
        let name = save.candidate.path.name();
        if names.contains(&name.as_str()) || step.is_some() && step == save.step {
            reasons.keep(index, reason);
        }
    }
}

/// Keeps the saves that a link leads to or into, if the link stays. Links are looked for in the run, and right beside it.
pub(super) fn keep_linked(run: &Run, reasons: &mut Reasons) -> Result<()> {
    if run.root.store().is_remote() || !run.root.is_folder()? {
        return Ok(());
    }
    // By real path: the save that each place belongs to, and the links that go with each save.
    let mut owners = HashMap::new();
    let mut own_links = HashMap::new();
    for (index, save) in run.saves.iter().enumerate() {
        if reasons.is_kept(index) {
            continue;
        }
        for path in &save.folders {
            owners.insert(real(&Pruning::locate(&run.folder, path)?), index);
        }
        for part in &save.parts {
            let path = real(&Pruning::locate(&run.folder, &part.path)?);
            if part.is_link {
                own_links.insert(path.clone(), index);
            }
            owners.insert(path, index);
        }
    }
    let mut waiting = HashMap::<usize, Vec<Location>>::new();
    let mut pending = Vec::new();
    for link in links_around(&run.root)? {
        match own_links.get(&real(&link)) {
            Some(&index) => waiting.entry(index).or_default().push(link),
            None => pending.push(link),
        }
    }
    while let Some(link) = pending.pop() {
        for target in hops_of(&link) {
            if let Some(&index) = owners.get(&target) {
                reasons.keep(index, format!("the link {link} leads to it"));
                pending.extend(waiting.remove(&index).unwrap_or_default());
            }
        }
    }
    Ok(())
}

fn links_around(root: &Location) -> Result<Vec<Location>> {
    let above = root.parent();
    let beside = disk::links_in(&above).optional()?.unwrap_or_default();
    let mut links: Vec<_> = beside.iter().map(|name| above.join(name)).collect();
    links.extend(Tree::read(root)?.links.iter().map(|path| root.join(path)));
    Ok(links)
}

/// Each place that `link` leads to in turn.
fn hops_of(link: &Location) -> Vec<PathBuf> {
    let mut hops = vec![link.canonical().path().to_owned()];
    let mut place = real(link);
    while hops.len() <= MOST_HOPS
        && let Ok(target) = std::fs::read_link(&place)
    {
        let folder = place.parent().unwrap_or(Path::new("/"));
        place = real(&Location::local(folder.join(target)));
        hops.push(place.clone());
    }
    hops
}

/// The one spelling of `place`, which may itself be a link.
fn real(place: &Location) -> PathBuf {
    place.parent().canonical().path().join(place.name())
}
