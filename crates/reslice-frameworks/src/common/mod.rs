//! What several families share. Nothing here imports a family.

pub(crate) mod contents;
pub(crate) mod dcp_folder;
pub(crate) mod distributed;
pub(crate) mod like;
pub(crate) mod links;
pub(crate) mod model;
pub(crate) mod model_size;
pub(crate) mod per_rank;
pub(crate) mod placeholders;
pub(crate) mod python_json;
pub(crate) mod replicas;
pub(crate) mod segments;
mod state_dict;
pub(crate) mod support;
pub(crate) mod tensor_parallel;
pub(crate) mod torch_optimizer;
pub(crate) mod trainer_files;
