//! How Megatron cuts each tensor over its tensor-parallel ranks.

use std::collections::HashMap;

use reslice_core::{Entry, Rank};
use reslice_layout::cut::Cut;

use super::args::Args;
use super::names;

/// The cuts of one model. Some depend on the shapes of a tensor's neighbours.
pub(super) struct Cuts {
    /// The weights' shapes by their global names.
    shapes: HashMap<String, Vec<u64>>,
    /// Whether those are of one rank's pieces, and not of whole tensors.
    are_pieces: bool,
    args: Args,
    ranks: Rank,
}

impl Cuts {
    /// For joining the pieces of `ranks` ranks, of which the first holds `pieces`.
    pub(super) fn of_pieces(
        pieces: &[Entry],
        global: impl Fn(&str) -> String,
        args: &Args,
        ranks: Rank,
    ) -> Self {
        let shape = |entry: &Entry| (global(&entry.name), entry.tensor.shape().to_vec());
        Self {
            shapes: pieces.iter().map(shape).collect(),
            are_pieces: true,
            args: args.clone(),
            ranks,
        }
    }

    /// For cutting whole tensors.
    pub(super) fn of_model(weights: &[Entry], args: &Args, ranks: Rank) -> Self {
        Self {
            are_pieces: false,
            ..Self::of_pieces(weights, str::to_owned, args, ranks)
        }
    }

    /// The cut of the tensor `name`, if it is one that is known.
    pub(super) fn cut(&self, name: &str) -> Option<Cut> {
        let copy = Cut::whole(self.ranks);
        let rows = Cut::along(0, self.ranks);
        if names::is_copied_tower(name) {
            return Some(copy);
        }
        let (path, leaf) = name.rsplit_once('.')?;
        let (block, module) = path.rsplit_once('.').unwrap_or(("", path));
        let is_in_attention = block.ends_with("attention");
        let is_row_parallel = matches!(module, "linear_proj" | "linear_fc2" | "dense_4h_to_h")
            || (is_in_attention && matches!(module, "dense" | "out_proj"));
        let is_norm = module.ends_with("layernorm")
            || module.ends_with("_norm")
            || matches!(module, "enorm" | "hnorm");
        match (module, leaf) {
            (_, "layer_norm_weight" | "layer_norm_bias") => return Some(copy),
            ("router" | "position_embeddings" | "tokentype_embeddings", _) => return Some(copy),
            ("shared_experts", "gate_weight") => return Some(copy),
            ("self_attention", "A_log" | "dt_bias") => return Some(rows),
            ("core_attention", "softmax_offset") => return Some(rows),
            (_, "weight" | "bias") => {}
            _ => return None,
        }
        Some(match module {
            _ if is_norm => copy,
            _ if is_row_parallel && leaf == "weight" => Cut::along(1, self.ranks),
            _ if is_row_parallel => copy,
            "linear_fc1" | "dense_h_to_4h" if self.is_gated(block) => {
                Cut::fused(0, &[1, 1], self.ranks)
            }
            "linear_fc1" | "dense_h_to_4h" | "linear_qkv" | "query_key_value" => rows,
            "word_embeddings" | "word_embeddings_for_head" | "output_layer" | "eh_proj" => rows,
            "linear_q_proj" | "linear_q_up_proj" | "linear_kv_up_proj" => rows,
            "linear_q_down_proj" | "linear_kv_down_proj" => {
                match self.is_copied_down_projection(block, module)? {
                    true => copy,
                    false => rows,
                }
            }
            "in_proj" if is_in_attention => Cut::fused(0, &self.delta_parts(block)?, self.ranks),
            "conv1d" if is_in_attention => {
                Cut::fused(0, &self.delta_parts(block)?[..3], self.ranks)
            }
            // The patch and position embeddings are plain torch modules.
            _ if name.starts_with("vision_model.") => copy,
            _ => return None,
        })
    }

    /// The rows of each of [`names::IN_PROJ_PARTS`] in the gated delta net `block`.
    pub(super) fn delta_parts(&self, block: &str) -> Option<[u64; 6]> {
        let heads = self.len(block, "A_log", 0)?;
        let values = self.len(block, "out_proj.weight", 1)?;
        let keys = self.len(block, "conv1d.weight", 0)?.checked_sub(values)? / 2;
        Some([keys, keys, values, values, heads, heads])
    }

    fn len(&self, block: &str, name: &str, dim: usize) -> Option<u64> {
        let shape = self.shapes.get(&format!("{block}.{name}"))?;
        shape.get(dim).copied()
    }

    fn is_gated(&self, block: &str) -> bool {
        self.shows_gate(block).unwrap_or(self.args.is_gated())
    }

    /// A gated block's first weight has twice the second's width in rows. `None` if one of them is not there.
    pub(super) fn shows_gate(&self, block: &str) -> Option<bool> {
        let by_shapes = |[first, second]: [&str; 2]| {
            Some(self.len(block, first, 0)? == self.len(block, second, 1)?.saturating_mul(2))
        };
        by_shapes(["linear_fc1.weight", "linear_fc2.weight"])
            .or_else(|| by_shapes(["dense_h_to_4h.weight", "dense_4h_to_h.weight"]))
    }

    /// Latent attention's first projections are whole on each rank with Transformer Engine, and else cut
    /// (`gpt_layer_specs.py` in megatron-core 0.19). Some older releases cut them either way, so pieces go by shape.
    fn is_copied_down_projection(&self, block: &str, module: &str) -> Option<bool> {
        if !self.are_pieces {
            let engine_norm = self.len(block, "linear_kv_up_proj.layer_norm_weight", 0);
            let engine = self.args.text("transformer_impl");
            return Some(engine_norm.is_some() || engine.as_deref() == Some("transformer_engine"));
        }
        let rows = self.len(block, &format!("{module}.weight"), 0)?;
        let up = module.replace("_down_", "_up_");
        let latent = self.len(block, &format!("{up}.weight"), 1)?;
        if module == "linear_q_down_proj" {
            return Some(rows == latent);
        }
        // The keys' rotary part follows the latent rows.
        Some(match self.args.count("qk_pos_emb_head_dim") {
            Some(rotary) => rows == latent.saturating_add(rotary),
            None => rows > latent,
        })
    }
}
