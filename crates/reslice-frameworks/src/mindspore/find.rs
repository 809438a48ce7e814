//! Groups the files of rank folders, or of one folder, into saves.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use reslice_core::{Error, Location, Rank, Result};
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
        let (a, b) = (&a.path, &b.path);
        return Err(Error::invalid(format!(
            "no step tells {a} from {b}; give one of the files, or pick one with --suffix"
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
        (save.tag, save.position) = (tag(&name), name.position);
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
    (save.tag, save.position) = (tag(&files[0].name), files[0].name.position);
    save.files = files.iter().map(|file| file.location.clone()).collect();
    save.modified = files.iter().filter_map(|file| file.modified).max();
    save
}

fn rank_folders(folder: &Folder) -> BTreeMap<Rank, Location> {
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
    let (mut stepped, mut others): (Vec<_>, Vec<_>) = checkpoint_files(folder, 0)
        .into_iter()
        .partition(|file| file.name.position.is_some());
    let kinds = stepped
        .iter()
        .take(SNIFF_LIMIT)
        .map(|file| Kind::of(&file.location.open()?));
    let kinds: Vec<_> = kinds
        .filter_map(Result::ok)
        .filter(|kind| *kind != Kind::Empty)
        .collect();
    if !kinds.is_empty() && kinds.iter().all(|kind| *kind == Kind::Other) {
        stepped.clear();
    }
    let is_ours = |file: &File| {
        let kind = file
            .location
            .open()
            .map_err(Error::from)
            .and_then(|span| Kind::of(&span));
        !matches!(kind, Ok(Kind::Strategy)) && is_mindspores(&file.location, false).unwrap_or(false)
    };
    if !others.iter().take(SNIFF_LIMIT).any(is_ours) {
        others.clear();
    }
    Ok(stepped
        .into_iter()
        .chain(others.into_iter().filter(is_ours))
        .collect())
}

/// Each file's prefix, with `{rank}` wherever that makes it the prefix of more ranks.
fn patterns(files: &[(Rank, &FileName)]) -> Vec<String> {
    let distinct: HashMap<_, _> = files
        .iter()
        .map(|&(rank, name)| ((rank, name.prefix()), name))
        .collect();
    let readings: HashMap<_, _> = distinct
        .into_iter()
        .map(|(key, name)| (key, name.patterns(key.0)))
        .collect();
    let mut ranks_with: HashMap<&str, usize> = HashMap::new();
    readings
        .values()
        .flatten()
        .for_each(|pattern| *ranks_with.entry(pattern).or_default() += 1);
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
    let mut series_of = HashMap::new();
    if files
        .iter()
        .zip(&keys)
        .all(|(file, key)| *series_of.entry(file.rank).or_insert(&key.series) == &key.series)
    {
        keys.iter_mut().for_each(|key| key.series.clear());
    }
    let mut groups: BTreeMap<Key, Vec<File>> = BTreeMap::new();
    keys.into_iter()
        .zip(files)
        .for_each(|(key, file)| groups.entry(key).or_default().push(file));
    groups.into_iter().rev().collect()
}

/// The files of one save.
pub(super) struct Files {
    pub(super) root: Location,
    tag: String,
    /// A rank has several if stages were written apart. Outside rank folders, there is only rank 0.
    pub(super) by_rank: BTreeMap<Rank, Vec<Location>>,
    /// The ranks that have a folder, with a file of this save or without.
    pub(super) folders: BTreeSet<Rank>,
}

impl Files {
    pub(super) fn of(save: &Save) -> Result<Self> {
        let mut files = Self {
            root: save.root.clone(),
            tag: save.tag.clone(),
            by_rank: BTreeMap::new(),
            folders: BTreeSet::new(),
        };
        if save.path.parent().canonical().path() == save.root.canonical().path() {
            files.by_rank.insert(0, save.files.clone());
            return Ok(files);
        }
        files.folders = rank_folders(&Folder::list(&save.root)?)
            .into_keys()
            .collect();
        for file in &save.files {
            files
                .by_rank
                .entry(folder_rank(&file.parent().name()).unwrap_or(0))
                .or_default()
                .push(file.clone());
        }
        Ok(files)
    }

    /// The files of all ranks, if `save` was found within one rank's folder.
    pub(super) fn of_whole_step(save: &Save) -> Result<Self> {
        let files = Self::of(save)?;
        let Some(rank) = folder_rank(&save.root.name()).filter(|_| files.folders.is_empty()) else {
            return Ok(files);
        };
        let root = Folder::list(&save.root.parent())?;
        let is_given = |file: &File| file.rank == rank && file.location.name() == save.path.name();
        match group(in_rank_folders(&root)?)
            .into_iter()
            .find(|(_, files)| files.iter().any(is_given))
        {
            Some((_, files)) => Self::of(&self::save(&root.location, &files)),
            None => Ok(Self {
                by_rank: BTreeMap::from([(rank, save.files.clone())]),
                ..files
            }),
        }
    }

    /// Puts `given` in the place of those ranks' files. If the source is one of them, they are all that there is.
    pub(super) fn with_given(save: &Save, given: &[(Rank, Location)]) -> Result<Self> {
        let source = save.path.canonical();
        let mut files = Self::of(save)?;
        if files.folders.is_empty()
            && given
                .iter()
                .any(|(_, file)| file.canonical().path() == source.path())
        {
            files.by_rank.clear();
        } else {
            files = Self::of_whole_step(save)?;
        }
        files
            .by_rank
            .retain(|rank, _| given.iter().all(|(other, _)| other != rank));
        for (rank, file) in given {
            file.open()?;
            files.by_rank.entry(*rank).or_default().push(file.clone());
        }
        let placed =
            |file: &Location| Some((FileName::parse(&file.name())?.position?, file.clone()));
        let positions: BTreeMap<_, _> = files
            .by_rank
            .values()
            .flatten()
            .filter_map(placed)
            .collect();
        match positions.values().collect::<Vec<_>>()[..] {
            [a, b, ..] => Err(Error::mismatch(format!(
                "by their names, {a} and {b} are of different steps"
            ))),
            _ => Ok(files),
        }
    }

    /// The stem of the files, with `{rank}` where they have their rank.
    pub(super) fn stem(&self) -> Option<String> {
        let named = |(&rank, files): (&Rank, &Vec<Location>)| {
            let name = FileName::parse(&files.first()?.name())?;
            Some((name.declared_rank().unwrap_or(rank), name))
        };
        let names: Vec<_> = self.by_rank.iter().filter_map(named).collect();
        let patterns = patterns(
            &names
                .iter()
                .map(|(rank, name)| (*rank, name))
                .collect::<Vec<_>>(),
        );
        Some(format!(
            "{}{}",
            patterns.first()?,
            names.first()?.1.ending()
        ))
    }

    /// An error for each rank that has a folder, but no file of this save.
    pub(super) fn lacks(&self) -> impl Iterator<Item = Error> {
        self.folders
            .iter()
            .filter(|rank| !self.by_rank.contains_key(rank))
            .map(|&rank| self.lacking(rank))
    }

    /// An error if stages were written apart, and one before the last has no file. The last one's loss cannot be seen.
    pub(super) fn lacking_part(&self) -> Option<Error> {
        let in_folders = self
            .folders
            .iter()
            .filter_map(|rank| self.by_rank.get(rank));
        let parts: BTreeSet<_> = in_folders.flatten().filter_map(part_of).collect();
        let (absent, _) = (0..).zip(parts).find(|(expected, part)| expected != part)?;
        let Self { tag, root, .. } = self;
        Some(Error::incomplete(format!(
            "the save {tag} in {root} is in parts, but has no _part{absent} files"
        )))
    }

    pub(super) fn lacking(&self, rank: Rank) -> Error {
        Error::incomplete(format!(
            "rank {rank} has no file of the save {} in {}",
            self.tag, self.root
        ))
    }
}
