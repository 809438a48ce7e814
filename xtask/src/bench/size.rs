//! Ten times the bytes: time must grow in proportion, and memory not at all.

use anyhow::Result;

use super::{Bed, Cache};
use crate::shell::command;

const ARGUMENTS: &str = "convert src out/model.safetensors --quiet";

pub(super) fn run(bed: &mut Bed, gib: f64) -> Result<()> {
    println!(
        "\n| GiB | seconds | seconds for each GiB | x cp | MiB |\n| --: | --: | --: | --: | --: |"
    );
    for gib in [gib, 10.0 * gib] {
        bed.make(&format!("torch {gib}"))?;
        let flag = if bed.cache == Cache::Cold {
            ""
        } else {
            "--no-sync"
        };
        let reslice = || command(&bed.binary, &format!("{ARGUMENTS} {flag}"));
        // The source itself, since another file of that size would push it out of the page cache.
        let (ours, cp) = bed.against_cp(reslice, "src/pytorch_model.bin")?;
        let seconds = ours.seconds;
        let mib = ours.peak_mib;
        println!(
            "| {gib} | {seconds:.2} | {:.2} | {:.2} | {mib} |",
            seconds / gib,
            seconds / cp
        );
    }
    Ok(())
}
