//! Whether two optimizers compute the same updates from the same state.

use std::collections::BTreeSet;

use reslice_conventions::{deepspeed, megatron};
use reslice_core::{Error, Extras, Group, Result, Value};

/// Switches that change the algorithm, each with the value that it has where a group lacks it.
const SWITCHES: [(&str, bool); 6] = [
    ("amsgrad", false),
    ("maximize", false),
    ("nesterov", false),
    ("centered", false),
    ("bias_correction", true),
    ("correct_bias", true),
];
/// Settings that only other algorithms with Adam's two moments have: LAMB's, Adamax's kin, and bitsandbytes'.
const OTHER_ALGORITHMS: [&str; 6] = [
    "max_coeff",
    "grad_averaging",
    "trust_clip",
    "momentum_decay",
    "final_lr",
    "beta3",
];
const DECOUPLED: &str = "decoupled_weight_decay";

/// One parameter's optimizer on one side.
pub(crate) struct Algorithm<'a> {
    pub(crate) state_keys: BTreeSet<&'a str>,
    pub(crate) group: &'a Group,
    pub(crate) extras: &'a Extras,
}

impl Algorithm<'_> {
    fn is_on(&self, (key, default): (&str, bool)) -> bool {
        self.group
            .setting(key)
            .and_then(Value::as_bool)
            .unwrap_or(default)
    }

    /// torch's RAdam has Adam's state, and all of its settings but `amsgrad` (torch 2.13).
    fn is_radam(&self) -> bool {
        let has = |key| self.group.setting(key).is_some();
        has("betas") && has("foreach") && !has("amsgrad") && !has("momentum_decay")
    }

    /// Whether the decay is AdamW's, if the save tells.
    fn is_decoupled(&self) -> Option<bool> {
        let by_config = || deepspeed::has_decoupled_decay(self.extras.entry(deepspeed::CONFIG)?);
        let by_args = || megatron::has_decoupled_decay(self.extras.entry(megatron::ARGS)?);
        self.group
            .setting(DECOUPLED)
            .and_then(Value::as_bool)
            .or_else(by_config)
            .or_else(by_args)
    }
}

/// Fails unless the template's optimizer would go on with `name` as the source's would.
pub(crate) fn check_same(name: &str, source: &Algorithm, template: &Algorithm) -> Result<()> {
    let has_key_alone =
        |key: &&&str| source.group.setting(key).is_some() != template.group.setting(key).is_some();
    let has_decay = source
        .group
        .weight_decay()
        .is_some_and(|decay| decay != 0.0);
    let why = if source.state_keys != template.state_keys {
        format!(
            "it has the state {:?} in the source, and {:?} in the template",
            source.state_keys, template.state_keys
        )
    } else if let Some((key, _)) = SWITCHES
        .into_iter()
        .find(|switch| source.is_on(*switch) != template.is_on(*switch))
    {
        format!("`{key}` is on in only one of them")
    } else if let Some(key) = OTHER_ALGORITHMS.iter().find(has_key_alone) {
        format!("only one of them has the setting `{key}`")
    } else if source.is_radam() != template.is_radam() {
        "only one of them has the settings of RAdam, which lack `amsgrad`".into()
    } else if has_decay
        && source
            .is_decoupled()
            .zip(template.is_decoupled())
            .is_some_and(|(ours, theirs)| ours != theirs)
    {
        format!("they differ in `{DECOUPLED}`, as Adam and AdamW do")
    } else {
        return Ok(());
    };
    Err(Error::mismatch(format!(
        "the two jobs train {name} with different kinds of optimizer: {why}"
    )))
}
