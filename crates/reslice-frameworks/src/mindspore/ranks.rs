//! The ranks' files, opened when first needed and kept small: a thousand ranks list the same thousand tensors.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use foldhash::HashSet;
use reslice_conventions::mindspore::may_differ_among_ranks;
use reslice_core::{DType, Error, Location, Op, Optional, Rank, Result, Span, Tensor};
use reslice_layout::Holdings;

use super::contents::Contents;
use super::files::Files;
use super::find::part_of;
use crate::common::support::in_parallel;
use crate::common::support::some_of;

/// Counters that are equal on all ranks of one save.
const STEP_COUNTERS: [&str; 3] = ["global_step", "step_num", "epoch_num"];

/// For each of [`STEP_COUNTERS`], a value and the file that shows it.
type Counters = [Option<(i64, String)>; STEP_COUNTERS.len()];

pub(super) struct Ranks {
    pub(super) files: Files,
    opened: BTreeMap<Rank, OnceLock<Result<RankFile>>>,
    shared: Mutex<Shared>,
    /// What files that are opened after [`check_steps`](Self::check_steps) must agree with.
    counters: OnceLock<Counters>,
}

/// One rank's file, or the union of its parts.
#[derive(Default)]
pub(super) struct RankFile {
    parts: Vec<Span>,
    table: Arc<Table>,
    /// The tensors that are in slices, or cannot be read.
    irregular: Vec<Tensor>,
    counters: Counters,
    pub(super) texts: BTreeMap<String, String>,
    pub(super) is_deduplicated: bool,
    pub(super) has_crc: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct Form {
    name: String,
    dtype: DType,
    shape: Vec<u64>,
}

/// What the ranks' files have in common is kept once.
#[derive(Default)]
struct Shared {
    forms: HashSet<Arc<Form>>,
    tables: HashSet<Arc<Table>>,
}

/// The tensors of a rank, and where they lie. The ranks of a stage mostly have equal tables.
#[derive(Default, PartialEq, Eq, Hash)]
struct Table {
    slots: Vec<Slot>,
    /// Indices of `slots`, in the order of their names.
    by_name: Vec<u32>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Slot {
    Plain {
        form: Arc<Form>,
        part: u32,
        bytes: Range<u64>,
    },
    /// Its index among the file's irregular tensors.
    Irregular(Arc<Form>, usize),
}

impl Slot {
    fn name(&self) -> &str {
        let (Self::Plain { form, .. } | Self::Irregular(form, _)) = self;
        &form.name
    }
}

impl Table {
    fn new(slots: Vec<Slot>) -> Self {
        let mut by_name: Vec<_> = (0..slots.len() as u32).collect();
        by_name.sort_by_key(|&index| slots[index as usize].name());
        Self { slots, by_name }
    }

    fn find(&self, name: &str) -> Option<usize> {
        let place = self
            .by_name
            .binary_search_by_key(&name, |&index| self.slots[index as usize].name())
            .ok()?;
        Some(self.by_name[place] as usize)
    }
}

/// The one copy of `value` that `known` keeps.
fn intern<T: Eq + Hash>(known: &mut HashSet<Arc<T>>, value: T) -> Arc<T> {
    if let Some(kept) = known.get(&value) {
        return kept.clone();
    }
    let kept = Arc::new(value);
    known.insert(kept.clone());
    kept
}

impl Ranks {
    pub(super) fn new(files: Files) -> Self {
        let opened = files
            .by_rank
            .keys()
            .map(|&rank| (rank, OnceLock::new()))
            .collect();
        Self {
            files,
            opened,
            shared: Mutex::default(),
            counters: OnceLock::new(),
        }
    }

    /// Those of `ranks` that have a file.
    pub(super) fn present(&self, ranks: Range<Rank>) -> Vec<Rank> {
        self.opened.range(ranks).map(|(&rank, _)| rank).collect()
    }

    pub(super) fn all(&self) -> Vec<Rank> {
        self.opened.keys().copied().collect()
    }

    pub(super) fn is_present(&self, rank: Rank) -> bool {
        self.opened.contains_key(&rank)
    }

    pub(super) fn is_opened(&self, rank: Rank) -> bool {
        self.opened
            .get(&rank)
            .is_some_and(|file| file.get().is_some())
    }

    /// That rank's file, if it has one.
    pub(super) fn open(&self, rank: Rank) -> Result<Option<&RankFile>> {
        let (Some(opened), Some(parts)) = (self.opened.get(&rank), self.files.by_rank.get(&rank))
        else {
            return Ok(None);
        };
        opened
            .get_or_init(|| RankFile::open(parts, &self.shared))
            .as_ref()
            .map(Some)
            .map_err(Error::clone)
    }

    /// Opens all of these at once. What fails is among the [`faults`](Self::faults).
    pub(super) fn open_many(&self, ranks: &[Rank]) {
        in_parallel(ranks, |&rank| self.open(rank).is_ok());
    }

    /// The sound files among those of `ranks` that have been opened.
    pub(super) fn sound(&self, ranks: Range<Rank>) -> impl Iterator<Item = (Rank, &RankFile)> {
        self.opened
            .range(ranks)
            .filter_map(|(&rank, file)| Some((rank, file.get()?.as_ref().ok()?)))
    }

    /// Why files of `ranks` could not be opened.
    pub(super) fn faults(&self, ranks: Range<Rank>) -> impl Iterator<Item = &Error> {
        self.opened
            .range(ranks)
            .filter_map(|(_, file)| file.get()?.as_ref().err())
    }

    /// Fails if the disk or the network kept a file from opening. No replica stands in for such a file.
    pub(super) fn check_store(&self) -> Result<()> {
        for opened in self.opened.values().filter_map(OnceLock::get) {
            opened.as_ref().map_err(Error::clone).optional()?;
        }
        Ok(())
    }

    /// Fails if the files that have been opened show different steps.
    pub(super) fn check_steps(&self) -> Result<()> {
        let mut counters = Counters::default();
        for (_, file) in self.sound(0..Rank::MAX) {
            join_counters(&mut counters, &file.counters)?;
        }
        self.counters.get_or_init(|| counters);
        Ok(())
    }

    /// Says why none of `holders` has a tensor.
    pub(super) fn absent(&self, holders: &[Rank]) -> Error {
        let (present, absent): (Vec<Rank>, Vec<Rank>) =
            holders.iter().partition(|&&rank| self.is_present(rank));
        let files: Vec<_> = present
            .iter()
            .filter_map(|rank| self.files.by_rank.get(rank)?.first())
            .collect();
        let mut reasons = Vec::new();
        if !absent.is_empty() {
            reasons.push(format!(
                "{} has no file of this save for rank {}",
                self.files.root,
                some_of(&absent)
            ));
        }
        if !files.is_empty() {
            reasons.push(format!("it is not in {}", some_of(&files)));
        }
        let reasons = reasons.join(", and ");
        let which = if holders.len() == 1 {
            "rank"
        } else {
            "one of the ranks"
        };
        Error::incomplete(format!(
            "it needs the piece of {which} {}, but {reasons}",
            some_of(holders)
        ))
    }
}

/// The pieces of one tensor.
#[derive(Clone)]
pub(super) struct Held {
    pub(super) ranks: Arc<Ranks>,
    pub(super) name: Arc<str>,
    /// Its slot in the last file. Ranks list their tensors in one order, and a search of each misses the cache.
    last_slot: Arc<AtomicUsize>,
}

impl Held {
    pub(super) fn new(ranks: &Arc<Ranks>, name: &str) -> Self {
        Self {
            ranks: ranks.clone(),
            name: name.into(),
            last_slot: Arc::default(),
        }
    }
}

impl Holdings for Held {
    fn load(&self, rank: Rank) -> Result<Option<Tensor>> {
        let Some(file) = self.ranks.open(rank)? else {
            return Ok(None);
        };
        if let Some(counters) = self.ranks.counters.get() {
            check_counters(counters, &file.counters)?;
        }
        let mut slot = self.last_slot.load(Relaxed);
        if file.table.slots.get(slot).map(Slot::name) != Some(&*self.name) {
            let Some(found) = file.table.find(&self.name) else {
                return Ok(None);
            };
            self.last_slot.store(found, Relaxed);
            slot = found;
        }
        file.tensor_in(slot).map(Some)
    }

    fn may_hold(&self, rank: Rank) -> bool {
        self.ranks.is_present(rank)
    }

    fn must_match(&self) -> bool {
        !may_differ_among_ranks(&self.name)
    }

    fn absent(&self, holders: &[Rank]) -> Error {
        self.ranks.absent(holders)
    }
}

impl RankFile {
    fn open(parts: &[Location], shared: &Mutex<Shared>) -> Result<Self> {
        let (of_stages, whole): (Vec<_>, Vec<_>) =
            parts.iter().partition(|file| part_of(file).is_some());
        if let (Some(part), Some(whole)) = (of_stages.first(), whole.first()) {
            return Err(Error::mismatch(format!(
                "{whole} and {part} were written by two jobs; keep one job's files"
            )));
        }
        let mut file = Self::default();
        for part in parts {
            let contents = Contents::open(part)?;
            join_counters(&mut file.counters, &read_counters(&contents)?)?;
            file.add(
                contents,
                &mut shared.lock().unwrap_or_else(PoisonError::into_inner),
            );
        }
        Ok(file)
    }

    /// Counters and shared embeddings are in several parts. The lowest stage's counts.
    fn add(&mut self, contents: Contents, shared: &mut Shared) {
        self.has_crc |= contents.has_crc();
        self.is_deduplicated |= contents.is_deduplicated;
        let mut slots = self.table.slots.clone();
        slots.reserve_exact(contents.tensors.len());
        for (name, tensor) in contents.tensors {
            if self.has(&name) {
                continue;
            }
            let form = Form {
                name,
                dtype: tensor.dtype(),
                shape: tensor.shape().to_vec(),
            };
            let form = intern(&mut shared.forms, form);
            slots.push(match tensor.op() {
                Op::Stored(stored) if Arc::ptr_eq(stored.span.source(), contents.span.source()) => {
                    let start = stored.span.start() - contents.span.start();
                    Slot::Plain {
                        form,
                        part: self.parts.len() as u32,
                        bytes: start..start + stored.span.len(),
                    }
                }
                _ => {
                    self.irregular.push(tensor);
                    Slot::Irregular(form, self.irregular.len() - 1)
                }
            });
        }
        self.parts.push(contents.span);
        for (key, text) in contents.texts {
            self.texts.entry(key).or_insert(text);
        }
        self.table = intern(&mut shared.tables, Table::new(slots));
    }

    /// In the file's order.
    pub(super) fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.table.slots.iter().map(Slot::name)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.table.find(name).is_some()
    }

    pub(super) fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.table
            .find(name)
            .map(|slot| self.tensor_in(slot))
            .transpose()
    }

    fn tensor_in(&self, slot: usize) -> Result<Tensor> {
        match &self.table.slots[slot] {
            Slot::Plain { form, part, bytes } => {
                let span =
                    self.parts[*part as usize].slice(bytes.start, bytes.end - bytes.start)?;
                Tensor::stored(span, form.dtype, form.shape.clone())
            }
            Slot::Irregular(_, index) => Ok(self.irregular[*index].clone()),
        }
    }
}

fn read_counters(contents: &Contents) -> Result<Counters> {
    let mut counters = Counters::default();
    for (name, tensor) in contents
        .tensors
        .iter()
        .filter(|(_, tensor)| tensor.element_count() == 1)
    {
        let Some(index) = STEP_COUNTERS.iter().position(|counter| counter == name) else {
            continue;
        };
        let value = match tensor.dtype() {
            DType::I32 => reslice_exec::read(tensor)?
                .try_into()
                .map(|bytes| i32::from_le_bytes(bytes).into()),
            DType::I64 => reslice_exec::read(tensor)?
                .try_into()
                .map(i64::from_le_bytes),
            _ => continue,
        };
        counters[index] = value.ok().map(|value| (value, contents.span.name().into()));
    }
    Ok(counters)
}

fn check_counters(ours: &Counters, theirs: &Counters) -> Result<()> {
    for (counter, pair) in STEP_COUNTERS.iter().zip(ours.iter().zip(theirs)) {
        if let (Some((a, first)), Some((b, second))) = pair
            && a != b
        {
            let values = format!("{counter} is {a} in {first} and {b} in {second}");
            return Err(Error::mismatch(format!(
                "the ranks' files are of different steps: {values}"
            )));
        }
    }
    Ok(())
}

fn join_counters(ours: &mut Counters, theirs: &Counters) -> Result<()> {
    check_counters(ours, theirs)?;
    for (ours, theirs) in ours.iter_mut().zip(theirs) {
        if ours.is_none() {
            ours.clone_from(theirs);
        }
    }
    Ok(())
}
