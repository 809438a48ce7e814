//! Saves that lack files, and results that would lack a part: each is refused, and its sound look-alike is not.
#![allow(clippy::unwrap_used)]

mod support;

use std::fs;

use serde_json::json;
use support::{Scratch, copy};

const ALLOW: &str = "--allow missing";

/// One file of Hugging Face's distributed shards. Each chunk has a name, its first row, and its shape.
fn write_shard(scratch: &Scratch, shard: u32, number: u32, chunks: &[(&str, u64, &[u64])]) {
    let mut header = serde_json::Map::new();
    let mut offsets = serde_json::Map::new();
    let mut end = 0;
    for &(name, first_row, shape) in chunks {
        let start = end;
        end += 4 * shape.iter().product::<u64>();
        header.insert(
            name.into(),
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]}),
        );
        offsets.insert(
            name.into(),
            json!({"saved_offsets": &[first_row, 0][..shape.len()]}),
        );
    }
    header.insert(
        "__metadata__".into(),
        json!({"DCP_SHARDING_INFO": json!(offsets).to_string()}),
    );
    let header = serde_json::to_vec(&header).unwrap();
    let bytes = [
        &(header.len() as u64).to_le_bytes(),
        &header[..],
        &vec![0; end as usize],
    ]
    .concat();
    scratch.write(&shard_path(shard, number), bytes);
}

fn shard_path(shard: u32, number: u32) -> String {
    format!("input/sharded/shard-{shard:05}-model-{number:05}-of-00002.safetensors")
}

fn remove(scratch: &Scratch, path: &str) {
    fs::remove_file(scratch.path(path)).unwrap();
}

/// A strategy of one stage and two ranks, which cuts these vectors.
fn halving(names: &[&str]) -> String {
    let layout = |name: &&str| {
        (
            name.to_string(),
            json!({"dev_matrix": [2], "tensor_map": [0]}),
        )
    };
    json!({"parallel_layout_item": names.iter().map(layout).collect::<serde_json::Map<_, _>>()})
        .to_string()
}

#[test]
fn a_lost_file_of_the_last_hugging_face_rank_is_refused() {
    for number in [1, 2] {
        let scratch = Scratch::of("dcp/hf-sharded");
        let lost = shard_path(3, number);
        remove(&scratch, &lost);
        scratch.refuses("convert input m.safetensors", &["shard-00003"]);
        scratch.exits(1, "verify input", &[]);
        scratch.refuses("latest input", &[]);
    }
    let scratch = Scratch::of("dcp/hf-sharded");
    remove(&scratch, &shard_path(3, 2));
    scratch.refuses("convert input m.safetensors", &[&shard_path(3, 2), ALLOW]);
    scratch.exits(
        0,
        "convert input m.safetensors --allow missing",
        &[&shard_path(3, 2)],
    );
    remove(&scratch, &shard_path(2, 2));
    remove(&scratch, &shard_path(1, 2));
    scratch.refuses(
        "convert input n.safetensors",
        &["model-00002-of-00002", ALLOW],
    );
}

#[test]
fn a_hugging_face_rank_may_lack_the_file_of_another_stage_or_of_replicated_tensors() {
    let pipeline = Scratch::empty();
    for half in 0..2 {
        write_shard(
            &pipeline,
            1 + half,
            1,
            &[("layers.0.weight", 4 * u64::from(half), &[4, 2])],
        );
        write_shard(
            &pipeline,
            3 + half,
            2,
            &[("layers.1.weight", 4 * u64::from(half), &[4, 2])],
        );
    }
    pipeline.ok("convert input m.safetensors");
    remove(&pipeline, &shard_path(2, 1));
    pipeline.refuses(
        "convert input n.safetensors",
        &[&shard_path(2, 1), "layers.0.weight"],
    );

    let tensor_parallel = Scratch::empty();
    write_shard(
        &tensor_parallel,
        1,
        1,
        &[("embed_tokens.weight", 0, &[8, 2])],
    );
    write_shard(
        &tensor_parallel,
        1,
        2,
        &[("up.weight", 0, &[4, 2]), ("norm.weight", 0, &[2])],
    );
    write_shard(&tensor_parallel, 2, 2, &[("up.weight", 4, &[4, 2])]);
    tensor_parallel.ok("convert input m.safetensors");
}

#[test]
fn a_lost_last_hugging_face_rank_shows_against_the_config_or_the_models_own_shapes() {
    let scratch = Scratch::of("dcp/hf-sharded");
    scratch.exits(0, "inspect input", &["does not record whole shapes"]);
    scratch.write(
        "input/config.json",
        r#"{"vocab_size": 13, "hidden_size": 5, "num_hidden_layers": 1}"#,
    );
    assert_eq!(scratch.ok("inspect input").stderr, "");
    remove(&scratch, &shard_path(3, 1));
    remove(&scratch, &shard_path(3, 2));
    scratch.refuses("convert input m.safetensors", &["vocab_size", "13", ALLOW]);

    let scratch = Scratch::empty();
    write_shard(
        &scratch,
        1,
        1,
        &[("layers.0.post_attention_layernorm.weight", 0, &[2])],
    );
    write_shard(
        &scratch,
        1,
        2,
        &[("layers.0.mlp.up_proj.weight", 0, &[8, 4])],
    );
    scratch.refuses(
        "convert input m.safetensors",
        &["post_attention_layernorm", "4 columns", ALLOW],
    );
}

/// Two ColossalAI stages in `input`, which both count from 0 and have no name in common.
fn two_stages() -> Scratch {
    let scratch = Scratch::empty();
    let names = [
        "0.embed.weight",
        "1.up.weight",
        "2.down.weight",
        "3.head.weight",
    ];
    scratch.write_tensors(
        "whole.safetensors",
        &names.map(|name| (name, &[1u64][..], &[1f32][..])),
    );
    scratch.write("rules.toml", "[[layers]]\nname = '{n}.{rest}'");
    scratch.ok("reshard whole.safetensors input --to colossalai --pp 2 --rules rules.toml");
    scratch
}

#[test]
fn colossalai_stages_that_restart_their_numbers_need_a_layers_rule() {
    let scratch = two_stages();
    scratch.refuses(
        "convert input m.safetensors",
        &["0.down.weight", "[[layers]]"],
    );
    scratch.write("other.toml", "[[layers]]\nname = 'blocks.{n}.{rest}'");
    scratch.refuses(
        "convert input m.safetensors --rules other.toml",
        &["0.down.weight", "[[layers]]"],
    );
    scratch.ok("convert input stage.safetensors --stage 1");
    scratch.ok("convert input m.safetensors --rules rules.toml");
    assert_eq!(
        scratch.digests("m.safetensors"),
        scratch.digests("whole.safetensors")
    );
}

#[test]
fn lost_colossalai_ranks_show_against_the_config_or_a_later_epoch() {
    let scratch = two_stages();
    scratch.write("input/config.json", r#"{"num_hidden_layers": 4}"#);
    scratch.ok("convert input m.safetensors --rules rules.toml");
    remove(&scratch, "input/epoch0-tp0-pp1.pt");
    scratch.refuses(
        "convert input n.safetensors --rules rules.toml",
        &["num_hidden_layers", ALLOW],
    );
    scratch.exits(
        0,
        "convert input n.safetensors --rules rules.toml --allow missing",
        &["num_hidden_layers"],
    );

    let scratch = Scratch::of("colossalai/1d-tp2-pp2-fused");
    scratch.ok("convert input whole.safetensors --rules rules.toml");
    scratch.ok("reshard whole.safetensors old --to colossalai --tp 2 --pp 2 --rules rules.toml");
    for name in ["epoch0-tp0-pp0.pt", "epoch0-tp1-pp0.pt"] {
        copy(
            &scratch.path("old").join(name),
            &scratch.path("input").join(name),
        );
    }
    scratch.refuses(
        "convert input m.safetensors --rules rules.toml --step 0",
        &["epoch0-tp0-pp1.pt", "epoch 3"],
    );
}

#[test]
fn lost_tensor_parallel_ranks_of_colossalai_show_against_a_norm() {
    let scratch = Scratch::of("colossalai/1d-tp2-pp2-fused");
    remove(&scratch, "input/epoch3-tp1-pp0.pt");
    remove(&scratch, "input/epoch3-tp1-pp1.pt");
    scratch.refuses(
        "convert input m.safetensors --rules rules.toml",
        &["0.embed.weight", "tp1", ALLOW],
    );
}

#[test]
fn a_lost_last_mindspore_stage_shows_against_the_strategy() {
    let scratch = Scratch::of("mindspore/by-stage");
    remove(&scratch, "parts/rank_0/net0_part1.ckpt");
    remove(&scratch, "parts/rank_1/net1_part1.ckpt");
    let convert = "convert parts m.safetensors --strategy dst.ckpt --force";
    scratch.refuses(convert, &["layers.1", ALLOW]);
    scratch.ok(&format!("{convert} --include layers.0.*"));
    scratch.exits(0, &format!("{convert} --allow missing"), &["layers.1"]);
    assert!(
        scratch
            .digests("m.safetensors")
            .contains_key("embed.weight")
    );
}

#[test]
fn a_moment_that_the_strategy_does_not_list_must_be_whole() {
    let scratch = Scratch::empty();
    scratch.write("s.json", halving(&["w"]));
    let write = |moment: &[f32]| {
        for rank in 0..2 {
            let tensors = [
                ("w", &[1u64][..], &[rank as f32][..]),
                ("adam_m.w", &[moment.len() as u64], moment),
            ];
            scratch.write_tensors(&format!("run/rank_{rank}/net.safetensors"), &tensors);
        }
    };
    write(&[5.0]);
    scratch.refuses(
        "convert run m.safetensors --strategy s.json --state all",
        &["adam_m.w", "--state model"],
    );
    scratch.refuses(
        "reshard run out --strategy s.json --to-strategy s.json",
        &["adam_m.w"],
    );
    scratch.ok("convert run m.safetensors --strategy s.json");
    write(&[5.0, 6.0]);
    scratch.ok("convert run all.safetensors --strategy s.json --state all");
    scratch.write_tensors(
        "expected.safetensors",
        &[("w", &[2], &[0.0, 1.0]), ("adam_m.w", &[2], &[5.0, 6.0])],
    );
    assert_eq!(
        scratch.digests("all.safetensors"),
        scratch.digests("expected.safetensors")
    );
}

#[test]
fn equal_pieces_are_whole_tensors_unless_they_are_constant() {
    let scratch = Scratch::empty();
    scratch.write("s.json", halving(&["w"]));
    let write = |piece: &[f32]| {
        for rank in 0..2 {
            scratch.write_tensors(
                &format!("run/rank_{rank}/net.safetensors"),
                &[("w", &[2], piece)],
            );
        }
    };
    write(&[1.0, 2.0]);
    scratch.refuses(
        "convert run m.safetensors --strategy s.json",
        &["integrated_save"],
    );
    write(&[0.0, 0.0]);
    scratch.ok("convert run m.safetensors --strategy s.json");
}

#[test]
fn a_destination_strategy_must_be_for_this_model_and_all_its_stages() {
    let scratch = Scratch::empty();
    scratch.write_tensors("m.safetensors", &[("w", &[2], &[1.0, 2.0])]);
    scratch.write("other.json", halving(&["v"]));
    scratch.refuses(
        "reshard m.safetensors out --to-strategy other.json",
        &["cuts none", ALLOW],
    );
    scratch.write("more.json", halving(&["v", "w"]));
    scratch.exits(
        0,
        "reshard m.safetensors out --to-strategy more.json",
        &["will lack: v"],
    );

    let scratch = Scratch::of("mindspore/by-stage");
    let reshard = "reshard input out --strategy src.ckpt --to-strategy stage1.ckpt";
    scratch.refuses(reshard, &["only stage 1", ALLOW]);
}

#[test]
fn a_made_strategy_puts_the_head_last_in_a_file_that_is_sorted_by_name() {
    let scratch = Scratch::empty();
    let names = [
        "lm_head.weight",
        "model.layers.0.w",
        "model.layers.1.w",
        "model.tok_embeddings.weight",
    ];
    scratch.write_tensors(
        "m.safetensors",
        &names.map(|name| (name, &[1u64][..], &[1f32][..])),
    );
    scratch.write("rules.toml", "[[layers]]\nname = 'model.layers.{n}.{rest}'");
    scratch.ok("strategy make m.safetensors s.ckpt --pp 2 --rules rules.toml");
    scratch.ok("reshard m.safetensors out --to-strategy s.ckpt --name net");
    let last_stage: Vec<_> = scratch
        .digests("out/rank_1/net.safetensors")
        .into_keys()
        .collect();
    assert_eq!(last_stage, ["lm_head.weight", "model.layers.1.w"]);
}

#[test]
fn a_tensor_of_a_unified_part_that_the_map_omits_is_kept() {
    let scratch = Scratch::of("mindspore/unified");
    scratch.ok("convert input whole.safetensors");
    let mut map: serde_json::Value =
        serde_json::from_slice(&scratch.read("input/param_name_map.json")).unwrap();
    map["weight_map"]
        .as_object_mut()
        .unwrap()
        .remove("head.weight")
        .unwrap();
    scratch.write("input/param_name_map.json", map.to_string());
    scratch.ok("convert input m.safetensors");
    assert_eq!(
        scratch.digests("m.safetensors"),
        scratch.digests("whole.safetensors")
    );
}

#[test]
fn reshard_drops_an_optimizer_only_with_state_model() {
    let needs_state_model = |scratch: &Scratch, line: &str| {
        scratch.refuses(line, &["optimizer", "--state model"]);
        scratch.ok(&format!("{line} --state model"));
    };
    let scratch = Scratch::of("megatron/llama-tp2-pp2-bf16");
    scratch.ok("reshard input dcp --to dcp");
    let keys = String::from_utf8_lossy(&scratch.read("dcp/.metadata")).into_owned();
    assert!(keys.contains("optimizer.param_groups.0.params") && keys.contains("lr_scheduler."));
    let scratch = Scratch::of("megatron/optimizer-tp2-dp2");
    scratch.write("input/iter_0000003/mp_rank_01/distrib_optim.pt", "");
    needs_state_model(&scratch, "reshard input ranks --tp 1");
    needs_state_model(
        &Scratch::of("zero/stage3-bf16-w4"),
        "reshard input out --to colossalai --tp 1",
    );
    needs_state_model(
        &Scratch::of("hf/trainer"),
        "reshard input/checkpoint-10 out --to dcp",
    );
}

#[test]
fn the_groups_of_a_dcp_optimizer_follow_a_rename() {
    let scratch = Scratch::of("dcp/fsdp2-adam");
    let mentions = |folder: &str, text: &str| {
        let holds = |file: &String| {
            String::from_utf8_lossy(&scratch.read(&format!("{folder}/{file}"))).contains(text)
        };
        scratch
            .files(folder)
            .iter()
            .filter(|file| file.ends_with(".distcp"))
            .any(holds)
    };
    scratch.ok("reshard input out --world-size 2 --rename embed=tokens");
    assert!(mentions("input", "model.embed.weight"));
    assert!(mentions("out", "model.tokens.weight") && !mentions("out", "embed"));
}
