//! Numbering, edits and refusals of tensor-parallel saves, on tiny ones whose tensors are bytes that name them.
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

use std::path::Path;

use reslice_core::{
    Checkpoint, DType, Entry, Location, Notes, Result, Role, Segment, Span, State, Tensor, Value,
};
use reslice_discovery::{Folder, Selection};
use reslice_frameworks::{ReadOptions, frameworks};
use reslice_plan::edit::{self, Globs};
use reslice_plan::rules::{Rules, StageNames};
use reslice_torch_zip::{describe, tensor_value};

fn tensor(shape: &[u64], bytes: &[u8]) -> Tensor {
    Tensor::stored(
        Span::memory("test", bytes.to_vec()),
        DType::U8,
        shape.to_vec(),
    )
    .unwrap()
}

fn bytes(tensor: &Tensor) -> Vec<u8> {
    reslice_exec::read(tensor).unwrap()
}

fn rules(text: &str) -> Rules {
    Rules::parse(text, "rules.toml").unwrap()
}

fn contents(checkpoint: &Checkpoint) -> Vec<(&str, Vec<u8>)> {
    checkpoint
        .entries
        .iter()
        .map(|entry| (entry.name.as_str(), bytes(&entry.tensor)))
        .collect()
}

fn state_dict(tensors: &[(&str, u8)]) -> Value {
    Value::ordered_dict(
        tensors
            .iter()
            .map(|&(name, byte)| (name, tensor_value(tensor(&[1], &[byte])))),
    )
}

fn save(file: &Path, root: Vec<(&str, Value)>) {
    let content = |segment: Segment| match segment {
        Segment::Literal(literal) => literal,
        Segment::Tensor { tensor, .. } => bytes(&tensor),
        other => vec![0; other.byte_len() as usize],
    };
    let segments = describe(&Value::dict(root)).unwrap();
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    std::fs::write(
        file,
        segments.into_iter().flat_map(content).collect::<Vec<_>>(),
    )
    .unwrap();
}

fn read(folder: &Path, rules_text: &str) -> Result<Checkpoint> {
    let folder = Folder::list(&Location::local(folder))?;
    let mut options = ReadOptions::default();
    options.rules = rules(rules_text);
    options.state = State::All;
    let find = |it| {
        Some((
            it,
            reslice_discovery::Family::find(it, &folder, &Selection::default()).unwrap()?,
        ))
    };
    let (framework, found) = frameworks().find_map(find).unwrap();
    framework.read(&found.saves[0], &options, &Notes::default())
}

/// Each rank is its folder's numbers and its models.
fn megatron(
    sizes: &[(&str, u64)],
    version: f64,
    ranks: Vec<(&str, Vec<(&str, Value)>)>,
) -> Result<Checkpoint> {
    let folder = tempfile::tempdir().unwrap();
    let mut all_sizes = std::collections::BTreeMap::from([("tensor_model_parallel_size", 1)]);
    all_sizes.extend(sizes.iter().copied());
    let sizes = all_sizes
        .into_iter()
        .map(|(name, size)| (name, size.into()));
    let args = Value::new_object(
        Value::new_global("argparse", "Namespace"),
        Value::dict(sizes),
    );
    for (rank, mut root) in ranks {
        root.extend([
            ("args", args.clone()),
            ("checkpoint_version", version.into()),
            ("iteration", 1.into()),
        ]);
        save(
            &folder
                .path()
                .join(format!("mp_rank_{rank}/model_optim_rng.pt")),
            root,
        );
    }
    let mut checkpoint = read(folder.path(), "")?;
    for entry in &mut checkpoint.entries {
        entry.tensor = tensor(entry.tensor.shape(), &reslice_exec::read(&entry.tensor)?);
    }
    Ok(checkpoint)
}

#[test]
fn virtual_stages_interleave_and_a_tied_copy_is_compared() {
    let merge = |layers: u64, copy: u8| {
        let layer = "decoder.layers.0.w";
        let embedding = "embedding.word_embeddings.weight";
        let first = vec![
            ("model0", state_dict(&[(embedding, 9), (layer, 0)])),
            ("model1", state_dict(&[(layer, 2)])),
        ];
        let last = state_dict(&[(layer, 3), ("output_layer.weight", copy)]);
        let ranks = vec![
            ("00_000", first),
            (
                "00_001",
                vec![("model0", state_dict(&[(layer, 1)])), ("model1", last)],
            ),
        ];
        megatron(
            &[("pipeline_model_parallel_size", 2), ("num_layers", layers)],
            3.0,
            ranks,
        )
    };
    let merged = merge(4, 9).unwrap();
    assert_eq!(
        contents(&merged)
            .into_iter()
            .flat_map(|(_, bytes)| bytes)
            .collect::<Vec<_>>(),
        [9, 0, 1, 2, 3]
    );
    assert_eq!(merged.entries[3].name, "decoder.layers.2.w");
    assert!(
        merge(4, 8)
            .unwrap_err()
            .to_string()
            .contains("embedding.word_embeddings.weight")
    );
    assert!(
        merge(6, 9)
            .unwrap_err()
            .to_string()
            .contains("4 layers, but num_layers is 6")
    );
}

/// A stage with one matrix and one norm. `groups` has the `wd_mult` of each group, in the stage's own order.
fn stage_with_optimizer(groups: [f64; 2], byte: u8) -> Vec<(&'static str, Value)> {
    let matrix = || tensor_value(tensor(&[1, 1], &[byte]));
    let norm = || tensor_value(tensor(&[1], &[byte + 1]));
    let mut state = Vec::new();
    let mut param_groups = Vec::new();
    for (number, factor) in groups.into_iter().enumerate() {
        let moment = if factor == 0.0 { norm() } else { matrix() };
        state.push((
            number,
            Value::dict([("step", 7.into()), ("exp_avg", moment)]),
        ));
        param_groups.push(Value::dict([
            ("wd_mult", factor.into()),
            ("params", Value::list([number.into()])),
        ]));
    }
    let model = Value::ordered_dict([
        ("decoder.layers.0.input_layernorm.weight", norm()),
        ("decoder.layers.0.mlp.linear_fc2.weight", matrix()),
    ]);
    let optimizer = Value::dict([
        ("state", Value::dict(state)),
        ("param_groups", Value::list(param_groups)),
    ]);
    let scheduler = Value::dict([("num_steps", 56.into())]);
    vec![
        ("model", model),
        ("optimizer", optimizer),
        ("opt_param_scheduler", scheduler),
    ]
}

#[test]
fn groups_of_all_stages_join_by_their_settings_under_global_names() {
    let ranks = vec![
        ("00_000", stage_with_optimizer([1.0, 0.0], 10)),
        ("00_001", stage_with_optimizer([0.0, 1.0], 20)),
    ];
    let checkpoint = megatron(&[("pipeline_model_parallel_size", 2)], 3.0, ranks).unwrap();
    let training = &checkpoint.extras.training;
    assert_eq!(training.progress.step, Some(1));
    assert_eq!(
        training.schedulers[0].state.get("num_steps"),
        Some(56.into())
    );
    let groups: Vec<_> = training.groups().collect();
    assert_eq!(groups.len(), 2);
    for (group, module) in groups
        .into_iter()
        .zip(["mlp.linear_fc2", "input_layernorm"])
    {
        let names: Vec<_> = group
            .members
            .iter()
            .map(|member| member.name().unwrap())
            .collect();
        assert_eq!(
            names,
            [0, 1].map(|layer| format!("decoder.layers.{layer}.{module}.weight"))
        );
        assert_eq!(group.step, Some(7));
    }
    let moment = checkpoint.get("optimizer.decoder.layers.1.input_layernorm.weight.exp_avg");
    assert_eq!(bytes(&moment.unwrap().tensor), [21]);
}

#[test]
fn a_second_number_may_be_an_expert_rank() {
    let merge = |leaf: &str| {
        let name = format!("decoder.layers.0.mlp.experts.{leaf}");
        let rank = |byte| {
            vec![(
                "model",
                state_dict(&[("decoder.layers.0.mlp.router.weight", 7), (&name, byte)]),
            )]
        };
        let sizes = [("expert_model_parallel_size", 2), ("num_experts", 2)];
        megatron(&sizes, 3.0, vec![("00_000", rank(0)), ("00_001", rank(1))])
    };
    let merged = merge("local_experts.0.w").unwrap();
    assert_eq!(
        contents(&merged)[2..],
        [("decoder.layers.0.mlp.experts.local_experts.1.w", vec![1])]
    );
    assert!(
        merge("weight1")
            .unwrap_err()
            .to_string()
            .contains("grouped experts")
    );
}

/// A rank's model. Each tensor is its name, its shape and its bytes.
fn model(tensors: &[(&str, &[u64], &[u8])]) -> Vec<(&'static str, Value)> {
    let named = tensors
        .iter()
        .map(|&(name, shape, bytes)| (name, tensor_value(tensor(shape, bytes))));
    vec![("model", Value::ordered_dict(named))]
}

fn assert_holds(checkpoint: &Checkpoint, name: &str, shape: &[u64], expected: &[u8]) {
    let tensor = &checkpoint.get(name).unwrap().tensor;
    assert_eq!(tensor.shape(), shape, "{name}");
    assert_eq!(bytes(tensor), expected, "{name}");
}

#[test]
fn experts_may_be_cut_over_fewer_ranks_than_the_rest() {
    let merge = |tp: u64, expert_tp: u64, ep: u64, folders: &[&'static str]| {
        let rank = |(folder, rank): (&&'static str, u8)| {
            let tensors = model(&[
                (
                    "decoder.layers.0.self_attention.linear_qkv.weight",
                    &[1, 1],
                    &[rank % tp as u8],
                ),
                (
                    "decoder.layers.0.mlp.experts.linear_fc1.weight0",
                    &[2, 1],
                    &[10 + rank, 20 + rank],
                ),
                (
                    "decoder.layers.0.mlp.experts.linear_fc2.weight0",
                    &[1, 1],
                    &[30 + rank],
                ),
            ]);
            (*folder, tensors)
        };
        let sizes = [
            ("tensor_model_parallel_size", tp),
            ("expert_tensor_parallel_size", expert_tp),
            ("expert_model_parallel_size", ep),
            ("num_experts", ep),
        ];
        megatron(&sizes, 3.0, folders.iter().zip(0..).map(rank).collect())
    };
    let qkv = "decoder.layers.0.self_attention.linear_qkv.weight";
    let expert = |number: u8, linear: u8| {
        format!("decoder.layers.0.mlp.experts.local_experts.{number}.linear_fc{linear}.weight")
    };
    let whole = merge(2, 1, 4, &["00_000", "01_001", "00_002", "01_003"]).unwrap();
    assert_holds(&whole, qkv, &[2, 1], &[0, 1]);
    assert_holds(&whole, &expert(3, 1), &[2, 1], &[13, 23]);

    let halved = merge(4, 2, 2, &["00_000", "01_000", "02_001", "03_001"]).unwrap();
    assert_holds(&halved, qkv, &[4, 1], &[0, 1, 2, 3]);
    assert_holds(&halved, &expert(1, 1), &[4, 1], &[12, 13, 22, 23]);
    assert_holds(&halved, &expert(1, 2), &[1, 2], &[32, 33]);

    let lacking = merge(2, 1, 4, &["00_000", "01_001", "00_002"]).unwrap_err();
    assert!(lacking.to_string().contains("mp_rank_01_003"));
    let overwritten = merge(1, 2, 1, &["00"]).unwrap_err();
    assert!(overwritten.to_string().contains("wrote over"));
}

#[test]
fn packed_experts_are_reshaped_and_transposed() {
    // Two experts of width 1 with a gate, in a model of width 3.
    let first: Vec<u8> = (0..12).collect();
    let tensors = model(&[
        ("decoder.layers.0.mlp.experts.weight1", &[3, 4], &first),
        (
            "decoder.layers.0.mlp.experts.weight2",
            &[2, 3],
            &[20, 21, 22, 23, 24, 25],
        ),
    ]);
    let merged = megatron(&[("num_experts", 2)], 3.0, vec![("00", tensors)]).unwrap();
    let second = "decoder.layers.0.mlp.experts.local_experts.1";
    assert_holds(
        &merged,
        &format!("{second}.linear_fc1.weight"),
        &[2, 3],
        &[6, 8, 10, 7, 9, 11],
    );
    assert_holds(
        &merged,
        &format!("{second}.linear_fc2.weight"),
        &[3, 1],
        &[23, 24, 25],
    );
}

#[test]
fn latent_attentions_first_projection_is_a_copy_or_cut_as_its_shape_shows() {
    let down = "decoder.layers.0.self_attention.linear_kv_down_proj.weight";
    let up = "decoder.layers.0.self_attention.linear_kv_up_proj.weight";
    for pieces in [[&[1, 2][..], &[1, 2]], [&[1], &[2]]] {
        let rank =
            |piece: &[u8]| model(&[(down, &[piece.len() as u64, 1], piece), (up, &[1, 1], &[0])]);
        let sizes = [
            ("tensor_model_parallel_size", 2),
            ("qk_pos_emb_head_dim", 1),
        ];
        let ranks = vec![("00", rank(pieces[0])), ("01", rank(pieces[1]))];
        assert_holds(
            &megatron(&sizes, 3.0, ranks).unwrap(),
            down,
            &[2, 1],
            &[1, 2],
        );
    }
}

#[test]
fn a_legacy_model_is_flattened_unless_its_qkv_order_is_the_old_one() {
    let merge = |version: f64| {
        let encoder = state_dict(&[("layers.0.self_attention.query_key_value.weight", 5)]);
        let model = Value::dict([("language_model", Value::dict([("encoder", encoder)]))]);
        megatron(&[], version, vec![("00", vec![("model", model)])])
    };
    let name = "language_model.encoder.layers.0.self_attention.query_key_value.weight";
    assert_eq!(contents(&merge(3.0).unwrap()), [(name, vec![5])]);
    assert!(
        merge(1.0)
            .unwrap_err()
            .to_string()
            .contains("checkpoint_version")
    );
}

#[test]
fn an_epoch_that_lost_its_highest_rank_shows_against_the_one_before() {
    let folder = tempfile::tempdir().unwrap();
    let split = "[[split]]\nname = 'w'\ndim = 0";
    let write = |epoch: u8, rank: u8| {
        let root = vec![
            ("epoch", epoch.into()),
            ("model", state_dict(&[("w", 10 * epoch + rank)])),
        ];
        save(
            &folder.path().join(format!("epoch{epoch}-tp{rank}-pp0.pt")),
            root,
        );
    };
    [(9, 0), (9, 1), (10, 0)]
        .into_iter()
        .for_each(|(epoch, rank)| write(epoch, rank));
    assert!(
        read(folder.path(), split)
            .unwrap_err()
            .to_string()
            .contains("epoch10-tp1-pp0.pt is missing")
    );
    write(10, 1);
    assert_eq!(
        contents(&read(folder.path(), split).unwrap()),
        [("w", vec![100, 101])]
    );
    assert!(
        read(folder.path(), "grid = [2, 2]")
            .unwrap_err()
            .to_string()
            .contains("epoch10-tp2-pp0.pt")
    );
}

#[test]
fn a_grid_orders_blocks_by_its_axes_and_ranks_pass_over_stale_copies() {
    let join = |how: &str, held: [u8; 4]| {
        let rules = rules(&format!("grid = [2, 2]\n[[split]]\nname = 'w'\n{how}"));
        reslice_exec::read(&rules.join("w", &held.map(|byte| tensor(&[1, 1], &[byte])))?)
    };
    assert_eq!(join("axes = [[1, 0]]", [0, 1, 2, 3]).unwrap(), [0, 2, 1, 3]);
    assert_eq!(
        join("axes = [[1], [0]]", [0, 1, 2, 3]).unwrap(),
        [0, 2, 1, 3]
    );
    assert_eq!(join("axes = [[1]]", [0, 1, 0, 1]).unwrap(), [0, 1]);
    assert!(
        join("axes = [[1]]", [0, 1, 0, 9])
            .unwrap_err()
            .to_string()
            .contains("ranks = [0, 1]")
    );
    assert_eq!(
        join("axes = [[1]]\nranks = [0, 1]", [0, 1, 8, 9]).unwrap(),
        [0, 1]
    );
    assert!(
        join("axes = [[1]]\nranks = [0, 2]", [0; 4])
            .unwrap_err()
            .to_string()
            .contains("[1, 3]")
    );
}

#[test]
fn layers_without_tensors_count_and_spreading_undoes_merging() {
    let rules = rules("[[layers]]\nname = '{chunk}.{n}.{rest}'\nto = '{n}.{rest}'");
    let names = |tensors: &[&str], modules: &[&str]| StageNames {
        tensors: tensors.iter().map(|it| it.to_string()).collect(),
        modules: modules.iter().map(|it| it.to_string()).collect(),
    };
    let stages = [
        names(&["0.0.w", "1.0.w"], &["", "0", "0.1", "1.1"]),
        names(&["0.1.w", "1.1.w"], &[]),
    ];
    let merged = rules.merge_layers(&stages).unwrap();
    assert_eq!(
        [&merged[0].tensors[..], &merged[1].tensors].concat(),
        ["0.w", "4.w", "3.w", "7.w"]
    );
    let (placed, modules) = rules
        .spread_layers(&names(&["0.w", "4.w", "3.w", "7.w"], &[]), 2, 2)
        .unwrap();
    let placed: Vec<_> = placed
        .iter()
        .map(|it| (it.stage, it.name.as_str()))
        .collect();
    assert_eq!(
        (placed, modules.len()),
        (
            vec![(0, "0.0.w"), (0, "1.0.w"), (1, "0.1.w"), (1, "1.1.w")],
            8
        )
    );
}

#[test]
fn optimizer_state_follows_its_weight_and_ties_hold() {
    let weight = tensor(&[2, 4], &[0, 1, 2, 3, 4, 5, 6, 7]);
    let step = tensor(&[], &[9]);
    let entries = vec![
        Entry::state("a.w", "step", step),
        Entry::state(
            "a.w",
            "m",
            tensor(&[2, 4], &[10, 11, 12, 13, 14, 15, 16, 17]),
        ),
        Entry::new("a.w", weight.clone(), Role::Weight),
        Entry::new("tied.w", weight, Role::Weight),
    ];
    let mut checkpoint = Checkpoint {
        entries,
        ..Checkpoint::default()
    };
    let text = "[[fuse]]\nfrom = ['*.odd', '*.even']\nto = '*.x'\ndim = 0\n\
                [[unfuse]]\nfrom = '*.w'\nto = ['*.even', '*.odd']\ndim = 0\nsizes = [5, 5]\ngroups = 2\n\
                [[unstack]]\nfrom = '{p}.w'\nto = '{p}.{n}.w'";
    edit::apply_rules(&mut checkpoint, &rules(text), &Notes::default()).unwrap();
    let named = |name: &str| checkpoint.get(name).unwrap().tensor.clone();
    assert_eq!(bytes(&named("a.1.x")), [5, 7, 4, 6]);
    assert_eq!(bytes(&named("optimizer.a.1.x.m")), [15, 17, 14, 16]);
    assert_eq!(bytes(&named("optimizer.a.0.x.step")), [9]);
    assert!(named("a.1.x").same(&named("tied.1.x")));

    let entries = vec![Entry::new("a.1.x", tensor(&[5], &[50; 5]), Role::Weight)];
    edit::fit(
        &mut checkpoint,
        &Checkpoint {
            entries,
            ..Checkpoint::default()
        },
    )
    .unwrap();
    let expected = [
        ("a.1.x", vec![5, 7, 4, 6, 50]),
        ("optimizer.a.1.x.step", vec![9]),
        ("optimizer.a.1.x.m", vec![15, 17, 14, 16, 0]),
    ];
    assert_eq!(contents(&checkpoint), expected);
}

#[test]
fn a_cast_keeps_ties_and_spares_counters_and_narrow_types() {
    let zeros = |dtype, shape: &[u64]| Tensor::zeros(dtype, shape.to_vec()).unwrap();
    let weight = zeros(DType::F32, &[2]);
    let entries = vec![
        Entry::new("a", weight.clone(), Role::Weight),
        Entry::new("b", weight, Role::Weight),
        Entry::new("c", zeros(DType::F8E4M3, &[2]), Role::Weight),
        Entry::state("a", "step", zeros(DType::F32, &[])),
    ];
    let mut checkpoint = Checkpoint {
        entries,
        ..Checkpoint::default()
    };
    edit::cast(
        &mut checkpoint,
        DType::BF16,
        &Globs::default(),
        &Notes::default(),
    )
    .unwrap();
    let dtypes: Vec<_> = checkpoint
        .entries
        .iter()
        .map(|entry| entry.tensor.dtype())
        .collect();
    assert_eq!(
        dtypes,
        [DType::BF16, DType::BF16, DType::F8E4M3, DType::F32]
    );
    assert!(
        checkpoint.entries[0]
            .tensor
            .same(&checkpoint.entries[1].tensor)
    );
}

#[test]
fn a_bad_rule_is_named_by_its_line() {
    for (rule, word) in [
        ("[[split]]\nname = 'w'", "needs `dim`"),
        ("[[split]]\nname = 'w'\naxes = [[0]]", "grid"),
        ("[[split]]\nname = 'w'\ndim = 0\nparts = [1, 0]", "above 0"),
        ("[[layers]]\nname = 'blocks.*'", "{n}"),
        ("[[rename]]\nfrom = '{a}.w'\nto = '{b}.w'", "{b}"),
        ("[[rename]]\nfrom = '{a.w'\nto = 'w'", "not closed"),
        ("[[unstack]]\nfrom = '{p}.w'\nto = '{p}.x'", "index"),
        (
            "[[unfuse]]\nfrom = 'w'\nto = ['a']\ndim = 0\nsizes = [1, 1]",
            "`sizes` has 2",
        ),
        (
            "[[fuse]]\nfrom = ['{p}.a', '{q}.b']\nto = 'w'\ndim = 0",
            "{q}",
        ),
        ("[[splits]]\nname = 'w'", "splits"),
    ] {
        let error = Rules::parse(&format!("[[drop]]\nname = 'x'\n{rule}"), "rules.toml")
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("rules.toml:3: ") && error.contains(word),
            "{error}"
        );
    }
}
