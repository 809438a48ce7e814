//! Which save of a run is taken, in the layouts of many trainers.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod support;

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use support::{Scratch, copy, corpus};

const ZERO_TRAINER: &str = "zero/trainer-stage3-w2";

/// A file with the one tensor `name`, by which a test tells that it was taken.
fn write_weights(scratch: &Scratch, file: &str, name: &str) {
    scratch.write_tensors(file, &[(name, &[1], &[1.0])]);
}

/// The first tensor that `convert` finds in `source`, which may end in flags.
fn taken(scratch: &Scratch, source: &str) -> String {
    scratch.ok(&format!("convert {source} taken.safetensors --force"));
    let mut names = scratch.digests("taken.safetensors").into_keys();
    names.next().unwrap()
}

fn set_time(scratch: &Scratch, path: &str, seconds: u64) {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    let file = File::open(scratch.path(path)).unwrap();
    file.set_modified(time).unwrap();
}

fn step_of(scratch: &Scratch, source: &str) -> serde_json::Value {
    scratch.ok(&format!("inspect {source} --json")).json()["step"].clone()
}

#[test]
fn a_tag_in_trainers_root_is_ranked_by_its_step() {
    for (tag, expected) in [
        ("global_step1", "input/checkpoint-2/global_step2"),
        ("global_step2", "input/checkpoint-2/global_step2"),
        ("global_step3", "input/global_step3"),
    ] {
        let scratch = Scratch::of(ZERO_TRAINER);
        let saved = scratch.path("input/checkpoint-2/global_step2");
        copy(&saved, &scratch.path("input").join(tag));
        scratch.write("input/latest", tag);
        scratch.exits(0, "convert input m.safetensors", &[expected]);
        assert_eq!(scratch.ok("latest input").stdout, "input/checkpoint-2\n");
        scratch.ok("reshard input new --world-size 1");
        assert_eq!(scratch.ok("latest new").stdout, "new/checkpoint-2\n");
    }
}

#[test]
fn weights_in_trainers_root_lose_only_to_a_save_that_is_shown_to_be_newer() {
    let scratch = Scratch::of("hf/trainer");
    write_weights(&scratch, "input/model.safetensors", "own");
    assert_eq!(taken(&scratch, "input"), "own");
    set_time(&scratch, "input/model.safetensors", 1000);
    assert_eq!(step_of(&scratch, "input"), 10);
    // A recorded step counts before any time.
    scratch.write("input/trainer_state.json", r#"{"global_step": 10}"#);
    assert_eq!(taken(&scratch, "input"), "own");
    write_weights(&scratch, "input/model.safetensors", "own");
    scratch.write("input/trainer_state.json", r#"{"global_step": 9}"#);
    scratch.exits(0, "inspect input", &["older than checkpoint-10"]);
    assert_eq!(step_of(&scratch, "input"), 10);
}

#[test]
fn placeholders_in_trainers_root_lose() {
    let scratch = Scratch::of(ZERO_TRAINER);
    let hollow: [(&str, &[u64], &[f32]); 2] = [("a.weight", &[0], &[]), ("b.weight", &[0], &[])];
    scratch.write_tensors("input/model.safetensors", &hollow);
    scratch.exits(0, "convert input m.safetensors", &["placeholder"]);
    assert_eq!(
        scratch.digests("m.safetensors"),
        scratch.expected("model.json")
    );
}

#[test]
fn a_numbered_series_goes_by_number_and_not_by_time() {
    for (old, new, file) in [
        (
            "checkpoints/checkpoint_9",
            "checkpoints/checkpoint_10",
            "/model.safetensors",
        ),
        ("epoch_9", "epoch_10", "/model.safetensors"),
        ("v9", "v10", "/model.safetensors"),
        (
            "epoch-0_step-900",
            "epoch-1_step-80",
            "/modeling/model.safetensors",
        ),
        ("model_epoch9.safetensors", "model_epoch10.safetensors", ""),
    ] {
        let scratch = Scratch::empty();
        for (save, name, time) in [(new, "new", 1000), (old, "old", 2000)] {
            write_weights(&scratch, &format!("run/{save}{file}"), name);
            if file.contains("modeling") {
                scratch.write(&format!("run/{save}/running_states.json"), "{}");
            }
            set_time(&scratch, &format!("run/{save}"), time);
        }
        let latest = scratch.ok("latest run");
        assert_eq!(latest.stdout, format!("run/{new}\n"));
        assert_eq!(latest.stderr, "");
        assert_eq!(taken(&scratch, "run"), "new");
        scratch.ok("watch run out/{step}.safetensors --once");
        assert_eq!(scratch.snapshot("out").len(), 2);
    }
}

#[test]
fn an_unfinished_save_of_a_series_is_passed_over() {
    let scratch = Scratch::empty();
    write_weights(
        &scratch,
        "run/epoch-0_step-5/modeling/model.safetensors",
        "w",
    );
    scratch.exits(2, "latest run", &["running_states.json"]);
    scratch.write("run/epoch-0_step-5/running_states.json", "{}");
    fs::create_dir(scratch.path("run/epoch-1_step-5")).unwrap();
    write_weights(&scratch, "run/model.safetensors", "final");
    let latest = scratch.exits(0, "latest run", &["passed over run/epoch-1_step-5"]);
    assert_eq!(latest.stdout, "run/epoch-0_step-5\n");
    assert_eq!(taken(&scratch, "run"), "final");
}

#[test]
fn roles_are_one_step_and_the_actor_is_the_model() {
    let scratch = Scratch::of("zero/stage2-tags");
    fs::remove_file(scratch.path("input/latest")).unwrap();
    for role in ["run/_actor", "run/_critic"] {
        copy(&scratch.path("input"), &scratch.path(role));
    }
    scratch.exits(
        0,
        "convert run m.safetensors",
        &["run/_actor/global_step10"],
    );
    assert_eq!(
        scratch.ok("latest run").stdout,
        "run/_actor/global_step10\n"
    );
    fs::remove_dir_all(scratch.path("run/_critic/global_step10")).unwrap();
    let latest = scratch.exits(0, "latest run", &["_critic"]);
    assert!(!latest.stdout.contains("global_step10"));
    fs::remove_dir_all(scratch.path("run/_actor")).unwrap();
    scratch.exits(2, "latest run", &["_critic"]);
    scratch.exits(2, "convert run other.safetensors", &["run"]);
}

#[test]
fn verls_megatron_save_has_its_weights_beside_the_optimizer() {
    let scratch = Scratch::empty();
    let actor = "run/global_step_4/actor";
    let weights = format!("{actor}/model/huggingface/model.safetensors");
    let optimizer = scratch.path(actor).join("optimizer/dist_ckpt");
    write_weights(&scratch, &weights, "w");
    assert_eq!(taken(&scratch, "run"), "w");
    copy(&corpus("dcp/fsdp2-adam/input"), &optimizer);
    assert_eq!(scratch.ok("latest run").stdout, "run/global_step_4\n");
    for source in ["run", "run/global_step_4", actor] {
        assert_eq!(taken(&scratch, source), "w");
    }
    scratch.refuses("convert run all.pt --state all", &["model/huggingface"]);
    scratch.write(&weights, "cut");
    scratch.exits(2, "latest run", &["model.safetensors"]);
    write_weights(&scratch, &weights, "w");
    fs::remove_file(optimizer.join(".metadata")).unwrap();
    scratch.exits(2, "latest run", &[".metadata"]);
}

#[test]
fn an_absolute_path_in_latest_is_followed_only_within_the_root() {
    let scratch = Scratch::of("zero/stage2-tags");
    let inside = scratch.path("input/global_step2");
    scratch.write("input/latest", format!("{}/\n", inside.display()));
    assert_eq!(scratch.ok("latest input").stdout, "input/global_step2\n");
    let outside = scratch.path("elsewhere");
    copy(&inside, &outside);
    scratch.write("input/latest", outside.to_str().unwrap());
    for line in ["latest input", "convert input m.safetensors"] {
        scratch.exits(2, line, &["elsewhere", "outside"]);
    }
    scratch.ok("convert input m.safetensors --tag global_step2");
}

#[test]
fn a_layout_that_is_not_known_is_no_fresh_run() {
    for file in [
        "weights.pt",
        "a/b/c/epoch=1.ckpt",
        "500/default/_METADATA",
        "ckpt_7/state.store",
        "final/flax_model.msgpack",
    ] {
        let scratch = Scratch::empty();
        scratch.write(&format!("run/{file}"), "?");
        scratch.exits(2, "latest run", &["no fresh run"]);
        scratch.exits(2, "latest run --all", &["no fresh run"]);
    }
    let scratch = Scratch::empty();
    for file in [
        "config.json",
        "training_args.bin",
        "runs/events.out.tfevents.1",
    ] {
        scratch.write(&format!("run/{file}"), "?");
    }
    scratch.exits(1, "latest run", &["holds no checkpoint"]);
}

#[test]
fn trainers_only_save_must_be_finished_and_have_its_optimizer() {
    for (removed, hint) in [
        (
            [
                "trainer_state.json",
                "optimizer.pt",
                "scheduler.pt",
                "rng_state.pth",
            ]
            .as_slice(),
            "trainer_state.json",
        ),
        (&["optimizer.pt"], "optimizer.pt"),
    ] {
        let scratch = Scratch::of("hf/trainer");
        fs::remove_dir_all(scratch.path("input/checkpoint-10")).unwrap();
        for name in removed {
            fs::remove_file(scratch.path("input/checkpoint-9").join(name)).unwrap();
        }
        scratch.exits(2, "latest input", &[hint]);
        scratch.ok("convert input m.safetensors");
    }
}

#[test]
fn whole_weights_convert_when_the_optimizer_was_deleted_but_nothing_resumes() {
    let scratch = Scratch::of(ZERO_TRAINER);
    write_weights(&scratch, "input/checkpoint-2/model.safetensors", "whole");
    assert_ne!(taken(&scratch, "input"), "whole");
    let tag = scratch.path("input/checkpoint-2/global_step2");
    for rank in 0..2 {
        let name = format!("zero_pp_rank_{rank}_mp_rank_00_optim_states.pt");
        fs::remove_file(tag.join(name)).unwrap();
    }
    for source in ["input", "input/checkpoint-2", "input --step 2"] {
        assert_eq!(taken(&scratch, source), "whole");
    }
    scratch.exits(2, "latest input", &["optim"]);
    scratch.refuses("reshard input new --world-size 1", &["optim"]);
    fs::remove_dir_all(tag).unwrap();
    assert_eq!(taken(&scratch, "input"), "whole");
    scratch.exits(2, "latest input", &["global_step2"]);
}

#[test]
fn reshard_gives_trainer_a_root_for_a_root_and_a_save_for_a_save() {
    let scratch = Scratch::of(ZERO_TRAINER);
    write_weights(&scratch, "input/model.safetensors", "final");
    for (arguments, save) in [
        ("input a", "a/checkpoint-2"),
        ("input b/checkpoint-2", "b/checkpoint-2"),
        ("input/checkpoint-2 c", "c"),
        ("input d --like c", "d"),
        ("input/checkpoint-2 e --like a", "e/checkpoint-2"),
    ] {
        scratch.ok(&format!("reshard {arguments} --world-size 1"));
        assert!(scratch.path(save).join("trainer_state.json").is_file());
        let latest = scratch.ok(&format!("latest {}", &save[..1]));
        assert_eq!(latest.stdout, format!("{save}\n"));
    }
    scratch.refuses("reshard input a --world-size 1", &["--force"]);
    scratch.ok("reshard input a --world-size 3 --force");
    fs::create_dir(scratch.path("a/checkpoint-3")).unwrap();
    scratch.refuses("reshard input a --world-size 1 --force", &["later"]);
}
