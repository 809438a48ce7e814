//! Every model file takes a model to each of its forms and back, with its optimizer.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use reslice_core::{Checkpoint, DType, Entry, Group, Member, Notes, Optimizer, Role, Span, Tensor};
use reslice_models::{Architecture, Form};
use serde_json::{Map, Value as Json};

/// A small config of each type, from `make_configs.py`.
const CONFIGS: &str = include_str!("configs.json");
/// Sizes that may take any value.
const FREE_SIZES: [&str; 8] = [
    "vocab_size",
    "intermediate_size",
    "shared_expert_intermediate_size",
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "kv_lora_rank",
    "v_head_dim",
];
/// For a length that a file does not list.
const ANY_LENGTH: u64 = 6;

fn vary(config: &mut Json, random: &mut Rng) {
    for (key, value) in config.as_object_mut().into_iter().flatten() {
        if FREE_SIZES.contains(&key.as_str()) && value.is_u64() {
            *value = random.u64(2..13).into();
        }
        vary(value, random);
    }
}

/// The published model, in which no two elements are equal. Each weight's `exp_avg` has the weight's own values.
fn model(file: &Architecture, config: &Json, with_mtp: bool) -> Checkpoint {
    let mut variant = Checkpoint::default();
    if with_mtp {
        let sign = |name| {
            Entry::new(
                name,
                Tensor::zeros(DType::F32, vec![]).unwrap(),
                Role::Weight,
            )
        };
        variant.entries = vec![sign("mtp.fc.weight"), sign("model.eh_proj.weight")];
    }
    let mut checkpoint = Checkpoint::default();
    let mut group = Group::default();
    let mut next = 0;
    for listed in file.tensors(config, &variant).unwrap() {
        if listed.is_optional && !listed.name.ends_with("lm_head.weight") {
            continue;
        }
        let shape: Vec<u64> = listed
            .shape
            .iter()
            .map(|length| length.unwrap_or(ANY_LENGTH))
            .collect();
        let numbers = next..next + shape.iter().product::<u64>();
        next = numbers.end;
        let bytes: Vec<u8> = numbers
            .flat_map(|number| (number as f32).to_le_bytes())
            .collect();
        let tensor = Tensor::stored(Span::memory("weights", bytes), DType::F32, shape).unwrap();
        group.members.push(Member::named(&listed.name));
        checkpoint
            .entries
            .push(Entry::state(&listed.name, "exp_avg", tensor.clone()));
        checkpoint
            .entries
            .push(Entry::new(listed.name, tensor, Role::Weight));
    }
    checkpoint.extras.training.optimizers = vec![Optimizer {
        groups: vec![group],
        ..Optimizer::default()
    }];
    checkpoint
}

fn contents(checkpoint: &Checkpoint) -> BTreeMap<&str, (&[u64], Vec<u8>)> {
    let entries = checkpoint.entries.iter();
    entries
        .map(|entry| {
            (
                entry.name.as_str(),
                (
                    entry.tensor.shape(),
                    reslice_exec::read(&entry.tensor).unwrap(),
                ),
            )
        })
        .collect()
}

fn assert_optimizer_follows(checkpoint: &Checkpoint, case: &str) {
    let contents = contents(checkpoint);
    let weights = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model());
    let weights: BTreeSet<&str> = weights.map(|entry| entry.name.as_str()).collect();
    let members = checkpoint
        .extras
        .training
        .groups()
        .flat_map(|group| &group.members);
    assert_eq!(
        members.filter_map(Member::name).collect::<BTreeSet<_>>(),
        weights,
        "{case}"
    );
    for name in weights {
        let follows = contents[name] == contents[format!("optimizer.{name}.exp_avg").as_str()];
        // Megatron stores this norm minus 1, which changes no moment.
        assert!(
            follows != name.ends_with(".out_norm.weight"),
            "{case}: {name}"
        );
    }
}

fn assert_same(found: &Checkpoint, expected: &Checkpoint, case: &str) {
    let found = contents(found);
    let expected = contents(expected);
    assert_eq!(
        Vec::from_iter(found.keys()),
        Vec::from_iter(expected.keys()),
        "{case}"
    );
    for (name, content) in expected {
        assert!(found[name] == content, "{case}: {name}");
    }
}

fn check(file: &Architecture, config: &Json, with_mtp: bool, case: &str) {
    let notes = Notes::default();
    let published = model(file, config, with_mtp);
    let misfits = file.misfits(&published, config).unwrap().expect(case);
    assert!(
        misfits.missing.is_empty() && misfits.extra.is_empty() && misfits.misshapen.is_empty(),
        "{case}: {misfits:?}"
    );

    let mut moved = published.clone();
    file.convert(&mut moved, Form::Memory, config, &notes)
        .expect(case);
    assert_optimizer_follows(&moved, case);
    file.convert(&mut moved, Form::Published, config, &notes)
        .expect(case);
    assert_same(&moved, &published, case);

    for form in file.forms().keys() {
        let case = format!("{case} as {form}");
        // llama.cpp runs no other router.
        let config = &mut config.clone();
        if form == "gguf" {
            config["norm_topk_prob"] = true.into();
        }
        let mut moved = published.clone();
        file.export(&mut moved, form, config, &notes).expect(&case);
        assert_optimizer_follows(&moved, &case);
        file.import(&mut moved, form, config, &notes).expect(&case);
        assert_same(&moved, &published, &case);
    }
}

#[test]
fn every_file_goes_to_each_form_and_back() {
    let configs: Map<String, Json> = serde_json::from_str(CONFIGS).unwrap();
    let mut random = Rng::with_seed(16);
    for file in Architecture::built_in().unwrap() {
        let Some(model_type) = file.model_types().first() else {
            continue;
        };
        let mut config = configs.get(model_type).expect(model_type).clone();
        check(file, &config, false, model_type);
        vary(&mut config, &mut random);
        check(
            file,
            &config,
            file.forms().contains_key("megatron"),
            &format!("{model_type}, varied"),
        );
    }
}
