//! The layouts of all of a job's tensors, stage by stage.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use reslice_core::{Error, Rank, Result};

use crate::Layout;
use crate::matrix::RANK_LIMIT;

/// Which pipeline stages hold each tensor, and how their ranks share it.
///
/// All stages have as many ranks, and stage `s` has those from `s * width` on. A tensor that is not listed is whole
/// on every rank.
///
/// ```
/// use reslice_layout::{Layout, Listing, Strategy};
///
/// let rows = |ranks, stage, name: &str| {
///     Layout::new(&[ranks], &[vec![0]]).map(|layout| Listing { stage, name: name.into(), layout, shape: None })
/// };
/// let source = Strategy::new([rows(3, 0, "embedding")?, rows(3, 1, "head")?])?;
/// let target = Strategy::new([rows(2, 0, "embedding")?, rows(2, 0, "head")?])?;
/// assert_eq!(source.ranks_of(1), 3..6);
/// // The second half of each tensor lies in its last two thirds.
/// assert_eq!(source.holders_for(Some(&target), 1)?, [[1], [2], [4], [5]]);
/// # Ok::<(), reslice_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Strategy {
    width: Rank,
    stages: BTreeSet<u32>,
    tensors: Vec<Listed>,
    by_name: HashMap<String, usize>,
}

/// One stage's layout of one tensor: what a [`Strategy`] is built from.
#[derive(Clone, Debug)]
pub struct Listing {
    /// The pipeline stage.
    pub stage: u32,
    /// The tensor.
    pub name: String,
    /// How the stage's ranks share it.
    pub layout: Layout,
    /// Its whole shape, if that is known.
    pub shape: Option<Vec<u64>>,
}

/// What a [`Strategy`] says of one tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listed {
    /// The tensor.
    pub name: String,
    /// Its whole shape, if that is known.
    pub shape: Option<Vec<u64>>,
    /// The stages that hold it, ascending, each with its layout. A shared embedding has several.
    pub layouts: Vec<(u32, Arc<Layout>)>,
}

impl Listed {
    /// Its layout in `stage`, if that stage holds it.
    pub fn in_stage(&self, stage: u32) -> Option<&Arc<Layout>> {
        self.layouts
            .binary_search_by_key(&stage, |(stage, _)| *stage)
            .ok()
            .map(|index| &self.layouts[index].1)
    }
}

impl Strategy {
    /// Fails if there are no listings, or if they disagree on the number of ranks in a stage.
    pub fn new(listings: impl IntoIterator<Item = Listing>) -> Result<Self> {
        let mut listings: Vec<_> = listings.into_iter().collect();
        listings.sort_by_key(|listing| listing.stage);
        let width = listings.iter().map(|listing| listing.layout.ranks()).max();
        let width = width.ok_or_else(|| Error::mismatch("the strategy lists no tensor"))?;
        let mut strategy = Self {
            width,
            stages: BTreeSet::new(),
            tensors: Vec::new(),
            by_name: HashMap::new(),
        };
        let mut distinct = HashSet::new();
        for listing in listings {
            let name = listing.name.clone();
            strategy
                .add(listing, &mut distinct)
                .map_err(|error| error.in_tensor(&name))?;
        }
        Ok(strategy)
    }

    fn add(&mut self, listing: Listing, distinct: &mut HashSet<Arc<Layout>>) -> Result<()> {
        let Listing {
            stage,
            name,
            mut layout,
            shape,
        } = listing;
        let ranks = layout.ranks();
        let width = self.width;
        if stage >= RANK_LIMIT / width {
            return Err(Error::limit(format!(
                "stage {stage} of {width} ranks is over the limit of {RANK_LIMIT} ranks"
            )));
        }
        if ranks != width && !layout.is_whole() {
            return Err(Error::mismatch(format!(
                "it is cut over {ranks} ranks, but other tensors over {width}"
            )));
        }
        if ranks != width {
            layout = Layout::new(&[width], &vec![Vec::new(); layout.tensor_map().len()])?;
        }
        let layout = distinct
            .get(&layout)
            .cloned()
            .unwrap_or_else(|| Arc::new(layout));
        distinct.insert(layout.clone());
        let index = *self
            .by_name
            .entry(name.clone())
            .or_insert(self.tensors.len());
        if index == self.tensors.len() {
            self.tensors.push(Listed {
                name,
                shape,
                layouts: Vec::new(),
            });
        }
        match self.tensors[index].in_stage(stage) {
            Some(earlier) if *earlier != layout => {
                return Err(Error::mismatch(format!(
                    "stage {stage} has two different layouts for it"
                )));
            }
            Some(_) => {}
            None => self.tensors[index].layouts.push((stage, layout)),
        }
        self.stages.insert(stage);
        Ok(())
    }

    /// The number of ranks in each stage.
    pub fn width(&self) -> Rank {
        self.width
    }

    /// The stages that it describes. One rank's strategy file describes only that rank's.
    pub fn stages(&self) -> &BTreeSet<u32> {
        &self.stages
    }

    /// The number of ranks up to the end of its last stage.
    pub fn world_size(&self) -> Rank {
        self.stages
            .last()
            .map_or(0, |&last| self.ranks_of(last).end)
    }

    /// The ranks of `stage`.
    pub fn ranks_of(&self, stage: u32) -> Range<Rank> {
        stage.saturating_mul(self.width)..stage.saturating_add(1).saturating_mul(self.width)
    }

    /// The stage of `rank`, or an error if the strategy does not describe that rank.
    pub fn stage_of(&self, rank: Rank) -> Result<u32> {
        let stage = rank / self.width;
        if self.stages.contains(&stage) {
            return Ok(stage);
        }
        let first = self.stages.first().map_or(0, |first| first * self.width);
        let last = self.world_size() - 1;
        let gap = if (first..last).contains(&rank) {
            format!(", without stage {stage}")
        } else {
            String::new()
        };
        Err(Error::invalid(format!(
            "there is no rank {rank} in a strategy for ranks {first} to {last}{gap}"
        )))
    }

    /// The tensors, in the order of their lowest stages.
    pub fn tensors(&self) -> &[Listed] {
        &self.tensors
    }

    /// What it says of this tensor.
    pub fn get(&self, name: &str) -> Option<&Listed> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// For each block that `rank` of `target` needs, the ranks of this strategy that hold it: one of each list will
    /// do. No list comes twice. Without a target, all tensors are needed whole.
    pub fn holders_for(&self, target: Option<&Self>, rank: Rank) -> Result<Vec<Vec<Rank>>> {
        let target_stage = target.map(|target| target.stage_of(rank)).transpose()?;
        let whole = Layout::new(&[], &[])?;
        let mut seen = HashSet::new();
        let mut holders = BTreeSet::new();
        for listed in &self.tensors {
            let wanted = match target
                .and_then(|target| target.get(&listed.name))
                .zip(target_stage)
            {
                Some((theirs, stage)) => theirs.in_stage(stage).map(|layout| &**layout),
                None => Some(&whole),
            };
            let (Some(wanted), Some((stage, layout))) = (wanted, listed.layouts.first()) else {
                continue;
            };
            if seen.insert((stage, layout, wanted)) {
                let global = |block: &[u64]| -> Vec<Rank> {
                    layout
                        .holders(block)
                        .iter()
                        .map(|rank| stage * self.width + rank)
                        .collect()
                };
                holders.extend(
                    layout
                        .blocks_for(wanted, rank)
                        .iter()
                        .map(Vec::as_slice)
                        .map(global),
                );
            }
        }
        Ok(holders.into_iter().collect())
    }
}
