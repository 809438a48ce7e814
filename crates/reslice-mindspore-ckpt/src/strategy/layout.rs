//! Between a layout and its message.

use reslice_core::{Error, Result};
use reslice_layout::{Layout, Rows};

use super::proto::{Axes, ParallelLayouts, RowNumbers, Sizes};

pub(super) fn from_message(message: &ParallelLayouts) -> Result<Layout> {
    let matrix = message
        .dev_matrix
        .first()
        .map_or(&[][..], |sizes| &sizes.dim);
    let layout = Layout::new(matrix, &tensor_map(&message.tensor_map)?)?;
    if let Some(counts) = message
        .param_split_shape
        .first()
        .filter(|counts| !counts.dim.is_empty())
    {
        let counts = counts
            .dim
            .iter()
            .map(|&count| natural(count, "param_split_shape"));
        return layout.with_row_counts(&counts.collect::<Result<Vec<_>>>()?);
    }
    if message.field > 0 {
        return layout.with_fields(natural(message.field.into(), "field")?);
    }
    let shards = match (message.opt_weight_shard_step, message.opt_weight_shard_size) {
        (0, _) | (_, 0) => 1,
        (_, -1) => layout.replicas(),
        (_, size) => natural(size.into(), "opt_weight_shard_size")?,
    };
    layout.with_optimizer_shards(shards)
}

/// One entry has an axis for each dimension. Several have a list of axes each, and an empty one only makes them several.
fn tensor_map(entries: &[Axes]) -> Result<Vec<Vec<usize>>> {
    let axes = |numbers: &[i32]| {
        numbers
            .iter()
            .filter(|&&number| number != -1)
            .map(|&number| natural(number.into(), "tensor_map"))
            .collect()
    };
    match entries {
        [flat] => flat.dim.chunks(1).map(axes).collect(),
        _ => entries
            .iter()
            .filter(|entry| !entry.dim.is_empty())
            .map(|entry| axes(&entry.dim))
            .collect(),
    }
}

fn natural<T: TryFrom<i64>>(number: i64, field: &str) -> Result<T> {
    T::try_from(number).map_err(|_| Error::mismatch(format!("{field} cannot be {number}")))
}

pub(super) fn to_message(layout: &Layout) -> ParallelLayouts {
    let numbers = |axes: &Vec<usize>| {
        if axes.is_empty() {
            vec![-1]
        } else {
            axes.iter().map(|&a| a as i32).collect()
        }
    };
    let per_dimension = layout.tensor_map().iter().map(numbers);
    let entries: Vec<Vec<i32>> = match layout.tensor_map() {
        map if map.iter().all(|axes| axes.len() <= 1) => vec![per_dimension.flatten().collect()],
        map => per_dimension
            .chain((map.len() == 1).then(Vec::new))
            .collect(),
    };
    let mut message = ParallelLayouts {
        dev_matrix: vec![Sizes {
            dim: layout.device_matrix().to_vec(),
        }],
        tensor_map: entries.into_iter().map(|dim| Axes { dim }).collect(),
        ..ParallelLayouts::default()
    };
    if layout.optimizer_shards() > 1 {
        message.opt_weight_shard_step = layout.optimizer_step() as i32;
        message.opt_weight_shard_size = if layout.replicas() == 1 {
            -1
        } else {
            layout.optimizer_shards() as i32
        };
    }
    match layout.rows() {
        Rows::Even => {}
        Rows::Fields(fields) => message.field = *fields as i32,
        Rows::Ending(ends) => {
            let bounds: Vec<i64> = [0]
                .iter()
                .chain(ends)
                .map(|&row| row.cast_signed())
                .collect();
            let counts = bounds
                .array_windows()
                .map(|[start, end]| end.wrapping_sub(*start))
                .collect();
            message.param_split_shape = vec![RowNumbers { dim: counts }];
            message.indices_offset = vec![RowNumbers {
                dim: bounds[..ends.len()].to_vec(),
            }];
        }
    }
    message
}

/// Whether the two give each rank the same elements.
pub(super) fn agree(a: &ParallelLayouts, b: &ParallelLayouts) -> bool {
    a == b || matches!((from_message(a), from_message(b)), (Ok(a), Ok(b)) if a == b)
}

/// MindSpore takes entry 0 of each list without looking.
pub(super) fn with_every_entry(mut message: ParallelLayouts) -> ParallelLayouts {
    fn fill<T: Default>(entries: &mut Vec<T>) {
        entries.resize_with(entries.len().max(1), T::default);
    }
    fill(&mut message.dev_matrix);
    fill(&mut message.tensor_map);
    fill(&mut message.param_split_shape);
    fill(&mut message.indices_offset);
    message
}
