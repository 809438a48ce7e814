//! verl's files for each rank, as `reshard` writes them. tests/interop has verl load them.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod support;

use std::fs;

use support::{Scratch, copy, corpus};

const RUN: &str = "fsdp/verl-run";
const STEP: &str = "input/global_step_10";

#[track_caller]
fn assert_holds(scratch: &Scratch, source: &str, state: &str, expected: &str) {
    scratch.ok(&format!(
        "convert {source} check.safetensors --force --state {state}"
    ));
    assert_eq!(
        scratch.digests("check.safetensors"),
        scratch.expected(expected)
    );
}

fn add_critic(scratch: &Scratch) {
    let critic = scratch.path(format!("{STEP}/critic"));
    copy(&scratch.path("input/global_step_9/actor"), &critic);
}

#[test]
fn a_run_gets_other_ranks_with_its_critic_and_a_tracker() {
    let scratch = Scratch::of(RUN);
    add_critic(&scratch);
    scratch.write(&format!("{STEP}/data.pt"), "position");
    scratch.write(&format!("{STEP}/data_0.pt"), "rank 0's position");
    scratch.exits(
        0,
        "reshard input out --world-size 11",
        &["data_0.pt", "fsdp_size=-1"],
    );
    assert_eq!(scratch.read("out/latest_checkpointed_iteration.txt"), b"10");
    assert_eq!(scratch.read("out/global_step_10/data.pt"), b"position");
    assert!(!scratch.path("out/global_step_10/data_0.pt").exists());
    assert!(
        scratch
            .path("out/global_step_10/critic/optim_world_size_11_rank_10.pt")
            .exists()
    );
    assert_holds(&scratch, "out", "model", "step10.json");
    assert_holds(&scratch, "out", "optimizer", "optimizer.json");
    assert_holds(&scratch, "out/global_step_10/critic", "model", "step9.json");
}

#[test]
fn the_target_names_the_runs_step_or_none() {
    let scratch = Scratch::of(RUN);
    scratch.ok("reshard input out/global_step_10 --world-size 1");
    assert_holds(&scratch, "out/global_step_10/actor", "model", "step10.json");
    scratch.refuses(
        "reshard input out/global_step_3 --world-size 1",
        &["step 3", "global_step_10"],
    );
    scratch.refuses(
        "reshard input out --step 9 --world-size 1",
        &["later than step 9"],
    );
}

#[test]
fn a_template_gives_its_ranks_and_the_source_its_step() {
    let scratch = Scratch::of(RUN);
    scratch.ok("reshard input template --step 9 --world-size 3");
    scratch.ok("reshard input out --like template/global_step_9");
    assert!(
        scratch
            .path("out/global_step_10/actor/model_world_size_3_rank_2.pt")
            .exists()
    );
    assert_holds(&scratch, "out", "model", "step10.json");
    assert_holds(&scratch, "out", "optimizer", "optimizer.json");
}

#[test]
fn roles_are_handed_over_one_by_one() {
    let scratch = Scratch::of(RUN);
    scratch.ok("reshard input template --step 9 --world-size 3");
    add_critic(&scratch);
    scratch.refuses(
        &format!("reshard template out --like {STEP}"),
        &["critic/", "on its own"],
    );
    scratch.exits(
        0,
        "reshard input actor --like template",
        &["not carried", "critic/"],
    );
    scratch.ok(&format!(
        "reshard {STEP}/critic critic --like template/global_step_9/actor"
    ));
    assert_holds(&scratch, "critic", "model", "step9.json");
}

#[test]
fn hybrid_sharding_keeps_its_fsdp_size() {
    let scratch = Scratch::of("fsdp/hsdp-replicas");
    for ranks in [1, 2, 6] {
        scratch.ok(&format!("reshard input on{ranks} --world-size {ranks}"));
        assert_holds(&scratch, &format!("on{ranks}"), "model", "model.json");
    }
    scratch.refuses(
        "reshard input out --world-size 5",
        &["fsdp_size of 2", "--like"],
    );
}

#[test]
fn flat_moments_come_back_the_same_from_other_ranks() {
    let scratch = Scratch::of("fsdp/verl-fsdp1");
    scratch.ok("reshard input same --world-size 2");
    scratch.ok("reshard input five --world-size 5");
    scratch.ok("reshard five back --world-size 2");
    let file = |run: &str, ranks: u32| {
        format!("{run}/global_step_4/actor/optim_world_size_{ranks}_rank_1.pt")
    };
    assert_eq!(
        scratch.read(&file("back", 2)),
        scratch.read(&file("same", 2))
    );

    scratch.write(&file("input", 2), scratch.read(&file("five", 5)));
    scratch.refuses(
        "reshard input out --world-size 3",
        &["use_orig_params", "--state model"],
    );
    scratch.ok("reshard input out --world-size 3 --state model");

    scratch.ok("reshard same one --world-size 1");
    scratch.refuses("reshard one two --world-size 2", &["no sharded tensor"]);
}

#[test]
fn what_verls_files_cannot_hold_is_refused() {
    let scratch = Scratch::of(RUN);
    scratch.refuses(
        "reshard input out --world-size 3 --dtype bf16",
        &["edits", "--to dcp"],
    );
    scratch.refuses("reshard input out --to fsdp --tp 2", &["--tp"]);
    scratch.refuses("reshard input out --world-size 16385", &["16384"]);

    copy(&corpus("dcp/fsdp2-adam/input"), &scratch.path("dcp"));
    scratch.refuses("reshard dcp out --world-size 3 --to fsdp", &["--like"]);
    copy(
        &corpus("fsdp/packed-gate-up/input"),
        &scratch.path("packed"),
    );
    scratch.refuses(
        "reshard packed out --world-size 2",
        &["FSDP or HSDP alone", "--to dcp"],
    );

    fs::create_dir(scratch.path("accelerate")).unwrap();
    for (ours, theirs) in [("model", "pytorch_model_fsdp_0"), ("optim", "optimizer_0")] {
        for rank in 0..2 {
            let bytes = scratch.read(&format!("{STEP}/actor/{ours}_world_size_2_rank_{rank}.pt"));
            scratch.write(&format!("accelerate/{theirs}_rank{rank}.bin"), bytes);
        }
    }
    scratch.refuses("reshard input out --like accelerate", &["only verl's"]);
}
