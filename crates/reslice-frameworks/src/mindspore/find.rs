//! Groups the files of rank folders, or of one folder, into saves.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use reslice_core::{Error, Location, Optional, Rank, Result, Setting, message};
use reslice_discovery::{Folder, Save, Selection};
use reslice_mindspore_ckpt::Kind;

use super::NAME;
use super::contents::is_mindspores;
use super::names::{FileName, Format, folder_rank, split_restart};
use crate::common::support::in_parallel;

/// How many files of a plain folder are looked into before it counts as another framework's.
const SNIFF_LIMIT: usize = 8;

#[derive(Clone)]
struct File {
    rank: Rank,
    name: FileName,
    location: Location,
    modified: Option<SystemTime>,
}

/// What the files of one save share. The fields are in the order of newness.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    position: Option<(u64, u64)>,
    restart: u64,
    ending: String,
    series: String,
    format: Format,
}

/// The saves in `folder`, newest first.
pub(super) fn saves(folder: &Folder, selection: &Selection) -> Result<Option<Vec<Save>>> {
    let mut files = in_rank_folders(folder)?;
    if files.is_empty() {
        files = in_plain_folder(folder)?;
    }
    if files.is_empty() {
        return Ok(None);
    }
    let mut groups = group(files);
    let step_of = numbering(groups.iter().filter_map(|(key, _)| key.position).collect());
    if let Some(suffix) = &selection.suffix {
        groups.retain(|(_, files)| files.iter().any(|file| file.name.has_suffix(suffix)));
    }
    // `best.ckpt` says nothing of its age, so it is never what a job falls back to.
    if selection.tag.is_none() && groups.iter().any(|(key, _)| key.position.is_some()) {
        groups.retain(|(key, _)| key.position.is_some());
    }
    let saves: Vec<_> = groups
        .iter()
        .map(|(key, files)| save(&folder.location, files).at_step(key.position.and_then(step_of)))
        .collect();
    let asked = |save: &Save| {
        selection.step.is_none_or(|step| save.step == Some(step))
            && selection.tag.as_ref().is_none_or(|tag| &save.tag == tag)
    };
    let mut candidates = groups
        .iter()
        .map(|(key, _)| key)
        .zip(&saves)
        .filter(|(_, save)| asked(save));
    if let Some((first, a)) = candidates.next()
        && let Some((_, b)) =
            candidates.find(|(key, _)| key.position == first.position && key.series != first.series)
    {
        let a = &a.path;
        let b = &b.path;
        return Err(Error::invalid(message!(
            "no step tells {a} from {b}; give one of the files, or pick one with {}",
            Setting::Suffix
        )));
    }
    Ok(Some(saves))
}

/// The save of this file alone.
pub(super) fn by_file(file: &Location) -> Result<Option<Save>> {
    let name = FileName::parse(&file.name());
    let is_a_ranks = name.is_some() && folder_rank(&file.parent().name()).is_some();
    if !is_mindspores(file, is_a_ranks)? {
        return Ok(None);
    }
    let mut save = Save::new(NAME, &file.parent(), file.clone());
    save.files = vec![file.clone()];
    if let Some(name) = name {
        save.tag = tag(&name);
        save.position = name.position;
        save.step = name.position.map(|(epoch, _)| epoch);
    }
    Ok(Some(save))
}

/// Names count steps within an epoch, so the number of a save is whichever of the two tells the saves apart.
fn numbering(positions: BTreeSet<(u64, u64)>) -> fn((u64, u64)) -> Option<u64> {
    match positions
        .iter()
        .map(|(epoch, _)| epoch)
        .collect::<BTreeSet<_>>()
        .len()
    {
        epochs if epochs == positions.len() => |(epoch, _)| Some(epoch),
        1 => |(_, step)| Some(step),
        _ => |_| None,
    }
}

/// The source stage that `file` was written for, if it is one stage's part.
pub(super) fn part_of(file: &Location) -> Option<u32> {
    FileName::parse(&file.name())?.part
}

fn tag(name: &FileName) -> String {
    name.ending().strip_prefix('-').unwrap_or(&name.stem).into()
}

fn save(root: &Location, files: &[File]) -> Save {
    let mut save = Save::new(NAME, root, files[0].location.clone());
    save.tag = tag(&files[0].name);
    save.position = files[0].name.position;
    save.files = files.iter().map(|file| file.location.clone()).collect();
    save.modified = files.iter().filter_map(|file| file.modified).max();
    save
}

pub(super) fn rank_folders(folder: &Folder) -> BTreeMap<Rank, Location> {
    folder
        .folders()
        .filter_map(|name| Some((folder_rank(name)?, folder.location.join(name))))
        .collect()
}

fn checkpoint_files(folder: &Folder, rank: Rank) -> Vec<File> {
    let files = folder
        .entries
        .iter()
        .filter(|entry| !entry.stat.is_folder && !entry.name.starts_with('.'));
    let file = |entry: &reslice_store::Entry| {
        let name = FileName::parse(&entry.name)
            .filter(|name| name.position.is_some() || !name.stem.contains("strategy"))?;
        Some(File {
            rank,
            name,
            location: folder.location.join(&entry.name),
            modified: entry.stat.modified,
        })
    };
    files.filter_map(file).collect()
}

fn in_rank_folders(folder: &Folder) -> Result<Vec<File>> {
    let folders: Vec<_> = rank_folders(folder).into_iter().collect();
    let listings = in_parallel(&folders, |(rank, folder)| {
        Ok(checkpoint_files(&Folder::list(folder)?, *rank))
    });
    Ok(listings
        .into_iter()
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .flatten()
        .collect())
}

/// `.ckpt` is also what strategies and Lightning's files are called, so here the content decides.
fn in_plain_folder(folder: &Folder) -> Result<Vec<File>> {
    let (mut files, others): (Vec<_>, Vec<_>) = checkpoint_files(folder, 0)
        .into_iter()
        .partition(|file| file.name.position.is_some());
    let mut kinds = Vec::new();
    for file in files.iter().take(SNIFF_LIMIT) {
        kinds.extend(kind_of(file)?.filter(|kind| *kind != Kind::Empty));
    }
    if !kinds.is_empty() && kinds.iter().all(|kind| *kind == Kind::Other) {
        files.clear();
    }
    let mut has_own = false;
    for (index, file) in others.into_iter().enumerate() {
        if index == SNIFF_LIMIT && !has_own {
            break;
        }
        if is_checkpoint(&file)? {
            has_own = true;
            files.push(file);
        }
    }
    Ok(files)
}

/// `None` for a file that is gone, forbidden or damaged.
fn kind_of(file: &File) -> Result<Option<Kind>> {
    match file.location.open().optional()? {
        Some(span) => Kind::of(&span).optional(),
        None => Ok(None),
    }
}

fn is_checkpoint(file: &File) -> Result<bool> {
    if kind_of(file)? == Some(Kind::Strategy) {
        return Ok(false);
    }
    Ok(is_mindspores(&file.location, false).optional()? == Some(true))
}

/// Each file's prefix, with `{rank}` wherever that makes it the prefix of more ranks.
pub(super) fn patterns(files: &[(Rank, &FileName)]) -> Vec<String> {
    let distinct: HashMap<_, _> = files
        .iter()
        .map(|&(rank, name)| ((rank, name.prefix()), name))
        .collect();
    let readings: HashMap<_, _> = distinct
        .into_iter()
        .map(|(key, name)| (key, name.patterns(key.0)))
        .collect();
    let mut ranks_with: HashMap<&str, usize> = HashMap::new();
    for pattern in readings.values().flatten() {
        *ranks_with.entry(pattern).or_default() += 1;
    }
    let best = |&(rank, name): &(Rank, &FileName)| {
        let likeliest_last = readings[&(rank, name.prefix())].iter().rev();
        likeliest_last
            .max_by_key(|pattern| ranks_with[pattern.as_str()])
            .cloned()
            .unwrap_or_default()
    };
    files.iter().map(best).collect()
}

/// The files of each save, newest save first, lowest rank first.
fn group(mut files: Vec<File>) -> Vec<(Key, Vec<File>)> {
    files.sort_by_key(|file| (file.rank, file.name.part));
    let patterns = patterns(
        &files
            .iter()
            .map(|file| (file.rank, &file.name))
            .collect::<Vec<_>>(),
    );
    let key = |(file, pattern): (&File, &String)| {
        let FileName {
            position, format, ..
        } = file.name;
        let (series, restart) = if position.is_some() {
            split_restart(pattern)
        } else {
            (pattern.as_str(), 0)
        };
        Key {
            position,
            restart,
            ending: file.name.ending().into(),
            series: series.into(),
            format,
        }
    };
    let mut keys: Vec<_> = files.iter().zip(&patterns).map(key).collect();
    // Where no rank has two series, what ranks call theirs (by host, say) plays no part.
    if has_one_series_per_rank(&files, &keys) {
        for key in &mut keys {
            key.series.clear();
        }
    }
    let mut groups: BTreeMap<Key, Vec<File>> = BTreeMap::new();
    for (key, file) in keys.into_iter().zip(files) {
        groups.entry(key).or_default().push(file);
    }
    groups.into_iter().rev().collect()
}

fn has_one_series_per_rank(files: &[File], keys: &[Key]) -> bool {
    let mut series_of = HashMap::new();
    for (file, key) in files.iter().zip(keys) {
        if *series_of.entry(file.rank).or_insert(&key.series) != &key.series {
            return false;
        }
    }
    true
}

/// The save in the rank folders of `root` to which the file `name` of `rank` belongs.
pub(super) fn save_with(root: &Folder, rank: Rank, name: &str) -> Result<Option<Save>> {
    let is_given = |file: &File| file.rank == rank && file.location.name() == name;
    let groups = group(in_rank_folders(root)?);
    let found = groups.iter().find(|(_, files)| files.iter().any(is_given));
    Ok(found.map(|(_, files)| save(&root.location, files)))
}
