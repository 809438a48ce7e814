//! The summaries of `inspect` and `stats`, and the measures of `diff`.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod support;

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::Stdio;
use std::ptr::null_mut;

use serde_json::{Value, json};
use support::Scratch;

/// The lines that a command writes to a terminal with so many `rows`.
fn on_terminal(scratch: &Scratch, rows: u16, line: &str) -> Vec<String> {
    let (mut ours, mut theirs) = (0, 0);
    let mut size = libc::winsize {
        ws_row: rows,
        ws_col: 120,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: each pointer is null or to a live value, and nothing else owns the two new descriptors.
    let (mut screen, terminal) = unsafe {
        let status = libc::openpty(
            &mut ours,
            &mut theirs,
            null_mut(),
            null_mut(),
            &raw mut size,
        );
        assert_eq!(status, 0);
        (File::from_raw_fd(ours), File::from_raw_fd(theirs))
    };
    let mut command = scratch.command(line.split_whitespace());
    let mut child = command
        .stdout(terminal)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    drop(command);
    let mut bytes = Vec::new();
    // Linux ends the read with EIO once the other side is closed.
    let _ = screen.read_to_end(&mut bytes);
    child.wait().unwrap();
    let text = String::from_utf8(bytes).unwrap();
    text.lines().map(String::from).collect()
}

/// The words of each line, one space apart.
fn words<'a>(lines: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let joined = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    lines.into_iter().map(joined).collect()
}

/// A folder `model` with a tied head and 12 layers, whose last is wider. `w` holds `value` in layers 2 and 10.
fn model(value: f32) -> Scratch {
    let scratch = Scratch::empty();
    let names: Vec<_> = (0..12).map(|it| format!("model.layers.{it}.w")).collect();
    let odd = [1.0, value];
    let mut tensors: Vec<(&str, &[u64], &[f32])> =
        vec![("model.embed_tokens.weight", &[3, 2], &[1.0; 6])];
    for (layer, name) in names.iter().enumerate() {
        tensors.push(match layer {
            2 | 10 => (name, &[2], &odd),
            11 => (name, &[3], &[1.0; 3]),
            _ => (name, &[2], &[1.0; 2]),
        });
    }
    tensors.sort_by_key(|tensor| tensor.0);
    scratch.write_tensors("model/model.safetensors", &tensors);
    let config = json!({ "architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": true });
    scratch.write("model/config.json", config.to_string());
    scratch
}

#[test]
fn a_terminal_gets_the_summary_and_a_pipe_every_tensor() {
    let scratch = model(1.0);
    let screen = on_terminal(&scratch, 24, "inspect model");
    let expected = [
        "save model",
        "format hf",
        "model LlamaForCausalLM (llama)",
        "parameters 31 in float32",
        "tied lm_head.weight to model.embed_tokens.weight",
        "bytes weight 124 B",
        "",
        "tensor dtype shape bytes role",
        "model.embed_tokens.weight float32 [3, 2] 24 B weight",
        "model.layers.{0-10}.w float32 [2] 88 B weight",
        "model.layers.11.w float32 [3] 12 B weight",
    ];
    assert_eq!(words(screen.iter().map(String::as_str)), expected);
    let lines = |line: &str| Vec::from_iter(scratch.ok(line).stdout.lines().map(String::from));
    assert_eq!(lines("inspect model --summary"), screen);

    let piped = lines("inspect model");
    let header = [
        "save model",
        "format hf",
        "step -",
        "world size -",
        "layout -",
        "bytes weight 124 B",
        "",
    ];
    assert_eq!(words(piped[..7].iter().map(String::as_str)), header);
    assert_eq!(piped.len(), 8 + 13);
    for command in ["inspect", "stats"] {
        let full = on_terminal(&scratch, 24, &format!("{command} model --full"));
        assert_eq!(full, lines(&format!("{command} model")));
        let json = on_terminal(&scratch, 24, &format!("{command} model --json"));
        let json: Value = serde_json::from_str(&json[0]).unwrap();
        assert_eq!(json["tensors"].as_array().unwrap().len(), 13);
    }
}

#[test]
fn rows_that_do_not_fold_are_cut_to_the_screen() {
    let scratch = Scratch::empty();
    let names: Vec<_> = (0..100).map(|it| format!("head{it}")).collect();
    let tensors: Vec<(&str, &[u64], &[f32])> = names
        .iter()
        .map(|it| (it.as_str(), &[1][..], &[1.0][..]))
        .collect();
    scratch.write_tensors("m.safetensors", &tensors);
    for command in ["inspect", "stats"] {
        for (rows, lines) in [(24, 23), (50, 49), (0, 23)] {
            let screen = on_terminal(&scratch, rows, &format!("{command} m.safetensors"));
            assert_eq!(screen.len(), lines, "{screen:#?}");
            let shown = screen
                .iter()
                .filter(|line| line.starts_with("head"))
                .count();
            let rest = format!("and {} more rows", 100 - shown);
            assert!(screen[lines - 1].starts_with(&rest), "{screen:#?}");
            assert!(screen[lines - 2].starts_with(&format!("head{} ", shown - 1)));
        }
        let whole = on_terminal(&scratch, 24, &format!("{command} m.safetensors --summary"));
        assert!(whole.last().unwrap().starts_with("head99 "));
    }
}

#[test]
fn stats_leads_with_what_is_wrong() {
    let screen = on_terminal(&model(f32::NAN), 24, "stats model");
    let expected = [
        "save model",
        "NaN or Inf in 2 of 13 tensors",
        "",
        "tensor NaN Inf first at held by",
        "model.layers.2.w 1 0 [1] model.safetensors",
        "model.layers.10.w 1 0 [1] model.safetensors",
    ];
    assert_eq!(words(screen.iter().map(String::as_str)), expected);

    // 20 ones and two of -2 have the mean 16 / 22, and the norm sqrt(28).
    let sound = words(model(-2.0).ok("stats model --summary").stdout.lines());
    assert_eq!(sound[1], "NaN or Inf none in 13 tensors");
    assert_eq!(sound[5], "model.layers.{0-10}.w float32 -2 1 0.7273 5.292");
}

#[test]
fn a_head_is_counted_once_only_if_it_is_tied() {
    let scratch = Scratch::empty();
    let ones = &[1.0; 6];
    scratch.write_tensors(
        "model/model.safetensors",
        &[
            ("lm_head.weight", &[3, 2], ones),
            ("model.embed_tokens.weight", &[3, 2], ones),
            ("model.rotary_emb.inv_freq", &[6], ones),
        ],
    );
    let tie = json!([{ "name": "lm_head.weight", "of": "model.embed_tokens.weight" }]);
    for (config, parameters, ties) in [
        (
            r#"{"model_type": "llama", "tie_word_embeddings": true}"#,
            6,
            tie,
        ),
        (
            r#"{"model_type": "llama", "tie_word_embeddings": false}"#,
            12,
            json!([]),
        ),
        ("no JSON", 12, json!([])),
    ] {
        scratch.write("model/config.json", config);
        let facts = scratch.ok("inspect model --json").json();
        assert_eq!(facts["parameters"], parameters);
        assert_eq!(
            facts["parameters_by_dtype"],
            json!({ "float32": parameters })
        );
        assert_eq!(facts["ties"], ties);
    }
}

#[test]
fn pieces_that_nothing_joins_give_no_count() {
    let scratch = Scratch::of("mindspore/mp4-to-mp2");
    assert_eq!(
        scratch.ok("inspect input --json").json()["parameters"],
        Value::Null
    );
}

#[test]
fn the_trainer_is_named_only_where_the_save_shows_it() {
    for (case, trainer) in [
        ("hf/trainer", json!("Trainer")),
        ("zero/trainer-stage3-w2", json!("Trainer")),
        ("zero/stage2-tags", json!("DeepSpeed")),
        ("zero/lightning-stage2-w2", json!("Lightning")),
        ("dcp/lightning", json!("Lightning")),
        ("fsdp/verl-run", json!("verl")),
        ("trainers/torchtitan-rank-files", json!("torchtitan")),
        ("megatron/llama-tp2-pp2-bf16", json!("Megatron-LM")),
        ("dcp/megatron-gpt", json!("Megatron-LM")),
        ("hf/sharded", Value::Null),
        ("dcp/fsdp2-adam", Value::Null),
    ] {
        let facts = Scratch::of(case).ok("inspect input --json").json();
        assert_eq!(facts["trainer"], trainer, "{case}");
    }
    let facts = Scratch::of("trainers/torchtitan-run")
        .ok("inspect input --step 1 --json")
        .json();
    assert_eq!(
        (&facts["trainer"], &facts["learning_rates"]),
        (&json!("torchtitan"), &json!([8e-4]))
    );
}

#[test]
fn the_other_saves_are_named_from_the_root_and_from_one_save() {
    let scratch = Scratch::of("hf/trainer");
    let others = |source: &str| {
        scratch.ok(&format!("inspect {source} --json")).json()["other_saves"].clone()
    };
    let [nine, ten] =
        [9, 10].map(|step| json!({ "tag": format!("checkpoint-{step}"), "step": step }));
    assert_eq!(others("input"), json!([nine]));
    assert_eq!(others("input/checkpoint-9"), json!([ten]));
    scratch.ok("convert input input/export");
    assert_eq!(others("input/export"), json!([]));
}

#[test]
fn diff_measures_each_tensor_and_the_whole_and_ranks_by_relative_size() {
    let scratch = Scratch::empty();
    let write = |file, large: &[f32], small: &[f32], step: &[f32]| {
        let tensors = [
            ("large", &[2][..], large),
            ("small", &[2], small),
            ("same", &[2], &[0.0, 12.0]),
            ("mask", &[1], &[f32::NEG_INFINITY]),
            ("w.step", &[], step),
        ];
        scratch.write_tensors(file, &tensors);
    };
    write("a", &[3.0, 6.0], &[0.5, 0.0], &[1000.0]);
    write("b", &[3.0, 4.0], &[0.0, 0.5], &[1000.0]);
    let is_near = |found: &Value, expected: f64| (found.as_f64().unwrap() - expected).abs() < 1e-12;
    for flags in ["", "--block-size 4"] {
        let diff = scratch
            .exits(1, &format!("diff a b --json {flags}"), &[])
            .json();
        let (large, totals) = (&diff["differences"][0], &diff["totals"]);
        assert!(is_near(&large["relative_norm"], 0.4), "{large}");
        assert!(
            is_near(&large["cosine"], 33.0 / (45f64.sqrt() * 5.0)),
            "{large}"
        );
        assert_eq!(
            json!([totals["tensors"], totals["count"], totals["elements"]]),
            json!([2, 3, 8])
        );
        assert!(is_near(&totals["norm"], 4.5f64.sqrt()), "{totals}");
        assert!(
            is_near(&totals["relative_norm"], (4.5f64 / 169.25).sqrt()),
            "{totals}"
        );
        assert!(
            is_near(&totals["cosine"], 177.0 / (189.25f64 * 169.25).sqrt()),
            "{totals}"
        );
    }
    let expected = [
        "tensor relative cosine difference",
        "small 1.414 0.000000 up to 0.5000 at [0], in 2 of 2 elements",
        "in all: 3 of 8 elements differ, relative difference 0.1631, cosine 0.988988",
        "different: 2 tensors differ, and 3 tensors are equal",
    ];
    assert_eq!(
        words(scratch.exits(1, "diff a b --top 1", &[]).stdout.lines()),
        expected
    );
    assert_eq!(
        words(scratch.exits(1, "diff a b --top 0", &[]).stdout.lines()),
        expected[2..]
    );
}

#[test]
fn diff_gives_no_measure_that_hides_a_nan_and_says_in_words_what_is_on_one_side() {
    let scratch = Scratch::empty();
    scratch.write_tensors("a", &[("w", &[2], &[1.0, 2.0])]);
    scratch.write_tensors("nan", &[("w", &[2], &[1.0, f32::NAN])]);
    let diff = scratch.exits(1, "diff a nan --json", &[]).json();
    for measures in [&diff["differences"][0], &diff["totals"]] {
        assert!(
            measures["relative_norm"].is_null() && measures["cosine"].is_null(),
            "{diff}"
        );
    }
    scratch.write_tensors("more", &[("w", &[2], &[1.0, 2.0]), ("x", &[], &[0.0])]);
    let shown = scratch.exits(1, "diff a more", &[]).stdout;
    let verdict = "different: 1 tensor is equal, and 1 tensor is only in more\n";
    assert!(shown.ends_with(verdict), "{shown}");
}
