//! How trainers name the moving average (EMA) of a model's weights.
//!
//! | who | keys |
//! | --- | --- |
//! | DiT; Ultralytics, whose `model` is `None` while it trains | `ema` |
//! | timm, torchvision, mmengine | `state_dict_ema`, `model_ema`, `ema_state_dict` |
//! | latent diffusion | `model_ema.NAME` among the weights, with no dots in NAME |
//! | diffusers | the folder `unet_ema`, or a list under [`LIST_KEY`] |

use reslice_core::Value;

/// What the classes that keep an average call their copy of the model.
pub const WRAPPERS: [&str; 7] = [
    "module",
    "model",
    "state_dict",
    "shadow",
    "averaged_model",
    "_orig_mod",
    "_forward_module",
];
/// The key of a list with an average for each parameter, in order (`EMAModel` in `training_utils.py`, diffusers 0.43).
pub const LIST_KEY: &str = "shadow_params";
/// What diffusers' scripts add to the name of a model's folder, for that of its average.
pub const FOLDER_SUFFIX: &str = "_ema";

/// Whether one of the words of `key` is `ema`.
pub fn is_key(key: &str) -> bool {
    key.split('_').any(|word| word.eq_ignore_ascii_case("ema"))
}

/// Whether a save with these top-level values has the average under the model's key, and the other way round.
/// mmengine's `EMAHook` swaps the two before it saves.
pub fn is_swapped(values: &[(String, Value)]) -> bool {
    let has = |wanted: &str| values.iter().any(|(key, _)| key == wanted);
    has("message_hub") && has("ema_state_dict")
}
