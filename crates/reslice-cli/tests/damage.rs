//! Bytes that fail their checksum, and replicas that differ, reach no output.
#![allow(clippy::unwrap_used)]

mod support;

use serde_json::json;
use support::Scratch;

const ALLOW: &str = "--allow damaged";

/// Flips a bit in the first byte of each zip record of `file` whose name ends with `name`.
fn flip_records(scratch: &Scratch, file: &str, name: &str) {
    let mut bytes = scratch.read(file);
    let field = |at: usize| usize::from(u16::from_le_bytes([bytes[at], bytes[at + 1]]));
    let headers = (0..bytes.len() - 30).filter(|&at| bytes[at..].starts_with(b"PK\x03\x04"));
    let named = headers.filter(|&at| bytes[at + 30..][..field(at + 26)].ends_with(name.as_bytes()));
    let starts: Vec<_> = named
        .map(|at| at + 30 + field(at + 26) + field(at + 28))
        .collect();
    assert!(!starts.is_empty(), "{file} has no record {name}");
    for start in starts {
        bytes[start] ^= 1;
    }
    scratch.write(file, bytes);
}

#[test]
fn a_damaged_torch_storage_is_refused_however_it_is_read() {
    let scratch = Scratch::of("torch/damaged");
    assert_eq!(
        scratch.ok("convert input/model.pt sound.pt --json").json()["bytes_unchecked"],
        0
    );
    flip_records(&scratch, "input/model.pt", "data/0");
    for flags in [
        "",
        "--dtype bf16",
        "--no-mmap --threads 3 --block-size 20",
        "--per-file --match ^model.pt",
    ] {
        let target = if flags.contains("--per-file") {
            "out"
        } else {
            "out.pt"
        };
        let line = format!("convert input/model.pt {target} {flags}");
        scratch.refuses(&line, &["tensor ", "model.pt", "model/data/0", ALLOW]);
    }
    let allowed = scratch.exits(
        0,
        &format!("convert input/model.pt out.pt --json {ALLOW}"),
        &["model/data/0"],
    );
    assert_eq!(allowed.json()["warnings"].as_array().unwrap().len(), 1);

    scratch.drop_crcs("input/model.pt");
    let report = scratch
        .ok("convert input/model.pt unchecked.pt --json")
        .json();
    assert_eq!(report["bytes_unchecked"], report["bytes_read"]);
}

#[test]
fn a_pickle_that_still_parses_must_match_its_checksum() {
    let scratch = Scratch::of("torch/damaged");
    let mut bytes = scratch.read("input/model.pt");
    let name = bytes.windows(6).position(|word| word == b"weight").unwrap();
    bytes[name] = b'v';
    scratch.write("input/model.pt", bytes);
    scratch.refuses(
        "convert input/model.pt out.safetensors",
        &["model.pt", "CRC-32", "data.pkl"],
    );
    scratch.exits(1, "verify input/model.pt", &["data.pkl"]);
}

#[test]
fn a_damaged_rank_of_each_family_is_refused() {
    let zero = "input/global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt";
    let megatron = "input/iter_0000020/mp_rank_01_000/model_optim_rng.pt";
    for (case, file, jobs) in [
        (
            "zero/stage3-bf16-w4",
            zero,
            &["reshard input out --world-size 2"][..],
        ),
        (
            "dcp/fsdp2-adam",
            "input/__0_0.distcp",
            &["convert input m.pt", "reshard input out --world-size 2"],
        ),
        (
            "fsdp/packed-gate-up",
            "input/model_world_size_3_rank_2.pt",
            &["convert input m.safetensors"],
        ),
        (
            "megatron/llama-tp2-pp2-bf16",
            megatron,
            &["convert input m.safetensors"],
        ),
    ] {
        let scratch = Scratch::of(case);
        flip_records(&scratch, file, "data/0");
        for job in jobs {
            scratch.refuses(job, &[file, "CRC-32"]);
        }
    }
}

#[test]
fn damaged_zero_masters_reach_neither_the_script_nor_a_shared_folder() {
    let scratch = Scratch::of("zero/stage3-bf16-w4");
    let file = "input/global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt";
    flip_records(&scratch, file, "data/6");
    for job in [
        "zero-to-fp32 input out",
        "reshard input out --world-size 3 --part 0/1",
    ] {
        scratch.refuses(job, &[file, ALLOW]);
    }
}

#[test]
fn mindspores_crc_is_checked_in_both_formats_unless_little_is_read() {
    let scratch = Scratch::of("mindspore/crc");
    for format in ["ckpt", "safetensors"] {
        scratch.refuses(
            &format!("convert input/bad.{format} m.ckpt"),
            &[&format!("bad.{format}"), "CRC-32", ALLOW],
        );
        let report = scratch
            .ok(&format!("convert input/good.{format} good.{format} --json"))
            .json();
        assert_eq!(report["bytes_unchecked"], 0);
        let report = scratch
            .ok(&format!(
                "convert input/bad.{format} few.{format} --include *.bias --json"
            ))
            .json();
        assert!(
            report["bytes_read"] == report["bytes_unchecked"] && report["bytes_read"] != 0,
            "{report}"
        );
    }
}

/// Three MindSpore ranks that all hold everything, and of which the first differs in the tensor `odd`.
fn replicated_run(odd: &str) -> Scratch {
    let scratch = Scratch::empty();
    let listed = [
        "a.weight",
        "b.weight",
        "bn.moving_mean",
        "accu_grads.a.weight",
    ];
    let layout = |name: &str| {
        (
            name.to_owned(),
            json!({"dev_matrix": [3], "tensor_map": [-1]}),
        )
    };
    let layouts: serde_json::Map<_, _> = listed.map(layout).into_iter().collect();
    scratch.write(
        "s.json",
        json!({"parallel_strategy_item": {}, "parallel_layout_item": layouts}).to_string(),
    );
    for rank in 0..3 {
        let names = listed.into_iter().chain(["c.weight", "d.weight", "seed"]);
        let tensors: Vec<(&str, &[u64], &[f32])> = names
            .map(|name| {
                (
                    name,
                    &[1][..],
                    if rank == 0 && name == odd {
                        &[2.0][..]
                    } else {
                        &[1.0]
                    },
                )
            })
            .collect();
        scratch.write_tensors(&format!("run/rank_{rank}/net.safetensors"), &tensors);
    }
    scratch
}

#[test]
fn mindspore_weights_must_match_their_replicas_whether_listed_or_not() {
    for odd in ["b.weight", "d.weight"] {
        let scratch = replicated_run(odd);
        scratch.refuses(
            "convert run m.safetensors --strategy s.json",
            &[odd, "rank_0", ALLOW],
        );
        scratch.exits(
            0,
            &format!("convert run m.safetensors --strategy s.json {ALLOW}"),
            &[odd],
        );
        scratch.ok("reshard run out --strategy s.json --to-strategy s.json --rank 0");
    }
}

#[test]
fn mindspore_buffers_may_differ_among_ranks() {
    for odd in ["bn.moving_mean", "accu_grads.a.weight", "seed"] {
        let scratch = replicated_run(odd);
        scratch.ok("reshard run out --strategy s.json --to-strategy s.json");
        scratch.ok("verify run --strategy s.json");
    }
}
