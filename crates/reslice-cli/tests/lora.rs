//! `--merge-lora`, on numbers that can be checked by hand. `tests/interop/test_lora.py` has peft judge real models.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod support;

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use support::Scratch;

type Tensors<'a> = &'a [(&'a str, &'a [u64], &'a [f32])];

const MERGE: &str = "convert adapter out.safetensors --merge-lora --base base";
const W: (&str, &[u64], &[f32]) = ("fc.weight", &[2, 2], &[1.0, 0.0, 0.0, 1.0]);
/// B times A is `[[3, 6], [4, 8]]`.
const A: (&str, &[u64], &[f32]) = ("fc.lora_A.weight", &[1, 2], &[1.0, 2.0]);
const B: (&str, &[u64], &[f32]) = ("fc.lora_B.weight", &[2, 1], &[3.0, 4.0]);
const MERGED: [f32; 4] = [7.0, 12.0, 8.0, 17.0];
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const SIX: &[f32] = &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

/// A `base` and an `adapter` of rank 1 and alpha 2, unless its `settings` say otherwise.
fn case(base: Tensors, config: Json, adapter: Tensors, settings: Json) -> Scratch {
    let scratch = Scratch::empty();
    scratch.write_tensors("base/model.safetensors", base);
    let config = with(json!({ "model_type": "custom" }), config);
    scratch.write("base/config.json", config.to_string());
    write_adapter(&scratch, adapter, settings);
    scratch
}

fn plain(adapter: Tensors, settings: Json) -> Scratch {
    case(&[W], json!({}), adapter, settings)
}

/// A language model of three tokens, with `fc` adapted besides.
fn with_tokens(is_tied: bool, adapter: Tensors, settings: Json) -> Scratch {
    let base = [W, (EMBEDDING, &[3, 2], SIX), (HEAD, &[3, 2], SIX)];
    let config = json!({ "tie_word_embeddings": is_tied, "vocab_size": 3 });
    let adapter = [&[A, B], adapter].concat();
    case(
        &base[..3 - usize::from(is_tied)],
        config,
        &adapter,
        settings,
    )
}

fn write_adapter(scratch: &Scratch, tensors: Tensors, settings: Json) {
    let name = |(name, ..): &(&str, _, _)| format!("base_model.model.{name}");
    let names: Vec<String> = tensors.iter().map(name).collect();
    let mut tensors = tensors.to_vec();
    for (tensor, name) in tensors.iter_mut().zip(&names) {
        tensor.0 = name;
    }
    scratch.write_tensors("adapter/adapter_model.safetensors", &tensors);
    let usual = json!({ "peft_type": "LORA", "r": 1, "lora_alpha": 2, "peft_version": "0.22.0" });
    scratch.write(
        "adapter/adapter_config.json",
        with(usual, settings).to_string(),
    );
}

fn with(mut object: Json, more: Json) -> Json {
    let more = more.as_object().unwrap().clone();
    object.as_object_mut().unwrap().extend(more);
    object
}

/// The tensors of a file in fp32.
fn values(scratch: &Scratch, file: &str) -> BTreeMap<String, Vec<f32>> {
    let bytes = scratch.read(file);
    let length = u64::from_le_bytes(bytes[..8].try_into().unwrap());
    let (header, body) = bytes[8..].split_at(length as usize);
    let mut header: BTreeMap<String, Json> = serde_json::from_slice(header).unwrap();
    header.remove("__metadata__");
    let numbers = |entry: Json| {
        let [start, end] =
            [0, 1].map(|side| entry["data_offsets"][side].as_u64().unwrap() as usize);
        let (words, _) = body[start..end].as_chunks();
        words.iter().map(|word| f32::from_le_bytes(*word)).collect()
    };
    header
        .into_iter()
        .map(|(name, entry)| (name, numbers(entry)))
        .collect()
}

#[track_caller]
fn merged(scratch: &Scratch) -> BTreeMap<String, Vec<f32>> {
    scratch.ok(MERGE);
    values(scratch, "out.safetensors")
}

/// The tensors and the config of a merged folder.
#[track_caller]
fn merged_folder(scratch: &Scratch) -> (BTreeMap<String, Vec<f32>>, Json) {
    scratch.ok("convert adapter out --merge-lora --base base");
    let config = serde_json::from_slice(&scratch.read("out/config.json")).unwrap();
    (values(scratch, "out/model.safetensors"), config)
}

#[test]
fn the_scale_is_alpha_over_the_rank_or_its_root_by_the_first_pattern_that_matches() {
    let ones: Tensors = &[
        ("a.fc.lora_A.weight", &[4, 1], &[1.0, 0.0, 0.0, 0.0]),
        ("a.fc.lora_B.weight", &[1, 4], &[1.0; 4]),
    ];
    for (settings, scale) in [
        (json!({ "r": 4 }), 0.5),
        (json!({ "r": 4, "use_rslora": true }), 1.0),
        (
            json!({ "rank_pattern": { "c": 9, "fc": 4, "a.fc": 7 } }),
            0.5,
        ),
        (
            json!({ "r": 4, "alpha_pattern": { "^fc": 1, "(?<=a\\.)f(?!x).": 12, ".*": 5 } }),
            3.0,
        ),
    ] {
        let scratch = case(
            &[("a.fc.weight", &[1, 1], &[0.0])],
            json!({}),
            ones,
            settings,
        );
        assert_eq!(merged(&scratch)["a.fc.weight"], [scale]);
    }
}

#[test]
fn conv1d_goes_by_the_flag_but_in_gpt2_by_the_name() {
    let transposed = [7.0, 8.0, 12.0, 17.0];
    let flag = json!({ "fan_in_fan_out": true });
    assert_eq!(
        merged(&plain(&[A, B], flag.clone()))["fc.weight"],
        transposed
    );
    let gpt2 = json!({ "model_type": "gpt2" });
    assert_eq!(
        merged(&case(&[W], gpt2.clone(), &[A, B], flag))["fc.weight"],
        MERGED
    );

    // The published GPT-2 lacks the prefix that its adapters have.
    let adapter = [
        ("transformer.h.0.attn.c_proj.lora_A.weight", A.1, A.2),
        ("transformer.h.0.attn.c_proj.lora_B.weight", B.1, B.2),
    ];
    let scratch = case(
        &[("h.0.attn.c_proj.weight", W.1, W.2)],
        gpt2,
        &adapter,
        json!({}),
    );
    assert_eq!(
        merged(&scratch)["transformer.h.0.attn.c_proj.weight"],
        transposed
    );
}

#[test]
fn a_convolution_has_its_kernel_flattened() {
    let adapter: Tensors = &[(A.0, &[1, 1, 2], A.2), (B.0, &[2, 1, 1], B.2)];
    let scratch = case(&[(W.0, &[2, 1, 2], W.2)], json!({}), adapter, json!({}));
    assert_eq!(merged(&scratch)[W.0], MERGED);
}

#[test]
fn a_trained_bias_replaces_the_bases_before_that_of_b_is_added() {
    let adapter: Tensors = &[
        A,
        B,
        ("fc.base_layer.bias", &[2], &[10.0, 20.0]),
        ("fc.lora_B.bias", &[2], &[1.0, 2.0]),
    ];
    let scratch = case(
        &[W, ("fc.bias", &[2], &[5.0; 2])],
        json!({}),
        adapter,
        json!({}),
    );
    assert_eq!(merged(&scratch)["fc.bias"], [12.0, 24.0]);
}

#[test]
fn dora_scales_rows_or_for_a_transposed_product_columns() {
    let adapter: Tensors = &[
        (A.0, A.1, &[3.0, 4.0]),
        (B.0, B.1, &[1.5, 2.0]),
        ("fc.lora_magnitude_vector", &[2], &[5.0, 10.0]),
    ];
    for (flag, wanted) in [(false, [3.0, 4.0, 6.0, 8.0]), (true, [3.0, 6.0, 4.0, 8.0])] {
        let settings = json!({ "use_dora": true, "fan_in_fan_out": flag });
        let scratch = case(&[(W.0, W.1, &[0.0; 4])], json!({}), adapter, settings);
        for (found, wanted) in merged(&scratch)[W.0].iter().zip(wanted) {
            assert!((found - wanted).abs() < 1e-5, "{found} is not {wanted}");
        }
    }
}

const EMBEDDING_PAIR: Tensors = &[
    (
        "model.embed_tokens.lora_embedding_A",
        &[1, 3],
        &[0.0, 1.0, 0.0],
    ),
    ("model.embed_tokens.lora_embedding_B", &[2, 1], &[1.0, 2.0]),
];
const ADAPTED_EMBEDDING: [f32; 6] = [1.0, 2.0, 5.0, 8.0, 5.0, 6.0];

#[test]
fn a_change_of_one_tied_weight_unties_them() {
    let (tensors, config) = merged_folder(&with_tokens(true, EMBEDDING_PAIR, json!({})));
    assert_eq!(tensors[EMBEDDING], ADAPTED_EMBEDDING);
    assert_eq!(tensors[HEAD], SIX);
    assert_eq!(config["tie_word_embeddings"], false);

    let settings = json!({ "modules_to_save": ["lm_head"] });
    let (tensors, config) =
        merged_folder(&with_tokens(true, &[(HEAD, &[3, 2], &[9.0; 6])], settings));
    assert_eq!(tensors[EMBEDDING], SIX);
    assert_eq!(tensors[HEAD], [9.0; 6]);
    assert_eq!(config["tie_word_embeddings"], false);
}

#[test]
fn weights_that_were_trained_as_one_stay_tied() {
    let mirror: Tensors = &[
        ("lm_head.lora_A.weight", &[1, 2], &[1.0, 2.0]),
        ("lm_head.lora_B.weight", &[3, 1], &[0.0, 1.0, 0.0]),
    ];
    let both = [EMBEDDING_PAIR, mirror].concat();
    let rows: Tensors = &[(
        "model.embed_tokens.token_adapter.trainable_tokens_delta",
        &[2, 2],
        &[7.0, 7.0, 8.0, 8.0],
    )];
    let with_rows = [8.0, 8.0, 3.0, 4.0, 7.0, 7.0];
    for (adapter, settings, wanted) in [
        (
            &both[..],
            json!({ "ensure_weight_tying": true }),
            ADAPTED_EMBEDDING,
        ),
        (
            rows,
            json!({ "trainable_token_indices": [2, 0] }),
            with_rows,
        ),
        (
            rows,
            json!({ "trainable_token_indices": { "embed_tokens": [2, 0] } }),
            with_rows,
        ),
    ] {
        let (tensors, config) = merged_folder(&with_tokens(true, adapter, settings));
        assert_eq!(tensors[EMBEDDING], wanted);
        assert!(!tensors.contains_key(HEAD));
        assert_eq!(config["tie_word_embeddings"], true);
    }
}

#[test]
fn a_grown_vocabulary_brings_its_size_and_the_jobs_tokenizer() {
    let grown: Tensors = &[(EMBEDDING, &[4, 2], &[1.0; 8]), (HEAD, &[4, 2], &[1.0; 8])];
    for is_tied in [false, true] {
        let scratch = with_tokens(is_tied, grown, json!({}));
        scratch.write("base/vocab.txt", "old");
        scratch.write("adapter/vocab.txt", "new");
        let (tensors, config) = merged_folder(&scratch);
        assert_eq!(config["vocab_size"], 4);
        assert_eq!(tensors.contains_key(HEAD), !is_tied);
        assert_eq!(scratch.read("out/vocab.txt"), b"new");
    }
    with_tokens(false, &grown[..1], json!({})).refuses(MERGE, &["lm_head.weight", "vocab_size"]);
}

#[test]
fn the_model_stops_at_the_end_token_of_the_jobs_tokenizer() {
    let grown: Tensors = &[(EMBEDDING, &[4, 2], &[1.0; 8]), (HEAD, &[4, 2], &[1.0; 8])];
    let listed = json!({ "added_tokens_decoder": { "3": { "content": "<end>" } } });
    for (old, settings, new) in [
        (json!(2), json!({}), json!([3, 2])),
        (json!([1, 2]), listed, json!([3, 1, 2])),
        (json!([2, 3]), json!({}), json!([2, 3])),
    ] {
        let scratch = with_tokens(false, grown, json!({}));
        let write = |name, json: Json| scratch.write(name, json.to_string());
        write(
            "base/generation_config.json",
            json!({ "eos_token_id": old, "top_k": 5 }),
        );
        write(
            "adapter/tokenizer_config.json",
            with(settings, json!({ "eos_token": "<end>" })),
        );
        write(
            "adapter/tokenizer.json",
            json!({ "added_tokens": [{ "id": 3, "content": "<end>" }] }),
        );
        merged_folder(&scratch);
        let written: Json =
            serde_json::from_slice(&scratch.read("out/generation_config.json")).unwrap();
        assert_eq!(written, json!({ "eos_token_id": new, "top_k": 5 }));
    }
}

#[test]
fn adapters_of_different_scales_are_averaged_only_after_merging() {
    let scratch = plain(&[A, B], json!({}));
    std::fs::rename(scratch.path("adapter"), scratch.path("first")).unwrap();
    write_adapter(&scratch, &[A, B], json!({ "lora_alpha": 4 }));
    let mean = "average first adapter -o out.safetensors";
    scratch.refuses(mean, &["lora_alpha", "--merge-lora"]);
    scratch.ok(&format!("{mean} --merge-lora --base base"));
    assert_eq!(
        values(&scratch, "out.safetensors")[W.0],
        [10.0, 18.0, 12.0, 25.0]
    );
}

#[test]
fn a_merged_adapter_is_averaged_with_a_plain_model() {
    let scratch = plain(&[A, B], json!({}));
    let flags = "-o out.safetensors --merge-lora --base base";
    scratch.refuses(&format!("average base base {flags}"), &["adapter"]);
    scratch.ok(&format!("average base adapter {flags}"));
    assert_eq!(
        values(&scratch, "out.safetensors")[W.0],
        [4.0, 6.0, 4.0, 9.0]
    );
}

#[test]
fn the_jobs_tokenizer_comes_with_the_bases_processor() {
    let scratch = plain(&[A, B], json!({}));
    for folder in ["base", "adapter"] {
        let settings = json!({ "chat_template": folder });
        scratch.write(
            &format!("{folder}/tokenizer_config.json"),
            settings.to_string(),
        );
    }
    scratch.write("base/preprocessor_config.json", "{}");
    merged_folder(&scratch);
    assert_eq!(
        scratch.read("out/tokenizer_config.json"),
        scratch.read("adapter/tokenizer_config.json")
    );
    assert_eq!(scratch.read("out/preprocessor_config.json"), b"{}");
}

#[test]
fn a_chat_template_without_its_tokenizer_is_not_dropped() {
    let scratch = plain(&[A, B], json!({}));
    scratch.write("adapter/chat_template.jinja", "trained");
    let line = "convert adapter out --merge-lora --base base";
    scratch.refuses(line, &["chat_template.jinja", "--allow missing"]);
    scratch.write("base/chat_template.jinja", "trained");
    scratch.ok(line);
}

#[test]
fn an_adapters_own_config_counts_whatever_the_assets_have() {
    let scratch = plain(&[A, B], json!({ "lora_alpha": 20 }));
    std::fs::rename(scratch.path("adapter"), scratch.path("other")).unwrap();
    write_adapter(&scratch, &[A, B], json!({}));
    scratch.ok(&format!("{MERGE} --assets other"));
    assert_eq!(values(&scratch, "out.safetensors")[W.0], MERGED);
    scratch.ok("convert adapter copy --to peft --assets other");
    assert_eq!(
        scratch.read("copy/adapter_config.json"),
        scratch.read("adapter/adapter_config.json")
    );
}

#[test]
fn gpt2_as_a_decoder_has_conv1d_beside_the_encoders_linear_layers() {
    let config = json!({ "decoder": { "model_type": "gpt2" } });
    let base = [W, ("c_proj.weight", W.1, W.2)];
    let adapter = [
        A,
        B,
        ("c_proj.lora_A.weight", A.1, A.2),
        ("c_proj.lora_B.weight", B.1, B.2),
    ];
    let tensors = merged(&case(
        &base,
        config,
        &adapter,
        json!({ "fan_in_fan_out": true }),
    ));
    assert_eq!(tensors[W.0], MERGED);
    assert_eq!(tensors["c_proj.weight"], [7.0, 8.0, 12.0, 17.0]);
}

#[test]
fn a_vision_towers_former_module_is_passed_over() {
    let name = "model.vision_tower.fc.weight";
    let adapter = [
        ("model.vision_tower.vision_model.fc.lora_A.weight", A.1, A.2),
        ("model.vision_tower.vision_model.fc.lora_B.weight", B.1, B.2),
    ];
    let scratch = case(&[(name, W.1, W.2)], json!({}), &adapter, json!({}));
    assert_eq!(merged(&scratch)[name], MERGED);
}

#[test]
fn a_tied_base_is_averaged_with_an_untied_merge_in_either_order() {
    let scratch = with_tokens(
        true,
        &[(HEAD, &[3, 2], &[3.0; 6])],
        json!({ "modules_to_save": ["lm_head"] }),
    );
    for sources in ["base adapter", "adapter base"] {
        scratch.ok(&format!(
            "average {sources} -o out.safetensors --force --merge-lora --base base"
        ));
        assert_eq!(
            values(&scratch, "out.safetensors")[HEAD],
            [2.0, 2.5, 3.0, 3.5, 4.0, 4.5]
        );
    }
}

#[test]
fn verls_record_of_rank_and_alpha_does_for_a_config() {
    let scratch = plain(&[A, B], json!({}));
    std::fs::remove_file(scratch.path("adapter/adapter_config.json")).unwrap();
    let record = |alpha: u8| {
        let json = json!({ "r": 1, "lora_alpha": alpha, "task_type": "CAUSAL_LM" });
        scratch.write("adapter/lora_train_meta.json", json.to_string());
    };
    record(0);
    scratch.refuses(MERGE, &["lora_train_meta.json", "lora_alpha"]);
    record(2);
    assert_eq!(merged(&scratch)[W.0], MERGED);
    scratch.ok("convert adapter copy --to peft");
    let config: Json = serde_json::from_slice(&scratch.read("copy/adapter_config.json")).unwrap();
    assert_eq!(config["target_modules"], json!(["fc"]));
    assert_eq!(config["lora_alpha"], 2);
}

const EXPERTS: &str = "model.layers.0.mlp.experts";

/// Two square experts of rank 2, whose `down_proj` is zero in the base.
fn experts(model_type: &str, settings: Json) -> Scratch {
    let [stack, a, b] =
        ["down_proj", "lora_A.weight", "lora_B.weight"].map(|end| format!("{EXPERTS}.{end}"));
    let adapter: Tensors = &[
        (&a, &[4, 2], &[1.0, 0.0, 0.0, 1.0, 10.0, 0.0, 0.0, 10.0]),
        (&b, &[2, 4], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]),
    ];
    let settings = with(
        json!({ "r": 2, "target_parameters": ["experts.down_proj"] }),
        settings,
    );
    let config = json!({ "model_type": model_type });
    case(
        &[(&stack, &[2, 2, 2], &[0.0; 8])],
        config,
        adapter,
        settings,
    )
}

#[test]
fn the_version_of_peft_decides_how_experts_are_oriented() {
    let as_it_is = [1.0, 3.0, 5.0, 7.0, 20.0, 40.0, 60.0, 80.0];
    let transposed = [1.0, 5.0, 3.0, 7.0, 20.0, 60.0, 40.0, 80.0];
    for (model_type, version, wanted) in [
        ("custom", json!("0.19.1"), as_it_is),
        ("custom", json!("1.0.0.dev0@abc"), as_it_is),
        ("custom", json!("0.19.0"), transposed),
        ("custom", json!(null), transposed),
        ("gpt_oss", json!("0.22.0"), transposed),
        ("gpt_oss", json!("0.18.1"), transposed),
    ] {
        let scratch = experts(model_type, json!({ "peft_version": version }));
        let found = &merged(&scratch)[&format!("{EXPERTS}.down_proj")];
        assert_eq!(found, &wanted, "{model_type} {version}");
    }
    let scratch = experts("mixtral", json!({}));
    let second = "model.layers.0.block_sparse_moe.experts.1.w2.weight";
    assert_eq!(merged(&scratch)[second], as_it_is[4..]);

    experts("gpt_oss", json!({ "peft_version": "0.19.0" }))
        .refuses(MERGE, &["square", "peft_version"]);
    experts("custom", json!({ "unsloth_fixed": true })).exits(0, MERGE, &["Unsloth"]);
}

#[test]
fn settings_that_cannot_be_merged_are_refused_by_name() {
    for (key, value, word) in [
        ("peft_type", json!("IA3"), "IA3"),
        ("init_lora_weights", json!("pissa_niter_4"), "pissa"),
        ("init_lora_weights", json!("olora"), "olora"),
        ("init_lora_weights", json!("novel"), "novel"),
        ("layer_replication", json!([[0, 1]]), ""),
        ("alora_invocation_tokens", json!([1]), ""),
        ("use_qalora", json!(true), ""),
        ("use_bdlora", json!({}), ""),
        ("arrow_config", json!({ "top_k": 3 }), ""),
        ("kasa_config", json!({ "beta": 1 }), ""),
        ("alpha_pattern", json!({ "*fc(": 1 }), "*fc("),
        ("lora_alpha", json!("16"), ""),
        ("use_dora", json!(true), "lora_magnitude_vector"),
    ] {
        plain(&[A, B], json!({ key: value })).refuses(MERGE, &[key, word]);
    }
}

#[test]
fn tensors_that_have_no_place_are_refused_by_name() {
    let elsewhere = [
        ("up.lora_A.weight", A.1, A.2),
        ("up.lora_B.weight", B.1, B.2),
    ];
    let rows = ("fc.token_adapter.trainable_tokens_delta", A.1, A.2);
    let cases: &[(Tensors, Json, &str)] = &[
        (&[A], json!({}), "fc.lora_A.weight"),
        (&[W], json!({}), "nothing to merge"),
        (&elsewhere, json!({}), "no up.weight"),
        (&[A, B], json!({ "r": 2 }), "r = 2"),
        (&[A, (B.0, &[1, 1], &[1.0])], json!({}), "fc.weight"),
        (
            &[A, B, ("fc.lora_B.bias", &[2], A.2)],
            json!({}),
            "no fc.bias",
        ),
        (
            &[A, B, ("score.weight", &[2], A.2)],
            json!({}),
            "score.weight",
        ),
        (
            &[A, B, ("fc.base_layer.weight", A.1, A.2)],
            json!({}),
            "[1, 2]",
        ),
        (&[A, B, ("fc.lora_E", &[2], A.2)], json!({}), "lora_E"),
        (&[A, B, rows], json!({}), "trainable_token_indices"),
        (
            &[A, B, rows],
            json!({ "trainable_token_indices": [2] }),
            "has 2",
        ),
    ];
    for (adapter, settings, word) in cases {
        plain(adapter, settings.clone()).refuses(MERGE, &[word]);
    }
}

#[test]
fn some_convolutions_and_some_bases_are_refused() {
    let base: Tensors = &[(W.0, &[2, 2, 1], W.2)];
    let (a, b) = ((A.0, &[1, 2, 1][..], A.2), (B.0, &[2, 1, 1][..], B.2));
    let dora: Tensors = &[a, b, ("fc.lora_magnitude_vector", &[1, 2, 1], A.2)];
    case(base, json!({}), dora, json!({ "use_dora": true }))
        .refuses(MERGE, &["DoRA", "convolution"]);
    case(base, json!({}), &[(A.0, &[1, 4, 1], W.2), b], json!({})).refuses(MERGE, &["grouped"]);

    let quantized = json!({ "quantization_config": { "quant_method": "gptq" } });
    case(&[W], quantized, &[A, B], json!({})).refuses(MERGE, &["quantization_config"]);
    let halves = json!({ "is_encoder_decoder": true });
    case(
        &[(EMBEDDING, &[3, 2], SIX)],
        halves,
        EMBEDDING_PAIR,
        json!({}),
    )
    .refuses(MERGE, &["tied"]);

    let scratch = plain(&[A, B], json!({ "base_model_name_or_path": "nowhere" }));
    scratch.refuses("convert adapter out --merge-lora", &["nowhere", "--base"]);
    scratch.refuses(
        "convert adapter out --merge-lora --base adapter",
        &["itself an adapter"],
    );
    scratch.refuses(
        "convert adapter out --merge-lora --base absent",
        &["absent"],
    );
    scratch.refuses("convert adapter out --base base", &["--merge-lora"]);
    scratch.refuses(&format!("{MERGE} --state all"), &["--state"]);
    scratch.refuses("convert base out --merge-lora", &["adapter_config.json"]);
}

#[test]
fn a_training_save_needs_no_base_and_may_have_changed_it() {
    let save: Tensors = &[
        ("fc.base_layer.weight", W.1, W.2),
        ("fc.lora_A.default.weight", A.1, A.2),
        ("fc.lora_B.default.weight", B.1, B.2),
        ("fc.lora_A.ref.weight", A.1, A.2),
        ("fc.lora_B.ref.weight", B.1, &[1.0, 0.0]),
        ("norm.original_module.weight", &[1], &[1.0]),
        ("norm.modules_to_save.default.weight", &[1], &[2.0]),
    ];
    let scratch = plain(save, json!({ "init_lora_weights": "pissa" }));
    let merge = "convert adapter out.safetensors --merge-lora --force";
    scratch.refuses(merge, &["default, ref", "--exclude"]);

    let outcome = scratch.ok(&format!("{merge} --exclude *.ref.*"));
    assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
    let tensors = values(&scratch, "out.safetensors");
    assert_eq!(Vec::from_iter(tensors.values()), [&MERGED[..], &[2.0]]);

    // Each adapter has a config of its own.
    let of_ref = json!({ "peft_type": "LORA", "r": 1, "lora_alpha": 10 });
    scratch.write("adapter/ref/adapter_config.json", of_ref.to_string());
    scratch.ok(&format!("{merge} --exclude *.default.*"));
    let tensors = values(&scratch, "out.safetensors");
    assert_eq!(
        Vec::from_iter(tensors.values()),
        [&[11.0, 20.0, 0.0, 1.0][..], &[1.0]]
    );
}

#[test]
fn a_trained_copy_in_fp32_gets_the_bases_dtype_or_is_rounded_only_by_dtype() {
    let norm = |value: &'static [f32]| ("norm.weight", &[1][..], value);
    let scratch = case(
        &[W, norm(&[1.0])],
        json!({}),
        &[A, B, norm(&[1.001])],
        json!({}),
    );
    scratch.ok("convert base half --dtype bf16");
    scratch.ok("convert adapter a.safetensors --merge-lora --base half");
    assert!(
        scratch
            .digests("a.safetensors")
            .values()
            .all(|it| it.starts_with("BF16"))
    );
    scratch.ok("convert adapter b.safetensors --merge-lora --base half --dtype fp32");
    assert_eq!(values(&scratch, "b.safetensors")["norm.weight"], [1.001]);
}

#[test]
fn the_merge_goes_with_other_commands_edits_and_formats() {
    let scratch = plain(&[A, B], json!({ "base_model_name_or_path": "base" }));
    let report = scratch.ok("plan adapter out --merge-lora --json").json();
    assert_eq!([&report["base"], &report["format"]], ["base", "hf"]);
    scratch.ok("convert adapter out --merge-lora");
    assert_eq!(scratch.files("out"), ["config.json", "model.safetensors"]);
    scratch.ok("diff adapter out --merge-lora");

    scratch.ok("reshard base ranks --to dcp --world-size 2");
    scratch.ok("reshard adapter run --merge-lora --base ranks --to dcp --world-size 2");
    scratch.ok("diff run out");
    scratch.ok("convert adapter w.safetensors --merge-lora --include fc.* --strip-prefix fc.");
    assert_eq!(values(&scratch, "w.safetensors")["weight"], MERGED);
}

#[test]
fn the_base_and_the_adapters_config_are_sources() {
    let scratch = plain(&[A, B], json!({}));
    scratch.refuses(
        "convert adapter base --merge-lora --base base --force",
        &["source"],
    );

    // Neither is among the source's files here.
    scratch.ok("convert adapter elsewhere/weights.pt");
    let merge = "convert elsewhere/weights.pt out --merge-lora --base base --assets adapter --skip-existing";
    scratch.ok(merge);
    scratch.exits(0, merge, &["there already"]);
    write_adapter(&scratch, &[A, B], json!({ "lora_alpha": 200 }));
    scratch.refuses(merge, &["model.safetensors"]);
    scratch.ok(&format!("{merge} --force"));
    assert_eq!(values(&scratch, "out/model.safetensors")[W.0][0], 601.0);
    scratch.write_tensors("base/model.safetensors", &[(W.0, W.1, &[0.0; 4])]);
    scratch.refuses(merge, &["model.safetensors"]);
}

#[test]
fn a_private_base_gives_a_private_output() {
    use std::os::unix::fs::PermissionsExt;

    let scratch = plain(&[A, B], json!({}));
    let private = std::fs::Permissions::from_mode(0o600);
    std::fs::set_permissions(scratch.path("base/model.safetensors"), private).unwrap();
    scratch.ok(MERGE);
    let written = std::fs::metadata(scratch.path("out.safetensors")).unwrap();
    assert_eq!(written.permissions().mode() & 0o077, 0);
}

#[test]
fn zeros_masters_get_the_dtype_that_the_job_computed_in() {
    let scratch = Scratch::of("zero/stage3-bf16-w3-lora");
    let config = json!({ "peft_type": "LORA", "r": 3 });
    scratch.write("input/adapter_config.json", config.to_string());
    scratch.ok("convert input a.safetensors --merge-lora");
    let digests = scratch.digests("a.safetensors");
    assert!(digests["blocks.0.up.weight"].starts_with("BF16 [5,7]"));
    assert!(digests["blocks.0.down.weight"].starts_with("BF16 [7,5]"));

    scratch.ok("convert input b.safetensors --merge-lora --dtype fp32");
    let master = &scratch.expected("model.json")["blocks.0.down.weight"];
    assert_eq!(
        &scratch.digests("b.safetensors")["blocks.0.down.weight"],
        master
    );
}

#[test]
fn resized_embeddings_that_zero_left_out_come_from_the_adapter_beside_it() {
    let scratch = Scratch::of("hf/lora-and-more");
    support::copy(
        &support::corpus("hf/lora-merge/input/base"),
        &scratch.path("model"),
    );
    scratch.ok("convert input/resized a.safetensors --merge-lora --base model");
    assert!(scratch.digests("a.safetensors")[HEAD].starts_with("BF16 [15,8]"));
}

#[test]
fn parts_add_up_to_the_whole() {
    let scratch = Scratch::of("hf/lora-merge");
    let merge = "--merge-lora --base input/base --max-shard-size 500";
    scratch.ok(&format!("convert input/adapter whole {merge}"));
    for part in 0..2 {
        scratch.ok(&format!(
            "convert input/adapter parts {merge} --part {part}/2"
        ));
    }
    assert_eq!(scratch.snapshot("parts"), scratch.snapshot("whole"));
}

#[test]
fn a_megatron_base_loses_the_padding_of_its_vocabulary() {
    let scratch = Scratch::of("hf/lora-merge");
    scratch.ok("convert input/base megatron --to megatron");
    scratch
        .ok("convert input/adapter a.safetensors --merge-lora --base megatron --assets input/base");
    assert_eq!(
        scratch.digests("a.safetensors"),
        scratch.expected("model.json")
    );
}

#[test]
fn dtype_dequantizes_the_base_first() {
    let ramp: Vec<f32> = (0..128 * 128).map(|index| index as f32 / 77.0).collect();
    let base: Tensors = &[("model.layers.0.mlp.up_proj.weight", &[128, 128], &ramp)];
    let pair: Tensors = &[
        (
            "model.layers.0.mlp.up_proj.lora_A.weight",
            &[1, 128],
            &ramp[..128],
        ),
        (
            "model.layers.0.mlp.up_proj.lora_B.weight",
            &[128, 1],
            &ramp[..128],
        ),
    ];
    let scratch = case(base, json!({}), pair, json!({}));
    scratch.ok("convert base fp8 --dtype fp8");
    scratch.refuses("convert adapter a --merge-lora --base fp8", &["--dtype"]);
    scratch.ok("convert adapter a --merge-lora --base fp8 --dtype fp32");
    scratch.ok("convert fp8 wide --dtype fp32");
    scratch.ok("convert adapter b --merge-lora --base wide");
    scratch.ok("diff a b");
    assert_eq!(scratch.read("a/config.json"), scratch.read("b/config.json"));
}

#[test]
fn a_gguf_is_that_of_the_unrounded_merged_model() {
    let scratch = Scratch::of("gguf/llama");
    let ramp: Vec<f32> = (0..32).map(|index| index as f32 / 77.0).collect();
    let pair: Tensors = &[
        (
            "model.layers.0.self_attn.q_proj.lora_A.weight",
            &[1, 32],
            &ramp,
        ),
        (
            "model.layers.0.self_attn.q_proj.lora_B.weight",
            &[32, 1],
            &ramp,
        ),
    ];
    write_adapter(&scratch, pair, json!({}));
    scratch.ok("convert adapter merged --merge-lora --base input --dtype fp32");
    for dtype in ["q8_0", "fp16"] {
        scratch.ok(&format!("convert merged a.gguf --dtype {dtype} --force"));
        scratch.ok(&format!(
            "convert adapter b.gguf --merge-lora --base input --dtype {dtype} --force"
        ));
        scratch.ok("diff a.gguf b.gguf");
    }
}
