//! Which group holds a parameter. The distributed optimizer saves no lists of parameters, so the job's rule must tell.
//!
//! It is that of `get_standard_config_overrides` in megatron-core 0.19's `optimizer/__init__.py`.

use reslice_conventions::megatron::OPTIMIZER;
use reslice_conventions::torch::{self, PARAM_GROUPS, STEP};
use reslice_core::{Error, Group, Result, Value};

use crate::megatron::args::Args;
use crate::megatron::names::{EMBEDDING, OUTPUT};

/// The setting that marks the groups of the experts' own optimizer.
pub(super) const OF_EXPERTS: &str = "is_expert_parallel";
/// A few groups hold parameters, and a few may be empty. Each is looked at for every tensor.
const GROUP_LIMIT: usize = 64;

/// The groups in one optimizer's dict.
pub(super) fn read(saved: &Value) -> Result<Vec<Group>> {
    let inner = saved.get(OPTIMIZER).unwrap_or(saved.clone());
    let optimizer = torch::read_optimizer(&inner.get(PARAM_GROUPS).unwrap_or_default());
    let mut groups = optimizer
        .ok_or_else(|| Error::unsupported("its optimizer has no `param_groups`"))?
        .groups;
    for group in &mut groups {
        // With torch's own Adam, the step is a float.
        let step = group.setting(STEP).and_then(Value::as_f64);
        group.step = step.map(|step| step as u64);
    }
    Ok(groups)
}

/// The one of an optimizer's `groups` in which the job puts the parameter `name`, if just one fits.
pub(super) fn by_rule(groups: &[Group], name: &str, ndim: usize, args: &Args) -> Option<usize> {
    if groups.len() == 1 {
        return Some(0);
    }
    if groups.len() > GROUP_LIMIT {
        return None;
    }
    let has_own_rate =
        args.get("decoupled_lr").is_some() && (name.ends_with(EMBEDDING) || name.ends_with(OUTPUT));
    let fits = |index: &usize| {
        let group = &groups[*index];
        let factor = group.setting("wd_mult").and_then(Value::as_f64);
        factor.is_some_and(|factor| (factor != 0.0) == is_decayed(name, ndim, args))
            && is_decoupled(group, args) == has_own_rate
    };
    let mut fitting: Vec<usize> = (0..groups.len()).filter(fits).collect();
    if fitting.iter().any(|it| !groups[*it].members.is_empty()) {
        fitting.retain(|it| !groups[*it].members.is_empty());
    }
    match fitting[..] {
        [only] => Some(only),
        _ => None,
    }
}

fn is_decayed(name: &str, ndim: usize, args: &Args) -> bool {
    let decays_head_norms =
        args.is_on("apply_wd_to_qk_layernorm") || args.is_on("no_weight_decay_cond_type");
    if decays_head_norms && (name.contains("q_layernorm.") || name.contains("k_layernorm.")) {
        return true;
    }
    ndim != 1 && !name.ends_with(".bias")
}

/// Older releases mark the group of `--decoupled-lr`. In newer ones, only its rate shows it.
fn is_decoupled(group: &Group, args: &Args) -> bool {
    let flag = |key| group.setting(key).and_then(Value::as_bool);
    flag("is_decoupled_lr") == Some(true)
        || (args.get("decoupled_lr").is_some() && flag("default_config") == Some(false))
}

/// Whether two groups have the same settings, apart from those in `ignored`.
pub(super) fn are_alike(a: &Group, b: &Group, ignored: &[&str]) -> bool {
    let is_within = |a: &Group, b: &Group| {
        let mut settings = a.settings.iter();
        settings
            .all(|(key, value)| ignored.contains(&key.as_str()) || b.setting(key) == Some(value))
    };
    is_within(a, b) && is_within(b, a)
}

/// Changes a setting, if the group has it.
pub(super) fn update(group: &mut Group, key: &str, value: Value) {
    if let Some((_, old)) = group.settings.iter_mut().find(|(own, _)| own == key) {
        *old = value;
    }
}
