//! A Hugging Face folder that reslice writes is the source's model, and holds nothing else.
#![allow(clippy::unwrap_used)]

mod support;

use std::os::unix::fs::symlink;

use serde_json::{Value, json};
use support::Scratch;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const LAYERS: [&str; 2] = [
    "model.layers.0.mlp.up_proj.weight",
    "model.layers.1.mlp.up_proj.weight",
];
const LLAMA: [&str; 4] = [EMBEDDING, LAYERS[0], LAYERS[1], HEAD];

/// The rest of a layer of Llama.
const IN_LAYER: [&str; 8] = [
    "input_layernorm",
    "post_attention_layernorm",
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.down_proj",
];

/// `names`, and what makes a whole Llama of them if they have its layers.
fn completed(names: &[&str]) -> Vec<String> {
    let mut all: Vec<String> = names.iter().map(|name| name.to_string()).collect();
    for layer in names
        .iter()
        .filter_map(|name| name.strip_suffix("mlp.up_proj.weight"))
    {
        all.extend(IN_LAYER.map(|module| format!("{layer}{module}.weight")));
        all.extend(
            layer
                .strip_suffix("layers.0.")
                .map(|base| format!("{base}norm.weight")),
        );
    }
    all
}

/// Tensors of a model of width 2 with `rows` tokens, of which no two are equal.
fn write_weights(scratch: &Scratch, file: &str, names: &[&str], rows: u64) {
    write_values(scratch, file, names, rows, |at| at as f32);
}

fn write_values(scratch: &Scratch, file: &str, names: &[&str], rows: u64, value: fn(usize) -> f32) {
    let names = completed(names);
    let shape = |name: &String| match name {
        _ if name.contains("norm") => vec![2],
        _ if name.contains("down_proj") || name.contains("o_proj") => vec![2, 3],
        _ if name.contains("layers") => vec![3, 2],
        _ => vec![rows, 2],
    };
    let shapes: Vec<_> = names.iter().map(shape).collect();
    let values: Vec<_> = shapes
        .iter()
        .enumerate()
        .map(|(at, shape)| vec![value(at); shape.iter().product::<u64>() as usize])
        .collect();
    let tensors: Vec<_> = (0..names.len())
        .map(|at| (&names[at][..], &shapes[at][..], &values[at][..]))
        .collect();
    scratch.write_tensors(file, &tensors);
}

/// A folder `in` with these tensors, and the config of a Llama with 2 layers and 5 tokens, after `changes`.
fn model(names: &[&str], changes: Value) -> Scratch {
    let scratch = Scratch::empty();
    write_weights(&scratch, "in/model.safetensors", names, 5);
    let mut config = json!({"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2,
        "vocab_size": 5, "hidden_size": 2, "intermediate_size": 3, "num_attention_heads": 1, "head_dim": 3});
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    scratch.write("in/config.json", config.to_string());
    scratch
}

fn config(scratch: &Scratch, folder: &str) -> Value {
    serde_json::from_slice(&scratch.read(&format!("{folder}/config.json"))).unwrap()
}

#[track_caller]
fn converts_quietly(scratch: &Scratch, line: &str) {
    let said = scratch.ok(line).stderr;
    assert!(!said.contains("warning"), "{said}");
}

#[test]
fn the_config_counts_the_layers_that_there_are() {
    for (changes, word) in [
        (
            json!({"num_hidden_layers": 3}),
            "model.layers.2 with random values",
        ),
        (json!({"num_hidden_layers": 1}), "ignore model.layers.1"),
        (
            json!({"model_type": "new", "num_hidden_layers": null, "n_layer": 3}),
            "n_layer 3",
        ),
        (
            json!({"model_type": "new", "text_config": {"num_hidden_layers": 3}}),
            "text_config.num_hidden_layers 3",
        ),
    ] {
        let scratch = model(&LLAMA, changes);
        scratch.refuses("convert in out", &[word, "--allow missing"]);
        scratch.refuses("convert in out --exclude *.inv_freq", &[word]);
        scratch.exits(0, "convert in out --allow missing", &[word]);
    }
    converts_quietly(
        &model(
            &LLAMA,
            json!({"model_type": "new", "num_hidden_layers": 1, "num_nextn_predict_layers": 1}),
        ),
        "convert in out",
    );
    model(&LLAMA, json!({})).exits(
        0,
        "convert in out --exclude *.layers.0.*",
        &["model.layers.0 with random values"],
    );

    let halves = [
        "encoder.block.0.w",
        "encoder.block.1.w",
        "decoder.block.0.w",
    ];
    let t5 = |decoder| json!({"model_type": "like_t5", "num_hidden_layers": null, "num_layers": 2, "num_decoder_layers": decoder});
    converts_quietly(&model(&halves, t5(1)), "convert in out");
    model(&halves, t5(2)).refuses("convert in out", &["decoder.block.1"]);
}

#[test]
fn the_vocabulary_follows_edits_and_growth_and_nothing_else() {
    let scratch = model(&LLAMA, json!({"pad_token_id": 2}));
    converts_quietly(&scratch, "convert in cropped --vocab-size 4");
    assert_eq!(config(&scratch, "cropped")["vocab_size"], 4);
    scratch.refuses("convert in out --vocab-size 2", &["pad_token_id"]);
    scratch.ok("convert in like --like cropped");
    assert_eq!(config(&scratch, "like")["vocab_size"], 4);
    scratch.exits(0, "convert in grown --assets cropped", &["--vocab-size 4"]);
    assert_eq!(config(&scratch, "grown")["vocab_size"], 5);
    scratch.refuses(
        "convert cropped out --assets in",
        &["vocab_size of 5", "4 rows"],
    );

    let scratch = model(
        &LLAMA,
        json!({"model_type": "like_llava", "text_config": {"num_hidden_layers": 2}}),
    );
    scratch.ok("convert in out --vocab-size 4");
    let written = config(&scratch, "out");
    assert_eq!(
        [
            &written["vocab_size"],
            &written["text_config"]["vocab_size"]
        ],
        [4, 4]
    );

    model(&["w"], json!({})).refuses(
        "convert in out.safetensors --vocab-size 4",
        &["no embedding"],
    );
    model(&LLAMA, json!({"intermediate_size": 4}))
        .refuses("convert in out", &[LAYERS[0], "[3, 2]", "[4, 2]"]);
}

#[test]
fn what_is_missing_extra_or_misshapen_is_named_by_convert_and_verify() {
    let key = "model.layers.1.self_attn.k_proj.weight";
    let whole = model(&LLAMA, json!({}));
    whole.ok("verify in");
    whole.exits(0, &format!("convert in part --exclude {key}"), &[key]);
    whole.refuses("convert part out", &[key, "--allow missing"]);
    whole.refuses("convert part out --exclude *.inv_freq --keep-names", &[key]);
    whole.exits(1, "verify part", &[key, "missing"]);

    let bias = "model.layers.1.mlp.up_proj.bias";
    let extra = model(&[&LLAMA[..], &[bias]].concat(), json!({}));
    extra.refuses("convert in out", &[bias]);
    extra.exits(1, "verify in", &[bias, "extra"]);

    let misshapen = model(
        &LLAMA,
        json!({"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 1}),
    );
    misshapen.refuses("convert in out", &[key, "[1, 2]"]);
    misshapen.exits(1, "verify in", &[key, "[1, 2]"]);
    model(&LLAMA[..3], json!({})).exits(1, "verify in", &[HEAD]);

    let unknown = model(
        &[&LLAMA[..], &[bias]].concat(),
        json!({"model_type": "new"}),
    );
    converts_quietly(&unknown, "convert in out");
    unknown.ok("verify in");
}

#[test]
fn the_head_is_tied_as_the_config_says() {
    let tied = json!({"tie_word_embeddings": true});
    model(&LLAMA[..3], json!({})).refuses("convert in out", &[HEAD, "tie_word_embeddings"]);
    converts_quietly(&model(&LLAMA[..3], tied.clone()), "convert in out");
    converts_quietly(
        &model(
            &[EMBEDDING, LAYERS[0], LAYERS[1], "score.weight"],
            json!({"architectures": ["LlamaForSequenceClassification"]}),
        ),
        "convert in out",
    );
    converts_quietly(
        &model(
            &[
                "embed_tokens.weight",
                "layers.0.mlp.up_proj.weight",
                "layers.1.mlp.up_proj.weight",
            ],
            json!({}),
        ),
        "convert in out",
    );
    model(&LLAMA, json!({})).exits(0, "convert in out --exclude lm_head.*", &[HEAD]);

    let scratch = model(&LLAMA, tied);
    scratch.refuses(
        "convert in out --keep-names",
        &[HEAD, "tie_word_embeddings to be false"],
    );
    write_values(&scratch, "in/model.safetensors", &LLAMA, 5, |_| 0.1);
    converts_quietly(
        &scratch,
        "convert in out --dtype bf16 --keep-dtype lm_head.*",
    );
    converts_quietly(
        &scratch,
        "convert out/model.safetensors again --exclude lm_head.* --assets in",
    );
}

#[test]
fn names_are_those_that_from_pretrained_loads() {
    for model_type in ["llama", "new"] {
        let scratch = model(&LLAMA, json!({"model_type": model_type}));
        scratch.ok("convert in net.safetensors --rename ^=net.");
        scratch.refuses(
            "convert net.safetensors out --assets in",
            &["embed_tokens", "--strip-prefix net."],
        );
        scratch.refuses(
            "convert in out --rename ^=model.",
            &["--strip-prefix model."],
        );
        write_weights(
            &scratch,
            "full/model.safetensors",
            &[&LLAMA[..], &["model.layers.1.norm.weight"]].concat(),
            5,
        );
        scratch.refuses(
            "convert in out --assets full",
            &["model.layers.1.norm.weight", "--allow missing"],
        );
    }
    converts_quietly(
        &model(&["anything"], json!({"model_type": "new"})),
        "convert in out",
    );
}

#[test]
fn configs_are_json_as_python_reads_it() {
    let scratch = model(&["w"], json!({}));
    let text = r#"{"model_type": "mamba2", "time_step_limit": [0.0, Infinity], "transformers_weights": "a.safetensors"}"#;
    scratch.write("in/config.json", text);
    scratch.ok("convert in out");
    assert_eq!(
        scratch.read("out/config.json"),
        text.replace("a.safe", "model.safe").as_bytes()
    );
    scratch.write("in/generation_config.json", "{");
    scratch.refuses("convert in other", &["generation_config.json"]);
    for text in [&text[..40], r#"{"model_type": "x",}"#, "[]", ""] {
        scratch.write("in/config.json", text);
        scratch.refuses("convert in other", &["in/config.json"]);
    }
}

#[test]
fn no_weights_are_added_beside_a_rival() {
    let scratch = Scratch::of("zero/stage3-bf16-w4");
    for rival in ["model.safetensors", "model.safetensors.index.json"] {
        scratch.write(&format!("{rival}.d/{rival}"), "old");
        scratch.refuses(
            &format!("zero-to-fp32 input {rival}.d"),
            &[rival, "from_pretrained"],
        );
    }
    let scratch = Scratch::of("megatron/llama-tp2-pp2-bf16");
    scratch.write("hf/model.safetensors", "old");
    scratch.refuses(
        "convert input hf --stage 1 --max-shard-size 1KB",
        &["hf/model.safetensors"],
    );
}

#[test]
fn a_new_model_inherits_no_asset_of_another() {
    let scratch = Scratch::of("hf/trainer");
    let again = "convert input out --force";
    scratch.ok("convert input out");
    scratch.write("out/chat_template.jinja", "mine");
    scratch.ok(&format!("{again} --dtype bf16"));
    assert_eq!(scratch.read("out/chat_template.jinja"), b"mine");

    scratch.write("out/tokenizer_config.json", "{}");
    let inline = r#"{"chat_template": "new"}"#;
    scratch.write("input/checkpoint-10/tokenizer_config.json", inline);
    scratch.refuses(again, &["tokenizer_config.json", "chat_template.jinja"]);
    std::fs::remove_file(scratch.path("out/chat_template.jinja")).unwrap();
    scratch.ok(again);

    scratch.write("out/config.json", r#"{"model_type": "gpt2"}"#);
    std::fs::remove_file(scratch.path("input/checkpoint-10/generation_config.json")).unwrap();
    scratch.refuses(again, &["config.json", "generation_config.json"]);
}

#[test]
fn what_the_index_omits_is_kept() {
    let scratch = Scratch::empty();
    write_weights(
        &scratch,
        "in/model-00001-of-00002.safetensors",
        &["a", "b"],
        1,
    );
    write_weights(&scratch, "in/model-00002-of-00002.safetensors", &["c"], 1);
    write_weights(
        &scratch,
        "in/model-00003-of-00003.safetensors",
        &["stale"],
        1,
    );
    scratch.write(
        "in/model.safetensors.index.json",
        r#"{"weight_map": {"a": "model-00001-of-00002.safetensors"}}"#,
    );
    scratch.ok("convert in out.safetensors");
    assert_eq!(
        Vec::from_iter(scratch.digests("out.safetensors").into_keys()),
        ["a", "b", "c"]
    );
    write_weights(&scratch, "in/model-00002-of-00002.safetensors", &["b"], 1);
    scratch.refuses("convert in other.safetensors", &["two shards hold b"]);
}

#[test]
fn a_template_that_takes_nothing_is_refused() {
    let scratch = model(&["w"], json!({}));
    for name in ["other", "w"] {
        scratch.write_tensors("like.safetensors", &[(name, &[1], &[0.0])]);
        scratch.refuses(
            "convert in out.safetensors --like like.safetensors",
            &["template", "--allow missing"],
        );
    }
    scratch.exits(
        0,
        "convert in out.safetensors --like like.safetensors --allow missing",
        &["template"],
    );
}

#[test]
fn only_the_code_that_is_named_or_imported_is_copied() {
    let map = json!({"AutoModel": "net.Net", "AutoConfig": "org/repo--elsewhere.Config"});
    let scratch = model(&["w"], json!({"model_type": "new", "auto_map": map}));
    scratch.write(
        "in/tokenizer_config.json",
        r#"{"auto_map": {"AutoTokenizer": ["words.Slow", null]}}"#,
    );
    scratch.write(
        "in/preprocessor_config.json",
        r#"{"auto_map": {"AutoProcessor": "pixels.Processor"}}"#,
    );
    scratch.write(
        "in/net.py",
        "import torch\nfrom . import (a,  # why\n  b as c)\nif x:\n  from .ops.fast import f\n# import train",
    );
    scratch.write(
        "in/ops/fast.py",
        "from ..net import Net\nfrom .. import d\nfrom ...outside import e",
    );
    for name in [
        "a",
        "b",
        "d",
        "words",
        "pixels",
        "train",
        "elsewhere",
        "modeling_old",
        "ops/other",
        "../outside",
    ] {
        scratch.write(&format!("in/{name}.py"), "");
    }
    scratch.ok("convert in out");
    let code: Vec<_> = scratch
        .files("out")
        .into_iter()
        .filter(|name| name.ends_with(".py"))
        .collect();
    assert_eq!(
        code,
        [
            "a.py",
            "b.py",
            "d.py",
            "net.py",
            "ops/fast.py",
            "pixels.py",
            "words.py"
        ]
    );
}

#[test]
fn a_link_is_followed_only_within_its_folder_or_the_hub_cache() {
    for (link, target) in [
        ("tokenizer.json", "../home/secret.jinja"),
        ("additional_chat_templates", "../home"),
    ] {
        let scratch = model(&LLAMA, json!({}));
        scratch.write("home/secret.jinja", "secret");
        scratch.write("in/vocab.txt", "words");
        symlink("vocab.txt", scratch.path("in/merges.txt")).unwrap();
        symlink(target, scratch.path("in").join(link)).unwrap();
        scratch.refuses("convert in out", &[link, "outside its folder"]);
        scratch.ok("convert in out --allow missing");
        assert_eq!(
            scratch.files("out"),
            [
                "config.json",
                "merges.txt",
                "model.safetensors",
                "vocab.txt"
            ]
        );
    }
    let scratch = Scratch::empty();
    write_weights(&scratch, "cache/snapshots/x/model.safetensors", &["w"], 1);
    scratch.write("cache/blobs/1f", "words");
    symlink(
        "../../blobs/1f",
        scratch.path("cache/snapshots/x/tokenizer.json"),
    )
    .unwrap();
    scratch.ok("convert cache/snapshots/x out");
    assert_eq!(scratch.read("out/tokenizer.json"), b"words");
}

#[test]
fn a_reshard_copies_no_side_file_through_a_link_out() {
    for (case, link, flag) in [
        ("megatron/meta-llama3-mp2", "input/tokenizer.model", "--tp"),
        (
            "zero/trainer-stage3-w2",
            "input/checkpoint-2/notes.txt",
            "--world-size",
        ),
    ] {
        let scratch = Scratch::of(case);
        scratch.write("secret", "secret");
        symlink(scratch.path("secret"), scratch.path(link)).unwrap();
        scratch.refuses(
            &format!("reshard input out {flag} 1"),
            &[link, "outside its folder"],
        );
    }
}

#[test]
fn metas_embedding_is_cut_as_its_generation_does() {
    let scratch = Scratch::of("megatron/meta-llama3-mp2");
    scratch.ok("reshard input one --tp 1");
    let params = String::from_utf8(scratch.read("one/params.json")).unwrap();
    for (vocabulary, shape) in [("34", "[17,24]"), ("-1", "[34,12]")] {
        scratch.write("one/params.json", params.replace("34", vocabulary));
        converts_quietly(&scratch, "reshard one two --tp 2 --force");
        scratch.ok("convert two/consolidated.00.pth rank.safetensors --force");
        assert!(scratch.digests("rank.safetensors")["tok_embeddings.weight"].contains(shape));
    }
    scratch.write("one/params.json", params.replace("10000.0", "1000000.0"));
    scratch.refuses(
        "reshard one other --tp 2",
        &["tok_embeddings.weight", "[[split]]"],
    );
}

#[test]
fn accelerates_second_model_is_named() {
    let scratch = Scratch::empty();
    for name in ["save/model.safetensors", "save/model_1.safetensors"] {
        scratch.write_tensors(name, &[("w", &[1], &[1.0])]);
    }
    scratch.exits(
        0,
        "convert save out.safetensors",
        &["save/model_1.safetensors"],
    );
}
