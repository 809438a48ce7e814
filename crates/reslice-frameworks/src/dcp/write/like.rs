//! A job's DCP save, written again with another run's values.

use std::sync::Arc;

use reslice_core::{
    KeyStyle, Nesting, Notes, Output, OutputFile, Result, State, Value, ValueContent,
};
use reslice_discovery::Save;
use reslice_handover::Handover;
use reslice_torch_zip::describe;

use super::restore;
use crate::common::dcp_folder::Shares;
use crate::common::distributed::flatten::load;
use crate::common::distributed::run::around;
use crate::common::like::{side_files, unfit};
use crate::dcp::megatron::{COMMON_FILE, COMMON_ITEM};
use crate::dcp::{Dcp, integrity};
use crate::{Framework, ReadOptions};

pub(in crate::dcp) fn write(template: &Save, handover: &Handover, notes: &Notes) -> Result<Output> {
    let mut checkpoint = handover.checkpoint.clone();
    let mut nesting = Nesting::clone(&checkpoint.extras.nesting.take().unwrap_or_default());
    if let Some(why) = &nesting.listing_error {
        return Err(why.clone().within("the template's other files"));
    }
    if let Some((other, _)) = nesting.other_folders.first() {
        return Err(unfit(
            template,
            &format!("it has another model in {other}; hand each model's folder over on its own"),
        ));
    }
    if nesting.style == KeyStyle::Megatron {
        return write_torch_dist(template, handover, notes);
    }
    if nesting.style != KeyStyle::Nested || !nesting.loader_advice.is_empty() {
        return Err(unfit(template, "it is not in torch's own form of DCP"));
    }
    renew_values(&mut nesting, handover, notes)?;
    checkpoint.extras.nesting = Some(Arc::new(nesting));

    let shares = Shares::new(checkpoint.extras.world_size.unwrap_or(1), None);
    let mut files = restore(&checkpoint, shares, notes)?;
    files.extend(side_files(&checkpoint.extras.side_files, handover, notes)?);
    Ok(Output { files })
}

/// Megatron's iteration folder, and its tracker.
fn write_torch_dist(template: &Save, handover: &Handover, notes: &Notes) -> Result<Output> {
    // The handover has the layers one by one, and not under the save's keys.
    let everything = ReadOptions {
        state: State::All,
        ..ReadOptions::default()
    };
    let mut checkpoint = Dcp.read(template, &everything, &notes.quiet())?;
    let mut nesting = Nesting::clone(&checkpoint.extras.nesting.take().unwrap_or_default());
    let renewed = crate::renew_dist_save(template, &mut checkpoint, &mut nesting, handover, notes)?;
    for value in &mut nesting.main_folder.values {
        if value.key == COMMON_ITEM {
            value.content = ValueContent::Loaded(Value::list([renewed.common.clone()]));
        }
    }
    checkpoint.extras.nesting = Some(Arc::new(nesting));

    let shares = Shares::new(checkpoint.extras.world_size.unwrap_or(1), None);
    let mut files = restore(&checkpoint, shares, notes)?;
    let mut others = checkpoint.extras.side_files;
    if others.extract_if(.., |it| it.path == COMMON_FILE).count() > 0 {
        files.push(OutputFile::new(COMMON_FILE, describe(&renewed.common)?));
    }
    files.extend(side_files(&others, handover, notes)?);
    let prefix = format!("{}/", renewed.folder);
    for file in &mut files {
        file.path.insert_str(0, &prefix);
    }
    integrity::renew(&mut files, &prefix);
    files.push(renewed.tracker);
    Ok(Output { files })
}

/// The keys that are no tensors. Those of the optimizer follow its groups, and those within the model stay.
fn renew_values(nesting: &mut Nesting, handover: &Handover, notes: &Notes) -> Result<()> {
    for value in &mut nesting.main_folder.values {
        let is_optimizers = nesting
            .optimizers
            .iter()
            .any(|keys| value.path.starts_with(&keys.path));
        let is_models =
            !nesting.model_path.is_empty() && value.path.starts_with(&nesting.model_path);
        if is_optimizers || is_models || value.key.ends_with("_extra_state") {
            continue;
        }
        let path = value
            .path
            .strip_prefix(around(&nesting.model_path))
            .unwrap_or(&value.path);
        let old = load(&value.content)
            .map_err(|error| error.within(format!("the template's key {}", value.key)))?;
        let new = handover.value(path, &old, notes)?;
        if new != old {
            value.content = ValueContent::Loaded(new);
        }
    }
    Ok(())
}
