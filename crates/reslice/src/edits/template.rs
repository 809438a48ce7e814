//! The option `like`, where it fits tensors to another checkpoint's names, shapes and dtypes.

use std::fmt::Display;

use reslice_core::{
    Allow, Checkpoint, Entry, Error, Location, Notes, Result, Role, Setting, State, message,
};
use reslice_plan::edit::{self, Fit};

/// The checkpoint whose names, shapes and dtypes the output gets.
pub(crate) struct Template {
    pub(crate) location: Location,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) is_strict: bool,
}

impl Template {
    /// Unless a `state` was asked for, only the template's weights are read. The run's other tensors then stay.
    pub(super) fn apply(
        &self,
        checkpoint: &mut Checkpoint,
        state: Option<State>,
        notes: &Notes,
    ) -> Result<Fit> {
        let stays = |entry: &mut Entry| {
            state.is_none() && matches!(entry.role, Role::Optimizer | Role::Other)
        };
        let others: Vec<_> = checkpoint.entries.extract_if(.., stays).collect();
        let fit = fit(
            checkpoint,
            &self.checkpoint,
            &self.location,
            self.is_strict,
            notes,
        )?;
        let nameless = others
            .iter()
            .find(|entry| entry.role.is_optimizer() && entry.tensor.element_count() > 1);
        if let Some(nameless) = nameless
            && let Some(weight) = fit.names().next()
        {
            return Err(Error::unsupported(message!(
                "{weight} does not fit the template as it is, and the save does not say which weight {} belongs to; use {}",
                &nameless.name,
                Setting::State.to("model")
            )));
        }
        checkpoint.entries.extend(others);
        Ok(fit)
    }
}

/// Gives `checkpoint` the names, shapes and dtypes of `template`, which messages call `name`.
pub(crate) fn fit(
    checkpoint: &mut Checkpoint,
    template: &Checkpoint,
    name: impl Display,
    is_strict: bool,
    notes: &Notes,
) -> Result<Fit> {
    let example = checkpoint.entries.first().map(|entry| entry.name.clone());
    let fit = edit::fit(checkpoint, template)?;
    if fit.absent.len() + fit.skipped.len() == template.entries.len() {
        let names = match example.zip(template.entries.first()) {
            Some((ours, theirs)) => {
                format!(" (the source has {ours}, and the template {})", theirs.name)
            }
            None => String::new(),
        };
        let fault = message!(
            "{}: no tensor of the source fits {name}{names}, so the output would be a copy of the template; make the names match with {} or {}",
            Setting::Like,
            Setting::StripPrefix,
            Setting::Rename
        );
        notes.refuse(Allow::Missing, Error::mismatch(fault))?;
    }
    let report = fit.report();
    if is_strict && !report.is_empty() {
        let report = report.join("\n  ");
        return Err(Error::mismatch(message!(
            "{}: the tensors do not fit {name} as they are:\n  {report}",
            Setting::Strict
        )));
    }
    for paragraph in report {
        notes.warn(message!("{}: {paragraph}", Setting::Like));
    }
    Ok(fit)
}
