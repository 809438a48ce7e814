//! Which tensor of the model each tensor of an adapter is for, and how it changes that.

use std::collections::BTreeMap;

use reslice_core::{Entry, Error, Notes, Result, Setting, message};
use serde_json::Value as Json;

use crate::adapter::{Adapter, Kind};
use crate::change::{Changes, Rows};
use crate::keys::{Factor, Layer};
use crate::update::{Stacking, Update};

/// GPT-2's modules of the class `Conv1D`, whose weights are `[in, out]`.
const CONV1D_MODULES: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];
/// The types that have such modules beside `Linear` ones (transformers 5.27).
const WITH_CONV1D: [&str; 5] = [
    "gpt2",
    "openai-gpt",
    "imagegpt",
    "decision_transformer",
    "clvp",
];
/// The types whose experts are `[in, out]` in memory and say so (`is_transposed`, transformers 5.27).
const WITH_TRANSPOSED_EXPERTS: [&str; 5] = [
    "gpt_oss",
    "aria",
    "aria_text",
    "ergo",
    "openai_privacy_filter",
];

/// The model that an adapter is merged into.
pub(crate) struct Model<'a> {
    pub(crate) config: &'a Json,
    /// Whether it has a parameter of this name in memory.
    pub(crate) has_parameter: &'a dyn Fn(&str) -> bool,
}

impl Adapter {
    /// Every tensor that was in use has a part in the result.
    pub(crate) fn changes(&self, model: &Model, notes: &Notes) -> Result<Changes> {
        let mut changes = Changes::new();
        for (kind, entry) in &self.tensors {
            let (name, tensor) = (entry.name.clone(), Some(entry.tensor.clone()));
            match kind {
                Kind::Shared => changes.entry(name).or_default().shared = tensor,
                Kind::Saved => changes.entry(name).or_default().saved = tensor,
                Kind::Original => {}
            }
        }
        for (layer, factors) in &self.layers {
            let (name, update) = self.update_of(layer, factors, model)?;
            if update.stacking.is_some() && self.config.mentions_unsloth {
                notes.warn(format!(
                    "{} mentions Unsloth, some of whose releases order the columns of stacked experts otherwise than \
                     peft, which no shape shows; compare the merged model with the trained one",
                    self.config.file
                ));
            }
            if let Some(bias) = factors.get(&Factor::Bias) {
                let change = changes.entry(format!("{}.bias", layer.module));
                change.or_default().shift = Some((bias.tensor.clone(), update.scale));
            }
            changes.entry(name).or_default().update = Some(update);
        }
        for (module, entry) in &self.tokens {
            let change = changes.entry(format!("{module}.weight"));
            change.or_default().rows = Some(self.rows_of(module, entry)?);
        }
        Ok(changes)
    }

    /// The name of the weight that `layer` adapts, and what it adds.
    fn update_of(
        &self,
        layer: &Layer,
        factors: &BTreeMap<Factor, Entry>,
        model: &Model,
    ) -> Result<(String, Update)> {
        let module = &layer.module;
        let (a, b, is_embedding) = pair(module, factors)?;
        let magnitude = factors.get(&Factor::Magnitude);
        if magnitude.is_some() != self.config.use_dora {
            return Err(Error::mismatch(format!(
                "{} has use_dora {}, but {module} has {} lora_magnitude_vector",
                self.config.file,
                self.config.use_dora,
                if magnitude.is_some() { "a" } else { "no" }
            )));
        }
        let parameter = self.parameter_of(layer, model)?;
        let (rank, scale) = self
            .config
            .rank_and_scale(parameter.as_ref().unwrap_or(module))?;
        let is_transposed = is_embedding || (parameter.is_none() && self.is_conv1d(module, model));
        let stacking = match &parameter {
            Some(name) if !name.ends_with(".weight") => Some(self.stacking(name, model)?),
            // Some models hold a stack as the weight of a module, with more rows in A than one matrix has.
            Some(name) if a.tensor.shape().first() != Some(&rank) => {
                Some(self.stacking(name, model)?)
            }
            _ => None,
        };
        let update = Update {
            a: a.clone(),
            b: b.tensor.clone(),
            rank,
            scale,
            is_transposed,
            stacking,
            magnitude: magnitude.map(|entry| entry.tensor.clone()),
        };
        Ok((parameter.unwrap_or(format!("{module}.weight")), update))
    }

    /// The one of `target_parameters` that `layer` adapts. `None` if it adapts its module.
    ///
    /// No key names the parameter. The wrappers are nested in the order in which the module defines its parameters.
    fn parameter_of(&self, layer: &Layer, model: &Model) -> Result<Option<String>> {
        let module = &layer.module;
        let mut names = self.config.parameters_in(module);
        names.retain(|name| (model.has_parameter)(name));
        if names.is_empty() && layer.depth == 0 {
            return Ok(None);
        }
        // The outermost comes first.
        names.sort_by_key(|name| !name.ends_with(".down_proj"));
        let is_order_known = match &names[..] {
            [_] => true,
            [down, up] => down.ends_with(".down_proj") && up.ends_with("up_proj"),
            _ => false,
        };
        let has_layer = |depth| {
            let module = module.clone();
            self.layers.contains_key(&Layer { module, depth })
        };
        if is_order_known && layer.depth < names.len() && (0..names.len()).all(has_layer) {
            return Ok(Some(names.swap_remove(layer.depth)));
        }
        Err(Error::mismatch(format!(
            "cannot tell which parameter each LoRA pair of {module} is for: of the target_parameters in {}, the base has [{}] there",
            self.config.file,
            names.join(", ")
        )))
    }

    /// peft overwrites `fan_in_fan_out` for each layer, so the saved one is only that of the last.
    fn is_conv1d(&self, module: &str, model: &Model) -> bool {
        // One half of an encoder-decoder may be GPT-2.
        let parts = [
            model.config,
            &model.config["encoder"],
            &model.config["decoder"],
        ];
        let has_conv1d = |part: &&Json| WITH_CONV1D.iter().any(|it| part["model_type"] == *it);
        if !parts.iter().any(has_conv1d) {
            return self.config.fan_in_fan_out;
        }
        let last = module.rsplit('.').next();
        last.is_some_and(|last| CONV1D_MODULES.contains(&last))
    }

    /// peft 0.19.0 swapped the two matrices for the wrong models, and earlier releases for none.
    fn stacking(&self, name: &str, model: &Model) -> Result<Stacking> {
        let Some(model_type) = model.config["model_type"].as_str() else {
            return Err(Error::incomplete(message!(
                "the model's type decides how {name} is adapted, and no config.json gives it; see {}",
                Setting::Assets
            )));
        };
        let is_marked = WITH_TRANSPOSED_EXPERTS.contains(&model_type);
        let (is_transposed, is_in_doubt) = match self.config.version {
            [0, 19, 0] => (!is_marked, is_marked),
            version if version > [0, 19, 0] => (is_marked, false),
            _ => (true, false),
        };
        Ok(Stacking {
            is_transposed,
            is_in_doubt,
        })
    }

    fn rows_of(&self, module: &str, entry: &Entry) -> Result<Rows> {
        let mut indices = self.config.token_indices(module);
        // A live model shows the embedding's rows under each module that is tied to it.
        if self.is_in_training {
            indices = indices.or(self.config.token_indices_of_embedding());
        }
        let Some(indices) = indices else {
            return Err(Error::mismatch(format!(
                "{} has no trainable_token_indices for {}",
                self.config.file, entry.name
            )));
        };
        Ok(Rows {
            indices: indices.into(),
            values: entry.tensor.clone(),
        })
    }
}

/// A and B, and whether they are an embedding's.
fn pair<'a>(
    module: &str,
    factors: &'a BTreeMap<Factor, Entry>,
) -> Result<(&'a Entry, &'a Entry, bool)> {
    use Factor::{A, B, EmbeddingA, EmbeddingB};
    match [A, B, EmbeddingA, EmbeddingB].map(|factor| factors.get(&factor)) {
        [Some(a), Some(b), None, None] => Ok((a, b, false)),
        [None, None, Some(a), Some(b)] => Ok((a, b, true)),
        _ => {
            let names: Vec<_> = factors.values().map(|entry| entry.name.as_str()).collect();
            Err(Error::incomplete(format!(
                "{module} needs a pair of lora_A and lora_B, but has {}",
                names.join(" and ")
            )))
        }
    }
}
