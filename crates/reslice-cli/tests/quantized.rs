//! Dequantizing and FP8: the config, scales of every kind, and what is refused.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod support;

use serde_json::{Value as Json, json};
use support::Scratch;

/// 1, 2, -1 and 448 in e4m3.
const VALUES: [u8; 4] = [0x38, 0x40, 0xB8, 0x7E];

type Stored<'a> = (&'a str, &'a str, &'a [u64], &'a [u8]);

/// A folder `in` with a model of no known type.
fn model(quantization: Json, tensors: &[Stored]) -> Scratch {
    let mut header = serde_json::Map::new();
    let mut body = Vec::new();
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [body.len(), body.len() + bytes.len()];
        let entry = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
        header.insert((*name).into(), entry);
        body.extend_from_slice(bytes);
    }
    let header = serde_json::to_vec(&header).unwrap();
    let scratch = Scratch::empty();
    let file = [&(header.len() as u64).to_le_bytes(), &header[..], &body].concat();
    scratch.write("in/model.safetensors", file);
    let config = json!({ "model_type": "mine", "quantization_config": quantization });
    scratch.write("in/config.json", config.to_string());
    scratch
}

fn fp8(block: Json) -> Json {
    json!({ "quant_method": "fp8", "weight_block_size": block })
}

fn config(scratch: &Scratch, folder: &str) -> Json {
    serde_json::from_slice(&scratch.read(&format!("{folder}/config.json"))).unwrap()
}

fn assert_gives(scratch: &Scratch, name: &str, shape: &[u64], values: &[f32]) {
    scratch.ok("convert in out --dtype fp32");
    scratch.write_tensors("expected.safetensors", &[(name, shape, values)]);
    scratch.ok("diff out expected.safetensors");
    let expected = json!({ "model_type": "mine", "dtype": "float32" });
    assert_eq!(config(scratch, "out"), expected);
}

#[test]
fn a_last_block_may_be_short_and_a_scale_an_exponent() {
    let weight = ("q.weight", "F8_E4M3", &[1, 4][..], &VALUES[..]);
    for (name, dtype) in [("q.weight_scale_inv", "U8"), ("q.scale", "F8_E8M0")] {
        let scales = (name, dtype, &[1, 2][..], &[128, 126][..]);
        let scratch = model(fp8(json!([128, 3])), &[weight, scales]);
        assert_gives(&scratch, "q.weight", &[1, 4], &[2.0, 4.0, -2.0, 224.0]);
    }
}

#[test]
fn without_a_block_size_each_matrix_has_one_scale() {
    let [two, three] = [2f32, 3.0].map(f32::to_le_bytes);
    let scratch = model(
        fp8(Json::Null),
        &[
            ("q.weight", "F8_E4M3", &[2, 2], &VALUES),
            ("q.weight_scale_inv", "F32", &[], &two),
            ("q.activation_scale", "F32", &[], &three),
        ],
    );
    assert_gives(&scratch, "q.weight", &[2, 2], &[2.0, 4.0, -2.0, 896.0]);
    for block in [Json::Null, json!([128, 128])] {
        let scratch = model(
            fp8(block),
            &[
                ("e.up", "F8_E4M3", &[2, 1, 2], &VALUES),
                ("e.up_scale_inv", "F32", &[2, 1, 1], &[two, three].concat()),
            ],
        );
        assert_gives(&scratch, "e.up", &[2, 1, 2], &[2.0, 4.0, -3.0, 1344.0]);
    }
}

#[test]
fn what_cannot_be_dequantized_is_named() {
    let weight: Stored = ("q.weight", "F8_E4M3", &[2, 2], &VALUES);
    let scale: Stored = ("q.weight_scale_inv", "U8", &[1, 1], &[127]);
    let float: Stored = ("q.weight", "BF16", &[1, 2], &VALUES);
    let packed: Stored = ("q.weight", "I8", &[2, 2], &VALUES);
    let blocks: Stored = ("e.up_blocks", "U8", &[1, 1, 1, 4], &VALUES);
    let exponents: Stored = ("e.up_scales", "U8", &[1, 1, 1], &[127]);
    let usual = || fp8(json!([128, 128]));
    let mxfp4 = || json!({ "quant_method": "mxfp4" });
    let cases: [(Json, &[Stored], &[&str]); 8] = [
        (usual(), &[weight], &["q.weight_scale_inv", "absent"]),
        (
            usual(),
            &[float, scale],
            &["q.weight_scale_inv", "no quantized weight"],
        ),
        (
            fp8(json!([1, 2])),
            &[weight, scale],
            &["q.weight_scale_inv", "[2, 1]"],
        ),
        (fp8(json!([0, 2])), &[weight, scale], &["weight_block_size"]),
        (usual(), &[packed, scale], &["q.weight", "FP4"]),
        (json!({ "quant_method": "gptq" }), &[packed], &["gptq"]),
        (mxfp4(), &[blocks], &["e.up_scales", "absent"]),
        (
            mxfp4(),
            &[blocks, exponents],
            &["e.up_scales", "does not fit"],
        ),
    ];
    for (quantization, tensors, words) in cases {
        let scratch = model(quantization, tensors);
        scratch.refuses("convert in out --dtype bf16", words);
        scratch.ok("convert in copy.safetensors");
        scratch.ok("diff in copy.safetensors");
    }
}

#[test]
fn the_config_says_what_the_tensors_are() {
    let scratch = Scratch::of("hf/quantized");
    let stated = config(&scratch, "input/fp8");
    scratch.ok("convert input/fp8 copy");
    scratch.ok("convert input/fp8 kept --dtype bf16 --keep-dtype *_proj.weight");
    assert_eq!(config(&scratch, "copy"), stated);
    assert_eq!(config(&scratch, "kept"), stated);

    // As after training on a dequantized model, with the published folder for its config.
    scratch.ok("convert input/fp8 trained.pt --dtype bf16");
    scratch.ok("convert trained.pt export --assets input/fp8");
    assert_eq!(config(&scratch, "export").get("quantization_config"), None);

    scratch.ok("convert input/mxfp4 oss.pt --dtype bf16");
    scratch.ok("convert oss.pt oss --assets input/mxfp4");
    let quantized = scratch.ok("convert trained.pt again --dtype fp8 --assets export");
    assert!(
        !quantized.stderr.contains("warning"),
        "{}",
        quantized.stderr
    );

    scratch.ok("convert export served --dtype fp8 --keep-dtype *down_proj*");
    let exempt = [
        "lm_head",
        "model.embed_tokens",
        "model.layers.0.mlp.down_proj",
    ];
    let written = &config(&scratch, "served")["quantization_config"];
    assert_eq!(written["modules_to_not_convert"], json!(exempt));
    scratch.ok("verify served");
}
