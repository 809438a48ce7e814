//! Merges a LoRA adapter of peft into its base model.
//!
//! The result is the model that was trained, as lazy tensors: each weight is computed when it is read, and rounded once.
//! The rules are those of `tuners/lora/` in peft 0.22.
//!
//! ```
//! use reslice_core::{Checkpoint, DType, Entry, Notes, Role, Span, Tensor};
//! use reslice_lora::{Adapter, Base, Config};
//!
//! let number = |name: &str, value: f32| {
//!     let tensor = Tensor::stored(Span::memory(name, value.to_le_bytes()), DType::F32, vec![1, 1]);
//!     tensor.map(|tensor| Entry::new(name, tensor, Role::Weight))
//! };
//! let entries = vec![number("proj.lora_A.weight", 2.0)?, number("proj.lora_B.weight", 3.0)?];
//! let config = serde_json::json!({ "peft_type": "LORA", "r": 1, "lora_alpha": 10 });
//! let config = Config::new(&config, "adapter_config.json")?;
//! let adapter = Adapter::new(&Checkpoint { entries, ..Checkpoint::default() }, config)?;
//!
//! let base = Base::new(vec![number("proj.weight", 1.0)?], &serde_json::Value::Null, None);
//! let merged = adapter.merge_into(base, &Notes::default())?;
//! assert_eq!(reslice_exec::read(&merged.entries[0].tensor)?, 61f32.to_le_bytes());
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod adapter;
mod change;
mod config;
mod keys;
mod merge;
mod targets;
mod ties;
mod update;

pub use adapter::Adapter;
pub use config::Config;
pub use keys::adapter_name;
pub use merge::{Base, Merged};
