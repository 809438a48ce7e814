//! Reading a Universal checkpoint, which has a folder of whole tensors for each parameter.

use std::collections::HashMap;
use std::sync::Arc;

use reslice_core::{Allow, DType, Error, Location, Notes, Optional, Result, State, Tensor, Value};
use reslice_discovery::{Folder, Need};
use reslice_layout::flat::undo_round_robin;
use reslice_torch_zip::tensor_of;

use super::config::{Config, stage_of};
use super::files::{Files, Name, UNIVERSAL_FOLDER, load};
use super::grid::Grid;
use super::groups::{Group, Optimizer, Param};
use super::model_file::{Declared, ModelFile, param_shapes};
use super::opened::{Opened, Shard};
use super::optimizer_file::{
    FlatState, Membership, STATE_DICT, STATE_LIMIT, STEP, Scalar, memberships, numbered_states,
};
use crate::common::support::in_parallel;

pub(super) const OPTIMIZER_FILE: &str = "optimizer_state.pt";
pub(super) const MASTER: &str = "fp32";

/// Gives each shard its optimizer. Tensor-parallel ranks get the same, whole tensors.
pub(super) fn open(
    files: &Files,
    grid: Grid,
    config: &Config,
    shards: &mut [Shard],
    need: Need,
) -> Result<()> {
    let folder = files.folder.location.join(UNIVERSAL_FOLDER);
    let with_moments = need != Need::Tensors(State::Model);
    let location = folder.join(OPTIMIZER_FILE);
    let zero = if with_moments {
        load(&location)?
    } else {
        Value::empty_dict()
    };
    let mut reader = Reader {
        folder,
        is_sliced: grid.tp > 1,
        with_moments,
        opened: HashMap::new(),
    };
    let recorded = zero.get("zero_stage").as_ref().and_then(stage_of);
    // Only a checkpoint made from stage 1 or 2 by DeepSpeed still lists its parameters as they were dealt out.
    let round_robin =
        recorded.is_some_and(|stage| config.round_robin(stage, shards[0].model.release()));
    let states = numbered_states(&zero.get(STATE_DICT).unwrap_or_default());

    for (mp, shard) in shards.iter_mut().enumerate() {
        let model = &shard.model;
        let shapes = model.get("param_shapes");
        let declared = param_shapes(
            &model.location,
            &shapes.ok_or_else(|| Error::damaged(&model.location, "it has no `param_shapes`"))?,
        )?;
        // The groups are those of the first shard. Another pipeline stage may have others.
        let found = match memberships(&location, zero.get("param_groups"), declared.len()) {
            Err(_) if mp > 0 => memberships(&location, None, declared.len()),
            found => found,
        };
        let mut groups = Vec::new();
        for Membership { settings, flats } in found? {
            let declared: Vec<_> = flats.iter().flat_map(|&flat| &declared[flat]).collect();
            let (params, step) = reader.group(&declared)?;
            let scalars = match step {
                Some(step) => vec![(STEP.into(), step)],
                None => {
                    FlatState::of(&location, flats.first().and_then(|flat| states.get(flat)))?
                        .scalars
                }
            };
            let params = if round_robin {
                undo_round_robin(params, grid.dp)
            } else {
                params
            };
            groups.push(Group {
                settings,
                scalars,
                parts: vec![params],
            });
        }
        let stage = recorded.or(config.stage()).unwrap_or(1);
        let is_bf16_optimizer =
            config.runs_bf16_optimizer(stage, config.precision().unwrap_or(DType::F32));
        shard.optimizer = Some(Optimizer {
            zero: zero.clone(),
            stage,
            is_bf16_optimizer,
            is_aligned: false,
            groups,
        });
    }
    Ok(())
}

/// Refuses what DeepSpeed's `checkpoint/ds_to_universal.py` (0.20.3) is known to write wrongly.
pub(super) fn check_converter(run: &Opened, notes: &Notes) -> Result<()> {
    // Stage 3 has such a file, and so does all that reslice writes.
    if run.files.has(|name| matches!(name, Name::RankModel { .. })) {
        return Ok(());
    }
    let folder = &run.files.folder.location;
    if is_scrambled(run) {
        let fault = Error::mismatch(format!(
            "{folder} comes from a job with round_robin_gradients, whose tensors ds_to_universal.py mixes up; use the \
             ZeRO save that it was made from"
        ));
        notes.refuse(Allow::Damaged, fault)?;
    }
    if !run.is_pipeline() {
        return Ok(());
    }
    if let Some(buffer) = run
        .shards
        .iter()
        .flat_map(|shard| shard.model.buffer_names())
        .next()
    {
        let fault = Error::incomplete(format!(
            "{folder} lacks {buffer}, since ds_to_universal.py leaves out a pipeline's buffers; use the ZeRO save \
             that it was made from"
        ));
        notes.refuse(Allow::Missing, fault)?;
    }
    // No file shows whether there were any.
    notes.warn(format!(
        "{folder} comes from a pipeline, whose frozen weights ds_to_universal.py leaves out; if the model has any, use \
         the ZeRO save"
    ));
    Ok(())
}

/// The converter goes by `param_slice_mappings`, which DeepSpeed writes as if there were no round robin.
fn is_scrambled(run: &Opened) -> bool {
    let ranks = run.grid.dp as usize;
    let optimizers = run
        .shards
        .iter()
        .filter_map(|shard| shard.optimizer.as_ref());
    let mut groups = optimizers.flat_map(|optimizer| &optimizer.groups);
    // A group with at most one parameter for each rank is dealt out in its own order.
    let is_reordered = ranks > 1 && groups.any(|group| group.parts[0].len() > ranks);
    is_reordered
        && run
            .config
            .round_robin(run.stage(), run.first().model.release())
}

/// DeepSpeed's converter files the experts of all ranks under the same names.
pub(super) fn refuse_experts(model: &ModelFile) -> Result<()> {
    if model
        .get("num_experts")
        .is_some_and(|counts| counts.item_count().is_some_and(|layers| layers > 0))
    {
        let file = &model.location;
        return Err(Error::unsupported(format!(
            "{file}: Universal checkpoints of MoE jobs are not supported; use the ZeRO save"
        )));
    }
    Ok(())
}

/// The folder of the parameter `name`. It must be one folder, whatever the name holds.
pub(super) fn folder_of(parent: &Location, name: &str) -> Result<Location> {
    if name.contains('/') || name == OPTIMIZER_FILE {
        return Err(Error::unsupported(format!(
            "the name {name:?} cannot be a folder of a Universal checkpoint"
        )));
    }
    Ok(parent.inside(name)?)
}

struct Reader {
    folder: Location,
    /// Whether `param_shapes` has the shapes of tensor-parallel slices.
    is_sliced: bool,
    with_moments: bool,
    opened: HashMap<String, Param>,
}

impl Reader {
    /// A group's parameters, and its step if it is saved with them.
    fn group(&mut self, declared: &[&Declared]) -> Result<(Vec<Param>, Option<Scalar>)> {
        let listed = in_parallel(declared, |param| self.keys_of(param))
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        // A state that one parameter has, all must have.
        let mut keys: Vec<Arc<str>> = listed.concat();
        keys.sort_unstable();
        keys.dedup();
        if keys.len() > STATE_LIMIT {
            return Err(Error::limit(format!(
                "{}: over {STATE_LIMIT} kinds of optimizer state",
                self.folder
            )));
        }
        let step = if keys.iter().any(|key| &**key == STEP) {
            self.step(declared)?
        } else {
            None
        };
        keys.retain(|key| ![STEP, MASTER].contains(&&**key));
        let params = in_parallel(declared, |param| self.param(param, &keys));
        let params = params.into_iter().collect::<Result<Vec<_>>>()?;
        self.opened.extend(
            params
                .iter()
                .map(|param| (param.name.clone(), param.clone())),
        );
        Ok((params, step))
    }

    fn param(&self, declared: &Declared, keys: &[Arc<str>]) -> Result<Param> {
        if let Some(param) = self.opened.get(&declared.name) {
            return Ok(param.clone());
        }
        let mut moments = Vec::with_capacity(keys.len());
        for key in keys {
            moments.push((key.clone(), self.tensor(declared, key)?));
        }
        Ok(Param {
            name: declared.name.clone(),
            master: self.tensor(declared, MASTER)?,
            moments,
        })
    }

    fn keys_of(&self, param: &Declared) -> Result<Vec<Arc<str>>> {
        let folder = folder_of(&self.folder, &param.name)?;
        if !self.with_moments {
            return Ok(Vec::new());
        }
        // An absent folder is reported by the file that is then missed.
        let listing = Folder::list(&folder).optional()?;
        Ok(listing
            .iter()
            .flat_map(Folder::files)
            .filter_map(|file| Some(file.strip_suffix(".pt")?.into()))
            .collect())
    }

    fn step(&self, declared: &[&Declared]) -> Result<Option<Scalar>> {
        let steps = in_parallel(declared, |param| {
            Scalar::of(&load(&self.file(param, STEP)?)?)
        });
        let mut steps = steps
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .zip(declared);
        let Some((Some(first), param)) = steps.next() else {
            return Ok(None);
        };
        match steps.find(|(step, _)| step.as_ref().and_then(Scalar::number) != first.number()) {
            Some((_, other)) => Err(Error::mismatch(format!(
                "{} and {} hold different steps; files of two saves are mixed",
                self.file(param, STEP)?,
                self.file(other, STEP)?
            ))),
            None => Ok(Some(first)),
        }
    }

    fn file(&self, param: &Declared, key: &str) -> Result<Location> {
        Ok(folder_of(&self.folder, &param.name)?.join(format!("{key}.pt")))
    }

    /// A fault of the file is kept in the tensor, so that it matters only if that is selected.
    fn tensor(&self, param: &Declared, key: &str) -> Result<Tensor> {
        let open = || {
            let file = self.file(param, key)?;
            let root = load(&file)?;
            let tensor = tensor_of(&root.get("param").unwrap_or_else(|| root.clone()));
            let tensor = tensor.ok_or_else(|| Error::damaged(&file, "it holds no tensor"))?;
            if tensor.element_count() == param.element_count {
                tensor.reshape(param.shape.clone())
            } else if tensor.ndim() == param.shape.len()
                && (self.is_sliced || root.get("vocab_tensor").is_some())
            {
                Ok(tensor)
            } else {
                Err(Error::damaged(
                    &file,
                    format!(
                        "it holds {tensor}, but `param_shapes` gives {:?}",
                        param.shape
                    ),
                ))
            }
        };
        match open() {
            Err(why) if !why.is_transient() => {
                Ok(Tensor::refused(DType::F32, param.shape.clone(), why))
            }
            opened => opened,
        }
    }
}
