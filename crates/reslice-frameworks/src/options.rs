//! What readers, writers and presets are told.

use reslice_core::{DType, Error, Location, Message, Rank, Result, Setting, State, message};
use reslice_discovery::Save;
use reslice_models::Architecture;
use reslice_plan::edit::{Changes, Globs};
use reslice_plan::rules::Rules;

use crate::MegatronOptions;

/// What defines the whole tensors of a save.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The tensors wanted.
    pub state: State,
    /// The caller only looks at the save: leave out with a warning an optimizer that cannot be merged.
    pub best_effort: bool,
    /// The rules file, for its `[[split]]` and `[[layers]]`.
    pub rules: Rules,
    /// A MindSpore strategy file, or a folder of them.
    pub strategy: Option<Location>,
    /// Read only this pipeline stage.
    pub stage: Option<u32>,
    /// These ranks' files, in place of the save's own.
    pub source_files: Vec<(Rank, Location)>,
    /// Leave out frozen parameters, as DeepSpeed's script can.
    pub exclude_frozen: bool,
    /// Only what this destination rank needs will be read.
    pub rank: Option<Rank>,
    /// The destination's strategy, which says what that rank needs.
    pub to_strategy: Option<Location>,
    /// A rank's file is meant to be read alone.
    pub per_file: bool,
}

/// What shapes the files of an output.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WriteOptions {
    /// The save that was read, for the few writers that must open it again. `None` for tensors in memory.
    pub source: Option<Save>,
    /// The largest shard, in bytes. Each writer has its own default.
    pub max_shard_size: Option<u64>,
    /// The folder with the model's config and tokenizer.
    pub assets: Option<Location>,
    /// The stem of each rank's file, which may hold `{rank}`.
    pub name: Option<String>,
    /// The keys that a DCP job nests its model under, outermost first.
    pub wrap: Vec<String>,
    /// Shards are `pytorch_model*.bin`, not safetensors.
    pub bin_shards: bool,
    /// Only the weights and their index, under the names as they are: no assets, and no checks of names.
    pub weights_only: bool,
    /// The caller keeps only this rank's files, so a writer may leave the others out.
    pub rank: Option<Rank>,
    /// The output holds only this source stage's tensors.
    pub stage: Option<u32>,
    /// The MindSpore strategy to cut the output by.
    pub to_strategy: Option<Location>,
    /// The number of data-parallel ranks to write.
    pub world_size: Option<Rank>,
    /// The ZeRO stage to write.
    pub zero_stage: Option<u8>,
    /// The DeepSpeed config of the job that will resume.
    pub ds_config: Option<Location>,
    /// The tensor-parallel size to write.
    pub tp: Option<u32>,
    /// The pipeline-parallel size to write.
    pub pp: Option<u32>,
    /// The settings that only the `megatron` format has.
    pub megatron: MegatronOptions,
    /// The number of rows to trim or pad the vocabulary to.
    pub vocab_size: Option<u64>,
    /// The dtype that the user asked for. The tensors have it already, unless the writer [casts them](crate::Writer::finishes_tensors).
    pub dtype: Option<DType>,
    /// The tensors that keep their dtype.
    pub keep_dtype: Globs,
    /// The rules file, for its `[[split]]` and `[[layers]]`.
    pub rules: Rules,
    /// The user's own model file.
    pub model_file: Option<Architecture>,
    /// Whether the user asked for any selection or edit of the tensors.
    pub has_edits: bool,
    /// What those edits left out and reshaped.
    pub changes: Changes,
    /// Frozen parameters were left out: the user asked for less than the whole model.
    pub exclude_frozen: bool,
    /// The user chose no state: another trainer's settings may be left out, with a warning.
    pub best_effort: bool,
}

impl WriteOptions {
    /// The layout settings that mean nothing to a format whose only layout is its number of ranks.
    pub(crate) const BEYOND_WORLD_SIZE: &[Setting] = &[
        Setting::ZeroStage,
        Setting::DsConfig,
        Setting::Tp,
        Setting::Pp,
        Setting::ToStrategy,
        Setting::Name,
    ];

    /// Fails if one of the layout settings in `foreign` was given. `why` follows "SETTING does not apply to".
    pub(crate) fn refuse(&self, foreign: &[Setting], why: impl Into<Message>) -> Result<()> {
        let layout = [
            (Setting::WorldSize, self.world_size.is_some()),
            (Setting::ZeroStage, self.zero_stage.is_some()),
            (Setting::DsConfig, self.ds_config.is_some()),
            (Setting::Tp, self.tp.is_some()),
            (Setting::Pp, self.pp.is_some()),
            (Setting::ToStrategy, self.to_strategy.is_some()),
            (Setting::Name, self.name.is_some()),
        ];
        for (setting, is_given) in layout {
            if is_given && foreign.contains(&setting) {
                let why: Message = why.into();
                let fault = message!("{} does not apply to {}", setting, why);
                return Err(Error::invalid(fault));
            }
        }
        Ok(())
    }

    /// Fails unless the result has from 1 to `limit` ranks, and the rank that is asked for is one of them.
    pub(crate) fn check_ranks(&self, ranks: Rank, limit: Rank) -> Result<()> {
        if !(1..=limit).contains(&ranks) {
            return Err(Error::invalid(message!(
                "{} must be from 1 to {limit}, not {ranks}",
                Setting::WorldSize
            )));
        }
        if let Some(rank) = self.rank.filter(|&rank| rank >= ranks) {
            return Err(Error::invalid(message!(
                "{} is not among the {ranks} ranks of the result",
                Setting::Rank.to(rank)
            )));
        }
        Ok(())
    }
}

/// What a preset may need beside the checkpoint.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PresetOptions {
    /// The folder with the model's config.
    pub assets: Option<Location>,
    /// The user's own model file.
    pub model_file: Option<Architecture>,
    /// Whether the user asked for less than the whole model.
    pub is_part_of_model: bool,
}
