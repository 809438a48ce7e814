//! The classes of a model type, and the other names that transformers saves them under.
#![allow(clippy::unwrap_used)]

mod support;

use std::collections::BTreeSet;

use reslice::Checkpoint;
use reslice_models::Architecture;
use serde_json::{Value, json};
use support::Scratch;

/// A small config of each type.
const CONFIGS: &str = include_str!("../../reslice-models/tests/configs.json");

/// The config and the tensors of a model. No two tensors are equal, unless they were made so.
#[derive(Clone)]
struct Model {
    config: Value,
    tensors: Vec<(String, Vec<u64>, Vec<f32>)>,
}

impl Model {
    fn empty(config: Value) -> Self {
        Self {
            config,
            tensors: Vec::new(),
        }
    }

    /// In the published form, without a head. `changes` go over its config.
    fn of(model_type: &str, class: &str, changes: Value) -> Self {
        let mut config = serde_json::from_str::<Value>(CONFIGS).unwrap()[model_type].take();
        config["architectures"] = json!([class]);
        config
            .as_object_mut()
            .unwrap()
            .extend(changes.as_object().cloned().unwrap_or_default());
        let file = Architecture::of_type(model_type).unwrap().unwrap();
        let listed = file.tensors(&config, &Checkpoint::default()).unwrap();
        let mut model = Self::empty(config);
        for tensor in listed.iter().filter(|it| !it.is_optional) {
            let shape: Vec<u64> = tensor.shape.iter().map(|it| it.unwrap_or(6)).collect();
            model = model.with(&tensor.name, &shape);
        }
        model
    }

    fn with(self, name: &str, shape: &[u64]) -> Self {
        let value = self.tensors.len() as f32 + 1.001;
        self.with_value(name, shape, value)
    }

    fn with_value(mut self, name: &str, shape: &[u64], value: f32) -> Self {
        let values = vec![value; shape.iter().product::<u64>() as usize];
        self.tensors.push((name.into(), shape.into(), values));
        self
    }

    /// With an output layer of this name, in the shape of the embedding.
    fn with_head(self, name: &str) -> Self {
        let mut tensors = self.tensors.iter();
        let is_embedding = |name: &str| {
            ["embed_tokens.weight", "embeddings.weight"]
                .iter()
                .any(|end| name.ends_with(end))
                || name == "embed.weight"
        };
        let shape = tensors.find(|it| is_embedding(&it.0)).unwrap().1.clone();
        self.with(name, &shape)
    }

    fn renamed(mut self, from: &str, to: &str) -> Self {
        assert!(self.tensors.iter().any(|it| it.0.contains(from)), "{from}");
        for (name, ..) in &mut self.tensors {
            *name = name.replacen(from, to, 1);
        }
        self
    }

    fn write(&self, scratch: &Scratch, folder: &str) {
        let tensors = self
            .tensors
            .iter()
            .map(|it| (it.0.as_str(), &it.1[..], &it.2[..]));
        scratch.write_tensors(
            &format!("{folder}/model.safetensors"),
            &Vec::from_iter(tensors),
        );
        scratch.write(&format!("{folder}/config.json"), self.config.to_string());
    }

    /// A scratch folder that has it as `in`.
    fn saved(&self) -> Scratch {
        let scratch = Scratch::empty();
        self.write(&scratch, "in");
        scratch
    }

    fn names(&self) -> BTreeSet<String> {
        self.tensors.iter().map(|it| it.0.clone()).collect()
    }
}

fn untied() -> Value {
    json!({"tie_word_embeddings": false})
}

/// The names that `in` gets in a DCP save, which is left as `dcp`.
fn names_in_memory(scratch: &Scratch) -> BTreeSet<String> {
    scratch.ok("convert in dcp --to dcp");
    scratch.ok("convert dcp flat.safetensors");
    scratch.digests("flat.safetensors").into_keys().collect()
}

#[test]
fn a_language_model_is_refused_under_the_config_of_one_with_vision() {
    for model_type in ["gemma3", "gemma4", "llama4", "llava", "mistral3"] {
        let mut model = Model::of("llama", "LlamaForCausalLM", Value::Null);
        model.config = Model::of(model_type, "AnyForConditionalGeneration", Value::Null).config;
        model
            .saved()
            .refuses("convert in out", &["random weights", "--allow missing"]);
    }
}

#[test]
fn equal_values_in_a_template_show_its_ties() {
    const EMBEDDING: &str = "bert.embeddings.word_embeddings.weight";
    let model = |matrix, bias| {
        Model::empty(json!({}))
            .with_value(EMBEDDING, &[3, 2], matrix)
            .with_value("cls.predictions.bias", &[3], bias)
    };
    let scratch = model(5.0, 6.0).saved();
    let template = |value| {
        model(value, 0.0)
            .with_value("cls.predictions.decoder.weight", &[3, 2], value)
            .with_value("cls.predictions.decoder.bias", &[3], 0.0)
            .with_value("other.weight", &[3, 2], 9.0)
            .with_value("other.bias", &[3], 0.0)
    };
    template(1.0).write(&scratch, "fresh");
    scratch.ok("convert in out.safetensors --like fresh");
    let (out, fresh) = (
        scratch.digests("out.safetensors"),
        scratch.digests("fresh/model.safetensors"),
    );
    assert_ne!(out[EMBEDDING], fresh[EMBEDDING]);
    assert_eq!(out["cls.predictions.decoder.weight"], out[EMBEDDING]);
    assert_eq!(
        out["cls.predictions.decoder.bias"],
        out["cls.predictions.bias"]
    );
    assert_eq!(out["other.weight"], fresh["other.weight"]);
    assert_eq!(out["other.bias"], fresh["other.bias"]);

    template(0.0).write(&scratch, "zeros");
    scratch.exits(
        0,
        "convert in zeros.safetensors --like zeros",
        &["cls.predictions.decoder.weight"],
    );
}

#[test]
fn a_narrower_dtype_leaves_routing_biases_in_fp32() {
    let biases = ["mlp.gate.e_score_correction_bias", "mlp.router.expert_bias"];
    let model = Model::empty(json!({})).with("mlp.up.bias", &[2]);
    let scratch = model.with(biases[0], &[2]).with(biases[1], &[2]).saved();
    scratch.ok("convert in out.safetensors --dtype bf16");
    let (out, source) = (
        scratch.digests("out.safetensors"),
        scratch.digests("in/model.safetensors"),
    );
    assert_ne!(out["mlp.up.bias"], source["mlp.up.bias"]);
    for name in biases {
        assert_eq!(out[name], source[name]);
    }
}

#[test]
fn a_classifier_must_have_its_head() {
    let model = Model::of("qwen3", "Qwen3ForSequenceClassification", untied());
    model.saved().refuses("convert in out", &["score.weight"]);
    model
        .clone()
        .with_head("lm_head.weight")
        .saved()
        .exits(1, "verify in", &["score.weight"]);
    let scratch = model.with("score.weight", &[1, 6]).saved();
    assert!(!scratch.ok("verify in").stderr.contains("score.weight"));
    scratch.ok("convert in out");
    scratch.exits(0, "convert in part --exclude score.*", &["score.weight"]);
}

#[test]
fn a_model_for_questions_may_lie_under_transformer() {
    let model = Model::of("llama", "LlamaForQuestionAnswering", untied());
    let mut model = model
        .renamed("model.", "transformer.")
        .with("qa_outputs.weight", &[2, 6]);
    model.saved().ok("convert in out");
    model.tensors.retain(|it| it.0 != "transformer.norm.weight");
    model
        .saved()
        .exits(1, "verify in", &["transformer.norm.weight is missing"]);
}

#[test]
fn a_task_head_and_a_base_model_get_no_prefix_in_memory() {
    let classifier = Model::of("gemma3", "Gemma3ForSequenceClassification", Value::Null);
    let names = names_in_memory(&classifier.with("score.weight", &[1, 6]).saved());
    assert_eq!(
        Vec::from_iter(names.iter().filter(|it| !it.starts_with("model."))),
        ["score.weight"]
    );

    for (model_type, class) in [("gemma3", "Gemma3Model"), ("llava", "LlavaModel")] {
        let model = Model::of(model_type, class, Value::Null);
        let scratch = model.saved();
        let in_memory = model
            .renamed("language_model.model.", "language_model.")
            .renamed("vision_model.", "");
        assert_eq!(names_in_memory(&scratch), in_memory.names());
        scratch.ok("convert dcp out --assets in");
        scratch.ok("diff in out --keep-names");
    }

    let model = Model::of("qwen2_5_vl", "Qwen2_5_VLModel", Value::Null)
        .renamed("model.", "language_model.");
    let scratch = model.saved();
    scratch.ok("verify in");
    assert_eq!(names_in_memory(&scratch), model.names());
}

#[test]
fn the_base_model_of_deepseek_v4_is_converted_and_that_of_kimi_refused() {
    let scratch = Model::of("deepseek_v4", "DeepseekV4Model", untied()).saved();
    let names = names_in_memory(&scratch);
    assert!(
        names.contains("embed_tokens.weight") && names.contains("layers.0.input_layernorm.weight")
    );
    scratch.ok("convert dcp out --assets in");
    scratch.ok("diff in out --keep-names");

    let model = Model::of("kimi_k25", "Kimi_K25Model", untied());
    let scratch = model.renamed("model.layers.", "blocks.").saved();
    scratch.refuses(
        "convert in dcp --to dcp",
        &["Kimi_K25Model", "--keep-names"],
    );
}

#[test]
fn the_other_names_of_save_pretrained_are_read() {
    let cases: [(_, _, &[_]); 5] = [
        (
            "qwen3_5_text",
            "lm_head.weight",
            &[("model.", "model.language_model.")],
        ),
        (
            "qwen3_5_moe_text",
            "lm_head.weight",
            &[("model.", "model.language_model.")],
        ),
        (
            "deepseek_v4",
            "head.weight",
            &[
                ("attn.kv_norm.", "attn.norm."),
                ("layers.", "model.layers."),
            ],
        ),
        (
            "kimi_linear",
            "lm_head.weight",
            &[(".mlp.", ".block_sparse_moe.")],
        ),
        (
            "kimi_k25",
            "language_model.lm_head.weight",
            &[
                ("model.layers.", "model.blocks."),
                ("patch_embed.proj", "encoder.patch_embed.proj"),
            ],
        ),
    ];
    for (model_type, head, renames) in cases {
        let published = Model::of(model_type, "AnyForCausalLM", untied()).with_head(head);
        let saved = renames.iter().fold(published.clone(), |model, (from, to)| {
            model.renamed(from, to)
        });
        let scratch = saved.saved();
        published.write(&scratch, "published");
        scratch.ok("verify in");
        scratch.ok("convert in dcp --to dcp");
        scratch.ok("convert dcp out --assets in");
        scratch.ok("diff out published --keep-names");
    }
}

#[test]
fn dcp_gets_every_name_of_a_tied_weight() {
    let tied = json!({"tie_word_embeddings": true});
    let other = |model_type: &str, class: &str, embedding| {
        Model::empty(json!({"model_type": model_type, "architectures": [class]}))
            .with(embedding, &[3, 2])
    };
    let mut encoder = Model::of("t5", "T5ForTokenClassification", Value::Null);
    for (name, ..) in &mut encoder.tensors {
        name.insert_str(0, "transformer.");
    }
    let cases = [
        (
            Model::of("llama4", "Llama4ForConditionalGeneration", tied.clone()),
            "language_model.lm_head.weight",
        ),
        (
            Model::of("gpt2", "GPT2DoubleHeadsModel", tied),
            "lm_head.weight",
        ),
        (encoder, "transformer.encoder.embed_tokens.weight"),
        (
            other("opt", "OPTForCausalLM", "model.decoder.embed_tokens.weight"),
            "lm_head.weight",
        ),
        (
            other(
                "whisper",
                "WhisperForCausalLM",
                "model.decoder.embed_tokens.weight",
            ),
            "proj_out.weight",
        ),
    ];
    for (model, copy) in cases {
        let scratch = model.saved();
        assert_eq!(
            Vec::from_iter(names_in_memory(&scratch).difference(&model.names())),
            [copy]
        );
        scratch.ok("diff dcp in");
    }
}

#[test]
fn the_form_in_memory_may_be_kept_and_its_vocabulary_cropped() {
    for (model_type, head) in [
        ("deepseek_v4", "head.weight"),
        ("nemotron_h", "lm_head.weight"),
    ] {
        let scratch = Model::of(model_type, "AnyForCausalLM", untied())
            .with_head(head)
            .saved();
        let names = names_in_memory(&scratch);
        scratch.ok("convert dcp kept --assets in --keep-names");
        assert_eq!(
            BTreeSet::from_iter(scratch.digests("kept/model.safetensors").into_keys()),
            names
        );
        if model_type == "nemotron_h" {
            scratch.ok("convert dcp cropped --assets in --vocab-size 5");
            scratch.ok("verify cropped");
        }
    }
}

#[test]
fn the_zeros_that_megatron_needs_as_biases_do_not_come_back() {
    let changes = json!({"attention_bias": true, "mlp_bias": false, "tie_word_embeddings": false});
    let model = Model::of("llama", "LlamaForCausalLM", changes).with_head("lm_head.weight");
    let scratch = model.saved();
    let size = &model.config["vocab_size"];
    scratch.ok("convert in save --to torch_dist");
    scratch.ok(&format!("convert save out --assets in --vocab-size {size}"));
    scratch.ok("diff in out");

    let mut config = model.config.clone();
    config["attention_bias"] = false.into();
    scratch.write("other/config.json", config.to_string());
    scratch.refuses(
        &format!("convert save lossy --assets other --vocab-size {size}"),
        &["_proj.bias"],
    );
}

#[test]
fn a_config_may_leave_out_the_usual_number_of_key_heads() {
    for (model_type, usual) in [
        ("qwen3_next", 2),
        ("qwen3_5_text", 4),
        ("qwen3_5_moe_text", 2),
    ] {
        let changes = json!({"num_key_value_heads": usual, "num_attention_heads": 8});
        let mut model =
            Model::of(model_type, "AnyForCausalLM", changes).with_head("lm_head.weight");
        model
            .config
            .as_object_mut()
            .unwrap()
            .remove("num_key_value_heads");
        model.saved().ok("verify in");
    }
}

#[test]
fn a_users_file_is_told_to_list_the_form() {
    let scratch = Model::of("llama", "LlamaForCausalLM", Value::Null).saved();
    scratch.write(
        "my.toml",
        "[model]\ntypes = ['llama']\ninclude = ['llama']\n",
    );
    scratch.refuses(
        "convert in out --to torch_dist --rules my.toml",
        &["my.toml", "forms = { megatron"],
    );
}
