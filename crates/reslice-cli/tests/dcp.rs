//! DCP and per-rank FSDP files: what `reshard` keeps, and what damage is caught.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod support;

use std::fs;

use support::{Scratch, copy};

const STEP: &str = "input/global_step_10";

/// Replaces each `old` in a file with `new`, which is as long, so that pickles and zips stay in shape.
fn patch(scratch: &Scratch, file: &str, old: &[u8], new: &[u8]) {
    let mut bytes = scratch.read(file);
    let places: Vec<_> = bytes
        .windows(old.len())
        .enumerate()
        .filter(|(_, it)| *it == old)
        .map(|(at, _)| at)
        .collect();
    assert!(
        !places.is_empty(),
        "{file} has no {:?}",
        String::from_utf8_lossy(old)
    );
    places
        .into_iter()
        .for_each(|at| bytes[at..at + old.len()].copy_from_slice(new));
    scratch.write(file, bytes);
}

fn cut_last_byte(scratch: &Scratch, file: &str) {
    scratch.write(file, scratch.read(file).split_last().unwrap().1);
}

#[track_caller]
fn assert_holds(scratch: &Scratch, source: &str, state: &str, expected: &str) {
    scratch.ok(&format!(
        "convert {source} check.safetensors --force --state {state}"
    ));
    assert_eq!(
        scratch.digests("check.safetensors"),
        scratch.expected(expected),
        "{source}"
    );
}

fn has(scratch: &Scratch, file: &str, text: &str) -> bool {
    scratch
        .read(file)
        .windows(text.len())
        .any(|it| it == text.as_bytes())
}

#[test]
fn resharding_keeps_tensors_and_other_keys_and_speaks_of_the_batch() {
    let scratch = Scratch::of("dcp/fsdp2-adam");
    scratch.exits(
        0,
        "reshard input out --world-size 3",
        &["global batch", "3/4"],
    );
    assert_eq!(
        scratch.files("out"),
        [".metadata", "__0_0.distcp", "__1_0.distcp", "__2_0.distcp"]
    );
    assert_holds(&scratch, "out", "model", "model.json");
    assert_holds(&scratch, "out", "optimizer", "optimizer.json");
    assert!(has(
        &scratch,
        "out/.metadata",
        "optimizer.param_groups.0.betas"
    ));
    assert_eq!(scratch.ok("latest out --print step").stdout.trim(), "2");

    scratch.ok("reshard input weights --world-size 3 --state model");
    assert!(!has(&scratch, "weights/.metadata", "optimizer"));
}

#[test]
fn ranks_that_each_write_their_own_files_give_the_same_folder() {
    let scratch = Scratch::of("dcp/fsdp2-adam");
    scratch.ok("reshard input whole --world-size 2");
    scratch.ok("reshard input shared --world-size 2 --rank 1");
    assert_eq!(scratch.files("shared"), ["__1_0.distcp"]);
    scratch.ok("reshard input shared --world-size 2 --rank 0");
    assert_eq!(scratch.snapshot("shared"), scratch.snapshot("whole"));
}

#[test]
fn a_renamed_parameter_keeps_its_wrapper_and_its_state() {
    let scratch = Scratch::of("dcp/fsdp2-adam");
    scratch.ok("reshard input out --world-size 2 --rename lm_head=output");
    for (state, name) in [
        ("model", "output.weight"),
        ("optimizer", "optimizer.output.weight.exp_avg"),
    ] {
        scratch.ok(&format!("convert out {state}.safetensors --state {state}"));
        let expected = scratch.expected(&format!("{state}.json"));
        assert_eq!(
            scratch.digests(format!("{state}.safetensors"))[name],
            expected[&name.replace("output", "lm_head")]
        );
    }
}

#[test]
fn with_all_state_an_edit_of_a_weight_reaches_its_optimizer_state() {
    let scratch = Scratch::of("dcp/fsdp2-adam");
    let names = |source: &str, options: &str| {
        scratch.ok(&format!(
            "convert {source} all.safetensors --force --state all {options}"
        ));
        scratch
            .digests("all.safetensors")
            .into_keys()
            .collect::<Vec<_>>()
    };
    let state =
        ["exp_avg", "exp_avg_sq", "step"].map(|key| format!("optimizer.lm_head.weight.{key}"));
    assert_eq!(names("input", "--include model.lm_head.weight")[1..], state);
    let head = names(
        "input",
        "--include model.lm_head.weight --rename lm_head=out",
    );
    assert_eq!(
        head[..2],
        ["model.out.weight", "optimizer.out.weight.exp_avg"]
    );
    assert!(
        names("input", "--strip-prefix model.")
            .contains(&"optimizer.model.embed.weight.step".into())
    );

    scratch.ok(r"reshard input renamed --rename ^model\.lm_head=model.output");
    let renamed = names("renamed", "");
    assert!(
        renamed.contains(&"optimizer.output.weight.exp_avg".into())
            && !renamed.concat().contains("lm_head")
    );

    // Only the wrapper goes, though most parameters' own names start the same way.
    scratch.ok("reshard input bare --strip-prefix model.");
    assert_holds(&scratch, "bare", "model", "model.json");
    assert_holds(&scratch, "bare", "optimizer", "optimizer.json");
}

#[test]
fn ranks_that_stored_nothing_count_and_the_trainer_finds_its_random_state() {
    let scratch = Scratch::empty();
    scratch.write_tensors("m.safetensors", &[("w", &[2], &[1.0, 2.0])]);
    scratch.ok("convert m.safetensors one --to dcp");
    scratch.write("one/rng_state.pth", "a random state");
    scratch.ok("reshard one four --world-size 4");
    assert_eq!(scratch.read("four/rng_state_3.pth"), b"a random state");
    assert_eq!(scratch.read("four/__3_0.distcp"), b"");
    scratch.exits(
        0,
        "reshard four again --world-size 1",
        &["from 4 ranks to 1"],
    );
    assert_eq!(scratch.snapshot("again"), scratch.snapshot("one"));
}

#[test]
fn wrap_gives_the_keys_that_a_job_asks_for() {
    let scratch = Scratch::empty();
    scratch.write_tensors("m.safetensors", &[("model.w", &[2], &[1.0, 2.0])]);
    scratch.ok("convert m.safetensors out --to dcp --wrap app --wrap model");
    scratch.ok("convert out all.safetensors --state all");
    assert_eq!(
        scratch
            .digests("all.safetensors")
            .into_keys()
            .collect::<Vec<_>>(),
        ["app.model.model.w"]
    );
    scratch.ok("convert out back.safetensors");
    assert_eq!(
        scratch.digests("back.safetensors"),
        scratch.digests("m.safetensors")
    );

    scratch.refuses(
        "reshard out again --world-size 2 --wrap model",
        &["keeps the keys"],
    );
    scratch.refuses("reshard out again --tp 2", &["--tp", "--world-size"]);
    scratch.refuses("reshard out again --world-size 4000000", &["--world-size"]);
}

#[test]
fn megatron_gets_its_flattened_ranges_and_its_side_files_back() {
    let scratch = Scratch::of("dcp/megatron-flattened");
    scratch.exits(0, "reshard input out --world-size 3", &["rng_state/shard_"]);
    assert!(has(
        &scratch,
        "out/.metadata",
        "nd_reformulated_orig_global_shape"
    ));
    assert_holds(&scratch, "out", "optimizer", "optimizer.json");
    assert_eq!(
        scratch.read("out/common.pt"),
        scratch.read("input/iter_0000020/common.pt")
    );

    fs::remove_file(scratch.path("input/iter_0000020/metadata.json")).unwrap();
    assert_holds(&scratch, "input", "model", "model.json");
    scratch.refuses("latest input", &["metadata.json"]);
}

#[test]
fn rank_files_become_dcp_with_their_siblings_and_extra_state() {
    let scratch = Scratch::of("fsdp/verl-run");
    copy(
        &scratch.path("input/global_step_9/actor"),
        &scratch.path(format!("{STEP}/critic")),
    );
    scratch.write(&format!("{STEP}/data.pt"), "position");
    scratch.exits(
        0,
        "reshard input out --world-size 3 --to dcp",
        &["must now load DCP", "ranks 2 and up get copies"],
    );
    assert_holds(&scratch, "out", "model", "step10.json");
    assert_holds(&scratch, "out/critic", "model", "step9.json");
    assert_eq!(scratch.read("out/data.pt"), b"position");
    assert_eq!(
        scratch.read("out/actor/extra_state_world_size_3_rank_2.pt"),
        scratch.read(&format!("{STEP}/actor/extra_state_world_size_2_rank_0.pt"))
    );
    assert!(has(
        &scratch,
        "out/actor/fsdp_config.json",
        "\"world_size\": 3"
    ));
    assert!(
        !scratch
            .files("out")
            .iter()
            .any(|file| file.contains("world_size_2"))
    );
    scratch.ok("latest out");
}

#[test]
fn resuming_asks_for_more_than_converting() {
    let parts = [
        "actor/optim_world_size_2_rank_1.pt",
        "actor/extra_state_world_size_2_rank_1.pt",
    ];
    for part in parts
        .into_iter()
        .chain(["critic/model_world_size_2_rank_0.pt"])
    {
        for is_removed in [false, true] {
            let scratch = Scratch::of("fsdp/verl-run");
            let file = format!("{STEP}/{part}");
            copy(
                &scratch.path(format!("{STEP}/actor")),
                &scratch.path(format!("{STEP}/critic")),
            );
            if is_removed {
                fs::remove_file(scratch.path(&file)).unwrap();
            } else {
                cut_last_byte(&scratch, &file);
            }
            assert!(
                scratch
                    .exits(0, "latest input", &[part])
                    .stdout
                    .contains("global_step_9")
            );
            assert_holds(&scratch, "input", "model", "step10.json");
        }
    }
}

#[test]
fn rank_files_of_different_saves_are_refused() {
    let scratch = Scratch::of("fsdp/verl-run");
    let file = "actor/optim_world_size_2_rank_1.pt";
    scratch.write(
        &format!("{STEP}/{file}"),
        scratch.read(&format!("input/global_step_9/{file}")),
    );
    scratch.refuses(
        &format!("convert {STEP} o.safetensors --state optimizer"),
        &["different steps"],
    );

    let model = |size, rank| format!("{STEP}/actor/model_world_size_{size}_rank_{rank}.pt");
    scratch.write(&model(2, 1), scratch.read(&model(2, 0)));
    scratch.refuses(
        &format!("convert {STEP} m.safetensors"),
        &["rank_0.pt and", "rank_1.pt all claim"],
    );
    scratch.write(&model(3, 2), "");
    scratch.refuses(
        &format!("convert {STEP} m.safetensors"),
        &["world_size_2", "world_size_3"],
    );
}

#[test]
fn separate_meshes_are_replicas_only_if_they_agree() {
    let scratch = Scratch::of("fsdp/verl-run");
    let place = |rank: u32, step| {
        let source = format!(
            "input/global_step_{step}/actor/model_world_size_2_rank_{}.pt",
            rank % 2
        );
        scratch.write(
            &format!("two/model_world_size_4_rank_{rank}.pt"),
            scratch.read(&source),
        );
    };
    (0..4).for_each(|rank| place(rank, 10));
    assert_holds(&scratch, "two", "model", "step10.json");
    (2..4).for_each(|rank| place(rank, 9));
    scratch.refuses("convert two m.safetensors", &["separate meshes"]);
    fs::remove_file(scratch.path("two/model_world_size_4_rank_3.pt")).unwrap();
    scratch.refuses("convert two m.safetensors", &["rank 3"]);
}

#[test]
fn an_unknown_placement_refuses_only_its_tensor() {
    let scratch = Scratch::of("fsdp/packed-gate-up");
    patch(
        &scratch,
        "input/model_world_size_3_rank_1.pt",
        b"_StridedShard",
        b"_MaskPartial_",
    );
    scratch.drop_crcs("input/model_world_size_3_rank_1.pt");
    scratch.refuses(
        "convert input m.safetensors",
        &["mlp.gate_up.weight", "_MaskPartial_"],
    );
    scratch.ok("convert input m.safetensors --exclude *gate_up*");
}

#[test]
fn metadata_that_leaves_the_folder_or_names_an_unknown_transform_is_refused() {
    let scratch = Scratch::of("dcp/zstd");
    patch(
        &scratch,
        "input/.metadata",
        b"stream.zstd/1",
        b"stream.lzma/1",
    );
    scratch.refuses("convert input m.safetensors", &["stream.lzma/1"]);
    scratch.write("outside.bin", scratch.read("input/__1_0.distcp"));
    patch(
        &scratch,
        "input/.metadata",
        b"__1_0.distcp",
        b"../outside.b",
    );
    scratch.refuses(
        "convert input m.safetensors",
        &["../outside.b", "leaves the folder"],
    );
}

#[test]
fn a_safetensors_blob_that_is_cut_or_of_another_rank_is_refused() {
    let scratch = Scratch::of("dcp/safetensors-items");
    cut_last_byte(&scratch, "input/__2_0.distcp");
    scratch.refuses("latest input", &["__2_0.distcp", "cut short"]);
    scratch.write("input/__2_0.distcp", scratch.read("input/__1_0.distcp"));
    scratch.refuses("convert input m.safetensors", &["__2_0.distcp"]);
}

#[test]
fn verify_finds_a_changed_byte_in_a_chunk() {
    let scratch = Scratch::empty();
    scratch.write_tensors("m.safetensors", &[("w", &[2], &[1.5, 2.5])]);
    scratch.ok("convert m.safetensors out --to dcp");
    scratch.ok("verify out");
    patch(
        &scratch,
        "out/__0_0.distcp",
        &2.5f32.to_le_bytes(),
        &3.5f32.to_le_bytes(),
    );
    let outcome = scratch.exits(1, "verify out", &[]);
    assert!((outcome.stdout + &outcome.stderr).contains("archive/data/0 of w"));
}

#[test]
fn damaged_metadata_never_panics() {
    let mut random = fastrand::Rng::with_seed(4);
    for (case, folder) in [
        ("dcp/megatron-flattened", "iter_0000020"),
        ("dcp/bytecheckpoint-flat", "global_step_5/model"),
    ] {
        let scratch = Scratch::of(case);
        let file = format!("input/{folder}/.metadata");
        let sound = scratch.read(&file);
        // The operands of BININT1 are the sizes, offsets and lengths.
        let numbers: Vec<_> = (1..sound.len())
            .filter(|&at| sound[at - 1] == b'K')
            .collect();
        for _ in 0..40 {
            let mut bytes = sound.clone();
            bytes[numbers[random.usize(..numbers.len())]] = [0, 1, 2, 255][random.usize(..4)];
            scratch.write(&file, bytes);
            let outcome = scratch.run("reshard input out --world-size 2 --force --no-sync");
            assert!(matches!(outcome.status, Some(0 | 2)), "{}", outcome.stderr);
        }
    }
}

#[test]
fn wrap_replaces_the_wrapper_of_a_dcp_source() {
    let scratch = Scratch::of("dcp/fsdp2-adam");
    scratch.ok("convert input out --to dcp --state all --wrap app --wrap net");
    assert!(has(&scratch, "out/.metadata", "app.net.model.embed.weight"));
    assert!(!has(&scratch, "out/.metadata", "net.model.model."));
}

#[test]
fn a_critics_weights_travel_with_the_model_alone() {
    let scratch = Scratch::of("fsdp/verl-run");
    copy(
        &scratch.path(format!("{STEP}/actor")),
        &scratch.path(format!("{STEP}/critic")),
    );
    scratch.ok(&format!(
        "reshard {STEP} out --world-size 3 --state model --to dcp"
    ));
    assert_holds(&scratch, "out/critic", "model", "step10.json");
    scratch.exits(
        0,
        &format!("reshard {STEP} cast --world-size 3 --dtype bf16 --to dcp"),
        &["critic/ is resharded as it is"],
    );
}

/// How often the values of a one-rank folder spell `name`. The chunks of tensors spell none.
fn mentions(scratch: &Scratch, folder: &str, name: &str) -> usize {
    let bytes = scratch.read(&format!("{folder}/__0_0.distcp"));
    bytes
        .windows(name.len())
        .filter(|it| *it == name.as_bytes())
        .count()
}

/// The strings in a `.metadata` that reslice wrote, sorted. Each is `X`, a length of four bytes, and the text.
fn keys(scratch: &Scratch, folder: &str) -> Vec<String> {
    let bytes = scratch.read(&format!("{folder}/.metadata"));
    let mut keys = Vec::new();
    for (at, window) in bytes.windows(5).enumerate() {
        if let [b'X', len @ 1..=255, 0, 0, 0] = window
            && let Some(Ok(key)) = bytes
                .get(at + 5..at + 5 + usize::from(*len))
                .map(str::from_utf8)
        {
            keys.push(key.to_owned());
        }
    }
    assert!(keys.contains(&"step".into()));
    keys.sort();
    keys
}

const FUSE: &str = "[[fuse]]\nfrom = ['gate.weight', 'up.weight']\nto = 'both.weight'\ndim = 0";
const UNFUSE: &str =
    "[[unfuse]]\nfrom = 'down.weight'\nto = ['top.weight', 'low.weight']\ndim = 0\nsizes = [1, 1]";

#[test]
fn groups_follow_a_rename_a_fuse_and_an_unfuse() {
    let scratch = Scratch::of("dcp/groups");
    scratch.write("fuse.toml", FUSE);
    scratch.write("unfuse.toml", UNFUSE);
    // Each edit, the parameters that it removes, and the group of those that it makes.
    let edits: [(&str, &[&str], &[&str]); 3] = [
        ("--rename down=out", &["down.weight"], &["out.weight"]),
        (
            "--rules fuse.toml",
            &["gate.weight", "up.weight"],
            &["both.weight"],
        ),
        (
            "--rules unfuse.toml",
            &["down.weight"],
            &["top.weight", "low.weight"],
        ),
    ];
    for (edit, gone, group) in edits {
        for form in ["nested", "flattened"] {
            scratch.ok(&format!("reshard input/{form} out --force {edit}"));
            for name in gone {
                assert!(!has(&scratch, "out/.metadata", name), "{form} {edit}");
                assert_eq!(mentions(&scratch, "out", name), 0, "{form} {edit}");
            }
            for name in group {
                // In `params` and `param_names`, or in the `param_names` of each parameter of its group.
                let expected = if form == "nested" { 2 } else { group.len() };
                assert_eq!(mentions(&scratch, "out", name), expected, "{form} {edit}");
                let has_key = |key: String| has(&scratch, "out/.metadata", &key);
                assert!(has_key(format!("optimizer.state.{name}.exp_avg")));
                assert_eq!(
                    has_key(format!("optimizer.param_groups.{name}.lr")),
                    form == "flattened"
                );
            }
        }
    }
}

#[test]
fn parameters_of_different_groups_are_not_fused() {
    let scratch = Scratch::of("dcp/groups");
    scratch.write("fuse.toml", FUSE.replace("up.", "down."));
    for form in ["nested", "flattened"] {
        scratch.refuses(
            &format!("reshard input/{form} out --rules fuse.toml"),
            &["different groups"],
        );
    }
}

#[test]
fn a_save_fitted_to_itself_is_unchanged() {
    for (case, source) in [
        ("dcp/fsdp2-adam", "input"),
        ("dcp/groups", "input/flattened"),
    ] {
        let scratch = Scratch::of(case);
        scratch.ok(&format!("reshard {source} plain"));
        scratch.ok(&format!("reshard {source} fitted --like {source}"));
        // The keys may come in another order, which is the template's.
        assert_eq!(keys(&scratch, "fitted"), keys(&scratch, "plain"));
        scratch.ok(&format!("diff {source} fitted --state all"));
    }
}

#[test]
fn a_save_in_which_no_key_names_the_model_is_refused() {
    let scratch = Scratch::of("dcp/groups");
    let convert = "convert input/no-model-key m.safetensors";
    scratch.refuses(convert, &["generator.", "--state all", "--include"]);
    scratch.ok(&format!("{convert} --state all --include generator.*"));
    assert_eq!(scratch.digests("m.safetensors").len(), 3);
}

#[test]
fn the_flat_optimizer_of_fsdp1_is_refused() {
    let scratch = Scratch::of("dcp/groups");
    scratch.refuses(
        "reshard input/fsdp1 out --to dcp",
        &["slices of flat parameters", "--state model"],
    );
    scratch.ok("reshard input/fsdp1 out --to dcp --state model");
}

#[test]
fn a_zero_run_keeps_its_step_and_its_groups() {
    let scratch = Scratch::of("zero/stage2-tags");
    for (wrap, outer) in [("", ""), ("--wrap job --wrap model", "job.")] {
        scratch.ok(&format!(
            "reshard input out --force --step 10 --to dcp --world-size 2 {wrap}"
        ));
        assert_eq!(scratch.ok("latest out --print step").stdout.trim(), "10");
        for key in ["param_groups.0.lr", "param_groups.0.params"] {
            assert!(has(
                &scratch,
                "out/.metadata",
                &format!("{outer}optimizer.{key}")
            ));
        }
    }
}
