//! MindSpore rank folders, and their strategies.

use anyhow::Result;
use reslice_core::DType;
use serde_json::{Map, json};

use crate::files::derive;
use crate::model::Shapes;

/// mp 4 in both file formats, and the strategy for mp 2 x pp 2.
pub(crate) fn four_ranks(shapes: &Shapes) -> Result<()> {
    let cut = |name: &str| usize::from(name.contains("o_proj") || name.contains("down_proj"));
    strategy("mp4.json", shapes, 4, 1, cut)?;
    strategy("mp2pp2.json", shapes, 2, 2, cut)?;
    let cut =
        |rest: &str| format!("reshard WHOLE {rest} --to-strategy mp4.json --name llama{{rank}}");
    derive(
        shapes,
        DType::F16,
        &[&cut("safetensors"), &cut("ckpt --to mindspore")],
    )
}

/// Every matrix cut by columns over 64 ranks, which leaves rows of a cache line or so.
pub(crate) fn narrow_columns(shapes: &Shapes) -> Result<()> {
    strategy("columns.json", shapes, 64, 1, |_| 1)?;
    derive(
        shapes,
        DType::F16,
        &["reshard WHOLE ranks --to-strategy columns.json"],
    )
}

/// Every tensor cut by rows over `ranks`, and the strategy for half as many.
pub(crate) fn many_ranks(shapes: &Shapes, ranks: u64) -> Result<()> {
    strategy("rows.json", shapes, ranks, 1, |_| 0)?;
    strategy("half.json", shapes, ranks / 2, 1, |_| 0)?;
    derive(
        shapes,
        DType::F16,
        &["reshard WHOLE ranks --to-strategy rows.json"],
    )
}

/// Matrices are cut over `ranks` along the dimension that `cut` gives, and dealt to `stages` in equal runs.
fn strategy(
    path: &str,
    shapes: &Shapes,
    ranks: u64,
    stages: usize,
    cut: impl Fn(&str) -> usize,
) -> Result<()> {
    let mut layouts = Map::new();
    for (index, (name, shape)) in shapes.iter().enumerate() {
        let map: Vec<_> = (0..shape.len())
            .map(|dim| {
                if shape.len() > 1 && dim == cut(name) {
                    0
                } else {
                    -1
                }
            })
            .collect();
        let layout = json!({
            "dev_matrix": [ranks], "tensor_map": map, "field": 0, "opt_weight_shard_step": 0, "opt_weight_shard_size": 0,
        });
        layouts.insert(
            if stages > 1 {
                format!("{}-{name}", index * stages / shapes.len())
            } else {
                name.clone()
            },
            layout,
        );
    }
    let operators = json!({ "MatMul": { "stage": 0, "parallel_strategy": [[ranks, 1]] } });
    let file = json!({ "current_stage": 1, "parallel_strategy_item": operators, "parallel_layout_item": layouts });
    Ok(std::fs::write(path, file.to_string())?)
}
