//! What the MindSpore cases of the corpus cannot say: names of files, which files are opened, and the warnings.
#![allow(clippy::unwrap_used)]

mod support;

use std::fs;

use serde_json::{Value, json};
use support::Scratch;

/// A JSON strategy of one stage, from each tensor's name and map.
fn strategy(stage: u32, matrix: &[u32], tensors: &[(&str, &[i32])]) -> String {
    let layout = |(name, map): &(&str, &[i32])| {
        (
            name.to_string(),
            json!({"dev_matrix": matrix, "tensor_map": map}),
        )
    };
    let layouts: serde_json::Map<_, _> = tensors.iter().map(layout).collect();
    format!(
        "{:#}",
        json!({"parallel_strategy_item": {"op": {"stage": stage}}, "parallel_layout_item": layouts})
    )
}

/// Two ranks, each with half of `w`, which is `[first, first + 1]`.
fn write_halves(scratch: &Scratch, name: impl Fn(u32) -> String, first: f32) {
    scratch.write("s.json", strategy(0, &[2], &[("w", &[0])]));
    for rank in 0..2 {
        let path = format!("run/rank_{rank}/{}.safetensors", name(rank));
        scratch.write_tensors(&path, &[("w", &[1], &[first + rank as f32])]);
    }
}

#[track_caller]
fn assert_w(scratch: &Scratch, source: &str, values: &[f32]) {
    scratch.ok(&format!("convert {source} got.safetensors --force"));
    scratch.write_tensors(
        "expected.safetensors",
        &[("w", &[values.len() as u64], values)],
    );
    assert_eq!(
        scratch.digests("got.safetensors"),
        scratch.digests("expected.safetensors"),
        "{source}"
    );
}

#[test]
fn a_mindformers_run_keeps_its_names_and_gets_its_meta_json() {
    let scratch = Scratch::of("mindspore/steps");
    scratch.write(
        "three.json",
        strategy(0, &[3], &[("embed.weight", &[0, -1])]),
    );
    scratch.ok("reshard input out --strategy src.ckpt --to-strategy three.json");
    assert_eq!(
        scratch.files("out")[4..],
        ["rank_2/llama_rank_2-11_2.safetensors", "rank_2/meta.json"]
    );
    let meta: Value = serde_json::from_slice(&scratch.read("out/rank_2/meta.json")).unwrap();
    assert_eq!(
        meta,
        json!({"last_epoch": 11, "last_step": 2, "last_ckpt_file": "llama_rank_2-11_2.safetensors"})
    );
    assert_eq!(
        scratch.ok("latest out --rank 2").stdout,
        "out/rank_2/llama_rank_2-11_2.safetensors\n"
    );

    scratch.ok(
        "reshard input named --strategy src.ckpt --to-strategy three.json --to mindspore --name net{rank} --rank 1",
    );
    assert_eq!(scratch.files("named"), ["rank_1/net1.ckpt"]);
    scratch.refuses(
        "reshard input bad --strategy src.ckpt --name ../net",
        &["--name"],
    );
}

#[test]
fn the_bytes_do_not_depend_on_how_the_work_is_shared() {
    for case in [
        "mindspore/dedup-ckpt-dp4",
        "mindspore/dedup-dp2mp2pp2",
        "mindspore/mp4-to-mp2",
    ] {
        let scratch = Scratch::of(case);
        let job = "--strategy src.ckpt --to-strategy dst.ckpt";
        scratch.ok(&format!("reshard input all {job}"));
        for number in 0..2 {
            scratch.ok(&format!("reshard input by-rank {job} --rank {number}"));
            scratch.ok(&format!("reshard input by-part {job} --part {number}/2"));
        }
        assert_eq!(
            scratch.snapshot("by-rank"),
            scratch.snapshot("all"),
            "{case}"
        );
        assert_eq!(
            scratch.snapshot("by-part"),
            scratch.snapshot("all"),
            "{case}"
        );
    }
}

#[test]
fn stages_written_apart_are_read_as_one_save() {
    let scratch = Scratch::of("mindspore/by-stage");
    for stage in 0..2 {
        scratch.ok(&format!(
            "reshard input out --strategy stage{stage}.ckpt --to-strategy dst.ckpt --stage {stage}"
        ));
    }
    assert_eq!(
        scratch.files("out/rank_1"),
        [0, 1].map(|part| format!("llama_rank_1-1_4_part{part}.safetensors"))
    );
    scratch.ok("convert out m.safetensors --strategy dst.ckpt");
    assert_eq!(
        scratch.digests("m.safetensors"),
        scratch.expected("expected/whole.json")
    );
    scratch.refuses(
        "convert input n.safetensors --strategy stage1.ckpt",
        &["only stage 1", "--stage"],
    );
    scratch.refuses(
        "convert input n.safetensors --strategy stage1.ckpt --stage 0",
        &["no --stage 0"],
    );
}

#[test]
fn one_rank_opens_only_the_files_that_it_needs() {
    let scratch = Scratch::empty();
    scratch.write("t.json", strategy(0, &[4], &[("w", &[0]), ("norm", &[-1])]));
    scratch.write("s.json", strategy(0, &[8], &[("w", &[0]), ("norm", &[-1])]));
    for rank in 0..8 {
        let path = format!("run/rank_{rank}/net.safetensors");
        match rank {
            4 | 5 => scratch.write_tensors(
                &path,
                &[("w", &[1], &[rank as f32]), ("norm", &[1], &[9.0])],
            ),
            _ => scratch.write(&path, "opening this would bring a warning"),
        }
    }
    assert_eq!(
        scratch
            .ok("reshard run out --strategy s.json --to-strategy t.json --rank 2 -q")
            .stderr,
        ""
    );
    assert_w(
        &scratch,
        "out/rank_2/net.safetensors --include w",
        &[4.0, 5.0],
    );
    scratch.refuses(
        "reshard run out --strategy s.json --to-strategy t.json --rank 1",
        &["tensor w", "rank_2"],
    );
}

#[test]
fn one_rank_finds_a_tensor_that_only_a_far_replica_saved() {
    let scratch = Scratch::empty();
    scratch.write("s.json", strategy(0, &[4], &[("cut", &[0]), ("w", &[-1])]));
    for rank in 0..4 {
        let tensors: &[(&str, &[u64], &[f32])] =
            &[("cut", &[1], &[rank as f32]), ("w", &[1], &[7.0])];
        scratch.write_tensors(
            &format!("run/rank_{rank}/net.safetensors"),
            &tensors[..if rank == 3 { 2 } else { 1 }],
        );
    }
    scratch.ok("reshard run out --strategy s.json --to-strategy s.json --rank 0");
    assert_w(&scratch, "out/rank_0/net.safetensors --include w", &[7.0]);
}

#[test]
fn a_ranks_file_is_alone_unless_a_strategy_is_given() {
    let scratch = Scratch::empty();
    write_halves(&scratch, |rank| format!("net_rank_{rank}-1_5"), 10.0);
    write_halves(&scratch, |rank| format!("net_rank_{rank}-2_5"), 20.0);
    let file = "run/rank_1/net_rank_1-1_5.safetensors";
    assert_w(
        &scratch,
        &format!("{file} --strategy s.json"),
        &[10.0, 11.0],
    );
    assert_w(&scratch, file, &[11.0]);
    scratch.exits(0, &format!("inspect {file}"), &["read alone", "--strategy"]);
    assert_w(&scratch, "run --strategy s.json --step 1", &[10.0, 11.0]);
    assert_w(&scratch, "run --strategy s.json --tag 2_5", &[20.0, 21.0]);
}

#[test]
fn ranks_of_one_save_are_found_whatever_they_call_their_files() {
    let namings: [fn(u32) -> String; 4] = [
        |rank| format!("net_{rank}-1_5"),
        |rank| format!("net{rank}"),
        |rank| format!("{}-1_5", ["alpha", "beta"][rank as usize]),
        |_| "net_1-1_5".into(),
    ];
    for name in namings {
        let scratch = Scratch::empty();
        write_halves(&scratch, name, 1.0);
        assert_w(&scratch, "run --strategy s.json", &[1.0, 2.0]);
    }
}

#[test]
fn a_restart_is_newer_and_is_never_mixed_with_the_run_before() {
    let scratch = Scratch::empty();
    write_halves(&scratch, |rank| format!("net_rank_{rank}-3_5"), 10.0);
    write_halves(&scratch, |rank| format!("net_rank_{rank}_1-3_5"), 20.0);
    write_halves(
        &scratch,
        |rank| format!("net_rank_{rank}_2-2_5_breakpoint"),
        30.0,
    );
    write_halves(&scratch, |_| "best".into(), 40.0);
    assert_w(&scratch, "run --strategy s.json", &[20.0, 21.0]);
    assert_w(
        &scratch,
        "run --strategy s.json --suffix breakpoint",
        &[30.0, 31.0],
    );
    assert_w(
        &scratch,
        "run --strategy s.json --suffix best",
        &[40.0, 41.0],
    );
    fs::remove_file(scratch.path("run/rank_1/net_rank_1_1-3_5.safetensors")).unwrap();
    assert_w(&scratch, "run --strategy s.json", &[10.0, 11.0]);
    write_halves(&scratch, |_| "critic-3_5".into(), 50.0);
    scratch.refuses("latest run", &["critic-3_5", "net_rank_0"]);
}

#[test]
fn one_ranks_file_of_a_step_is_never_taken_for_the_whole() {
    let scratch = Scratch::of("mindspore/steps");
    scratch.refuses(
        "convert input m.safetensors --tag 12_2",
        &["rank 1", "12_2"],
    );
}

#[test]
fn counters_that_show_different_steps_are_refused() {
    let scratch = Scratch::of("mindspore/mp4-to-mp2");
    let path = "input/rank_2/llama_rank_2-1_4.safetensors";
    let mut bytes = scratch.read(path);
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    bytes[data + header["global_step"]["data_offsets"][0].as_u64().unwrap() as usize] ^= 1;
    scratch.write(path, bytes);
    scratch.refuses(
        "convert input m.safetensors --strategy src.ckpt",
        &["different steps", "global_step", "rank_2"],
    );
    scratch.refuses("latest input", &["different steps"]);
}

#[test]
fn source_files_stand_in_for_ranks() {
    let scratch = Scratch::empty();
    write_halves(&scratch, |_| "net-1_5".into(), 1.0);
    scratch.write_tensors("mended.safetensors", &[("w", &[1], &[8.0])]);
    assert_w(
        &scratch,
        "run --strategy s.json --source-file 1=mended.safetensors",
        &[1.0, 8.0],
    );
    let only_these = "run/rank_1/net-1_5.safetensors --strategy s.json --source-file 1=run/rank_1/net-1_5.safetensors";
    scratch.refuses(
        &format!("convert {only_these} m.safetensors"),
        &["tensor w", "rank 0"],
    );
    assert_w(
        &scratch,
        &format!("{only_these} --source-file 0=mended.safetensors"),
        &[8.0, 2.0],
    );
    scratch.write_tensors("net-2_5.safetensors", &[("w", &[1], &[8.0])]);
    scratch.refuses(
        "inspect run --strategy s.json --source-file 1=net-2_5.safetensors",
        &["different steps"],
    );
}

#[test]
fn a_strategy_that_does_not_fit_the_files_is_noticed() {
    let scratch = Scratch::of("mindspore/identical-ranks");
    scratch.write(
        "cut.json",
        strategy(0, &[3], &[("head.weight", &[0, -1]), ("unsaved", &[0])]),
    );
    scratch.refuses(
        "convert input m.safetensors --strategy cut.json",
        &["integrated_save"],
    );
    let shaped = json!({"dev_matrix": [3], "tensor_map": [0, -1], "tensor_shape": [10, 3]});
    scratch.write(
        "shaped.json",
        json!({"parallel_layout_item": {"head.weight": shaped}}).to_string(),
    );
    scratch.refuses(
        "convert input n.safetensors --strategy shaped.json",
        &["head.weight", "integrated_save"],
    );
    scratch.write("flat.json", strategy(0, &[3], &[("head.weight", &[0])]));
    scratch.refuses(
        "convert input n.safetensors --strategy flat.json",
        &["head.weight", "1 dimensions"],
    );
    scratch.write("other.json", strategy(0, &[3], &[("other", &[0])]));
    scratch.refuses(
        "convert input n.safetensors --strategy other.json",
        &["none of other"],
    );
    scratch.refuses(
        "convert input n.safetensors --strategy input/rank_0/net-1_4.ckpt",
        &["is a checkpoint"],
    );
}

#[test]
fn a_json_strategy_is_read_as_editors_save_it() {
    let scratch = Scratch::empty();
    for rank in 0..2 {
        scratch.write_tensors(
            &format!("run/rank_{rank}/模型-1_5.safetensors"),
            &[("权-重", &[1], &[rank as f32])],
        );
        scratch.write(
            &format!("run/rank_{rank}/meta.json"),
            "\u{FEFF}{\r\n\"last_epoch\": 1, \"last_step\": 5}\r\n",
        );
    }
    scratch.write_tensors("expected.safetensors", &[("权-重", &[2], &[0.0, 1.0])]);
    let text = format!(
        "\u{FEFF}\r\n{}",
        strategy(0, &[2], &[("权-重", &[0])]).replace('\n', "\r\n")
    );
    for bytes in [
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.into_bytes(),
    ] {
        scratch.write("s.json", bytes);
        scratch.ok("reshard run out --strategy s.json --force");
        assert_eq!(
            scratch.files("out"),
            ["rank_0/meta.json", "rank_0/模型-1_5.safetensors"]
        );
        assert_eq!(
            scratch.digests("out/rank_0/模型-1_5.safetensors"),
            scratch.digests("expected.safetensors")
        );
    }
}

#[test]
fn a_crc_and_strings_survive_in_a_ckpt() {
    let scratch = Scratch::of("mindspore/crc");
    scratch.ok("convert input/good.ckpt again.ckpt --state all");
    assert_eq!(scratch.read("again.ckpt"), scratch.read("input/good.ckpt"));
    let scratch = Scratch::of("mindspore/ckpt-dtypes");
    scratch.ok("convert input/net.ckpt again.ckpt --state all");
    assert_eq!(scratch.read("again.ckpt"), scratch.read("input/net.ckpt"));
}

#[test]
fn an_integer_scalar_counts_in_crc_num_as_that_many_zeros() {
    let scratch = Scratch::empty();
    // The CRC-32 of `epoch_num` and three zero bytes.
    let metadata = json!({"format": "ms", "crc_num": "1813471491"});
    let scalar = json!({"dtype": "I64", "shape": [], "data_offsets": [0, 8]});
    let header = json!({"__metadata__": metadata, "epoch_num": scalar}).to_string();
    for (epoch, status, words) in [
        (3, 0, &[][..]),
        (4, 1, &["CRC-32"]),
        (i64::MAX, 2, &["cannot check"]),
    ] {
        let file = [
            &(header.len() as u64).to_le_bytes(),
            header.as_bytes(),
            &epoch.to_le_bytes(),
        ]
        .concat();
        scratch.write("net.safetensors", file);
        scratch.exits(status, "verify net.safetensors", words);
    }
}

#[test]
fn a_unified_folder_keeps_within_itself_and_drops_the_pieces_of_gradients() {
    let scratch = Scratch::of("mindspore/unified");
    scratch.exits(
        0,
        "convert input m.safetensors --state all",
        &["accu_grads."],
    );
    assert_eq!(
        scratch.digests("m.safetensors"),
        scratch.expected("expected/whole.json")
    );
    scratch.write(
        "old/param_name_map.json",
        r#"{"embed.weight": "../input/part0.safetensors"}"#,
    );
    scratch.refuses("convert old n.safetensors", &["leaves the folder"]);
}

#[test]
fn show_draws_the_holders_of_each_block() {
    let scratch = Scratch::empty();
    scratch.write(
        "s.json",
        strategy(
            1,
            &[2, 2, 3],
            &[("a", &[1, 0]), ("b", &[1, 0]), ("norm", &[-1])],
        ),
    );
    let expected = "\
1 stage x 12 ranks, 3 tensors

stage 1: 2 x 3 blocks (device matrix [2, 2, 3], tensor map [1, 0])
  +--------+--------+--------+
  | 12, 18 | 13, 19 | 14, 20 |
  | 15, 21 | 16, 22 | 17, 23 |
  +--------+--------+--------+
  a
  b

stage 1: whole (device matrix [2, 2, 3], tensor map [-1])
  +-------+
  | 12-23 |
  +-------+
  norm
";
    assert_eq!(scratch.ok("strategy show s.json").stdout, expected);
    let tensors = &scratch.ok("strategy show s.json b --json").json()["tensors"];
    assert_eq!(
        (&tensors[0]["name"], &tensors[0]["blocks"], &tensors[1]),
        (&json!("b"), &json!([2, 3]), &Value::Null)
    );
}

#[test]
fn merge_writes_what_mindspore_does_and_replaces_only_a_strategy() {
    let scratch = Scratch::of("mindspore/pp2-to-pp1");
    let theirs = scratch.ok("strategy show src.ckpt").stdout;
    for out in ["m.ckpt", "m.json"] {
        scratch.ok(&format!("strategy merge strategy {out}"));
        assert_eq!(scratch.ok(&format!("strategy show {out}")).stdout, theirs);
    }
    scratch.refuses("strategy merge strategy m.ckpt", &["--force"]);
    scratch.ok("strategy merge strategy m.ckpt --force");
    scratch.refuses(
        "strategy merge strategy strategy/ckpt_strategy_rank_0.ckpt --force",
        &["among the files"],
    );
    scratch.refuses(
        "strategy merge strategy input/rank_0/llama_rank_0-1_4.safetensors --force",
        &["no strategy"],
    );
    (0..2).for_each(|rank| {
        fs::remove_file(scratch.path(format!("strategy/ckpt_strategy_rank_{rank}.ckpt"))).unwrap()
    });
    scratch.refuses("strategy merge strategy n.ckpt", &["stage 0"]);
}

#[test]
fn a_made_strategy_cuts_weights_and_their_state_by_the_rules() {
    let scratch = Scratch::of("mindspore/unified");
    let rules =
        "[[layers]]\nname = 'layers.{n}.{rest}'\n[[split]]\nname = '*.wo.weight'\ndim = 1\n";
    scratch.write("rules.toml", rules);
    let made = scratch
        .ok("strategy make old s.ckpt --rules rules.toml --tp 3 --pp 2 --dp 2 --json")
        .json();
    let state = made["tensors"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "adam_m.layers.1.wo.weight")
        .unwrap();
    assert_eq!(
        (&made["world_size"], &state["stage"], &state["blocks"]),
        (&json!(12), &json!(1), &json!([1, 3]))
    );
    scratch.ok("reshard old ranks --to-strategy s.ckpt");
    scratch.ok("convert ranks m.safetensors --strategy s.ckpt --state all");
    assert_eq!(
        scratch.digests("m.safetensors"),
        scratch.expected("expected/whole.json")
    );
    scratch.refuses(
        "strategy make old t.ckpt --rules rules.toml --tp 5",
        &["wo.weight", "5 does not divide 12"],
    );
    scratch.refuses("strategy make old t.ckpt --tp 2", &["[[split]]"]);
}

#[test]
fn verify_needs_no_strategy_to_check_the_files() {
    for case in ["mindspore/mp4-to-mp2", "mindspore/dedup-dp2mp2pp2"] {
        Scratch::of(case).exits(0, "verify input", &["could not be", "--strategy"]);
    }
    let scratch = Scratch::of("mindspore/mp4-to-mp2");
    scratch.write("input/rank_1/llama_rank_1-1_4.safetensors", "");
    scratch.exits(1, "verify input", &["rank_1"]);
}

#[test]
fn parts_with_a_gap_or_beside_a_whole_file_are_no_save() {
    let scratch = Scratch::of("mindspore/by-stage");
    scratch.ok("reshard input out --strategy src.ckpt --to-strategy dst.ckpt --stage 1");
    scratch.refuses("latest out", &["_part0"]);
    scratch.refuses(
        "convert out half.safetensors --strategy dst.ckpt",
        &["_part0", "--allow missing"],
    );
    scratch.ok("reshard input out --strategy src.ckpt --to-strategy dst.ckpt --stage 0");
    scratch.ok("latest out");
    scratch.ok("reshard input out --strategy src.ckpt --to-strategy dst.ckpt --rank 0");
    scratch.refuses(
        "convert out m.safetensors --strategy dst.ckpt",
        &["two jobs"],
    );
}

#[test]
fn state_follows_its_weight_unless_the_name_map_lists_it() {
    let scratch = Scratch::empty();
    let tensors = ["w", "adam_m.w", "adam_v.w"].map(|name| (name, &[1u64][..], &[1f32][..]));
    scratch.write_tensors("run/rank_0/net.safetensors", &tensors);
    scratch.write("names.json", r#"{"w": "v", "adam_m.w": "moment1.v"}"#);
    scratch.ok("convert run m.safetensors --state all --name-map names.json");
    assert_eq!(
        Vec::from_iter(scratch.digests("m.safetensors").into_keys()),
        ["adam_v.v", "moment1.v", "v"]
    );
}

#[test]
fn a_suffix_does_not_change_the_step_of_a_save() {
    let scratch = Scratch::empty();
    write_halves(&scratch, |_| "net-1_100".into(), 1.0);
    write_halves(&scratch, |_| "net-1_200".into(), 3.0);
    assert_w(
        &scratch,
        "run --strategy s.json --suffix 1_100 --step 100",
        &[1.0, 2.0],
    );
}

#[test]
fn saves_of_one_epoch_are_told_apart_by_watch_and_force() {
    let scratch = Scratch::empty();
    write_halves(&scratch, |_| "net-1_100".into(), 1.0);
    scratch.ok("watch run exports/{step}.safetensors --strategy s.json --once");
    write_halves(&scratch, |_| "net-1_200".into(), 3.0);
    scratch.ok("watch run exports/{step}.safetensors --strategy s.json --once");
    assert_eq!(
        scratch.files("exports"),
        ["1_100.safetensors", "1_200.safetensors"]
    );
    scratch.ok("reshard run out --strategy s.json --tag 1_100");
    scratch.ok("reshard run out --strategy s.json --force");
    scratch.refuses(
        "reshard run out --strategy s.json --tag 1_100 --force",
        &["1_200", "later"],
    );

    write_halves(&scratch, |_| "net-2_100".into(), 5.0);
    scratch.refuses(
        "reshard run/rank_0/net-2_100.safetensors run --strategy s.json --force",
        &["source"],
    );
    support::copy(&scratch.path("run"), &scratch.path("other"));
    scratch.refuses("reshard run other --strategy s.json --force", &["3 saves"]);
}

#[test]
fn a_comment_or_an_empty_file_is_named_as_the_cause() {
    let scratch = Scratch::empty();
    write_halves(&scratch, |_| "net".into(), 1.0);
    scratch.write("commented.json", "// ours\n{}");
    scratch.write("empty.json", "");
    scratch.refuses(
        "convert run m.safetensors --name-map commented.json",
        &["line 1", "no comments"],
    );
    scratch.refuses(
        "convert run m.safetensors --strategy commented.json",
        &["no comment"],
    );
    scratch.refuses(
        "convert run m.safetensors --strategy empty.json",
        &["is empty"],
    );
}

#[test]
fn a_ckpt_from_a_unified_folder_is_mindspores() {
    let scratch = Scratch::of("mindspore/unified");
    scratch.ok("convert input net.ckpt");
    assert_eq!(
        scratch.ok("inspect net.ckpt --json").json()["format"],
        "mindspore"
    );
}

#[test]
fn a_strategy_that_cuts_a_weight_but_not_its_moments_is_told() {
    let scratch = Scratch::of("mindspore/trained-adam");
    scratch.write("s.json", strategy(0, &[7], &[("0.weight", &[0, -1])]));
    scratch.exits(
        0,
        "reshard input out --to-strategy s.json",
        &["every rank gets these whole", "moment1.0.weight"],
    );
}
