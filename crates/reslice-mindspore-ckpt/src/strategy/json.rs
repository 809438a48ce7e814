//! The JSON form of a strategy.

use std::fmt;
use std::marker::PhantomData;

use reslice_core::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::proto::{
    Axes, ParallelLayouts, ParallelStrategyItem, ParallelStrategys, RowNumbers, Sizes,
};
use super::{Item, StrategyFile, layout};

#[derive(Deserialize, Serialize)]
struct File {
    #[serde(skip_deserializing)]
    current_stage: u32,
    #[serde(default)]
    parallel_strategy_item: Option<Pairs<Operator>>,
    parallel_layout_item: Pairs<Layout>,
}

#[derive(Deserialize, Serialize)]
struct Operator {
    stage: u32,
    #[serde(default)]
    parallel_strategy: Vec<Vec<u32>>,
}

#[derive(Deserialize, Serialize)]
struct Layout {
    dev_matrix: Vec<u32>,
    tensor_map: Vec<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tensor_shape: Option<Vec<i64>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    param_split_shape: Vec<i64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    indices_offset: Vec<i64>,
    #[serde(default)]
    field: i32,
    #[serde(default)]
    opt_weight_shard_step: i32,
    #[serde(default)]
    opt_weight_shard_size: i32,
}

pub(super) fn parse(text: &[u8]) -> serde_json::Result<(Vec<ParallelStrategyItem>, Vec<Item>)> {
    let file: File = serde_json::from_slice(text)?;
    let operator = |(
        node_name,
        Operator {
            stage,
            parallel_strategy,
        },
    )| {
        let parallel_strategy = parallel_strategy
            .into_iter()
            .map(|dim| Sizes { dim })
            .collect();
        ParallelStrategyItem {
            node_name,
            parallel_strategys: ParallelStrategys {
                stage,
                parallel_strategy,
            },
        }
    };
    let item = |(name, json): (String, Layout)| {
        // A dynamic dimension is -1, and then the shape says nothing.
        let shape = json
            .tensor_shape
            .and_then(|shape| shape.into_iter().map(|len| len.try_into().ok()).collect());
        let layout = ParallelLayouts {
            dev_matrix: vec![Sizes {
                dim: json.dev_matrix,
            }],
            tensor_map: vec![Axes {
                dim: json.tensor_map,
            }],
            param_split_shape: vec![RowNumbers {
                dim: json.param_split_shape,
            }],
            indices_offset: vec![RowNumbers {
                dim: json.indices_offset,
            }],
            field: json.field,
            opt_weight_shard_step: json.opt_weight_shard_step,
            opt_weight_shard_size: json.opt_weight_shard_size,
        };
        Item {
            stage: 0,
            name,
            layout,
            shape,
        }
    };
    let operators = file
        .parallel_strategy_item
        .into_iter()
        .flat_map(|pairs| pairs.0)
        .map(operator)
        .collect();
    Ok((
        operators,
        file.parallel_layout_item.0.into_iter().map(item).collect(),
    ))
}

pub(super) fn write(file: &StrategyFile) -> Result<String> {
    let operator = |item: &ParallelStrategyItem| {
        let parallel_strategy = item
            .parallel_strategys
            .parallel_strategy
            .iter()
            .map(|sizes| sizes.dim.clone())
            .collect();
        (
            item.node_name.clone(),
            Operator {
                stage: item.parallel_strategys.stage,
                parallel_strategy,
            },
        )
    };
    let layouts = file
        .items
        .iter()
        .map(|item| Ok((file.stored_name(item), flat_layout(item)?)));
    let json = File {
        current_stage: 1,
        parallel_strategy_item: Some(Pairs(file.operators.iter().map(operator).collect())),
        parallel_layout_item: Pairs(layouts.collect::<Result<_>>()?),
    };
    serde_json::to_string(&json)
        .map(|text| text + "\n")
        .map_err(|cause| Error::invalid(cause.to_string()))
}

fn flat_layout(item: &Item) -> Result<Layout> {
    let mut message = layout::with_every_entry(item.layout.clone());
    if message.tensor_map.len() > 1 && message.tensor_map.iter().any(|axes| axes.dim.len() > 1) {
        let reason =
            "several axes cut one of its dimensions, which JSON cannot say; write a .ckpt strategy";
        return Err(Error::unsupported(reason).in_tensor(&item.name));
    }
    Ok(Layout {
        dev_matrix: message.dev_matrix.swap_remove(0).dim,
        tensor_map: message
            .tensor_map
            .into_iter()
            .flat_map(|axes| axes.dim)
            .collect(),
        tensor_shape: item
            .shape
            .as_ref()
            .map(|shape| shape.iter().map(|len| len.cast_signed()).collect()),
        param_split_shape: message.param_split_shape.swap_remove(0).dim,
        indices_offset: message.indices_offset.swap_remove(0).dim,
        field: message.field,
        opt_weight_shard_step: message.opt_weight_shard_step,
        opt_weight_shard_size: message.opt_weight_shard_size,
    })
}

/// An object's members in their order, and with any key that comes twice, so that a clash is seen.
struct Pairs<T>(Vec<(String, T)>);

impl<T: Serialize> Serialize for Pairs<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Pairs<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = Pairs<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(Pairs)
            }
        }

        deserializer.deserialize_map(Visitor(PhantomData))
    }
}
