//! Many pieces and few bytes: time must grow with the pieces and no faster, with few files open.

use anyhow::Result;

use super::{Bed, shell};

/// A kind of input, a count of its ranks, tensors or saves, a tenth of that count, and what is done with it.
const CASES: &[(&str, u32, u32, &[&str])] = &[
    (
        "zero-ranks",
        1024,
        102,
        &[
            "plan src --world-size 48",
            "convert src out/model.safetensors --no-sync",
        ],
    ),
    (
        "mindspore-ranks",
        1024,
        102,
        &[
            "plan src/ranks --strategy src/rows.json --to-strategy src/half.json",
            "convert src/ranks out/model.safetensors --strategy src/rows.json --no-sync",
        ],
    ),
    (
        "dcp-tensors",
        100_000,
        10_000,
        &["plan src", "convert src out/model.safetensors --no-sync"],
    ),
    (
        "dcp-ranks",
        1024,
        102,
        &[
            "latest src",
            "inspect src",
            "convert src out/one.safetensors --include model.layers.0.weight --no-sync",
        ],
    ),
    (
        "trainer-saves",
        3000,
        300,
        &[
            "prune src --keep-last 2",
            "prune out/run --keep-last 2 --yes",
        ],
    ),
];

pub(super) fn run(bed: &mut Bed) -> Result<()> {
    println!(
        "\n| input | command | seconds | x a tenth of the pieces | MiB |\n| --- | --- | --: | --: | --: |"
    );
    for &(input, large, small, commands) in CASES {
        let mut measure = |count: u32| {
            bed.make(&format!("{input} {count}"))?;
            let limited = |arguments: &str| {
                // A command that deletes its input gets links to it. Making them is timed too, and grows in proportion.
                let copy = match arguments.contains("--yes") {
                    true => "cp -al src out/run && ",
                    false => "",
                };
                shell(&format!(
                    "{copy}ulimit -n 256 && exec '{}' {arguments}",
                    bed.binary.display()
                ))
            };
            commands
                .iter()
                .map(|arguments| bed.best(|| limited(arguments), "src"))
                .collect::<Result<Vec<_>>>()
        };
        for ((small, usage), arguments) in measure(small)?
            .into_iter()
            .zip(measure(large)?)
            .zip(commands)
        {
            let verb = arguments.split(' ').next().unwrap_or_default();
            let yes = if arguments.contains("--yes") {
                " --yes"
            } else {
                ""
            };
            let growth = usage.seconds / small.seconds;
            println!(
                "| {input} {large} | {verb}{yes} | {:.2} | {growth:.1} | {} |",
                usage.seconds, usage.peak_mib
            );
        }
    }
    Ok(())
}
