//! The optimizer of a `torch_dist` save, by the keys of its weights.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use reslice_conventions::megatron::{GRAD_SCALER, MASTER_KEY, MASTERS, OPTIMIZER};
use reslice_conventions::torch::{self, STATE, STEP};
use reslice_core::{
    Checkpoint, DType, Entry, Error, Group, KeyedValue, Member, NamedBuckets, Nesting, Notes,
    Result, Role, Setting, Tensor, Value, ValueContent, message,
};
use reslice_plan::edit::subject;
use reslice_torch_zip::tensor_of;

use super::buckets::{self, SavedBuffers};
use super::buffers::{first_unlike_master, unproven, why_masters_differ};
use super::chain::{self, Link};
use super::renewal::Renewal;
use super::{FORM_KEY, STORED_MASTER, groups};
use crate::ReadOptions;
use crate::common::distributed::flatten::load;
use crate::megatron::args::Args;
use crate::megatron::core_names;
use crate::megatron::restacking::{CoreTensors, SavedKeys};

/// The form that any layout loads.
pub(super) const RESHARDABLE: &str = "fully_reshardable";
/// Where a plain optimizer keeps the one step of all its parameters.
pub(super) const COMMON_STEP: &str = "common_step";
/// The bytes items that hold the entries of an optimizer's dict, in the forms with buckets.
pub(super) const DICT_ITEMS: [(&str, &str); 2] = [
    (OPTIMIZER, "optimizer/shard_0_1"),
    (GRAD_SCALER, "grad_scaler/shard_0_1"),
];

/// Names the state in `checkpoint` and lists the parameters of its groups. `weights` are those of the same save.
pub(crate) fn read(
    checkpoint: &mut Checkpoint,
    weights: &[Entry],
    options: &ReadOptions,
    notes: &Notes,
) -> Result<()> {
    let Some(saved) = checkpoint
        .extras
        .entry(OPTIMIZER)
        .filter(|it| !it.is_none())
    else {
        return Ok(());
    };
    let parts = chain::parts(saved);
    let args = Args::of(&checkpoint.extras);
    let mut nesting = Nesting::clone(&checkpoint.extras.nesting.clone().unwrap_or_default());
    let save = Save {
        weights,
        args: &args,
        parts,
    };
    let mut keys = nesting.main_folder.values.iter().map(|value| &value.key);
    if keys.any(|key| buckets::split_key(key).is_some()) {
        match save.read_buckets(checkpoint, &mut nesting) {
            Ok(Ok(())) => {}
            Ok(Err(why)) => keep_nameless(why, notes),
            Err(fault) if options.best_effort => keep_nameless(fault.unless_outage()?, notes),
            Err(fault) => save.refuse_buckets(checkpoint, &mut nesting, fault.unless_outage()?),
        }
    } else if let Err(why) = save.read_by_keys(checkpoint, &mut nesting) {
        let why = why.unless_outage()?;
        notes.warn(message!("the optimizer's groups are not known: {}", why));
    }
    checkpoint.extras.nesting = Some(Arc::new(nesting));
    Ok(())
}

fn keep_nameless(why: Error, notes: &Notes) {
    notes.warn(message!(
        "the optimizer's state stays in nameless buckets: {}",
        why
    ));
}

/// What a sound save says to whoever asks for state that cannot be named.
fn cannot_merge(fault: Error) -> Error {
    Error::unsupported(message!(
        "cannot merge the optimizer's state: {}; give {} to take the weights alone",
        fault,
        Setting::State.to("model")
    ))
}

/// Puts `state` in the place of the entries that `is_stored`, which a copy of the save under its own keys gets back.
fn replace(
    checkpoint: &mut Checkpoint,
    nesting: &mut Nesting,
    is_stored: fn(&Entry) -> bool,
    state: Vec<Entry>,
) {
    let stored = checkpoint.entries.extract_if(.., |entry| is_stored(entry));
    nesting.named_buckets = Some(NamedBuckets {
        stored: stored.collect(),
        state: state.clone(),
    });
    checkpoint.entries.extend(state);
}

/// The weights and state among `entries`, under core names.
fn core_model(entries: impl Iterator<Item = Entry>) -> Result<Checkpoint> {
    let mut model = Checkpoint {
        entries: entries.collect(),
        ..Checkpoint::default()
    };
    core_names::to_core(&mut model)?;
    Ok(model)
}

struct Save<'a> {
    weights: &'a [Entry],
    args: &'a Args,
    /// What the common dict has of each chained optimizer.
    parts: Vec<Value>,
}

impl Save<'_> {
    /// The inner error says why the buckets cannot be named, although nothing is wrong with them.
    fn read_buckets(
        &self,
        checkpoint: &mut Checkpoint,
        nesting: &mut Nesting,
    ) -> Result<Result<()>> {
        let values = &nesting.main_folder.values;
        let model = core_model(self.weights.iter().cloned())?;
        let links = match chain::of_length(self.args, self.parts.len()) {
            Ok(links) => links,
            Err(why) => return Ok(Err(why)),
        };
        let saved = SavedBuffers::new(&checkpoint.entries, values)?;
        let core_state = match saved.locate(&model, &links, self.args)? {
            Ok(layout) => layout.whole_state()?,
            Err(why) => return Ok(Err(why)),
        };
        let state = restacked_state(self.weights, &core_state)?;
        let mut groups = Vec::new();
        for number in 0..links.len() {
            groups.push(groups_in_items(values, number)?);
        }
        let first = dict_in_items(values)?.with_entry(FORM_KEY, self.form().unwrap_or_default());

        replace(checkpoint, nesting, buckets::is_bucket, state);
        self.record(checkpoint, &links, groups, &first).map(Ok)
    }

    /// Gives each weight state that fails when it is asked for.
    fn refuse_buckets(&self, checkpoint: &mut Checkpoint, nesting: &mut Nesting, fault: Error) {
        let why = cannot_merge(fault);
        let mut state = Vec::new();
        for weight in self.weights {
            for key in [MASTER_KEY, "exp_avg", "exp_avg_sq"] {
                let refused =
                    Tensor::refused(DType::F32, weight.tensor.shape().into(), why.clone());
                state.push(Entry::state(&weight.name, key, refused));
            }
        }
        replace(checkpoint, nesting, buckets::is_bucket, state);
    }

    /// For the forms that keep state under the keys of the weights.
    fn read_by_keys(&self, checkpoint: &mut Checkpoint, nesting: &mut Nesting) -> Result<()> {
        let mut has_state = false;
        for entry in &mut checkpoint.entries {
            let Role::State { of, key } = &entry.role else {
                continue;
            };
            has_state = true;
            if key == STORED_MASTER {
                let mut master = Entry::state(of, MASTER_KEY, entry.tensor.clone());
                master.path = entry.path.take();
                *entry = master;
                nesting.master_key = Some(STORED_MASTER);
            }
        }
        if !has_state {
            return Ok(());
        }
        if self.form().is_some() {
            self.prove(checkpoint, nesting)?;
        }
        let links = chain::of_length(self.args, self.parts.len())?;
        let mut groups = Vec::new();
        for part in &self.parts {
            groups.push(groups_with_step(part)?);
        }
        let mut first = self.parts[0].clone();
        if self.form().is_none() && first.get(OPTIMIZER).is_some() {
            first = first.with_entry(MASTERS, Value::none());
        }
        self.record(checkpoint, &links, groups, &first)
    }

    fn form(&self) -> Option<Value> {
        self.parts.first()?.get(FORM_KEY)
    }

    /// Refuses all state unless each master is its weight.
    ///
    /// `sharded_param_state_fully_reshardable` (megatron-core 0.16.1 and 0.19) cuts the unpadded state at padded
    /// offsets, so it saves other parameters' values wherever a bucket but the last is padded.
    fn prove(&self, checkpoint: &mut Checkpoint, nesting: &mut Nesting) -> Result<()> {
        let is_master =
            |it: &&Entry| matches!(&it.role, Role::State { key, .. } if key == MASTER_KEY);
        let masters = checkpoint.entries.iter().filter(is_master);
        let fault = self.first_fault(masters.cloned().collect());
        let is_sound = why_masters_differ(self.args).is_some();
        let why = match fault {
            Ok(None) => return Ok(()),
            Ok(Some(fault)) if is_sound => cannot_merge(unproven(&fault, self.args)),
            Ok(Some(mut fault)) => {
                if self.form() == Some(RESHARDABLE.into()) {
                    fault.push_str(
                        "; Megatron saves fully_reshardable wrongly if a bucket other than the last is padded, and \
                         that state is lost",
                    );
                }
                unproven(&fault, self.args)
            }
            Err(why) => why.unless_outage()?,
        };
        let is_state = |entry: &Entry| matches!(entry.role, Role::State { .. });
        let mut state: Vec<Entry> = checkpoint
            .entries
            .iter()
            .filter(|it| is_state(it))
            .cloned()
            .collect();
        for entry in &mut state {
            let shape = entry.tensor.shape().to_vec();
            entry.tensor = Tensor::refused(entry.tensor.dtype(), shape, why.clone());
        }
        replace(checkpoint, nesting, is_state, state);
        // State that was saved wrongly is not even copied.
        nesting.named_buckets.take_if(|_| !is_sound);
        Ok(())
    }

    fn first_fault(&self, masters: Vec<Entry>) -> Result<Option<String>> {
        let model = core_model(self.weights.iter().cloned().chain(masters))?;
        let (weights, masters): (Vec<_>, Vec<_>) =
            model.entries.iter().partition(|it| it.role.is_model());
        let weights: HashMap<_, _> = weights
            .iter()
            .map(|it| (it.name.as_str(), &it.tensor))
            .collect();
        let mut pairs = Vec::new();
        for master in masters {
            let name = subject(master);
            if let Some(weight) = weights.get(name) {
                pairs.push((name, *weight, master.tensor.clone()));
            }
        }
        first_unlike_master(&pairs)
    }

    /// Lists each key with state in the group that the job put its parameters in. `groups` are those of each link.
    fn record(
        &self,
        checkpoint: &mut Checkpoint,
        links: &[Link],
        empty_groups: Vec<Vec<Group>>,
        first: &Value,
    ) -> Result<()> {
        let state = checkpoint
            .entries
            .iter()
            .filter(|it| it.role.is_optimizer());
        let trained: HashSet<&str> = state.map(subject).collect();
        let keys = SavedKeys::new(self.weights);
        let mut groups = empty_groups.clone();
        for weight in self
            .weights
            .iter()
            .filter(|it| trained.contains(it.name.as_str()))
        {
            let (names, depth) = keys.contents(&weight.name);
            let link = links.iter().position(|link| link.kind.has(&weight.name));
            let Some((name, link)) = names.first().zip(link) else {
                continue;
            };
            let ndim = weight.tensor.ndim().saturating_sub(depth);
            if let Some(index) = groups::by_rule(&empty_groups[link], name, ndim, self.args) {
                groups[link][index]
                    .members
                    .push(Member::named(&weight.name));
            }
        }
        let optimizer = torch::optimizer_of(groups.into_iter().flatten().collect());
        super::record(checkpoint, vec![optimizer], first)
    }
}

/// Gives the buckets and the bytes items of a template the new run's values. `state` has core names.
///
/// The layout is that of the template's own weights, against which it is proven.
pub(in crate::megatron) fn renew_buckets(
    template: &Checkpoint,
    buckets: &mut [Entry],
    values: &mut [KeyedValue],
    state: impl Iterator<Item = Entry>,
    renewal: &Renewal,
) -> Result<()> {
    let weights = template.entries.iter().filter(|it| it.role.is_model());
    let mut model = core_model(weights.cloned())?;
    model.entries.extend(state);
    let args = &Args::of(&template.extras);
    let saved = template
        .extras
        .entry(OPTIMIZER)
        .cloned()
        .unwrap_or_default();
    let links = chain::of_length(args, chain::parts(&saved).len())?;
    let buffers = SavedBuffers::new(buckets, values)?;
    buffers
        .locate(&model, &links, args)??
        .renew(buckets, values)?;

    for value in values {
        let name = buckets::split_key(&value.key).map(|(_, name)| name);
        if let Some((key, _)) = DICT_ITEMS.into_iter().find(|(_, item)| name == Some(item)) {
            let part = renewal.part(&Value::dict([(key, item(value)?)]))?;
            value.content = ValueContent::Loaded(Value::list(part.get(key)));
        }
    }
    Ok(())
}

/// `state`, which has core names, under the keys of `weights`.
pub(in crate::megatron) fn restacked_state(
    weights: &[Entry],
    state: &[Entry],
) -> Result<Vec<Entry>> {
    let keys = SavedKeys::new(weights);
    let tensors = CoreTensors::new(state);
    let state_keys = tensors.state_keys();
    let mut entries = Vec::new();
    for weight in weights {
        for key in state_keys.iter().filter(|key| **key != STEP) {
            let stacked = keys.restack(&weight.name, Some(key), &tensors)?;
            entries.extend(stacked.map(|tensor| Entry::state(&weight.name, key, tensor)));
        }
    }
    Ok(entries)
}

fn groups_with_step(part: &Value) -> Result<Vec<Group>> {
    let mut groups = groups::read(part)?;
    let inner = part.get(OPTIMIZER).unwrap_or(part.clone());
    let saved = inner.get(STATE).and_then(|state| state.get(COMMON_STEP));
    let step = match saved.as_ref().and_then(tensor_of) {
        Some(tensor) => reslice_exec::read_count(&tensor)?,
        None => saved.and_then(|step| step.as_u64()),
    };
    for group in &mut groups {
        group.members.clear();
        group.step = group.step.or(step);
    }
    Ok(groups)
}

fn item(value: &KeyedValue) -> Result<Value> {
    let list = load(&value.content).map_err(|error| error.within(value.key.as_str()))?;
    Ok(list.item(0).unwrap_or_default())
}

/// The dict of the first optimizer on the first rank.
fn dict_in_items(values: &[KeyedValue]) -> Result<Value> {
    let mut dict = Value::empty_dict();
    for (key, name) in DICT_ITEMS {
        let is_its = |value: &&KeyedValue| buckets::split_key(&value.key) == Some(((0, 0), name));
        if let Some(value) = values.iter().find(is_its) {
            dict = dict.with_entry(key, item(value)?);
        }
    }
    Ok(dict)
}

/// The groups of the optimizer `link` on all ranks. A rank may lack a group, or the step of an empty one.
fn groups_in_items(values: &[KeyedValue], link: usize) -> Result<Vec<Group>> {
    let mut groups: Vec<Group> = Vec::new();
    for value in values {
        let Some(((own, _), name)) = buckets::split_key(&value.key) else {
            continue;
        };
        if own != link || name != DICT_ITEMS[0].1 {
            continue;
        }
        for group in groups::read(&item(value)?)? {
            match groups
                .iter_mut()
                .find(|known| groups::are_alike(known, &group, &[STEP]))
            {
                None => groups.push(group),
                Some(known) if known.step.is_none() => *known = group,
                Some(known) if group.step.is_none_or(|_| group.step == known.step) => {}
                Some(_) => {
                    return Err(Error::mismatch(format!(
                        "{} has another step than the earlier ranks",
                        value.key
                    )));
                }
            }
        }
    }
    Ok(groups)
}
