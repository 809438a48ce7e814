//! The commands, and their help.

use clap::{Parser, Subcommand};
use reslice::{Options, Result};

use crate::commands::{
    Answer, average, convert, diff, inspect, latest, manual, models, plan, prune, stats, strategy,
    verify, watch, zero_to_fp32,
};
use crate::flags::GlobalFlags;
use crate::terminal::Terminal;

/// Find, inspect, merge, reshard and convert training checkpoints
///
/// SRC is a file, one save, or a run's root, whose newest complete save is then taken. Paths may be s3://, gs://,
/// az:// or hdfs:// URLs, and hf://ORG/NAME reads a model on the Hugging Face hub.
/// Exit status: 0; 1 for "no" (they differ, it is damaged, there is no save yet); 2 if the command could not run.
#[derive(Parser, Debug)]
#[command(name = "reslice", bin_name = "reslice", version, max_term_width = 120)]
#[command(
    after_help = "`reslice COMMAND -h` shows the common flags and examples, and `--help` every flag."
)]
#[command(after_long_help = "Examples:
  reslice inspect run/
  reslice convert run/ model/
  reslice reshard run/ new/ --world-size 48")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) global: GlobalFlags,
}

#[derive(Subcommand, Debug)]
pub(crate) enum Command {
    /// Show a checkpoint's model, size, step, layout and tensors, from its headers alone
    ///
    /// A terminal gets a summary that fits its screen, and a pipe the list of every tensor.
    #[command(after_help = "Examples:
  reslice inspect run/
  reslice inspect run/ --full
  reslice inspect run/ --step 2000 --state optimizer --json")]
    Inspect(inspect::Inspect),

    /// Merge or export a checkpoint as whole tensors, such as a Hugging Face folder
    ///
    /// Without --to, DST's extension picks the format: .safetensors, .gguf, or .pt, .pth and .bin for torch. A .ckpt file is
    /// MindSpore's if the source is, and else Lightning's. Any other name becomes a Hugging Face folder.
    #[command(after_help = "Examples:
  reslice convert run/ model/ --dtype bf16
  reslice convert pytorch_model.bin model.safetensors
  reslice convert ranks/ unified/ --strategy src.ckpt --to mindspore-unified")]
    Convert(convert::Convert),

    /// Rewrite a checkpoint so that a job resumes on another number of GPUs or framework
    #[command(after_help = "Examples:
  reslice reshard run/ new/ --world-size 48 --zero-stage 3
  reslice reshard run/checkpoint-500 new/checkpoint-500 --world-size 48
  reslice reshard megatron/ new/ --tp 4 --pp 2
  reslice reshard ranks/ new/ --strategy src.ckpt --to-strategy dst.ckpt --rank 7")]
    Reshard(convert::Reshard),

    /// Write the mean of several checkpoints' weights
    #[command(after_help = "Examples:
  reslice average run/ --last 3 -o soup/
  reslice average a/ b/ c.safetensors --weights 1,2,1 -o mix/ --dtype bf16")]
    Average(average::Average),

    /// Show what convert or reshard would read and write, and write nothing
    #[command(after_help = "Examples:
  reslice plan run/ --world-size 48
  reslice plan run/ --explain lm_head.weight")]
    Plan(plan::Plan),

    /// Print the save to resume from
    ///
    /// Exits with 1 if ROOT is absent or has no saves, which is a fresh run; and with 2 if all its saves are damaged,
    /// or with --finite if none has finite weights.
    #[command(after_help = "Examples:
  reslice latest run/ --print step
  reslice latest run/ --finite
  reslice latest run/ --all")]
    Latest(latest::Latest),

    /// Read a whole save, and list every problem
    ///
    /// It finds missing or truncated files, wrong checksums, replicas that differ, and files of different steps.
    #[command(after_help = "Examples:
  reslice verify run/global_step2000
  reslice verify ranks/ --strategy src.ckpt --json")]
    Verify(verify::Verify),

    /// Compare two checkpoints of any formats and world sizes
    ///
    /// The largest differences come first. The save options and the edits apply to A, so that you can compare a run with
    /// its own export. Without a tolerance, dtypes and bits must be equal.
    #[command(after_help = "Examples:
  reslice diff run/ model/ --dtype bf16
  reslice diff run/ run/ --step 1000 --step-b 2000 --top 10")]
    Diff(diff::Diff),

    /// Show each tensor's range, mean and norm, and which ranks hold NaNs or infinities
    ///
    /// A terminal gets a summary that starts with what is wrong, and a pipe the list of every tensor.
    #[command(after_help = "Examples:
  reslice stats run/
  reslice stats run/ --first-bad
  reslice stats run/ --state optimizer --include '*.exp_avg_sq'")]
    Stats(stats::Stats),

    /// Convert each save of a run once it is complete, until stopped
    #[command(after_help = "Examples:
  reslice watch run/ 'exports/step-{step}' --dtype bf16 --every 1000
  reslice watch run/ newest.safetensors --once")]
    Watch(watch::Watch),

    /// Delete a run's older saves, or only their optimizer state
    ///
    /// Prints what would happen to each save, and changes nothing without --yes. It always keeps the save that `latest` or
    /// a link points to, the trainer's best save, any save that is still being written, and files that belong to no save.
    #[command(after_help = "Examples:
  reslice prune run/ --keep-last 3
  reslice prune run/ --keep-last 2 --keep-every 1000 --keep-best eval_loss --yes
  reslice prune run/ --keep-last 1 --strip-optimizer --yes")]
    Prune(prune::Prune),

    /// List the model types that reslice knows, or print the file that describes one
    #[command(after_help = "Examples:
  reslice models
  reslice models mixtral > my-model.toml")]
    Models(models::Models),

    /// Show, merge and make MindSpore strategies
    #[command(
        subcommand,
        after_help = "Examples:
  reslice strategy show src.ckpt layers.0.wq.weight
  reslice strategy merge output/strategy/ merged.ckpt"
    )]
    Strategy(strategy::Strategy),

    /// Replace DeepSpeed's zero_to_fp32.py or Lightning's converter; overwrites as they do
    #[command(
        name = "zero-to-fp32",
        after_help = "Examples:
  reslice zero-to-fp32 run/ model/ --safe_serialization
  reslice zero-to-fp32 --input last.ckpt/ --output weights.ckpt"
    )]
    ZeroToFp32(zero_to_fp32::ZeroToFp32),

    /// Print a completion script for a shell
    #[command(after_help = "Examples:
  reslice completions bash > ~/.local/share/bash-completion/completions/reslice")]
    Completions(manual::Completions),

    /// Print the man page, or write one for each command
    #[command(after_help = "Examples:
  reslice man | man -l -
  reslice man ~/.local/share/man/man1")]
    Man(manual::Man),
}

impl Command {
    pub(crate) fn run(self, terminal: &Terminal, options: Options) -> Result<Answer> {
        match self {
            Self::Inspect(command) => command.run(terminal, options),
            Self::Convert(command) => command.run(terminal, options),
            Self::Reshard(command) => command.run(terminal, options),
            Self::Average(command) => command.run(terminal, options),
            Self::Plan(command) => command.run(terminal, options),
            Self::Latest(command) => command.run(terminal, options),
            Self::Verify(command) => command.run(terminal, options),
            Self::Diff(command) => command.run(terminal, options),
            Self::Stats(command) => command.run(terminal, options),
            Self::Watch(command) => command.run(terminal, options),
            Self::Prune(command) => command.run(terminal, options),
            Self::Models(command) => command.run(terminal),
            Self::Strategy(command) => command.run(terminal, options),
            Self::ZeroToFp32(command) => command.run(terminal, options),
            Self::Completions(command) => command.run(terminal),
            Self::Man(command) => command.run(terminal),
        }
    }
}
