//! MosaicML's Composer.
//!
//! A save is `{"state": {"model": .., "optimizers": .., ..}, "rng": ..}`, in one `torch.save` file or a DCP folder.

/// The key around the model's and the optimizers' keys.
pub const STATE_KEY: &str = "state";
