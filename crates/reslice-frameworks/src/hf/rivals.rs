//! Weights that `from_pretrained` would load in place of those that a job adds to a folder.

use reslice_core::{Error, Location, OutputFile, Result};

/// The first of these that a folder has is loaded (`modeling_utils.py`, transformers 4.46 and 5.27).
const MODELS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
/// The same for diffusers (`models/modeling_utils.py`, diffusers 0.43).
const DIFFUSERS_MODELS: [&str; 4] = [
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
];
/// With peft installed, `from_pretrained` follows this file to a base model and puts the adapter on top.
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// Fails if the folder `target` keeps weights that `from_pretrained` prefers to those among `files`.
///
/// `is_removed` tells the files that the job deletes.
pub fn check_rival_weights(
    files: &[OutputFile],
    target: &Location,
    is_removed: impl Fn(&str) -> bool,
) -> Result<()> {
    let writes = |name: &str| files.iter().any(|file| file.path == name);
    let models = if DIFFUSERS_MODELS.iter().any(|name| writes(name)) {
        DIFFUSERS_MODELS
    } else {
        MODELS
    };
    let Some(place) = models.iter().position(|name| writes(name)) else {
        return Ok(());
    };
    let mut rivals = models[..place].to_vec();
    // A folder without a config is no model to `from_pretrained`, and its weights are for `torch.load`.
    if writes("config.json") {
        rivals.push(ADAPTER_CONFIG);
    }
    for name in rivals.into_iter().filter(|name| !is_removed(name)) {
        let rival = target.join(name);
        if rival.is_file()? {
            return Err(Error::invalid(format!(
                "from_pretrained would load {rival} in place of the new {}; move it, or choose another place",
                models[place]
            )));
        }
    }
    Ok(())
}
