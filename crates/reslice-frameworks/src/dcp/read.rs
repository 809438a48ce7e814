//! From a save's folders to a checkpoint.

use std::collections::HashSet;

use reslice_core::{Allow, Checkpoint, Entry, Error, Key, Notes, Result, Role, State, Tensor};
use reslice_discovery::Save;

use super::blueprint::{Blueprint, BytesItem, FolderKeys, Payload};
use super::index::{Index, Variant};
use super::megatron::Flattening;
use super::metadata::{Content, Item};
use super::names::{Names, join};
use super::survey::{Form, Part, Survey};
use super::{bytecheckpoint, chunks, extras, hf_shards, lost_shards};
use crate::common::model_size;
use crate::{ReadOptions, fsdp};

/// Reads a save of DCP folders or of rank files.
pub(crate) fn read(save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
    let given = [
        ("--stage", options.stage.is_some()),
        ("--source-file", !options.source_files.is_empty()),
    ];
    if let Some((option, _)) = given.iter().find(|(_, is_given)| *is_given) {
        return Err(Error::invalid(format!(
            "{option} does not apply to a {} save; choose with --include",
            save.family
        )));
    }
    let survey = Survey::of_save(save)?;
    let (mut checkpoint, mut blueprint) = match (&survey.optimizer, options.state) {
        (Some(optimizer), State::Optimizer) => read_parts(optimizer, None, options, notes)?,
        (Some(optimizer), State::All) => {
            read_parts(survey.main(), Some(optimizer), options, notes)?
        }
        _ => read_parts(survey.main(), None, options, notes)?,
    };
    match survey.rest() {
        Ok(rest) => {
            checkpoint.extras.side_files = rest.side_files;
            (blueprint.siblings, blueprint.state) = (rest.siblings, options.state);
        }
        Err(why) => blueprint.losses.push(why.within("the save's other files")),
    }
    let extras = &mut checkpoint.extras;
    extras.format = save.family;
    extras.asset_folders = survey.asset_folders();
    extras.step = save
        .step
        .or(extras.step)
        .or_else(|| extras::step_in(extras));
    if let Some(caveat) = &blueprint.shape_caveat
        && !model_size::check(&checkpoint, notes)?
    {
        notes.warn(caveat);
    }
    checkpoint.extras.native = Some(std::sync::Arc::new(blueprint));
    Ok(checkpoint)
}

/// Reads one part of a save, and the optimizer's if that lies apart.
pub(super) fn read_parts(
    main: &Part,
    optimizer: Option<&Part>,
    options: &ReadOptions,
    notes: &Notes,
) -> Result<(Checkpoint, Blueprint)> {
    if main.form == Form::RankFiles {
        return fsdp::read_part(main, options, notes);
    }
    let mut reader = Reader {
        state: options.state,
        notes,
        checkpoint: Checkpoint::default(),
        blueprint: Blueprint {
            names_are_fqns: options.state == State::All,
            ..Blueprint::default()
        },
        has_optimizer_folder: optimizer.is_some(),
        taken: HashSet::new(),
    };
    reader.blueprint.main = reader.folder(main, false)?;
    reader.blueprint.optimizer = optimizer
        .map(|part| reader.folder(part, true))
        .transpose()?;
    Ok((reader.checkpoint, reader.blueprint))
}

struct Reader<'a> {
    state: State,
    notes: &'a Notes,
    checkpoint: Checkpoint,
    blueprint: Blueprint,
    has_optimizer_folder: bool,
    /// The names given so far, where two could be the same.
    taken: HashSet<String>,
}

/// The folder that is being read.
struct Context<'a> {
    part: &'a Part,
    names: Names,
    is_optimizer_folder: bool,
}

impl Reader<'_> {
    fn folder(&mut self, part: &Part, is_optimizer_folder: bool) -> Result<FolderKeys> {
        let mut index = Index::load(&part.folder)?;
        let is_for_optimizer = is_optimizer_folder || self.state == State::Optimizer;
        let names = Names::new(&index, &part.folder.location.name(), is_for_optimizer);
        if !is_optimizer_folder {
            self.describe(part, &index, &names)?;
        }
        if self.state != State::Model {
            self.checkpoint
                .extras
                .entries
                .extend(extras::of_bytes_items(&index, &names));
        }

        let is_megatron = index.variant == Variant::Megatron;
        let mut keys = FolderKeys {
            prefix: part.prefix.clone(),
            is_megatron,
            items: Vec::new(),
        };
        let context = Context {
            part,
            names,
            is_optimizer_folder,
        };
        for Item { fqn, path, content } in std::mem::take(&mut index.metadata.items) {
            if !self.state.wants(&context.names.label(&fqn, &path).1) {
                continue;
            }
            match content {
                Content::Bytes(copies) => {
                    keys.items.push(BytesItem {
                        fqn,
                        path,
                        payload: Payload::Stored(index.files.clone(), copies),
                    });
                }
                Content::Refused(dtype, shape, why) => {
                    self.add(&context, fqn, path, Tensor::refused(dtype, shape, *why))
                }
                Content::Tensor(stored) => {
                    let tensor = chunks::tensor(&index.files, &fqn, stored);
                    self.add_stored(&context, &index, fqn, path, tensor);
                }
            }
        }
        Ok(keys)
    }

    /// Notes what the main folder says of the whole save.
    fn describe(&mut self, part: &Part, index: &Index, names: &Names) -> Result<()> {
        let place = &part.folder.location;
        self.checkpoint.extras.world_size = index.world_size;
        self.checkpoint.extras.layout = index.variant.layout().map(Into::into);
        self.checkpoint.extras.step = extras::step_item(index);
        self.blueprint.model_wrapper = names.wrapper().into();
        match extras::of_companion(&part.folder, index) {
            Ok(entries) => self.checkpoint.extras.entries = entries,
            Err(why) if self.state == State::All => return Err(why),
            Err(why) => self
                .notes
                .warn(format!("the job's settings are left out: {why}")),
        }
        if index.variant == Variant::HuggingFaceShards {
            if let Some(fault) = lost_shards::evidence(place, &index.metadata) {
                self.notes.refuse(Allow::Missing, fault)?;
            }
            self.blueprint.shape_caveat = Some(hf_shards::caveat(&part.folder));
        }
        if matches!(
            index.variant,
            Variant::HuggingFaceShards | Variant::ByteCheckpoint
        ) {
            let advice = "the result is in torch's own form: the job must load it with torch.distributed.checkpoint.load \
                          and its default reader";
            self.blueprint.advice.push(advice.into());
        }
        if index.variant == Variant::PerRankMetadata {
            let advice = "each rank saved its own copy of the keys that are not sharded; all now get the lowest rank's";
            self.blueprint.advice.push(advice.into());
        }
        if self.state == State::Model {
            report_other_model(part, index, names, self.notes)?;
        }
        Ok(())
    }

    /// Adds the tensors that a stored one stands for.
    fn add_stored(
        &mut self,
        context: &Context,
        index: &Index,
        fqn: String,
        path: Vec<Key>,
        mut tensor: Tensor,
    ) {
        if let Some(parameters) = index
            .metadata
            .flat_params
            .as_ref()
            .and_then(|all| all.get(&fqn))
            && join(&path) == fqn
        {
            for (fqn, path, tensor) in bytecheckpoint::unpack(&path, &tensor, parameters) {
                self.add(context, fqn, path, tensor);
            }
            return;
        }
        if let Some(shape) = index.metadata.unflattened_shapes.get(&fqn) {
            let unflattened = Flattening::new(tensor.shape(), shape).and_then(|flattening| {
                self.blueprint
                    .flattenings
                    .insert(fqn.clone(), flattening.clone());
                flattening.undo(&tensor)
            });
            tensor = unflattened
                .unwrap_or_else(|why| Tensor::refused(tensor.dtype(), shape.clone(), why));
        }
        self.add(context, fqn, path, tensor);
    }

    fn add(&mut self, context: &Context, fqn: String, path: Vec<Key>, tensor: Tensor) {
        let (mut name, mut role) = context.names.label(&fqn, &path);
        let mut prefix = match role {
            Role::Weight | Role::State { .. } => {
                Some(self.blueprint.name_prefix()).filter(|prefix| !prefix.is_empty())
            }
            _ => None,
        };
        let flat_name = match &prefix {
            Some(prefix) if role.is_model() => format!("{prefix}{name}"),
            _ => name.clone(),
        };
        // Two optimizers may hold state for one parameter, and two folders may share a key.
        if self.state != State::Model && !self.taken.insert(flat_name) {
            prefix = None;
            self.notes.warn("some tensors would get the same name, so the later ones are named by their whole keys");
            name = format!("{}{fqn}", context.part.prefix.replace('/', "."));
            role = if role.is_optimizer() {
                Role::Optimizer
            } else {
                role
            };
        }
        if let Some(depth) = context
            .names
            .optimizer_depth(&path)
            .filter(|_| self.blueprint.optimizer_wrapper.is_empty())
        {
            self.blueprint.optimizer_wrapper = path[..depth].into();
        }
        let is_where_expected =
            context.is_optimizer_folder == (self.has_optimizer_folder && role.is_optimizer());
        let mut entry = Entry::new(name, tensor, role);
        entry.prefix = prefix.map(Into::into);
        if !is_where_expected || join(&path) != fqn {
            self.blueprint
                .exceptions
                .insert(entry.flat_name().into(), (context.is_optimizer_folder, fqn));
        }
        entry.path = Some(path);
        self.checkpoint.entries.push(entry);
    }
}

/// Speaks of the tensors that are neither the model's nor the optimizer's, if they are more than counters.
fn report_other_model(part: &Part, index: &Index, names: &Names, notes: &Notes) -> Result<()> {
    let mut weights = Vec::new();
    let mut others = Vec::new();
    for item in &index.metadata.items {
        let Content::Tensor(tensor) = &item.content else {
            continue;
        };
        match names.label(&item.fqn, &item.path).1 {
            Role::Weight => weights.push(tensor),
            Role::Other => others.push((&item.fqn, tensor)),
            _ => {}
        }
    }
    let Some((example, _)) = others.first().filter(|_| 2 * others.len() >= weights.len()) else {
        return Ok(());
    };
    let taken = match names.wrapper() {
        [] => "at the top level".into(),
        keys => format!("under {}", join(keys)),
    };
    let message = format!(
        "{}: the model is taken to be what lies {taken}, so {} tensors such as {example} are left out; to have them, \
         use --state all with --include",
        part.folder.location,
        others.len()
    );
    // As in {"step": ..., "generator": {...}}: no key names the model, and what is left out must be it.
    let has_matrix = weights.iter().any(|tensor| tensor.shape.len() > 1);
    if names.wrapper().is_empty()
        && !has_matrix
        && others.iter().any(|(_, tensor)| tensor.shape.len() > 1)
    {
        return notes.refuse(Allow::Missing, Error::incomplete(message));
    }
    notes.warn(message);
    Ok(())
}
