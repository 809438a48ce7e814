//! What a checkpoint holds, from its headers.

mod model;
mod run;

use std::collections::{BTreeMap, HashMap, HashSet};

use reslice_conventions::trainer_of;
use reslice_core::{
    Checkpoint, Entry, Extras, Location, Notes, Optional, Rank, Result, Role, Setting, State,
    Tensor, Value,
};
use reslice_discovery::{Need, Save};
use reslice_frameworks::Quantized;
use reslice_pickle::{Audit, Kind};
use reslice_plan::in_parallel;
use reslice_torch_zip::{audit_bytes, audit_file};
use serde::Serialize;

pub use self::model::Tie;
pub use self::run::OtherSave;
use crate::Options;
use crate::commit::privacy::files_of;
use crate::request::ReadRequest;
use crate::source::{Source, framework_of};

/// What the headers of a save say.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The save.
    pub path: String,
    /// Its format.
    pub format: &'static str,
    /// Its step, where it has one.
    pub step: Option<u64>,
    /// How many ranks wrote it.
    pub world_size: Option<Rank>,
    /// How it is cut, in a few words.
    pub layout: Option<String>,
    /// The class that its config names, such as `LlamaForCausalLM`.
    pub architecture: Option<String>,
    /// The type that its config names, such as `llama`.
    pub model_type: Option<String>,
    /// The elements of the weights asked for, with tied ones counted once and without buffers.
    /// `None` if there are none, or if the whole shape of one is not known.
    pub parameters: Option<u64>,
    /// The same, by [dtype](TensorInfo::dtype).
    pub parameters_by_dtype: BTreeMap<&'static str, u64>,
    /// The weights that have a second name, in the save or by its config.
    pub ties: Vec<Tie>,
    /// The program that wrote it, if a file or a key shows that.
    pub trainer: Option<&'static str>,
    /// The learning rate of each parameter group, where it is recorded.
    pub learning_rates: Vec<f64>,
    /// The other saves of its run, oldest first.
    pub other_saves: Vec<OtherSave>,
    /// Bytes of whole tensors, by [role](TensorInfo::role). The optimizer counts even if it is not listed.
    pub bytes_by_role: BTreeMap<&'static str, u64>,
    /// The tensors asked for.
    pub tensors: Vec<TensorInfo>,
    /// The keys or folders that hold a moving average of the model, which [`Options::ema`] takes.
    pub ema: Vec<String>,
    /// The classes and functions of other modules than Python's own that its pickles name. Loading it imports them.
    pub classes: Vec<String>,
    /// What its pickles name that could run code. An output takes these only with [`Allow::Code`](crate::Allow::Code).
    pub code: Vec<String>,
    /// What the save lacks.
    pub problems: Vec<String>,
}

/// One whole tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name.
    pub name: String,
    /// torch's name for its dtype, or GGUF's for a quantized type.
    pub dtype: &'static str,
    /// Its shape.
    pub shape: Vec<u64>,
    /// Its size.
    pub bytes: u64,
    /// `weight`, `buffer`, `optimizer` or `other`.
    pub role: &'static str,
    /// Why it cannot be read, if it cannot. Its dtype and shape may then be placeholders, except in GGUF.
    pub unreadable: Option<String>,
}

/// Says what `source` holds, from headers alone.
pub fn inspect(source: &Location, options: &Options) -> Result<Inspection> {
    let request = ReadRequest::new(options)?;
    request.runtime.run(&[source], |context| {
        let chosen = request.source.choose(source, State::Model)?;
        let save = &chosen.save;
        let unedited = request.source.read(save, State::Model)?;
        let ema = ema_keys(&request.source, save, &unedited)?;
        let quantized = quantized_tensors(save, &unedited)?;
        let checkpoint = request.edit(unedited)?;
        let optimizer = match request.source.state {
            None => request.source.peek(save, State::Optimizer)?,
            Some(_) => None,
        };
        let extras = &optimizer.as_ref().unwrap_or(&checkpoint).extras;
        let names = names_in_pickles(save, extras)?;
        let framework = framework_of(save)?;
        let world_size = match checkpoint.extras.world_size {
            None => framework.world_size(save).optional()?.flatten(),
            known => known,
        };
        let problems = framework.check(save, Need::Tensors(State::All));
        let tensors: Vec<_> = checkpoint
            .entries
            .iter()
            .map(|entry| TensorInfo::of(entry, &quantized, &context.notes))
            .collect();
        // A config that does not parse is the concern of the outputs that need it.
        let described = request.edits.forms.describe(&checkpoint, save);
        let described = described.optional()?.unwrap_or_default();
        let ties = model::ties(&checkpoint, described.ties);
        // Without their strategy, MindSpore's ranks show the shapes of their pieces.
        let lacks_strategy = framework.settings().contains(&Setting::Strategy)
            && request.source.read_options.strategy.is_none()
            && world_size > Some(1);
        let mut parameters_by_dtype = BTreeMap::new();
        if !lacks_strategy {
            parameters_by_dtype = model::parameters_by_dtype(&checkpoint, &tensors, &ties);
        }
        Ok(Inspection {
            path: save.path.to_string(),
            format: save.family,
            step: checkpoint.extras.step,
            world_size,
            layout: checkpoint.extras.layout.clone(),
            architecture: described.class,
            model_type: described.model_type,
            parameters: parameters_by_dtype
                .values()
                .copied()
                .reduce(u64::saturating_add),
            parameters_by_dtype,
            ties,
            trainer: trainer_of(extras),
            learning_rates: run::learning_rates(&extras.training),
            other_saves: run::other_saves(&chosen)?,
            bytes_by_role: bytes_by_role(&tensors, optimizer.as_ref()),
            tensors,
            ema,
            classes: names.classes.into_iter().collect(),
            code: names.code.into_iter().collect(),
            problems: context.spell_problems(&problems)?,
        })
    })
}

/// Where `save` has a moving average that the caller did not take. `read` is the state that they asked for.
fn ema_keys(source: &Source, save: &Save, read: &Checkpoint) -> Result<Vec<String>> {
    // Any other state lists the average's tensors, or is not about weights.
    if source.takes_ema || source.state.is_some_and(|state| state != State::Model) {
        return Ok(Vec::new());
    }
    let averages = source.averages(save, read).optional()?.unwrap_or_default();
    Ok(averages.into_iter().map(|average| average.key).collect())
}

/// By a tensor's identity: the tensor, which keeps that valid, and how it is stored.
type QuantizedTensors = HashMap<usize, (Tensor, Quantized)>;

/// A tensor that an edit has changed is no longer the stored one, and so is not among these.
fn quantized_tensors(save: &Save, unedited: &Checkpoint) -> Result<QuantizedTensors> {
    let by_name = framework_of(save)?.quantized(save)?;
    let stored = |entry: &Entry| {
        let quantized = *by_name.get(&entry.name)?;
        Some((entry.tensor.identity(), (entry.tensor.clone(), quantized)))
    };
    Ok(unedited.entries.iter().filter_map(stored).collect())
}

fn bytes_by_role(
    listed: &[TensorInfo],
    unlisted: Option<&Checkpoint>,
) -> BTreeMap<&'static str, u64> {
    let mut by_role = BTreeMap::new();
    let listed = listed.iter().map(|tensor| (tensor.role, tensor.bytes));
    let unlisted = unlisted.iter().flat_map(|checkpoint| &checkpoint.entries);
    let unlisted = unlisted.map(|entry| (role_name(&entry.role), entry.tensor.byte_len()));
    for (role, bytes) in listed.chain(unlisted) {
        let sum: &mut u64 = by_role.entry(role).or_default();
        *sum = sum.saturating_add(bytes);
    }
    by_role
}

/// What the pickles of `save` name, apart from torch's own means to rebuild tensors. A damaged file is left out.
fn names_in_pickles(save: &Save, extras: &Extras) -> Result<Audit> {
    let files = files_to_audit(save, extras)?;
    let framework = framework_of(save)?;
    let read = |file: &Location| match framework.names_in(file) {
        Some(names) => Ok(names),
        None => audit_file(&file.name(), &file.open()?),
    };
    let mut audit = Audit::default();
    for found in in_parallel(&files, read) {
        if let Some(found) = found.optional()? {
            audit.merge(found);
        }
    }
    let values = Value::list(extras.entries.iter().map(|(_, value)| value.clone()));
    let without_tensors = &mut |value: &Value| match value.kind() {
        Kind::Opaque => Some(Value::none()),
        _ => None,
    };
    if let Ok(pickle) = reslice_pickle::write(&values, without_tensors) {
        audit.merge(audit_bytes(&pickle));
    }
    audit.classes.retain(|name| !is_of_tensors(name));
    Ok(audit)
}

/// Of files whose names differ only in numbers, as those of ranks do, one is enough.
fn files_to_audit(save: &Save, extras: &Extras) -> Result<Vec<Location>> {
    let mut candidates = files_of(save)?;
    if save.path.is_folder()? {
        candidates.retain(|file| file.path() != save.path.path());
    }
    candidates.extend(extras.side_files.iter().map(|file| file.location.clone()));
    let mut kinds = HashSet::new();
    let mut files = Vec::new();
    for file in candidates {
        let name = file.name();
        // DCP's data files are many archives end to end. Its values are among the extras.
        if name.ends_with(".distcp") || name.ends_with(".safetensors") {
            continue;
        }
        if kinds.insert(name.replace(|letter: char| letter.is_ascii_digit(), "")) {
            files.push(file);
        }
    }
    Ok(files)
}

fn is_of_tensors(name: &str) -> bool {
    let module = name.rsplit_once('.').map_or("", |(module, _)| module);
    matches!(
        module,
        "torch" | "torch._tensor" | "torch._utils" | "torch.serialization" | "torch.storage"
    ) || module.starts_with("torch.distributed.")
}

impl TensorInfo {
    fn of(entry: &Entry, quantized: &QuantizedTensors, notes: &Notes) -> Self {
        let tensor = &entry.tensor;
        let (dtype, bytes) = match quantized.get(&tensor.identity()) {
            Some((_, stored)) => (stored.type_name, stored.byte_len),
            None => (tensor.dtype().name(), tensor.byte_len()),
        };
        Self {
            name: entry.name.clone(),
            dtype,
            shape: tensor.shape().to_vec(),
            bytes,
            role: role_name(&entry.role),
            unreadable: tensor.refusal().map(|why| notes.spell(why)),
        }
    }
}

fn role_name(role: &Role) -> &'static str {
    match role {
        Role::Weight => "weight",
        Role::Buffer => "buffer",
        role if role.is_optimizer() => "optimizer",
        _ => "other",
    }
}
