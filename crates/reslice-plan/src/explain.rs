//! An operator stack as text.

use reslice_core::{ElementOp, Kernel, Op, Region, Tensor, row_major_strides};

/// The most inputs of one operator that are shown.
const SHOWN: usize = 16;

/// How `tensor` comes from stored bytes: a line for each operator, with its inputs indented below it.
pub fn explain(tensor: &Tensor) -> Vec<String> {
    let mut lines = Vec::new();
    describe(tensor, "", 0, &mut lines);
    lines
}

fn describe(tensor: &Tensor, label: &str, depth: usize, lines: &mut Vec<String>) {
    let (what, inputs) = match operator(tensor) {
        Ok(found) => found,
        Err(why) => (format!("not available: {why}"), Vec::new()),
    };
    let indent = "  ".repeat(depth);
    lines.push(format!("{indent}{label}{tensor} = {what}"));
    inputs
        .iter()
        .take(SHOWN)
        .for_each(|(label, input)| describe(input, label, depth + 1, lines));
    if inputs.len() > SHOWN {
        lines.push(format!("{indent}  and {} more", inputs.len() - SHOWN));
    }
}

/// The top operator in words, and its inputs with a label for each.
fn operator(tensor: &Tensor) -> reslice_core::Result<(String, Vec<(String, Tensor)>)> {
    let mut inputs: Vec<_> = tensor
        .op()
        .inputs()
        .iter()
        .map(|input| (String::new(), input.clone()))
        .collect();
    let what = match tensor.op() {
        Op::Stored(stored) => {
            let mut dims = stored
                .strides
                .iter()
                .zip(row_major_strides(tensor.shape()))
                .zip(tensor.shape());
            let dense = dims.all(|((&stride, dense), &len)| stride == dense || len == 1);
            let strides = if dense {
                String::new()
            } else {
                format!(", strides {:?}", stored.strides)
            };
            let start = stored.span.source().offset_in_whole(stored.span.start())?;
            format!("{} from byte {start}{strides}", stored.span.name())
        }
        Op::Zeros => "zeros".into(),
        Op::Pieces(pieces) => {
            inputs.extend(
                pieces
                    .within(&Region::whole(tensor.shape()))?
                    .into_iter()
                    .map(|piece| {
                        let holder = piece
                            .rank
                            .map(|rank| format!(" on rank {rank}"))
                            .unwrap_or_default();
                        (format!("{}{holder}: ", piece.region), piece.data)
                    }),
            );
            format!("pieces ({})", inputs.len())
        }
        Op::AnyReplica(replicas) => {
            let ranks = replicas.ranks();
            let first = ranks
                .iter()
                .find_map(|&rank| Some((format!("rank {rank}: "), replicas.load(rank).ok()??)));
            inputs.push(first.ok_or_else(|| replicas.absent())?);
            let more = if ranks.len() > SHOWN {
                format!(" and {} more", ranks.len() - SHOWN)
            } else {
                String::new()
            };
            format!(
                "any of the ranks {:?}{more}",
                &ranks[..ranks.len().min(SHOWN)]
            )
        }
        Op::Matching { copies, .. } => format!("{} copies that must match", copies.len()),
        Op::Slice { start, .. } => format!("slice {}", Region::at(start, tensor.shape())),
        Op::Concat { dim, .. } => format!("concat along dimension {dim}"),
        Op::Reshape(_) => "reshape".into(),
        Op::Permute { dims, .. } => format!("permute {dims:?}"),
        Op::Map { op, .. } => match op {
            ElementOp::Cast => "cast",
            ElementOp::SwapBytes => "swap bytes",
            ElementOp::Neg => "negate",
            ElementOp::Conj => "conjugate",
            ElementOp::AddOne => "add 1",
            ElementOp::SubtractOne => "subtract 1",
        }
        .into(),
        Op::Compute { kernel, .. } => arithmetic(kernel),
        Op::Refused(why) => return Err(why.as_ref().clone()),
    };
    Ok((what, inputs))
}

fn arithmetic(kernel: &Kernel) -> String {
    match kernel {
        Kernel::Mean { weights } => format!("mean with weights {weights:?}"),
        Kernel::LowRank { scale } => format!("the first plus {scale} x the product of the others"),
        Kernel::RowNorms => "the first, with the row norms in the second".into(),
        Kernel::BlockScaled { block } => format!("the first times a scale for each {block:?}"),
        Kernel::ToFp8 { block } => format!("quantize in blocks of {block:?}"),
        Kernel::Fp8Scales { block } => format!("FP8 scales for blocks of {block:?}"),
        Kernel::FromMxfp4 => "dequantize MXFP4".into(),
        Kernel::ToQ8_0 => "quantize to Q8_0".into(),
        Kernel::FromQ8_0 => "dequantize Q8_0".into(),
    }
}
