//! Model architectures as data files, and the one engine that runs their steps either way.
//!
//! transformers 5 holds many models in another [form](Form) than the published checkpoints have. A file in `models/`
//! lists the steps from the one to the other, and each step has an inverse. So it does for the forms of Megatron and
//! other frameworks, and it lists the tensors that a whole model has.
//!
//! ```
//! use reslice_core::{Checkpoint, DType, Entry, Notes, Role, Tensor};
//! use reslice_models::{Architecture, Form};
//!
//! let experts = Tensor::zeros(DType::BF16, vec![2, 8, 3])?;
//! let entries = vec![Entry::new("model.layers.0.mlp.experts.down_proj", experts, Role::Weight)];
//! let mut checkpoint = Checkpoint { entries, ..Checkpoint::default() };
//!
//! let config = serde_json::json!({ "model_type": "mixtral" });
//! let mixtral = Architecture::of_type("mixtral")?.ok_or("not built in")?;
//! mixtral.convert(&mut checkpoint, Form::Published, &config, &Notes::default())?;
//! assert_eq!(checkpoint.entries[1].name, "model.layers.0.block_sparse_moe.experts.1.w2.weight");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod architecture;
mod built_in;
mod conversion;
mod engine;
mod expression;
mod file;
mod other_ties;
pub mod quantization;
mod scope;
mod settings;
mod ties;
mod towers;
mod wholeness;

pub use architecture::{Architecture, Evidence, Outline};
pub use conversion::Form;
pub use ties::{TIE_KEY, Ties, class_has_head, class_of};
pub use wholeness::{Listed, Misfits, Misshapen};
