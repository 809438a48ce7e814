//! What a Megatron job must find in its files, since its loader passes over what is not there.
//!
//! `tests/interop/test_megatron_training.py` has the real loader judge the stages and the flags.
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod support;

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};
use support::Scratch;

const FROM_HF: &str = "--to megatron --rules hf-to-megatron";

/// A folder `hf` with a model of width 2, in which no two tensors are equal.
fn model(layers: usize, settings: Json, biases: &[&str]) -> Scratch {
    let mut config = json!({"model_type": "llama", "hidden_size": 2, "intermediate_size": 2, "vocab_size": 2,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2, "num_local_experts": 2, "num_hidden_layers": layers, "rms_norm_eps": 1e-6});
    config
        .as_object_mut()
        .unwrap()
        .extend(settings.as_object().unwrap().clone());
    let mut modules = ["input_layernorm", "post_attention_layernorm"]
        .map(String::from)
        .to_vec();
    modules.extend(["q", "k", "v", "o"].map(|it| format!("self_attn.{it}_proj")));
    if config["model_type"] == "qwen3" {
        modules.extend(["q", "k"].map(|it| format!("self_attn.{it}_norm")));
    }
    if config["model_type"] == "mixtral" {
        modules.push("block_sparse_moe.gate".into());
        modules.extend(
            ["0.w1", "0.w2", "0.w3", "1.w1", "1.w2", "1.w3"]
                .map(|it| format!("block_sparse_moe.experts.{it}")),
        );
    } else {
        modules.extend(["gate", "up", "down"].map(|it| format!("mlp.{it}_proj")));
    }
    let mut names = [
        "model.embed_tokens.weight",
        "model.norm.weight",
        "lm_head.weight",
    ]
    .map(String::from)
    .to_vec();
    for layer in 0..layers {
        names.extend(
            modules
                .iter()
                .map(|module| format!("model.layers.{layer}.{module}.weight")),
        );
        names.extend(
            biases
                .iter()
                .map(|module| format!("model.layers.{layer}.{module}_proj.bias")),
        );
    }
    let values: Vec<_> = (1..=names.len()).map(|number| [number as f32; 4]).collect();
    let mut tensors: Vec<(&str, &[u64], &[f32])> = Vec::new();
    for (name, values) in names.iter().zip(&values) {
        let is_vector = name.contains("norm") || name.ends_with("bias");
        tensors.push(if is_vector {
            (name, &[2], &values[..2])
        } else {
            (name, &[2, 2], values)
        });
    }
    let scratch = Scratch::empty();
    scratch.write("hf/config.json", config.to_string());
    scratch.write_tensors("hf/model.safetensors", &tensors);
    scratch
}

/// The tensors of one rank's file, under the keys that the file has.
fn rank(scratch: &Scratch, root: &str, rank: &str) -> BTreeMap<String, String> {
    scratch.write(
        "rank.pt",
        scratch.read(&format!("{root}/release/mp_rank_{rank}/model_optim_rng.pt")),
    );
    scratch.ok("convert rank.pt rank.safetensors --force --state all");
    scratch.digests("rank.safetensors")
}

/// For each stage, the model's layers that it holds, such as `model0: 0 1, model1: 4 5`.
fn layers(scratch: &Scratch, root: &str, pp: usize) -> Vec<String> {
    let source = scratch.digests("hf/model.safetensors");
    let stage = |stage: usize| {
        let mut chunks = BTreeMap::<String, String>::new();
        for (name, digest) in rank(scratch, root, &format!("00_{stage:03}")) {
            if name.ends_with("linear_proj.weight") {
                let (origin, _) = source.iter().find(|(_, other)| **other == digest).unwrap();
                let chunk = chunks
                    .entry(name.split('.').next().unwrap().into())
                    .or_default();
                *chunk += &format!(" {}", origin.split('.').nth(2).unwrap());
            }
        }
        chunks
            .iter()
            .map(|(key, layers)| format!("{key}:{layers}"))
            .collect::<Vec<_>>()
            .join(", ")
    };
    (0..pp).map(stage).collect()
}

fn job_flags(scratch: &Scratch, line: &str) -> String {
    let report = scratch.ok(&format!("{line} --json")).json();
    let words: Vec<_> = report["job_flags"]
        .as_array()
        .unwrap()
        .iter()
        .map(|word| word.as_str().unwrap())
        .collect();
    words.join(" ")
}

#[test]
fn virtual_stages_are_kept_or_refused() {
    let scratch = model(12, json!({}), &[]);
    scratch.ok(&format!(
        "reshard hf two {FROM_HF} --pp 2 --num-layers-per-virtual-pipeline-stage 2"
    ));
    assert_eq!(
        layers(&scratch, "two", 2)[1],
        "model0: 2 3, model1: 6 7, model2: 10 11"
    );
    scratch.exits(
        0,
        "reshard two three --pp 3 -q",
        &[
            "start the job with",
            "--num-layers-per-virtual-pipeline-stage 2",
        ],
    );
    assert_eq!(layers(&scratch, "three", 3)[1], "model0: 2 3, model1: 8 9");
    scratch.refuses(
        "reshard two out --pp 4",
        &["--num-layers-per-virtual-pipeline-stage 2", "cannot keep"],
    );

    scratch.ok("reshard two equal --pp 4 --num-virtual-stages-per-pipeline-rank 1");
    scratch.ok("reshard equal halves --pp 2");
    assert_eq!(layers(&scratch, "halves", 2)[0], "model: 0 1 2 3 4 5");
    assert!(!job_flags(&scratch, "reshard two one --pp 1").contains("virtual"));
}

#[test]
fn uneven_stages_are_kept_or_refused() {
    let scratch = model(6, json!({}), &[]);
    scratch.ok(&format!(
        "reshard hf first {FROM_HF} --pp 2 --decoder-first-pipeline-num-layers 2"
    ));
    scratch.ok("reshard first deeper --pp 5");
    assert_eq!(
        layers(&scratch, "deeper", 5)[..2],
        ["model: 0 1", "model: 2"]
    );
    scratch.refuses(
        "reshard first out --pp 4",
        &["--decoder-first-pipeline-num-layers 2", "4 other layers"],
    );

    let ends = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split";
    scratch.ok(&format!("reshard first counted --pp 2 {ends}"));
    assert!(job_flags(&scratch, "reshard counted four --pp 4").contains(ends));
    assert_eq!(
        layers(&scratch, "four", 4),
        ["model: 0", "model: 1 2", "model: 3 4", "model: 5"]
    );
    scratch.refuses(
        &format!("reshard first out --pp 2 {ends} --decoder-last-pipeline-num-layers 1"),
        &["together"],
    );
    scratch.refuses(
        &format!("reshard first out --to dcp {ends}"),
        &["--to megatron"],
    );
}

#[test]
fn an_explicit_layout_is_kept_or_refused() {
    let scratch = model(4, json!({}), &[]);
    let line =
        format!("reshard hf four {FROM_HF} --pp 4 --pipeline-model-parallel-layout Et|t*2|t|L");
    scratch.exits(0, &line, &["--pipeline-model-parallel-layout 'Et|t*2|t|L'"]);
    scratch.ok("reshard four two --pp 2");
    assert_eq!(
        layers(&scratch, "two", 2),
        ["model0: 0, model1: 3", "model0: 1 2"]
    );
    assert!(rank(&scratch, "two", "00_001").contains_key("model1.output_layer.weight"));
    scratch.refuses(
        "reshard two out --pp 3",
        &["Et|t*2|t|L", "no multiple of 3"],
    );
    scratch.refuses(
        "reshard two out --pp 2 --pipeline-model-parallel-layout Et|tL",
        &["2 layers", "has 4"],
    );
    scratch.ok("convert two back --vocab-size 2");
    assert_eq!(
        scratch.digests("back/model.safetensors"),
        scratch.digests("hf/model.safetensors")
    );
}

#[test]
fn grouped_experts_keep_their_names() {
    let scratch = model(
        2,
        json!({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}),
        &[],
    );
    let down = &scratch.digests("hf/model.safetensors")["model.layers.1.block_sparse_moe.experts.1.w2.weight"];
    let experts = "model.decoder.layers.0.mlp.experts";
    scratch.ok(&format!(
        "reshard hf grouped {FROM_HF} --tp 1 --moe-grouped-gemm"
    ));
    assert!(job_flags(&scratch, "reshard grouped kept --pp 2").contains("--moe-grouped-gemm"));
    assert_eq!(
        &rank(&scratch, "kept", "00_001")[&format!("{experts}.linear_fc2.weight1")],
        down
    );
    assert!(
        !job_flags(
            &scratch,
            "reshard kept plain --pp 2 --moe-grouped-gemm=false"
        )
        .contains("grouped")
    );
    assert_eq!(
        &rank(&scratch, "plain", "00_001")[&format!("{experts}.local_experts.1.linear_fc2.weight")],
        down
    );
    scratch.ok("convert kept back --vocab-size 2");
    assert_eq!(
        scratch.digests("back/model.safetensors"),
        scratch.digests("hf/model.safetensors")
    );
    scratch.refuses(
        &format!("reshard hf out {FROM_HF}-local --tp 1 --moe-grouped-gemm"),
        &["Transformer Engine"],
    );
}

#[test]
fn settings_that_megatron_does_not_restore_are_among_the_flags() {
    let mut rope = json!({"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192});
    let settings = json!({"model_type": "qwen3", "rope_scaling": rope, "use_sliding_window": true,
        "sliding_window": 4, "max_window_layers": 1});
    assert_eq!(
        job_flags(
            &model(2, settings, &[]),
            &format!("plan hf {FROM_HF} --pp 2")
        ),
        "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 --transformer-impl transformer_engine \
         --padded-vocab-size 128 --qk-layernorm --use-rope-scaling --rope-scaling-factor 32.0 --norm-epsilon 1e-6 \
         --window-size 3,0 --window-attn-skip-freq [0,1]"
    );
    rope["rope_type"] = "yarn".into();
    let scratch = model(2, json!({"rope_scaling": rope}), &[]);
    scratch.refuses(
        &format!("convert hf out {FROM_HF}"),
        &["yarn", "--allow missing"],
    );
}

#[test]
fn biases_that_a_model_lacks_become_zeros() {
    let attention = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o"];
    let mlp = ["mlp.gate", "mlp.up", "mlp.down"];
    for (present, absent, rows) in [
        (&attention[..], "mlp.linear_fc1", 4),
        (&mlp[..], "self_attention.linear_qkv", 6),
    ] {
        let scratch = model(1, json!({}), present);
        scratch.ok(&format!("convert hf out {FROM_HF}"));
        scratch.write_tensors(
            "zeros.safetensors",
            &[("zeros", &[rows], &vec![0.0; rows as usize])],
        );
        let bias = &rank(&scratch, "out", "00")[&format!("model.decoder.layers.0.{absent}.bias")];
        assert_eq!(bias, &scratch.digests("zeros.safetensors")["zeros"]);
    }
}

#[test]
fn a_tensor_that_megatron_would_leave_random_is_refused() {
    let scratch = model(2, json!({}), &[]);
    for (left_out, absent) in [
        ("lm_head.*", "output_layer.weight"),
        ("*embed_tokens*", "word_embeddings.weight"),
        ("model.norm.*", "final_layernorm.weight"),
        ("*.1.mlp.down_proj.*", "layers.1.mlp.linear_fc2.weight"),
    ] {
        let line = format!("convert hf out {FROM_HF} --exclude {left_out} --force");
        scratch.refuses(&line, &[absent, "--allow missing"]);
        scratch.exits(0, &format!("{line} --allow missing"), &[absent]);
    }
}

/// What Megatron's `save_integrity_manifest` would write for `folder`.
fn manifest(scratch: &Scratch, folder: &str) -> Json {
    let names = scratch
        .files(folder)
        .into_iter()
        .filter(|name| name != "integrity.json" && !name.contains('/'));
    let digest = |name: String| {
        let digest = Sha256::digest(scratch.read(&format!("{folder}/{name}")));
        (
            name,
            digest
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>(),
        )
    };
    json!({"algorithm": "sha256", "files": names.map(digest).collect::<BTreeMap<_, _>>()})
}

#[test]
fn the_integrity_manifest_is_written_anew_and_verified() {
    let scratch = Scratch::of("dcp/megatron-gpt");
    scratch.write(
        "input/iter_0000020/integrity.json",
        manifest(&scratch, "input/iter_0000020").to_string(),
    );
    scratch.ok("verify input");
    scratch.ok("reshard input whole --world-size 3");
    let written: Json = serde_json::from_slice(&scratch.read("whole/integrity.json")).unwrap();
    assert_eq!(written, manifest(&scratch, "whole"));

    for rank in 0..3 {
        assert!(!scratch.path("shared/integrity.json").exists());
        scratch.ok(&format!(
            "reshard input shared --world-size 3 --rank {rank}"
        ));
    }
    assert_eq!(
        scratch.read("shared/integrity.json"),
        scratch.read("whole/integrity.json")
    );

    scratch.write(
        "whole/metadata.json",
        [scratch.read("whole/metadata.json"), b"\n".into()].concat(),
    );
    let problems = scratch.exits(1, "verify whole --json", &[]).json()["problems"].to_string();
    assert!(
        problems.contains("metadata.json") && problems.contains("SHA-256"),
        "{problems}"
    );
}
