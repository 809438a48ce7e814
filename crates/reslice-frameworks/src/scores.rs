//! What a trainer records about how good its saves are.

use std::collections::BTreeMap;

use reslice_conventions::hf_trainer::{STEP_KEY, TRAINER_ARGUMENTS, TRAINER_STATE};
use reslice_conventions::{lightning, peft};
use reslice_core::{Location, Optional, Result, Value};
use reslice_discovery::Folder;
use reslice_exec::read_number;
use reslice_torch_zip::{Archive, tensor_of};
use serde_json::Value as Json;

use crate::common::python_json;

/// What Trainer puts before the names of an evaluation's metrics.
pub const EVALUATION_PREFIX: &str = "eval_";
/// OpenRLHF's (`save_ckpt` in `utils/deepspeed/deepspeed.py`, 0.11).
const METRIC_FILE: &str = "metric.json";

/// What one save records.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Scores {
    /// The metrics at its own step. None is NaN.
    pub values: BTreeMap<String, f64>,
    /// For the metrics by which the trainer itself ranks saves: whether more is better.
    pub is_more_better: BTreeMap<String, bool>,
    /// The paths of the saves that were the best by then, as the job spelled them.
    pub best: Vec<String>,
    /// The path of the model that its adapter is for.
    pub base: Option<String>,
}

impl Scores {
    /// Those of Trainer and OpenRLHF, in `folder`. A file that cannot be parsed is an error.
    pub fn in_folder(folder: &Folder) -> Result<Self> {
        let mut scores = Self::default();
        if let Some(state) = read_json(folder, TRAINER_STATE)? {
            scores.add_trainer_state(&state);
        }
        if folder.has_file(TRAINER_ARGUMENTS) {
            scores.add_trainer_arguments(&folder.location.join(TRAINER_ARGUMENTS))?;
        }
        if let Some(metric) = read_json(folder, METRIC_FILE).optional()?.flatten()
            && let Some(name) = metric["metric_key"].as_str()
        {
            scores.add(name, metric["metric_value"].as_f64());
        }
        if let Some(config) = read_json(folder, peft::CONFIG_FILE).optional()?.flatten() {
            scores.base = config["base_model_name_or_path"].as_str().map(String::from);
        }
        Ok(scores)
    }

    /// Adds the metrics that Lightning and NeMo spell in the name of a save, as in `epoch=1-val_loss=0.25.ckpt`.
    pub fn add_name(&mut self, name: &str) {
        let stem = name.strip_suffix(lightning::EXTENSION).unwrap_or(name);
        for (at, _) in stem.match_indices('=') {
            let key = stem[..at].rsplit('-').next().unwrap_or_default();
            let rest = &stem[at + 1..];
            // A dash ends the number, unless it is a sign.
            let ends = rest.match_indices('-').map(|(end, _)| end);
            let mut texts = ends.chain([rest.len()]).map(|end| &rest[..end]);
            self.add(key, texts.find_map(|text| text.parse().ok()));
        }
    }

    /// Adds the state of each `ModelCheckpoint` among Lightning's `callbacks` (`model_checkpoint.py`, 2.6).
    pub fn add_callbacks(&mut self, callbacks: &Value) -> Result<()> {
        for (key, state) in callbacks.entries().unwrap_or_default() {
            let text = |name: &str| Some(state.get(name)?.as_str()?.to_owned());
            let Some(monitor) = text("monitor") else {
                continue;
            };
            self.best.extend(text("best_model_path"));
            // Only the callback's key has its mode.
            for (mode, is_more_better) in [("'mode': 'min'", false), ("'mode': 'max'", true)] {
                if key.as_str().is_some_and(|key| key.contains(mode)) {
                    self.is_more_better.insert(monitor.clone(), is_more_better);
                }
            }
            if let Some(score) = state.get("current_score") {
                let value = match tensor_of(&score) {
                    Some(tensor) => read_number(&tensor)?,
                    None => score.as_f64(),
                };
                self.add(&monitor, value);
            }
        }
        Ok(())
    }

    fn add(&mut self, name: &str, value: Option<f64>) {
        if let Some(value) = value.filter(|value| !value.is_nan()) {
            self.values.insert(name.into(), value);
        }
    }

    fn add_trainer_state(&mut self, state: &Json) {
        let best = state["best_model_checkpoint"].as_str();
        self.best.extend(best.map(String::from));
        let log = state["log_history"].as_array().into_iter().flatten();
        let lines = log.filter(|line| line["step"] == state[STEP_KEY]);
        for (name, value) in lines.filter_map(Json::as_object).flatten() {
            self.add(name, value.as_f64());
        }
    }

    fn add_trainer_arguments(&mut self, file: &Location) -> Result<()> {
        let open = || Archive::open(file.open()?);
        let Some(arguments) = open().optional()?.map(|archive| archive.root()) else {
            return Ok(());
        };
        let metric = arguments.attr("metric_for_best_model");
        let is_more_better = arguments.attr("greater_is_better");
        if let Some(metric) = metric.as_ref().and_then(Value::as_str)
            && let Some(is_more_better) = is_more_better.and_then(|flag| flag.as_bool())
        {
            let plain = metric.strip_prefix(EVALUATION_PREFIX).unwrap_or(metric);
            let name = format!("{EVALUATION_PREFIX}{plain}");
            self.is_more_better.insert(name, is_more_better);
        }
        Ok(())
    }
}

fn read_json(folder: &Folder, name: &str) -> Result<Option<Json>> {
    if !folder.has_file(name) {
        return Ok(None);
    }
    let file = folder.location.join(name);
    python_json::parse(&file.read_text()?, &file).map(Some)
}

#[cfg(test)]
mod tests {
    use super::Scores;

    #[test]
    fn a_name_gives_its_metrics_with_their_signs() {
        let mut scores = Scores::default();
        scores.add_name("asr--reward=-1.5-lr=1e-05-loss=nan-epoch=2-last.ckpt");
        let values: Vec<_> = scores.values.iter().map(|(k, v)| (&k[..], *v)).collect();
        assert_eq!(values, [("epoch", 2.0), ("lr", 1e-5), ("reward", -1.5)]);
    }
}
