//! A template's rank files, written again with another run's values.

use std::collections::HashMap;

use reslice_conventions::megatron::{OPTIMIZER, RANDOM_STATE};
use reslice_conventions::torch::named_entries;
use reslice_core::{Checkpoint, Error, Notes, Output, Result, Role, State, Tensor, Value};
use reslice_discovery::Save;
use reslice_handover::Handover;
use reslice_plan::edit::subject;
use reslice_torch_zip::tensor_value;

use super::run;
use crate::common::like::unfit;
use crate::common::tensor_parallel::{Param, own_placement};
use crate::megatron::experts::{self, ExpertForm};
use crate::megatron::files::Iteration;
use crate::megatron::optimizer::rank_files::{SavedRank, is_distributed};
use crate::megatron::optimizer::renewal::Renewal;
use crate::megatron::pipeline::Pipeline;
use crate::megatron::restacking::{CoreTensors, core_name};
use crate::megatron::sharing::{self, Chunks, SharedModel};
use crate::megatron::{NAME, core_names, names, order, read, stages, write};
use crate::{MegatronOptions, ReadOptions, WriteOptions};

pub(in crate::megatron) fn write(
    template: &Save,
    handover: &Handover,
    notes: &Notes,
) -> Result<Output> {
    // The handover has core names, and not the job's own.
    let everything = ReadOptions {
        state: State::All,
        ..ReadOptions::default()
    };
    let mut whole = read::read(template, &everything, &notes.quiet())?;
    let renewal = Renewal::new(&whole.extras.training, handover, notes)?;
    take_values(&mut whole, handover)?;
    let iteration = Iteration::open(&template.path)?;
    let ranks = iteration.ranks;
    let model = share_out(&whole, &iteration)?;
    let step = Some(run::step(handover)?);

    let mut output = Output::default();
    for place in ranks.places() {
        let (file, old_root) = iteration.open_rank(place)?;
        let old_chunks = read::saved_chunks(&old_root, &file)?;
        let chunks = in_saved_order(model.of_rank(place)?, &old_chunks).map_err(|name| {
            unfit(
                template,
                &format!("reslice does not write a tensor like its {name}"),
            )
        })?;
        let saved = old_root.get(OPTIMIZER).unwrap_or_default();
        let rank = SavedRank {
            iteration: &iteration,
            place,
            file: &file,
            saved: &saved,
            chunks: &old_chunks,
        };

        let mut root = run::renew(&old_root, handover, notes)?;
        for (key, chunk) in read::model_keys(&old_root).iter().zip(&chunks) {
            let tensors = chunk
                .iter()
                .map(|it| (it.local.as_str(), &it.weight.tensor));
            let state_dict = old_root.get(key).unwrap_or_default();
            root = root.with_entry(key, with_tensors(&state_dict, "", &tensors.collect()));
        }
        root = root.with_entry(OPTIMIZER, rank.renew(&chunks, &renewal)?);
        let buffers = is_distributed(&saved).then(|| rank.renew_buffers(&chunks));
        let files = write::files_of_rank(step, ranks, place, &root, buffers.transpose()?)?;
        output.files.extend(files);
        if ranks.rank(place) == 0 {
            let has_random_state = root.get(RANDOM_STATE).is_some_and(|it| !it.is_none());
            run::report_kept(&iteration.args, has_random_state, notes);
        }
    }
    output.files.push(write::tracker(step));
    Ok(output)
}

/// Gives each entry of the template, under the name that it was read with, the handover's tensor.
fn take_values(template: &mut Checkpoint, handover: &Handover) -> Result<()> {
    let is_legacy = core_names::is_legacy(template);
    let tensors = CoreTensors::new(&handover.checkpoint.entries);
    for entry in &mut template.entries {
        let name = match is_legacy {
            true => core_name(&names::modern(subject(entry))),
            false => core_name(subject(entry)),
        };
        let key = match &entry.role {
            Role::State { key, .. } => Some(key.as_str()),
            _ => None,
        };
        let absent = || Error::mismatch(format!("the source has nothing for {}", entry.name));
        entry.tensor = tensors.get(name, key).ok_or_else(absent)?;
    }
    Ok(())
}

/// `whole` as the ranks of `iteration` hold it.
fn share_out(whole: &Checkpoint, iteration: &Iteration) -> Result<SharedModel> {
    let Iteration { args, ranks, .. } = iteration;
    let training = &whole.extras.training;
    let mut params = sharing::params(whole, args, *ranks, &WriteOptions::default())?;
    order::gather_experts(&mut params);
    let pp = ranks.grid.pp;
    let layers = stages::count_layers(params.iter().map(|it| it.local.as_str()), pp, args)?;
    let stages = write::source_stages(training);
    let pipeline = Pipeline::new(
        layers,
        pp,
        &MegatronOptions::default(),
        args,
        stages.as_ref(),
    )?;

    let (file, root) = iteration.open_rank(ranks.place(pp - 1, 0))?;
    let last_stage = read::saved_chunks(&root, &file)?;
    let form = if last_stage
        .iter()
        .flatten()
        .any(|it| experts::is_packed(&it.local))
    {
        ExpertForm::Packed
    } else if own_placement(training, NAME).is_some_and(|it| it.has_grouped_experts) {
        ExpertForm::Grouped
    } else {
        ExpertForm::Sequential
    };
    SharedModel::new(params, &pipeline, *ranks, form, args)
}

/// The `new` tensor for each `saved` one. The error is the name of one that has none of its shape.
fn in_saved_order(mut new: Chunks, saved: &Chunks) -> Result<Chunks, String> {
    // If chunks are missing, their tensors are reported.
    new.resize_with(saved.len(), Vec::new);
    let mut chunks = Chunks::new();
    for (new, saved) in new.into_iter().zip(saved) {
        let mut by_name: HashMap<String, Param> =
            new.into_iter().map(|it| (it.local.clone(), it)).collect();
        let mut params = Vec::new();
        for old in saved {
            let fits = |new: &Param| new.weight.tensor.shape() == old.weight.tensor.shape();
            let mut param = by_name.remove(&old.local).filter(fits).ok_or(&old.local)?;
            param.weight.name.clone_from(&old.weight.name);
            params.push(param);
        }
        chunks.push(params);
    }
    Ok(chunks)
}

/// A state dict with these tensors, whose names start with `prefix`. A legacy model's is nested.
fn with_tensors(state_dict: &Value, prefix: &str, tensors: &HashMap<&str, &Tensor>) -> Value {
    let renewed = |(key, old): (String, Value)| {
        let name = format!("{prefix}{key}");
        let new = match tensors.get(name.as_str()) {
            Some(&tensor) => tensor_value(tensor.clone()),
            // Transformer Engine takes `None` for no history.
            None if names::is_extra_state(&name) => Value::none(),
            None if old.is_mapping() => with_tensors(&old, &format!("{name}."), tensors),
            None => old,
        };
        (key, new)
    };
    Value::ordered_dict(named_entries(state_dict).into_iter().map(renewed))
}
