//! Whether the tensors have as many layers as the config counts.
//!
//! A config may count the layers of several towers, and the tensors have a list for each. Which count is for which
//! list is told by words such as `vision` and `decoder`. A count is wrong if there are such lists and none fits it.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use reslice_core::{Result, message};
use serde_json::Value as Json;

use super::{Model, give_its_config, text_section};
use crate::common::support::decimal;

/// What models call a list of layers.
const LISTS: [&str; 5] = ["layers", "layer", "h", "blocks", "block"];
/// The keys that count a tower's layers, or those of its encoder.
const COUNTS: [&str; 5] = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "depth",
];
const ENCODER_COUNTS: [&str; 2] = ["encoder_layers", "num_encoder_layers"];
const DECODER_COUNTS: [&str; 2] = ["decoder_layers", "num_decoder_layers"];
/// Layers for multi-token prediction follow the counted ones, as in DeepSeek-V3 and GLM-4.5.
const PREDICTION_COUNTS: [&str; 4] = [
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "mtp_num_layers",
    "num_mtp_modules",
];
const PREDICTION_MODULES: [&str; 4] = ["eh_proj", "enorm", "hnorm", "shared_head"];
/// With these settings layers share weights or have none, so the lists may have any length.
const IRREGULAR: [&str; 5] = [
    "num_hidden_groups",
    "block_configs",
    "depths",
    "n_recurrent_loops",
    "num_layers_per_stack",
];
/// Model types whose count is not that of a list (transformers 5.27).
const IRREGULAR_TYPES: [&str; 4] = ["efficientnet", "mask2former", "oneformer", "pp_ocr"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tower {
    Main,
    Vision,
    Audio,
}

impl Tower {
    fn of(path: &str) -> Self {
        let has = |words: &[&str]| words.iter().any(|word| path.contains(word));
        if has(&["vision", "visual"]) {
            Self::Vision
        } else if has(&["audio"]) {
            Self::Audio
        } else {
            Self::Main
        }
    }
}

/// The layers that have tensors, by the path of their list: `model.layers`.
type Lists<'a> = BTreeMap<&'a str, BTreeSet<u64>>;

pub(super) fn check(model: &Model) -> Result<()> {
    if model.is_one_of(&IRREGULAR_TYPES) {
        return Ok(());
    }
    let json = &model.config.json;
    let mut lists = Lists::new();
    for (path, number) in model.names().filter_map(layer_of) {
        lists.entry(path).or_default().insert(number);
    }
    let prefix = text_section(json)
        .map(|key| format!("{key}."))
        .unwrap_or_default();
    check_tower(model, &lists, Tower::Main, model.text, &prefix)?;
    // A model's own code often builds only the first layers of another tower.
    if json.get("auto_map").is_none() {
        check_tower(
            model,
            &lists,
            Tower::Vision,
            &json["vision_config"],
            "vision_config.",
        )?;
        check_tower(
            model,
            &lists,
            Tower::Audio,
            &json["audio_config"],
            "audio_config.",
        )?;
    }
    Ok(())
}

/// The list and the number of the layer that a tensor belongs to: `model.layers` and 3 for `model.layers.3.norm.bias`.
pub(super) fn layer_of(name: &str) -> Option<(&str, u64)> {
    let mut start = 0;
    for part in name.split('.') {
        if let Some(number) = decimal(part) {
            let path = name[..start].strip_suffix('.')?;
            return LISTS
                .contains(&path.rsplit('.').next()?)
                .then_some((path, number));
        }
        start += part.len() + 1;
    }
    None
}

fn check_tower(
    model: &Model,
    lists: &Lists,
    tower: Tower,
    settings: &Json,
    prefix: &str,
) -> Result<()> {
    if IRREGULAR.iter().any(|key| !settings[key].is_null()) {
        return Ok(());
    }
    let stated = |keys: &[&'static str]| -> Vec<(&'static str, u64)> {
        keys.iter()
            .filter_map(|key| Some((*key, settings[key].as_u64().filter(|count| *count > 0)?)))
            .collect()
    };
    let lists_with = |word: &str| -> Vec<_> {
        lists
            .iter()
            .filter(|(path, _)| Tower::of(path) == tower && path.contains(word))
            .collect()
    };
    let has_two_halves = !stated(&DECODER_COUNTS).is_empty();
    let groups = if has_two_halves {
        let encoder = if stated(&ENCODER_COUNTS).is_empty() {
            stated(&COUNTS)
        } else {
            stated(&ENCODER_COUNTS)
        };
        vec![
            (encoder, lists_with("encoder.")),
            (stated(&DECODER_COUNTS), lists_with("decoder.")),
        ]
    } else {
        vec![(stated(&COUNTS), lists_with(""))]
    };
    for (counts, lists) in groups {
        let Some(&(key, count)) = counts.first() else {
            continue;
        };
        let fits = |&(path, numbers): &(&&str, &BTreeSet<u64>)| {
            counts
                .iter()
                .any(|&(_, count)| first_wrong_layer(model, path, numbers, count).is_none())
        };
        if lists.iter().any(fits) {
            continue;
        }
        let Some((path, numbers)) = lists.iter().max_by_key(|(_, numbers)| numbers.len()) else {
            if model.outline.is_some() && tower == Tower::Main {
                let fault = format!(
                    "{} has {key} {count}, but no tensor belongs to a layer",
                    model.config.name
                );
                model.lacks(fault, model.left_out().any(|name| layer_of(name).is_some()))?;
            }
            continue;
        };
        report(model, path, numbers, &format!("{prefix}{key}"), count)?;
    }
    Ok(())
}

/// The first layer that is counted and absent, or else the first that is present and not counted.
fn first_wrong_layer(
    model: &Model,
    path: &str,
    numbers: &BTreeSet<u64>,
    count: u64,
) -> Option<u64> {
    if let Some(absent) = (0..count).find(|number| !numbers.contains(number)) {
        return Some(absent);
    }
    let stated = |key: &&str| model.text[key].as_u64().or(model.config.json[key].as_u64());
    let predicting = PREDICTION_COUNTS
        .iter()
        .filter_map(stated)
        .max()
        .unwrap_or(0);
    let mut extra = numbers
        .range(count.saturating_add(predicting)..)
        .copied()
        .peekable();
    extra.peek()?;
    let predicts = |name: &&str| {
        name.split('.')
            .any(|part| PREDICTION_MODULES.contains(&part))
    };
    let by_modules: HashSet<_> = model
        .names()
        .filter(predicts)
        .filter_map(layer_of)
        .collect();
    extra.find(|number| !by_modules.contains(&(path, *number)))
}

fn report(model: &Model, path: &str, numbers: &BTreeSet<u64>, key: &str, count: u64) -> Result<()> {
    let Some(number) = first_wrong_layer(model, path, numbers, count) else {
        return Ok(());
    };
    let facts = format!(
        "{} has {key} {count}, but the tensors have {} layers",
        model.config.name,
        numbers.len()
    );
    let advice = give_its_config();
    if number >= count {
        return model.refuse(message!(
            "{facts}, and from_pretrained would ignore {path}.{number}; {}",
            advice
        ));
    }
    let left_out: HashSet<u64> = model
        .left_out()
        .filter_map(|name| name.split('.').find_map(decimal))
        .collect();
    let was_left_out =
        (0..count).all(|number| numbers.contains(&number) || left_out.contains(&number));
    model.lacks(
        message!(
            "{facts}, and from_pretrained would fill {path}.{number} with random values; {}",
            advice
        ),
        was_left_out,
    )
}
