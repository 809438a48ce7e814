//! `reshard --like` between Trainer's saves. tests/interop has real jobs resume from such outputs.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod support;

use support::{Scratch, copy, corpus};

#[test]
fn the_new_job_keeps_its_horizon_and_saves_as_often_as_the_old_one() {
    let scratch = Scratch::of("zero/trainer-stage3-w2");
    let trial = corpus("trainers/trainer-fsdp").join("input");
    copy(&trial, &scratch.path("trial"));
    scratch.ok("reshard input moved --like trial");

    let state = |save: &str| {
        let text = scratch.read(&format!("{save}/trainer_state.json"));
        let state: serde_json::Value = serde_json::from_slice(&text).unwrap();
        ["global_step", "save_steps", "max_steps"].map(|key| state[key].as_u64().unwrap())
    };
    assert_eq!(state("input/checkpoint-2"), [2, 2, 2]);
    assert_eq!(state("trial/checkpoint-1"), [1, 500, 1]);
    assert_eq!(state("moved/checkpoint-2"), [2, 2, 1]);
}
