//! The tied weights of common types that have no model file, after their `_tied_weights_keys` in transformers 5.27.
//!
//! Each of these types ties its weights unless its config says otherwise.

/// Weights that some classes of some types have under two names.
pub(crate) struct OtherTies {
    pub(crate) types: &'static [&'static str],
    /// The ends of the classes' names.
    pub(crate) classes: &'static [&'static str],
    /// Each second name, with the name that `save_pretrained` keeps.
    pub(crate) pairs: &'static [(&'static str, &'static str)],
}

const fn decoder(
    types: &'static [&'static str],
    pairs: &'static [(&'static str, &'static str)],
) -> OtherTies {
    OtherTies {
        types,
        classes: &["ForCausalLM"],
        pairs,
    }
}

pub(crate) const OTHER_TIES: [OtherTies; 10] = [
    decoder(
        &["ernie4_5", "lfm2"],
        &[("lm_head.weight", "model.embed_tokens.weight")],
    ),
    decoder(
        &["bart", "opt"],
        &[("lm_head.weight", "model.decoder.embed_tokens.weight")],
    ),
    decoder(&["mpt"], &[("lm_head.weight", "transformer.wte.weight")]),
    decoder(
        &["mamba"],
        &[("lm_head.weight", "backbone.embeddings.weight")],
    ),
    OtherTies {
        types: &["bert"],
        classes: &["ForMaskedLM", "ForPreTraining", "LMHeadModel"],
        pairs: &[
            (
                "cls.predictions.decoder.weight",
                "bert.embeddings.word_embeddings.weight",
            ),
            ("cls.predictions.decoder.bias", "cls.predictions.bias"),
        ],
    },
    OtherTies {
        types: &["roberta", "xlm-roberta"],
        classes: &["ForMaskedLM", "ForCausalLM"],
        pairs: &[
            (
                "lm_head.decoder.weight",
                "roberta.embeddings.word_embeddings.weight",
            ),
            ("lm_head.decoder.bias", "lm_head.bias"),
        ],
    },
    OtherTies {
        types: &["modernbert"],
        classes: &["ForMaskedLM"],
        pairs: &[("decoder.weight", "model.embeddings.tok_embeddings.weight")],
    },
    OtherTies {
        types: &["whisper"],
        classes: &["ForConditionalGeneration", "ForCausalLM"],
        pairs: &[("proj_out.weight", "model.decoder.embed_tokens.weight")],
    },
    OtherTies {
        types: &["bart"],
        classes: &["ForConditionalGeneration"],
        pairs: &[("lm_head.weight", "model.shared.weight")],
    },
    OtherTies {
        types: &["bart"],
        classes: &[""],
        pairs: &[
            ("encoder.embed_tokens.weight", "shared.weight"),
            ("decoder.embed_tokens.weight", "shared.weight"),
            ("model.encoder.embed_tokens.weight", "model.shared.weight"),
            ("model.decoder.embed_tokens.weight", "model.shared.weight"),
        ],
    },
];
