//! What may be written where, and that the bytes do not depend on how the work is done.

mod support;

use std::fs;

use support::{Scratch, copy, corpus};

const ZERO: &str = "zero/stage3-bf16-w4";

#[test]
fn an_existing_target_needs_force_but_an_empty_folder_does_not() {
    let scratch = Scratch::of(ZERO);
    fs::create_dir(scratch.path("model")).unwrap();
    scratch.ok("convert input model");
    scratch.refuses("convert input model", &["model", "--force"]);
    scratch.ok("convert input m.safetensors");
    scratch.refuses(
        "convert input m.safetensors --dtype bf16",
        &["m.safetensors", "--force"],
    );
    scratch.ok("convert input m.safetensors --dtype bf16 --force");
    assert_eq!(
        scratch.digests("m.safetensors"),
        scratch.expected("bf16.json")
    );
}

#[test]
fn force_removes_stale_shards_and_keeps_the_users_files() {
    let scratch = Scratch::of(ZERO);
    scratch.ok("convert input model --max-shard-size 300");
    scratch.write("model/notes.txt", "mine");
    scratch.write("model/embeddings.pt", "mine too");
    scratch.ok("convert input model --force");
    let names: Vec<_> = scratch
        .snapshot("model")
        .into_keys()
        .map(|path| path.display().to_string())
        .collect();
    assert_eq!(names, ["embeddings.pt", "model.safetensors", "notes.txt"]);
}

#[test]
fn force_keeps_the_checkpoints_that_lie_in_other_folders() {
    let scratch = Scratch::of(ZERO);
    copy(&scratch.path("input"), &scratch.path("home/runs/first"));
    copy(
        &corpus("dcp/fsdp2-adam/input"),
        &scratch.path("home/runs/second"),
    );
    let before = scratch.snapshot("home/runs");
    scratch.ok("convert input home --force");
    assert_eq!(scratch.snapshot("home/runs"), before);
}

#[test]
fn force_counts_the_saves_of_every_suffix() {
    let scratch = Scratch::of(ZERO);
    for name in ["epoch1-tp0-pp0_ema.pt", "epoch1-tp0-pp0_best.pt"] {
        scratch.write(&format!("run/{name}"), "weights");
    }
    scratch.refuses("convert input run --force", &["2 saves"]);
}

#[test]
fn no_force_rewrites_the_sources_config() {
    let scratch = Scratch::of("fsdp/verl-run");
    let line = "convert input input/global_step_10/actor/huggingface --dtype bf16 --force";
    scratch.refuses(line, &["source", "config.json"]);
}

#[test]
fn zero_to_fp32_removes_no_checkpoint_of_another_kind() {
    let scratch = Scratch::of(ZERO);
    copy(&scratch.path("input"), &scratch.path("other"));
    scratch.write_tensors("other/model.safetensors", &[("w", &[1], &[1.0])]);
    let before = scratch.snapshot("other");
    scratch.refuses("zero-to-fp32 input other", &["other/model.safetensors"]);
    fs::rename(
        scratch.path("other/model.safetensors"),
        scratch.path("other/pytorch_model.bin"),
    )
    .unwrap();
    scratch.ok("zero-to-fp32 input other --safe-serialization");
    fs::rename(
        scratch.path("other/pytorch_model.bin"),
        scratch.path("other/model.safetensors"),
    )
    .unwrap();
    assert_eq!(scratch.snapshot("other"), before);
}

#[test]
fn workers_leave_no_file_of_an_earlier_checkpoint_among_theirs() {
    let scratch = Scratch::of("zero/stage2-tags");
    scratch.ok("convert input model --step 2");
    scratch.ok("convert input whole --step 10 --max-shard-size 600");
    let job = "convert input model --step 10 --max-shard-size 600";
    for share in ["--part 0/2", "--skip-existing"] {
        scratch.refuses(
            &format!("{job} {share}"),
            &["model/model.safetensors", "--force"],
        );
    }
    for share in ["--part 0/2", "--part 1/2"] {
        scratch.ok(&format!("{job} {share} --force"));
    }
    assert_eq!(scratch.snapshot("model"), scratch.snapshot("whole"));
}

#[test]
fn workers_do_not_turn_a_tracker_back() {
    let scratch = Scratch::of("zero/stage2-tags");
    scratch.ok("reshard input new --world-size 2");
    for share in ["--part 0/1", "--rank 0", "--skip-existing"] {
        scratch.refuses(
            &format!("reshard input new --world-size 2 --step 2 {share}"),
            &["step 10", "later"],
        );
    }
}

#[test]
fn ranks_of_two_steps_get_no_marker() {
    let scratch = Scratch::of("dcp/find-newest");
    scratch.ok("reshard input new --world-size 2 --step 9");
    let job = "reshard input new --world-size 2 --step 10 --force --json --rank";
    for rank in [1, 0] {
        assert_eq!(
            scratch.ok(&format!("{job} {rank}")).json()["complete"],
            rank == 0
        );
        assert_eq!(scratch.path("new/.metadata").exists(), rank == 0);
    }
    scratch.ok("diff input new --step 10");
}

#[test]
fn no_option_is_ignored_in_silence() {
    let scratch = Scratch::of(ZERO);
    let flags = [
        "--strategy",
        "--max-shard-size",
        "--name",
        "--wrap",
        "--assets",
    ];
    scratch.exits(
        0,
        &format!("convert input m.pt {} 1", flags.join(" 1 ")),
        &flags,
    );
    scratch.refuses("convert input out --suffix 1_2", &["--suffix"]);
    scratch.refuses("convert m.pt out --stage 1", &["--stage"]);
    scratch.refuses(
        "convert m.pt out --source-file 0=other.pt",
        &["--source-file"],
    );
    scratch.ok("convert m.pt alone --source-file 0=m.pt");
    scratch.refuses("convert m.pt --per-file --step 2", &["--step", "--match"]);
    scratch.refuses(
        "zero-to-fp32 --input input --max_shard_size 1GB",
        &["--max_shard_size"],
    );
    scratch.refuses("stats input --include nothing", &["no tensor"]);
}

#[test]
fn no_force_writes_over_a_source() {
    let scratch = Scratch::of(ZERO);
    scratch.ok("convert input model");
    std::os::unix::fs::symlink("model", scratch.path("link")).unwrap();
    scratch.write("names.json", "{}");
    for line in [
        "convert input input/latest --to torch",
        "convert input names.json --name-map names.json --to torch",
        "convert model model",
        "convert model link",
        "convert model/model.safetensors model",
        "convert model model/model.safetensors",
        "convert input .",
        "reshard input input --world-size 2",
        "reshard input input --world-size 2 --part 0/2",
        "convert input input/global_step2/zero_pp_rank_3_mp_rank_00_model_states.pt",
        "convert model --per-file --to safetensors",
    ] {
        scratch.refuses(&format!("{line} --force"), &["source"]);
    }
}

#[test]
fn an_export_inside_the_run_can_be_made_again() {
    for case in ["zero/trainer-stage3-w2", "hf/trainer", "dcp/fsdp2-adam"] {
        let scratch = Scratch::of(case);
        let save = scratch.ok("latest input").stdout.trim().to_owned();
        for target in ["export", "export.safetensors", "export.pt"] {
            scratch.ok(&format!("convert {save} {save}/{target}"));
            scratch.ok(&format!(
                "convert {save} {save}/{target} --force --dtype bf16"
            ));
            scratch.ok(&format!("diff {save} {save}/{target} --dtype bf16"));
        }
    }
}

#[test]
fn no_force_writes_over_a_later_step_or_a_whole_run() {
    let scratch = Scratch::of("zero/stage2-tags");
    scratch.ok("reshard input new --world-size 3");
    scratch.refuses(
        "reshard input new --world-size 3 --step 2 --force",
        &["step 10", "later"],
    );
    scratch.ok("reshard input new --world-size 1 --force");
    copy(&scratch.path("input"), &scratch.path("other"));
    scratch.refuses("reshard input other --world-size 3 --force", &["2 saves"]);
}

#[test]
fn bytes_do_not_depend_on_threads_blocks_or_mapping() {
    for (case, job) in [
        (ZERO, "convert input {}.pt --dtype bf16"),
        (ZERO, "reshard input {} --world-size 3 --zero-stage 2"),
        ("dcp/fsdp2-adam", "reshard input {} --world-size 3"),
        ("dcp/megatron-gpt", "convert input {}.safetensors"),
    ] {
        let scratch = Scratch::of(case);
        let run = |name: &str, flags: &str| {
            scratch.ok(&format!(
                "{} {flags}",
                job.replace("{}", &format!("{name}/out"))
            ));
            scratch.snapshot(name)
        };
        let usual = run("usual", "");
        for (index, flags) in [
            "--threads 1",
            "--threads 7 --block-size 13",
            "--no-mmap --block-size 1000",
            "--reads 16",
        ]
        .iter()
        .enumerate()
        {
            assert_eq!(run(&index.to_string(), flags), usual, "{job} {flags}");
        }
    }
}

#[test]
fn shares_add_up_to_the_whole_and_the_last_worker_writes_the_marker() {
    for (case, job, marker) in [
        (ZERO, "reshard input {} --world-size 3", "latest"),
        (
            ZERO,
            "convert input {} --max-shard-size 300",
            "model.safetensors.index.json",
        ),
        (
            "dcp/fsdp2-adam",
            "reshard input {} --world-size 3",
            ".metadata",
        ),
    ] {
        let scratch = Scratch::of(case);
        scratch.ok(&job.replace("{}", "whole"));
        let by_rank = ["--rank 1", "--rank 0", "--rank 2"];
        for (folder, flags) in [
            ("parts", ["--part 2/3", "--part 0/3", "--part 1/3"]),
            ("ranks", by_rank),
        ] {
            if flags == by_rank && job.starts_with("convert") {
                continue;
            }
            for flag in flags {
                assert!(!scratch.path(folder).join(marker).exists(), "{job} {flag}");
                let report = scratch
                    .ok(&format!("{} {flag} --json", job.replace("{}", folder)))
                    .json();
                assert_eq!(report["complete"], flag == flags[2], "{job} {flag}");
            }
            assert_eq!(scratch.snapshot(folder), scratch.snapshot("whole"), "{job}");
        }
    }
}

#[test]
fn workers_must_agree_on_the_save() {
    let scratch = Scratch::of("zero/stage2-tags");
    scratch.refuses(
        "reshard input new --world-size 2 --part 0/2",
        &["--step", "--tag global_step10"],
    );
    scratch.refuses(
        "reshard input new --world-size 2 --step 2 --rank 2",
        &["rank", "2"],
    );
}

#[test]
fn skip_existing_takes_up_its_own_job_and_no_other() {
    let scratch = Scratch::of("zero/stage2-tags");
    let job = |rest: &str| format!("convert input {rest} --max-shard-size 600 --json");
    scratch.ok(&job("whole --step 10"));
    let first = scratch.ok(&job("model --step 10 --part 0/2")).json();
    scratch.refuses(
        &job("model --step 2 --skip-existing"),
        &["not what this job writes"],
    );
    let rest = scratch.ok(&job("model --step 10 --skip-existing")).json();
    assert_eq!(
        rest["skipped"].as_array().map(Vec::len),
        first["files"].as_array().map(Vec::len)
    );
    assert_eq!(scratch.snapshot("model"), scratch.snapshot("whole"));
}

#[test]
fn a_folder_with_shares_of_two_steps_gets_no_marker() {
    let scratch = Scratch::of("zero/stage2-tags");
    scratch.ok("convert input model --max-shard-size 600 --step 2");
    let report = scratch
        .ok("convert input model --max-shard-size 600 --step 10 --part 0/2 --force --json")
        .json();
    assert_eq!(report["complete"], false);
    assert!(!scratch.path("model/model.safetensors.index.json").exists());
}

#[test]
fn zero_to_fp32_takes_both_scripts_arguments_and_overwrites() {
    let scratch = Scratch::of("zero/stage3-bf16-w3-lora");
    scratch.ok("zero-to-fp32 input out --max_shard_size 300B");
    assert!(scratch.path("out/pytorch_model.bin.index.json").exists());
    scratch.ok("zero-to-fp32 input out --safe_serialization -t global_step2");
    assert_eq!(
        scratch.digests("out/model.safetensors"),
        scratch.expected("fp32.json")
    );
    scratch.ok("zero-to-fp32 input out --safe_serialization --exclude_frozen_parameters");
    assert!(scratch.digests("out/model.safetensors").len() < scratch.expected("fp32.json").len());
    for flags in ["--max_shard_size 300", "", "--max_shard_size 500"] {
        scratch.ok(&format!("zero-to-fp32 input input {flags}"));
        let whole = scratch.path("input/pytorch_model.bin");
        let index = scratch.path("input/pytorch_model.bin.index.json");
        assert_eq!(
            (whole.exists(), index.exists()),
            (flags.is_empty(), !flags.is_empty())
        );
        scratch.ok("verify input");
    }

    let scratch = Scratch::of("zero/lightning-stage2-w2");
    for line in [
        "zero-to-fp32 --input input/epoch=1-step=4.ckpt",
        "zero-to-fp32 --input input/epoch=1-step=4.ckpt/checkpoint",
    ] {
        scratch.ok(line);
        scratch.ok("diff input input/epoch=1-step=4.ckpt/converted.ckpt --dtype fp32");
    }
    scratch.ok("convert input/epoch=1-step=4.ckpt --force");
    scratch.ok("diff input input/epoch=1-step=4.ckpt/converted.ckpt");
}

#[test]
fn a_plan_writes_nothing_and_says_what_would_be_written() {
    let scratch = Scratch::of(ZERO);
    let before = scratch.snapshot("");
    let plan = scratch.ok("plan input new --world-size 2 --json").json();
    assert_eq!(scratch.snapshot(""), before);
    assert_eq!(
        scratch.ok("reshard input new --world-size 2 --json").json()["files"],
        plan["files"]
    );
    assert_eq!(
        scratch.ok("plan input --to zero --json").json()["format"],
        "zero"
    );
    assert!(
        scratch
            .ok("plan input --explain blocks.1.down.weight")
            .stdout
            .contains("on rank 3")
    );
}

#[test]
fn mistyped_words_get_a_suggestion() {
    let scratch = Scratch::of(ZERO);
    scratch.refuses("convert input out --dtpye bf16", &["--dtype"]);
    scratch.refuses(
        "convert input out --to safetensor",
        &["similar", "safetensors"],
    );
    scratch.refuses(
        "convert input out --rules megatron-to-hg",
        &["megatron-to-hf"],
    );
    scratch.refuses(
        "convert input out --include blocks.1.down.wieght",
        &["blocks.1.down.weight", "empty"],
    );
    scratch.refuses(
        "plan input --explain blocks.1.down.wieght",
        &["did you mean blocks.1.down.weight"],
    );
}

#[test]
fn names_from_a_file_reach_no_terminal_unescaped() {
    let scratch = Scratch::empty();
    let name = "a\u{1b}[2J\u{9b}\u{202e}\nb";
    scratch.write_tensors(
        "m.safetensors",
        &[(name, &[1], &[f32::NAN]), ("b", &[1], &[0.0])],
    );
    for line in [
        "inspect m.safetensors",
        "stats m.safetensors",
        "inspect m.safetensors --json",
    ] {
        let outcome = scratch.run(line);
        assert!(outcome.stdout.contains("[2J"), "{line}");
        assert!(
            !(outcome.stdout + &outcome.stderr).contains(['\u{1b}', '\u{9b}', '\u{202e}']),
            "{line}"
        );
    }
    assert_eq!(
        scratch.ok("inspect m.safetensors --json").json()["tensors"][0]["name"],
        name
    );
}

#[test]
fn every_command_has_examples_completions_and_a_man_page() {
    let scratch = Scratch::empty();
    scratch.ok("man pages");
    let completions = scratch.ok("completions bash").stdout;
    assert!(completions.contains("fp32 bf16 fp16"));
    assert!(
        String::from_utf8_lossy(&scratch.read("pages/reslice-strategy-show.1"))
            .contains(".SH EXAMPLES")
    );
    for command in
        "inspect convert reshard plan latest verify diff stats watch strategy zero-to-fp32"
            .split(' ')
    {
        assert!(
            scratch
                .ok(&format!("{command} --help"))
                .stdout
                .contains(&format!("\n  reslice {command} ")),
            "{command}"
        );
        assert!(
            completions.contains(command)
                && scratch.path(format!("pages/reslice-{command}.1")).exists(),
            "{command}"
        );
    }
}

#[test]
fn a_tensor_larger_than_the_memory_limit_converts() {
    const LEN: u64 = 256 << 20;
    let scratch = Scratch::empty();
    let header = format!(r#"{{"w":{{"dtype":"U8","shape":[{LEN}],"data_offsets":[0,{LEN}]}}}}"#);
    scratch.write(
        "large",
        [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
    );
    let file = fs::File::options()
        .write(true)
        .open(scratch.path("large"))
        .unwrap();
    file.set_len(8 + header.len() as u64 + LEN).unwrap();
    let line = format!(
        "ulimit -d 65536 && '{}' convert large large.pt --threads 2 --no-sync",
        support::BINARY
    );
    let outcome = support::outcome(
        std::process::Command::new("sh")
            .args(["-c", &line])
            .current_dir(scratch.path("")),
    );
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    assert!(fs::metadata(scratch.path("large.pt")).unwrap().len() > LEN);
}

#[test]
fn a_name_meant_for_a_file_does_not_become_a_folder() {
    let scratch = Scratch::of(ZERO);
    scratch.refuses("convert input m.safetensor", &["did you mean .safetensors"]);
    scratch.refuses("convert input m.onnx", &["--to hf"]);
    scratch.ok("convert input m.onnx --to hf");
}

#[test]
fn weights_named_like_a_tokenizer_are_not_carried_as_one() {
    let scratch = Scratch::empty();
    scratch.write_tensors("run/best.model", &[("w", &[1], &[1.0])]);
    scratch.write("run/spiece.model", "pieces");
    scratch.ok("convert run/best.model out");
    assert!(scratch.path("out/spiece.model").exists() && !scratch.path("out/best.model").exists());
}

#[test]
fn a_report_lists_each_loss_whole_and_the_most_important_first() {
    let scratch = Scratch::of("zero/lightning-stage2-w2");
    let flags = "input out --to dcp --world-size 2 --json";
    let planned = scratch.ok(&format!("plan {flags}")).json();
    let report = scratch.ok(&format!("reshard {flags}")).json();
    assert_eq!(report["losses"], planned["losses"]);

    let losses = report["losses"].as_array().unwrap();
    let place = |kind: &str| losses.iter().position(|loss| loss["kind"] == kind).unwrap();
    assert!(place("data_position") < place("values"));
    let values = &losses[place("values")];
    let names = values["names"].as_array().unwrap();
    assert!(names.contains(&"hyper_parameters".into()));
    assert!(!names.contains(&"param_shapes".into()));
    let warnings = report["warnings"].as_array().unwrap();
    for loss in losses {
        assert!(warnings.contains(&loss["message"]));
    }
}
