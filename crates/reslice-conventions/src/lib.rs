//! How each trainer nests and names its state: a tree of values to names, roles and `Training`, and back.
//!
//! A trainer is one module with a [`Convention`], and one line of [`CONVENTIONS`]. Readers and writers ask [`all`]
//! for the names that any trainer uses, so they need no change for a new one.
//!
//! ```
//! use reslice_conventions::torch;
//! use reslice_core::Value;
//!
//! let group = Value::dict([("lr", 0.001.into()), ("params", Value::list(["head.weight".into()]))]);
//! let optimizer = torch::read_optimizer(&Value::list([group])).ok_or("no groups")?;
//! assert_eq!(optimizer.groups[0].lr(), Some(0.001));
//! assert_eq!(optimizer.groups[0].members[0].name(), Some("head.weight"));
//! # Ok::<(), &str>(())
//! ```

pub mod accelerate;
mod authors;
pub mod colossalai;
pub mod composer;
mod convention;
pub mod deepspeed;
pub mod diffusers;
pub mod ema;
mod files;
pub mod hf_trainer;
pub mod lightning;
pub mod megatron;
pub mod mindformers;
pub mod mindspore;
pub mod ms_swift;
pub mod names;
pub mod nemo;
pub mod openrlhf;
pub mod peft;
pub mod scripts;
mod state;
mod steps;
pub mod torch;
pub mod torchtitan;
pub mod torchtune;
pub mod trl;
pub mod veomni;
pub mod verl;

pub use authors::trainer_of;
pub use convention::{Convention, Folders, Keys, KnownFile, LastFile, Saves};
pub use files::RankFile;
pub use names::Names;
pub use state::{losses_of_files, losses_of_keys, part_under_key, read_progress, read_training};
pub use steps::{StepName, with_other_step};

/// Every trainer. Where a save has the names of two, the earlier wins.
pub static CONVENTIONS: &[&Convention] = &[
    &scripts::TORCH_SAVE,
    &hf_trainer::CONVENTION,
    &accelerate::CONVENTION,
    &lightning::CONVENTION,
    &torchtitan::CONVENTION,
    &veomni::CONVENTION,
    &nemo::CONVENTION,
    &verl::CONVENTION,
    &openrlhf::CONVENTION,
    &colossalai::BOOSTER,
    &megatron::CONVENTION,
    &mindspore::CONVENTION,
    &mindformers::CONVENTION,
    &trl::CONVENTION,
    &ms_swift::CONVENTION,
    &torchtune::CONVENTION,
    &scripts::DISTRIBUTED_SAVE,
];

/// One list of names from each trainer, in a row. A name that two trainers use comes twice.
///
/// ```
/// assert!(reslice_conventions::all(|trainer| trainer.folders.roles).any(|name| name == "critic"));
/// ```
pub fn all(
    list: fn(&Convention) -> &'static [&'static str],
) -> impl Iterator<Item = &'static str> + Clone {
    CONVENTIONS
        .iter()
        .flat_map(move |trainer| list(trainer))
        .copied()
}

/// The number that `text` is, if it is nothing but decimal digits.
pub fn decimal<T: std::str::FromStr>(text: &str) -> Option<T> {
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    text.parse().ok()
}
