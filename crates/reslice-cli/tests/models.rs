//! A model goes between its form in memory and its published one.
#![allow(clippy::unwrap_used)]

mod support;

use serde_json::{Value, json};
use support::Scratch;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const GATE_UP: &str = "model.layers.0.mlp.experts.gate_up_proj";
const DOWN: &str = "model.layers.0.mlp.experts.down_proj";
/// More than 10, so that their numbers sort wrongly as text.
const EXPERTS: u64 = 11;

fn count(from: u64, length: u64) -> Vec<f32> {
    (from..from + length).map(|number| number as f32).collect()
}

/// A folder `in` with a model of one layer in memory. Its embedding counts from 0, and it is 2 wide.
fn in_memory(config: Value, head: &[f32]) -> Scratch {
    let scratch = Scratch::empty();
    let rows = head.len() as u64 / 2;
    scratch.write_tensors(
        "in/model.safetensors",
        &[
            (EMBEDDING, &[rows, 2], &count(0, 2 * rows)),
            (GATE_UP, &[EXPERTS, 2, 2], &count(100, 4 * EXPERTS)),
            (DOWN, &[EXPERTS, 2, 1], &count(200, 2 * EXPERTS)),
            (HEAD, &[rows, 2], head),
        ],
    );
    scratch.write("in/config.json", config.to_string());
    scratch
}

fn tied_mixtral() -> Value {
    json!({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "tie_word_embeddings": true})
}

fn expert(index: u64, matrix: &str) -> String {
    format!("model.layers.0.block_sparse_moe.experts.{index}.{matrix}.weight")
}

#[test]
fn stacked_experts_are_published_one_by_one_and_a_tied_head_not_at_all() {
    let scratch = in_memory(tied_mixtral(), &count(0, 6));
    scratch.ok("convert in out");
    scratch.write_tensors(
        "last.safetensors",
        &[
            (&expert(10, "w1"), &[1, 2], &[140.0, 141.0]),
            (&expert(10, "w3"), &[1, 2], &[142.0, 143.0]),
            (&expert(10, "w2"), &[2, 1], &[220.0, 221.0]),
        ],
    );
    let written = scratch.digests("out/model.safetensors");
    assert_eq!(written.len() as u64, 1 + 3 * EXPERTS);
    for (name, digest) in scratch.digests("last.safetensors") {
        assert_eq!(written[&name], digest, "{name}");
    }
    scratch.ok("convert out again");
    assert_eq!(scratch.digests("again/model.safetensors"), written);
}

#[test]
fn dcp_and_a_template_give_the_form_in_memory_and_diff_sees_one_model() {
    let scratch = in_memory(tied_mixtral(), &count(0, 6));
    let original = scratch.digests("in/model.safetensors");
    scratch.ok("convert in out");
    scratch.ok("diff in out");
    scratch.ok("diff out in");
    scratch.exits(1, "diff in out --keep-names", &[]);
    scratch.ok("convert out like.safetensors --like in --strict");
    assert_eq!(scratch.digests("like.safetensors"), original);
    scratch.ok("convert out save --to dcp");
    scratch.ok("convert save dcp.safetensors");
    assert_eq!(scratch.digests("dcp.safetensors"), original);
    scratch.ok("convert in kept --keep-names");
    assert_eq!(scratch.digests("kept/model.safetensors"), original);
}

#[test]
fn experts_that_save_pretrained_split_are_stacked_again_where_they_are_published_so() {
    let scratch = in_memory(json!({"model_type": "qwen3_moe"}), &count(0, 6));
    scratch.ok("convert in split");
    scratch.write(
        "split/config.json",
        json!({"model_type": "qwen3_5_moe_text"}).to_string(),
    );
    scratch.ok("convert split out");
    assert_eq!(
        scratch.digests("out/model.safetensors"),
        scratch.digests("in/model.safetensors")
    );
}

#[test]
fn an_absent_expert_and_scales_that_cannot_follow_are_refused_by_name() {
    let scratch = in_memory(tied_mixtral(), &count(0, 6));
    scratch.ok("convert in out");
    scratch.refuses(
        "convert out save --to dcp --exclude *.experts.3.w2.*",
        &[&expert(3, "w2"), "--keep-names"],
    );
    let scaled = r"convert in scaled --rename down_proj=gate_up_proj_scale_inv";
    scratch.refuses(scaled, &["gate_up_proj_scale_inv"]);
}

#[test]
fn a_head_with_values_of_its_own_is_never_dropped() {
    let scratch = in_memory(tied_mixtral(), &count(1, 6));
    scratch.exits(0, "convert in out", &["tie_word_embeddings false"]);
    assert_eq!(
        scratch.digests("out/model.safetensors")[HEAD],
        scratch.digests("in/model.safetensors")[HEAD]
    );
    let config: Value = serde_json::from_slice(&scratch.read("out/config.json")).unwrap();
    assert_eq!(config["tie_word_embeddings"], false);

    let mut head = count(0, 10_000);
    head[5_000] = -1.0;
    in_memory(tied_mixtral(), &head).refuses("convert in out", &[HEAD, "differ"]);
}

#[test]
fn a_users_file_adds_a_type() {
    let scratch = in_memory(json!({"model_type": "new_moe"}), &count(0, 6));
    scratch.exits(0, "convert in unknown", &[GATE_UP, "model file"]);
    let printed = scratch.ok("models mixtral").stdout;
    scratch.write("new.toml", &printed);
    scratch.refuses("convert in out --rules new.toml", &["new_moe", "new.toml"]);
    let edited = printed
        .replace("\"mixtral\"", "\"new_moe\"")
        .replace('\n', "\r\n");
    scratch.write("new.toml", format!("\u{feff}{edited}"));
    scratch.ok("convert in out --rules new.toml");
    assert!(
        scratch
            .digests("out/model.safetensors")
            .contains_key(&expert(10, "w2"))
    );

    scratch.write(
        "new.toml",
        "[model]\ntypes = []\n[[steps.memory]]\nstep = 'rename'\nfrom = '{a}'\nto = 'b'\n",
    );
    scratch.refuses(
        "convert in bad --rules new.toml",
        &["new.toml:3", "placeholders"],
    );
    scratch.refuses("models mixtrel", &["did you mean mixtral"]);
}

#[test]
fn a_file_that_cannot_be_worked_out_is_refused_quickly() {
    let scratch = in_memory(
        json!({"model_type": "new_moe", "num_hidden_layers": 1u64 << 40}),
        &count(0, 6),
    );
    let refuses = |rest: &str, words: &[&str]| {
        scratch.write("new.toml", format!("[model]\ntypes = ['new_moe']\n{rest}"));
        scratch.exits(2, "convert in out --rules new.toml", words);
    };
    refuses("[values]\na = '1 +'", &["new.toml:4", "no expression"]);
    refuses(
        "[values]\na = 'a + a'\n[[steps.memory]]\nstep = 'warn'\nwhy = ''\nwhen = 'a'",
        &["depends on itself"],
    );
    refuses("include = ['parts/decodr']", &["parts/decodr"]);
}

/// A row for each type: how each of its forms was checked.
fn table_of_models() -> String {
    const COLUMNS: [&str; 4] = ["megatron", "torchtitan", "meta", "gguf"];
    let mut rows = std::collections::BTreeMap::<String, Vec<String>>::new();
    for file in reslice::models().unwrap() {
        let cell = |form: &str| match file.forms.get(form) {
            Some(reslice::Evidence::Run) => "run",
            Some(reslice::Evidence::Read) => "read",
            None => "-",
        };
        let types = file.types.iter().map(|name| format!("`{name}`"));
        rows.entry(COLUMNS.map(cell).join(" | "))
            .or_default()
            .extend(types);
    }
    let mut table = "| `model_type` | in memory | Megatron Core | torchtitan | Meta | GGUF |\n| --- | --- | --- | --- | --- | --- |\n".to_owned();
    for (cells, types) in rows.iter().rev() {
        table += &format!("| {} | run | {cells} |\n", types.join(", "));
    }
    table
}

#[test]
fn the_table_in_the_docs_is_the_one_that_the_files_give() {
    let docs = std::fs::read_to_string(support::repository().join("docs/models.md")).unwrap();
    let table = table_of_models();
    assert!(
        docs.contains(&format!("\n\n{table}\n")),
        "put this table in docs/models.md:\n\n{table}"
    );
}
