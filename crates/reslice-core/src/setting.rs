//! The options of a call, as errors and warnings refer to them.

use std::fmt::{self, Display};

macro_rules! settings {
    (switches { $($switch:ident = $switch_name:literal,)* } values { $($valued:ident = $name:literal,)* }) => {
        /// One of the options that a call takes. Libraries name it by this value, and each front end in its own way.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Setting {
            $(#[doc = concat!("`", $switch_name, "`.")] $switch,)*
            $(#[doc = concat!("`", $name, "`.")] $valued,)*
        }

        impl Setting {
            /// Every setting.
            pub const ALL: &[Self] = &[$(Self::$switch,)* $(Self::$valued,)*];

            /// Its key in `reslice::Options`, which is also its keyword in Python.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$switch => $switch_name,)*
                    $(Self::$valued => $name,)*
                }
            }

            /// Whether it is just on or off.
            pub fn is_switch(self) -> bool {
                matches!(self, $(Self::$switch)|*)
            }
        }
    };
}

settings! {
    switches {
        AccountForEmbeddingInPipelineSplit = "account_for_embedding_in_pipeline_split",
        AccountForLossInPipelineSplit = "account_for_loss_in_pipeline_split",
        Ema = "ema",
        ExcludeFrozen = "exclude_frozen",
        Finite = "finite",
        FirstBad = "first_bad",
        Force = "force",
        KeepNames = "keep_names",
        MergeLora = "merge_lora",
        NoMmap = "no_mmap",
        NoSync = "no_sync",
        Once = "once",
        OnlyTracked = "only_tracked",
        PerFile = "per_file",
        SkipExisting = "skip_existing",
        Strict = "strict",
        StripOptimizer = "strip_optimizer",
        TrustTracker = "trust_tracker",
        Yes = "yes",
    }
    values {
        Allow = "allow",
        Assets = "assets",
        Atol = "atol",
        Base = "base",
        BlockSize = "block_size",
        DecoderFirstPipelineNumLayers = "decoder_first_pipeline_num_layers",
        DecoderLastPipelineNumLayers = "decoder_last_pipeline_num_layers",
        DsConfig = "ds_config",
        Dtype = "dtype",
        Ep = "ep",
        Every = "every",
        Exclude = "exclude",
        ExpertTensorParallelSize = "expert_tensor_parallel_size",
        Include = "include",
        Interval = "interval",
        KeepBest = "keep_best",
        KeepDtype = "keep_dtype",
        KeepEvery = "keep_every",
        KeepLast = "keep_last",
        Last = "last",
        Like = "like",
        Match = "match",
        MaxShardSize = "max_shard_size",
        MoeGroupedGemm = "moe_grouped_gemm",
        Name = "name",
        NameMap = "name_map",
        NumLayersPerVirtualPipelineStage = "num_layers_per_virtual_pipeline_stage",
        NumVirtualStagesPerPipelineRank = "num_virtual_stages_per_pipeline_rank",
        Part = "part",
        PipelineModelParallelLayout = "pipeline_model_parallel_layout",
        Pp = "pp",
        Rank = "rank",
        Reads = "reads",
        Rename = "rename",
        Require = "require",
        Rtol = "rtol",
        Rules = "rules",
        SourceFiles = "source_files",
        Stage = "stage",
        State = "state",
        Step = "step",
        StepB = "step_b",
        Strategy = "strategy",
        StrategyB = "strategy_b",
        StripPrefix = "strip_prefix",
        Suffix = "suffix",
        Tag = "tag",
        Threads = "threads",
        To = "to",
        ToStrategy = "to_strategy",
        Top = "top",
        Tp = "tp",
        VocabSize = "vocab_size",
        Weights = "weights",
        WorldSize = "world_size",
        Wrap = "wrap",
        ZeroStage = "zero_stage",
    }
}

impl Setting {
    /// The hint to give it this value.
    pub fn to(self, value: impl Display) -> Hint {
        Hint {
            setting: self,
            value: Some(value.to_string()),
        }
    }
}

/// An option that a message refers to, and perhaps the value to give it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hint {
    /// The option.
    pub setting: Setting,
    /// Its value, as the user would type it.
    pub value: Option<String>,
}

impl From<Setting> for Hint {
    fn from(setting: Setting) -> Self {
        Self {
            setting,
            value: None,
        }
    }
}

impl Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "`{} = {value}`", self.setting.name()),
            None => write!(f, "`{}`", self.setting.name()),
        }
    }
}
