//! What `prune` deletes, and above all what it does not.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod support;

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use serde_json::json;
use support::{Scratch, copy, corpus};

const TRAINER: &str = "hf/trainer/input/checkpoint-9";

/// A folder `run` with a copy of `save` for each number, which stands for `{}` in `name`.
fn run_of(save: &str, name: &str, numbers: impl IntoIterator<Item = u64>) -> Scratch {
    let scratch = Scratch::empty();
    for number in numbers {
        let name = name.replace("{}", &number.to_string());
        copy(&corpus(save), &scratch.path("run").join(name));
    }
    scratch
}

fn trainer_run(steps: impl IntoIterator<Item = u64>) -> Scratch {
    run_of(TRAINER, "checkpoint-{}", steps)
}

fn names(scratch: &Scratch, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(scratch.path(folder)).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// Prunes `run`, and gives the tags of the saves that were changed, newest first.
///
/// The plan must change nothing and say the same, and a second run must find nothing to do.
#[track_caller]
fn prune(scratch: &Scratch, flags: &str) -> Vec<String> {
    let before = scratch.snapshot("");
    let line = format!("prune run {flags} --json");
    let planned = scratch.ok(&line).json();
    assert_eq!(scratch.snapshot(""), before);
    let done = scratch.ok(&format!("{line} --yes")).json();
    assert_eq!(planned["saves"], done["saves"]);
    let after = scratch.snapshot("");
    let again = scratch.ok(&format!("{line} --yes")).json();
    assert_eq!(scratch.snapshot(""), after);
    let changed = |report: &serde_json::Value| -> Vec<String> {
        let saves = report["saves"].as_array().unwrap().iter();
        let changed = saves.filter(|save| save["fate"] != "keep");
        changed
            .map(|it| it["tag"].as_str().unwrap().into())
            .collect()
    };
    assert!(changed(&again).is_empty(), "{again}");
    changed(&done)
}

fn set_age(scratch: &Scratch, folder: &str, minutes: u64) {
    let then = SystemTime::now() - Duration::from_secs(60 * minutes);
    for name in scratch.files(folder) {
        let file = File::open(scratch.path(folder).join(name)).unwrap();
        file.set_modified(then).unwrap();
    }
}

fn write_state(scratch: &Scratch, step: u64, loss: f64, best: Option<&str>) {
    let log = json!([{"step": step, "loss": 9.0 - loss}, {"step": step, "eval_loss": loss}]);
    let state = json!({"global_step": step, "best_model_checkpoint": best, "log_history": log});
    let file = format!("run/checkpoint-{step}/trainer_state.json");
    scratch.write(&file, state.to_string());
}

#[test]
fn the_last_and_every_kth_stay_and_the_bytes_freed_are_true() {
    let scratch = trainer_run([5, 10, 15, 20, 100]);
    let size = || -> u64 {
        let files = scratch.files("run").into_iter();
        files
            .map(|it| scratch.read(&format!("run/{it}")).len() as u64)
            .sum()
    };
    let before = size();
    let flags = "--keep-last 2 --keep-every 10";
    let plan = scratch.ok(&format!("prune run {flags} --json")).json();
    assert_eq!(prune(&scratch, flags), ["checkpoint-15", "checkpoint-5"]);
    assert_eq!(plan["bytes_freed"], before - size());
    let kept = ["checkpoint-10", "checkpoint-100", "checkpoint-20"];
    assert_eq!(names(&scratch, "run"), kept);
    scratch.refuses("prune run --keep-last 0 --yes", &["--keep-last"]);
    scratch.refuses("prune absent --keep-last 1 --yes", &["absent"]);
}

#[test]
fn only_complete_saves_count_and_one_in_writing_stays() {
    let scratch = trainer_run(1..=6);
    for step in [1, 2, 4, 6] {
        fs::remove_file(scratch.path(format!("run/checkpoint-{step}/trainer_state.json"))).unwrap();
    }
    set_age(&scratch, "run", 120);
    set_age(&scratch, "run/checkpoint-2", 5);
    assert_eq!(prune(&scratch, "--keep-last 2"), ["checkpoint-1"]);
    for step in [3, 5] {
        scratch.write(&format!("run/checkpoint-{step}/optimizer.pt"), "cut");
    }
    scratch.refuses("prune run --keep-last 1 --yes", &["no complete save"]);
}

#[test]
fn a_job_that_went_back_keeps_its_new_save_and_weights_push_out_no_optimizer() {
    let scratch = trainer_run(1..=3);
    set_age(&scratch, "run", 30);
    set_age(&scratch, "run/checkpoint-2", 1);
    assert_eq!(prune(&scratch, "--keep-last 1"), ["checkpoint-1"]);

    let scratch = trainer_run([1, 2]);
    for step in [3, 4] {
        let weights = scratch.path(format!("run/checkpoint-{step}/model.safetensors"));
        copy(&corpus(TRAINER).join("model.safetensors"), &weights);
    }
    assert_eq!(prune(&scratch, "--keep-last 1"), ["checkpoint-1"]);
}

#[test]
fn what_a_tracker_or_the_trainers_record_names_stays() {
    let scratch = run_of(
        "zero/stage2-tags/input/global_step2",
        "global_step{}",
        1..=5,
    );
    scratch.write("run/latest", "\u{feff}global_step2\r\n");
    scratch.write("run/best_checkpointed_iteration.txt", "3");
    assert_eq!(
        prune(&scratch, "--keep-last 1"),
        ["global_step4", "global_step1"]
    );

    let scratch = trainer_run(1..=3);
    write_state(&scratch, 3, 1.0, Some("/elsewhere/out/checkpoint-1"));
    assert_eq!(prune(&scratch, "--keep-last 1"), ["checkpoint-2"]);
}

#[test]
fn the_best_is_kept_only_in_a_known_direction() {
    let scene = || {
        let scratch = trainer_run(1..=4);
        for (step, loss) in [(1, 3.0), (2, 1.0), (3, 2.0), (4, 2.5)] {
            write_state(&scratch, step, loss, None);
        }
        scratch
    };
    let line = "prune run --keep-last 1 --yes --keep-best";
    scene().refuses(&format!("{line} eval_loss"), &["--keep-best eval_loss:min"]);
    scene().refuses(&format!("{line} bleu:max"), &["bleu", "eval_loss"]);
    let best = |metric| prune(&scene(), &format!("--keep-last 1 --keep-best {metric}"));
    assert_eq!(best("loss:min"), ["checkpoint-3", "checkpoint-1"]);
    assert_eq!(best("eval_loss:max"), ["checkpoint-3", "checkpoint-2"]);
}

#[test]
fn a_users_files_and_exports_stay_and_are_never_taken_for_the_save() {
    let scratch = trainer_run(1..=3);
    let theirs = [
        "checkpoint-1/README.md",
        "checkpoint-1/eval/results.json",
        "checkpoint-1/model/config.json",
        "checkpoint-1/model/model.safetensors",
        "checkpoint-1/model.gguf",
        "logs/train.log",
        "tokenizer.json",
    ];
    for name in theirs {
        scratch.write(&format!("run/{name}"), name);
    }
    assert_eq!(
        prune(&scratch, "--keep-last 1"),
        ["checkpoint-2", "checkpoint-1"]
    );
    let mut left = scratch.files("run");
    left.retain(|name| !name.starts_with("checkpoint-3") && !name.ends_with("pruned.json"));
    assert_eq!(left, theirs);

    let scratch = run_of(
        "zero/trainer-stage3-w2/input/checkpoint-2",
        "checkpoint-{}",
        [2, 4],
    );
    scratch.ok("zero-to-fp32 run/checkpoint-2 run/checkpoint-2");
    assert_eq!(prune(&scratch, "--keep-last 1"), ["checkpoint-2"]);
    scratch.ok("diff run/checkpoint-2 run/checkpoint-4");
    assert!(scratch.path("run/checkpoint-2/config.json").exists());
    assert!(!scratch.path("run/checkpoint-2/global_step2").exists());
}

#[test]
fn experiments_and_named_saves_are_no_series() {
    let scratch = Scratch::empty();
    for name in [
        "lr1e-4-epoch3",
        "lr3e-4-epoch4",
        "final",
        "best",
        "17",
        "18",
    ] {
        copy(&corpus(TRAINER), &scratch.path("run").join(name));
    }
    assert!(prune(&scratch, "--keep-last 1").is_empty());

    let scratch = run_of(TRAINER, "epoch_{}", [1, 2]);
    for name in ["epoch_1_hf", "epoch_2_hf"] {
        copy(&corpus("hf/sharded/input"), &scratch.path("run").join(name));
    }
    assert_eq!(prune(&scratch, "--keep-last 1"), ["epoch_1"]);
}

#[test]
fn no_link_is_followed_and_none_is_broken() {
    let scratch = trainer_run(2..=7);
    copy(&corpus(TRAINER), &scratch.path("other/disk"));
    let link = |target: &str, name: &str| {
        let _ = fs::remove_file(scratch.path(name));
        symlink(target, scratch.path(name)).unwrap();
    };
    link("../other/disk", "run/checkpoint-1");
    link(
        "../../other/disk/optimizer.pt",
        "run/checkpoint-2/optimizer.pt",
    );
    link("../../other", "run/checkpoint-2/data");
    link("run/checkpoint-3", "chosen");
    // Through a link in another save.
    link(
        "../checkpoint-4/config.json",
        "run/checkpoint-5/config.json",
    );
    link(
        "../checkpoint-5/config.json",
        "run/checkpoint-7/config.json",
    );
    let other = scratch.snapshot("other");
    assert_eq!(
        prune(&scratch, "--keep-last 1"),
        ["checkpoint-6", "checkpoint-2"]
    );
    assert_eq!(scratch.snapshot("other"), other);
    assert_eq!(names(&scratch, "run/checkpoint-2"), ["data"]);
    scratch.ok("verify run/checkpoint-7");
}

#[test]
fn a_critic_in_its_own_root_goes_with_its_actor() {
    let tag = "zero/stage2-tags/input/global_step2";
    let scratch = run_of(tag, "_actor/global_step{}", 1..=3);
    copy(&scratch.path("run/_actor"), &scratch.path("run/_critic"));
    scratch.write("run/_actor/latest", "global_step3");
    scratch.write("run/_critic/latest", "global_step2");
    assert_eq!(prune(&scratch, "--keep-last 1"), ["global_step1"]);
    for role in ["run/_actor", "run/_critic"] {
        assert_eq!(
            names(&scratch, role),
            ["global_step2", "global_step3", "latest"]
        );
    }
}

#[rustfmt::skip]
const WITH_OPTIMIZER: &[(&str, &str)] = &[
    (TRAINER, "checkpoint-{}"),
    ("trainers/trainer-fsdp/input/checkpoint-1", "checkpoint-{}"),
    ("trainers/trl-lora/input/checkpoint-2", "checkpoint-{}"),
    ("trainers/colossalai-booster/input/epoch-1_step-2", "epoch-1_step-{}"),
    ("trainers/torchtitan-rank-files/input/checkpoint/step-1", "step-{}"),
    ("zero/stage2-tags/input/global_step2", "global_step{}"),
    ("zero/stage3-bf16-w3-lora/input/global_step2", "global_step{}"),
    ("zero/trainer-stage3-w2/input/checkpoint-2", "checkpoint-{}"),
    ("zero/lightning-stage2-w2/input/epoch=1-step=4.ckpt", "epoch=1-step={}.ckpt"),
    ("torch/lightning/input/epoch=1-step=4.ckpt", "epoch=1-step={}.ckpt"),
    ("fsdp/verl-run/input/global_step_9", "global_step_{}"),
    ("mindspore/mindformers/input/run/iteration_00000009", "iteration_0000000{}"),
];

#[test]
fn each_layout_is_stripped_to_the_same_weights_and_then_deleted_whole() {
    for (save, name) in WITH_OPTIMIZER {
        let scratch = run_of(save, name, [1, 2]);
        let [old, new] = ["1", "2"].map(|number| name.replace("{}", number));
        assert_eq!(
            prune(&scratch, "--keep-last 1 --strip-optimizer"),
            [&*old],
            "{save}"
        );
        scratch.ok(&format!("diff run/{old} run/{new}"));
        scratch.ok(&format!("diff run run/{new} --tag {old}"));
        scratch.exits(2, &format!("latest run/{old}"), &["only its weights"]);
        scratch.exits(2, &format!("latest run --tag {old}"), &["only its weights"]);
        assert_eq!(prune(&scratch, "--keep-last 1"), [old], "{save}");
        assert_eq!(names(&scratch, "run"), [new], "{save}");
    }
}

#[test]
fn a_damaged_save_is_not_stripped_and_the_others_are() {
    let scratch = run_of(
        "zero/stage2-tags/input/global_step2",
        "global_step{}",
        1..=3,
    );
    scratch.ok("convert run/global_step1 weights.safetensors");
    let weights = scratch.read("weights.safetensors");
    let last = &weights[weights.len() - 16..];
    for name in scratch.files("run/global_step1") {
        let name = format!("run/global_step1/{name}");
        let mut bytes = scratch.read(&name);
        if let Some(at) = bytes.windows(16).position(|window| window == last) {
            bytes[at] ^= 1;
            scratch.write(&name, bytes);
        }
    }
    let before = scratch.snapshot("run/global_step1");
    let line = "prune run --keep-last 1 --strip-optimizer --yes";
    scratch.exits(2, line, &["global_step1", "not stripped"]);
    assert_eq!(scratch.snapshot("run/global_step1"), before);
    assert!(
        scratch
            .path("run/global_step2/stripped.safetensors")
            .exists()
    );
}

#[test]
fn a_step_that_a_job_saves_anew_is_no_longer_stripped() {
    let scratch = trainer_run([1, 2]);
    set_age(&scratch, "run", 10);
    prune(&scratch, "--keep-last 1 --strip-optimizer");
    copy(&corpus(TRAINER), &scratch.path("run/checkpoint-1"));
    scratch.ok("latest run/checkpoint-1");
}

#[test]
fn a_journal_leads_nowhere_but_into_the_run() {
    let scratch = trainer_run([1]);
    scratch.write("precious", "");
    let file = |path| json!({"path": path, "bytes": 0, "modified": 0, "bytes_after": 0});
    let entry = json!({
        "save": "checkpoint-0", "keeps_weights": false, "has_export": false, "leaves_marker": false,
        "metrics": [], "folders": [], "files": [file("checkpoint-0/gone"), file("../precious")],
    });
    scratch.write("run/.reslice-pruning.json", json!([entry]).to_string());
    scratch.refuses("prune run --keep-last 1 --yes", &["leaves the folder"]);
}

#[test]
fn megatrons_stripped_weights_still_convert_to_the_same_model() {
    let dist = "megatron/optimizer-dp-reshardable/input/iter_0000003";
    // Rank files record their iteration, so the later save is no copy of them.
    for save in [dist, "megatron/optimizer-tp2-dp2/input/iter_0000003"] {
        let scratch = run_of(dist, "iter_000000{}", [9]);
        scratch.write(
            "run/iter_0000009/optimizer",
            "so that it lacks nothing of the older",
        );
        let old = "iter_0000003";
        copy(&corpus(save), &scratch.path("run").join(old));
        scratch.ok(&format!("convert run/{old} before"));
        assert_eq!(prune(&scratch, "--keep-last 1 --strip-optimizer"), [old]);
        scratch.ok("convert run after --step 3");
        assert_eq!(scratch.snapshot("after"), scratch.snapshot("before"));
        assert_eq!(prune(&scratch, "--keep-last 1"), [old]);
        assert_eq!(names(&scratch, "run"), ["iter_0000009"]);
    }
}

#[test]
fn rank_files_are_written_again_without_their_optimizer() {
    let scratch = run_of("mindspore/trained-adam/input", "", [0]);
    copy(&scratch.path("run"), &scratch.path("original"));
    let stripped = prune(&scratch, "--keep-last 1 --strip-optimizer");
    assert!(!stripped.is_empty());
    for tag in stripped {
        let tensors = |flags: &str| {
            let found = scratch.ok(&format!("inspect {flags} --tag {tag} --json"));
            found.json()["tensors"].as_array().unwrap().len()
        };
        assert!(tensors("run --state all") < tensors("original --state all"));
        assert_eq!(
            tensors("run --state model"),
            tensors("original --state model")
        );
        scratch.exits(2, &format!("latest run --tag {tag}"), &["only its weights"]);
    }
}

#[test]
fn colossalais_ranks_are_stripped_and_deleted_together() {
    let scratch = run_of("colossalai/1d-tp2-pp2-fused/input", "", [0]);
    let ranks = scratch.files("run");
    for name in &ranks {
        let (_, rest) = name.split_once('-').unwrap();
        let later = format!("run/epoch99-{rest}");
        // The one-byte integer that follows the key `epoch` and its place in the pickle's memo.
        let mut bytes = scratch.read(&format!("run/{name}"));
        let at = bytes.windows(6).position(|it| it == b"epochq").unwrap();
        assert_eq!(bytes[at + 7], b'K');
        bytes[at + 8] = 99;
        scratch.write(&later, bytes);
        scratch.drop_crcs(&later);
    }
    assert_eq!(prune(&scratch, "--keep-last 1 --strip-optimizer").len(), 1);
    assert_eq!(prune(&scratch, "--keep-last 1").len(), 1);
    assert_eq!(scratch.files("run").len(), ranks.len());
}

#[test]
fn a_save_with_torchtitans_average_stays_whole() {
    let save = "trainers/torchtitan-run/input/checkpoint/step-1";
    let scratch = run_of(save, "step-{}", [1, 2]);
    assert!(prune(&scratch, "--keep-last 1 --strip-optimizer").is_empty());
    assert_eq!(prune(&scratch, "--keep-last 1"), ["step-1"]);
}

#[test]
fn each_fold_of_lightning_keeps_its_own_last_save() {
    let scratch = Scratch::empty();
    let save = fs::read(corpus("torch/lightning/input/epoch=1-step=4.ckpt")).unwrap();
    for name in ["0-epoch=0-step=1", "0-epoch=1-step=2", "1-epoch=2-step=3"] {
        scratch.write(&format!("run/fold={name}.ckpt"), &save);
    }
    assert_eq!(
        prune(&scratch, "--keep-last 1"),
        ["fold=0-epoch=0-step=1.ckpt"]
    );
}

#[test]
fn exports_stay_beside_saves_that_have_no_optimizer_either() {
    let scratch = trainer_run([1, 2]);
    for step in [1, 2] {
        for name in ["optimizer.pt", "scheduler.pt", "rng_state.pth"] {
            fs::remove_file(scratch.path(format!("run/checkpoint-{step}/{name}"))).unwrap();
        }
        scratch.ok(&format!("convert run/checkpoint-{step} run/step-{step}"));
    }
    set_age(&scratch, "run", 120);
    assert_eq!(prune(&scratch, "--keep-last 1"), ["checkpoint-1"]);
}

#[test]
fn a_stripped_save_of_lightning_and_deepspeed_keeps_its_hyper_parameters() {
    let save = "zero/lightning-stage2-w2/input/epoch=1-step=4.ckpt";
    let scratch = run_of(save, "epoch=1-step={}.ckpt", [1, 2]);
    assert_eq!(prune(&scratch, "--keep-last 1 --strip-optimizer").len(), 1);
    scratch.ok("convert run/epoch=1-step=1.ckpt out.ckpt --to lightning");
    let text = String::from_utf8_lossy(&scratch.read("out.ckpt")).into_owned();
    assert!(text.contains("hyper_parameters") && text.contains("tiny"));
}
