//! The weighted mean of several saves, as an output.

use std::collections::{HashMap, HashSet};

use reslice_conventions::peft;
use reslice_core::{
    Checkpoint, Complaint, Entry, Error, Location, Notes, Result, Setting, State, Tensor, message,
};
use reslice_discovery::Save;
use reslice_frameworks::AdapterFiles;
use reslice_plan::edit::{self, Ties};

use super::{Format, OutputPlan, describe_model, refuse_unpinned};
use crate::edits::Edits;
use crate::lora::MergeInputs;
use crate::report::Averaged;
use crate::request::{AverageRequest, WriteRequest};

/// One of the sources.
struct Term {
    save: Save,
    model: Checkpoint,
}

/// The output for the mean of the saves that `request` means under `paths`.
pub(crate) fn describe(
    request: &AverageRequest,
    paths: &[Location],
    target: Option<&Location>,
) -> Result<OutputPlan> {
    let write = &request.write;
    let saves = choose(request, paths)?;
    let weights = request.weights_for(saves.len())?;
    let mut terms = Vec::new();
    for save in saves {
        let model = write.source.read_exactly(&save, State::Model);
        let model = model.map_err(|error| error.within(&save.path))?;
        terms.push(Term { save, model });
    }
    let inputs = merge_adapters(write, &mut terms)?;
    terms.iter().try_for_each(refuse_quantized)?;
    // Sources that are alike keep their form, since the output may be for their own framework.
    if !are_alike(&terms) {
        give_one_form(&write.edits, &mut terms)?;
    }
    let Some(last) = terms.last() else {
        return Err(Error::invalid("there is no source to average"));
    };
    let mean = mean(&terms, last, &weights)?;
    check_selected(write, mean.clone())?;

    let format = Format::for_save(write, &last.save, target)?;
    let mut planned = describe_model(write, mean, format, Some(&last.save))?;
    for (term, weight) in terms.iter().zip(weights) {
        planned.averaged.push(Averaged {
            path: term.save.path.to_string(),
            step: term.model.extras.step,
            weight,
        });
    }
    // The last one gives the step and the config, so it counts as the source.
    planned.saves = inputs.into_iter().rev().flatten().collect();
    Ok(planned)
}

/// In the order of the weights: as given, or from the oldest.
fn choose(request: &AverageRequest, paths: &[Location]) -> Result<Vec<Save>> {
    let source = &request.write.source;
    let mut chosen = Vec::new();
    match (request.last, paths) {
        (Some(count), [root]) => {
            let newest = source.finder().newest_for_reading(root, count)?;
            chosen.extend(newest.into_iter().rev().map(|save| (root, save)));
        }
        (Some(_), _) => {
            return Err(Error::invalid(message!(
                "{} takes the saves of one run, so give only that run's folder",
                Setting::Last
            )));
        }
        (None, [_]) => {
            return Err(Error::invalid(message!(
                "an average needs two sources or more, or a run's folder and {}",
                Setting::Last.to("N")
            )));
        }
        (None, _) => {
            for path in paths {
                chosen.push((path, source.choose(path, State::Model)?));
            }
        }
    }
    for (path, chosen) in &chosen {
        refuse_unpinned(&request.write, path, chosen)?;
    }
    Ok(chosen.into_iter().map(|(_, chosen)| chosen.save).collect())
}

impl Term {
    fn has_adapter(&self) -> bool {
        let mut entries = self.model.entries.iter();
        entries.any(|entry| peft::is_adapter(&entry.name))
    }
}

/// The mean of two products is not the product of the means, so adapters are merged first, if at all.
///
/// Gives the saves that each term is made from.
fn merge_adapters(request: &WriteRequest, terms: &mut [Term]) -> Result<Vec<Vec<Save>>> {
    if request.edits.lora.is_none() {
        check_scales(terms)?;
    }
    let has_any_adapter = terms.iter().any(Term::has_adapter);
    let mut inputs = Vec::new();
    for term in terms {
        let mut merged = MergeInputs::default();
        // A plain model, such as the base itself, goes with adapters as it is.
        let is_plain = has_any_adapter
            && !term.has_adapter()
            && AdapterFiles::beside(&term.model, &term.save)?.is_none();
        if !is_plain {
            let adapter = std::mem::take(&mut term.model);
            let notes = &request.runtime.notes;
            let result = request.edits.merge_lora(adapter, Some(&term.save), notes);
            (term.model, merged) = result.map_err(|error| error.within(&term.save.path))?;
        }
        inputs.push(merged.after(Some(term.save.clone())));
    }
    Ok(inputs)
}

/// The mean of adapters gets one config, so theirs must scale the matrices alike.
fn check_scales(terms: &[Term]) -> Result<()> {
    let mut adapters = Vec::new();
    for term in terms.iter().filter(|term| term.has_adapter()) {
        adapters.extend(AdapterFiles::beside(&term.model, &term.save)?);
    }
    match adapters.array_windows().find_map(|[a, b]| a.other_scale(b)) {
        Some(fault) => Err(Error::mismatch(message!(
            "{fault}, so their matrices cannot be averaged; give {} to average the merged models",
            Setting::MergeLora
        ))),
        None => Ok(()),
    }
}

fn refuse_quantized(term: &Term) -> Result<()> {
    let Some(entry) = term.model.entries.iter().find(|it| edit::is_quantized(it)) else {
        return Ok(());
    };
    let fault = Error::unsupported(message!(
        "{} is quantized ({}), and quantized values cannot be averaged; convert the model with {} first",
        &entry.name,
        entry.tensor.dtype().name(),
        Setting::Dtype.to("bf16")
    ));
    Err(fault.within(&term.save.path))
}

fn give_one_form(edits: &Edits, terms: &mut [Term]) -> Result<()> {
    // All are one model, so if the last source has no config, it takes another's.
    let newest_first = terms.iter().rev();
    let folders = newest_first.flat_map(|term| term.model.extras.asset_folders.clone());
    let folders: Vec<_> = folders.collect();
    if let Some(last) = terms.last_mut() {
        last.model.extras.asset_folders = folders;
    }
    for term in terms.iter_mut() {
        let model = edits.with_hf_names(std::mem::take(&mut term.model));
        term.model = model.map_err(|error| error.within(&term.save.path))?;
        if let Some(size) = edits.vocab_size {
            edit::crop_vocabulary(&mut term.model, size)?;
        }
    }
    let Some((last, others)) = terms.split_last_mut() else {
        return Ok(());
    };
    for other in others.iter_mut() {
        edits.forms.align(&mut last.model, &mut other.model)?;
    }
    // Again, since any of the others may have made the last one change its form, or gain a tied copy. Now each one's
    // own config counts, which may tie what the last one's does not.
    for other in others.iter_mut() {
        edits.forms.align(&mut other.model, &mut last.model)?;
    }
    Ok(())
}

fn are_alike(terms: &[Term]) -> bool {
    fn outline(term: &Term) -> HashSet<(&str, &[u64])> {
        let entries = term.model.entries.iter();
        entries.map(|it| (&*it.name, it.tensor.shape())).collect()
    }
    let mut neighbours = terms.array_windows();
    neighbours.all(|[a, b]| outline(a) == outline(b))
}

/// The model of `last` with the means. A tensor that has none is refused, and so an error only if it is selected.
fn mean(terms: &[Term], last: &Term, weights: &[f64]) -> Result<Checkpoint> {
    fn by_name(term: &Term) -> HashMap<&str, &Tensor> {
        let entries = term.model.entries.iter();
        entries.map(|it| (&*it.name, &it.tensor)).collect()
    }
    let tensors: Vec<_> = terms.iter().map(by_name).collect();
    let mut mean = last.model.clone();
    let mut names: HashSet<_> = last.model.entries.iter().map(|it| &it.name).collect();
    let all_entries = terms.iter().flat_map(|term| &term.model.entries);
    let absent_from_last = all_entries.filter(|entry| names.insert(&entry.name));
    mean.entries.extend(absent_from_last.cloned());

    let mut ties = Ties::default();
    for entry in &mut mean.entries {
        let inputs = terms.iter().zip(&tensors).map(|(term, tensors)| {
            counterpart(entry, tensors.get(&*entry.name).copied(), term, last)
        });
        let tensor = inputs
            .collect::<Result<Vec<_>>>()
            .and_then(|inputs| ties.once(&inputs, || mean_of(&inputs, &entry.tensor, weights)));
        let own = &entry.tensor;
        entry.tensor =
            tensor.unwrap_or_else(|why| Tensor::refused(own.dtype(), own.shape().into(), why));
    }
    Ok(mean)
}

/// `found`, which `term` has under the name of `entry`, if the two can be averaged.
fn counterpart(entry: &Entry, found: Option<&Tensor>, term: &Term, last: &Term) -> Result<Tensor> {
    let path = &term.save.path;
    let found = found
        .ok_or_else(|| Error::mismatch(format!("{path} lacks it, and another source has it")))?;
    if let Some(why) = found.refusal() {
        return Err(why.clone().within(path));
    }
    let own = &entry.tensor;
    let is_float = |tensor: &Tensor| tensor.dtype().is_wide_float();
    if own.refusal().is_none() && (found.shape() != own.shape() || is_float(found) != is_float(own))
    {
        return Err(Error::mismatch(format!(
            "it is {found} in {path}, but {own} in {}",
            last.save.path
        )));
    }
    Ok(found.clone())
}

fn mean_of(inputs: &[Tensor], last: &Tensor, weights: &[f64]) -> Result<Tensor> {
    let dtype = last.dtype();
    if dtype.is_wide_float() {
        return Tensor::mean(inputs, weights, dtype);
    }
    if dtype.is_complex() {
        let complaint = Complaint::unknown_cut("complex numbers are not averaged");
        return Tensor::matching(inputs.into(), complaint);
    }
    // Counters and masks have no mean.
    Ok(last.clone())
}

/// Names the first tensor that has no mean, before a writer finds some other fault with it.
fn check_selected(request: &WriteRequest, mut mean: Checkpoint) -> Result<()> {
    let edits = &request.edits;
    edit::select(&mut mean, &edits.include, &edits.exclude, &Notes::default());
    mean.entries.iter().try_for_each(edit::check_readable)
}
