//! What a caller may choose about a Megatron output.

/// The flags of the same names of the Megatron job that will load the output.
///
/// If any of the pipeline's is set, none of the source's is kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MegatronOptions {
    /// The layers in each virtual stage.
    pub num_layers_per_virtual_pipeline_stage: Option<u32>,
    /// The virtual stages of each rank; 1 for none.
    pub num_virtual_stages_per_pipeline_rank: Option<u32>,
    /// The layers in the first stage.
    pub decoder_first_pipeline_num_layers: Option<u32>,
    /// The layers in the last stage.
    pub decoder_last_pipeline_num_layers: Option<u32>,
    /// The embedding takes the place of a layer.
    pub account_for_embedding_in_pipeline_split: bool,
    /// The loss takes the place of a layer.
    pub account_for_loss_in_pipeline_split: bool,
    /// What each stage holds, such as `Et|tt|tt|tL`.
    pub pipeline_model_parallel_layout: Option<String>,
    /// The expert-parallel size.
    pub ep: Option<u32>,
    /// The ranks that each expert is cut over; by default the tensor-parallel size.
    pub expert_tensor_parallel_size: Option<u32>,
    /// Whether experts are grouped or sequential; by default as in the source.
    pub moe_grouped_gemm: Option<bool>,
}
