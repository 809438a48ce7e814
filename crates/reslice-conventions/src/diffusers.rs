//! diffusers (`models/modeling_utils.py` and `utils/hub_utils.py`, diffusers 0.43).
//!
//! A model is a folder as in transformers, but with weight files of another name. Its training scripts save
//! `checkpoint-STEP/` through [Accelerate](crate::accelerate), with a folder for each model that they train.

/// How the names of a model's weight files begin.
pub const WEIGHTS_STEM: &str = "diffusion_pytorch_model";
/// The key of diffusers' version in a `config.json`.
pub const VERSION_KEY: &str = "_diffusers_version";
/// The key of the model's class in a `config.json`.
pub const CLASS_KEY: &str = "_class_name";
/// The file that lists the models of a pipeline.
pub const PIPELINE_INDEX: &str = "model_index.json";
/// The folders of a save that may hold the model. Of two, the earlier is meant.
pub const MODEL_FOLDERS: [&str; 7] = [
    "unet",
    "transformer",
    "controlnet",
    "flux_controlnet",
    "t2iadapter",
    "prior",
    "autoencoderkl",
];
/// What the modules that train a diffusers model call it.
pub const WRAPPERS: [&str; 3] = ["unet.", "model.diffusion_model.", "model.unet."];
