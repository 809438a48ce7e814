//! The flags that a job needs to load an output as the same model.
//!
//! They are the layout, and the model's settings that `load_args_from_checkpoint` leaves at their defaults under
//! `--use-checkpoint-args` (`training/checkpointing.py` in megatron-core 0.19).

use reslice_core::Value;

use super::args::Args;
use super::optimizer::chain::SPLITS_FIRST_CHUNK;
use super::optimizer::write::JobOptimizer;
use super::pipeline::Pipeline;
use super::ranks::Ranks;

/// Flags that take no value, and are named as their settings.
const SWITCHES: [&str; 12] = [
    "bf16",
    "fp16",
    "qk_layernorm",
    "qk_l2_norm",
    "use_rope_scaling",
    "quick_geglu",
    "attention_output_gate",
    "apply_residual_connection_post_layernorm",
    "multi_latent_attention",
    "moe_shared_expert_gate",
    "moe_apply_probs_on_input",
    "moe_router_enable_expert_bias",
];
/// Flags that take a value, and are off by default.
const VALUES: [&str; 10] = [
    "rotary_seq_len_interpolation_factor",
    "window_size",
    "window_attn_skip_freq",
    "no_rope_freq",
    "activation_func_clamp_value",
    "glu_linear_offset",
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_router_topk_scaling_factor",
    "mtp_num_layers",
];
/// Flags whose values count only under `--multi-latent-attention`.
const LATENT_ATTENTION: [&str; 9] = [
    "q_lora_rank",
    "kv_lora_rank",
    "qk_head_dim",
    "qk_pos_emb_head_dim",
    "v_head_dim",
    "rope_type",
    "rotary_scaling_factor",
    "mscale",
    "mscale_all_dim",
];

/// The same under `--experimental-attention-variant`.
const LINEAR_ATTENTION: [&str; 7] = [
    "experimental_attention_variant",
    "linear_attention_freq",
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
];

/// What a job finds of its run.
#[derive(Clone, Copy, Default)]
pub(super) struct Resumption {
    /// Whether the output is an iteration, and not `release`.
    resumes: bool,
    has_optimizer: bool,
    is_distributed: bool,
}

impl Resumption {
    pub(super) fn new(step: Option<u64>, optimizer: Option<&JobOptimizer>) -> Self {
        Self {
            resumes: step.is_some(),
            has_optimizer: optimizer.is_some(),
            is_distributed: optimizer.is_some_and(|it| it.is_distributed),
        }
    }

    pub(super) fn record(self, args: &mut Args) {
        args.update("no_save_optim", !self.has_optimizer);
    }
}

/// The flags for `torch_dist`, which leaves the layout to the job.
pub(super) fn of_torch_dist(
    args: &Args,
    has_engine: bool,
    vocabulary_rows: Option<u64>,
    resumption: Resumption,
) -> Vec<String> {
    let mut flags = Flags::default();
    flags.value("ckpt_format", "torch_dist");
    // They decide whether the job has a second optimizer, for its experts.
    if resumption.has_optimizer && args.is_on("num_experts") {
        flags.copy("expert_model_parallel_size", args);
        if args.expert_tp() != args.count("tensor_model_parallel_size") {
            flags.copy("expert_tensor_parallel_size", args);
        }
    }
    flags.add_all_but_layout(args, has_engine, vocabulary_rows, resumption);
    flags.0
}

/// Makes `args` those of a `torch_dist` save.
pub(super) fn record_torch_dist(
    args: &mut Args,
    ranks: Ranks,
    resumption: Resumption,
    vocabulary_rows: Option<u64>,
) {
    if !args.is_known() {
        return;
    }
    args.set("tensor_model_parallel_size", ranks.grid.tp);
    args.set("pipeline_model_parallel_size", ranks.grid.pp);
    args.update("ckpt_format", "torch_dist");
    args.update("use_dist_ckpt", true);
    args.set("no_save_rng", true);
    args.set("no_save_optim", !resumption.has_optimizer);
    if resumption.has_optimizer {
        args.update("expert_model_parallel_size", ranks.ep);
        args.update("expert_tensor_parallel_size", ranks.expert_tp);
        args.update(
            "dist_ckpt_optim_fully_reshardable",
            resumption.is_distributed,
        );
    }
    if let Some(rows) = vocabulary_rows {
        args.set("padded_vocab_size", rows);
    }
}

/// What the writer of rank files decided.
pub(super) struct Job<'a> {
    pub(super) ranks: Ranks,
    pub(super) pipeline: &'a Pipeline,
    /// Whether the experts are grouped, if there are any.
    pub(super) grouped_experts: Option<bool>,
    pub(super) has_engine_names: bool,
    pub(super) vocabulary_rows: Option<u64>,
    pub(super) resumption: Resumption,
}

impl Job<'_> {
    /// The words of a command line.
    pub(super) fn flags(&self, args: &Args) -> Vec<String> {
        let mut flags = Flags::default();
        flags.value("tensor_model_parallel_size", self.ranks.grid.tp);
        flags.value("pipeline_model_parallel_size", self.ranks.grid.pp);
        flags.0.extend(self.pipeline.flags());
        if let Some(are_grouped) = self.grouped_experts {
            flags.value("expert_model_parallel_size", self.ranks.ep);
            flags.value("expert_tensor_parallel_size", self.ranks.expert_tp);
            flags.switch("moe_grouped_gemm", are_grouped);
        }
        flags.add_all_but_layout(
            args,
            self.has_engine_names,
            self.vocabulary_rows,
            self.resumption,
        );
        if self.resumption.is_distributed {
            flags.add_buffer_settings(args);
        }
        flags.0
    }

    /// Makes `args` those of this job.
    pub(super) fn record(&self, args: &mut Args) {
        if !args.is_known() {
            return;
        }
        args.set("tensor_model_parallel_size", self.ranks.grid.tp);
        args.set("pipeline_model_parallel_size", self.ranks.grid.pp);
        args.update("expert_tensor_parallel_size", self.ranks.expert_tp);
        args.update(
            "transformer_pipeline_model_parallel_size",
            self.ranks.grid.pp,
        );
        args.update("expert_model_parallel_size", self.ranks.ep);
        args.update("ckpt_format", "torch");
        args.update("use_dist_ckpt", false);
        args.update("no_save_rng", true);
        if self.pipeline.sizes.len() == self.ranks.grid.pp as usize {
            args.update(SPLITS_FIRST_CHUNK, false);
        }
        self.pipeline.record(args);
        if let Some(are_grouped) = self.grouped_experts {
            args.set("expert_tensor_parallel_size", self.ranks.expert_tp);
            args.switch("moe_grouped_gemm", are_grouped);
            if self.ranks.ep > 1 {
                args.set("expert_model_parallel_size", self.ranks.ep);
            }
            for packing in [
                "moe_use_legacy_grouped_gemm",
                "moe_single_grouped_weight",
                "moe_single_grouped_bias",
            ] {
                args.update(packing, false);
            }
        }
        if let Some(rows) = self.vocabulary_rows {
            args.set("padded_vocab_size", rows);
        }
    }
}

/// Megatron's flag for the setting `name`.
pub(super) fn flag(name: &str) -> String {
    format!("--{}", name.replace('_', "-"))
}

#[derive(Default)]
struct Flags(Vec<String>);

impl Flags {
    fn switch(&mut self, name: &str, is_on: bool) {
        if is_on {
            self.0.push(flag(name));
        }
    }

    fn value(&mut self, name: &str, value: impl ToString) {
        self.switch(name, true);
        self.0.push(value.to_string());
    }

    /// The flag with the value that `args` has for it, if any.
    fn copy(&mut self, name: &str, args: &Args) {
        if let Some(text) = args.get(name).and_then(|value| as_typed(name, &value)) {
            self.value(name, text);
        }
    }

    fn add_all_but_layout(
        &mut self,
        args: &Args,
        has_engine: bool,
        vocabulary_rows: Option<u64>,
        resumption: Resumption,
    ) {
        let by_names = if has_engine {
            "transformer_engine"
        } else {
            "local"
        };
        self.value(
            "transformer_impl",
            args.text("transformer_impl").unwrap_or(by_names.into()),
        );
        self.switch("use_legacy_models", args.is_on("use_legacy_models"));
        if let Some(rows) = vocabulary_rows {
            self.value("padded_vocab_size", rows);
        }
        self.add_model_settings(args);
        self.switch("use_distributed_optimizer", resumption.is_distributed);
        if resumption.has_optimizer && args.is_on(SPLITS_FIRST_CHUNK) {
            self.switch("overlap_param_gather", true);
            self.switch(SPLITS_FIRST_CHUNK, true);
        }
        self.switch("no_load_rng", resumption.resumes);
        self.switch(
            "no_load_optim",
            resumption.resumes && !resumption.has_optimizer,
        );
    }

    /// What decides where the distributed optimizer of a job looks for each parameter in `distrib_optim.pt`.
    fn add_buffer_settings(&mut self, args: &Args) {
        self.switch("grad_reduce_in_bf16", args.is_on("grad_reduce_in_bf16"));
        if args.is_on("fp16") {
            let name = "accumulate_allreduce_grads_in_fp32";
            self.switch(name, args.is_on(name));
        }
        if !args.is_on("overlap_grad_reduce") {
            return;
        }
        self.switch("overlap_grad_reduce", true);
        match args.count("ddp_num_buckets") {
            Some(count) => self.value("ddp_num_buckets", count),
            None => self.value("ddp_bucket_size", args.bucket_size()),
        }
    }

    fn add_model_settings(&mut self, args: &Args) {
        for name in SWITCHES {
            self.switch(name, args.is_on(name));
        }
        if args.is_on("use_rope_scaling") {
            self.copy("rope_scaling_factor", args);
        }
        // These two flags set settings of other names in newer releases.
        let is_zero_centred =
            args.is_on("apply_layernorm_1p") || args.is_on("layernorm_zero_centered_gamma");
        self.switch("apply_layernorm_1p", is_zero_centred);
        if let Some(epsilon) = args
            .number("norm_epsilon")
            .or(args.number("layernorm_epsilon"))
        {
            self.value("norm_epsilon", format!("{epsilon:?}"));
        }
        for name in VALUES.into_iter().filter(|name| args.is_on(name)) {
            self.copy(name, args);
        }
        if args.text("softmax_type").is_some_and(|it| it != "vanilla") {
            self.copy("softmax_type", args);
        }
        if args
            .text("moe_router_score_function")
            .is_some_and(|it| it != "softmax")
        {
            self.copy("moe_router_score_function", args);
        }
        if args.is_on("experimental_attention_variant") {
            for name in LINEAR_ATTENTION {
                self.copy(name, args);
            }
        }
        if args.is_on("multi_latent_attention") {
            for name in LATENT_ATTENTION {
                self.copy(name, args);
            }
        }
    }
}

/// A value as Megatron's parser takes it: `127,0` for a window, and `[0,1]` for a pattern of layers.
fn as_typed(name: &str, value: &Value) -> Option<String> {
    let Some(items) = value.items() else {
        let whole = value.as_i64().map(|number| number.to_string());
        return whole
            .or(value.as_f64().map(|number| format!("{number:?}")))
            .or(value.as_str().map(str::to_owned));
    };
    let numbers: Option<Vec<_>> = items
        .iter()
        .map(|item| Some(item.as_i64()?.to_string()))
        .collect();
    let numbers = numbers?.join(",");
    Some(if name == "window_size" {
        numbers
    } else {
        format!("[{numbers}]")
    })
}
