//! What a bf16 AdamW job saves at ZeRO stage 3: assembled for one rank, and then resharded.

use anyhow::Result;
use reslice_core::{DType, Span, Tensor, Value};
use reslice_torch_zip::{size_value, tensor_value};

use crate::files::{reshard_here, save};
use crate::model::{Shapes, noise};

const STEP: u64 = 1000;

pub(crate) fn make(shapes: &Shapes, ranks: u64) -> Result<()> {
    let folder = format!("one/global_step{STEP}");
    save(
        &format!("{folder}/zero_pp_rank_0_mp_rank_00_model_states.pt"),
        &model_file(shapes)?,
    )?;
    save(
        &format!("{folder}/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        &optimizer_file(shapes)?,
    )?;
    reshard_here(ranks)
}

fn stamped(file: Value) -> Value {
    let config = Value::dict([
        ("bf16", Value::dict([("enabled", true.into())])),
        ("zero_optimization", Value::dict([("stage", 3.into())])),
        ("train_micro_batch_size_per_gpu", 1.into()),
    ]);
    file.with_entry("ds_config", config)
        .with_entry("ds_version", "0.20.3")
}

fn model_file(shapes: &Shapes) -> Result<Value> {
    let placeholder = |(name, _): &(String, _)| {
        Ok((
            name.clone(),
            tensor_value(Tensor::zeros(DType::BF16, vec![0])?),
        ))
    };
    let group = Value::ordered_dict(
        shapes
            .iter()
            .map(|(name, shape)| (name.as_str(), size_value(shape))),
    );
    Ok(stamped(Value::dict([
        (
            "module",
            Value::ordered_dict(shapes.iter().map(placeholder).collect::<Result<Vec<_>>>()?),
        ),
        ("buffer_names", Value::list([])),
        ("optimizer", Value::none()),
        ("param_shapes", Value::list([group])),
        ("frozen_param_shapes", Value::empty_dict()),
        ("frozen_param_fragments", Value::empty_dict()),
        ("shared_params", Value::empty_dict()),
        ("lr_scheduler", Value::none()),
        ("skipped_steps", 0.into()),
        ("global_steps", STEP.into()),
        ("global_samples", STEP.into()),
        ("dp_world_size", 1.into()),
        ("mp_world_size", 1.into()),
        (
            "universal_checkpoint_info",
            Value::dict([("universal_checkpoint_version", 0.4.into())]),
        ),
    ])))
}

fn optimizer_file(shapes: &Shapes) -> Result<Value> {
    let len: u64 = shapes
        .iter()
        .map(|(_, shape)| shape.iter().product::<u64>())
        .sum();
    let flat = || noise(DType::F32, &[len]).map(tensor_value);
    let step = Tensor::stored(
        Span::memory("step", (STEP as f32).to_le_bytes()),
        DType::F32,
        vec![],
    )?;
    let state = Value::dict([
        ("step", tensor_value(step)),
        ("exp_avg", flat()?),
        ("exp_avg_sq", flat()?),
    ]);
    let group = Value::dict([
        ("lr", 1e-4.into()),
        ("weight_decay", 0.1.into()),
        ("params", Value::list([0.into()])),
    ]);
    let zero = Value::dict([
        ("zero_stage", 3.into()),
        ("partition_count", 1.into()),
        (
            "optimizer_state_dict",
            Value::dict([
                ("state", Value::dict([(0, state)])),
                ("param_groups", Value::list([group])),
            ]),
        ),
        ("fp32_flat_groups", Value::list([flat()?])),
    ]);
    Ok(stamped(Value::dict([("optimizer_state_dict", zero)])))
}
