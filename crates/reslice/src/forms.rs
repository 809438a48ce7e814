//! Takes a model between its form in memory and its published one, by the `model_type` of its config.

use std::collections::{HashMap, HashSet};

use reslice_conventions::peft;
use reslice_core::{
    Checkpoint, Entry, Error, Location, Notes, Optional, Result, Setting, Tensor, message,
};
use reslice_discovery::Save;
use reslice_exec::have_equal_ends;
use reslice_frameworks::{Writer, model_config};
use reslice_models::{Architecture, Form, Misfits, TIE_KEY, Ties};
use reslice_plan::edit::{Changes, derived, has_token_rows};
use serde_json::Value as Json;

/// What the options say about forms.
pub(crate) struct Forms {
    /// The user's own model file.
    pub(crate) file: Option<Architecture>,
    pub(crate) assets: Option<Location>,
    pub(crate) keep_names: bool,
}

/// A checkpoint's config, and the file for its type.
struct Model<'a> {
    config: Json,
    architecture: Option<&'a Architecture>,
}

/// What a checkpoint's config says of its model.
#[derive(Default)]
pub(crate) struct Description {
    /// The class that loads it, such as `LlamaForCausalLM`.
    pub(crate) class: Option<String>,
    pub(crate) model_type: Option<String>,
    /// The second name of each tied weight, with the name that has its values.
    pub(crate) ties: Vec<(String, String)>,
}

impl Forms {
    /// Reads the config of `checkpoint`, and none of its tensors.
    pub(crate) fn describe(&self, checkpoint: &Checkpoint, source: &Save) -> Result<Description> {
        let model = self.model_of(&[checkpoint], Some(source))?;
        let text = |value: &Json| value.as_str().map(String::from);
        let config = &model.config;
        Ok(Description {
            class: text(&config["architectures"][0]).or(text(&config["_class_name"])),
            model_type: text(&config["model_type"]),
            ties: model.tied_names(checkpoint),
        })
    }

    /// Gives `checkpoint` the form that the readers of `writer`'s files expect.
    ///
    /// `is_in_another_form` says that a preset has given it another framework's names.
    pub(crate) fn for_output(
        &self,
        checkpoint: &mut Checkpoint,
        source: Option<&Save>,
        writer: Option<&Writer>,
        changes: &mut Changes,
        is_in_another_form: bool,
        notes: &Notes,
    ) -> Result<()> {
        let is_published = checkpoint.extras.format == "hf" || self.assets.is_some();
        let form = match writer.and_then(|writer| writer.form) {
            _ if self.keep_names => return Ok(()),
            Some(Form::Memory) if is_in_another_form => return Ok(()),
            // A training save keeps its names, since its own job must find them.
            Some(Form::Memory) if !is_published => return Ok(()),
            Some(form) => form,
            None if self.file.is_some() && !is_in_another_form => Form::Published,
            None => return Ok(()),
        };
        let model = self.model_of(&[checkpoint], source)?;
        model
            .convert(checkpoint, form, notes)
            .map_err(with_way_out)?;
        if form == Form::Published {
            model.warn_if_unknown(checkpoint, notes);
            return model.drop_tied_copies(checkpoint, changes, notes);
        }
        if changes.left_out.is_empty() {
            let ties = model.ties();
            let copies = match model.architecture {
                Some(_) => ties.copies_of(checkpoint),
                None => Vec::from_iter(ties.of_other_type(checkpoint).iter().map(|tie| tie.0)),
            };
            model.add_tied_copies(checkpoint, copies);
        }
        Ok(())
    }

    /// Gives `checkpoint` the form in which most of its tensors fit `template`.
    pub(crate) fn like(
        &self,
        checkpoint: &mut Checkpoint,
        source: Option<&Save>,
        template: &Checkpoint,
    ) -> Result<()> {
        if self.keep_names || misfits(checkpoint, template) == 0 {
            return Ok(());
        }
        let model = self.model_of(&[checkpoint, template], source)?;
        // What cannot take a form does not fit in it either, and the caller reports that.
        if let Some(published) = model.published(checkpoint) {
            for trial in model.in_each_form(published, template) {
                if misfits(&trial, template) < misfits(checkpoint, template) {
                    *checkpoint = trial;
                }
            }
        }
        model.add_tied_copies(checkpoint, names(template));
        if model.ties().stated() != Some(false) {
            add_copies_that_template_shows(checkpoint, template)?;
        }
        Ok(())
    }

    /// Gives two checkpoints one form, so that they can be compared name by name.
    pub(crate) fn align(&self, a: &mut Checkpoint, b: &mut Checkpoint) -> Result<()> {
        let apart = |a: &Checkpoint, b: &Checkpoint| misfits(a, b) + misfits(b, a);
        if self.keep_names || apart(a, b) == 0 {
            return Ok(());
        }
        let model = self.model_of(&[a, b], None)?;
        if let Some(published) = model.published(a).zip(model.published(b))
            && apart(&published.0, &published.1) < apart(a, b)
        {
            (*a, *b) = published;
        }
        model.add_tied_copies(a, names(b));
        model.add_tied_copies(b, names(a));
        Ok(())
    }

    /// Gives the weights of a plain Trainer's save the names that its model has in memory.
    ///
    /// Trainer saves the published form, but resumes with `load_state_dict`, which skips every name that differs and
    /// leaves those weights as they were (`trainer.py`, transformers 5.27).
    pub(crate) fn as_trainer_loads(&self, checkpoint: &mut Checkpoint, save: &Save) -> Result<()> {
        let model = self.model_of(&[checkpoint], Some(save))?;
        let release = model.config["transformers_version"].as_str();
        let major = release.and_then(|release| release.split('.').next()?.parse::<u32>().ok());
        let is_adapter = names(checkpoint).any(peft::is_adapter);
        if checkpoint.extras.format != "hf" || major < Some(5) || is_adapter {
            return Ok(());
        }
        // The optimizer has those names already, and its tensors must keep the paths by which they are put back.
        let mut weights = checkpoint.clone();
        weights.entries.retain(|entry| entry.role.is_model());
        model.convert(&mut weights, Form::Memory, &Notes::default())?;
        let saved = checkpoint.entries.iter().filter(|it| it.role.is_model());
        if !saved.map(|it| it.name.as_str()).eq(names(&weights)) {
            checkpoint.entries.retain(|entry| !entry.role.is_model());
            checkpoint.entries.splice(..0, weights.entries);
            checkpoint.extras.has_model_order = weights.extras.has_model_order;
        }
        Ok(())
    }

    /// What gives a checkpoint each of the forms that the model of `source` and `template` has in its file.
    pub(crate) fn each_of(
        &self,
        source: &Checkpoint,
        template: &Checkpoint,
        save: &Save,
    ) -> Result<impl Fn(&Checkpoint, bool) -> Vec<Checkpoint> + use<'_>> {
        let model = self.model_of(&[source, template], Some(save))?;
        Ok(
            move |checkpoint: &Checkpoint, with_other_frameworks: bool| match model
                .published(checkpoint)
            {
                Some(published) if with_other_frameworks => {
                    model.in_each_form(published, &Checkpoint::default())
                }
                Some(published) => model.in_own_forms(published),
                None => Vec::new(),
            },
        )
    }

    /// How the weights of `checkpoint` differ from the model of its config, if that is of a known type.
    pub(crate) fn misfits_of(
        &self,
        checkpoint: &Checkpoint,
        source: &Save,
    ) -> Result<Option<Misfits>> {
        let model = self.model_of(&[checkpoint], Some(source))?;
        let Some(file) = model.architecture else {
            return Ok(None);
        };
        let mut published = checkpoint.clone();
        model.convert(&mut published, Form::Published, &Notes::default())?;
        file.misfits(&published, &model.config)
    }

    /// By the first of `checkpoints` that has a config.
    fn model_of(&self, checkpoints: &[&Checkpoint], source: Option<&Save>) -> Result<Model<'_>> {
        let mut config = Json::Null;
        for checkpoint in checkpoints {
            // A format that needs the config reports what is wrong with it.
            if let Some(found) = model_config(checkpoint, self.assets.as_ref(), source)
                .optional()?
                .flatten()
            {
                config = found;
                break;
            }
        }
        let architecture = Architecture::for_config(&config, self.file.as_ref())?;
        Ok(Model {
            config,
            architecture,
        })
    }
}

impl Model<'_> {
    fn convert(&self, checkpoint: &mut Checkpoint, form: Form, notes: &Notes) -> Result<()> {
        match self.architecture {
            Some(architecture) => architecture.convert(checkpoint, form, &self.config, notes),
            None => Ok(()),
        }
    }

    /// `checkpoint` in the published form, from whichever form of the model's file it has.
    fn published(&self, checkpoint: &Checkpoint) -> Option<Checkpoint> {
        let file = self.architecture?;
        let quiet = Notes::default();
        let imported = |form: &String| {
            let mut trial = checkpoint.clone();
            file.import(&mut trial, form, &self.config, &quiet).ok()?;
            Some(trial)
        };
        file.forms().keys().find_map(imported).or_else(|| {
            let mut trial = checkpoint.clone();
            self.convert(&mut trial, Form::Published, &quiet).ok()?;
            Some(trial)
        })
    }

    /// `published` as it is, and as transformers holds it in memory.
    fn in_own_forms(&self, published: Checkpoint) -> Vec<Checkpoint> {
        let mut in_memory = published.clone();
        match self.convert(&mut in_memory, Form::Memory, &Notes::default()) {
            Ok(()) => vec![published, in_memory],
            Err(_) => vec![published],
        }
    }

    /// `published` in each form that it can take, with a tied head if `template` has one there.
    fn in_each_form(&self, published: Checkpoint, template: &Checkpoint) -> Vec<Checkpoint> {
        let Some(file) = self.architecture else {
            return Vec::new();
        };
        let quiet = Notes::default();
        let mut forms = self.in_own_forms(published.clone());
        let mut with_copies = published;
        if let Some(template) = self.published(template) {
            self.add_tied_copies(&mut with_copies, names(&template));
        }
        for form in file.forms().keys() {
            let mut trial = with_copies.clone();
            if file.export(&mut trial, form, &self.config, &quiet).is_ok() {
                forms.push(trial);
            }
        }
        forms
    }

    fn ties(&self) -> Ties<'_> {
        Ties::new(&self.config, self.architecture)
    }

    /// Each second name that the config gives a weight of `checkpoint`, whether it is saved or not, with the first.
    fn tied_names(&self, checkpoint: &Checkpoint) -> Vec<(String, String)> {
        let ties = self.ties();
        if !ties.are_certain() && !ties.ties_head() {
            return Vec::new();
        }
        let mut tied: Vec<(String, String)> = Vec::new();
        for entry in &checkpoint.entries {
            if let Some(original) = ties.original(&entry.name, checkpoint)
                && original.tensor.shape() == entry.tensor.shape()
            {
                tied.push((entry.name.clone(), original.name.clone()));
            }
        }
        for copy in ties.copies_in_memory() {
            // A head may be saved under an older name than it has in memory.
            if !names(checkpoint).any(|name| name.ends_with(copy))
                && let Some(original) = ties.original(copy, checkpoint)
            {
                tied.push((copy.into(), original.name.clone()));
            }
        }
        tied
    }

    fn warn_if_unknown(&self, checkpoint: &Checkpoint, notes: &Notes) {
        let is_of_memory = |name: &&str| {
            name.ends_with("experts.gate_up_proj") || name.starts_with("model.language_model.")
        };
        if self.architecture.is_none()
            && let Some(name) = names(checkpoint).find(is_of_memory)
        {
            notes.warn(message!(
                "{name} may be a name that only transformers 5 loads. The model's type is unknown to reslice, so the names are kept; to get the published names, give a model file with {}",
                Setting::Rules
            ));
        }
    }

    /// Adds those of the `wanted` names that are absent, and tied to a weight that is there.
    fn add_tied_copies<'n>(
        &self,
        checkpoint: &mut Checkpoint,
        wanted: impl IntoIterator<Item = &'n str>,
    ) {
        if self.config.is_null() {
            return;
        }
        let present: HashSet<_> = names(checkpoint).collect();
        let ties = self.ties();
        let of_other_type: HashMap<_, _> = ties.of_other_type(checkpoint).into_iter().collect();
        let mut copies = Vec::new();
        for name in wanted.into_iter().filter(|name| !present.contains(name)) {
            let original = of_other_type.get(name).copied();
            if let Some(original) = original.or_else(|| ties.original(name, checkpoint)) {
                copies.push(derived(original, name, original.tensor.clone()));
            }
        }
        checkpoint.entries.extend(copies);
    }

    /// Leaves each tied weight under one name. A head with values of its own stays, and is no longer tied.
    fn drop_tied_copies(
        &self,
        checkpoint: &mut Checkpoint,
        changes: &mut Changes,
        notes: &Notes,
    ) -> Result<()> {
        let ties = self.ties();
        if !ties.are_certain() {
            return Ok(());
        }
        let tied_pair = |copy: &Entry| {
            Some((
                copy.name.clone(),
                copy.tensor.clone(),
                ties.original(&copy.name, checkpoint)?.name.clone(),
            ))
        };
        let pairs: Vec<_> = checkpoint.entries.iter().filter_map(tied_pair).collect();
        for (name, copy, of) in pairs {
            let Some(original) = checkpoint.entries.iter_mut().find(|entry| entry.name == of)
            else {
                continue;
            };
            // The writer compares those that a cast kept apart.
            if copy.dtype() != original.tensor.dtype() || copy.shape() != original.tensor.shape() {
                continue;
            }
            if !copy.same(&original.tensor) {
                if !have_equal_ends(&copy, &original.tensor)? {
                    if ties.is_stated() {
                        notes.warn(format!(
                            "{name} differs from {of}, so the output's config has {TIE_KEY} false"
                        ));
                        changes.unties_head = true;
                    }
                    continue;
                }
                // The rest is compared as it is written.
                let complaint = format!(
                    "the config ties {name} to {of}, but they differ; this model needs {TIE_KEY} to be false"
                );
                original.tensor = Tensor::matching(vec![original.tensor.clone(), copy], complaint)?;
            }
            checkpoint.entries.retain(|entry| entry.name != name);
        }
        Ok(())
    }
}

/// Adds each absent weight that has, in `template`, the values of an embedding or a head that `checkpoint` has.
///
/// DCP stores a tied weight in full under each name, so only the values show the tie. If the template's values stayed
/// under one name, loading them would overwrite the trained weight.
fn add_copies_that_template_shows(
    checkpoint: &mut Checkpoint,
    template: &Checkpoint,
) -> Result<()> {
    let present: HashSet<_> = names(checkpoint).collect();
    let weights = template
        .entries
        .iter()
        .filter(|it| it.role.is_model() && it.tensor.refusal().is_none());
    let (known, absent): (Vec<_>, Vec<_>) =
        weights.partition(|it| present.contains(it.name.as_str()));
    let by_token: Vec<_> = known
        .into_iter()
        .filter(|it| has_token_rows(&it.name))
        .collect();
    let mut copies = Vec::new();
    for copy in absent {
        for other in &by_token {
            if look_tied(copy, other)?
                && let Some(original) = checkpoint.get(&other.name)
            {
                copies.push(derived(original, &copy.name, original.tensor.clone()));
                break;
            }
        }
    }
    checkpoint.entries.extend(copies);
    Ok(())
}

/// Whether `copy` has the values of `original`, which has a row for each token, and not by chance.
fn look_tied(copy: &Entry, original: &Entry) -> Result<bool> {
    if !have_equal_ends(&copy.tensor, &original.tensor)? {
        return Ok(false);
    }
    // Biases start as zeros, so the name must tell. Matrices of zeros were never initialized.
    if copy.tensor.ndim() < 2 {
        return Ok(has_token_rows(&copy.name));
    }
    let zeros = Tensor::zeros(copy.tensor.dtype(), copy.tensor.shape().to_vec())?;
    Ok(!have_equal_ends(&copy.tensor, &zeros)?)
}

fn with_way_out(error: Error) -> Error {
    error.within(message!(
        "cannot change the model's names and shapes to the form that the output needs ({} leaves it as it is)",
        Setting::KeepNames
    ))
}

fn names(checkpoint: &Checkpoint) -> impl Iterator<Item = &str> {
    checkpoint.entries.iter().map(|entry| entry.name.as_str())
}

/// How badly `checkpoint` fits: 2 for each name of `template` that it lacks, and 1 for each other shape.
fn misfits(checkpoint: &Checkpoint, template: &Checkpoint) -> usize {
    let shapes: HashMap<_, _> = checkpoint
        .entries
        .iter()
        .map(|entry| (&entry.name, entry.tensor.shape()))
        .collect();
    let misfit = |wanted: &Entry| match shapes.get(&wanted.name) {
        Some(shape) => usize::from(*shape != wanted.tensor.shape()),
        None => 2,
    };
    template.entries.iter().map(misfit).sum()
}
