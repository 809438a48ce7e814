//! The job that will resume: its ranks, its stage, and the settings that move bytes.

use std::collections::HashMap;

use reslice_conventions::deepspeed;
use reslice_core::{Error, Rank, Result, Setting, Value, message};
use reslice_layout::flat::undo_round_robin;

use super::source::Source;
use crate::WriteOptions;
use crate::zero::UNIVERSAL;
use crate::zero::config::Config;
use crate::zero::grid::Grid;
use crate::zero::job::Job;

pub(super) struct Target {
    pub(super) grid: Grid,
    pub(super) stage: u8,
    /// The config as the job has it.
    pub(super) config: Config,
    pub(super) is_bf16_optimizer: bool,
    pub(super) is_aligned: bool,
    pub(super) is_round_robin: bool,
}

impl Target {
    pub(super) fn new(source: &Source, options: &WriteOptions) -> Result<Self> {
        let job = &source.job;
        let given = source.given_config.as_ref();
        let stage = stage(source, options)?;
        let grid = grid(source, options)?;
        refuse_what_cannot_change(source, stage, grid.dp)?;
        match given {
            Some(given) => refuse_other_precision(job, given)?,
            None => refuse_unrecorded_round_robin(source)?,
        }

        let config = given
            .cloned()
            .unwrap_or_else(|| job.config())
            .with_stage(stage);
        let is_same_job =
            given.is_none() && job.stage == Some(stage) && source.first().groups.is_some();
        let is_bf16_optimizer = if is_same_job {
            job.is_bf16_optimizer
        } else {
            config.runs_bf16_optimizer(stage, job.precision)
        };
        let was_aligned = given.is_none() && job.is_aligned;
        let is_aligned =
            stage < 3 && !is_bf16_optimizer && (was_aligned || config.parameter_alignment());
        let is_round_robin = !is_bf16_optimizer && is_round_robin(job, &config, stage)?;
        Ok(Self {
            grid,
            stage,
            config,
            is_bf16_optimizer,
            is_aligned,
            is_round_robin,
        })
    }

    /// The config to record, whose batch sizes agree with the number of ranks.
    pub(super) fn saved_config(&self) -> Value {
        deepspeed::config_for_ranks(&self.config.0, self.grid.dp.into())
    }
}

fn stage(source: &Source, options: &WriteOptions) -> Result<u8> {
    let configured = source.given_config.as_ref().and_then(Config::stage);
    if let (Some(asked), Some(configured), Some(file)) =
        (options.zero_stage, configured, &options.ds_config)
        && asked != configured
    {
        return Err(Error::invalid(message!(
            "{} is {asked}, but {file} has stage {configured}",
            Setting::ZeroStage
        )));
    }
    let own = source.job.stage;
    match options.zero_stage.or(configured).or(own) {
        Some(stage) if Some(stage) == own || (1..=3).contains(&stage) => Ok(stage),
        Some(stage) => Err(Error::invalid(format!(
            "a ZeRO save can be written for stage 1, 2 or 3, not for stage {stage}"
        ))),
        None => Err(Error::invalid(message!(
            "{} is no DeepSpeed save, so give the job's stage with {} or {}",
            &source.name,
            Setting::ZeroStage,
            Setting::DsConfig
        ))),
    }
}

fn grid(source: &Source, options: &WriteOptions) -> Result<Grid> {
    match options.world_size.or(source.dp) {
        Some(0) => Err(Error::invalid(message!(
            "{} must be at least 1",
            Setting::WorldSize
        ))),
        Some(dp) => Grid {
            dp,
            pp: source.pp,
            tp: source.tp,
        }
        .checked(),
        None => Err(Error::invalid(message!(
            "{} has no ranks of its own, so give the job's with {}",
            &source.name,
            Setting::WorldSize
        ))),
    }
}

/// The saved loss scaler replaces the job's own, so an fp16 job would go on with the one of a bf16 job: none.
fn refuse_other_precision(job: &Job, given: &Config) -> Result<()> {
    let working = job.precision;
    match given.precision() {
        Some(asked) if asked != working && job.config().precision() != Some(asked) => {
            Err(Error::unsupported(message!(
                "{} asks for {asked}, but the run's working weights and loss scaler are those of {working}; keep \
                 the precision, or start a new run from the converted weights",
                Setting::DsConfig
            )))
        }
        _ => Ok(()),
    }
}

/// Old releases save no config. The order of a group still shows that it was dealt out round robin.
fn refuse_unrecorded_round_robin(source: &Source) -> Result<()> {
    let shard = source.first();
    let (Some(module), Some(groups), Some(dp)) = (&shard.module, &shard.groups, source.dp) else {
        return Ok(());
    };
    if source.job.config().is_recorded() {
        return Ok(());
    }
    let places: HashMap<_, _> = module.iter().map(|item| &item.name).zip(0..).collect();
    for group in groups {
        let order: Vec<_> = group.parts[0]
            .iter()
            .map(|param| places.get(&param.name))
            .collect();
        if !order.is_sorted() && undo_round_robin(order, dp).is_sorted() {
            return Err(Error::invalid(message!(
                "{} does not record its config, and its job seems to use round_robin_gradients; give the job's config \
                 with {}",
                &source.name,
                Setting::DsConfig
            )));
        }
    }
    Ok(())
}

/// The job is taken to run the release that made the save, since a later one could not load that save either.
fn is_round_robin(job: &Job, config: &Config, stage: u8) -> Result<bool> {
    let is_dealt = config.round_robin(stage, job.release());
    let depends_on_release = is_dealt != config.round_robin(stage, None);
    let was_so = job.stage == Some(stage) && job.config().round_robin(stage, None);
    if depends_on_release && !was_so {
        return Err(Error::invalid(message!(
            "the DeepSpeed that made the save ignores round_robin_gradients at stage 1, but 0.13 or later follows it, \
             and would load the weights in the wrong order; give a {} with that setting off",
            Setting::DsConfig
        )));
    }
    Ok(is_dealt)
}

fn refuse_what_cannot_change(source: &Source, stage: u8, dp: Rank) -> Result<()> {
    let is_new_stage = source.job.stage != Some(stage);
    let mut expert_ranks = source.groups().map(|group| group.parts.len() as Rank);
    let why = if is_new_stage && source.first().groups.is_none() {
        message!(
            "it has no ZeRO optimizer, and so no names for the state that stage {stage} needs; use convert for the weights"
        )
    } else if is_new_stage && stage > 1 && source.is_pipeline {
        message!("DeepSpeed runs no pipeline at stage {stage}")
    } else if stage == 3 && source.job.has_experts {
        message!("DeepSpeed runs no mixture of experts (MoE) at stage 3")
    } else if let Some(parts) = expert_ranks.find(|&parts| !dp.is_multiple_of(parts)) {
        message!(
            "its experts (MoE) are spread over {parts} ranks, so {} must be a multiple of {parts}",
            Setting::WorldSize
        )
    } else if stage == 3 && source.groups().any(|group| group.settings.is_none()) {
        message!(
            "an elastic save lacks the optimizer's `param_groups`, which stage 3 loads; use stage 1 or 2, or convert {}",
            Setting::To.to(UNIVERSAL)
        )
    } else {
        return Ok(());
    };
    Err(Error::unsupported(message!("{}: {}", &source.name, why)))
}
