//! Tensors and folders that would give a model which does not load, or is not the trained one.
#![allow(clippy::unwrap_used)]

mod support;

use std::os::unix::fs::symlink;

use support::Scratch;

const PAIR: &[f32] = &[1.0, 2.0];

/// A folder `in` with vectors of these names, and this config.
fn folder(names: &[&str], config: &str) -> Scratch {
    let scratch = Scratch::empty();
    let tensors: Vec<_> = names.iter().map(|name| (*name, &[2][..], PAIR)).collect();
    scratch.write_tensors("in/model.safetensors", &tensors);
    scratch.write("in/config.json", config);
    scratch
}

#[test]
fn placeholders_of_zero_3_are_no_weights() {
    let scratch = Scratch::empty();
    let hollow = [("norm.weight", &[2][..], PAIR), ("up.weight", &[0], &[])];
    scratch.write_tensors("one.safetensors", &hollow);
    let convert = "convert one.safetensors out.pt";
    scratch.refuses(convert, &["up.weight", "ZeRO-3", "--allow missing"]);
    assert_eq!(scratch.run("verify one.safetensors").status, Some(1));
    scratch.exits(0, &format!("{convert} --allow missing"), &["placeholder"]);
    scratch.refuses("convert out.pt again.safetensors", &["up.weight"]);
    scratch.ok("convert one.safetensors norm.pt --exclude up.*");

    scratch.write_tensors("run/checkpoint-2/model.safetensors", &hollow);
    scratch.write_tensors("run/checkpoint-1/model.safetensors", &hollow[..1]);
    scratch.exits(0, "convert run older.pt", &["checkpoint-2", "placeholder"]);
}

#[test]
fn real_tensors_of_no_size_are_converted() {
    let scratch = Scratch::empty();
    let tensors = [
        ("up.weight", &[2][..], PAIR),
        ("dummy_param", &[0], &[]),
        ("pruned.weight", &[0, 2], &[]),
        ("pruned.bias", &[0], &[]),
        ("norm.weight", &[0], &[]),
        ("norm.running_mean", &[0], &[]),
    ];
    scratch.write_tensors("in.safetensors", &tensors);
    scratch.ok("convert in.safetensors out.safetensors");
    assert_eq!(
        scratch.digests("out.safetensors"),
        scratch.digests("in.safetensors")
    );
}

#[test]
fn a_wrapper_is_refused_for_any_model_type() {
    let config = r#"{"model_type": "new"}"#;
    let scratch = folder(&["policy.norm.weight", "value_model.norm.weight"], config);
    scratch.refuses(
        "convert in out",
        &["--include 'policy.*' --strip-prefix policy."],
    );
    scratch.ok("convert in out --include policy.* --strip-prefix policy.");

    let scratch = folder(&["pretrained_model.norm.weight"], config);
    scratch.refuses("convert in out", &["--strip-prefix pretrained_model."]);
    let scratch = folder(&["unet.conv_in.bias"], r#"{"_diffusers_version": "0.43"}"#);
    scratch.refuses("convert in out", &["--strip-prefix unet."]);
}

#[test]
fn an_adapter_that_is_no_lora_is_refused() {
    for name in ["k.ia3_l.default", "k.lokr_w1.default", "prompt_embeddings"] {
        let scratch = folder(&[name], r#"{"model_type": "new"}"#);
        scratch.refuses("convert in out", &[name, "--to safetensors"]);
        scratch.refuses("convert in out --to peft", &[name, "no LoRA"]);
    }
    let scratch = folder(&["k.base_layer.weight"], r#"{"model_type": "new"}"#);
    scratch.refuses("convert in out", &["--rename"]);
}

#[test]
fn assets_may_be_a_model_of_the_hub_cache_but_no_useless_folder() {
    let scratch = folder(&["norm.weight"], r#"{"model_type": "new"}"#);
    let model = "hub/models--org--name";
    scratch.write(&format!("{model}/blobs/1"), "new");
    scratch.write(&format!("{model}/snapshots/a/tokenizer.json"), "old");
    std::fs::create_dir(scratch.path(format!("{model}/snapshots/b"))).unwrap();
    let link = scratch.path(format!("{model}/snapshots/b/tokenizer.json"));
    symlink("../../blobs/1", link).unwrap();

    let convert = format!("convert in out --assets {model}");
    scratch.refuses(&convert, &["refs/main"]);
    scratch.write(&format!("{model}/refs/main"), "c");
    scratch.refuses(&convert, &["not there"]);
    scratch.refuses("convert in out --assets hub", &["tokenizer", model]);
    std::fs::create_dir(scratch.path("empty")).unwrap();
    scratch.refuses("convert in out --assets empty", &["no config.json"]);

    scratch.write(&format!("{model}/refs/main"), "b\n");
    scratch.ok(&convert);
    assert_eq!(scratch.read("out/tokenizer.json"), b"new");
}

#[test]
fn an_optimizer_that_cannot_be_read_is_reported_as_lost() {
    for case in ["trainers/colossalai-booster", "trainers/torchtune-epochs"] {
        let scratch = Scratch::of(case);
        let whole = scratch.ok("convert input all.pt --state all --json").json();
        let mut losses = whole["losses"].as_array().unwrap().iter();
        assert!(losses.any(|loss| loss["kind"] == "optimizer"), "{whole}");
        let weights = scratch.ok("convert input model.pt --json").json();
        assert!(
            weights["losses"].as_array().unwrap().is_empty(),
            "{weights}"
        );
    }
}
