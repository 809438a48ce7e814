//! The groups of flags that commands share, and how each sets the options.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args};
use reslice::{Allow, ByteSize, DType, Hint, Location, Options, Part, Rank, Setting, State};

/// Reads a path or a URL. An empty one is most likely an unset variable, and must not pass for a fresh run.
pub(crate) fn place() -> impl TypedValueParser<Value = Location> {
    PathBufValueParser::new().try_map(Location::parse)
}

/// Reads the name of an output format.
pub(crate) fn format() -> PossibleValuesParser {
    PossibleValuesParser::new(reslice::formats())
}

/// How a message names an option here: `--force`, `--state all`.
pub(crate) fn spell(hint: &Hint) -> String {
    let flag = match hint.setting {
        Setting::SourceFiles => "source-file".into(),
        // Only `zero-to-fp32` has it, under the name that DeepSpeed's script gives it.
        Setting::ExcludeFrozen => "exclude_frozen_parameters".into(),
        setting => setting.name().replace('_', "-"),
    };
    match &hint.value {
        // Its value is optional, so it cannot be a word of its own.
        Some(value) if hint.setting == Setting::MoeGroupedGemm => format!("--{flag}={value}"),
        Some(value) => format!("--{flag} {value}"),
        None => format!("--{flag}"),
    }
}

/// Reads a kind of fault.
fn allow() -> impl TypedValueParser<Value = Allow> {
    PossibleValuesParser::new(Allow::ALL.map(Allow::name)).try_map(|word| word.parse())
}

/// A group of flags that each set the option of the same name.
macro_rules! flags {
    ($group:ident, $heading:literal { $($(#[$meta:meta])* $field:ident: $type:ty,)* }) => {
        #[derive(Args, Debug)]
        #[command(next_help_heading = $heading)]
        pub(crate) struct $group {
            $($(#[$meta])* $field: $type,)*
        }

        impl $group {
            pub(crate) fn set(self, options: &mut Options) {
                $(options.$field = self.$field;)*
            }
        }
    };
}

flags!(WhichSave, "Which save" {
    /// The save of this step; never falls back to another
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// The save of this name, such as global_step20; never falls back to another
    #[arg(long)]
    tag: Option<String>,
    /// The save whose file names end in TEXT (MindSpore, ColossalAI)
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    suffix: Option<String>,
    /// The source's MindSpore strategy: a file, or a folder of them
    #[arg(long, value_name = "PATH")]
    strategy: Option<PathBuf>,
    /// Read this rank from this file (repeatable)
    #[arg(long = "source-file", value_name = "RANK=PATH", value_parser = rank_and_path)]
    source_files: Vec<(Rank, PathBuf)>,
});

flags!(WhichTensors, "Which tensors" {
    /// Which tensors to take
    ///
    /// `model` is the weights and buffers, `optimizer` the optimizer's state, and `all` every tensor.
    #[arg(long, value_parser = PossibleValuesParser::new(["model", "optimizer", "all"]).try_map(|text| reslice::parse_state(&text)))]
    state: Option<State>,
    /// The moving average (EMA) of the weights, which inspect shows if the save has one
    #[arg(long)]
    ema: bool,
    /// Only tensors whose names match; `*` crosses dots (repeatable)
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// No tensors whose names match (repeatable)
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
});

flags!(Edits, "Edits" {
    /// Merge the source's LoRA adapter into its base model
    #[arg(long)]
    merge_lora: bool,
    /// The base model for --merge-lora
    ///
    /// By default the save's own frozen weights, or the folder that the adapter's config names.
    #[arg(long, value_name = "MODEL")]
    base: Option<PathBuf>,
    /// Take TEXT off the front of each name
    #[arg(long, value_name = "TEXT")]
    strip_prefix: Option<String>,
    /// Rename by a regular expression; $1 is its first group (repeatable)
    #[arg(long, value_name = "REGEX=REPLACEMENT")]
    rename: Vec<String>,
    /// Rename by a JSON object of old names to new ones
    #[arg(long, value_name = "FILE.json")]
    name_map: Option<PathBuf>,
    /// A rules file, a model file, or a preset
    ///
    /// The presets are megatron-to-hf, meta-to-hf, hf-to-megatron, hf-to-megatron-local, torchtitan-to-hf,
    /// hf-to-torchtitan and gguf-to-hf.
    #[arg(long, value_name = "FILE|PRESET")]
    rules: Option<PathBuf>,
    /// Make the output match this checkpoint, such as a save of the new job
    ///
    /// convert crops or pads each tensor to the template's shape. reshard writes the run as the template's job would
    /// have saved it.
    #[arg(long, value_name = "TEMPLATE")]
    like: Option<PathBuf>,
    /// Fail if --like would crop, pad, skip or leave out anything
    #[arg(long, requires = "like")]
    strict: bool,
    /// Keep the source's names and shapes, in place of those that the model is published with
    #[arg(long)]
    keep_names: bool,
    /// The true number of tokens, without Megatron's padding
    #[arg(long, value_name = "N")]
    vocab_size: Option<u64>,
    /// Cast floats to fp32, bf16, fp16, fp8 (to serve) or q8_0 (GGUF)
    ///
    /// A model in FP8 or MXFP4 is dequantized first.
    #[arg(long, value_name = "DTYPE", value_parser = reslice::parse_dtype)]
    dtype: Option<DType>,
    /// Do not cast tensors whose names match (repeatable)
    #[arg(long, value_name = "GLOB")]
    keep_dtype: Vec<String>,
    /// The folder with the model's config and tokenizer
    #[arg(long, value_name = "FOLDER")]
    assets: Option<PathBuf>,
});

flags!(Output, "Output" {
    /// The format to write
    #[arg(long, value_name = "FORMAT", value_parser = format())]
    to: Option<String>,
    /// The most tensor bytes in one shard, such as 5GB or 2GiB
    #[arg(long, value_name = "SIZE")]
    max_shard_size: Option<ByteSize>,
    /// The stem of each rank's file, such as 'net{rank}'
    #[arg(long, value_name = "STEM")]
    name: Option<String>,
    /// Nest a DCP model under this key; repeat it, outermost first
    #[arg(long, value_name = "KEY")]
    wrap: Vec<String>,
    /// Convert each file on its own, keeping its folder and stem
    #[arg(long)]
    per_file: bool,
    /// With --per-file: only files in whose names REGEX is found
    #[arg(long = "match", value_name = "REGEX", requires = "per_file")]
    matching: Option<String>,
    /// Replace an earlier checkpoint at DST
    #[arg(long)]
    force: bool,
    /// Continue an interrupted job: write only the files that are not there yet
    #[arg(long)]
    skip_existing: bool,
    /// Do not wait for the output to reach the disk
    #[arg(long)]
    no_sync: bool,
});

flags!(NewLayout, "The new layout" {
    /// The new MindSpore strategy: a file, or a folder of them
    #[arg(long, value_name = "PATH")]
    to_strategy: Option<PathBuf>,
    /// The number of data-parallel ranks (DeepSpeed, DCP)
    ///
    /// Pipeline stages and tensor-parallel ranks are not counted.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(Rank).range(1..))]
    world_size: Option<Rank>,
    /// The ZeRO stage; by default the source's
    #[arg(long, value_name = "S", value_parser = clap::value_parser!(u8).range(1..=3))]
    zero_stage: Option<u8>,
    /// The DeepSpeed configuration of the job that will resume; by default the saved one
    #[arg(long, value_name = "FILE")]
    ds_config: Option<PathBuf>,
    /// The number of tensor-parallel ranks
    #[arg(long, value_name = "T", value_parser = clap::value_parser!(u32).range(1..))]
    tp: Option<u32>,
    /// The number of pipeline stages
    #[arg(long, value_name = "P", value_parser = clap::value_parser!(u32).range(1..))]
    pp: Option<u32>,
    /// Megatron: the number of expert-parallel ranks
    #[arg(long, value_name = "E", value_parser = clap::value_parser!(u32).range(1..))]
    ep: Option<u32>,
    /// Megatron: the ranks that each expert is cut over; by default as many as --tp
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    expert_tensor_parallel_size: Option<u32>,
    /// Megatron: the layers in each virtual stage
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    num_layers_per_virtual_pipeline_stage: Option<u32>,
    /// Megatron: the virtual stages of each rank; 1 for none
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    num_virtual_stages_per_pipeline_rank: Option<u32>,
    /// Megatron: the layers in the first stage
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    decoder_first_pipeline_num_layers: Option<u32>,
    /// Megatron: the layers in the last stage
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    decoder_last_pipeline_num_layers: Option<u32>,
    /// Megatron: the embedding takes the place of a layer
    #[arg(long)]
    account_for_embedding_in_pipeline_split: bool,
    /// Megatron: the loss takes the place of a layer
    #[arg(long)]
    account_for_loss_in_pipeline_split: bool,
    /// Megatron: what each stage holds, such as 'Et|tt|tt|tL'
    #[arg(long, value_name = "LAYOUT")]
    pipeline_model_parallel_layout: Option<String>,
    /// Megatron: whether experts are grouped or sequential; by default as in the source
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    moe_grouped_gemm: Option<bool>,
});

flags!(Share, "Part of the job" {
    /// Write only this destination rank's files
    #[arg(long, value_name = "R")]
    rank: Option<Rank>,
    /// Read only this pipeline stage of the source
    #[arg(long, value_name = "S")]
    stage: Option<u32>,
    /// Write only share I of N, counted from 0; shares are about equal in size
    #[arg(long, value_name = "I/N")]
    part: Option<Part>,
});

/// All that decides which tensors a command sees.
#[derive(Args, Debug)]
pub(crate) struct Reading {
    #[command(flatten)]
    save: WhichSave,
    #[command(flatten)]
    tensors: WhichTensors,
    #[command(flatten)]
    edits: Edits,
}

impl Reading {
    pub(crate) fn set(self, options: &mut Options) {
        self.save.set(options);
        self.tensors.set(options);
        self.edits.set(options);
    }
}

/// What every command takes.
#[derive(Args, Debug)]
#[command(next_help_heading = "Running", next_display_order = 900)]
pub(crate) struct GlobalFlags {
    /// Turn this kind of error into a warning (repeatable)
    #[arg(long, global = true, value_name = "FAULT", value_delimiter = ',', value_parser = allow())]
    pub(crate) allow: Vec<Allow>,
    /// Threads that copy and cast [default: one for each core, at most 8]
    #[arg(long, global = true, value_name = "N")]
    pub(crate) threads: Option<NonZeroUsize>,
    /// Reads in flight [default: 14 to 20 on remote stores, else one for each thread]
    #[arg(long, global = true, value_name = "N")]
    pub(crate) reads: Option<NonZeroUsize>,
    /// Bytes that a thread works on at a time [default: 1MiB, or 2MiB on remote stores]
    #[arg(long, global = true, value_name = "SIZE")]
    pub(crate) block_size: Option<ByteSize>,
    /// Read files without mmap
    #[arg(long, global = true)]
    pub(crate) no_mmap: bool,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Show only results, warnings and errors
    #[arg(short, long, global = true)]
    pub(crate) quiet: bool,
    /// Trace the work on stderr; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub(crate) verbose: u8,
}

fn rank_and_path(text: &str) -> Result<(Rank, PathBuf), &'static str> {
    let pair = text
        .split_once('=')
        .and_then(|(rank, path)| Some((rank.parse().ok()?, path.into())));
    pair.ok_or("expected a rank and a path, such as 3=run/rank_3/net.ckpt")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::fs;
    use std::path::Path;

    use clap::{Command, CommandFactory};

    use super::*;
    use crate::cli::Cli;

    fn collect_flags(command: &Command, flags: &mut HashSet<String>) {
        let names = command
            .get_arguments()
            .filter_map(|argument| argument.get_long());
        flags.extend(names.map(|name| format!("--{name}")));
        for subcommand in command.get_subcommands() {
            collect_flags(subcommand, flags);
        }
    }

    fn collect_sources(folder: &Path, sources: &mut String) {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() {
                collect_sources(&path, sources);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                *sources += &fs::read_to_string(path).unwrap();
            }
        }
    }

    #[test]
    fn a_setting_is_spelled_as_a_real_flag_or_is_in_no_message() {
        let mut flags = HashSet::new();
        collect_flags(&Cli::command(), &mut flags);
        let mut sources = String::new();
        let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        collect_sources(crates, &mut sources);
        assert!(sources.contains("Setting::Force"));
        for &setting in Setting::ALL {
            let flag = spell(&setting.into());
            let is_named = sources.contains(&format!("Setting::{setting:?}"));
            assert!(
                flags.contains(&flag) || !is_named,
                "a message may name {flag}, which is no flag"
            );
        }
    }
}
