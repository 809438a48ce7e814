//! The files of one release, and whether they are all there.

use reslice_core::{Error, Location, Rank, Result, Tensor};
use reslice_discovery::Folder;
use reslice_layout::cut::Cut;

use crate::common::support::{decimal, in_parallel};
use crate::common::tensor_parallel::config::Config;
use crate::common::tensor_parallel::{self, ABSENT_FILES_SHOWN, RANK_LIMIT, RankFile};

pub(super) const PARAMS: &str = "params.json";

pub(super) fn file_name(rank: Rank) -> String {
    format!("consolidated.{rank:02}.pth")
}

pub(super) fn rank_of(name: &str) -> Option<Rank> {
    decimal(name.strip_prefix("consolidated.")?.strip_suffix(".pth")?)
        .filter(|&rank| file_name(rank) == name)
}

/// Whether `file` is one rank's of several.
pub(crate) fn has_siblings(file: &Location) -> Result<bool> {
    Ok(rank_of(&file.name()).is_some() && file.parent().join(file_name(1)).is_file()?)
}

pub(super) fn present_ranks(folder: &Folder) -> Vec<Rank> {
    let mut ranks: Vec<_> = folder.files().filter_map(rank_of).collect();
    ranks.sort_unstable();
    ranks
}

/// The sizes in a `params.json`.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) dim: u64,
    pub(super) heads: u64,
    pub(super) kv_heads: u64,
    pub(super) head_size: u64,
}

impl Shape {
    pub(super) fn of(params: &Config) -> Result<Self> {
        let dim = params.required("dim")?;
        let heads = params.required("n_heads")?;
        let kv_heads = params.count("n_kv_heads").unwrap_or(heads);
        Ok(Self {
            dim,
            heads,
            kv_heads,
            head_size: params.count("head_dim").unwrap_or(dim / heads),
        })
    }

    /// With more ranks than key heads, neighbouring ranks may hold one and the same head.
    pub(super) fn repeated_heads(self, name: &str, piece: &Tensor, tp: Rank) -> Option<Cut> {
        let is_one_head = [".wk.weight", ".wv.weight"]
            .iter()
            .any(|end| name.ends_with(end))
            && piece.shape().first() == Some(&self.head_size);
        let heads = Rank::try_from(self.kv_heads)
            .ok()
            .filter(|&heads| is_one_head && heads < tp && tp.is_multiple_of(heads))?;
        Cut::on_grid(&[heads, tp / heads], &[vec![0]]).ok()
    }
}

/// A folder whose files are all there.
pub(super) struct Release {
    pub(super) folder: Folder,
    pub(super) shape: Shape,
    pub(super) ranks: Vec<RankFile>,
}

impl Release {
    /// Fails with at least one problem.
    pub(super) fn open(location: &Location) -> Result<Self, Vec<Error>> {
        let folder = Folder::list(location).map_err(|problem| vec![problem])?;
        let shape = Config::read(&location.join(PARAMS))
            .and_then(|params| Shape::of(&params))
            .map_err(|it| vec![it])?;
        let present = present_ranks(&folder);
        let load = |&rank: &Rank| {
            let file = location.join(file_name(rank));
            Ok(RankFile::new(
                &file,
                rank,
                tensor_parallel::weights(&tensor_parallel::open(&file)?, "")?,
            ))
        };
        let mut ranks = Vec::new();
        let mut problems = Vec::new();
        for loaded in in_parallel(&present, load) {
            match loaded {
                Ok(rank) => ranks.push(rank),
                Err(problem) => problems.push(problem),
            }
        }
        // No file records the number of ranks, but each holds its share of the columns of `wo`.
        let weights = ranks.first().map(RankFile::weights).unwrap_or_default();
        let wo = weights
            .iter()
            .find(|entry| entry.name.ends_with(".wo.weight"));
        let by_width = wo.and_then(|wo| wo.tensor.shape().get(1).copied());
        let by_names = present.last().map_or(1, |&last| u64::from(last) + 1);
        let columns = shape.heads * shape.head_size;
        let tp = by_width.map_or(by_names, |width| columns.checked_div(width).unwrap_or(0));
        if tp < by_names || tp > RANK_LIMIT || by_width.is_some_and(|width| width * tp != columns) {
            let params = location.join(PARAMS);
            let width = by_width.unwrap_or(0);
            return Err(vec![Error::mismatch(format!(
                "{params} gives `wo` {columns} columns, but there are files for {by_names} ranks with {width} each"
            ))]);
        }
        let absent = (0..tp as Rank)
            .filter(|rank| present.binary_search(rank).is_err())
            .take(ABSENT_FILES_SHOWN);
        problems.extend(absent.map(|rank| {
            Error::incomplete(format!(
                "{} is missing; the model has {tp} ranks",
                location.join(file_name(rank))
            ))
        }));
        if problems.is_empty() {
            Ok(Self {
                folder,
                shape,
                ranks,
            })
        } else {
            Err(problems)
        }
    }
}
