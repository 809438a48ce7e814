//! Tensors that know which ranks hold them, so that a plan can tell which ranks it needs.

use reslice_core::{Piece, Pieces, Rank, Region, Result, Tensor};

/// The same tensor, as held by `rank`.
pub(crate) fn of_rank(tensor: &Tensor, rank: Rank) -> Result<Tensor> {
    struct Held(Tensor, Rank);

    impl Pieces for Held {
        fn within(&self, _: &Region) -> Result<Vec<Piece>> {
            Ok(vec![Piece {
                region: Region::whole(self.0.shape()),
                data: self.0.clone(),
                rank: Some(self.1),
            }])
        }
    }

    if tensor.refusal().is_some() {
        return Ok(tensor.clone());
    }
    Tensor::from_pieces(
        tensor.dtype(),
        tensor.shape().to_vec(),
        Held(tensor.clone(), rank),
    )
}

/// The blocks of ranks `first_rank` and up, end to end along `dim`; `None` unless they are sound and alike.
///
/// This is the usual cut. One node for all its blocks saves a quarter of the memory that a large save takes.
pub(super) fn in_a_row(blocks: Vec<Tensor>, dim: usize, first_rank: Rank) -> Option<Tensor> {
    let first = blocks.first().filter(|first| first.element_count() > 0)?;
    let dtype = first.dtype();
    let mut shape = first.shape().to_vec();
    let is_alike = |block: &Tensor| {
        block.dtype() == dtype && block.shape() == shape && block.refusal().is_none()
    };
    if !blocks.iter().all(is_alike) {
        return None;
    }
    let len = *shape.get(dim)?;
    shape[dim] = len.checked_mul(blocks.len() as u64)?;
    Tensor::from_pieces(
        dtype,
        shape,
        Row {
            blocks,
            dim,
            len,
            first_rank,
        },
    )
    .ok()
}

struct Row {
    blocks: Vec<Tensor>,
    dim: usize,
    /// Of one block, along `dim`.
    len: u64,
    first_rank: Rank,
}

impl Pieces for Row {
    fn within(&self, region: &Region) -> Result<Vec<Piece>> {
        let touched = region
            .get(self.dim)
            .map_or(0..0, |it| it.start / self.len..it.end.div_ceil(self.len));
        let piece = |index: u64| {
            let data = self.blocks.get(index as usize)?.clone();
            let region = Region::whole(data.shape())
                .with(self.dim, index * self.len..(index + 1) * self.len);
            Some(Piece {
                region,
                data,
                rank: Some(self.first_rank + index as Rank),
            })
        };
        Ok(touched.map_while(piece).collect())
    }
}
