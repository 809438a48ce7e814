//! Whole weights that lie beside a save whose own files cannot give them.

use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_core::{Error, Location, Optional, Result, State};

use crate::resume::OPTIMIZER;
use crate::{Finder, Folder, Need, Save, StepName};

impl Finder<'_> {
    /// The save to read the model from in place of `save`, if there is need of one.
    pub(crate) fn weights_for(&self, save: &Save) -> Result<Option<Save>> {
        let weights = match &save.weights_folder {
            Some(folder) => self.weights_at(folder)?,
            None => self.trainers_copy(save)?,
        };
        Ok(weights.map(|mut weights| {
            weights.step = save.step_folder.as_ref().and(save.step).or(weights.step);
            weights.step_folder = save.step_folder.clone();
            weights
        }))
    }

    /// What is wrong with the weights that `save` keeps in a folder of another format.
    pub(crate) fn check_weights_folder(&self, folder: &Location) -> Result<Vec<Error>> {
        let Some(weights) = self.weights_at(folder)? else {
            return Ok(vec![Error::incomplete(format!("{folder} has no weights"))]);
        };
        let family = self.family(&weights)?;
        Ok(family.check(&weights, Need::Tensors(State::Model)))
    }

    /// Trainer saves the whole model beside DeepSpeed's tag, whose optimizer files users delete to free the disk.
    fn trainers_copy(&self, save: &Save) -> Result<Option<Save>> {
        let is_tag = StepName::of_tag(&save.tag).is_some() && save.root.path() != save.path.path();
        // Trainer writes its state last, so the optimizer's files are not still to come.
        if !is_tag || !save.root.join(TRAINER_STATE).is_file()? {
            return Ok(None);
        }
        let Some(tag) = Folder::list(&save.path).optional()? else {
            return Ok(None);
        };
        if tag.files().any(|name| name.contains(OPTIMIZER)) {
            return Ok(None);
        }
        let Some(weights) = self.weights_at(&save.root)? else {
            return Ok(None);
        };
        // The weights in a run's root may be of any step.
        let is_same_step = save.step_folder.is_some() || self.step_of(&weights)? == save.step;
        if !is_same_step || self.gives_model(save)? || !self.gives_model(&weights)? {
            return Ok(None);
        }
        self.notes.warn(format!(
            "{} has lost its optimizer's files, and with them the fp32 weights; taking the weights in {}",
            save.path, save.root
        ));
        Ok(Some(weights))
    }

    fn gives_model(&self, save: &Save) -> Result<bool> {
        let problems = self.family(save)?.check(save, Need::Tensors(State::Model));
        crate::choose::fail_on_outage(&problems)?;
        Ok(problems.is_empty())
    }
}
