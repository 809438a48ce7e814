//! Single files, Lightning runs and Hugging Face folders, beyond what the corpus checks.
#![allow(clippy::unwrap_used)]

mod support;

use support::{Scratch, copy};

const LIGHTNING: &str = "input/epoch=1-step=4.ckpt";

fn with_names(names: &[&str]) -> Scratch {
    let scratch = Scratch::empty();
    let tensors: Vec<(&str, &[u64], &[f32])> = names
        .iter()
        .map(|name| (*name, &[1][..], &[1.0][..]))
        .collect();
    scratch.write_tensors("run/weights.safetensors", &tensors);
    scratch
}

fn names(scratch: &Scratch, file: &str) -> Vec<String> {
    scratch.digests(file).into_keys().collect()
}

#[test]
fn an_export_takes_assets_but_no_weights_or_training_files() {
    let scratch = with_names(&["module._orig_mod.h.0._checkpoint_wrapped_module.weight"]);
    scratch.write(
        "run/huggingface/config.json",
        "\u{feff}{\"model_type\": \"x\",\r\n \"dtype\": \"float32\"}",
    );
    for name in [
        "tokenizer.json",
        "modeling_x.py",
        "additional_chat_templates/tools.jinja",
        "train.py",
        "old.bin",
    ] {
        scratch.write(&format!("run/huggingface/{name}"), "text");
    }
    assert!(
        !scratch
            .ok("convert run/weights.safetensors out --dtype bf16")
            .stderr
            .contains("warning")
    );
    let expected = [
        "additional_chat_templates/tools.jinja",
        "config.json",
        "model.safetensors",
        "modeling_x.py",
        "tokenizer.json",
    ];
    assert_eq!(scratch.files("out"), expected);
    assert_eq!(
        scratch.read("out/config.json"),
        b"{\"model_type\": \"x\",\r\n \"dtype\": \"bfloat16\"}"
    );
    assert_eq!(names(&scratch, "out/model.safetensors"), ["h.0.weight"]);
}

#[test]
fn an_export_says_what_from_pretrained_would_not() {
    let scratch = with_names(&["kept.weight", "stray.weight"]);
    scratch.exits(
        0,
        "convert run/weights.safetensors bare",
        &["no config.json"],
    );
    scratch.write("base/config.json", r#"{"model_type": "x"}"#);
    scratch.write(
        "base/model.safetensors.index.json",
        r#"{"weight_map": {"kept.weight": "a", "lost.weight": "a"}}"#,
    );
    let said = scratch.exits(
        0,
        "convert run/weights.safetensors out --assets base",
        &["stray.weight", "lost.weight"],
    );
    assert!(!said.stderr.contains("kept.weight"));
    assert_eq!(scratch.files("out"), ["config.json", "model.safetensors"]);
    scratch.refuses(
        "convert run/weights.safetensors other --assets nowhere",
        &["nowhere"],
    );
}

#[test]
fn native_names_are_refused() {
    for (name, advice) in [
        (
            "decoder.layers.0.self_attention.linear_qkv.weight",
            "megatron",
        ),
        ("model.tok_embeddings.embedding_weight", "MindSpore"),
        ("q_proj.lora_A.default.weight", "--to peft"),
    ] {
        with_names(&[name]).refuses(
            "convert run/weights.safetensors out --to hf",
            &[name, advice],
        );
    }
}

#[test]
fn an_adapter_needs_its_config_and_one_name() {
    let scratch = with_names(&[
        "q.base_layer.weight",
        "q.lora_A.first.weight",
        "q.lora_A.second.weight",
    ]);
    let convert = "convert run/weights.safetensors out --to peft";
    scratch.refuses(convert, &["adapter_config.json", "--assets"]);
    scratch.write("run/adapter_config.json", r#"{"peft_type": "LORA"}"#);
    scratch.refuses(convert, &["first, second"]);
    scratch.ok(&format!("{convert} --exclude *.second.*"));
    assert_eq!(
        names(&scratch, "out/adapter_model.safetensors"),
        ["base_model.model.q.lora_A.weight"]
    );
    scratch.ok("convert out again --to peft");
    assert_eq!(scratch.snapshot("again"), scratch.snapshot("out"));
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    let scratch = with_names(&["w"]);
    for shard in [
        "../run/weights.safetensors".into(),
        scratch
            .path("run/weights.safetensors")
            .display()
            .to_string(),
    ] {
        scratch.write(
            "model/model.safetensors.index.json",
            format!(r#"{{"weight_map": {{"w": "{shard}"}}}}"#),
        );
        scratch.refuses(
            "convert model out.safetensors",
            &["model.safetensors.index.json", "leaves the folder"],
        );
    }
}

#[test]
fn a_missing_shard_matters_only_if_it_is_needed() {
    let scratch = with_names(&["here", "unlisted"]);
    let index = r#"{"weight_map": {"here": "weights.safetensors", "gone": "gone.safetensors"}}"#;
    scratch.write(
        "run/model.safetensors.index.json",
        format!("\u{feff}{index}\r\n"),
    );
    scratch.refuses("convert run out.safetensors", &["gone.safetensors"]);
    scratch.write_tensors(
        "template.safetensors",
        &[("gone", &[2], &[0.0; 2]), ("here", &[1], &[0.0])],
    );
    scratch.refuses(
        "convert run out.safetensors --like template.safetensors",
        &["gone.safetensors"],
    );
    scratch.ok("convert run out.safetensors --include here");
    assert_eq!(names(&scratch, "out.safetensors"), ["here"]);
}

#[test]
fn the_hub_cache_is_read_at_its_main_revision() {
    let scratch = with_names(&["w"]);
    scratch.write("cache/blobs/0", "");
    scratch.write("cache/refs/main", "aaa");
    for revision in ["aaa", "bbb"] {
        scratch.write_tensors(
            &format!("cache/snapshots/{revision}/model.safetensors"),
            &[(revision, &[1], &[1.0])],
        );
    }
    scratch.ok("convert cache out.safetensors");
    assert_eq!(names(&scratch, "out.safetensors"), ["aaa"]);
}

#[test]
fn a_trainer_folder_gives_its_optimizer() {
    let scratch = Scratch::of("hf/trainer");
    scratch.ok("convert input/checkpoint-9/optimizer.pt alone.safetensors --state optimizer");
    scratch.ok("convert input optimizer.safetensors --step 9 --state optimizer");
    let alone = scratch
        .digests("alone.safetensors")
        .into_iter()
        .map(|(name, it)| (format!("optimizer.{name}"), it));
    let mut expected: std::collections::BTreeMap<_, _> = alone.collect();
    assert!(expected.contains_key("optimizer.state.0.exp_avg"));
    assert_eq!(scratch.digests("optimizer.safetensors"), expected);

    scratch.ok("convert input/checkpoint-9 all.safetensors --state all");
    expected.extend(scratch.expected("step9.json"));
    assert_eq!(scratch.digests("all.safetensors"), expected);

    scratch.write(
        "input/checkpoint-10/optimizer.pt",
        &scratch.read("input/checkpoint-10/optimizer.pt")[..900],
    );
    assert!(
        scratch
            .exits(0, "latest input", &["optimizer.pt"])
            .stdout
            .contains("checkpoint-9")
    );
}

#[test]
fn a_folder_of_lightning_files_is_a_run() {
    let scratch = Scratch::of("torch/lightning");
    let latest = |warnings: &[&str]| scratch.exits(0, "latest run", warnings).stdout;
    copy(
        &scratch.path(LIGHTNING),
        &scratch.path("run/epoch=0-step=3.ckpt"),
    );
    copy(&scratch.path(LIGHTNING), &scratch.path("run/last.ckpt"));
    scratch.write_tensors("run/export/model.safetensors", &[("w", &[1], &[1.0])]);
    assert_eq!(latest(&[]), "run/last.ckpt\n");
    copy(
        &scratch.path(LIGHTNING),
        &scratch.path("run/epoch=2-step=10-loss=0.5.ckpt"),
    );
    scratch.write("run/last.ckpt", &scratch.read(LIGHTNING)[..900]);
    assert_eq!(
        latest(&["last.ckpt"]),
        "run/epoch=2-step=10-loss=0.5.ckpt\n"
    );
}

#[test]
fn a_lightning_file_keeps_its_optimizer_only_if_asked() {
    let scratch = Scratch::of("torch/lightning");
    scratch.ok(&format!(
        "convert {LIGHTNING} before.safetensors --state all"
    ));
    scratch.ok(&format!("convert {LIGHTNING} all.ckpt --state all"));
    scratch.ok("convert all.ckpt after.safetensors --state all");
    assert_eq!(
        scratch.digests("after.safetensors"),
        scratch.digests("before.safetensors")
    );

    let cut = format!("convert {LIGHTNING} cut.ckpt --state all --exclude state_dict.*.bias");
    scratch.refuses(&cut, &["optimizer_states", "--state model"]);
    scratch.ok(&format!(
        "convert {LIGHTNING} bare.ckpt --state all --exclude optimizer_states.*"
    ));
    scratch.refuses("convert bare.ckpt none.safetensors --state optimizer", &[]);

    scratch.ok(&format!("convert {LIGHTNING} model.ckpt"));
    scratch.ok("convert all.ckpt optimizer.safetensors --state optimizer");
    scratch.refuses("convert model.ckpt none.safetensors --state optimizer", &[]);
}

#[test]
fn a_trainers_optimizer_goes_into_a_lightning_file_and_the_rest_is_named_as_lost() {
    let scratch = Scratch::of("hf/trainer");
    let lost = ["not carried: the step", "the random state (rng_state.pth)"];
    scratch.exits(0, "convert input all.ckpt --state all", &lost);
    scratch.ok("convert input before.safetensors --state optimizer");
    scratch.ok(r"convert all.ckpt after.safetensors --state optimizer --rename ^optimizer_states\.0=optimizer");
    assert_eq!(
        scratch.digests("after.safetensors"),
        scratch.digests("before.safetensors")
    );

    let cut = "convert input cut.ckpt --state all --exclude *.norm.weight";
    scratch.refuses(cut, &["can only be carried over whole", "--state model"]);
}

#[test]
fn one_piece_of_a_save_is_called_that() {
    let scratch = Scratch::of("torch/plain");
    for name in [
        "model_optim_rng.pt",
        "consolidated.01.pth",
        "pytorch_model-00001-of-00002.bin",
    ] {
        copy(&scratch.path("input/model.pt"), &scratch.path(name));
        scratch.exits(
            0,
            &format!("convert {name} {name}.safetensors"),
            &["one piece"],
        );
    }
}
