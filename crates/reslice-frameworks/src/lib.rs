//! Lists, checks, reads and describes the checkpoints of each training framework: a module for each.
//!
//! ```
//! let names: Vec<_> = reslice_frameworks::writers().map(|writer| writer.name).collect();
//! assert!(names.contains(&"safetensors"));
//! ```

mod colossalai;
mod common;
mod dcp;
mod file;
mod framework;
mod fsdp;
mod gguf;
mod hf;
mod megatron;
mod meta;
mod mindformers;
pub mod mindspore;
mod options;
mod owned;
mod parts;
mod scores;
mod zero;

use common::distributed::{Form, PartReader};
// Megatron's `torch_dist` is a DCP folder whose optimizer only Megatron's own rules explain.
use megatron::{read_dist_optimizer, renew_dist_save};

pub use common::like::complete_run;
pub use common::links::check_side_file_links;
pub use common::placeholders::refuse_placeholders;
pub use framework::{
    Audit, DefaultOutput, Describe, Framework, Preset, Pretrained, Quantized, Writer,
};
use hf::tokenizer_files;
pub use hf::{AdapterFiles, merged_config, model_config};
pub use hf::{check_rival_assets, check_rival_weights, folder_of_assets, read_ema_folder};
pub use megatron::{MegatronOptions, Padding, prepare_handover};
pub use options::{PresetOptions, ReadOptions, WriteOptions};
pub use owned::{CONFIG_FILES, is_checkpoint_file, is_rank_folder};
pub use parts::{FileRole, file_roles, is_folder_of_save, is_other_role};
pub use scores::{EVALUATION_PREFIX, Scores};

/// The most particular signs come first.
static FRAMEWORKS: &[&[&dyn Framework]] = &[
    zero::FRAMEWORKS,
    dcp::FRAMEWORKS,
    fsdp::FRAMEWORKS,
    megatron::FRAMEWORKS,
    meta::FRAMEWORKS,
    colossalai::FRAMEWORKS,
    mindformers::FRAMEWORKS,
    gguf::FRAMEWORKS,
    hf::FRAMEWORKS,
    mindspore::FRAMEWORKS,
    file::FRAMEWORKS,
];

/// Every framework, in the order in which they are offered a folder.
pub fn frameworks() -> impl Iterator<Item = &'static dyn Framework> {
    FRAMEWORKS.iter().flat_map(|module| module.iter().copied())
}

/// Every output format.
pub fn writers() -> impl Iterator<Item = &'static Writer> {
    frameworks().flat_map(|framework| framework.writers())
}

/// Every preset that the option `rules` takes.
pub fn presets() -> impl Iterator<Item = &'static Preset> {
    frameworks().flat_map(|framework| framework.presets())
}

/// The family that handles each form of folder. One save may have both, so their shared code asks here.
fn part_reader(form: Form) -> &'static dyn PartReader {
    match form {
        Form::Dcp => &dcp::DcpFolders,
        Form::RankFiles => &fsdp::RankFolders,
    }
}
