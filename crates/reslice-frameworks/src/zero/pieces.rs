//! Tensors that lie in one piece on each data-parallel rank, found by arithmetic.

use reslice_core::{DType, Piece, Pieces, Rank, Region, Result, Tensor};
use reslice_layout::flat::Partition;

/// The 1-D tensor that `partition` cuts. `piece(index, len)` gives the first `len` elements of a piece, and the
/// rank that holds them.
pub(super) fn joined(
    dtype: DType,
    partition: Partition,
    piece: impl Fn(usize, u64) -> Result<(Rank, Tensor)> + Send + Sync + 'static,
) -> Result<Tensor> {
    Tensor::from_pieces(
        dtype,
        vec![partition.element_count()],
        Partitioned { partition, piece },
    )
}

struct Partitioned<F> {
    partition: Partition,
    piece: F,
}

impl<F: Fn(usize, u64) -> Result<(Rank, Tensor)> + Send + Sync> Pieces for Partitioned<F> {
    fn within(&self, region: &Region) -> Result<Vec<Piece>> {
        let piece = |index: Rank| {
            let held = self.partition.held_by(index);
            let (rank, data) = (self.piece)(index as usize, held.end - held.start)?;
            Ok(Piece {
                region: vec![held].into(),
                data,
                rank: Some(rank),
            })
        };
        self.partition
            .holders(region.first().cloned().unwrap_or_default())
            .map(piece)
            .collect()
    }
}
