//! The one table of the settings that do not apply to a verb, a source or an output.
//!
//! Such a setting is an error if it asks for other tensors or files, and else gets a warning. A setting that is only
//! for another verb is in no row, and is passed over: a Rust caller may use one `Options` for several calls.

use reslice_core::{Error, Message, Notes, Result, Setting, message};
use reslice_discovery::Save;
use reslice_frameworks::{Framework, Writer};

use super::Options;
use crate::output::Verb;

/// The sizes of a resharded output. Each writer refuses those that its layout does not have.
const LAYOUT: &[Setting] = &[
    Setting::ToStrategy,
    Setting::WorldSize,
    Setting::ZeroStage,
    Setting::DsConfig,
    Setting::Tp,
    Setting::Pp,
];

/// Megatron's optimizer depends on these in `torch_dist` too.
const EXPERT_LAYOUT: &[Setting] = &[Setting::Ep, Setting::ExpertTensorParallelSize];

const MEGATRON_LAYOUT: &[Setting] = &[
    Setting::NumLayersPerVirtualPipelineStage,
    Setting::NumVirtualStagesPerPipelineRank,
    Setting::DecoderFirstPipelineNumLayers,
    Setting::DecoderLastPipelineNumLayers,
    Setting::AccountForEmbeddingInPipelineSplit,
    Setting::AccountForLossInPipelineSplit,
    Setting::PipelineModelParallelLayout,
    Setting::MoeGroupedGemm,
];

/// With these, other workers or an earlier run add to the same output.
const SHARES: &[Setting] = &[
    Setting::Rank,
    Setting::Stage,
    Setting::Part,
    Setting::PerFile,
    Setting::SkipExisting,
];

const EDITS: &[Setting] = &[
    Setting::Ema,
    Setting::MergeLora,
    Setting::Include,
    Setting::Exclude,
    Setting::StripPrefix,
    Setting::Rename,
    Setting::NameMap,
    Setting::Rules,
    Setting::Like,
    Setting::VocabSize,
    Setting::Dtype,
];

#[rustfmt::skip]
const TABLE: &[(&[Setting], When, Then)] = &[
    // The verb.
    (LAYOUT,                                          When::Convert,                  Then::Fail),
    (MEGATRON_LAYOUT,                                 When::Convert,                  Then::Fail),
    (EXPERT_LAYOUT,                                   When::Convert,                  Then::Fail),
    (&[Setting::PerFile],                             When::Reshard,                  Then::Fail),
    (&[Setting::Match],                               When::NotPerFile,               Then::Fail),
    (&[Setting::Step, Setting::Tag, Setting::Suffix], When::PerFile,                  Then::Fail),
    (&[Setting::Step, Setting::Tag],                  When::Watch,                    Then::Fail),
    (SHARES,                                          When::Watch,                    Then::Fail),
    (&[Setting::PerFile, Setting::SourceFiles],       When::Average,                  Then::Fail),
    // The edits.
    (&[Setting::Strict],                              When::Without(Setting::Like),   Then::Fail),
    (&[Setting::KeepDtype],                           When::Without(Setting::Dtype),  Then::Fail),
    (&[Setting::Base],                                When::Without(Setting::MergeLora), Then::Fail),
    (&[Setting::PerFile, Setting::Stage],             When::With(Setting::MergeLora), Then::Fail),
    // The source.
    (&[Setting::Stage, Setting::SourceFiles],         When::SourceHasNoRanks,         Then::Fail),
    (&[Setting::Strategy, Setting::StrategyB],        When::ReaderLacks(Setting::Strategy), Then::Warn),
    // The output.
    (MEGATRON_LAYOUT,                                 When::FormatIsNot(&["megatron"]), Then::Fail),
    (EXPERT_LAYOUT,                                   When::FormatIsNot(&["megatron", "torch_dist"]), Then::Fail),
    (&[Setting::MaxShardSize, Setting::Wrap],         When::WriterLacksIt,            Then::Warn),
    (&[Setting::Name],                                When::WriterLacksIt,            Then::Warn),
    (&[Setting::Name],                                When::OneFile,                  Then::Warn),
    (&[Setting::Assets],                              When::OneFileWithoutRules,      Then::Warn),
];

/// Where a setting does not apply.
#[derive(Clone, Copy)]
enum When {
    Convert,
    Reshard,
    Watch,
    Average,
    /// Every file that is found is converted, of whatever save.
    PerFile,
    NotPerFile,
    /// It only adjusts this other setting.
    Without(Setting),
    /// It cannot go with this other setting.
    With(Setting),
    SourceHasNoRanks,
    /// This is not among [`Framework::settings`].
    ReaderLacks(Setting),
    /// The first of these is the one that a message advises.
    FormatIsNot(&'static [&'static str]),
    /// It is not among [`Writer::settings`].
    WriterLacksIt,
    OneFile,
    /// A preset reads the model's config, also for an output that has no place for it.
    OneFileWithoutRules,
}

#[derive(Clone, Copy)]
enum Then {
    Fail,
    Warn,
}

/// What has just become known of a call.
#[derive(Clone, Copy)]
pub(crate) enum Situation<'a> {
    /// It reads saves and writes them anew.
    Verb(Verb),
    Watch,
    Average,
    /// It edits tensors.
    Edits,
    Source(&'a Save, &'a dyn Framework),
    Format(&'a Writer),
    Output {
        writer: &'a Writer,
        is_file: bool,
    },
}

/// The settings that the caller gave.
#[derive(Clone, Default)]
pub(crate) struct Given(Vec<Setting>);

impl Given {
    pub(super) fn of(options: &Options) -> Self {
        let defaults = Options::default();
        let mut given = Vec::new();
        macro_rules! compare {
            ($($setting:ident: $field:ident,)*) => {
                $(if options.$field != defaults.$field {
                    given.push(Setting::$setting);
                })*
            };
        }
        compare! {
            AccountForEmbeddingInPipelineSplit: account_for_embedding_in_pipeline_split,
            AccountForLossInPipelineSplit: account_for_loss_in_pipeline_split,
            Allow: allow,
            Assets: assets,
            Atol: atol,
            Base: base,
            BlockSize: block_size,
            DecoderFirstPipelineNumLayers: decoder_first_pipeline_num_layers,
            DecoderLastPipelineNumLayers: decoder_last_pipeline_num_layers,
            DsConfig: ds_config,
            Dtype: dtype,
            Ema: ema,
            Ep: ep,
            Every: every,
            Exclude: exclude,
            ExcludeFrozen: exclude_frozen,
            ExpertTensorParallelSize: expert_tensor_parallel_size,
            Finite: finite,
            FirstBad: first_bad,
            Force: force,
            Include: include,
            Interval: interval,
            KeepBest: keep_best,
            KeepDtype: keep_dtype,
            KeepEvery: keep_every,
            KeepLast: keep_last,
            KeepNames: keep_names,
            Last: last,
            Like: like,
            Match: matching,
            MaxShardSize: max_shard_size,
            MergeLora: merge_lora,
            MoeGroupedGemm: moe_grouped_gemm,
            Name: name,
            NameMap: name_map,
            NoMmap: no_mmap,
            NoSync: no_sync,
            NumLayersPerVirtualPipelineStage: num_layers_per_virtual_pipeline_stage,
            NumVirtualStagesPerPipelineRank: num_virtual_stages_per_pipeline_rank,
            Once: once,
            OnlyTracked: only_tracked,
            Part: part,
            PerFile: per_file,
            PipelineModelParallelLayout: pipeline_model_parallel_layout,
            Pp: pp,
            Rank: rank,
            Reads: reads,
            Rename: rename,
            Require: require,
            Rtol: rtol,
            Rules: rules,
            SkipExisting: skip_existing,
            SourceFiles: source_files,
            Stage: stage,
            State: state,
            Step: step,
            StepB: step_b,
            Strategy: strategy,
            StrategyB: strategy_b,
            Strict: strict,
            StripOptimizer: strip_optimizer,
            StripPrefix: strip_prefix,
            Suffix: suffix,
            Tag: tag,
            Threads: threads,
            To: to,
            ToStrategy: to_strategy,
            Top: top,
            Tp: tp,
            TrustTracker: trust_tracker,
            VocabSize: vocab_size,
            Weights: weights,
            WorldSize: world_size,
            Wrap: wrap,
            Yes: yes,
            ZeroStage: zero_stage,
        }
        Self(given)
    }

    pub(crate) fn without(mut self, setting: Setting) -> Self {
        self.0.retain(|given| *given != setting);
        self
    }

    pub(super) fn only(mut self, setting: Setting) -> Self {
        self.0.retain(|given| *given == setting);
        self
    }

    /// Whether they describe the layout of a resharded output.
    pub(super) fn has_layout(&self) -> bool {
        self.has_any(LAYOUT) || self.has_any(MEGATRON_LAYOUT) || self.has_any(EXPERT_LAYOUT)
    }

    /// Whether they select or change tensors.
    pub(super) fn has_edits(&self) -> bool {
        self.has_any(EDITS)
    }

    fn has(&self, setting: Setting) -> bool {
        self.0.contains(&setting)
    }

    fn has_any(&self, settings: &[Setting]) -> bool {
        settings.iter().any(|&setting| self.has(setting))
    }

    /// Fails or warns, as the table says, for each given setting that does not apply to `situation`.
    pub(crate) fn check(&self, situation: Situation, notes: &Notes) -> Result<()> {
        for &(settings, when, then) in TABLE {
            for &setting in settings.iter().filter(|&&setting| self.has(setting)) {
                let Some(reason) = self.reason_against(setting, when, situation) else {
                    continue;
                };
                match then {
                    Then::Fail => return Err(Error::invalid(reason)),
                    Then::Warn => notes.warn(reason),
                }
            }
        }
        Ok(())
    }

    /// What to tell the user, if `when` holds in `situation`.
    fn reason_against(
        &self,
        setting: Setting,
        when: When,
        situation: Situation,
    ) -> Option<Message> {
        let is_per_file = self.has(Setting::PerFile);
        let no_effect = |writer: &Writer, is_file: bool| {
            let name = writer.name;
            let kind = if is_file { "files" } else { "folders" };
            message!("{} has no effect on {name} {kind}", setting)
        };
        Some(match (when, situation) {
            (When::Convert, Situation::Verb(Verb::Convert)) => {
                message!(
                    "convert writes whole tensors; for another layout ({}), use reshard",
                    setting
                )
            }
            (When::Reshard, Situation::Verb(Verb::Reshard)) => {
                message!("{} changes no layout; use convert", setting)
            }
            (When::Watch, Situation::Watch) => {
                message!(
                    "{} does not apply to watch, which converts each new save in full",
                    setting
                )
            }
            (When::Average, Situation::Average) => {
                message!("{} does not apply to an average", setting)
            }
            (When::PerFile, Situation::Verb(_)) if is_per_file => {
                message!(
                    "{} does not apply to {}; choose files with {}",
                    setting,
                    Setting::PerFile,
                    Setting::Match
                )
            }
            (When::NotPerFile, Situation::Verb(_)) if !is_per_file => {
                message!("{} needs {}", setting, Setting::PerFile)
            }
            (When::Without(needed), Situation::Edits) if !self.has(needed) => {
                message!("{} needs {}", setting, needed)
            }
            (When::With(other), Situation::Edits) if self.has(other) => {
                message!(
                    "{} does not go with {}; leave one of them out",
                    setting,
                    other
                )
            }
            (When::SourceHasNoRanks, Situation::Source(save, framework))
                if framework.reshards_to(save).is_none() =>
            {
                message!(
                    "{} does not apply to {}, which has no ranks",
                    setting,
                    &save.path
                )
            }
            (When::ReaderLacks(needed), Situation::Source(save, framework))
                if !framework.settings().contains(&needed) =>
            {
                message!(
                    "{} has no effect on {}, which is in the format {}",
                    setting,
                    &save.path,
                    save.family
                )
            }
            (When::FormatIsNot(names @ [name, ..]), Situation::Format(writer))
                if !names.contains(&writer.name) =>
            {
                message!(
                    "{} needs {}, not {}",
                    setting,
                    Setting::To.to(name),
                    writer.name
                )
            }
            (When::WriterLacksIt, Situation::Output { writer, is_file })
                if !writer.settings.contains(&setting) =>
            {
                no_effect(writer, is_file)
            }
            (When::OneFile, Situation::Output { writer, is_file }) if is_file => {
                no_effect(writer, is_file)
            }
            (When::OneFileWithoutRules, Situation::Output { writer, is_file })
                if is_file && !self.has(Setting::Rules) && !writer.settings.contains(&setting) =>
            {
                no_effect(writer, is_file)
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_setting_is_a_key_of_the_options_and_is_seen_when_given() {
        let values = [
            json!(true),
            json!(1),
            json!("all"),
            json!("bf16"),
            json!("0/2"),
            json!(["code"]),
            json!([0.5]),
            json!([[0, "file"]]),
        ];
        for &setting in Setting::ALL {
            let parse =
                |value| serde_json::from_value::<Options>(json!({ setting.name(): value })).ok();
            let options = values.iter().find_map(parse);
            let options = options.unwrap_or_else(|| panic!("{setting:?} is no key of Options"));
            assert_eq!(Given::of(&options).0, [setting]);
        }
    }

    #[test]
    fn a_refusal_names_its_settings_as_values() {
        let given = Given(vec![Setting::Strict, Setting::Atol]);
        let notes = Notes::default();
        assert!(given.check(Situation::Verb(Verb::Convert), &notes).is_ok());
        let message = given.check(Situation::Edits, &notes).unwrap_err().message();
        let named: Vec<_> = message.hints().map(|hint| hint.setting).collect();
        assert_eq!(named, [Setting::Strict, Setting::Like]);
    }
}
