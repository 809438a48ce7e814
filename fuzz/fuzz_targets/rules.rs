//! A rules file: parse it, and apply it to a small model.
#![no_main]

use reslice_core::{Checkpoint, DType, Entry, Notes, Role, Tensor};
use reslice_plan::edit::apply_rules;
use reslice_plan::rules::Rules;

const NAMES: [&str; 6] = [
    "embed.weight",
    "blocks.0.attn.qkv.weight",
    "blocks.1.attn.qkv.weight",
    "model.layers.0.mlp.gate_proj.weight",
    "model.layers.0.mlp.up_proj.weight",
    "a",
];

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(rules) = Rules::parse(text, "input") else {
        return;
    };
    let tensor = Tensor::zeros(DType::F32, vec![12, 4]).unwrap();
    for name in NAMES {
        let _ = rules.join(name, &vec![tensor.clone(); 4]);
        if let Ok(Some(cut)) = rules.cut_for_writing(name, 2, 4) {
            let _ = cut.piece(&tensor, 3);
        }
    }
    let _ = rules.stages_of(&NAMES.map(String::from), 2);
    let entries = NAMES
        .map(|name| Entry::new(name, tensor.clone(), Role::Weight))
        .into();
    let _ = apply_rules(
        &mut Checkpoint {
            entries,
            ..Default::default()
        },
        &rules,
        &Notes::default(),
    );
});
