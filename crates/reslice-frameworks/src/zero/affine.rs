//! AutoTP's affine maps, which say where each piece of a rank's slice lies in the whole tensor.

use std::collections::HashSet;

use reslice_core::{Error, Region, Result, Tensor, Tiles, Value, row_major_strides};
use reslice_torch_zip::shape_of;

/// The most pieces of one rank's slice. A fused weight has one for each of its parts, or for each head.
const PIECE_LIMIT: usize = 4096;

/// The whole tensor that `map` makes of the tensor-parallel ranks' `slices`.
pub(super) fn join(map: &Value, slices: &[Tensor]) -> Result<Tensor> {
    let shape = map
        .get("logical_shape")
        .as_ref()
        .and_then(shape_of)
        .ok_or_else(malformed)?;
    let ranks = map
        .get("ranks")
        .filter(|ranks| ranks.entry_count() == Some(slices.len()));
    let mut tiles = Vec::new();
    let mut seen = HashSet::new();
    for (rank, held) in ranks
        .and_then(|ranks| ranks.entries())
        .ok_or_else(malformed)?
    {
        let slice = rank
            .as_u64()
            .and_then(|rank| slices.get(rank as usize))
            .ok_or_else(malformed)?;
        let slice = slice.reshape(
            held.get("shard_shape")
                .as_ref()
                .and_then(shape_of)
                .ok_or_else(malformed)?,
        )?;
        let pieces = held.get("pieces").filter(|pieces| {
            pieces
                .item_count()
                .is_some_and(|count| count <= PIECE_LIMIT)
        });
        for piece in pieces
            .and_then(|pieces| pieces.items())
            .ok_or_else(malformed)?
        {
            let Some((region, data)) = place(&piece, &shape, &slice)? else {
                continue;
            };
            // Of the ranks that hold the same piece, the first gives it.
            if seen.insert(region.clone()) {
                tiles.push((region, (data, None)));
            }
        }
    }
    let dtype = slices.first().ok_or_else(malformed)?.dtype();
    if let Some(other) = slices.iter().find(|slice| slice.dtype() != dtype) {
        return Err(Error::mismatch(format!(
            "one slice is {dtype} and another {other}"
        )));
    }
    let tiles = Tiles::new(tiles)?;
    match tiles.hole(&Region::whole(&shape)) {
        Some(hole) => Err(Error::incomplete(format!(
            "its affine map gives the region {hole} to no rank"
        ))),
        None => Tensor::from_pieces(dtype, shape, tiles),
    }
}

/// A piece's box in the whole tensor, and its elements; `None` if it has none.
fn place(piece: &Value, whole: &[u64], slice: &Tensor) -> Result<Option<(Region, Tensor)>> {
    if piece
        .get("scale")
        .is_some_and(|scale| scale.as_f64() != Some(1.0))
    {
        return Err(Error::unsupported(
            "its affine map scales the slices, which is not supported",
        ));
    }
    let shape = piece
        .get("shape")
        .as_ref()
        .and_then(shape_of)
        .ok_or_else(malformed)?;
    if shape.contains(&0) {
        return Ok(None);
    }
    let side = |key, within| {
        let side = piece.get(key).ok_or_else(malformed)?;
        let offset = side
            .item(0)
            .and_then(|it| it.as_u64())
            .ok_or_else(malformed)?;
        let strides = side
            .item(1)
            .as_ref()
            .and_then(shape_of)
            .ok_or_else(malformed)?;
        as_box(&shape, offset, &strides, within).ok_or_else(|| {
            Error::unsupported("its affine map has a piece that is no box, which is not supported")
        })
    };
    let region = side("source", whole)?;
    let from = side("dest", slice.shape())?;
    Ok(Some((region, slice.slice(&from)?)))
}

/// The box of a row-major tensor of shape `within` that a strided view is, if it is one.
///
/// In `[8, 12]`, the view `[8, 6]` at offset 6 with strides `[12, 1]` is the box `[0:8, 6:12]`.
fn as_box(shape: &[u64], offset: u64, strides: &[u64], within: &[u64]) -> Option<Region> {
    let dense = row_major_strides(within);
    let follows_rows = shape
        .iter()
        .zip(strides)
        .zip(&dense)
        .all(|((&len, stride), dense)| len == 1 || stride == dense);
    let mut rest = offset;
    let mut start = Vec::with_capacity(dense.len());
    for stride in &dense {
        start.push(rest / stride);
        rest %= stride;
    }
    let region = Region::at(&start, shape);
    let same_ndim = shape.len() == within.len() && strides.len() == within.len();
    (same_ndim && follows_rows && rest == 0 && region.fits(within)).then_some(region)
}

fn malformed() -> Error {
    Error::mismatch("its entry in `affine_map` is malformed, or is for another number of ranks")
}
