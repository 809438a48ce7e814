//! `average`.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod support;

use support::Scratch;

/// A run whose save of step N has the weight [N, 1].
fn run(steps: &[u8]) -> Scratch {
    let scratch = Scratch::empty();
    for &step in steps {
        let file = format!("run/checkpoint-{step}/model.safetensors");
        scratch.write_tensors(&file, &[("w", &[2], &[step.into(), 1.0])]);
    }
    scratch
}

fn assert_mean(scratch: &Scratch, arguments: &str, mean: f32) {
    scratch.ok(&format!("average {arguments} -o mean.safetensors --force"));
    scratch.write_tensors("expected.safetensors", &[("w", &[2], &[mean, 1.0])]);
    scratch.ok("diff mean.safetensors expected.safetensors");
}

#[test]
fn the_last_complete_saves_count_by_step_and_weights_go_from_the_oldest() {
    let scratch = run(&[8, 9, 10, 101, 200]);
    scratch.write("run/checkpoint-200/model.safetensors", [0; 4]);
    assert_mean(&scratch, "run --last 3", 40.0);
    assert_mean(&scratch, "run --last 2 --weights 3,1", 32.75);
    assert_mean(&scratch, "run --last 3 --step 10", 9.0);
    assert_mean(
        &scratch,
        "run/checkpoint-8 run/checkpoint-10 --weights -1,2",
        12.0,
    );

    let planned = scratch.exits(
        0,
        "average run --last 2 -o new --plan --json",
        &["checkpoint-200"],
    );
    let averaged = &planned.json()["averaged"];
    assert_eq!([&averaged[0]["step"], &averaged[1]["step"]], [10, 101]);
    assert!(!scratch.path("new").exists());
    scratch.refuses("average run --last 5 -o new", &["4 complete saves"]);
    scratch.refuses(
        "average run --last 2 --step 200 -o new",
        &["checkpoint-200"],
    );
}

#[test]
fn a_call_that_means_no_average_is_refused() {
    let scratch = run(&[1, 2]);
    let both = "run/checkpoint-1 run/checkpoint-2";
    for (arguments, word) in [
        ("run".into(), "--last"),
        (format!("{both} --last 2"), "one run"),
        (format!("{both} --weights 1,2,3"), "3 numbers"),
        (format!("{both} --weights 1,-1"), "positive sum"),
        (format!("{both} --weights 1,nan"), "finite"),
        (format!("{both} --state all"), "weights alone"),
        (format!("{both} --per-file"), "--per-file"),
        ("run --last 2 --part 0/2".into(), "--step"),
    ] {
        scratch.refuses(&format!("average {arguments} -o new"), &[word]);
    }
    for step in [1, 2] {
        let line = format!("average {both} -o run/checkpoint-{step} --force");
        scratch.refuses(&line, &["source"]);
    }
}

#[test]
fn a_tensor_without_a_counterpart_is_named_unless_it_is_left_out() {
    let scratch = Scratch::empty();
    scratch.write_tensors(
        "a.safetensors",
        &[("w", &[2], &[1.0, 1.0]), ("head", &[1], &[0.0])],
    );
    scratch.write_tensors("b.safetensors", &[("w", &[2], &[3.0, 1.0])]);
    scratch.write_tensors("c.safetensors", &[("w", &[1], &[3.0])]);
    for sources in ["a.safetensors b.safetensors", "b.safetensors a.safetensors"] {
        scratch.refuses(
            &format!("average {sources} -o new"),
            &["head", "b.safetensors lacks"],
        );
        assert_mean(&scratch, &format!("{sources} --exclude head"), 2.0);
    }
    scratch.refuses(
        "average b.safetensors c.safetensors -o new",
        &["w", "[2]", "[1]"],
    );
}

#[test]
fn one_model_in_several_formats_is_its_own_mean() {
    let scratch = Scratch::of("hf/sharded");
    scratch.ok("convert input dcp --to dcp --wrap model --dtype fp32");
    scratch.ok("reshard input megatron --to megatron --tp 1");
    for part in ["0/2", "1/2"] {
        let line = "average megatron dcp input --weights 1,2,4 -o mean --max-shard-size 3KB --vocab-size 37";
        scratch.ok(&format!("{line} --part {part}"));
    }
    scratch.ok("diff mean input");
}

#[test]
fn a_copy_of_a_step_does_not_count_again() {
    let scratch = Scratch::of("torch/lightning");
    let save = scratch.read("input/epoch=1-step=4.ckpt");
    for name in ["last", "epoch=1-step=4", "epoch=0-step=2"] {
        scratch.write(&format!("run/{name}.ckpt"), &save);
    }
    let planned = scratch
        .ok("average run --last 2 -o new.ckpt --plan --json")
        .json();
    let saves = planned["averaged"].as_array().unwrap();
    let paths: Vec<_> = saves.iter().map(|save| &save["path"]).collect();
    assert_eq!(
        paths,
        ["run/epoch=0-step=2.ckpt", "run/epoch=1-step=4.ckpt"]
    );
    scratch.refuses("average run --last 3 -o new.ckpt", &["2 complete saves"]);
}
