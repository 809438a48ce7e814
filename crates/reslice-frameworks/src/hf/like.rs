//! A trainer's folder, written again with another run's values.

use std::collections::HashSet;

use reslice_core::{Key, LossKind, Notes, Output, OutputFile, Result, SideFile, State};
use reslice_discovery::{Folder, Save};
use reslice_handover::Handover;
use reslice_torch_zip::{Archive, describe};

use super::trainer::OPTIMIZER_KEY;
use super::weights::Weights;
use crate::common::like::{side_files, unfit, with_new_optimizer};
use crate::common::links::check_side_file_links;
use crate::common::segments::safetensors_segments;
use crate::common::trainer_files::file_of;

pub(super) fn write(template: &Save, handover: &Handover, notes: &Notes) -> Result<Output> {
    let folder = Folder::list(&template.path)?;
    let optimizer = file_of(&folder, LossKind::Optimizer)
        .ok_or_else(|| unfit(template, "it has no optimizer file"))?;
    let mut extras = handover.checkpoint.extras.clone();
    extras.side_files.clear();
    let renamed = renamed_weights(template, &folder, handover, notes)?;
    for file in template.path.walk()? {
        if renamed.is_some() && file.name.starts_with("model") && file.name.contains(".safetensors")
        {
            continue;
        }
        let is_hidden = file.name.split('/').any(|part| part.starts_with('.'));
        if !is_hidden && file.name != optimizer.name() {
            extras.side_files.push(SideFile {
                location: template.path.join(&file.name),
                path: file.name,
            });
        }
    }
    let mut output = Output {
        files: side_files(&extras.side_files, handover, notes)?,
    };
    check_side_file_links(&mut output, &extras, notes)?;
    output.files.extend(renamed);

    let state_dict = Archive::open(optimizer.open()?)?.root();
    let new = with_new_optimizer(&state_dict, &[Key::Name(OPTIMIZER_KEY.into())], handover)?;
    output
        .files
        .push(OutputFile::new(optimizer.name(), describe(&new)?));
    Ok(output)
}

/// One file with all the weights, if the job loads them under other names than the template's files have.
fn renamed_weights(
    template: &Save,
    folder: &Folder,
    handover: &Handover,
    notes: &Notes,
) -> Result<Option<OutputFile>> {
    let saved = Weights::of(template, folder)?.read(State::Model, notes)?;
    let saved: HashSet<&str> = saved
        .entries
        .iter()
        .map(|entry| entry.name.as_str())
        .collect();
    let mut weights = handover.checkpoint.entries.clone();
    weights.retain(|entry| entry.role.is_model());
    if weights
        .iter()
        .all(|entry| saved.contains(entry.name.as_str()))
    {
        return Ok(None);
    }
    let segments = safetensors_segments(&weights, &handover.checkpoint.extras.metadata)?;
    Ok(Some(OutputFile::new("model.safetensors", segments)))
}
