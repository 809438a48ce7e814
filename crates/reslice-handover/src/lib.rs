//! Hands a training run over to another job: what that job would have saved, had it trained the run.
//!
//! A *template*, which is any save of the new job, gives the form: names, dtypes, groups and their order. The *source*
//! gives every value that training changes. Any doubt about which value belongs where is an error, since a job loads
//! two like tensors that are swapped without a word.
//!
//! ```
//! use reslice_core::{Checkpoint, Notes};
//! use reslice_handover::Handover;
//!
//! let only_form = |checkpoint: &Checkpoint| vec![checkpoint.clone()];
//! let handover = Handover::new(Checkpoint::default(), Checkpoint::default(), &only_form, &Notes::default());
//! assert!(handover.is_err_and(|error| error.to_string().contains("no optimizer state")));
//! ```

mod algorithm;
mod names;
mod numbers;
mod optimizer;
mod positions;
mod progress;
mod scheduler;
mod splits;
mod state;
mod values;
mod weights;

use reslice_core::{Checkpoint, Entry, Extras, Notes, Progress, Result, Role, Tensor};

use state::Side;

/// Gives a checkpoint in each form that its model can take, the present one first.
pub type Forms<'a> = &'a dyn Fn(&Checkpoint) -> Vec<Checkpoint>;

/// A template with a source's values.
#[derive(Debug)]
pub struct Handover {
    /// The template, entry for entry, with the source's tensors and its `Training`. Its other values and its side
    /// files are still the template's own: [`value`](Self::value) gives the new ones.
    pub checkpoint: Checkpoint,
    /// All of the source but its tensors.
    pub source: Extras,
    /// How far the template's own run was.
    pub template_progress: Progress,
    /// The source in each of its model's forms.
    forms: Vec<Checkpoint>,
}

/// Which parts of the result come from where, in words.
#[derive(Clone, Debug, Default)]
pub struct Origins {
    /// The values.
    pub source: Vec<String>,
    /// The form.
    pub template: Vec<String>,
}

impl Handover {
    /// Both checkpoints have all their state.
    pub fn new(
        mut source: Checkpoint,
        template: Checkpoint,
        forms: Forms,
        notes: &Notes,
    ) -> Result<Self> {
        state::check_has_optimizer(&template, Side::Template)?;
        state::check_has_optimizer(&source, Side::Source)?;
        weights::take_trained_weights(&mut source, &template, notes)?;
        let (named_source, named_template) =
            positions::name_both(&source, &template, forms, notes)?;
        let mut handover = Self {
            template_progress: template.extras.training.progress.clone(),
            checkpoint: template,
            source: source.extras,
            forms: forms(&named_source),
        };
        progress::carry(&mut handover, notes)?;
        let groups = optimizer::carry(&mut handover, &named_template, notes)?;
        scheduler::carry(&mut handover, &named_template, &groups, notes)?;
        handover.carry_weights(notes)?;
        values::carry_tensors(&mut handover, notes)?;
        Ok(handover)
    }

    /// The source's values for the weights of another of the template's files, such as a copy of the model for serving.
    pub fn weights_like(&self, wanted: &[Entry]) -> Result<Vec<Tensor>> {
        let form = names::closest(&self.forms, wanted.iter());
        weights::values_for(wanted, form)
    }

    fn carry_weights(&mut self, notes: &Notes) -> Result<()> {
        let is_weight = |entry: &&mut Entry| entry.role.is_model() && !values::is_counter(entry);
        let entries: Vec<&mut Entry> = self
            .checkpoint
            .entries
            .iter_mut()
            .filter(is_weight)
            .collect();
        let wanted: Vec<Entry> = entries.iter().map(|entry| Entry::clone(entry)).collect();
        let form = names::closest(&self.forms, wanted.iter());
        let mut tensors = weights::values_for(&wanted, form)?;
        weights::check_none_is_left_over(&wanted, &mut tensors, form, notes)?;
        for (entry, tensor) in entries.into_iter().zip(tensors) {
            entry.tensor = tensor;
        }
        weights::warn_of_narrowed_masters(&self.checkpoint, form, notes);
        Ok(())
    }

    /// Which parts of the result come from where.
    pub fn origins(&self) -> Origins {
        let Checkpoint { entries, extras } = &self.checkpoint;
        let training = &extras.training;
        let weights = entries.iter().filter(|entry| entry.role.is_model()).count();
        let state = entries
            .iter()
            .filter(|entry| entry.role.is_optimizer())
            .count();
        let mut source = vec![
            format!("the values of {weights} weights and buffers"),
            format!("{state} tensors of the optimizer's state"),
            "the learning rate and the other settings of each parameter".to_owned(),
        ];
        source.extend(
            training
                .progress
                .step
                .map(|step| format!("the step, {step}")),
        );
        if !training.schedulers.is_empty() && !self.source.training.schedulers.is_empty() {
            source.push("the scheduler's position".into());
        }
        if progress::carries_loss_scale(self) {
            source.extend(
                training
                    .loss_scale
                    .map(|it| format!("the loss scale, {}", it.scale)),
            );
        }

        let mut layout = vec![extras.format.to_owned()];
        layout.extend(extras.layout.clone());
        layout.extend(extras.world_size.map(|ranks| format!("{ranks} ranks")));
        let sizes: Vec<String> = training
            .groups()
            .map(|group| group.members.len().to_string())
            .collect();
        let mut template = vec![
            format!("the format: {}", layout.join(", ")),
            "the names, the keys and the dtypes".to_owned(),
            format!(
                "the optimizer's groups, of {} parameters, and their order",
                sizes.join(" and ")
            ),
            "the job's own configuration".to_owned(),
        ];
        if entries.iter().any(|entry| entry.role == Role::Other) {
            template.push("the places of its other tensors".into());
        }
        Origins { source, template }
    }
}
