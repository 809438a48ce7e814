//! What a save says of its job beyond `Training`. It travels to the writers as the checkpoint's `Remainder`.

use std::collections::{HashMap, HashSet};

use reslice_conventions::deepspeed::{self, CONFIG, SCALER_KEYS, SCHEDULER};
use reslice_core::{DType, Remainder, Value};

use super::ZERO;
use super::config::{Config, Release, release_of};
use super::files::Name;
use super::frozen::{FRAGMENTS, SHAPES};
use super::opened::Opened;
use super::slices::INFO;
use super::state_dict::{Origin, Slot};

/// The entries of a ZeRO optimizer's state dict, beside the loss scaler's, that do not depend on the ranks.
pub(super) const OPTIMIZER_KEYS: [&str; 3] = ["clip_grad", "base_optimizer_state_step", INFO];

/// The settings and the inert values of the job that made a save.
pub(super) struct Job {
    pub(super) tag: String,
    /// `None` if it was no DeepSpeed job.
    pub(super) stage: Option<u8>,
    /// The dtype that it computes its trained parameters in.
    pub(super) precision: DType,
    /// Each trained parameter's own, if they differ.
    pub(super) mixed_precisions: HashMap<String, DType>,
    pub(super) is_universal: bool,
    /// Whether it has ZeRO and data parallelism alone, so that whole tensors are all that a writer needs.
    pub(super) is_plain: bool,
    pub(super) is_bf16_optimizer: bool,
    pub(super) is_aligned: bool,
    pub(super) has_bf16_prefix: bool,
    pub(super) has_experts: bool,
    /// Whether its pipeline stages differ in their number of groups.
    pub(super) has_uneven_stages: bool,
    /// The dict of its first model file, emptied of weights and shapes.
    pub(super) engine: Value,
    /// The loss scaler's entries, and those in [`OPTIMIZER_KEYS`].
    pub(super) optimizer: Value,
    pub(super) other_items: Vec<OtherItem>,
    /// The parameters that its `module` leaves out, as a model's own `state_dict` may.
    pub(super) unlisted: HashSet<String>,
}

/// An item of `module` that is no entry of the checkpoint.
pub(super) struct OtherItem {
    pub(super) name: String,
    /// Its place in the state dict.
    pub(super) position: usize,
    /// The name of a tensor next to it, which shows whether an edit has renamed that part of the model.
    pub(super) neighbour: String,
    /// Such as a module's extra state. `None` for an alias of a weight that the job chose not to save.
    pub(super) value: Option<Value>,
}

impl Job {
    /// The job that saved `run`, whose first tensor-parallel rank has the state dict `slots`.
    pub(super) fn of(run: &Opened, tag: String, slots: &[Slot]) -> Self {
        let optimizer = run.first().optimizer.as_ref();
        let mut precisions = HashMap::new();
        let mut unlisted = HashSet::new();
        for slot in slots {
            if matches!(slot.origin, Origin::Trained(_)) {
                precisions.insert(slot.name.clone(), slot.working_dtype(&run.config));
            }
            if slot.saved.is_none() {
                unlisted.insert(slot.name.clone());
            }
        }
        let first_param = optimizer.and_then(|optimizer| optimizer.params().next());
        let precision = first_param
            .and_then(|(_, param)| precisions.get(&param.name).copied())
            .unwrap_or(DType::F32);
        if precisions.values().all(|dtype| *dtype == precision) {
            precisions.clear();
        }

        let is_universal = run.files.is_universal();
        let has_bf16_prefix = if is_universal {
            precision == DType::BF16
        } else {
            run.files
                .has(|name| matches!(name, Name::Optimizer { bf16: true, .. }))
        };
        let is_parallel = run.grid.mp() > 1 || run.is_pipeline() || run.has_experts();
        Self {
            tag,
            stage: Some(run.stage()),
            precision,
            mixed_precisions: precisions,
            is_universal,
            is_plain: optimizer.is_some() && !is_parallel,
            is_bf16_optimizer: optimizer.is_some_and(|it| it.is_bf16_optimizer),
            is_aligned: optimizer.is_some_and(|it| it.is_aligned),
            has_bf16_prefix,
            has_experts: run.has_experts(),
            has_uneven_stages: run.has_uneven_stages(),
            engine: without_tensors(&run.first().model.root),
            optimizer: optimizer.map_or_else(Value::empty_dict, |it| inert_entries(&it.zero)),
            other_items: other_items(slots),
            unlisted,
        }
    }

    /// A job with the default settings, for a run that another framework saved.
    pub(super) fn new(tag: String, precision: DType, engine: Value, optimizer: Value) -> Self {
        Self {
            tag,
            stage: None,
            precision,
            mixed_precisions: HashMap::new(),
            is_universal: false,
            is_plain: true,
            is_bf16_optimizer: false,
            is_aligned: false,
            has_bf16_prefix: precision == DType::BF16,
            has_experts: false,
            has_uneven_stages: false,
            engine,
            optimizer,
            other_items: Vec::new(),
            unlisted: HashSet::new(),
        }
    }

    pub(super) fn is_deepspeed(&self) -> bool {
        self.stage.is_some()
    }

    pub(super) fn config(&self) -> Config {
        Config(self.engine.get(CONFIG).unwrap_or_default())
    }

    pub(super) fn release(&self) -> Option<Release> {
        release_of(&self.engine)
    }

    /// The dtype that it computes the trained parameter `name` in.
    pub(super) fn precision_of(&self, name: &str) -> DType {
        let own = self.mixed_precisions.get(name);
        own.copied().unwrap_or(self.precision)
    }

    pub(super) fn to_remainder(&self) -> Remainder {
        let precisions = self.mixed_precisions.iter();
        let precisions = precisions.map(|(name, dtype)| (name, dtype.name().into()));
        let other_items = self.other_items.iter().map(OtherItem::to_value);
        let values: [(&str, Value); 15] = [
            ("tag", (&self.tag).into()),
            ("stage", self.stage.into()),
            ("precision", self.precision.name().into()),
            ("mixed_precisions", Value::dict(precisions)),
            ("is_universal", self.is_universal.into()),
            ("is_plain", self.is_plain.into()),
            ("is_bf16_optimizer", self.is_bf16_optimizer.into()),
            ("is_aligned", self.is_aligned.into()),
            ("has_bf16_prefix", self.has_bf16_prefix.into()),
            ("has_experts", self.has_experts.into()),
            ("has_uneven_stages", self.has_uneven_stages.into()),
            ("engine", self.engine.clone()),
            ("optimizer", self.optimizer.clone()),
            ("other_items", Value::list(other_items)),
            (
                "unlisted",
                Value::list(self.unlisted.iter().map(Value::from)),
            ),
        ];
        let values = values.map(|(key, value)| (key.to_owned(), value));
        Remainder::new(ZERO, values.into())
    }

    /// `None` if the checkpoint was not read from a DeepSpeed save, or without its optimizer.
    pub(super) fn from_remainder(remainder: &Remainder) -> Option<Self> {
        let get = |key| remainder.get(ZERO, key);
        let flag = |key| get(key)?.as_bool();
        let mut mixed_precisions = HashMap::new();
        for (name, dtype) in get("mixed_precisions")?.entries()? {
            mixed_precisions.insert(text(&name)?, DType::from_name(dtype.as_str()?)?);
        }
        let other_items = get("other_items")?.items()?;
        Some(Self {
            tag: text(get("tag")?)?,
            stage: get("stage")?.as_u64()?.try_into().ok(),
            precision: DType::from_name(get("precision")?.as_str()?)?,
            mixed_precisions,
            is_universal: flag("is_universal")?,
            is_plain: flag("is_plain")?,
            is_bf16_optimizer: flag("is_bf16_optimizer")?,
            is_aligned: flag("is_aligned")?,
            has_bf16_prefix: flag("has_bf16_prefix")?,
            has_experts: flag("has_experts")?,
            has_uneven_stages: flag("has_uneven_stages")?,
            engine: get("engine")?.clone(),
            optimizer: get("optimizer")?.clone(),
            other_items: other_items
                .iter()
                .map(OtherItem::from_value)
                .collect::<Option<_>>()?,
            unlisted: get("unlisted")?
                .items()?
                .iter()
                .map(text)
                .collect::<Option<_>>()?,
        })
    }
}

impl OtherItem {
    fn to_value(&self) -> Value {
        let mut fields = vec![
            (&self.name).into(),
            self.position.into(),
            (&self.neighbour).into(),
        ];
        fields.extend(self.value.clone());
        Value::list(fields)
    }

    fn from_value(fields: &Value) -> Option<Self> {
        Some(Self {
            name: text(&fields.item(0)?)?,
            position: fields.item(1)?.as_u64()?.try_into().ok()?,
            neighbour: text(&fields.item(2)?)?,
            value: fields.item(3),
        })
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

/// A model file's dict without what the entries and `Training` hold. The keys stay, and so keep their order.
fn without_tensors(engine: &Value) -> Value {
    let mut entries = engine.entries().unwrap_or_default();
    for (key, value) in &mut entries {
        match key.as_str() {
            // A state dict also has the versions of its modules, as an attribute.
            Some("module") => *value = value.with_entries::<Value>([]),
            Some(SHAPES) if !value.is_none() => *value = Value::empty_dict(),
            Some("param_shapes" | "optimizer" | FRAGMENTS) => *value = Value::none(),
            Some(SCHEDULER) if is_loadable_scheduler(value) => *value = Value::none(),
            _ => {}
        }
    }
    engine.with_entries(entries)
}

/// Megatron-DeepSpeed's engine has Megatron's scheduler, which only a save of that job gets back.
fn is_loadable_scheduler(state: &Value) -> bool {
    let scheduler = reslice_conventions::torch::read_scheduler(state);
    scheduler.is_some_and(|scheduler| deepspeed::can_load(scheduler.kind))
}

/// The entries of a ZeRO optimizer's state dict that do not depend on the ranks.
pub(super) fn inert_entries(optimizer: &Value) -> Value {
    let keys = SCALER_KEYS.into_iter().chain(OPTIMIZER_KEYS);
    Value::dict(keys.filter_map(|key| Some((key, optimizer.get(key)?))))
}

fn other_items(slots: &[Slot]) -> Vec<OtherItem> {
    let mut neighbour = slots.iter().find(|slot| slot.tensor().is_some());
    let mut items = Vec::new();
    for (position, slot) in slots.iter().enumerate() {
        let value = match slot.origin {
            Origin::NotATensor => slot.saved.clone(),
            Origin::Excluded => None,
            _ => {
                neighbour = Some(slot);
                continue;
            }
        };
        items.push(OtherItem {
            name: slot.name.clone(),
            position,
            neighbour: neighbour.map(|slot| slot.name.clone()).unwrap_or_default(),
            value,
        });
    }
    items
}
