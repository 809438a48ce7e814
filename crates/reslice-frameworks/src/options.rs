//! What readers, writers and presets are told.

use std::fmt::Display;

use reslice_core::{Error, Location, Rank, Result, State};
use reslice_plan::edit::Changes;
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
    /// `--strategy`: a MindSpore strategy file, or a folder of them.
    pub strategy: Option<Location>,
    /// `--stage`: read only this pipeline stage.
    pub stage: Option<u32>,
    /// `--source-file`: these ranks' files, in place of the save's own.
    pub source_files: Vec<(Rank, Location)>,
    /// Leave out frozen parameters, as DeepSpeed's script can.
    pub exclude_frozen: bool,
    /// `--rank`: only what this destination rank needs will be read.
    pub rank: Option<Rank>,
    /// `--to-strategy`, which says what that is.
    pub to_strategy: Option<Location>,
    /// `--per-file`: a rank's file is meant to be read alone.
    pub per_file: bool,
}

/// What shapes the files of an output.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WriteOptions {
    /// `--max-shard-size`, in bytes. Each writer has its own default.
    pub max_shard_size: Option<u64>,
    /// `--assets`: the folder with the model's config and tokenizer.
    pub assets: Option<Location>,
    /// `--name`: the stem of each rank's file, which may hold `{rank}`.
    pub name: Option<String>,
    /// `--wrap`: the keys that a DCP job nests its model under, outermost first.
    pub wrap: Vec<String>,
    /// Shards are `pytorch_model*.bin`, not safetensors.
    pub bin_shards: bool,
    /// Only the weights and their index, under the names as they are: no assets, and no checks of names.
    pub weights_only: bool,
    /// `--rank`. The caller keeps only that rank's files, so a writer may leave the others out.
    pub rank: Option<Rank>,
    /// `--stage`: the output holds only this source stage's tensors.
    pub stage: Option<u32>,
    /// `--to-strategy`.
    pub to_strategy: Option<Location>,
    /// `--world-size`.
    pub world_size: Option<Rank>,
    /// `--zero-stage`.
    pub zero_stage: Option<u8>,
    /// `--ds-config`.
    pub ds_config: Option<Location>,
    /// `--tp`.
    pub tp: Option<u32>,
    /// `--pp`.
    pub pp: Option<u32>,
    /// The flags that only the `megatron` format has.
    pub megatron: MegatronOptions,
    /// `--vocab-size`.
    pub vocab_size: Option<u64>,
    /// The rules file, for its `[[split]]` and `[[layers]]`.
    pub rules: Rules,
    /// Whether the user asked for any selection or edit of the tensors.
    pub has_edits: bool,
    /// What those edits left out and reshaped.
    pub changes: Changes,
    /// `--exclude-frozen`: the user asked for less than the whole model.
    pub exclude_frozen: bool,
    /// The user did not give `--state`: another trainer's settings may be left out, with a warning.
    pub best_effort: bool,
}

impl WriteOptions {
    /// Fails if one of the flags in `foreign` was given. `why` follows "FLAG does not apply to".
    pub(crate) fn refuse(&self, foreign: &[&str], why: impl Display) -> Result<()> {
        let flags = [
            ("--world-size", self.world_size.is_some()),
            ("--zero-stage", self.zero_stage.is_some()),
            ("--ds-config", self.ds_config.is_some()),
            ("--tp", self.tp.is_some()),
            ("--pp", self.pp.is_some()),
            ("--to-strategy", self.to_strategy.is_some()),
            ("--name", self.name.is_some()),
        ];
        let given = flags
            .into_iter()
            .find(|(flag, is_given)| *is_given && foreign.contains(flag));
        given.map_or(Ok(()), |(flag, _)| {
            Err(Error::invalid(format!("{flag} does not apply to {why}")))
        })
    }
}

/// What a preset may need beside the checkpoint.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PresetOptions {
    /// `--assets`.
    pub assets: Option<Location>,
    /// `--vocab-size`.
    pub vocab_size: Option<u64>,
}
