//! How each trainer nests and names its state: a tree of values to names, roles and `Training`, and back.
//!
//! ```
//! use reslice_conventions::torch;
//! use reslice_core::Value;
//!
//! let group = Value::dict([("lr", 0.001.into()), ("params", Value::list(["head.weight".into()]))]);
//! let optimizer = torch::read_optimizer(&Value::list([group])).ok_or("no groups")?;
//! assert_eq!(optimizer.groups[0].lr(), Some(0.001));
//! assert_eq!(optimizer.groups[0].members[0].name(), Some("head.weight"));
//! # Ok::<(), &str>(())
//! ```

pub mod colossalai;
pub mod megatron;
pub mod mindspore;
pub mod torch;
