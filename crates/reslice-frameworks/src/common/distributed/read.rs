//! From a save's folders to a checkpoint.

use std::sync::Arc;

use reslice_core::{Checkpoint, Error, Location, Notes, Result, Setting, State, message};
use reslice_discovery::{Folder, Save};

use super::survey::{Form, Part, Survey};
use super::{PartContents, optimizer, run};
use crate::ReadOptions;
use crate::common::model_size;

/// Reads a save of DCP folders or of rank files.
pub(crate) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    check_options(save, options)?;
    let survey = Survey::of_save(save)?;
    let (main, optimizer_part) = match (&survey.optimizer, options.state) {
        (Some(optimizer), State::Optimizer) => (optimizer, None),
        (Some(optimizer), State::All) => (survey.main(), Some(optimizer)),
        _ => (survey.main(), None),
    };
    let PartContents {
        mut checkpoint,
        mut nesting,
        shape_warning,
    } = main
        .form
        .reader()
        .read(main, optimizer_part, options, notes)?;
    nesting.state = options.state;
    if options.state != State::Model {
        optimizer::read(&mut checkpoint, &mut nesting)?;
        // The counters lie in every rank's files, and one rank's job must open only those that it needs.
        if options.rank.is_none() {
            optimizer::read_steps(&mut checkpoint, &nesting)?;
        }
    }

    let extras = &mut checkpoint.extras;
    match survey.rest() {
        Ok(rest) => {
            extras.side_files = rest.side_files;
            for part in rest.other_parts {
                nesting
                    .other_folders
                    .push((part.prefix, part.folder.location));
            }
        }
        Err(why) => nesting.listing_error = Some(why.unless_outage()?),
    }
    extras.format = save.family;
    extras.asset_folders = survey.asset_folders();
    run::read(extras, &mut nesting, save.step)?;
    extras.step = save.step.or(extras.training.progress.step);
    extras.nesting = Some(Arc::new(nesting));

    if let Some(warning) = shape_warning
        && !model_size::check(&checkpoint, notes)?
    {
        notes.warn(warning);
    }
    Ok(checkpoint)
}

/// Reads the tensors and keys of one of [`Nesting::other_folders`](reslice_core::Nesting::other_folders).
pub(crate) fn read_other_folder(
    prefix: &str,
    location: &Location,
    state: State,
    notes: &Notes,
) -> Result<Checkpoint> {
    let folder = Folder::list(location)?;
    let form = Form::of(&folder).ok_or_else(|| super::survey::no_tensors(location))?;
    let part = Part {
        folder,
        prefix: prefix.into(),
        form,
    };
    let options = ReadOptions {
        state,
        ..ReadOptions::default()
    };
    let mut contents = form.reader().read(&part, None, &options, notes)?;
    contents.checkpoint.extras.nesting = Some(Arc::new(contents.nesting));
    Ok(contents.checkpoint)
}

fn check_options(save: &Save, options: &ReadOptions) -> Result<()> {
    let setting = if options.stage.is_some() {
        Setting::Stage
    } else if !options.source_files.is_empty() {
        Setting::SourceFiles
    } else {
        return Ok(());
    };
    let family = save.family;
    Err(Error::invalid(message!(
        "{} does not apply to a {family} save; choose with {}",
        setting,
        Setting::Include
    )))
}
