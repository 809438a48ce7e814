//! ms-swift (`trainers/mixin.py`, and `add_version_to_work_dir` in `utils/`, ms-swift 4.6).
//!
//! Each launch gets a folder `vN-DATE-TIME/` within `output_dir`, and that is a [Trainer](crate::hf_trainer) run.

use crate::{Convention, Saves, decimal};

/// ms-swift's names.
pub static CONVENTION: Convention = Convention {
    saves: Saves {
        launch: Some(launch_number),
        ..Saves::NONE
    },
    ..Convention::named("ms-swift")
};

/// The 3 of `v3-20260131-235959`.
fn launch_number(name: &str) -> Option<u64> {
    let (number, started) = name.strip_prefix('v')?.split_once('-')?;
    let (date, time) = started.split_once('-')?;
    decimal::<u64>(date)?;
    decimal::<u64>(time)?;
    decimal(number)
}
