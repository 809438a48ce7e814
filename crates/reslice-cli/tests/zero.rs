//! DeepSpeed saves through the binary. `tests/interop/test_zero.py` has real jobs resume from what it writes.

mod support;

use std::collections::BTreeMap;
use std::fs;

use support::{Scratch, copy};

/// Every tensor of `source`, the optimizer's too.
fn tensors(scratch: &Scratch, source: &str) -> BTreeMap<String, String> {
    scratch.ok(&format!(
        "convert {source} all.safetensors --state all --force --no-sync"
    ));
    scratch.digests("all.safetensors")
}

#[test]
fn a_chain_of_sizes_and_stages_keeps_every_tensor() {
    let any_stage = [(5, 1), (1, 3), (13, 2), (7, 3), (2, 3), (3, 2)];
    for (case, chain) in [
        ("stage3-bf16-w3-lora", &any_stage[..]),
        ("stage3-bf16-w3-odd-shapes", &any_stage),
        ("v0.8.3-stage2-fp16-w3", &any_stage),
        ("autotp-stage2-tp2-dp2", &any_stage[2..]),
        ("stage2-bf16-w3-elastic", &[(5, 1), (2, 2)]),
        ("moe-stage2-w4-ep2", &[(6, 1), (2, 2)]),
        ("pipeline-stage1-pp2-dp2", &[(3, 1), (1, 1)]),
    ] {
        let scratch = Scratch::of(&format!("zero/{case}"));
        let mut source = "input".to_owned();
        let expected = tensors(&scratch, &source);
        for (ranks, stage) in chain {
            let target = format!("w{ranks}-stage{stage}");
            scratch.ok(&format!(
                "reshard {source} {target} --world-size {ranks} --zero-stage {stage} --no-sync"
            ));
            assert_eq!(tensors(&scratch, &target), expected, "{case} {target}");
            source = target;
        }
    }
}

#[test]
fn universal_goes_back_to_zero_with_its_frozen_weights() {
    let scratch = Scratch::of("zero/stage3-bf16-w3-lora");
    scratch.exits(
        0,
        "convert input universal --to deepspeed-universal",
        &["restores no frozen weights"],
    );
    assert_eq!(
        scratch.read("universal/latest_universal"),
        b"global_step2_universal"
    );
    scratch.ok("reshard universal again --world-size 2");
    assert_eq!(scratch.read("again/latest"), b"global_step2");
    assert_eq!(tensors(&scratch, "again"), tensors(&scratch, "input"));

    fs::remove_file(scratch.path("universal/global_step2_universal/zero/blocks.1.gain/exp_avg.pt"))
        .unwrap();
    scratch.refuses(
        "reshard universal new --world-size 2",
        &["blocks.1.gain/exp_avg.pt"],
    );
}

#[test]
fn workers_write_the_same_files_as_one_process() {
    let scratch = Scratch::of("zero/stage3-bf16-w3-lora");
    scratch.ok("reshard input whole --world-size 2");
    scratch.ok("reshard input shared --world-size 2 --rank 1");
    assert!(
        scratch
            .files("shared")
            .iter()
            .all(|file| file.contains("zero_pp_rank_1_"))
    );
    scratch.ok("reshard input shared --world-size 2 --rank 0");
    assert_eq!(scratch.snapshot("shared"), scratch.snapshot("whole"));
}

#[test]
fn a_trainers_files_travel_and_each_rank_gets_a_random_state() {
    let scratch = Scratch::of("zero/trainer-stage3-w2");
    let old = |name: &str| scratch.read(&format!("input/checkpoint-2/{name}"));
    scratch.write("input/checkpoint-2/rng_state_1.pth", "rank 1");
    scratch.ok("reshard input/checkpoint-2 four --world-size 4");
    for name in [
        "trainer_state.json",
        "scheduler.pt",
        "config.json",
        "training_args.bin",
        "latest",
    ] {
        assert_eq!(scratch.read(&format!("four/{name}")), old(name));
    }
    for rank in 0..4 {
        assert_eq!(
            scratch.read(&format!("four/rng_state_{rank}.pth")),
            old(&format!("rng_state_{}.pth", rank % 2))
        );
    }
    scratch.exits(
        0,
        "reshard four one --world-size 1",
        &["from 4 to 1 samples", "gradient_accumulation_steps to 4"],
    );
    let random_states: Vec<_> = scratch
        .files("one")
        .into_iter()
        .filter(|file| file.starts_with("rng"))
        .collect();
    assert_eq!(random_states, ["rng_state.pth"]);
}

#[test]
fn the_files_of_a_root_with_many_tags_stay_behind() {
    let scratch = Scratch::of("zero/stage2-tags");
    scratch.write("input/train.log", "");
    scratch.write("input/global_step10/sampler.json", "{}");
    scratch.ok("reshard input new --world-size 1");
    assert!(
        scratch.path("new/global_step10/sampler.json").exists()
            && !scratch.path("new/train.log").exists()
    );
}

#[test]
fn the_warning_gives_the_settings_that_keep_the_global_batch() {
    let scratch = Scratch::of("zero/stage3-bf16-w4");
    scratch.exits(
        0,
        "reshard input a --world-size 2",
        &["from 4 to 2 samples", "gradient_accumulation_steps to 2"],
    );
    scratch.exits(
        0,
        "reshard input b --world-size 3",
        &["No setting shares a batch of 4 among 3 ranks"],
    );
    scratch.write(
        "ds.json",
        "\u{feff}{\"train_batch_size\": 4,\r\n\"zero_optimization\": {\"stage\": 1}}",
    );
    assert!(
        !scratch
            .ok("reshard input c --world-size 2 --ds-config ds.json")
            .stderr
            .contains("global batch")
    );
    assert!(
        scratch
            .path("c/global_step2/mp_rank_00_model_states.pt")
            .exists()
    );
    assert!(
        !scratch
            .ok("reshard input d --zero-stage 2")
            .stderr
            .contains("global batch")
    );
}

#[test]
fn tags_of_any_name_go_by_their_step() {
    let scratch = Scratch::of("zero/stage2-tags");
    copy(
        &scratch.path("input/global_step10"),
        &scratch.path("run/best"),
    );
    copy(
        &scratch.path("input/global_step2"),
        &scratch.path("run/warm"),
    );
    assert_eq!(scratch.ok("latest run --print tag").stdout.trim(), "best");
    scratch.ok("convert run early.safetensors --step 2");
    assert_eq!(
        scratch.digests("early.safetensors"),
        scratch.expected("model-step2.json")
    );
    scratch.write("run/latest", "warm\r\n");
    assert_eq!(scratch.ok("latest run --print tag").stdout.trim(), "warm");
}

#[test]
fn other_ranks_model_files_are_needed_only_to_resume() {
    let scratch = Scratch::of("zero/stage3-bf16-w4");
    fs::remove_file(scratch.path("input/global_step2/zero_pp_rank_2_mp_rank_00_model_states.pt"))
        .unwrap();
    scratch.ok("convert input model.safetensors");
    assert_eq!(
        scratch.digests("model.safetensors"),
        scratch.expected("model.json")
    );
    scratch.refuses(
        "latest input",
        &["zero_pp_rank_2_mp_rank_00_model_states.pt"],
    );
}

#[test]
fn an_absent_file_is_refused_whatever_is_selected() {
    for (case, file, pattern) in [
        (
            "stage3-bf16-w4",
            "bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt",
            "seen",
        ),
        (
            "moe-stage2-w4-ep2",
            "layer_0_expert_3_mp_rank_00_model_states.pt",
            "embed.weight",
        ),
        (
            "autotp-stage2-tp2-dp2",
            "mp_rank_01_model_states.pt",
            "model.norm.weight",
        ),
        (
            "pipeline-stage1-pp2-dp2",
            "layer_03-model_states.pt",
            "0.weight",
        ),
    ] {
        let scratch = Scratch::of(&format!("zero/{case}"));
        fs::remove_file(scratch.path("input/global_step2").join(file)).unwrap();
        scratch.refuses(
            &format!("convert input m.safetensors --include {pattern}"),
            &[file],
        );
    }
}

#[test]
fn what_no_job_could_resume_from_is_refused() {
    for (case, options, words) in [
        (
            "stage3-bf16-w4",
            "--world-size 2 --exclude *embed.weight.exp_avg",
            &["embed.weight", "exp_avg"][..],
        ),
        (
            "stage3-bf16-w4",
            "--world-size 2 --exclude embed.weight",
            &["head.weight", "no moments"],
        ),
        (
            "stage3-bf16-w4",
            "--world-size 2 --exclude optimizer.*",
            &["moments"],
        ),
        (
            "stage3-bf16-w4",
            "--world-size 2 --state model",
            &["--state all"],
        ),
        ("stage3-bf16-w4", "--world-size 70000", &["65536"]),
        ("stage3-bf16-w4", "--tp 2", &["--tp"]),
        ("stage2-bf16-w3-elastic", "--zero-stage 3", &["elastic"]),
        ("moe-stage2-w4-ep2", "--world-size 3", &["multiple of 2"]),
        ("moe-stage2-w4-ep2", "--zero-stage 3", &["MoE"]),
        ("pipeline-stage1-pp2-dp2", "--zero-stage 2", &["pipeline"]),
        (
            "autotp-stage2-tp2-dp2",
            "--world-size 1 --dtype fp16",
            &["unchanged"],
        ),
    ] {
        Scratch::of(&format!("zero/{case}"))
            .refuses(&format!("reshard input new {options}"), words);
    }
}

#[test]
fn round_robin_at_stage_1_is_refused_where_the_release_would_decide() {
    let scratch = Scratch::of("zero/v0.8.3-stage2-fp16-w3");
    let reshard = |source: &str, target: &str, stage: u8, round_robin: bool| {
        let zero = serde_json::json!({ "stage": stage, "round_robin_gradients": round_robin });
        scratch.write(
            "ds.json",
            serde_json::json!({ "zero_optimization": zero }).to_string(),
        );
        scratch
            .ok(&format!(
                "reshard {source} {target} --world-size 2 --ds-config ds.json --no-sync"
            ))
            .stderr
    };
    // A rank's file names the parameters that it holds a part of.
    let first_rank = |folder: &str| {
        let file = format!("{folder}/global_step2/zero_pp_rank_0_mp_rank_00_optim_states.pt");
        let text = String::from_utf8_lossy(&scratch.read(&file)).into_owned();
        scratch
            .expected("model.json")
            .into_keys()
            .filter(|name| text.contains(name))
            .collect::<Vec<_>>()
    };
    reshard("input", "plain", 1, false);
    assert!(!reshard("input", "dealt", 2, true).contains("0.13 or later"));
    assert_ne!(first_rank("dealt"), first_rank("plain"));
    scratch.refuses(
        "reshard dealt unclear --zero-stage 1",
        &["round_robin_gradients", "0.13 or later"],
    );
    reshard("dealt", "back", 1, false);
    assert_eq!(scratch.snapshot("back"), scratch.snapshot("plain"));
}

#[test]
fn a_first_save_that_was_only_begun_is_no_fresh_run() {
    let scratch = Scratch::empty();
    fs::create_dir_all(scratch.path("run/global_step5")).unwrap();
    scratch.refuses("latest run", &["global_step5"]);
    scratch.write("run/logs/train.log", "");
    scratch.write("run/global_step5/layer_00-model_states.pt", "");
    scratch.refuses("latest run", &["global_step5"]);
    scratch.write_tensors("run/model.safetensors", &[("w", &[1], &[1.0])]);
    scratch.ok("convert run m.safetensors");
}

#[test]
fn nvme_offload_and_auto_ep_are_refused() {
    let scratch = Scratch::of("zero/stage3-bf16-w4");
    scratch.write(
        "input/global_step2/offloaded_tensors/rank0/0.tensor.swp",
        "",
    );
    scratch.refuses("convert input m.safetensors", &["NVMe"]);

    // Each key takes the place of one that holds a list. `N0` fills the gap with a value that is dropped at once.
    let model = (
        &b"X\x0c\0\0\0buffer_names"[..],
        &b"N0\x8c\x0dautoep_layers"[..],
    );
    let optimizer = (
        &b"param_alignment_paddings"[..],
        &b"ds_zero_partition_groups"[..],
    );
    for (file, (old, new)) in [
        ("mp_rank_00_model_states.pt", model),
        ("bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", optimizer),
    ] {
        let scratch = Scratch::of("zero/stage2-tags");
        let path = format!("input/global_step10/{file}");
        let mut bytes = scratch.read(&path);
        let at = bytes.windows(old.len()).position(|it| it == old).unwrap();
        bytes[at..at + old.len()].copy_from_slice(new);
        scratch.write(&path, bytes);
        scratch.drop_crcs(&path);
        scratch.refuses(
            "convert input/global_step10 m.safetensors",
            &["AutoEP", file],
        );
    }
}

#[test]
fn a_pipelines_universal_checkpoint_without_its_layers_gets_a_warning() {
    let scratch = Scratch::of("zero/pipeline-stage1-pp2-dp2");
    scratch.ok("convert input universal --to deepspeed-universal");
    assert!(
        !scratch
            .ok("convert universal ours.safetensors")
            .stderr
            .contains("frozen weights")
    );

    // DeepSpeed's converter copies each stage's model file, and no layer's.
    let tag = "universal/global_step2_universal";
    fs::remove_file(scratch.path(format!("{tag}/zero_pp_rank_0_mp_rank_00_model_states.pt")))
        .unwrap();
    for file in ["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"] {
        scratch.write(
            &format!("{tag}/{file}"),
            scratch.read(&format!("input/global_step2/{file}")),
        );
    }
    scratch.exits(
        0,
        "convert universal theirs.safetensors",
        &["frozen weights"],
    );
    assert_eq!(
        scratch.digests("theirs.safetensors"),
        scratch.expected("model.json")
    );
}

#[test]
fn no_rank_gets_anothers_random_state_in_place_of_a_lost_one() {
    let scratch = Scratch::of("zero/trainer-stage3-w2");
    std::fs::remove_file(scratch.path("input/checkpoint-2/rng_state_0.pth")).unwrap();
    scratch.refuses("reshard input four --world-size 4", &["rng_state_0.pth"]);
}

#[test]
fn a_slice_never_stands_in_for_a_tensor_that_cannot_be_joined() {
    let scratch = Scratch::of("zero/autotp-stage2-tp2-dp2");
    scratch.write(
        "bad.toml",
        "[[split]]\nname = \"lm_head.weight\"\ndim = 0\n",
    );
    scratch.refuses(
        "convert input out --to deepspeed-universal --rules bad.toml",
        &["lm_head"],
    );
}

#[test]
fn a_config_may_have_comments_and_trailing_commas() {
    let scratch = Scratch::of("zero/stage3-bf16-w4");
    scratch.write(
        "plain.json",
        r#"{"bf16": {"enabled": true}, "zero_optimization": {"stage": 2, "sub_group_size": 1e9}, "a": [-1, null]}"#,
    );
    scratch.write(
        "typed.json",
        "{\r\n // ours\r\n \"bf16\": {\"enabled\": true,}, # the same\r\n /* lower */ zero_optimization: {\r\n stage: 2\r\n \
         sub_group_size: 1e9\r\n},\r\n\"a\": [-1, null,],}",
    );
    scratch.ok("reshard input plain --world-size 2 --ds-config plain.json");
    scratch.ok("reshard input typed --world-size 2 --ds-config typed.json");
    assert!(
        scratch
            .path("plain/global_step2/mp_rank_00_model_states.pt")
            .exists()
    );
    assert_eq!(scratch.snapshot("typed"), scratch.snapshot("plain"));
    scratch.write("cut.json", r#"{"bf16": {"enabled": true"#);
    scratch.refuses(
        "reshard input cut --world-size 2 --ds-config cut.json",
        &["cut.json"],
    );
}

#[test]
fn a_config_of_another_precision_is_refused() {
    let scratch = Scratch::of("zero/stage3-bf16-w4");
    scratch.write(
        "ds.json",
        r#"{"fp16": {"enabled": true}, "zero_optimization": {"stage": 3}}"#,
    );
    scratch.refuses(
        "reshard input new --world-size 2 --ds-config ds.json",
        &["float16", "loss scaler"],
    );
}

#[test]
fn a_cast_leaves_masters_and_moments_exact() {
    let scratch = Scratch::of("zero/stage2-bf16-w3-elastic");
    scratch.ok("reshard input new --world-size 2 --dtype fp16");
    scratch.ok("convert input universal --to deepspeed-universal --dtype fp16");
    let is_trained =
        |name: &String, _: &mut String| name.starts_with("optimizer.") || name == "embed.weight";
    let [before, resharded, universal] = ["input", "new", "universal"].map(|source| {
        let mut tensors = tensors(&scratch, source);
        tensors.retain(is_trained);
        tensors
    });
    assert!(before["embed.weight"].starts_with("F32"));
    assert_eq!(resharded, before);
    assert_eq!(universal, before);
    scratch.ok("convert new/global_step2/mp_rank_00_model_states.pt working.safetensors");
    assert!(scratch.digests("working.safetensors")["embed.weight"].starts_with("F16"));
}

#[test]
fn zero_to_fp32_never_falls_back_to_an_older_step() {
    let scratch = Scratch::of("zero/stage2-tags");
    fs::remove_file(
        scratch.path("input/global_step10/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    )
    .unwrap();
    scratch.refuses("zero-to-fp32 input model", &["global_step10"]);
    scratch.refuses(
        "zero-to-fp32 --input input --output model.ckpt",
        &["global_step10"],
    );
    fs::remove_dir_all(scratch.path("input/global_step10")).unwrap();
    scratch.refuses("zero-to-fp32 input model", &["global_step10"]);
    scratch.ok("zero-to-fp32 input model --tag global_step2");
}

#[test]
fn groups_follow_a_rename_and_a_selection() {
    let scratch = Scratch::of("zero/stage3-bf16-w4");
    let edits = "--strip-prefix blocks. --exclude blocks.1.*";
    scratch.ok(&format!(
        "convert input edited.safetensors --state all {edits}"
    ));
    let expected = scratch.digests("edited.safetensors");
    assert!(expected.contains_key("optimizer.0.gain.exp_avg"));
    scratch.ok(&format!("reshard input new --world-size 3 {edits}"));
    assert_eq!(tensors(&scratch, "new"), expected);
    scratch.ok(&format!(
        "convert input universal --to deepspeed-universal {edits}"
    ));
    assert_eq!(tensors(&scratch, "universal"), expected);
}

#[test]
fn a_dcp_save_becomes_zero_with_its_moments_and_step() {
    let scratch = Scratch::of("dcp/fsdp2-adam");
    let mut expected = scratch.expected("model.json");
    expected.extend(scratch.expected("optimizer.json"));
    scratch.refuses(
        "reshard input new --to zero --world-size 2",
        &["--zero-stage"],
    );
    for (target, options) in [
        ("stage1", "--to zero --world-size 2 --zero-stage 1"),
        ("stage3", "--to zero --world-size 3 --zero-stage 3"),
        ("universal", "--to deepspeed-universal"),
    ] {
        scratch.ok(&format!("reshard input {target} {options}"));
        let found = tensors(&scratch, target);
        for (name, digest) in &expected {
            assert_eq!(found.get(name), Some(digest), "{target} {name}");
        }
        let step = scratch.ok(&format!("latest {target} --print step")).stdout;
        assert_eq!(step.trim(), "2");
    }
}

#[test]
fn a_source_without_an_optimizer_cannot_become_zero() {
    let scratch = Scratch::empty();
    scratch.write_tensors("model.safetensors", &[("w", &[1], &[1.0])]);
    scratch.refuses(
        "reshard model.safetensors new --to zero --world-size 2 --zero-stage 2",
        &["optimizer state"],
    );
}
