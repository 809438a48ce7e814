//! GGUF files: what they hold, how they read back, and what is refused. `tests/interop/test_gguf.py` has llama.cpp run them.
#![allow(clippy::unwrap_used)]

mod support;

use reslice::Span;
use reslice_gguf::{Header, Value};
use serde_json::{Value as Json, json};
use support::Scratch;

const CASE: &str = "gguf/llama";
const CONVERT: &str = "convert input m.gguf";
const CONFIG: &str = "input/config.json";
const TOKENIZER: &str = "input/tokenizer.json";
const SETTINGS: &str = "input/tokenizer_config.json";

/// Lays `patch` over a JSON file, table by table.
fn patch(scratch: &Scratch, file: &str, patch: Json) {
    fn merge(json: &mut Json, patch: Json) {
        match patch {
            Json::Object(keys) if json.is_object() => {
                for (key, value) in keys {
                    merge(&mut json[key], value);
                }
            }
            other => *json = other,
        }
    }
    let mut json = serde_json::from_slice(&scratch.read(file)).unwrap();
    merge(&mut json, patch);
    scratch.write(file, json.to_string());
}

#[track_caller]
fn refuses_with(file: &str, change: Json, words: &str) {
    let scratch = Scratch::of(CASE);
    patch(&scratch, file, change);
    scratch.refuses(CONVERT, &[words]);
}

fn header(scratch: &Scratch, file: &str) -> Header {
    Header::open(Span::memory(file, scratch.read(file))).unwrap()
}

fn type_of(header: &Header, name: &str) -> &'static str {
    let listed = header.tensors.iter().find(|listed| listed.name == name);
    listed.unwrap().tensor_type.name
}

fn token_id(header: &Header, role: &str) -> Option<u64> {
    header
        .get(&format!("tokenizer.ggml.{role}_token_id"))?
        .as_u64()
}

#[test]
fn a_gguf_and_its_folder_are_two_forms_of_one_model() {
    let scratch = Scratch::of(CASE);
    let planned = scratch.ok("plan input m.gguf --json").json();
    let report = scratch.ok("convert input m.gguf --json").json();
    assert_eq!(report["format"], "gguf");
    assert_eq!(report["warnings"], json!([]));
    assert_eq!(planned["bytes_written"], scratch.read("m.gguf").len());
    scratch.ok("diff input m.gguf");
    scratch.ok("diff m.gguf input");
    scratch.ok("verify m.gguf");
    scratch.exits(1, "diff input m.gguf --keep-names", &[]);
    scratch.exits(1, "diff input q8_0.gguf", &[]);
    scratch.ok("diff input q8_0.gguf --atol 0.003");

    // With no config on either side, the file's keys give the head counts.
    scratch.ok("convert input bare/m.safetensors");
    scratch.ok("diff bare/m.safetensors m.gguf");
}

#[test]
fn matrices_take_the_dtype_and_norms_stay_exact() {
    let scratch = Scratch::of(CASE);
    scratch.ok("convert input m.gguf --dtype q8_0 --keep-dtype *embed_tokens*");
    let written = header(&scratch, "m.gguf");
    let names = ["token_embd", "blk.0.attn_q", "output_norm"];
    let types = names.map(|name| type_of(&written, &format!("{name}.weight")));
    assert_eq!(types, ["bf16", "q8_0", "f32"]);
    assert_eq!(written.get("general.file_type"), Some(&Value::U32(7)));

    let listed = scratch
        .ok("inspect m.gguf --include *attn_k* --json")
        .json();
    let tensor = &listed["tensors"][0];
    let facts = json!([tensor["dtype"], tensor["shape"], tensor["bytes"]]);
    assert_eq!(facts, json!(["q8_0", [16, 32], 16 * 34]));
}

#[test]
fn a_gguf_keeps_its_tokenizer_in_another_dtype() {
    let scratch = Scratch::of(CASE);
    scratch.ok(CONVERT);
    scratch.ok("convert m.gguf again.gguf --dtype q8_0");
    scratch.ok("convert input direct.gguf --dtype q8_0");
    assert!(scratch.read("again.gguf") == scratch.read("direct.gguf"));
    scratch.refuses("convert q8_0.gguf x.gguf", &["no tokenizer", "--assets"]);
}

#[test]
fn other_dtypes_are_refused_with_the_way_to_get_them() {
    let scratch = Scratch::of(CASE);
    for dtype in ["q4_k_m", "Q6_K", "iq3_xs"] {
        scratch.refuses(&format!("{CONVERT} --dtype {dtype}"), &["llama-quantize"]);
    }
    scratch.refuses(&format!("{CONVERT} --dtype fp8"), &["fp8"]);
    scratch.refuses("convert input out --dtype q8_0", &["q8_0", "GGUF"]);
    scratch.refuses("convert q4_0.gguf m.gguf", &["q4_0"]);
    scratch.refuses("diff input q4_0.gguf", &["q4_0"]);
}

#[test]
fn settings_that_llama_cpp_would_not_follow_are_refused() {
    let refuses = |change, words| refuses_with(CONFIG, change, words);
    let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 8});
    refuses(json!({"model_type": "gemma"}), "gemma");
    refuses(json!({"rope_parameters": {"rope_type": "yarn"}}), "yarn");
    refuses(json!({"rope_scaling": {"type": "linear"}}), "linear");
    refuses(
        json!({"rope_scaling": {"rope_type": "llama3"}}),
        "rope_freqs",
    );
    refuses(
        json!({"model_type": "qwen3", "rope_scaling": llama3}),
        "llama3",
    );
    refuses(
        json!({"partial_rotary_factor": 0.5}),
        "partial_rotary_factor",
    );
    refuses(json!({"hidden_act": "gelu"}), "gelu");
    refuses(
        json!({"model_type": "mistral", "sliding_window": 8}),
        "sliding_window of 8",
    );
    refuses(
        json!({"model_type": "mistral", "max_position_embeddings": 8192}),
        "of 4096",
    );
    let slides = json!({"model_type": "qwen3", "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 0});
    refuses(slides, "sliding_window of 8");
    refuses(
        json!({"model_type": "qwen3", "attention_bias": true}),
        "attention_bias",
    );
    refuses(
        json!({"model_type": "qwen3_moe", "num_experts": 2}),
        "norm_topk_prob",
    );
    let dense = json!({"model_type": "qwen3_moe", "num_experts": 2, "norm_topk_prob": true, "mlp_only_layers": [0]});
    refuses(dense, "mlp_only_layers");
    refuses(json!({"intermediate_size": null}), "feed_forward_length");
    refuses(
        json!({"max_position_embeddings": 1u64 << 32}),
        "context_length",
    );
}

#[test]
fn qwen2_cannot_have_heads_of_another_size() {
    let scratch = Scratch::of(CASE);
    patch(
        &scratch,
        CONFIG,
        json!({"model_type": "qwen2", "head_dim": 16}),
    );
    scratch.refuses(
        &format!("{CONVERT} --exclude *self_attn*"),
        &["head_dim of 16"],
    );
}

#[test]
fn a_model_that_is_not_its_configs_is_refused() {
    let refuses = |change, words| refuses_with(CONFIG, change, words);
    refuses(json!({"num_hidden_layers": 2}), "model.layers.1.");
    refuses(json!({"num_hidden_layers": 0}), "has no model.layers.0.");
    refuses(json!({"num_hidden_layers": null}), "cannot be held against");
    refuses(json!({"attention_bias": true}), "q_proj.bias");
    refuses(
        json!({"num_key_value_heads": 4}),
        "k_proj.weight is [16, 32]",
    );
    refuses(json!({"tie_word_embeddings": false}), "lm_head.weight");
    refuses(json!({"vocab_size": 300}), "--vocab-size 266");

    let scratch = Scratch::of(CASE);
    scratch.refuses(&format!("{CONVERT} --exclude *up_proj*"), &["up_proj"]);
    let rename = format!("{CONVERT} --rename model.norm=score");
    scratch.refuses(&rename, &["no name for score.weight"]);
    scratch.ok(&format!("{CONVERT} --exclude *up_proj* --allow missing"));
    let problems = scratch.exits(1, "verify m.gguf --json", &[]).json();
    assert!(problems["problems"].to_string().contains("up_proj"));
}

#[test]
fn only_whole_weights_with_their_assets_are_taken() {
    let scratch = Scratch::of(CASE);
    scratch.ok("convert input bare/m.safetensors");
    let convert = "convert bare/m.safetensors m.gguf";
    scratch.refuses(convert, &["config.json", "--assets"]);
    scratch.write("bare/config.json", scratch.read(CONFIG));
    scratch.refuses(convert, &["tokenizer.json", "--assets"]);
    scratch.write("bare/tokenizer.model", "pieces");
    scratch.refuses(convert, &["SentencePiece"]);
    assert!(
        !scratch
            .ok(&format!("{convert} --assets input"))
            .stderr
            .contains("warning")
    );

    // The bytes of bf16, under a dtype of the same width.
    let mut weights = scratch.read("input/model.safetensors");
    let at = weights.windows(6).position(|it| it == b"\"BF16\"").unwrap();
    weights[at..at + 6].copy_from_slice(b"\"I16\" ");
    scratch.write("input/model.safetensors", weights);
    scratch.refuses("convert input other.gguf", &["int16"]);
    scratch.refuses("convert input other.gguf --dtype q8_0", &["int16"]);

    support::copy(
        &support::corpus("zero/stage2-tags/input"),
        &scratch.path("run"),
    );
    let with_optimizer = "convert run other.gguf --assets bare --state all";
    scratch.refuses(with_optimizer, &["--state model"]);
}

#[test]
fn an_adapter_must_be_merged() {
    let scratch = Scratch::of(CASE);
    let adapter = support::corpus("hf/peft-adapter/input/safetensors");
    support::copy(&adapter, &scratch.path("adapter"));
    scratch.refuses("convert adapter m.gguf --assets input", &["--merge-lora"]);
}

#[test]
fn the_embedding_and_the_head_must_agree() {
    let scratch = Scratch::of(CASE);
    scratch.ok(CONVERT);
    // A save may keep either name of a tied weight.
    scratch.ok("convert input head.gguf --rename model.embed_tokens=lm_head");
    scratch.ok("diff m.gguf head.gguf");

    patch(&scratch, CONFIG, json!({"vocab_size": 264}));
    scratch.exits(0, "convert input padded.gguf", &["--vocab-size 264"]);
    scratch.ok("convert input cropped.gguf --vocab-size 264");
    assert_eq!(header(&scratch, "cropped.gguf").tensors[0].shape, [264, 32]);
    scratch.refuses("convert input x.gguf --vocab-size 200", &["has 200 rows"]);

    patch(&scratch, CONFIG, json!({"tie_word_embeddings": false}));
    let embedding = ("model.embed_tokens.weight", &[2, 32][..], &[0.0; 64][..]);
    let head = ("lm_head.weight", &[1, 32][..], &[0.0; 32][..]);
    scratch.write_tensors("input/model.safetensors", &[embedding, head]);
    scratch.refuses("convert input x.gguf --allow missing", &["output layer 1"]);
}

#[test]
fn a_tokenizer_that_llama_cpp_would_run_otherwise_is_refused() {
    let refuses = |change, words| refuses_with(TOKENIZER, change, words);
    refuses(json!({"model": {"byte_fallback": true}}), "SentencePiece");
    refuses(
        json!({"model": {"type": "Unigram", "vocab": [["a", 0.5]]}}),
        "Unigram",
    );
    refuses(
        json!({"model": {"end_of_word_suffix": "</w>"}}),
        "end_of_word_suffix",
    );
    refuses(
        json!({"model": {"ignore_merges": true}}),
        "ignore_merges true",
    );
    refuses(
        json!({"model": {"merges": [["a"]]}}),
        "a merge of two tokens",
    );
    refuses(
        json!({"model": {"vocab": {"new": 5}}}),
        "both have the id 5",
    );
    refuses(json!({"normalizer": {"type": "Lowercase"}}), "Lowercase");
    refuses(
        json!({"pre_tokenizer": {"type": "Whitespace"}}),
        "Whitespace",
    );
    refuses(
        json!({"pre_tokenizer": {"add_prefix_space": true}}),
        "pre_tokenizer",
    );
    refuses(
        json!({"post_processor": {"type": "BertProcessing"}}),
        "BertProcessing",
    );
    refuses(
        json!({"added_tokens": [{"id": 264, "content": "a"}]}),
        "two ids",
    );
    refuses(
        json!({"added_tokens": [{"id": 266, "content": "<x>"}]}),
        "266 rows",
    );
    refuses(
        json!({"added_tokens": [{"id": 264, "content": "<x>", "lstrip": true}]}),
        "lstrip",
    );
    refuses(starts_with(&[1, 1]), "at most one token");
    refuses(starts_with(&[266]), "adds the id 266");
    refuses_with(
        SETTINGS,
        json!({"added_tokens_decoder": {"x": {}}}),
        "not understood",
    );
}

/// A post-processor that puts these ids before each text.
fn starts_with(ids: &[u32]) -> Json {
    json!({"post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "start"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"start": {"ids": ids}},
    }})
}

#[test]
fn special_tokens_come_from_the_tokenizer_and_then_the_configs() {
    let scratch = Scratch::of(CASE);
    let convert = || {
        scratch.ok("convert input m.gguf --force");
        header(&scratch, "m.gguf")
    };
    let adds_bos = |header: &Header| header.get("tokenizer.ggml.add_bos_token").cloned();
    assert_eq!(adds_bos(&convert()), Some(Value::Bool(false)));

    patch(&scratch, TOKENIZER, starts_with(&[0]));
    patch(&scratch, CONFIG, json!({"eos_token_id": [7, 2]}));
    let added = json!({"265": {"content": "<end>", "special": true}});
    patch(
        &scratch,
        SETTINGS,
        json!({"added_tokens_decoder": added, "eos_token": {"content": "<end>"}}),
    );
    let written = convert();
    assert_eq!(adds_bos(&written), Some(Value::Bool(true)));
    let ids = ["bos", "eos", "eot", "eom"].map(|role| token_id(&written, role));
    assert_eq!(ids, [0, 265, 7, 2].map(Some));

    patch(&scratch, SETTINGS, json!({"eos_token": null}));
    assert_eq!(token_id(&convert(), "eos"), Some(7));
    patch(&scratch, CONFIG, json!({"eos_token_id": null}));
    scratch.write("input/generation_config.json", "{}");
    scratch.refuses("convert input x.gguf", &["no token ends a text"]);
}

#[test]
fn each_spelling_of_a_tokenizer_gives_the_same_file() {
    let scratch = Scratch::of(CASE);
    scratch.ok(CONVERT);
    let assert_same = || {
        scratch.ok("convert input again.gguf --force");
        assert!(scratch.read("again.gguf") == scratch.read("m.gguf"));
    };
    let template = String::from_utf8(scratch.read("input/chat_template.jinja")).unwrap();
    let written = header(&scratch, "m.gguf");
    assert_eq!(
        written.get("tokenizer.chat_template"),
        Some(&template.as_str().into())
    );
    let as_on_windows = format!("\u{feff}{}", template.replace('\n', "\r\n"));
    scratch.write("input/chat_template.jinja", as_on_windows);
    assert_same();

    std::fs::remove_file(scratch.path("input/chat_template.jinja")).unwrap();
    for listed in [
        json!(template),
        json!([{"name": "default", "template": template}]),
    ] {
        patch(&scratch, SETTINGS, json!({"chat_template": listed}));
        assert_same();
    }

    let tokenizer: Json = serde_json::from_slice(&scratch.read(TOKENIZER)).unwrap();
    let joined = |pair: &Json| {
        format!(
            "{} {}",
            pair[0].as_str().unwrap(),
            pair[1].as_str().unwrap()
        )
    };
    let merges: Vec<_> = tokenizer["model"]["merges"]
        .as_array()
        .unwrap()
        .iter()
        .map(joined)
        .collect();
    patch(
        &scratch,
        TOKENIZER,
        json!({"model": {"merges": merges, "type": null}}),
    );
    assert_same();
}

#[test]
fn a_link_out_of_the_folder_is_not_put_into_the_file() {
    let scratch = Scratch::of(CASE);
    scratch.write("private.txt", "private");
    let template = scratch.path("input/chat_template.jinja");
    std::fs::remove_file(&template).unwrap();
    std::os::unix::fs::symlink("../private.txt", template).unwrap();
    scratch.refuses(CONVERT, &["is a link"]);
}

#[test]
fn the_way_back_is_refused_where_the_keys_give_no_true_config() {
    let scratch = Scratch::of(CASE);
    let rope = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 8});
    patch(&scratch, CONFIG, json!({"rope_parameters": rope}));
    scratch.ok(CONVERT);
    scratch.ok("diff input m.gguf");
    scratch.ok("verify m.gguf");
    scratch.refuses("convert m.gguf out", &["rope_freqs.weight", "--assets"]);
    scratch.ok("convert m.gguf out --assets input");

    let mut other = scratch.read("q8_0.gguf");
    let at = other.windows(5).position(|it| it == b"llama").unwrap();
    other[at..at + 5].copy_from_slice(b"mamba");
    scratch.write("other.gguf", other);
    scratch.refuses("convert other.gguf folder", &["mamba", "--to safetensors"]);
    scratch.ok("convert other.gguf m.safetensors");
}

#[test]
fn a_new_model_is_one_data_file() {
    let scratch = Scratch::of(CASE);
    scratch.ok(CONVERT);
    patch(&scratch, CONFIG, json!({"model_type": "alpaca"}));
    let file = "[model]\ntypes = ['alpaca']\ninclude = ['llama']\nforms = { gguf = 'read' }\n";
    scratch.write("alpaca.toml", file);
    scratch.ok("convert input alpaca.gguf --rules alpaca.toml");
    assert!(scratch.read("alpaca.gguf") == scratch.read("m.gguf"));
}
