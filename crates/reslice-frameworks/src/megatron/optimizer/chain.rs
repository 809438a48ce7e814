//! The optimizers that a job chains (`get_megatron_optimizer` in megatron-core 0.19's `optimizer/__init__.py`).

use std::ops::Range;

use reslice_core::{Error, Result, Value};

use crate::megatron::args::Args;
use crate::megatron::names;
use crate::megatron::ranks::{Place, Ranks};

/// With this setting, the first virtual stage of each rank has an optimizer of its own.
pub(in crate::megatron) const SPLITS_FIRST_CHUNK: &str = "overlap_param_gather_with_optimizer_step";

/// Which of a rank's tensors are meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::megatron) enum Kind {
    All,
    Dense,
    Experts,
}

impl Kind {
    pub(in crate::megatron) fn has(self, name: &str) -> bool {
        self == Self::All || names::is_of_experts(name) == (self == Self::Experts)
    }
}

/// One optimizer of a chain.
#[derive(Clone)]
pub(in crate::megatron) struct Link {
    pub(in crate::megatron) kind: Kind,
    chunks: Range<usize>,
}

impl Link {
    /// Whether it trains the parameter `name` of a rank's virtual stage `chunk`.
    pub(in crate::megatron) fn has(&self, chunk: usize, name: &str) -> bool {
        self.chunks.contains(&chunk) && self.kind.has(name)
    }

    /// The ranks of a stage whose buffers differ. Those that follow are data-parallel copies, and save none.
    pub(in crate::megatron) fn holders(&self, ranks: Ranks) -> u32 {
        match self.kind {
            Kind::Experts => ranks.per_expert_copy(),
            Kind::All | Kind::Dense => ranks.grid.tp,
        }
    }

    pub(in crate::megatron) fn is_saved_at(&self, place: Place, ranks: Ranks) -> bool {
        place.in_stage < self.holders(ranks)
    }
}

pub(in crate::megatron) fn of_job(args: &Args, has_expert_optimizer: bool) -> Vec<Link> {
    let link = |kind, chunks| Link { kind, chunks };
    let first_kind = match has_expert_optimizer {
        true => Kind::Dense,
        false => Kind::All,
    };
    let mut links = match args.is_on(SPLITS_FIRST_CHUNK) {
        true => vec![link(first_kind, 0..1), link(first_kind, 1..usize::MAX)],
        false => vec![link(first_kind, 0..usize::MAX)],
    };
    if has_expert_optimizer {
        links.push(link(Kind::Experts, 0..usize::MAX));
    }
    links
}

/// The chain of a job that saved `count` optimizers.
pub(in crate::megatron) fn of_length(args: &Args, count: usize) -> Result<Vec<Link>> {
    let mut chains = [false, true].into_iter().map(|it| of_job(args, it));
    chains.find(|chain| chain.len() == count).ok_or_else(|| {
        Error::unsupported(format!(
            "it chains {count} optimizers, and nothing shows which trains what"
        ))
    })
}

/// What each optimizer saved. Several are in a list, or in `torch_dist` in a dict by number.
pub(in crate::megatron) fn parts(saved: &Value) -> Vec<Value> {
    if let Some(items) = saved.items() {
        return items;
    }
    let mut entries = saved.entries().unwrap_or_default();
    if entries.is_empty() || entries.iter().any(|(key, _)| key.as_u64().is_none()) {
        return vec![saved.clone()];
    }
    entries.sort_by_key(|(key, _)| key.as_u64());
    entries.into_iter().map(|(_, part)| part).collect()
}

/// The reverse of [`parts`], for a rank's files.
pub(in crate::megatron) fn listed(mut parts: Vec<Value>) -> Value {
    match parts.len() {
        1 => parts.remove(0),
        _ => Value::list(parts),
    }
}

/// The same for `torch_dist`.
pub(in crate::megatron) fn numbered(mut parts: Vec<Value>) -> Value {
    match parts.len() {
        1 => parts.remove(0),
        _ => Value::dict((0usize..).zip(parts)),
    }
}
