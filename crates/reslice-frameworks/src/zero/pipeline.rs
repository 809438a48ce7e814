//! The layer files of a pipeline, which take the place of `module`.

use std::collections::{BTreeMap, HashMap, HashSet};

use reslice_core::{Error, Rank, Result, Tensor, Value};
use reslice_torch_zip::tensor_of;

use super::files::{Name, load};
use super::model_file::named;
use super::opened::Opened;
use super::problems::{Checked, all};
use crate::common::support::{decimal, in_parallel};

const TIED: &str = "tied_modules.";
/// How many elements of a layer's tensor must equal a tied module's for the two to be one.
const SAMPLE_LEN: u64 = 256;
/// The most tied modules of one pipeline. Each is held against every layer that has no masters of its own.
const TIED_LIMIT: usize = 64;

type Module = Vec<(String, Value)>;

/// For each tensor-parallel rank, the state dict of all its layers.
pub(super) fn open_layers(run: &Opened) -> Checked<Vec<Module>> {
    let layers: HashSet<_> = run
        .files
        .names()
        .filter_map(layer_of)
        .map(|(layer, _)| layer)
        .collect();
    if layers.is_empty() {
        let folder = &run.files.folder.location;
        return Err(Error::incomplete(format!(
            "{folder} is a pipeline's save, but has no layer_*model_states.pt"
        ))
        .into());
    }
    let mut modules = Vec::new();
    for tp in 0..run.grid.tp {
        let own = layers_with_tensors(run, tp);
        let mut wanted: Vec<_> = layers.union(&own).copied().collect();
        wanted.sort_unstable();
        let tied = tied_modules(run, tp)?;
        let opened = in_parallel(&wanted, |&layer| {
            let file = run.files.need(Name::Layer { layer, tp }, || {
                let first_of_many = tp == 0 && run.grid.tp > 1;
                format!(
                    "layer {layer}{}",
                    if first_of_many {
                        " (here with `-model_00` in its name)"
                    } else {
                        ""
                    }
                )
            })?;
            let entries = named(&file, "the layer", &load(&file)?)?;
            let tied = if own.contains(&layer) {
                None
            } else {
                tied_module_of(&entries, &tied)?
            };
            let prefix = tied.map_or_else(|| layer.to_string(), |key| format!("{TIED}{key}"));
            Ok::<Module, Error>(
                entries
                    .into_iter()
                    .map(|(name, value)| (format!("{prefix}.{name}"), value))
                    .collect(),
            )
        });
        modules.push(all(opened)?.concat());
    }
    Ok(modules)
}

fn layer_of(name: Name) -> Option<(u32, Rank)> {
    if let Name::Layer { layer, tp } = name {
        Some((layer, tp))
    } else {
        None
    }
}

fn masters(run: &Opened, tp: Rank) -> impl Iterator<Item = (&str, &Tensor)> {
    run.optimizers_of(tp)
        .flat_map(|optimizer| optimizer.params())
        .map(|(_, param)| (param.name.as_str(), &param.master))
}

/// The layers that the model files name a parameter or a buffer of.
fn layers_with_tensors(run: &Opened, tp: Rank) -> HashSet<u32> {
    let number = |name: &str| decimal(name.split_once('.')?.0);
    let buffers = run
        .stages_of(tp)
        .flat_map(|shard| shard.model.buffer_names());
    masters(run, tp)
        .filter_map(|(name, _)| number(name))
        .chain(buffers.filter_map(|name| number(&name)))
        .collect()
}

/// For each tied module, one parameter's name within it, and that parameter's master in each stage that uses it.
type Tied<'a> = BTreeMap<&'a str, (&'a str, Vec<&'a Tensor>)>;

fn tied_modules(run: &Opened, tp: Rank) -> Result<Tied<'_>> {
    let mut tied = Tied::new();
    for (name, master) in masters(run, tp) {
        let Some((key, param)) = name
            .strip_prefix(TIED)
            .and_then(|rest| rest.split_once('.'))
        else {
            continue;
        };
        let (first, copies) = tied.entry(key).or_insert((param, Vec::new()));
        if *first == param {
            copies.push(master);
        }
    }
    if tied.len() > TIED_LIMIT {
        return Err(Error::limit(format!(
            "{}: over {TIED_LIMIT} tied modules",
            run.files.folder.location
        )));
    }
    Ok(tied)
}

/// The tied module that a layer is. Nothing records that, and a frozen layer may have the same shapes, so values decide.
fn tied_module_of<'a>(layer: &Module, tied: &Tied<'a>) -> Result<Option<&'a str>> {
    let layer: HashMap<_, _> = layer
        .iter()
        .map(|(name, value)| (name.as_str(), value))
        .collect();
    for (key, (param, masters)) in tied {
        let Some(working) = layer.get(param).and_then(|value| tensor_of(value)) else {
            continue;
        };
        for master in masters
            .iter()
            .filter(|master| master.shape() == working.shape())
        {
            if working.dtype().is_wide_float()
                && sample(&master.cast(working.dtype())?)? == sample(&working)?
            {
                return Ok(Some(key));
            }
        }
    }
    Ok(None)
}

/// Elements from the middle, since an embedding's first rows may be all zeros.
fn sample(tensor: &Tensor) -> Result<Vec<u8>> {
    let start = tensor.element_count().saturating_sub(SAMPLE_LEN) / 2;
    reslice_exec::read(
        &tensor
            .flatten()?
            .narrow(0, start..tensor.element_count().min(start + SAMPLE_LEN))?,
    )
}
