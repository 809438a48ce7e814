//! `zero-to-fp32`, whose flags are spelled as those of the scripts that it replaces.

use clap::Args;
use reslice::{ByteSize, Error, Location, Options, Result};

use super::Answer;
use super::convert::show;
use crate::flags::place;
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct ZeroToFp32 {
    /// DeepSpeed's form: the folder that holds `latest`
    #[arg(value_parser = place(), required_unless_present = "input", requires = "output_dir")]
    checkpoint_dir: Option<Location>,
    /// DeepSpeed's form: the folder for the weights
    #[arg(value_parser = place())]
    output_dir: Option<Location>,
    /// The most tensor bytes in one shard
    #[arg(
        long = "max_shard_size",
        alias = "max-shard-size",
        value_name = "SIZE",
        default_value = "5GB",
        conflicts_with = "input"
    )]
    max_shard_size: ByteSize,
    /// Write model.safetensors, not pytorch_model.bin
    #[arg(
        long = "safe_serialization",
        alias = "safe-serialization",
        conflicts_with = "input"
    )]
    safe_serialization: bool,
    /// The save of this name, such as global_step20
    #[arg(short, long)]
    tag: Option<String>,
    /// Leave out frozen parameters
    #[arg(
        long = "exclude_frozen_parameters",
        alias = "exclude-frozen-parameters"
    )]
    exclude_frozen_parameters: bool,
    /// Lightning's form: a checkpoint folder, or its `checkpoint` subfolder
    #[arg(long, value_name = "DIR", value_parser = place(), conflicts_with = "checkpoint_dir")]
    input: Option<Location>,
    /// Lightning's form: the file to write [default: DIR/converted.ckpt]
    #[arg(long, value_name = "FILE", value_parser = place(), requires = "input")]
    output: Option<Location>,
    /// Do not wait for the output to reach the disk
    #[arg(long)]
    no_sync: bool,
    /// DeepSpeed's script takes this; use -v
    #[arg(short, long, hide = true)]
    debug: bool,
}

impl ZeroToFp32 {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        options.tag = self.tag;
        options.exclude_frozen = self.exclude_frozen_parameters;
        options.no_sync = self.no_sync;
        let report = match (self.input, self.checkpoint_dir.zip(self.output_dir)) {
            (Some(input), _) => reslice::zero_to_lightning(&input, self.output.as_ref(), &options)?,
            (None, Some((source, target))) => {
                options.max_shard_size = Some(self.max_shard_size);
                reslice::zero_to_fp32(&source, &target, self.safe_serialization, &options)?
            }
            (None, None) => {
                return Err(Error::invalid(
                    "give CHECKPOINT_DIR and OUTPUT_DIR, or --input DIR",
                ));
            }
        };
        show(terminal, &report)
    }
}
