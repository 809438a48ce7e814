//! Reads tensors into the caller's memory.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use reslice_core::{Error, Result, Tensor};
use reslice_plan::{Choice, Intake, Taken, in_parallel, lower, outline};
use reslice_store::Source;

use crate::Executor;
use crate::executor::{DEFAULT_BLOCK, refuse_overflow};
use crate::fill::Filler;
use crate::tally::Tallies;

/// The largest tensor that [`read`] returns.
const READ_LIMIT: u64 = 1 << 30;

/// Some elements of a tensor, and where they go.
struct Block<'a> {
    name: &'a str,
    tensor: &'a Tensor,
    choice: Choice,
    elements: Range<u64>,
    buffer: &'a mut [u8],
}

/// What reading some tensors takes.
#[derive(Default)]
struct Needs {
    intake: Intake,
    sources: HashMap<usize, Arc<dyn Source>>,
}

impl Executor {
    /// Fills `buffer`, which must have the tensor's size, with its elements in row-major order.
    pub fn read_into(&self, tensor: &Tensor, buffer: &mut [u8]) -> Result<()> {
        self.read_each_into(vec![("", tensor, buffer)])
    }

    /// As [`read_into`](Self::read_into) for each tensor, which errors call by the name before it.
    ///
    /// They are one job: a checksum is checked if together they take half of what it covers.
    pub fn read_each_into(&self, reads: Vec<(&str, &Tensor, &mut [u8])>) -> Result<()> {
        if let Some((name, tensor, buffer)) = reads
            .iter()
            .find(|read| read.2.len() as u64 != read.1.byte_len())
        {
            let misfit = Error::invalid(format!(
                "{tensor} does not fit a buffer of {} bytes",
                buffer.len()
            ));
            return Err(misfit.in_tensor(name));
        }
        let tensors: Vec<_> = reads
            .iter()
            .enumerate()
            .map(|(turn, read)| (read.0, read.1, self.choice(turn)))
            .collect();
        let Needs { intake, sources } = self.install(|| Needs::of_all(&tensors))?;
        let due = intake.into_due();
        let tallies = Tallies::new(&due);
        let blocks = reads
            .into_iter()
            .enumerate()
            .flat_map(|(turn, read)| self.blocks_of(read, turn));
        let filled = self.run(
            blocks,
            || self.filler(&tallies),
            |filler, block| self.read_block(filler, block),
        );
        self.finish(filled, &tallies, &sources.into_values().collect::<Vec<_>>())
    }

    fn choice(&self, turn: usize) -> Choice {
        if self.settings.compare_replicas {
            Choice::default().comparing_one(turn)
        } else {
            Choice::default()
        }
    }

    fn blocks_of<'a>(
        &self,
        (name, tensor, buffer): (&'a str, &'a Tensor, &'a mut [u8]),
        turn: usize,
    ) -> impl Iterator<Item = Block<'a>> + use<'a> {
        let size = tensor.dtype().size();
        let per_block = (self.large_block() / size).max(1);
        let choice = self.choice(turn);
        let firsts = (0..).step_by(per_block as usize);
        buffer
            .chunks_mut((per_block * size) as usize)
            .zip(firsts)
            .map(move |(buffer, first)| {
                let elements = first..first + buffer.len() as u64 / size;
                Block {
                    name,
                    tensor,
                    choice: choice.clone(),
                    elements,
                    buffer,
                }
            })
    }

    fn read_block(
        &self,
        filler: &mut Filler,
        Block {
            name,
            tensor,
            choice,
            elements,
            buffer,
        }: Block,
    ) -> Result<()> {
        let differences =
            lower(tensor, elements, &choice).and_then(|work| filler.fill_work(work, buffer));
        for difference in differences.map_err(|error| error.in_tensor(name))? {
            difference.refuse(name, &self.settings.notes)?;
        }
        if filler.overflows.drain(..).next().is_some() {
            refuse_overflow(name, &self.settings.notes)?;
        }
        Ok(())
    }
}

impl Needs {
    /// Each tensor comes with its name, and the replicas to read.
    fn of_all(tensors: &[(&str, &Tensor, Choice)]) -> Result<Self> {
        let mut all = Self::default();
        for needs in in_parallel(tensors, |(name, tensor, choice)| {
            Self::of(name, tensor, choice)
        }) {
            let Self { intake, sources } = needs?;
            for taken in intake.into_vec() {
                all.intake.add(taken);
            }
            all.sources.extend(sources);
        }
        Ok(all)
    }

    fn of(name: &str, tensor: &Tensor, choice: &Choice) -> Result<Self> {
        let work = outline(tensor, choice);
        let work = work.map_err(|error| error.in_tensor(name))?;
        let name = Arc::from(name);
        let mut needs = Self::default();
        work.for_each_copy(&mut |copy| {
            needs.intake.add_copy(copy, Some(&name));
            let file = copy.source.whole().unwrap_or(&copy.source);
            needs
                .sources
                .entry(Arc::as_ptr(file).addr())
                .or_insert_with(|| file.clone());
        });
        Ok(needs)
    }
}

/// The bytes of a small tensor, such as a sample of a weight, read on this thread. No checksum is checked.
pub fn read(tensor: &Tensor) -> Result<Vec<u8>> {
    if tensor.byte_len() > READ_LIMIT {
        return Err(Error::limit(format!(
            "{tensor} is too large to be read whole"
        )));
    }
    let work = lower(tensor, 0..tensor.element_count(), &Choice::default())?;
    let mut bytes = vec![0; tensor.byte_len() as usize];
    let differences =
        Filler::new(DEFAULT_BLOCK, false, &Tallies::default()).fill_work(work, &mut bytes)?;
    differences
        .into_iter()
        .next()
        .map_or(Ok(bytes), |difference| Err(difference.error))
}

/// As [`read`], for a number that goes into an output, such as a step counter. If it has a checksum to itself, or
/// nearly so, that must hold.
pub fn read_checked(tensor: &Tensor) -> Result<Vec<u8>> {
    let bytes = read(tensor)?;
    for Taken { checksum, .. } in Needs::of("", tensor, &Choice::default())?.intake.into_due() {
        let checksum = checksum.get();
        if checksum.span.len() > READ_LIMIT {
            continue;
        }
        if let Some(reason) = checksum.mismatch(crc32fast::hash(&checksum.span.read_all()?)) {
            return Err(Error::damaged(checksum.span.name(), reason));
        }
    }
    Ok(bytes)
}
