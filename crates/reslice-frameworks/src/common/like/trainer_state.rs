//! Trainer's `trainer_state.json` for a run that it takes over (`trainer_callback.py`, transformers 5.27).

use reslice_conventions::hf_trainer::{EPOCH_KEY, STEP_KEY, TOKENS_KEY};
use reslice_core::{Error, Location, Result};
use reslice_handover::Handover;
use serde_json::{Map, Value as Json, json};

use crate::common::python_json::scalars;
use crate::common::support::read_json;

/// What Trainer takes from this file in place of its arguments, so that it must be the new job's.
///
/// `save_steps` is such a key too. It stays the old job's, since a trial is set up to save after its first step.
const KEYS_OF_JOB: [&str; 5] = [
    "train_batch_size",
    "max_steps",
    "num_train_epochs",
    "logging_steps",
    "eval_steps",
];

/// From the template's file, and the source's if it has one.
pub(super) fn text(
    template: &Location,
    source: Option<&Location>,
    handover: &Handover,
) -> Result<String> {
    let state: Map<String, Json> = read_json(template)?;
    match source {
        Some(source) => for_new_job(source, &state),
        None => Ok(format!(
            "{:#}\n",
            Json::Object(for_new_run(state, handover))
        )),
    }
}

/// The source's text is edited in place, since its log may hold Python's `NaN`.
fn for_new_job(source: &Location, template: &Map<String, Json>) -> Result<String> {
    let mut text = source.read_text()?;
    for (key, value) in KEYS_OF_JOB
        .into_iter()
        .filter_map(|key| Some((key, template.get(key)?)))
    {
        let found = scalars(&text, |path| path == [key])
            .ok_or_else(|| Error::damaged(source, "its JSON is cut short"))?;
        for range in found.into_iter().rev() {
            text.replace_range(range, &value.to_string());
        }
    }
    Ok(text)
}

fn for_new_run(mut state: Map<String, Json>, handover: &Handover) -> Map<String, Json> {
    let progress = &handover.checkpoint.extras.training.progress;
    let ratio = progress.step.unwrap_or(0) as f64
        / handover.template_progress.step.unwrap_or(1).max(1) as f64;
    let scaled = |key: &str| {
        json!(
            state
                .get(key)
                .and_then(Json::as_f64)
                .map(|number| number * ratio)
        )
    };
    let new = [
        (STEP_KEY, json!(progress.step)),
        (EPOCH_KEY, scaled(EPOCH_KEY)),
        ("total_flos", scaled("total_flos")),
        (TOKENS_KEY, json!(progress.tokens.unwrap_or(0))),
        ("log_history", json!([])),
        ("best_metric", Json::Null),
        ("best_global_step", Json::Null),
        ("best_model_checkpoint", Json::Null),
    ];
    for (key, value) in new {
        if let Some(old) = state.get_mut(key) {
            *old = value;
        }
    }
    state
}
