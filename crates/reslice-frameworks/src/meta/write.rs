//! Describing a release's files for another number of ranks.

use reslice_core::{Checkpoint, Error, Notes, Output, OutputFile, Result, SideFile, Tensor, Value};
use reslice_layout::cut::Cut;
use reslice_torch_zip::describe;

use super::files::{PARAMS, Shape, file_name};
use super::{EMBEDDING, NAME, Native, cut, to_hf};
use crate::support::carry;
use crate::tensor_parallel::config::Config;
use crate::tensor_parallel::{self as common, Grid};
use crate::{PresetOptions, WriteOptions, Writer};

/// The vocabularies of Llama 1, Llama 2 and Code Llama, whose loader cuts the embedding by column.
const EARLY_VOCABULARIES: [u64; 2] = [32_000, 32_016];

pub(super) const WRITER: Writer = common::writer(NAME, convert, reshard);

fn convert(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    write(checkpoint, 1, options, notes)
}

fn reshard(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let source = checkpoint.extras.native::<Native>().map(|native| Grid { tp: native.tp, pp: 1 });
    match Grid::asked(options, source, NAME)? {
        Grid { tp, pp: 1 } => write(checkpoint, tp, options, notes),
        Grid { pp, .. } => Err(Error::Invalid(format!("Meta's files have no stages, so --pp cannot be {pp}"))),
    }
}

fn write(checkpoint: &Checkpoint, tp: u32, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let native = checkpoint.extras.native::<Native>();
    let folders = PresetOptions { assets: options.assets.clone(), ..PresetOptions::default() };
    let config =
        Config::find(PARAMS, checkpoint, &folders)?.filter(|_| to_hf::is_implied(checkpoint)).ok_or_else(|| {
            let needs =
                "names such as layers.0.attention.wq.weight, and a params.json beside the source or in --assets";
            Error::Invalid(format!("Meta's files need {needs}"))
        })?;
    let Shape { heads, kv_heads, .. } = Shape::of(&config)?;
    if heads % u64::from(tp) != 0 || kv_heads % u64::from(tp) != 0 {
        return Err(Error::Invalid(format!("--tp {tp} does not divide {heads} heads and {kv_heads} key heads")));
    }
    let cut_of = |name: &str, tensor: &Tensor| {
        if let Some(cut) = options.rules.cut_for_writing(name, tensor.ndim(), tp)? {
            return Ok(cut);
        }
        let known = native.and_then(|native| native.embedding_dim);
        let embedding_dim = known.unwrap_or_else(|| if name == EMBEDDING { dim_by_size(tensor, tp, notes) } else { 0 });
        let may_copy = tp == 1 || native.is_some_and(|native| native.tp > 1);
        cut(name, tp, embedding_dim).or(may_copy.then(|| Cut::whole(tp))).ok_or_else(|| common::unknown_cut(name))
    };
    let params = common::params(checkpoint, options, notes, cut_of)?;
    if params.iter().any(|param| !param.state.is_empty()) {
        common::cannot_carry("the optimizer, for which Meta's files have no place", options, notes)?;
    }
    let mut output = Output::default();
    for rank in 0..tp {
        let segments = describe(&Value::dict(common::model_of_rank(&params, rank)?))?;
        output.files.push(OutputFile::new(file_name(rank), segments).of_rank(rank));
    }
    for file in checkpoint.extras.side_files.iter().filter(|file| native.is_some() && file.path != PARAMS) {
        output.files.push(carry(file)?);
    }
    output.files.push(params_file(config, checkpoint)?.marker());
    Ok(output)
}

/// A copy of `params.json`, unless an edit has changed the vocabulary that it gives.
fn params_file(mut config: Config, checkpoint: &Checkpoint) -> Result<OutputFile> {
    let rows = checkpoint.get(EMBEDDING).and_then(|embedding| embedding.tensor.shape().first().copied());
    match rows.zip(config.count("vocab_size")) {
        Some((rows, stated)) if rows != stated => {
            config.json["vocab_size"] = rows.into();
            Ok(OutputFile::literal(PARAMS, format!("{:#}\n", config.json)))
        }
        _ => carry(&SideFile { path: PARAMS.into(), location: config.file }),
    }
}

/// A source of one rank does not show how its loader cuts the embedding, but its vocabulary shows the generation.
///
/// A wrong choice cannot give wrong values: the pieces' shapes show the cut, and Meta's loader fails on the other one.
fn dim_by_size(embedding: &Tensor, tp: u32, notes: &Notes) -> usize {
    let dim = usize::from(embedding.shape().first().is_some_and(|rows| EARLY_VOCABULARIES.contains(rows)));
    if tp > 1 {
        let (way, other) = if dim == 0 { ("by token, as in Llama 3", 1) } else { ("by column, as before Llama 3", 0) };
        notes.warn(format!("{EMBEDDING} is cut {way}; a [[split]] rule with dim = {other} cuts it the other way"));
    }
    dim
}
