//! `latest`, and `watch`, which asks the same of a run again and again.

mod support;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};

use serde_json::json;
use support::{HANG, Scratch, copy, corpus, outcome};

const STEPS: &str = "dcp/find-newest";

#[test]
fn a_damaged_run_is_never_taken_for_a_fresh_one() {
    let scratch = Scratch::of(STEPS);
    fs::create_dir_all(scratch.path("fresh/logs")).unwrap();
    for root in ["absent", "fresh"] {
        assert_eq!(
            scratch.exits(1, &format!("latest {root}"), &[root]).stdout,
            ""
        );
    }
    copy(
        &scratch.path("input/checkpoints/global_step_25"),
        &scratch.path("unfinished/global_step_25"),
    );
    fs::create_dir_all(scratch.path("begun/checkpoints/step_5")).unwrap();
    scratch.write("tracked/latest_checkpointed_iteration.txt", "5");
    scratch.write("tagged/latest", "global_step5");
    scratch.write("cut/epoch=0-step=5.ckpt", "PK");
    for root in ["unfinished", "begun", "tracked", "tagged", "cut"] {
        assert_eq!(
            scratch.exits(2, &format!("latest {root}"), &[root]).stdout,
            ""
        );
        scratch.exits(2, &format!("latest {root} --all"), &[root]);
    }
}

#[test]
fn an_unset_variable_or_a_broken_link_is_no_fresh_run() {
    let scratch = Scratch::of(STEPS);
    assert_eq!(
        outcome(&mut scratch.command(["latest", ""])).status,
        Some(2)
    );
    symlink("unmounted/disk", scratch.path("disk")).unwrap();
    for line in ["latest disk", "latest disk/run", "latest disk/run --all"] {
        scratch.exits(2, line, &["disk is a link"]);
    }
    scratch.write("lone/ckpt_100.pt", "");
    scratch.exits(2, "latest lone", &["ckpt_100.pt"]);
    symlink("input", scratch.path("a\tb")).unwrap();
    assert_eq!(
        outcome(&mut scratch.command(["latest", "a\tb"])).status,
        Some(2)
    );
}

#[test]
fn each_field_is_printed_alone() {
    let scratch = Scratch::of(STEPS);
    let printed = ["path", "root", "step", "tag"].map(|field| {
        scratch
            .exits(
                0,
                &format!("latest input --print {field}"),
                &["global_step_25"],
            )
            .stdout
    });
    assert_eq!(
        printed,
        [
            "input/checkpoints/global_step_10\n",
            "input/checkpoints\n",
            "10\n",
            "global_step_10\n"
        ]
    );
    let all = scratch.ok("latest input --all --json").json();
    let rows: Vec<_> = all
        .as_array()
        .unwrap()
        .iter()
        .map(|save| [&save["step"], &save["complete"]])
        .collect();
    assert_eq!(
        json!(rows),
        json!([[25, false], [10, true], [9, true], [0, true]])
    );
}

#[test]
fn a_tracker_wins_as_editors_save_it() {
    let scratch = Scratch::of(STEPS);
    let utf16: Vec<u8> = "\u{feff}9\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for text in [
        b"9".as_slice(),
        b"\xEF\xBB\xBF9\r\n",
        b"  0009 \n\n",
        &utf16,
    ] {
        scratch.write("input/latest_checkpointed_iteration.txt", text);
        assert_eq!(
            scratch
                .exits(0, "latest input --print step", &["newer"])
                .stdout,
            "9\n"
        );
    }
}

#[test]
fn resuming_asks_for_what_the_older_save_has() {
    for (extra, hint) in [
        ("trainer_state.json", "trainer_state.json"),
        ("critic/weights.npz", "critic"),
    ] {
        let scratch = Scratch::of("fsdp/verl-run");
        scratch.write(&format!("input/global_step_9/{extra}"), "1");
        assert_eq!(
            scratch
                .exits(0, "latest input --print step", &[hint])
                .stdout,
            "9\n"
        );
        assert_eq!(scratch.ok("inspect input --json").json()["step"], 10);
    }
    let scratch = Scratch::of("dcp/fsdp2-adam");
    copy(&scratch.path("input"), &scratch.path("run/step-1"));
    scratch.ok("convert input run/step-2 --to dcp --wrap model");
    assert_eq!(
        scratch
            .exits(0, "latest run --print step", &["no optimizer state"])
            .stdout,
        "1\n"
    );
}

#[test]
fn require_and_trust_tracker_change_what_is_complete() {
    let scratch = Scratch::of(STEPS);
    scratch.write("input/checkpoints/global_step_9/loader/state.json", "{}");
    for glob in ["loader", "*.json"] {
        assert_eq!(
            scratch
                .exits(
                    0,
                    &format!("latest input --require {glob} --print step"),
                    &[glob]
                )
                .stdout,
            "9\n"
        );
    }
    scratch.write("input/checkpoints/global_step_30/store.omni", "?");
    scratch.write("input/checkpoints/latest_checkpointed_iteration.txt", "30");
    assert_eq!(scratch.ok("latest input --print step").stdout, "10\n");
    assert_eq!(
        scratch
            .ok("latest input --print step --trust-tracker")
            .stdout,
        "30\n"
    );
    scratch.write("input/checkpoints/latest_checkpointed_iteration.txt", "25");
    assert_eq!(
        scratch
            .ok("latest input --print step --trust-tracker")
            .stdout,
        "10\n"
    );
}

#[test]
fn a_trainer_resumes_from_its_step_folder_and_exports_its_final_weights() {
    let scratch = Scratch::of("zero/trainer-stage3-w2");
    scratch.write_tensors("input/model.safetensors", &[("w", &[1], &[1.0])]);
    assert_eq!(scratch.ok("latest input").stdout, "input/checkpoint-2\n");
    assert_eq!(scratch.ok("inspect input --json").json()["format"], "hf");
    assert_eq!(
        scratch.ok("inspect input --step 2 --json").json()["format"],
        "zero"
    );
}

#[test]
fn lightnings_last_counts_by_the_step_in_it() {
    let scratch = Scratch::of("zero/lightning-stage2-w2");
    copy(
        &scratch.path("input/epoch=1-step=4.ckpt"),
        &scratch.path("input/last.ckpt"),
    );
    assert_eq!(scratch.ok("latest input").stdout, "input/last.ckpt\n");
    copy(
        &scratch.path("input/last.ckpt"),
        &scratch.path("input/epoch=2-step=6.ckpt"),
    );
    assert_eq!(
        scratch.ok("latest input").stdout,
        "input/epoch=2-step=6.ckpt\n"
    );
}

#[test]
fn watch_converts_each_complete_save_once() {
    let scratch = Scratch::of(STEPS);
    assert_eq!(
        scratch
            .ok("watch input out/{step}.safetensors --once --every 5 --json")
            .stdout
            .lines()
            .count(),
        2
    );
    assert_eq!(
        scratch
            .ok("watch input out/{step}.safetensors --once --json")
            .json()["step"],
        9
    );
    assert_eq!(scratch.snapshot("out").len(), 3);
    for step in [0, 9, 10] {
        assert_eq!(
            scratch.digests(format!("out/{step}.safetensors")),
            scratch.expected(&format!("step{step}.json"))
        );
    }
    assert_eq!(
        scratch
            .ok("watch input newest.safetensors --once --json")
            .json()["step"],
        10
    );
    assert_eq!(
        scratch
            .ok("watch input newest.safetensors --once --json")
            .stdout,
        ""
    );
    scratch.exits(
        2,
        "watch input none/{step} --once --include nothing",
        &["3 conversions failed"],
    );
}

#[test]
fn watch_replaces_its_own_export_and_no_other_model() {
    let scratch = Scratch::of(STEPS);
    scratch.ok("convert input ours --step 9");
    scratch.exits(
        0,
        "watch input ours --once",
        &["passed over", "global_step_25"],
    );
    assert_eq!(
        scratch.digests("ours/model.safetensors"),
        scratch.expected("step10.json")
    );
    scratch.write_tensors("theirs/model.safetensors", &[("w", &[1], &[1.0])]);
    scratch.refuses("watch input theirs --once", &["--force"]);
    scratch.ok("watch input theirs --once --force");
    scratch.exits(0, "watch absent out --once", &["absent does not exist"]);
}

/// A running `watch run out/{step}`, which is killed if a test fails.
struct Watcher {
    child: Child,
    events: Receiver<String>,
}

impl Watcher {
    fn start(scratch: &Scratch) -> Self {
        let mut command = scratch.command("watch run out/{step} --interval 0.05 --json".split(' '));
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .expect("run");
        let lines = BufReader::new(child.stdout.take().expect("a pipe")).lines();
        let (sender, events) = mpsc::channel();
        std::thread::spawn(move || {
            lines
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Self { child, events }
    }

    fn next_event(&self) -> serde_json::Value {
        serde_json::from_str(&self.events.recv_timeout(HANG).expect("no event came")).expect("JSON")
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn add_to_run(scratch: &Scratch, step: u64) {
    let save = scratch.path(format!("input/checkpoints/global_step_{step}"));
    fs::create_dir_all(scratch.path("run")).expect("a folder");
    fs::rename(save, scratch.path(format!("run/step-{step}"))).expect("rename");
}

#[test]
fn watch_follows_a_run_outlives_a_failure_and_stops_on_sigterm() {
    let scratch = Scratch::of(STEPS);
    scratch.write("out/0", "a file where the folder should go");
    let mut watcher = Watcher::start(&scratch);
    for (step, expected) in [(0, "failed"), (9, "converted"), (10, "converted")] {
        add_to_run(&scratch, step);
        let event = watcher.next_event();
        assert_eq!(event["event"], expected, "{event}");
        fs::rename(
            scratch.path(format!("run/step-{step}")),
            scratch.path(format!("gone-{step}")),
        )
        .unwrap();
    }
    // SAFETY: the id is that of our own child, which has not been waited for.
    let sent = unsafe { libc::kill(watcher.child.id() as i32, libc::SIGTERM) };
    assert_eq!(sent, 0);
    assert_eq!(watcher.child.wait().unwrap().code(), Some(0));
    assert_eq!(
        scratch.digests("out/10/model.safetensors"),
        scratch.expected("step10.json")
    );
}

#[test]
fn watch_takes_a_save_that_a_rename_completes() {
    let scratch = Scratch::of(STEPS);
    let [unfinished, finished] =
        [".metadata.tmp", ".metadata"].map(|name| scratch.path("run/step-0").join(name));
    add_to_run(&scratch, 0);
    add_to_run(&scratch, 9);
    fs::rename(&finished, &unfinished).unwrap();
    let watcher = Watcher::start(&scratch);
    // Saves are taken oldest first, so by now step 0 has been found incomplete.
    assert_eq!(watcher.next_event()["step"], 9);
    fs::rename(&unfinished, &finished).unwrap();
    add_to_run(&scratch, 10);
    assert_eq!(watcher.next_event()["step"], 0);
    assert_eq!(
        scratch.digests("out/0/model.safetensors"),
        scratch.expected("step0.json")
    );
}

#[test]
fn a_tag_tracker_may_name_a_step_folder() {
    let scratch = Scratch::of(STEPS);
    scratch.write("input/checkpoints/latest", "global_step_9");
    scratch.write_tensors(
        "input/checkpoints/model.safetensors",
        &[("w", &[1], &[1.0])],
    );
    assert_eq!(
        scratch
            .exits(0, "latest input/checkpoints --print step", &["newer"])
            .stdout,
        "9\n"
    );
    assert_eq!(
        scratch
            .ok("inspect input/checkpoints --step 10 --json")
            .json()["step"],
        10
    );
    assert_eq!(
        scratch.ok("inspect input/checkpoints --json").json()["format"],
        "hf"
    );
}

#[test]
fn an_export_among_untracked_tags_hides_none_of_them() {
    let scratch = Scratch::of("zero/stage2-tags");
    fs::remove_file(scratch.path("input/latest")).unwrap();
    scratch.write_tensors(
        "input/checkpoint-1/model.safetensors",
        &[("w", &[1], &[1.0])],
    );
    assert_eq!(scratch.ok("latest input").stdout, "input/global_step10\n");
    assert_eq!(
        scratch.ok("inspect input --tag global_step2 --json").json()["format"],
        "zero"
    );
}

#[test]
fn a_folders_own_weights_win_over_a_save_kept_aside_in_it() {
    let scratch = Scratch::of("zero/stage2-tags");
    copy(
        &scratch.path("input/global_step2"),
        &scratch.path("model/backup"),
    );
    scratch.write_tensors("model/model.safetensors", &[("w", &[1], &[1.0])]);
    assert_eq!(scratch.ok("inspect model --json").json()["format"], "hf");
    assert_eq!(
        scratch.ok("inspect model --tag backup --json").json()["format"],
        "zero"
    );
    assert_eq!(scratch.ok("latest model").stdout, "model/backup\n");
    scratch.refuses(
        "convert input model --force",
        &["model/backup", "of its own"],
    );
}

#[test]
fn what_a_crash_left_is_not_the_save_to_compare_with() {
    let scratch = Scratch::of("dcp/fsdp2-adam");
    copy(&scratch.path("input"), &scratch.path("run/step-1"));
    fs::create_dir(scratch.path("run/step-2")).unwrap();
    scratch.ok("convert input run/step-3 --to dcp --wrap model");
    assert_eq!(
        scratch
            .exits(0, "latest run --print step", &["no optimizer state"])
            .stdout,
        "1\n"
    );
}

#[test]
fn a_trainers_own_files_must_be_whole_beside_deepspeeds() {
    for name in ["trainer_state.json", "scheduler.pt"] {
        let scratch = Scratch::of("zero/trainer-stage3-w2");
        let file = format!("input/checkpoint-2/{name}");
        scratch.write(&file, &scratch.read(&file)[..100]);
        scratch.exits(2, "latest input", &[name]);
        scratch.exits(1, "verify input", &[name]);
        scratch.ok("convert input model");
    }
    let scratch = Scratch::of("zero/trainer-stage3-w2");
    fs::remove_file(scratch.path("input/checkpoint-2/trainer_state.json")).unwrap();
    scratch.exits(2, "latest input", &["trainer_state.json"]);
    // `save_model` writes a tag and the arguments, and no state.
    fs::rename(scratch.path("input/checkpoint-2"), scratch.path("final")).unwrap();
    scratch.ok("verify final");
}

#[test]
fn lightnings_folders_count_without_a_step_in_their_name() {
    let scratch = Scratch::of("zero/lightning-stage2-w2");
    fs::rename(
        scratch.path("input/epoch=1-step=4.ckpt"),
        scratch.path("input/epoch=1-loss=0.2.ckpt"),
    )
    .unwrap();
    fs::create_dir(scratch.path("input/last.ckpt")).unwrap();
    assert_eq!(
        scratch.exits(0, "latest input", &["last.ckpt"]).stdout,
        "input/epoch=1-loss=0.2.ckpt\n"
    );
}

#[test]
fn watch_spares_a_checkpoint_in_subfolders_and_another_runs_export() {
    let scratch = Scratch::of(STEPS);
    copy(
        &corpus("mindspore/mp4-to-mp2/input"),
        &scratch.path("ranks"),
    );
    scratch.refuses("watch input ranks --once", &["--force"]);
    scratch.ok("convert input out/10.safetensors --step 9");
    scratch.exits(
        2,
        "watch input out/{step}.safetensors --once",
        &["10.safetensors", "--force"],
    );
    assert_eq!(
        scratch.digests("out/10.safetensors"),
        scratch.expected("step9.json")
    );
}

#[test]
fn watch_can_export_among_the_saves() {
    let scratch = Scratch::of(STEPS);
    scratch.ok("watch input input/checkpoints/{step} --once");
    assert_eq!(
        scratch.digests("input/checkpoints/9/model.safetensors"),
        scratch.expected("step9.json")
    );
    scratch.exits(
        0,
        "watch input input/checkpoints/global_step_{step} --once",
        &["taken for an export"],
    );
}
