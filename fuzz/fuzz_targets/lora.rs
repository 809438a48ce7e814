//! An adapter's config, then an empty line and the names of more tensors: merge it into a small model.
#![no_main]

use reslice_core::{Checkpoint, DType, Entry, Notes, Result, Role, Tensor};
use reslice_lora::{Adapter, Base, Config};

const MODEL: [&str; 2] = ["model.embed_tokens.weight", "model.layers.0.q_proj.weight"];
const PAIR: [&str; 2] = [
    "model.layers.0.q_proj.lora_A.weight",
    "model.layers.0.q_proj.lora_B.weight",
];

fn weight(name: &str) -> Entry {
    Entry::new(
        name,
        Tensor::zeros(DType::F32, vec![2, 2]).unwrap(),
        Role::Weight,
    )
}

fn merge(text: &str) -> Result<()> {
    let (config, names) = text.split_once("\n\n").unwrap_or((text, ""));
    let config = Config::new(&serde_json::from_str(config).unwrap_or_default(), "input")?;
    let source = Checkpoint {
        entries: PAIR.into_iter().chain(names.lines()).map(weight).collect(),
        ..Checkpoint::default()
    };
    let model_config = serde_json::json!({ "model_type": "custom", "tie_word_embeddings": true });
    let base = Base::new(MODEL.map(weight).into(), &model_config, None);
    Adapter::new(&source, config)?.merge_into(base, &Notes::default())?;
    Ok(())
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = merge(text);
});
