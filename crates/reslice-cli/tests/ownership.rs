//! `watch`, `--skip-existing` and workers take a file for their own only if that is proven.

mod support;

use std::fs;
use std::process::Stdio;

use support::{Scratch, copy};

const INDEX: &str = "model.safetensors.index.json";
const RECORDS: &str = ".reslice-records";
/// What `-v` says of each file that no record vouches for.
const COMPARING: &str = "comparing every byte";

/// A model of four tensors, which differs from its kin only in the last element of each.
fn write_model(scratch: &Scratch, folder: &str, last: f32) {
    let mut values = vec![0.5; 1024];
    values[1023] = last;
    let tensors = ["a.weight", "b.weight", "c.weight", "d.weight"]
        .map(|name| (name, &[64, 16][..], &values[..]));
    scratch.write_tensors(&format!("{folder}/model.safetensors"), &tensors);
}

fn two_models() -> Scratch {
    let scratch = Scratch::empty();
    write_model(&scratch, "first", 1.0);
    write_model(&scratch, "second", 2.0);
    scratch
}

/// One shard for each tensor.
fn sharded(source: &str, flags: &str) -> String {
    format!("convert {source} out --max-shard-size 5000 {flags}")
}

fn remove(scratch: &Scratch, folder: &str) {
    fs::remove_dir_all(scratch.path(folder)).expect("a folder");
}

fn flip(scratch: &Scratch, file: &str, offset: usize) {
    let mut bytes = scratch.read(file);
    bytes[offset] ^= 0xFF;
    scratch.write(file, bytes);
}

#[test]
fn skip_existing_sees_a_change_in_one_element() {
    for has_records in [true, false] {
        let scratch = two_models();
        scratch.ok(&sharded("first", "--skip-existing"));
        if !has_records {
            remove(&scratch, RECORDS);
        }
        scratch.refuses(
            &sharded("second", "--skip-existing"),
            &["not what this job writes", "--force"],
        );
        scratch.ok(&sharded("second", "--skip-existing --force"));
        scratch.ok("diff second out");
    }
}

#[test]
fn a_record_spares_the_comparison_until_source_options_or_file_change() {
    let scratch = two_models();
    let job = "convert first out.pt --skip-existing -v --json";
    scratch.ok(job);
    let again = scratch.ok(&format!("{job} --threads 1"));
    assert_eq!(again.json()["skipped"], serde_json::json!([""]));
    assert!(!again.stderr.contains(COMPARING), "{}", again.stderr);

    remove(&scratch, RECORDS);
    assert_eq!(
        scratch.exits(0, job, &[COMPARING]).json()["skipped"],
        serde_json::json!([""])
    );
    assert!(!scratch.ok(job).stderr.contains(COMPARING));

    scratch.refuses(
        &format!("{job} --rename ^a=e"),
        &["not what this job writes"],
    );
    write_model(&scratch, "first", 3.0);
    scratch.refuses(job, &["not what this job writes"]);
    scratch.ok(&format!("{job} --force"));
    flip(&scratch, "out.pt", 3000);
    scratch.refuses(job, &["not what this job writes"]);
}

#[test]
fn the_comparison_covers_checksums_whatever_the_blocks() {
    let scratch = two_models();
    scratch.ok("convert first out.pt");
    let job = "convert first out.pt --skip-existing --threads 5 --block-size 100";
    scratch.ok(job);
    // Each entry of the central directory has a CRC-32 at its byte 16.
    let bytes = scratch.read("out.pt");
    let entries: Vec<_> = (0..bytes.len() - 4)
        .filter(|&at| bytes[at..].starts_with(b"PK\x01\x02"))
        .collect();
    assert!(entries.len() > 4);
    for entry in entries {
        scratch.write("out.pt", &bytes);
        flip(&scratch, "out.pt", entry + 16);
        scratch.refuses(job, &["not what this job writes"]);
    }
}

#[test]
fn a_record_covers_the_ranks_beside_the_file_that_was_named() {
    let scratch = Scratch::empty();
    let layout = r#"{"w": {"dev_matrix": [2], "tensor_map": [0]}}"#;
    scratch.write(
        "s.json",
        format!(r#"{{"parallel_strategy_item": {{}}, "parallel_layout_item": {layout}}}"#),
    );
    for rank in 0..2 {
        scratch.write_tensors(
            &format!("run/rank_{rank}/net.safetensors"),
            &[("w", &[1], &[1.0])],
        );
    }
    let job = "convert run/rank_0/net.safetensors m.safetensors --strategy s.json --skip-existing";
    scratch.ok(job);
    scratch.write_tensors("run/rank_1/net.safetensors", &[("w", &[1], &[2.0])]);
    scratch.refuses(job, &["not what this job writes"]);
}

#[test]
fn per_file_converts_a_changed_file_again_and_no_other() {
    let scratch = two_models();
    copy(
        &scratch.path("first/model.safetensors"),
        &scratch.path("files/a.safetensors"),
    );
    copy(
        &scratch.path("first/model.safetensors"),
        &scratch.path("files/b.safetensors"),
    );
    let job = "convert files out --per-file --to mindspore --skip-existing --json";
    scratch.ok(job);
    copy(
        &scratch.path("second/model.safetensors"),
        &scratch.path("files/b.safetensors"),
    );
    scratch.refuses(job, &["b.ckpt", "--force"]);
    assert_eq!(
        scratch.ok(&format!("{job} --force")).json()["skipped"],
        serde_json::json!(["a.ckpt"])
    );
    scratch.ok("diff second out/b.ckpt");
}

#[test]
fn parts_of_two_models_get_no_index() {
    let scratch = two_models();
    scratch.ok(&sharded("first", "--part 0/2"));
    assert_eq!(
        scratch.ok(&sharded("second", "--part 1/2 --json")).json()["complete"],
        false
    );
    assert!(!scratch.path("out").join(INDEX).exists());

    let last = scratch.ok(&sharded("second", "--part 0/2 --force --json -v"));
    assert_eq!(last.json()["complete"], true);
    assert!(!last.stderr.contains(COMPARING), "{}", last.stderr);
    scratch.ok("diff second out");
}

#[test]
fn an_index_that_was_left_behind_does_not_pass_for_the_workers() {
    let scratch = two_models();
    scratch.ok(&sharded("first", ""));
    for shard in scratch.files("out").iter().filter(|name| *name != INDEX) {
        fs::remove_file(scratch.path("out").join(shard)).unwrap();
    }
    let index = scratch.read(&format!("out/{INDEX}"));
    scratch.write(&format!("out/{INDEX}"), "{}");
    scratch.refuses(&sharded("first", "--part 0/2"), &[INDEX, "--force"]);
    scratch.write(&format!("out/{INDEX}"), index);
    scratch.ok(&sharded("first", "--part 0/2"));
    scratch.ok(&sharded("second", "--part 1/2"));
    assert!(!scratch.path("out").join(INDEX).exists());
}

#[test]
fn ranks_of_a_copy_of_the_source_are_proven_by_their_bytes() {
    let scratch = Scratch::of("dcp/fsdp2-adam");
    copy(&scratch.path("input"), &scratch.path("elsewhere/input"));
    scratch.ok("reshard input whole --world-size 2");
    scratch.ok("reshard input out --world-size 2 --rank 0");
    scratch.exits(
        0,
        "reshard elsewhere/input out --world-size 2 --rank 1 -v",
        &[COMPARING],
    );
    assert_eq!(scratch.snapshot("out"), scratch.snapshot("whole"));
}

#[test]
fn two_jobs_at_once_never_leave_an_index_over_two_models() {
    let scratch = two_models();
    for round in 0..20 {
        if round % 2 == 1 {
            remove(&scratch, "out");
        }
        let start = |source| {
            let line = sharded(source, "--skip-existing --force --no-sync -q");
            scratch
                .command(line.split(' '))
                .stderr(Stdio::null())
                .spawn()
                .unwrap()
        };
        let succeeded = ["first", "second"]
            .map(start)
            .map(|mut job| job.wait().unwrap().success());
        if scratch.path("out").join(INDEX).exists() {
            let is_whole = |source| scratch.run(&format!("diff {source} out")).status == Some(0);
            assert!(is_whole("first") || is_whole("second"), "round {round}");
        } else {
            assert_ne!(succeeded, [true, true], "round {round}");
        }
    }
}

#[test]
fn watch_spares_a_model_of_the_same_size() {
    let scratch = two_models();
    write_model(&scratch, "run/checkpoint-5", 5.0);
    for target in ["first", "second/model.safetensors"] {
        scratch.refuses(&format!("watch run {target} --once"), &[target, "--force"]);
        scratch.ok(&format!("watch run {target} --once --force"));
        scratch.ok(&format!("diff run {target}"));
    }
}

#[test]
fn watch_spares_another_runs_export() {
    for target in ["best.safetensors", "best", "out/{step}.safetensors"] {
        let scratch = Scratch::empty();
        write_model(&scratch, "first/checkpoint-5", 1.0);
        write_model(&scratch, "second/checkpoint-5", 2.0);
        scratch.ok(&format!("watch first {target} --once"));
        scratch.refuses(&format!("watch second {target} --once"), &["--force"]);
        scratch.ok(&format!("watch second {target} --once --force"));
        scratch.ok(&format!("diff second {}", target.replace("{step}", "5")));
        scratch.refuses(&format!("watch first {target} --once"), &["--force"]);
    }
}

#[test]
fn a_restarted_watch_replaces_its_export_of_a_save_that_is_gone() {
    for (target, file) in [
        ("best.safetensors", "best.safetensors"),
        ("best", "best/model.safetensors"),
    ] {
        let scratch = Scratch::empty();
        let job = format!("watch run {target} --once");
        let rotate = |old: u8, new: u8| {
            remove(&scratch, &format!("run/checkpoint-{old}"));
            write_model(&scratch, &format!("run/checkpoint-{new}"), new.into());
        };
        write_model(&scratch, "run/checkpoint-5", 5.0);
        scratch.ok(&job);
        rotate(5, 6);
        scratch.refuses(
            &format!("{job} --dtype bf16"),
            &["these options", "--force"],
        );
        scratch.ok(&job);
        scratch.ok(&format!("diff run {target}"));
        assert_eq!(scratch.files(RECORDS).len(), 1);

        rotate(6, 2);
        scratch.refuses(&job, &["later save", "--force"]);
        rotate(2, 7);
        flip(&scratch, file, 3000);
        scratch.refuses(&job, &[file, "--force"]);
    }
}

#[test]
fn a_restarted_watch_reads_no_finished_export() {
    let scratch = Scratch::empty();
    for step in 1..4u8 {
        write_model(&scratch, &format!("run/checkpoint-{step}"), step.into());
    }
    let job = "watch run out/{step} --once --json -v";
    assert_eq!(scratch.ok(job).stdout.lines().count(), 3);
    assert_eq!(
        scratch.files("out"),
        [1, 2, 3].map(|step| format!("{step}/model.safetensors"))
    );
    let before = (scratch.snapshot("out"), scratch.snapshot(RECORDS));
    let again = scratch.ok(job);
    assert_eq!(again.stdout, "");
    assert!(!again.stderr.contains(COMPARING), "{}", again.stderr);
    assert_eq!((scratch.snapshot("out"), scratch.snapshot(RECORDS)), before);

    // Version 0.1.0 kept no records.
    remove(&scratch, RECORDS);
    assert_eq!(scratch.exits(0, job, &[COMPARING]).stdout, "");
    assert!(!scratch.ok(job).stderr.contains(COMPARING));
}

#[test]
fn watch_keeps_a_config_that_was_added_to_its_export_and_replaces_none_of_the_users() {
    let scratch = Scratch::empty();
    write_model(&scratch, "run/checkpoint-5", 5.0);
    scratch.ok("watch run best --once");
    scratch.write("best/config.json", "{}");
    write_model(&scratch, "run/checkpoint-6", 6.0);
    scratch.ok("watch run best --once");
    assert_eq!(scratch.read("best/config.json"), b"{}");

    write_model(&scratch, "run/checkpoint-7", 7.0);
    scratch.write("run/checkpoint-7/config.json", r#"{"model_type": "toy"}"#);
    scratch.refuses("watch run best --once", &["best/config.json", "--force"]);
}

#[test]
fn new_weights_do_not_go_under_the_config_of_the_old() {
    let scratch = two_models();
    scratch.ok("convert first out");
    scratch.write("out/config.json", r#"{"model_type": "toy"}"#);
    scratch.ok("convert first out --skip-existing");
    for flags in ["", "--skip-existing", "--part 0/2 --max-shard-size 5000"] {
        scratch.refuses(
            &format!("convert second out --force {flags}"),
            &["out/config.json", "--assets out"],
        );
    }
    scratch.ok("convert second out --force --assets out");
    scratch.ok("diff second out");
}

#[test]
fn a_place_where_no_record_can_be_kept_costs_only_time() {
    let scratch = two_models();
    scratch.write(RECORDS, "a file");
    scratch.ok(&sharded("first", "--part 0/2"));
    scratch.ok(&sharded("first", "--part 1/2"));
    scratch.ok("diff first out");
}

#[test]
fn a_folder_with_nothing_but_records_is_empty() {
    let scratch = two_models();
    scratch.ok("convert first exports/m.safetensors --skip-existing");
    fs::remove_file(scratch.path("exports/m.safetensors")).unwrap();
    assert!(scratch.path("exports").join(RECORDS).exists());
    scratch.ok("convert second exports");
    scratch.ok("diff second exports");
}

#[test]
fn records_outlast_the_export_in_a_folder_that_cannot_be_moved() {
    let scratch = Scratch::empty();
    fs::create_dir(scratch.path("here")).unwrap();
    for step in 1..4u8 {
        write_model(&scratch, &format!("run/checkpoint-{step}"), step.into());
        let mut watch = scratch.command("watch ../run . --once".split(' '));
        let outcome = support::outcome(watch.current_dir(scratch.path("here")));
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
        scratch.ok("diff run here");
        remove(&scratch, "run");
    }
    assert!(!scratch.path(RECORDS).exists());
}
