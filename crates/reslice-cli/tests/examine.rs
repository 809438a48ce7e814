//! `verify`, `diff` and `stats`.

mod support;

use std::fs;

use serde_json::json;
use support::{Scratch, corpus};

const ZERO: &str = "zero/stage3-bf16-w4";

fn optimizer_file(rank: u32) -> String {
    format!("input/global_step2/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
}

/// Overwrites the first element of the piece that `rank` holds of the tensor `name`, found by `plan --explain`.
#[allow(clippy::unwrap_used, reason = "a test's helpers may panic")]
fn plant(scratch: &Scratch, name: &str, rank: u32, value: f32) {
    let stack = scratch.ok(&format!("plan input --explain {name}")).stdout;
    let piece = stack.split_once(&format!("on rank {rank}:")).unwrap().1;
    let number = |after: &str, text: &str| {
        text.split_once(after).map(|(_, rest)| {
            rest.split(|c: char| !c.is_ascii_digit())
                .next()
                .unwrap()
                .parse::<usize>()
                .unwrap()
        })
    };
    let (before, _) = piece.split_once(" from byte ").unwrap();
    let mut bytes = scratch.read(&optimizer_file(rank));
    let at = number(" from byte ", piece).unwrap() + 4 * number("slice [", before).unwrap_or(0);
    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
    scratch.write(&optimizer_file(rank), bytes);
}

#[test]
fn every_sound_save_of_the_corpus_verifies_and_equals_its_export() {
    let mut checked = 0;
    for family in fs::read_dir(corpus(""))
        .unwrap()
        .flatten()
        .filter(|family| family.path().is_dir())
    {
        for case in fs::read_dir(family.path())
            .unwrap()
            .flatten()
            .filter(|case| case.path().join("case.json").exists())
        {
            let spec: serde_json::Value =
                serde_json::from_slice(&fs::read(case.path().join("case.json")).unwrap()).unwrap();
            let is_plain = |check: &&serde_json::Value| {
                check.as_object().unwrap().len() == 2 && check["args"][2] == "out/m.safetensors"
            };
            let Some(check) = spec["checks"]
                .as_array()
                .unwrap()
                .iter()
                .filter(is_plain)
                .find(|check| check.get("tensors").is_some())
            else {
                continue;
            };
            let args: Vec<_> = check["args"]
                .as_array()
                .unwrap()
                .iter()
                .map(|word| word.as_str().unwrap())
                .collect();
            let scratch = Scratch::of(case.path().to_str().unwrap());
            let source = scratch
                .ok(&format!(
                    "inspect {} {} --json",
                    args[1],
                    args[3..].join(" ")
                ))
                .json();
            let flags = args[3..].join(" ");
            let source = source["path"].as_str().unwrap();
            scratch.ok(&args.join(" "));
            scratch.ok(&format!("verify {source} {flags}"));
            scratch.ok(&format!("diff {} out/m.safetensors {flags}", args[1]));
            checked += 1;
        }
    }
    assert!(checked > 30, "{checked}");
}

#[test]
fn verify_lists_every_problem() {
    let scratch = Scratch::of(ZERO);
    plant(&scratch, "blocks.1.down.weight", 0, 7.0);
    fs::remove_file(scratch.path(optimizer_file(1))).unwrap();
    scratch.write(&optimizer_file(3), &scratch.read(&optimizer_file(3))[..900]);
    let report = scratch
        .exits(
            1,
            "verify input --json",
            &["CRC-32", "rank_0", "rank_1", "rank_3"],
        )
        .json();
    assert_eq!(report["ok"], false);
    assert!(
        !report["problems"].to_string().contains("rank_2"),
        "{report}"
    );
    scratch.refuses("verify nowhere", &["nowhere"]);
}

#[test]
fn verify_sees_ranks_at_different_steps_and_does_not_fall_back() {
    let scratch = Scratch::of("zero/stage2-tags");
    let file = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt";
    scratch.write(
        &format!("input/global_step10/{file}"),
        scratch.read(&format!("input/global_step2/{file}")),
    );
    scratch.exits(1, "verify input", &["step", "rank_1"]);
    scratch.ok("verify input --step 2");
}

#[test]
fn verify_compares_replicas_that_convert_would_not_read() {
    let scratch = Scratch::empty();
    let layout = json!({ "w": { "dev_matrix": [2, 2], "tensor_map": [0] } });
    scratch.write(
        "s.json",
        json!({ "parallel_strategy_item": {}, "parallel_layout_item": layout }).to_string(),
    );
    for (rank, value) in [1.0, 2.0, 1.0, 2.0].into_iter().enumerate() {
        scratch.write_tensors(
            &format!("run/rank_{rank}/net.safetensors"),
            &[("w", &[1], &[value])],
        );
    }
    scratch.ok("verify run --strategy s.json");
    scratch.write_tensors("run/rank_3/net.safetensors", &[("w", &[1], &[2.5])]);
    scratch.exits(
        1,
        "verify run --strategy s.json",
        &["tensor w", "rank_1", "rank_3"],
    );
}

#[test]
fn stats_names_the_rank_and_file_of_each_bad_number() {
    let scratch = Scratch::of(ZERO);
    scratch.ok("stats input");
    let name = "optimizer.blocks.1.down.weight.exp_avg";
    plant(&scratch, name, 2, f32::NAN);
    plant(&scratch, name, 3, f32::INFINITY);
    for flags in ["", "--block-size 4"] {
        let stats = scratch
            .exits(1, &format!("stats input --json {flags}"), &[name])
            .json();
        let bad: Vec<_> = stats["tensors"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|tensor| tensor["nan"] != 0 || tensor["inf"] != 0)
            .collect();
        let holders = json!([
            { "rank": 2, "file": optimizer_file(2), "nan": 1, "inf": 0 },
            { "rank": 3, "file": optimizer_file(3), "nan": 0, "inf": 1 },
        ]);
        assert_eq!(
            (bad.len(), &bad[0]["name"], &bad[0]["holders"]),
            (1, &json!(name), &holders)
        );
    }
}

#[test]
fn stats_gives_range_mean_and_norm_and_notices_zeros() {
    let scratch = Scratch::empty();
    scratch.write_tensors(
        "m.safetensors",
        &[
            ("w", &[2, 2], &[3.0, -4.0, 0.0, 12.0]),
            ("z", &[2], &[0.0, -0.0]),
            ("e", &[0], &[]),
        ],
    );
    let stats = scratch.ok("stats m.safetensors --json").json();
    let of = |name: &str| {
        let tensor = stats["tensors"]
            .as_array()
            .unwrap()
            .iter()
            .find(|tensor| tensor["name"] == name)
            .unwrap();
        json!(["min", "max", "mean", "norm", "all_zero"].map(|key| &tensor[key]))
    };
    assert_eq!(of("w"), json!([-4.0, 12.0, 2.75, 13.0, false]));
    assert_eq!(of("e"), json!([null, null, null, 0.0, false]));
    assert!(
        scratch
            .ok("stats m.safetensors")
            .stdout
            .contains("z: all zero in m.safetensors")
    );
}

#[test]
fn diff_puts_the_largest_difference_first() {
    let scratch = Scratch::empty();
    let ones = &[1.0; 4];
    let nan = &[f32::NAN];
    scratch.write_tensors(
        "a",
        &[
            ("small", &[4], ones),
            ("large", &[2, 2], ones),
            ("shape", &[4], ones),
            ("nan", &[1], nan),
            ("mine", &[4], ones),
        ],
    );
    let small = &[1.0, 1.0, 1.0, 1.25];
    let large = &[1.5, 1.0, 4.0, 1.0];
    scratch.write_tensors(
        "b",
        &[
            ("small", &[4], small),
            ("large", &[2, 2], large),
            ("shape", &[2, 2], ones),
            ("nan", &[1], nan),
            ("theirs", &[4], ones),
        ],
    );
    let diff = scratch
        .exits(1, "diff a b --json --block-size 8", &[])
        .json();
    let rows = diff["differences"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| ["name", "kind", "count", "max_abs", "at"].map(|key| &row[key]));
    let expected = json!([
        ["shape", "shape", 0, null, null],
        ["large", "values", 2, 3.0, [1, 0]],
        ["small", "values", 1, 0.25, [3]]
    ]);
    assert_eq!(json!(rows.collect::<Vec<_>>()), expected);
    assert_eq!(
        (&diff["only_in_a"], &diff["only_in_b"]),
        (&json!(["mine"]), &json!(["theirs"]))
    );
    for (flags, status) in [
        ("--atol 0.25", 0),
        ("--atol 0.24", 1),
        ("--rtol 0.2", 0),
        ("--rtol 0.19", 1),
    ] {
        scratch.exits(status, &format!("diff a b --include small {flags}"), &[]);
    }
}

#[test]
fn diff_is_exact_unless_a_tolerance_is_given() {
    let scratch = Scratch::empty();
    for (name, value) in [("plus", 0.0), ("minus", -0.0), ("nan", f32::NAN)] {
        scratch.write_tensors(name, &[("w", &[1], &[value])]);
    }
    scratch.ok("convert plus half.safetensors --dtype bf16");
    for (line, exact, tolerant) in [
        ("plus minus", 1, 0),
        ("plus half.safetensors", 1, 0),
        ("plus nan", 1, 1),
    ] {
        scratch.exits(exact, &format!("diff {line}"), &[]);
        scratch.exits(tolerant, &format!("diff {line} --atol 1e30"), &[]);
    }
}

#[test]
fn diff_goes_across_world_sizes_and_steps() {
    let scratch = Scratch::of("zero/stage2-tags");
    scratch.ok("reshard input new --world-size 3 --zero-stage 3");
    scratch.ok("diff input new --state all");
    scratch.exits(1, "diff input new --step 2", &[]);
    scratch.ok("diff input input --step 2 --step-b 2");
}

#[test]
fn a_mistyped_option_is_neither_equality_nor_damage() {
    let scratch = Scratch::of("mindspore/mp4-to-mp2");
    scratch.exits(
        2,
        "verify input --strategy absent.ckpt",
        &["--strategy absent.ckpt"],
    );
    scratch.write_tensors("a.safetensors", &[("w", &[1], &[1.0])]);
    scratch.write_tensors("b.safetensors", &[("w", &[1], &[2.0])]);
    scratch.exits(
        2,
        "diff a.safetensors b.safetensors --include v",
        &["to compare"],
    );
}

#[test]
fn explain_gives_the_place_in_the_file_and_the_names_of_the_target() {
    let scratch = Scratch::of("megatron/llama-tp2-pp2-bf16");
    scratch.ok("plan input out --explain lm_head.weight");
    let values: Vec<f32> = (0..4096).map(|index| index as f32).collect();
    scratch.write_tensors(
        "in.safetensors",
        &[("a", &[4096], &values), ("b", &[4096], &values)],
    );
    scratch.ok("convert in.safetensors in.pt");
    let line = scratch.ok("plan in.pt --explain b").stdout;
    let start: usize = line.trim().rsplit(' ').next().unwrap().parse().unwrap();
    assert!(start > 4 * values.len(), "{line}");
    assert_eq!(
        scratch.read("in.pt")[start + 4..start + 8],
        1f32.to_le_bytes()
    );
}
