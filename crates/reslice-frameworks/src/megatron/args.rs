//! The job's arguments, as a save records them.

use reslice_conventions::megatron::{ARGS, NAME};
use reslice_core::{DType, Error, Extras, Result, Value};

/// An `argparse.Namespace`, or nothing. Old saves lack some settings.
#[derive(Clone, Default)]
pub(super) struct Args(pub(super) Value);

/// The shape of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Heads {
    pub(super) queries: u64,
    /// The number of key and value heads.
    pub(super) groups: u64,
    pub(super) size: u64,
}

impl Heads {
    pub(super) fn new(queries: u64, groups: u64, size: u64) -> Result<Self> {
        let is_sound = |count: u64| (1..1 << 24).contains(&count);
        if ![queries, groups, size].into_iter().all(is_sound) || !queries.is_multiple_of(groups) {
            return Err(Error::mismatch(format!(
                "{queries} heads of size {size} do not make {groups} query groups"
            )));
        }
        Ok(Self {
            queries,
            groups,
            size,
        })
    }
}

impl Args {
    pub(super) fn new(settings: Vec<(&str, Value)>) -> Self {
        Self(Value::new_object(
            Value::new_global("argparse", "Namespace"),
            Value::dict(settings),
        ))
    }

    /// Those of a Megatron save; or else those that a preset made, or that a single file holds.
    pub(super) fn of(extras: &Extras) -> Self {
        let saved = extras.training.remainder.get(NAME, ARGS);
        Self(saved.or(extras.entry(ARGS)).cloned().unwrap_or_default())
    }

    pub(super) fn is_known(&self) -> bool {
        !self.0.is_none()
    }

    /// A setting that is there and is not `None`.
    pub(super) fn get(&self, name: &str) -> Option<Value> {
        self.0
            .attr(name)
            .or_else(|| self.0.get(name))
            .filter(|value| !value.is_none())
    }

    /// Whether Python would take a setting for true.
    pub(super) fn is_on(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|value| value.as_bool() != Some(false) && value.as_f64() != Some(0.0))
    }

    pub(super) fn count(&self, name: &str) -> Option<u64> {
        self.get(name)?.as_u64()
    }

    pub(super) fn number(&self, name: &str) -> Option<f64> {
        self.get(name)?.as_f64()
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.get(name)?.as_str().map(str::to_owned)
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0 = if self.0.is_mapping() {
            self.0.with_entry(name, value)
        } else {
            self.0.with_attr(name, value)
        };
    }

    /// Changes a setting only if it is there, so that no save gains one that its Megatron does not know.
    pub(super) fn update(&mut self, name: &str, value: impl Into<Value>) {
        if self.get(name).is_some() {
            self.set(name, value);
        }
    }

    /// Turns a setting on, or off if it is there.
    pub(super) fn switch(&mut self, name: &str, is_on: bool) {
        if is_on {
            self.set(name, true)
        } else {
            self.update(name, false)
        }
    }

    pub(super) fn set_dtype(&mut self, dtype: DType) {
        self.set("params_dtype", reslice_torch_zip::dtype_value(dtype));
        self.set("bf16", dtype == DType::BF16);
        self.set("fp16", dtype == DType::F16);
    }

    pub(super) fn layer_count(&self) -> Option<u64> {
        self.count("num_layers")
            .or_else(|| self.count("encoder_num_layers"))
    }

    /// The ranks that each expert is cut over, if the model has experts and the job says.
    pub(super) fn expert_tp(&self) -> Option<u64> {
        self.count("expert_tensor_parallel_size")
            .filter(|_| self.is_on("num_experts"))
    }

    /// The size at which a bucket of gradients ends (`resolve_ddp_bucket_size` in megatron-core 0.19).
    pub(super) fn bucket_size(&self) -> u64 {
        let size = |name| self.count(name).unwrap_or(1);
        let ranks = size("data_parallel_size").saturating_mul(size("context_parallel_size"));
        let by_default = ranks.saturating_mul(1_000_000).max(40_000_000);
        self.count("ddp_bucket_size").unwrap_or(by_default)
    }

    pub(super) fn is_tied(&self) -> bool {
        self.is_known() && !self.is_on("untie_embeddings_and_output_weights")
    }

    pub(super) fn is_gated(&self) -> bool {
        ["swiglu", "quick_geglu", "gated_linear_unit"]
            .into_iter()
            .any(|name| self.is_on(name))
    }

    /// Without `group_query_attention`, `num_query_groups` reads 1 and means nothing.
    pub(super) fn heads(&self) -> Result<Option<Heads>> {
        let Some(queries) = self.count("num_attention_heads") else {
            return Ok(None);
        };
        let mut groups = None;
        if self.is_on("group_query_attention") {
            groups = self.count("num_query_groups");
        }
        let size = self
            .count("kv_channels")
            .or_else(|| self.count("hidden_size")?.checked_div(queries));
        size.map(|size| Heads::new(queries, groups.unwrap_or(queries), size))
            .transpose()
    }
}
