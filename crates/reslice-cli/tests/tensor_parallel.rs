//! Resharding Megatron, ColossalAI and Meta saves, held against the files that those frameworks wrote.

mod support;

use support::Scratch;

/// Every tensor of each of `files` under `back`, optimizer included, is what the framework wrote under `input`.
#[track_caller]
fn assert_same_ranks(scratch: &Scratch, files: impl IntoIterator<Item = String>) {
    for file in files {
        let [theirs, ours] = ["input", "back"].map(|root| {
            // Under its own name, a rank's file may stand for the whole save.
            scratch.write("rank.pt", scratch.read(&format!("{root}/{file}")));
            scratch
                .ok("convert rank.pt rank.safetensors --force --state all --exclude rng_state.*");
            scratch.digests("rank.safetensors")
        });
        assert_eq!(ours, theirs, "{file}");
    }
}

#[test]
fn megatrons_own_ranks_come_back_with_moments_and_masters() {
    let scratch = Scratch::of("megatron/llama-tp2-pp2-bf16");
    scratch.exits(
        0,
        "reshard input wide --tp 4 --pp 1 --state all",
        &["--padded-vocab-size 64", "--no-load-rng"],
    );
    scratch.ok("reshard wide back --tp 2 --pp 2 --vocab-size 61");
    let ranks = ["00_000", "00_001", "01_000", "01_001"];
    assert_same_ranks(
        &scratch,
        ranks.map(|rank| format!("iter_0000020/mp_rank_{rank}/model_optim_rng.pt")),
    );
    assert_eq!(
        scratch.read("back/latest_checkpointed_iteration.txt"),
        b"20"
    );
}

#[test]
fn colossalais_own_ranks_come_back_with_moments() {
    let scratch = Scratch::of("colossalai/1d-tp2-pp2-fused");
    scratch.refuses("convert input out.safetensors", &["[[layers]]"]);
    scratch.refuses(
        "convert input out.safetensors --stage 0",
        &["0.embed.weight", "[[split]]"],
    );
    scratch.ok("reshard input deep --tp 3 --pp 5 --rules rules.toml");
    scratch.ok("reshard deep back --tp 2 --pp 2 --rules rules.toml");
    assert_same_ranks(
        &scratch,
        ["tp0-pp0", "tp0-pp1", "tp1-pp0", "tp1-pp1"].map(|rank| format!("epoch3-{rank}.pt")),
    );
}

#[test]
fn metas_own_ranks_come_back() {
    let scratch = Scratch::of("megatron/meta-llama3-mp2");
    scratch.refuses("reshard input out --tp 4", &["--tp 4", "2 key heads"]);
    scratch.refuses("reshard input out --pp 2", &["no stages"]);
    scratch.ok("convert input one --to meta");
    scratch.ok("reshard one back --tp 2");
    assert_same_ranks(
        &scratch,
        ["00", "01"].map(|rank| format!("consolidated.{rank}.pth")),
    );
    assert_eq!(
        scratch.read("back/params.json"),
        scratch.read("input/params.json")
    );
}

#[test]
fn a_hugging_face_folder_gets_the_preset_and_a_config_unasked() {
    let scratch = Scratch::of("megatron/llama-tp2-pp2-bf16");
    scratch.exits(
        0,
        "convert input hf --vocab-size 61",
        &["config.json", "--assets"],
    );
    assert_eq!(
        scratch.digests("hf/model.safetensors"),
        scratch.expected("hf-61.json")
    );
    let config: serde_json::Value =
        serde_json::from_slice(&scratch.read("hf/config.json")).unwrap();
    assert_eq!(
        (&config["vocab_size"], &config["num_key_value_heads"]),
        (&61.into(), &2.into())
    );

    scratch.exits(0, "convert input padded --assets hf", &["--vocab-size 61"]);
    scratch.ok("convert input by-rules --rules to-hf.toml");
    assert_eq!(
        scratch.digests("by-rules/model.safetensors"),
        scratch.expected("hf.json")
    );
    scratch.write(
        "other/config.json",
        r#"{"model_type": "llama", "hidden_size": 16, "num_attention_heads": 8}"#,
    );
    scratch.refuses(
        "convert input out --assets other",
        &["other/config.json", "another model"],
    );
    scratch.refuses("convert input out --vocab-size 65", &["65", "64 rows"]);
}

#[test]
fn scaled_rope_gets_no_config_by_guesswork() {
    let scratch = Scratch::of("megatron/meta-llama3-mp2");
    let params = String::from_utf8(scratch.read("input/params.json")).unwrap();
    scratch.write(
        "input/params.json",
        params.replacen('{', "\u{feff}{\"use_scaled_rope\": true,\r\n", 1),
    );
    scratch.exits(0, "convert input hf", &["use_scaled_rope", "--assets"]);
    assert_eq!(
        scratch.digests("hf/model.safetensors"),
        scratch.expected("hf.json")
    );
    assert!(!scratch.path("hf/config.json").exists());
}

#[test]
fn metas_names_in_another_format_take_their_head_counts_from_assets() {
    let scratch = Scratch::of("megatron/meta-llama3-mp2");
    scratch.ok("convert input titan --to dcp --rename ^=_orig_mod.");
    scratch.refuses("convert titan hf", &["head counts", "--assets"]);
    let config = r#"{"model_type": "llama", "hidden_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}"#;
    scratch.write("assets/config.json", config);
    scratch.ok("convert titan hf --assets assets");
    assert_eq!(
        scratch.digests("hf/model.safetensors"),
        scratch.expected("hf.json")
    );
}

#[test]
fn a_model_of_other_names_is_not_written_as_megatrons() {
    let scratch = Scratch::of("megatron/meta-llama3-mp2");
    scratch.ok("convert input hf");
    scratch.refuses(
        "convert hf out --to megatron --rename self_attn=attn",
        &["hf-to-megatron"],
    );
    scratch.ok("convert hf implied --to megatron");
    scratch.ok("convert hf named --to megatron --rules hf-to-megatron");
    assert_eq!(scratch.snapshot("implied"), scratch.snapshot("named"));
    let config = String::from_utf8(scratch.read("hf/config.json")).unwrap();
    scratch.write("hf/config.json", config.replace("\"llama\"", "\"gemma\""));
    scratch.refuses(
        "convert hf out --to megatron --rules hf-to-megatron",
        &["config.json", "knows only"],
    );
}

#[test]
fn verify_needs_no_rules_to_check_the_files() {
    let scratch = Scratch::of("colossalai/1d-tp2-pp2-fused");
    scratch.exits(0, "verify input", &["could not be", "--rules"]);
    scratch.write("none.toml", "[[layers]]\nname = '{n}.{rest}'");
    scratch.exits(1, "verify input --rules none.toml", &["0.embed.weight"]);
    scratch.write(
        "input/epoch3-tp1-pp1.pt",
        &scratch.read("input/epoch3-tp1-pp1.pt")[..3000],
    );
    scratch.exits(1, "verify input", &["epoch3-tp1-pp1.pt"]);
}

#[test]
fn state_that_only_some_ranks_have_is_no_damage_without_rules() {
    let scratch = Scratch::of("colossalai/3d-tp8");
    scratch.exits(0, "verify input", &["could not be"]);
    scratch.ok("verify input --rules rules.toml");
}

#[test]
fn a_part_of_a_model_never_passes_for_the_whole() {
    let scratch = Scratch::of("megatron/llama-tp2-pp2-bf16");
    scratch.refuses(
        "reshard input out --tp 1 --pp 2 --stage 1",
        &["--stage 1", "whole model"],
    );
    scratch.refuses(
        "reshard input out --tp 1 --exclude decoder.layers.1.*",
        &["layer 1"],
    );
    scratch.refuses(
        "reshard input out --tp 1 --exclude output_layer.*",
        &["no output_layer.weight"],
    );
    scratch.exits(
        0,
        "convert input hf --stage 1",
        &["only the tensors of stage 1"],
    );
    let scratch = Scratch::of("colossalai/1d-tp2-pp2-fused");
    scratch.refuses(
        "reshard input out --tp 1 --rules rules.toml --stage 0",
        &["--stage 0"],
    );
}

#[test]
fn rules_with_counts_read_what_they_resharded() {
    let scratch = Scratch::of("colossalai/1d-tp2-pp2-fused");
    let rules = String::from_utf8(scratch.read("rules.toml")).unwrap();
    scratch.write(
        "counts.toml",
        rules.replacen("[[layers]]", "[[layers]]\ncounts = [2, 3]", 1),
    );
    scratch.ok("reshard input deep --pp 4 --rules counts.toml");
    scratch.ok("convert deep m.safetensors --rules counts.toml");
    assert_eq!(
        scratch.digests("m.safetensors"),
        scratch.expected("model.json")
    );
    for column in 0..2 {
        std::fs::remove_file(scratch.path(format!("deep/epoch3-tp{column}-pp3.pt"))).unwrap();
    }
    scratch.refuses(
        "convert deep n.safetensors --rules counts.toml",
        &["counts"],
    );
}

#[test]
fn assets_of_another_model_change_no_values_unnoticed() {
    let scratch = Scratch::of("megatron/meta-llama3-mp2");
    scratch.write(
        "other/params.json",
        r#"{"dim": 24, "n_heads": 2, "n_kv_heads": 1, "n_layers": 2}"#,
    );
    scratch.ok("convert input m.safetensors --rules meta-to-hf --assets other");
    assert_eq!(
        scratch.digests("m.safetensors"),
        scratch.expected("hf.json")
    );

    let scratch = Scratch::of("megatron/llama-tp2-pp2-bf16");
    scratch.write(
        "tied/config.json",
        r#"{"model_type": "llama", "tie_word_embeddings": true}"#,
    );
    scratch.exits(
        0,
        "convert input hf --assets tied",
        &["tie_word_embeddings false"],
    );
    assert!(
        scratch
            .digests("hf/model.safetensors")
            .contains_key("lm_head.weight")
    );
}

#[test]
fn the_settings_beside_the_weights_follow_the_edits() {
    let scratch = Scratch::of("megatron/meta-llama3-mp2");
    scratch.ok("reshard input cropped --tp 2 --vocab-size 30");
    let params: serde_json::Value =
        serde_json::from_slice(&scratch.read("cropped/params.json")).unwrap();
    assert_eq!(params["vocab_size"], 30);

    let scratch = Scratch::of("megatron/llama-tp2-pp2-bf16");
    scratch.ok("convert input hf");
    scratch.ok("convert hf half --to megatron --rules hf-to-megatron --dtype fp16");
    let file = scratch.read("half/release/mp_rank_00/model_optim_rng.pt");
    let has = |text: &str| file.windows(text.len()).any(|it| it == text.as_bytes());
    assert!(has("float16") && !has("bfloat16"));
    scratch.refuses(
        "reshard input wide --tp 1 --dtype fp32",
        &["16 bits", "--state model"],
    );
}
