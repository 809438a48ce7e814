//! Makes one input of `cargo xtask bench` in the current folder: `make-input KIND SIZE`.
//!
//! SIZE is the model's size in GiB; for `*-ranks`, `*-tensors` and `*-saves` a count; and for `blob` a number of bytes.

mod dcp_ranks;
mod files;
mod gguf;
mod lora;
mod mindspore;
mod model;
mod zero;

use std::fs;

use anyhow::{Result, bail};
use reslice_core::{DType, Segment, Value};
use reslice_torch_zip::tensor_value;

use crate::files::{derive, reshard_here, reslice, save, write_segments};
use crate::model::{Shapes, llama, noise, with_fused_experts};

const TINY_TENSORS: u64 = 100_000;
const TENSORS_PER_RANK: u64 = 1000;

fn main() -> Result<()> {
    let [_, kind, size] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: make-input KIND SIZE")
    };
    let size: f64 = size.parse()?;
    let count = size as u64;
    let elements = |dtype: DType| (size * f64::from(1 << 30)) as u64 / dtype.size();
    match kind.as_str() {
        "blob" => write_segments(
            "blob",
            vec![Segment::tensor("", noise(DType::U8, &[count])?)],
        ),
        "torch" => torch(&llama(elements(DType::F32))),
        "transposed" => transposed(&llama(elements(DType::F32))),
        "tiny" => derive(
            &alike(TINY_TENSORS, &[elements(DType::F32) / TINY_TENSORS]),
            DType::F32,
            &["convert WHOLE pytorch_model.bin"],
        ),
        "zero" => zero::make(&llama(elements(DType::F32)), 4),
        "two-jobs" => two_jobs(&llama(elements(DType::F32))),
        "zero-ranks" => zero::make(&alike(TENSORS_PER_RANK, &[count, 4]), count),
        "dcp" => dcp(&llama(elements(DType::BF16)), 4),
        "experts" => {
            let (shapes, config) = with_fused_experts(elements(DType::BF16));
            fs::write("config.json", config.to_string())?;
            dcp(&shapes, 4)
        }
        "lora" => lora::make(&llama(elements(DType::BF16))),
        "with-tokenizer" => gguf::make(&llama(elements(DType::BF16))),
        "three-steps" => derive(
            &llama(elements(DType::BF16)),
            DType::BF16,
            &[
                "convert WHOLE 1.safetensors",
                "convert WHOLE 2.safetensors",
                "convert WHOLE 3.safetensors",
            ],
        ),
        "fp8" => {
            gguf::make(&llama(elements(DType::BF16)))?;
            reslice("convert . fp8 --dtype fp8")?;
            Ok(fs::remove_file("model.safetensors")?)
        }
        "dcp-ranks" => dcp_ranks::make(TENSORS_PER_RANK, count),
        "dcp-tensors" => dcp(&alike(count, &[16, 16]), 2),
        "mindspore" => mindspore::four_ranks(&llama(elements(DType::F16))),
        "narrow" => mindspore::narrow_columns(&llama(elements(DType::F16))),
        "mindspore-ranks" => mindspore::many_ranks(&alike(TENSORS_PER_RANK, &[count, 4]), count),
        "trainer-saves" => trainer_saves(count),
        _ => bail!("there is no input {kind}"),
    }
}

fn alike(count: u64, shape: &[u64]) -> Shapes {
    (0..count)
        .map(|index| (format!("model.layers.{index}.weight"), shape.to_vec()))
        .collect()
}

/// A run of Trainer with a tiny model.
fn trainer_saves(count: u64) -> Result<()> {
    let tensor = || anyhow::Ok(tensor_value(noise(DType::F32, &[16])?));
    let moments = Value::dict([("exp_avg", tensor()?), ("exp_avg_sq", tensor()?)]);
    let group = Value::dict([("params", Value::list([0u64.into()]))]);
    let optimizer = Value::dict([
        ("state", Value::dict([(0u64, moments)])),
        ("param_groups", Value::list([group])),
    ]);
    save("optimizer.pt", &optimizer)?;
    save("pytorch_model.bin", &Value::dict([("weight", tensor()?)]))?;
    let files = ["optimizer.pt", "pytorch_model.bin"];
    for step in 1..=count {
        let folder = format!("checkpoint-{step}");
        fs::create_dir(&folder)?;
        for file in files {
            fs::copy(file, format!("{folder}/{file}"))?;
        }
        let state = format!(r#"{{"global_step": {step}}}"#);
        fs::write(format!("{folder}/trainer_state.json"), state)?;
    }
    Ok(files.into_iter().try_for_each(fs::remove_file)?)
}

fn torch(shapes: &Shapes) -> Result<()> {
    fs::write(
        "columns.toml",
        "[[split]]\nname = \"*norm.weight\"\nranks = [0]\n\n[[split]]\nname = \"*\"\ndim = 1\n",
    )?;
    let entry = |(name, shape): &(String, Vec<u64>)| {
        Ok((name.clone(), tensor_value(noise(DType::F32, shape)?)))
    };
    save(
        "pytorch_model.bin",
        &Value::dict(shapes.iter().map(entry).collect::<Result<Vec<_>>>()?),
    )
}

/// Every tensor is a view of the storage `flat`, as `tensor.t()` would be: its first stride is 1.
fn transposed(shapes: &Shapes) -> Result<()> {
    let total: u64 = shapes
        .iter()
        .map(|(_, shape)| shape.iter().product::<u64>())
        .sum();
    let class = Value::new_global("torch", "FloatStorage");
    let storage = Value::persistent(Value::tuple([
        "storage".into(),
        class,
        "0".into(),
        "cpu".into(),
        total.into(),
    ]));
    let mut entries = vec![("flat", tensor_value(noise(DType::F32, &[total])?))];
    let mut offset = 0u64;
    for (name, shape) in shapes {
        let tuple = |numbers: &[u64]| Value::tuple(numbers.iter().map(|&number| number.into()));
        let view = [
            storage.clone(),
            offset.into(),
            tuple(shape),
            tuple(&[1, shape[0]][..shape.len()]),
        ];
        entries.push((
            name,
            Value::reduce(Value::new_global("torch._utils", "_rebuild_tensor"), view),
        ));
        offset += shape.iter().product::<u64>();
    }
    save("model.pt", &Value::dict(entries))
}

/// The saves of one model under ZeRO 3 on four ranks, in `zero`, and under FSDP2 on three, in `dcp`.
fn two_jobs(shapes: &Shapes) -> Result<()> {
    fs::create_dir("zero")?;
    std::env::set_current_dir("zero")?;
    zero::make(shapes, 4)?;
    reslice("reshard . ../dcp --to dcp --world-size 3")
}

fn dcp(shapes: &Shapes, ranks: u64) -> Result<()> {
    derive(
        shapes,
        DType::BF16,
        &["convert WHOLE one --to dcp --wrap model"],
    )?;
    reshard_here(ranks)
}
