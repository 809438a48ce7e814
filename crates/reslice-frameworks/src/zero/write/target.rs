//! The job that will resume: its ranks, its stage, and the settings that move bytes.

use std::collections::HashMap;

use reslice_core::{DType, Error, Result};
use reslice_layout::flat::undo_round_robin;

use super::source::Source;
use crate::WriteOptions;
use crate::zero::config::{ACCUMULATION, Config, GLOBAL_BATCH, MICRO_BATCH};
use crate::zero::files::Name;
use crate::zero::grid::Grid;
use crate::zero::opened::Opened;

pub(super) struct Target {
    pub(super) grid: Grid,
    pub(super) stage: u8,
    /// The config as the job has it.
    pub(super) config: Config,
    pub(super) is_config_given: bool,
    pub(super) is_bf16_optimizer: bool,
    pub(super) is_aligned: bool,
    pub(super) is_round_robin: bool,
    pub(super) has_bf16_prefix: bool,
}

impl Target {
    pub(super) fn new(source: &Source, options: &WriteOptions) -> Result<Self> {
        let run = &source.native.run;
        let given = options
            .ds_config
            .as_ref()
            .map(|file| run.config.replaced_by(file))
            .transpose()?;
        let stage = stage(run, options, given.as_ref())?;
        let dp = options.world_size.unwrap_or(run.grid.dp);
        if dp == 0 {
            return Err(Error::invalid("--world-size must be at least 1"));
        }
        let grid = Grid { dp, ..run.grid }.checked()?;
        refuse_what_cannot_change(run, stage, dp)?;

        let old = run.first().optimizer.as_ref();
        let first_param = old.and_then(|old| old.params().next());
        let working = first_param.map_or(DType::F32, |(_, param)| {
            source.working_dtype(0, &param.name)
        });
        match &given {
            Some(given) => refuse_other_precision(run, given, working)?,
            None => refuse_unrecorded_round_robin(source)?,
        }
        let is_config_given = given.is_some();
        let config = given
            .unwrap_or_else(|| run.config.clone())
            .with_stage(stage);
        let is_bf16_optimizer = match old {
            Some(old) if old.stage == stage && !is_config_given => old.is_bf16_optimizer,
            _ => config.runs_bf16_optimizer(stage, working),
        };
        let was_aligned = !is_config_given && old.is_some_and(|old| old.is_aligned);
        let is_aligned =
            stage < 3 && !is_bf16_optimizer && (was_aligned || config.parameter_alignment());
        let is_round_robin = !is_bf16_optimizer && is_round_robin(run, &config, stage)?;
        let had_prefix = run
            .files
            .has(|name| matches!(name, Name::Optimizer { bf16: true, .. }));
        let has_bf16_prefix = if run.files.is_universal() {
            working == DType::BF16
        } else {
            had_prefix
        };
        Ok(Self {
            grid,
            stage,
            config,
            is_config_given,
            is_bf16_optimizer,
            is_aligned,
            is_round_robin,
            has_bf16_prefix,
        })
    }

    /// The config to record, whose batch sizes agree with the number of ranks.
    pub(super) fn saved_config(&self) -> reslice_core::Value {
        let config = &self.config;
        let product = || {
            config
                .count(MICRO_BATCH)?
                .checked_mul(config.count(ACCUMULATION)?)?
                .checked_mul(self.grid.dp.into())
        };
        match config.count(GLOBAL_BATCH).and_then(|_| product()) {
            Some(global) => config.0.with_entry(GLOBAL_BATCH, global),
            None => config.0.clone(),
        }
    }
}

/// The saved loss scaler replaces the job's own, so an fp16 job would go on with the one of a bf16 job: none.
fn refuse_other_precision(run: &Opened, given: &Config, working: DType) -> Result<()> {
    match given.precision() {
        Some(asked) if asked != working && run.config.precision() != Some(asked) => {
            Err(Error::unsupported(format!(
                "--ds-config asks for {asked}, but the run's working weights and loss scaler are those of {working}; keep \
             the precision, or start a new run from the converted weights"
            )))
        }
        _ => Ok(()),
    }
}

/// Old releases save no config. The order of a group still shows that it was dealt out round robin.
fn refuse_unrecorded_round_robin(source: &Source) -> Result<()> {
    let run = &source.native.run;
    let Some(optimizer) = run
        .first()
        .optimizer
        .as_ref()
        .filter(|_| !run.config.is_recorded())
    else {
        return Ok(());
    };
    let places: HashMap<_, _> = source.native.slots[0]
        .iter()
        .map(|slot| slot.name.as_str())
        .zip(0..)
        .collect();
    for group in &optimizer.groups {
        let order: Vec<_> = group.parts[0]
            .iter()
            .map(|param| places.get(param.name.as_str()))
            .collect();
        if !order.is_sorted() && undo_round_robin(order, run.grid.dp).is_sorted() {
            return Err(Error::invalid(format!(
                "{} does not record its config, and its job seems to use round_robin_gradients; give the job's config \
                 with --ds-config",
                run.files.folder.location
            )));
        }
    }
    Ok(())
}

/// The job is taken to run the release that made the save, since a later one could not load that save either.
fn is_round_robin(run: &Opened, config: &Config, stage: u8) -> Result<bool> {
    let is_dealt = config.round_robin(stage, run.first().model.release());
    let depends_on_release = is_dealt != config.round_robin(stage, None);
    let was_so = run.stage() == stage && run.config.round_robin(stage, None);
    if depends_on_release && !was_so {
        return Err(Error::invalid(
            "the DeepSpeed that made the save ignores round_robin_gradients at stage 1, but 0.13 or later follows it, \
             and would load the weights in the wrong order; give a --ds-config with that setting off",
        ));
    }
    Ok(is_dealt)
}

fn stage(run: &Opened, options: &WriteOptions, given: Option<&Config>) -> Result<u8> {
    let configured = given.and_then(Config::stage);
    if let (Some(asked), Some(configured), Some(file)) =
        (options.zero_stage, configured, &options.ds_config)
        && asked != configured
    {
        return Err(Error::invalid(format!(
            "--zero-stage is {asked}, but {file} has stage {configured}"
        )));
    }
    match options.zero_stage.or(configured).unwrap_or(run.stage()) {
        stage if stage == run.stage() || (1..=3).contains(&stage) => Ok(stage),
        stage => Err(Error::invalid(format!(
            "a ZeRO save can be written for stage 1, 2 or 3, not for stage {stage}"
        ))),
    }
}

fn refuse_what_cannot_change(run: &Opened, stage: u8, dp: u32) -> Result<()> {
    let groups = || {
        run.shards
            .iter()
            .filter_map(|shard| shard.optimizer.as_ref())
            .flat_map(|optimizer| &optimizer.groups)
    };
    let uneven = groups()
        .map(|group| group.parts.len() as u32)
        .find(|&parts| !dp.is_multiple_of(parts));
    let why = if run.files.is_universal() && (run.grid.mp() > 1 || run.is_pipeline()) {
        "a Universal checkpoint of a pipeline or tensor-parallel job cannot become ZeRO again; reshard the ZeRO save"
            .into()
    } else if stage != run.stage() && run.first().optimizer.is_none() {
        format!(
            "it has no ZeRO optimizer, and so no names for the state that stage {stage} needs; use convert for the weights"
        )
    } else if stage != run.stage() && stage > 1 && run.is_pipeline() {
        format!("DeepSpeed runs no pipeline at stage {stage}")
    } else if stage == 3 && run.has_experts() {
        "DeepSpeed runs no mixture of experts (MoE) at stage 3".into()
    } else if let Some(parts) = uneven {
        format!(
            "its experts (MoE) are spread over {parts} ranks, so --world-size must be a multiple of {parts}"
        )
    } else if stage == 3 && groups().any(|group| group.settings.is_none()) {
        "an elastic save lacks the optimizer's `param_groups`, which stage 3 loads; use stage 1 or 2, or convert \
         --to deepspeed-universal"
            .into()
    } else {
        return Ok(());
    };
    Err(Error::unsupported(format!(
        "{}: {why}",
        run.files.folder.location
    )))
}
