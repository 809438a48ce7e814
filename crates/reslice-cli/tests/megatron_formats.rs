//! Megatron's formats beyond what runs without a GPU: Transformer Engine's keys, Megatron-Bridge and Megatron-FSDP.
//!
//! `tests/interop/test_megatron_families.py` has real Megatron Core judge the rest.
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod support;

use support::Scratch;

type Tensors<'a> = [(&'a str, &'a [u64], &'a [f32])];

const RUN_CONFIG: &str = "\
_target_: megatron.bridge.training.config.ConfigContainer
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  activation_func:
    _call_: false
    _target_: torch.nn.functional.silu
  ffn_hidden_size: 1
  gated_linear_unit: true
  hidden_size: &id001 2
  kv_channels: *id001
  layernorm_epsilon: 1.0e-06
  normalization: RMSNorm
  num_attention_heads: 1
  num_layers: 1
  num_moe_experts: null
  num_query_groups: 1
  position_embedding_type: rope
  rope_scaling: false
  rotary_base: 500000
  rotary_interleaved: false
  seq_length: 64
  share_embeddings_and_output_weights: true
  tensor_model_parallel_size: 1
  vocab_size: 2
";

/// Fails unless the safetensors file `file` has these tensors, among others.
fn assert_holds(scratch: &Scratch, file: &str, tensors: &Tensors) {
    scratch.write_tensors("expected.safetensors", tensors);
    let found = scratch.digests(file);
    for (name, digest) in scratch.digests("expected.safetensors") {
        assert_eq!(
            found.get(&name),
            Some(&digest),
            "{name} in {:?}",
            found.keys()
        );
    }
}

/// A Llama in `save`, with the keys of `fsdp_dtensor`.
fn bridge_save(run_config: &str) -> Scratch {
    let scratch = Scratch::empty();
    let qkv: Vec<f32> = (0..12_u8).map(f32::from).collect();
    scratch.write_tensors(
        "in.safetensors",
        &[
            (
                "module.embedding.word_embeddings.weight",
                &[2, 2],
                &[1.0; 4],
            ),
            ("module.decoder.final_layernorm.weight", &[2], &[2.0; 2]),
            (
                "module.decoder.layers.0.self_attention.linear_qkv.layer_norm_weight",
                &[2],
                &[3.0; 2],
            ),
            (
                "module.decoder.layers.0.self_attention.linear_qkv.weight",
                &[6, 2],
                &qkv,
            ),
            (
                "module.decoder.layers.0.self_attention.linear_proj.weight",
                &[2, 2],
                &[4.0; 4],
            ),
            (
                "module.decoder.layers.0.mlp.linear_fc1.layer_norm_weight",
                &[2],
                &[5.0; 2],
            ),
            (
                "module.decoder.layers.0.mlp.linear_fc1.weight_v",
                &[1, 2],
                &[6.0; 2],
            ),
            (
                "module.decoder.layers.0.mlp.linear_fc1.weight_w",
                &[1, 2],
                &[7.0; 2],
            ),
            (
                "module.decoder.layers.0.mlp.linear_fc2.weight",
                &[2, 1],
                &[8.0; 2],
            ),
        ],
    );
    scratch.ok("convert in.safetensors save --to dcp --wrap model");
    scratch.write("save/run_config.yaml", run_config);
    scratch
}

#[test]
fn bridges_run_config_stands_for_args() {
    let scratch = bridge_save(RUN_CONFIG);
    scratch.ok("convert save hf");
    assert_holds(
        &scratch,
        "hf/model.safetensors",
        &[
            ("model.layers.0.mlp.gate_proj.weight", &[1, 2], &[7.0; 2]),
            ("model.layers.0.mlp.up_proj.weight", &[1, 2], &[6.0; 2]),
            (
                "model.layers.0.self_attn.k_proj.weight",
                &[2, 2],
                &[4.0, 5.0, 6.0, 7.0],
            ),
        ],
    );
    let config: serde_json::Value =
        serde_json::from_slice(&scratch.read("hf/config.json")).unwrap();
    assert_eq!(config["model_type"], "llama");
    assert_eq!(config["rms_norm_eps"], 1e-6);
    assert_eq!(config["rope_theta"], 5e5);
    assert_eq!(config["tie_word_embeddings"], true);

    let interleaved = RUN_CONFIG.replace("interleaved: false", "interleaved: true");
    bridge_save(&interleaved).refuses("convert save hf", &["rotary_interleaved"]);
    bridge_save("model: [").refuses("convert save hf", &["run_config.yaml"]);
}

#[test]
fn aliases_in_a_run_config_are_not_expanded() {
    let mut text = format!("{RUN_CONFIG}  a0: &a0 [1, 1]\n");
    for level in 1..100 {
        let below = level - 1;
        text += &format!("  a{level}: &a{level} [*a{below}, *a{below}]\n");
    }
    bridge_save(&text).ok("convert save out --to torch_dist");
}

#[test]
fn single_and_grouped_experts_are_stacked_for_torch_dist() {
    for expert in ["experts.N.linear_fc1.weight", "linear_fc1.weightN"] {
        let scratch = Scratch::empty();
        let name = |number: &str, half: &str| {
            format!(
                "decoder.layers.0.mlp.experts.{}_{half}",
                expert.replace('N', number)
            )
        };
        scratch.write_tensors(
            "in.safetensors",
            &[
                (&name("0", "w"), &[1, 1], &[1.0]),
                (&name("0", "v"), &[1, 1], &[2.0]),
                (&name("1", "w"), &[1, 1], &[3.0]),
                (&name("1", "v"), &[1, 1], &[4.0]),
                ("decoder.layers.0.pre_mlp_layernorm.weight", &[1], &[5.0]),
                (
                    "decoder.layers.0.self_attention.linear_qkv.layer_norm_weight",
                    &[1],
                    &[6.0],
                ),
                (
                    "decoder.layers.0.self_attention.linear_proj.weight",
                    &[1, 1],
                    &[7.0],
                ),
            ],
        );
        scratch.ok("convert in.safetensors out --to torch_dist");
        scratch.ok("convert out out.safetensors");
        assert_holds(
            &scratch,
            "out.safetensors",
            &[
                (
                    "decoder.layers.mlp.experts.experts.linear_fc1.weight",
                    &[1, 2, 2, 1],
                    &[1.0, 2.0, 3.0, 4.0],
                ),
                ("decoder.layers.pre_mlp_layernorm.weight", &[1, 1], &[5.0]),
            ],
        );
        let metadata = scratch.read("out/release/.metadata");
        for key in [
            "decoder.layers.mlp.experts.experts.linear_fc1._extra_state/shard_0.1_1.2",
            "decoder.layers.pre_mlp_layernorm._extra_state/shard_0_1",
            "decoder.layers.self_attention.core_attention._extra_state/shard_0_1",
        ] {
            assert!(String::from_utf8_lossy(&metadata).contains(key), "{key}");
        }
    }
}

#[test]
fn a_vision_tower_stays_on_the_first_stage() {
    let scratch = Scratch::empty();
    let tensors: &Tensors = &[
        (
            "language_model.embedding.word_embeddings.weight",
            &[2, 1],
            &[1.0, 2.0],
        ),
        (
            "language_model.decoder.layers.0.mlp.linear_fc2.post_layernorm.weight",
            &[2],
            &[3.0, 4.0],
        ),
        (
            "language_model.decoder.layers.1.mlp.linear_fc2.post_layernorm.weight",
            &[2],
            &[5.0, 6.0],
        ),
        (
            "vision_model.decoder.layers.1.self_attention.linear_qkv.weight",
            &[2, 1],
            &[7.0, 8.0],
        ),
        ("vision_model.patch_embed.proj.weight", &[2], &[9.0, 10.0]),
        (
            "vision_tower.encoder.layers.2.self_attn.out_proj.weight",
            &[2],
            &[11.0, 12.0],
        ),
    ];
    scratch.write_tensors("in.safetensors", tensors);
    scratch.ok("reshard in.safetensors out --to megatron --tp 2 --pp 2");
    for stage in 0..2 {
        let file = format!("out/release/mp_rank_01_00{stage}/model_optim_rng.pt");
        scratch.write("rank.pt", scratch.read(&file));
        scratch.ok(&format!("convert rank.pt {stage}.safetensors"));
    }
    let first: &Tensors = &[(tensors[3].0, &[1, 1], &[8.0]), tensors[4], tensors[5]];
    assert_holds(&scratch, "0.safetensors", first);
    let last: &Tensors = &[
        ("language_model.output_layer.weight", &[1, 1], &[2.0]),
        (tensors[1].0, &[2], &[5.0, 6.0]),
    ];
    assert_holds(&scratch, "1.safetensors", last);
    assert_eq!(scratch.digests("1.safetensors").len(), 2);
    scratch.ok("convert out back.safetensors");
    assert_holds(&scratch, "back.safetensors", tensors);
}
