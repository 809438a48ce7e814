//! The options of every call. Each call takes those that concern it.

use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use reslice_core::{Allow, DType, Notes, Rank, State};
use reslice_exec::Progress;
use serde::Deserialize;

use super::{ByteSize, Part, values};

/// What to read, how to edit it and what to write. Start from [`Options::default`], and set what differs.
///
/// Each field is the flag of the same name. Paths may be URLs. It can be deserialized from a map of those names.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// The save of this step, and no other.
    pub step: Option<u64>,
    /// The save of this name, and no other.
    pub tag: Option<String>,
    /// The save whose file names end so (MindSpore, ColossalAI).
    pub suffix: Option<String>,
    /// Where a run has a tracker, the save that it names: if that is damaged, fail, and take no older one.
    pub only_tracked: bool,
    /// The MindSpore strategy of the source: a file, or a folder of them.
    pub strategy: Option<PathBuf>,
    /// These ranks' files, in place of the save's own.
    pub source_files: Vec<(Rank, PathBuf)>,
    /// For `latest`: globs that must each match something in the save.
    pub require: Vec<String>,
    /// For `latest`: believe the tracker about a folder in an unknown format.
    pub trust_tracker: bool,
    /// For `latest`: pass over saves whose weights have a NaN or an infinity.
    pub finite: bool,
    /// For `stats`: find the run's first save with a NaN or an infinity.
    pub first_bad: bool,

    /// Which tensors. The default depends on the call and the format.
    #[serde(deserialize_with = "values::state")]
    pub state: Option<State>,
    /// The moving average (EMA) that the save holds beside the model, in place of the model's weights.
    pub ema: bool,
    /// Only tensors that match one of these globs.
    pub include: Vec<String>,
    /// No tensors that match one of these globs.
    pub exclude: Vec<String>,
    /// No frozen parameters of a ZeRO save.
    pub exclude_frozen: bool,

    /// Merge the source's LoRA adapter into its base model, before all other edits.
    pub merge_lora: bool,
    /// With `merge_lora`: the base model. By default the source's frozen weights, or the folder that the adapter names.
    pub base: Option<PathBuf>,
    /// Taken off the front of each name, once.
    pub strip_prefix: Option<String>,
    /// Each is `REGEX=REPLACEMENT`.
    pub rename: Vec<String>,
    /// A JSON file of old names to new ones.
    pub name_map: Option<PathBuf>,
    /// A rules file, a model file, or the name of a preset.
    pub rules: Option<PathBuf>,
    /// A checkpoint whose names, shapes and dtypes the output gets.
    pub like: Option<PathBuf>,
    /// With `like`: fail if anything is cropped, padded, skipped, unused or absent.
    pub strict: bool,
    /// Leave a transformers model in the form that it has, with every name of a tied weight.
    pub keep_names: bool,
    /// The true number of tokens, without Megatron's padding.
    pub vocab_size: Option<u64>,
    /// Cast floats to this, after dequantizing. [`DType::F8E4M3`] gives block FP8, and [`DType::Q8_0`] is for GGUF.
    #[serde(deserialize_with = "values::dtype")]
    pub dtype: Option<DType>,
    /// Do not cast tensors that match one of these globs.
    pub keep_dtype: Vec<String>,

    /// The output's format; see [`formats`](crate::formats).
    pub to: Option<String>,
    /// The most tensor bytes in one shard.
    #[serde(deserialize_with = "values::from_text")]
    pub max_shard_size: Option<ByteSize>,
    /// The folder with the model's config and tokenizer.
    pub assets: Option<PathBuf>,
    /// The stem of each rank's file, which may hold `{rank}`.
    pub name: Option<String>,
    /// The keys that a DCP job nests its model under, outermost first.
    pub wrap: Vec<String>,
    /// Convert each file on its own.
    pub per_file: bool,
    /// With `per_file`: only files in whose names this regular expression is found.
    #[serde(rename = "match")]
    pub matching: Option<String>,
    /// Replace an earlier checkpoint.
    pub force: bool,
    /// Write only the files that are not there yet.
    pub skip_existing: bool,
    /// Do not wait for the output to reach the disk.
    pub no_sync: bool,

    /// The MindSpore strategy of the output.
    pub to_strategy: Option<PathBuf>,
    /// The output's number of data-parallel ranks.
    pub world_size: Option<Rank>,
    /// The output's ZeRO stage.
    pub zero_stage: Option<u8>,
    /// The DeepSpeed configuration of the job that will resume.
    pub ds_config: Option<PathBuf>,
    /// The output's number of tensor-parallel ranks.
    pub tp: Option<u32>,
    /// The output's number of pipeline stages.
    pub pp: Option<u32>,
    /// For Megatron: the number of expert-parallel ranks.
    pub ep: Option<u32>,
    /// For Megatron: the ranks that each expert is cut over; by default the tensor-parallel size.
    pub expert_tensor_parallel_size: Option<u32>,
    /// For Megatron: the layers in each virtual stage.
    pub num_layers_per_virtual_pipeline_stage: Option<u32>,
    /// For Megatron: the virtual stages of each rank; 1 for none.
    pub num_virtual_stages_per_pipeline_rank: Option<u32>,
    /// For Megatron: the layers in the first stage.
    pub decoder_first_pipeline_num_layers: Option<u32>,
    /// For Megatron: the layers in the last stage.
    pub decoder_last_pipeline_num_layers: Option<u32>,
    /// For Megatron: the embedding takes the place of a layer.
    pub account_for_embedding_in_pipeline_split: bool,
    /// For Megatron: the loss takes the place of a layer.
    pub account_for_loss_in_pipeline_split: bool,
    /// For Megatron: what each stage holds, such as `Et|tt|tt|tL`.
    pub pipeline_model_parallel_layout: Option<String>,
    /// For Megatron: whether experts are grouped or sequential; by default as in the source.
    pub moe_grouped_gemm: Option<bool>,

    /// Write only this destination rank's files.
    pub rank: Option<Rank>,
    /// Read only this pipeline stage.
    pub stage: Option<u32>,
    /// Write only this share of the files.
    #[serde(deserialize_with = "values::from_text")]
    pub part: Option<Part>,

    /// For `diff`: the absolute tolerance.
    pub atol: Option<f64>,
    /// For `diff`: the tolerance relative to the second checkpoint's values.
    pub rtol: Option<f64>,
    /// For `diff`: the step of the second checkpoint.
    pub step_b: Option<u64>,
    /// For `diff`: the MindSpore strategy of the second checkpoint.
    pub strategy_b: Option<PathBuf>,
    /// For `diff`: list only so many of the largest differences.
    pub top: Option<usize>,

    /// For `average`: the sources are so many of the run's newest complete saves.
    pub last: Option<NonZeroUsize>,
    /// For `average`: a weight for each source; with `last`, the oldest first. By default all count alike.
    pub weights: Vec<f64>,

    /// For `prune`: keep so many of the newest complete saves.
    pub keep_last: Option<usize>,
    /// For `prune`: also keep the saves whose step is a multiple of this.
    pub keep_every: Option<NonZeroU64>,
    /// For `prune`: also keep the save that is best by this metric.
    pub keep_best: Option<String>,
    /// For `prune`: keep the weights of the saves that would be deleted.
    pub strip_optimizer: bool,
    /// For `prune`: delete, and do not only say what would be deleted.
    pub yes: bool,

    /// For `watch`: convert what is complete now, and return.
    pub once: bool,
    /// For `watch`: only steps that are multiples of this.
    pub every: Option<NonZeroU64>,
    /// For `watch`: seconds from one look at the run to the next; by default 2.
    pub interval: Option<f64>,

    /// The kinds of fault that get a warning, and do not end the job.
    #[serde(deserialize_with = "values::allowed")]
    pub allow: Vec<Allow>,

    /// Threads that copy and cast. By default one for each core, and at most 8.
    pub threads: Option<usize>,
    /// Reads in flight. By default 14 to 20 on remote stores, and one for each thread on local disks.
    pub reads: Option<usize>,
    /// Bytes in a block of work.
    #[serde(deserialize_with = "values::from_text")]
    pub block_size: Option<ByteSize>,
    /// Read files, and never map them.
    pub no_mmap: bool,

    /// How to follow and stop the call.
    #[serde(skip)]
    pub control: Control,
}

/// How a caller follows and stops a call.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Control {
    /// Gets the warnings.
    pub notes: Notes,
    /// Told the bytes done and the bytes in all, from any thread.
    pub progress: Option<Progress>,
    /// Set it to end the call with [`Error::Interrupted`](crate::Error::Interrupted), and nothing left behind.
    pub stop: Arc<AtomicBool>,
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control")
            .field("notes", &self.notes)
            .field("stop", &self.stop)
            .finish_non_exhaustive()
    }
}
