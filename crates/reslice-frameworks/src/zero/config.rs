//! The settings of a job's `ds_config` that decide where its bytes lie.

use reslice_conventions::deepspeed::{GLOBAL_BATCH, VERSION, is_on, whole_number};
use reslice_core::{DType, Error, Location, Result, Value};
use serde_json::Value as Json;

use crate::common::support::decimal;

const ZERO_SECTION: &str = "zero_optimization";
const DEFAULT_SUB_GROUP_SIZE: u64 = 1_000_000_000;
/// Earlier releases ignore `round_robin_gradients` at stage 1.
const STAGE1_ROUND_ROBIN: Release = [0, 13, 0];

/// A version of DeepSpeed.
pub(super) type Release = [u32; 3];

/// A `ds_config`. Old releases may have saved a path in its place, or nothing; then every setting has its default.
#[derive(Clone)]
pub(super) struct Config(pub(super) Value);

impl Config {
    /// The config of a job that computes in `dtype`, and has every other setting at its default.
    pub(super) fn for_precision(dtype: DType) -> Self {
        let enabled = Value::dict([("enabled", true.into())]);
        Self(match dtype {
            DType::BF16 => Value::dict([("bf16", enabled)]),
            DType::F16 => Value::dict([("fp16", enabled)]),
            _ => Value::empty_dict(),
        })
    }

    /// The config in `file`. Settings that it leaves to a trainer (`"auto"`) keep the values that they have here.
    pub(super) fn replaced_by(&self, file: &Location) -> Result<Self> {
        // DeepSpeed reads it as Hjson, which allows comments and trailing commas (`runtime/config.py`, 0.20.3).
        let json: Json = deser_hjson::from_str(&file.read_text()?)
            .map_err(|cause| Error::damaged(file, format!("not JSON or Hjson: {cause}")))?;
        if !json.is_object() {
            return Err(Error::damaged(file, "a DeepSpeed config is a JSON object"));
        }
        // A trainer works the global batch out anew for each number of ranks.
        Ok(Self(from_json(
            &json,
            Some(self.0.without_entry(GLOBAL_BATCH)),
        )))
    }

    pub(super) fn with_stage(&self, stage: u8) -> Self {
        let section = self
            .0
            .get(ZERO_SECTION)
            .filter(Value::is_mapping)
            .unwrap_or_else(Value::empty_dict);
        Self(
            self.0
                .with_entry(ZERO_SECTION, section.with_entry("stage", stage)),
        )
    }

    pub(super) fn is_recorded(&self) -> bool {
        self.0.is_mapping()
    }

    pub(super) fn stage(&self) -> Option<u8> {
        stage_of(&self.zero("stage")?)
    }

    /// Whether a job of this stage and release deals its parameters out round robin.
    pub(super) fn round_robin(&self, stage: u8, release: Option<Release>) -> bool {
        let is_supported =
            stage == 2 || (stage == 1 && release.is_none_or(|it| it >= STAGE1_ROUND_ROBIN));
        is_supported && is_on(self.zero("round_robin_gradients"))
    }

    pub(super) fn parameter_alignment(&self) -> bool {
        is_on(self.zero("parameter_alignment"))
    }

    pub(super) fn sub_group_size(&self) -> u64 {
        match self.zero("sub_group_size") {
            Some(size) if size.is_none() => u64::MAX,
            size => size
                .as_ref()
                .and_then(whole_number)
                .unwrap_or(DEFAULT_SUB_GROUP_SIZE),
        }
    }

    /// Whether a job that partitions its optimizer does so with `BF16_Optimizer` (`runtime/engine.py`, 0.20.3).
    pub(super) fn runs_bf16_optimizer(&self, stage: u8, working: DType) -> bool {
        let is =
            |value: Option<Value>, text| value.is_some_and(|value| value.as_str() == Some(text));
        let device = self
            .zero("offload_optimizer")
            .and_then(|offload| offload.get("device"));
        let accumulates_in_fp32 = is(
            self.0
                .get("data_types")
                .and_then(|types| types.get("grad_accum_dtype")),
            "fp32",
        );
        let offloads = is(device, "cpu") || is_on(self.zero("cpu_offload"));
        working == DType::BF16 && (stage == 0 || (stage == 1 && accumulates_in_fp32 && !offloads))
    }

    /// The 16-bit dtype that it turns on, if any.
    pub(super) fn precision(&self) -> Option<DType> {
        let enabled = |key| is_on(self.0.get(key).and_then(|section| section.get("enabled")));
        let sections = [
            ("bf16", DType::BF16),
            ("bfloat16", DType::BF16),
            ("fp16", DType::F16),
        ];
        sections
            .into_iter()
            .find(|(key, _)| enabled(key))
            .map(|(_, dtype)| dtype)
    }

    pub(super) fn uses_auto_tp(&self) -> bool {
        let size = self
            .0
            .get("tensor_parallel")
            .and_then(|section| whole_number(&section.get("autotp_size")?));
        size.is_some_and(|size| size > 1)
    }

    pub(super) fn data_before_experts(&self) -> bool {
        is_on(self.0.get("use_data_before_expert_parallelism"))
    }

    fn zero(&self, key: &str) -> Option<Value> {
        self.0.get(ZERO_SECTION)?.get(key)
    }
}

/// A stage, saved as a number or as a `ZeroStageEnum`.
pub(super) fn stage_of(value: &Value) -> Option<u8> {
    whole_number(&value.arg(0).unwrap_or_else(|| value.clone()))?
        .try_into()
        .ok()
}

/// The release that saved a model file's dict, from a text such as `0.12.6+c00388a`.
pub(super) fn release_of(engine: &Value) -> Option<Release> {
    let version = engine.get(VERSION)?;
    let parts = version
        .as_str()?
        .split(|letter: char| !letter.is_ascii_digit());
    let mut numbers = parts.map(decimal);
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

fn from_json(json: &Json, saved: Option<Value>) -> Value {
    match json {
        Json::Null => Value::none(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number
            .as_i64()
            .map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => match saved {
            Some(saved) if text == "auto" => saved,
            _ => text.into(),
        },
        Json::Array(items) => Value::list(items.iter().map(|item| from_json(item, None))),
        Json::Object(entries) => Value::dict(entries.iter().map(|(key, json)| {
            (
                key,
                from_json(json, saved.as_ref().and_then(|saved| saved.get(key))),
            )
        })),
    }
}
