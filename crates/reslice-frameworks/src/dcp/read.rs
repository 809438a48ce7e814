//! From DCP folders to entries, and to the keys that they lie under.

use std::collections::HashSet;
use std::sync::Arc;

use reslice_conventions::megatron::ARGS;
use reslice_conventions::names::join;
use reslice_core::{
    Allow, Entry, Error, Key, KeyStyle, KeyedFolder, KeyedValue, Notes, OptimizerKeys, Result,
    Role, Setting, State, StoredKey, Tensor, message,
};

use super::data::bytes_content;
use super::index::{Index, Variant};
use super::megatron::Flattening;
use super::metadata::{Content, Item};
use super::names::Names;
use super::{bytecheckpoint, chunks, extras, hf_shards, lost_shards};
use crate::common::distributed::optimizer::{OPTIMIZER_LIMIT, is_flattened};
use crate::common::distributed::{Part, PartContents};

/// Reads one folder, and the optimizer's if that lies apart.
pub(super) fn read(
    main: &Part,
    optimizer: Option<&Part>,
    state: State,
    notes: &Notes,
) -> Result<PartContents> {
    let mut reader = Reader {
        state,
        notes,
        contents: PartContents::default(),
        prefix: None,
        has_optimizer_folder: optimizer.is_some(),
        taken: HashSet::new(),
    };
    reader.contents.nesting.main_folder = reader.folder(main, false)?;
    if let Some(part) = optimizer {
        reader.contents.nesting.optimizer_folder = Some(reader.folder(part, true)?);
    }
    Ok(reader.contents)
}

struct Reader<'a> {
    state: State,
    notes: &'a Notes,
    contents: PartContents,
    /// The [prefix](Entry::prefix) of weights and their state.
    prefix: Option<Arc<str>>,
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
    fn folder(&mut self, part: &Part, is_optimizer_folder: bool) -> Result<KeyedFolder> {
        let mut index = Index::load(&part.folder)?;
        let is_for_optimizer = is_optimizer_folder || self.state == State::Optimizer;
        let names = Names::new(&index, &part.folder.location.name(), is_for_optimizer);
        if !is_optimizer_folder {
            self.read_settings(part, &index, &names)?;
            self.note_variant(part, &index)?;
            self.note_wrapper(&names);
            self.contents.checkpoint.extras.has_model_order = has_model_order(&index, &names);
            if self.state == State::Model {
                report_other_model(part, &index, &names, self.notes)?;
            }
        }
        if self.state != State::Model {
            let entries = extras::of_bytes_items(&index, &names)?;
            self.contents.checkpoint.extras.entries.extend(entries);
        }

        let context = Context {
            part,
            names,
            is_optimizer_folder,
        };
        let mut values = Vec::new();
        let mut cuts = chunks::CheckedCuts::default();
        for Item { fqn, path, content } in std::mem::take(&mut index.metadata.items) {
            if !self.state.wants(&context.names.label(&fqn, &path).1) {
                continue;
            }
            if let Some(depth) = context.names.optimizer_depth(&path) {
                self.note_optimizer(&path[..depth], &path[depth..]);
            }
            match content {
                Content::Bytes(copies) => values.push(KeyedValue {
                    key: fqn,
                    path,
                    content: bytes_content(&index.files, &copies),
                    in_optimizer: None,
                }),
                Content::Refused(dtype, shape, why) => {
                    self.add(&context, fqn, path, Tensor::refused(dtype, shape, *why));
                }
                Content::Tensor(stored) => {
                    let tensor = chunks::tensor(&index.files, &fqn, stored, &mut cuts);
                    self.add_stored(&context, &index, fqn, path, tensor);
                }
            }
        }
        Ok(KeyedFolder {
            prefix: part.prefix.clone(),
            values,
        })
    }

    /// Reads the step, and the dict that the job saved beside the sharded keys.
    fn read_settings(&mut self, part: &Part, index: &Index, names: &Names) -> Result<()> {
        let found = &mut self.contents.checkpoint.extras;
        found.training.progress.step = extras::step_item(index, names)?;
        match extras::of_companion(&part.folder, index) {
            Ok(entries) => found.entries = entries,
            Err(why) if self.state == State::All => return Err(why),
            Err(why) => {
                let why = why.unless_outage()?;
                self.notes
                    .warn(message!("the job's settings are left out: {}", why));
            }
        }
        if found.entry(ARGS).is_none()
            && let Some(args) = extras::megatron_args(&part.folder, index, self.state)?
        {
            found.entries.push((ARGS.into(), args));
        }
        Ok(())
    }

    fn note_variant(&mut self, part: &Part, index: &Index) -> Result<()> {
        const OWN_READER: &str = "the result is in torch's own form: the job must load it with \
            torch.distributed.checkpoint.load and its default reader";
        const OWN_COPIES: &str = "each rank saved its own copy of the keys that are not sharded; all now get the lowest rank's";
        let contents = &mut self.contents;
        contents.checkpoint.extras.world_size = index.world_size;
        contents.checkpoint.extras.layout = index.variant.layout().map(Into::into);
        match index.variant {
            Variant::Torch => {}
            Variant::Megatron => contents.nesting.style = KeyStyle::Megatron,
            Variant::PerRankMetadata => contents.nesting.loader_advice.push(OWN_COPIES.into()),
            Variant::ByteCheckpoint => contents.nesting.loader_advice.push(OWN_READER.into()),
            Variant::HuggingFaceShards => {
                if let Some(fault) = lost_shards::evidence(&part.folder.location, &index.metadata) {
                    self.notes.refuse(Allow::Missing, fault)?;
                }
                contents.shape_warning = Some(hf_shards::shape_warning(&part.folder));
                contents.nesting.loader_advice.push(OWN_READER.into());
            }
        }
        Ok(())
    }

    fn note_wrapper(&mut self, names: &Names) {
        let nesting = &mut self.contents.nesting;
        nesting.model_path = names.wrapper().into();
        nesting.has_prefix = self.state == State::All && !nesting.model_path.is_empty();
        if nesting.has_prefix {
            self.prefix = Some(format!("{}.", join(&nesting.model_path)).into());
        }
    }

    /// Notes a key that lies at `inner` in the optimizer at `outer`.
    fn note_optimizer(&mut self, outer: &[Key], inner: &[Key]) {
        let optimizers = &mut self.contents.nesting.optimizers;
        let is_flattened = is_flattened(inner);
        if let Some(known) = optimizers.iter_mut().find(|keys| keys.path == outer) {
            known.is_flattened |= is_flattened;
        } else if optimizers.len() < OPTIMIZER_LIMIT {
            optimizers.push(OptimizerKeys {
                path: outer.into(),
                is_flattened,
            });
        }
    }

    /// Adds the tensors that a stored one stands for.
    fn add_stored(
        &mut self,
        context: &Context,
        index: &Index,
        fqn: String,
        path: Vec<Key>,
        stored: Tensor,
    ) {
        if let Some(flat_params) = &index.metadata.flat_params
            && let Some(parameters) = flat_params.get(&fqn)
            && join(&path) == fqn
        {
            for (path, tensor) in bytecheckpoint::unpack(&path, &stored, parameters) {
                self.add(context, join(&path), path, tensor);
            }
            return;
        }
        let Some(shape) = index.metadata.unflattened_shapes.get(&fqn) else {
            return self.add(context, fqn, path, stored);
        };
        let shapes = (stored.shape().to_vec(), shape.clone());
        self.contents
            .nesting
            .flattened_shapes
            .insert(fqn.clone(), shapes);
        let whole = Flattening::new(stored.shape(), shape)
            .and_then(|flattening| flattening.undo(&stored))
            .unwrap_or_else(|why| Tensor::refused(stored.dtype(), shape.clone(), why));
        self.add(context, fqn, path, whole);
    }

    fn add(&mut self, context: &Context, fqn: String, path: Vec<Key>, tensor: Tensor) {
        let (name, role) = context.names.label(&fqn, &path);
        let mut entry = Entry::new(name, tensor, role);
        if matches!(entry.role, Role::Weight | Role::State { .. }) {
            entry.prefix = self.prefix.clone();
        }
        // Two optimizers may hold state for one parameter, and two folders may share a key.
        if self.state != State::Model && !self.taken.insert(entry.flat_name().into()) {
            self.notes
                .warn("some tensors would get the same name, so the later ones are named by their whole keys");
            entry.prefix = None;
            entry.name = format!("{}{fqn}", context.part.prefix.replace('/', "."));
            if entry.role.is_optimizer() {
                entry.role = Role::Optimizer;
            }
        }
        let belongs_apart = self.has_optimizer_folder && entry.role.is_optimizer();
        if context.is_optimizer_folder != belongs_apart || join(&path) != fqn {
            let stored = StoredKey {
                key: fqn,
                is_in_optimizer_folder: context.is_optimizer_folder,
            };
            self.contents
                .nesting
                .exceptions
                .insert(entry.flat_name().into(), stored);
        }
        entry.path = Some(path);
        self.contents.checkpoint.entries.push(entry);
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
    let count = others.len();
    if count == 0 || 2 * count < weights.len() {
        return Ok(());
    }
    let place = &part.folder.location;
    let example = others[0].0;
    let taken = match names.wrapper() {
        [] => "at the top level".into(),
        keys => format!("under {}", join(keys)),
    };
    let message = message!(
        "{place}: the model is taken to be what lies {taken}, so {count} tensors such as {example} are left out; to \
         have them, use {} with {}",
        Setting::State.to("all"),
        Setting::Include
    );
    // As in {"step": ..., "generator": {...}}: no key names the model, and what is left out must be it.
    let takes_a_matrix = weights.iter().any(|tensor| tensor.shape.len() > 1);
    let leaves_a_matrix = others.iter().any(|(_, tensor)| tensor.shape.len() > 1);
    if names.wrapper().is_empty() && !takes_a_matrix && leaves_a_matrix {
        return notes.refuse(Allow::Missing, Error::incomplete(message));
    }
    notes.warn(message);
    Ok(())
}

/// The keys are recorded rank by rank, so the weights are in order only if the first rank wrote a piece of each.
fn has_model_order(index: &Index, names: &Names) -> bool {
    let is_first_ranks = |file: usize| {
        index
            .metadata
            .files
            .get(file)
            .is_some_and(|(name, _)| name.starts_with("__0_"))
    };
    let is_in_place = |item: &Item| match &item.content {
        Content::Tensor(tensor) if names.label(&item.fqn, &item.path).1.is_model() => {
            // Buffers are whole on every rank, and any one rank writes each.
            let is_buffer = !item.fqn.ends_with("weight")
                && !item.fqn.ends_with("bias")
                && tensor.chunks.len() == 1;
            is_buffer
                || tensor
                    .chunks
                    .places()
                    .any(|place| is_first_ranks(place.file))
        }
        _ => true,
    };
    index.variant == Variant::Torch && index.metadata.items.iter().all(is_in_place)
}
