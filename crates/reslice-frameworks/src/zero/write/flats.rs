//! Whole parameters, laid out as the ranks' flat tensors.

use std::sync::Arc;

use reslice_core::{DType, Piece, Pieces, Rank, Region, Result, Tensor};
use reslice_layout::flat::Partition;

/// One kind of state, such as the masters, of a group or sub-group.
pub(super) enum Flats {
    /// Stages 1 and 2: all ranks' tensors end to end.
    Group {
        padded: Tensor,
        partition: Partition,
    },
    /// Stage 3.
    SubGroup(Arc<SubGroup>),
}

pub(super) struct SubGroup {
    dtype: DType,
    params: Vec<(Tensor, Partition)>,
    /// Where each parameter's piece ends in a rank's tensor.
    ends: Vec<u64>,
}

impl Flats {
    /// `params` end to end, each followed by its gap.
    pub(super) fn group(params: &[Tensor], gaps: &[u64], ranks: Rank) -> Result<Self> {
        let dtype = common_dtype(params);
        let mut runs = Vec::with_capacity(params.len() + 1);
        for (param, &gap) in params.iter().zip(gaps) {
            runs.push(param.cast(dtype)?.flatten()?);
            if gap > 0 {
                runs.push(Tensor::zeros(dtype, vec![gap])?);
            }
        }
        let partition = Partition::of_group(
            runs.iter()
                .map(Tensor::element_count)
                .fold(0, u64::saturating_add),
            ranks,
        );
        let padding =
            partition.piece_len().saturating_mul(ranks.into()) - partition.element_count();
        runs.push(Tensor::zeros(dtype, vec![padding])?);
        Ok(Self::Group {
            padded: Tensor::concat(runs, 0)?,
            partition,
        })
    }

    pub(super) fn sub_group(params: &[Tensor], ranks: Rank) -> Result<Self> {
        let dtype = common_dtype(params);
        let mut sub_group = SubGroup {
            dtype,
            params: Vec::new(),
            ends: Vec::new(),
        };
        for param in params {
            let partition = Partition::of_parameter(param.element_count(), ranks);
            sub_group
                .ends
                .push(sub_group.len().saturating_add(partition.piece_len()));
            sub_group
                .params
                .push((param.cast(dtype)?.flatten()?, partition));
        }
        Ok(Self::SubGroup(Arc::new(sub_group)))
    }

    /// The tensor of `rank`. Only stages 1 and 2 can leave out the padding at its end.
    pub(super) fn of_rank(&self, rank: Rank, with_padding: bool) -> Result<Tensor> {
        match self {
            Self::Group { padded, partition } if with_padding => {
                let start = u64::from(rank) * partition.piece_len();
                padded.narrow(0, start..start + partition.piece_len())
            }
            Self::Group { padded, partition } => padded.narrow(0, partition.held_by(rank)),
            Self::SubGroup(sub_group) => Tensor::from_pieces(
                sub_group.dtype,
                vec![sub_group.len()],
                OfRank {
                    sub_group: sub_group.clone(),
                    rank,
                },
            ),
        }
    }
}

/// Only an edit makes the dtypes of one group differ.
fn common_dtype(params: &[Tensor]) -> DType {
    let first = params.first().map(Tensor::dtype);
    first
        .filter(|&first| params.iter().all(|param| param.dtype() == first))
        .unwrap_or(DType::F32)
}

impl SubGroup {
    fn len(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }
}

/// Lazy, since a node for each parameter on each rank would be millions.
struct OfRank {
    sub_group: Arc<SubGroup>,
    rank: Rank,
}

impl Pieces for OfRank {
    fn within(&self, region: &Region) -> Result<Vec<Piece>> {
        let SubGroup {
            dtype,
            params,
            ends,
        } = &*self.sub_group;
        let wanted = region.first().cloned().unwrap_or_default();
        let first = ends.partition_point(|&end| end <= wanted.start);
        let mut pieces = Vec::new();
        for ((param, partition), &end) in params[first..].iter().zip(&ends[first..]) {
            let start = end - partition.piece_len();
            let padding = partition.padding_of(self.rank);
            if start >= wanted.end {
                break;
            }
            let held = Region::from(vec![start..end - padding]);
            let padded = Region::from(vec![end - padding..end]);
            if held.overlaps(region) {
                pieces.push(Piece {
                    region: held,
                    data: param.narrow(0, partition.held_by(self.rank))?,
                    rank: None,
                });
            }
            if padded.overlaps(region) {
                pieces.push(Piece {
                    region: padded,
                    data: Tensor::zeros(*dtype, vec![padding])?,
                    rank: None,
                });
            }
        }
        Ok(pieces)
    }
}
