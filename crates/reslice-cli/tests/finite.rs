//! `stats --first-bad`, `latest --finite`, and what `prune` keeps of a run that broke.

mod support;

use std::fs;

use serde_json::json;
use support::{Scratch, copy};

const NAN: f32 = f32::NAN;
const INF: f32 = f32::INFINITY;

fn weights_of(step: u64) -> String {
    format!("run/checkpoint-{step}/model.safetensors")
}

fn save(scratch: &Scratch, step: u64, value: f32) {
    let values = [1.0, 2.0, 3.0, 4.0, value, value];
    scratch.write_tensors(
        &weights_of(step),
        &[("bias", &[1], &[0.5]), ("w", &[2, 3], &values)],
    );
}

/// Steps 1 to `count`, with NaNs from `first_bad` on.
fn run_of(count: u64, first_bad: u64) -> Scratch {
    let scratch = Scratch::empty();
    for step in 1..=count {
        save(&scratch, step, if step < first_bad { 0.0 } else { NAN });
    }
    scratch
}

fn cut_short(scratch: &Scratch, file: &str) {
    let bytes = scratch.read(file);
    scratch.write(file, &bytes[..bytes.len() - 4]);
}

#[test]
fn the_first_bad_save_is_found_wherever_it_lies() {
    for first_bad in 1..=12 {
        let scratch = run_of(12, first_bad);
        let line = "stats run --first-bad --json --block-size 8";
        let stats = scratch.exits(1, line, &[]).json();
        let search = &stats["search"];
        assert_eq!(stats["path"], format!("run/checkpoint-{first_bad}"));
        assert_eq!(search["step"], first_bad);
        let before = (first_bad > 1).then(|| first_bad - 1);
        assert_eq!(search["last_good_step"], json!(before));
        assert!(search["saves_read"].as_u64().unwrap() <= 5, "{search}");
        let bad = &stats["tensors"][1];
        assert_eq!((&bad["nan"], &bad["first_at"]), (&json!(2), &json!([1, 1])));
    }
}

#[test]
fn a_sound_run_costs_one_save_and_an_absent_one_is_no_answer() {
    let scratch = run_of(12, 13);
    let shown = scratch.ok("stats run --first-bad").stdout;
    assert!(shown.contains("run/checkpoint-12, is finite"), "{shown}");
    assert!(shown.contains("1 of 12 saves"), "{shown}");
    scratch.refuses("stats nowhere --first-bad", &["nowhere"]);
    scratch.refuses("stats run --first-bad --include typo", &["no tensor"]);
}

#[test]
fn a_step_ends_the_search_of_a_run_that_was_rolled_back() {
    let scratch = run_of(5, 3);
    save(&scratch, 6, 0.0);
    let stats = scratch.exits(1, "stats run --first-bad --step 5 --json", &[]);
    assert_eq!(stats.json()["search"]["step"], 3);
}

#[test]
fn the_search_goes_around_saves_that_cannot_be_read() {
    let scratch = run_of(9, 5);
    for step in [4, 5, 9] {
        cut_short(&scratch, &weights_of(step));
    }
    let passed = [4, 5, 9].map(|step| format!("passed over run/checkpoint-{step}"));
    let passed = passed.each_ref().map(String::as_str);
    let stats = scratch.exits(1, "stats run --first-bad --json", &passed);
    let search = &stats.json()["search"];
    assert_eq!(
        (&search["step"], &search["last_good_step"]),
        (&json!(6), &json!(3))
    );

    let scratch = run_of(1, 1);
    cut_short(&scratch, &weights_of(1));
    scratch.refuses("stats run --first-bad", &["no complete save"]);
}

#[test]
fn the_search_starts_from_a_save_that_its_trainer_has_finished() {
    let scratch = Scratch::of("trainers/nemo-unfinished");
    let stats = scratch.exits(0, "stats input --first-bad --json", &["not finished"]);
    assert_eq!(
        stats.json()["path"],
        scratch.ok("latest input").stdout.trim()
    );
}

#[test]
fn a_bad_moment_is_traced_to_its_rank_and_does_not_condemn_the_weights() {
    let scratch = Scratch::of("zero/stage2-tags");
    let explained = scratch.ok("inspect input --state optimizer --include *.exp_avg --json");
    let tensors = explained.json()["tensors"].as_array().unwrap().clone();
    // Rank 1 holds the end of the last parameter.
    let name = tensors.last().unwrap()["name"].as_str().unwrap();
    scratch.ok(&format!(
        "convert input one.safetensors --state optimizer --include {name}"
    ));
    let one = scratch.read("one.safetensors");
    let file = "input/global_step10/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt";
    let mut bytes = scratch.read(file);
    let at = bytes
        .windows(8)
        .position(|it| it == &one[one.len() - 8..])
        .unwrap();
    bytes[at + 4..at + 8].copy_from_slice(&INF.to_le_bytes());
    scratch.write(file, bytes);

    let shown = scratch.exits(1, "stats input --first-bad", &[]).stdout;
    let row = shown.lines().last().unwrap();
    assert!(
        shown.starts_with("first bad   input/global_step10\nlast good   input/global_step2\n"),
        "{shown}"
    );
    assert!(row.starts_with(name) && row.ends_with("rank 1"), "{shown}");
    scratch.ok("stats input --first-bad --state model");
    assert_eq!(
        scratch.ok("latest input --finite").stdout,
        "input/global_step10\n"
    );
}

#[test]
fn an_old_save_without_its_optimizer_is_judged_by_its_weights() {
    let scratch = Scratch::of("hf/trainer");
    for step in [9, 10] {
        let file = format!("input/checkpoint-{step}/model.safetensors");
        let mut bytes = scratch.read(&file);
        let end = bytes.len();
        bytes[end - 4..].fill(0xFF);
        scratch.write(&file, bytes);
    }
    fs::remove_file(scratch.path("input/checkpoint-9/optimizer.pt")).unwrap();
    let stats = scratch.exits(1, "stats input --first-bad --json", &[]);
    assert_eq!(stats.json()["search"]["step"], 9);
}

#[test]
fn latest_passes_over_bad_saves_and_names_them() {
    let scratch = run_of(5, 4);
    scratch.write("run/latest_checkpointed_iteration.txt", "4");
    assert_eq!(scratch.ok("latest run").stdout, "run/checkpoint-4\n");
    let passed = [
        "passed over run/checkpoint-4: w holds 2 NaN",
        "passed over run/checkpoint-5",
    ];
    let found = scratch.exits(0, "latest run --finite", &passed);
    assert_eq!(found.stdout, "run/checkpoint-3\n");
    let latest = scratch.ok("latest run --finite --json").json();
    assert_eq!(latest["warnings"].as_array().unwrap().len(), 2);
    scratch.refuses("latest run --finite --step 5", &["w holds 2 NaN"]);
    assert_eq!(
        scratch.ok("latest run --finite --exclude w").stdout,
        "run/checkpoint-4\n"
    );
}

#[test]
fn a_run_of_bad_saves_is_no_fresh_run() {
    let scratch = run_of(3, 1);
    let refusal = scratch.refuses(
        "latest run --finite",
        &["no complete save with finite weights"],
    );
    assert_eq!(refusal.stdout, "");
    scratch.exits(1, "latest new --finite", &[]);
}

#[test]
fn a_save_that_cannot_be_judged_is_neither_taken_nor_passed_over() {
    let scratch = Scratch::of("mindspore/mp4-to-mp2");
    scratch.refuses("latest input --finite", &["cannot tell", "--strategy"]);
    scratch.refuses("stats input --first-bad", &["--strategy"]);

    let scratch = run_of(1, 2);
    scratch.write("run/checkpoint-2/state.bin2", "unknown");
    scratch.write("run/latest_checkpointed_iteration.txt", "2");
    scratch.ok("latest run --trust-tracker");
    scratch.refuses("latest run --trust-tracker --finite", &["cannot tell"]);
}

#[test]
fn a_mask_is_no_fault_but_a_weight_with_an_infinity_is() {
    let cases: [(&str, [f32; 4], bool); 7] = [
        ("attn.bias", [0.0, -INF, 0.0, 0.0], true),
        ("alibi_mask", [0.0, -INF, -0.5, 0.0], true),
        ("observer.min_val", [INF; 4], true),
        ("attn.mask", [0.0, -INF, NAN, 0.0], false),
        ("attn.mask", [0.0, -INF, INF, 0.0], false),
        ("attn.weight", [0.5, -INF, 0.0, 0.0], false),
        ("mask_head.weight", [-INF; 4], false),
    ];
    for (name, values, is_sound) in cases {
        let scratch = Scratch::empty();
        scratch.write_tensors(&weights_of(1), &[(name, &[2, 2], &values)]);
        let (search, latest) = if is_sound { (0, 0) } else { (1, 2) };
        let stats = scratch.exits(search, "stats run --first-bad --json", &[]);
        assert_eq!(stats.json()["tensors"][0]["inf_on_purpose"], is_sound);
        scratch.exits(latest, "latest run --finite", &[name]);
        scratch.exits(1, "stats run", &[name]);
    }
}

#[test]
fn a_nan_beyond_the_small_tensors_that_are_read_first_is_found() {
    let scratch = Scratch::empty();
    let mut large = vec![1.0; 5 << 20];
    let shape = [large.len() as u64];
    let write = |step, large: &[f32], small| {
        let tensors = [("large", &shape[..], large), ("small", &[1], &[small])];
        scratch.write_tensors(&weights_of(step), &tensors);
    };
    large[4_500_000] = NAN;
    write(1, &large, 0.0);
    write(2, &large, NAN);
    copy(&scratch.path("run/checkpoint-2"), &scratch.path("only"));
    let words = ["checkpoint-2: small holds", "checkpoint-1: large holds"];
    scratch.exits(2, "latest run --finite", &words);
    let stats = scratch
        .exits(1, "stats only --first-bad --json", &[])
        .json();
    assert_eq!(stats["tensors"][0]["first_at"], json!([4_500_000]));
}

#[test]
fn prune_keeps_the_last_save_before_the_nans() {
    for (first_bad, kept) in [(4, &[3, 6][..]), (7, &[6]), (1, &[6])] {
        let scratch = run_of(6, first_bad);
        scratch.ok("prune run --keep-last 1 --yes");
        let is_left = |step: &u64| scratch.path(weights_of(*step)).exists();
        assert_eq!(Vec::from_iter((1..=6).filter(is_left)), kept);
    }
}
