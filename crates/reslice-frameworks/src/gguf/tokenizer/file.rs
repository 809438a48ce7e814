//! `tokenizer.json`. Its two long lists never become a JSON tree, which would take hundreds of MiB.

use std::fmt;

use reslice_core::{Error, Result};
use reslice_gguf::Array;
use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value as Json;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct TokenizerFile {
    pub(super) added_tokens: Vec<AddedToken>,
    pub(super) normalizer: Json,
    pub(super) pre_tokenizer: Json,
    pub(super) post_processor: Json,
    pub(super) model: TokenModel,
}

#[derive(Deserialize)]
pub(super) struct AddedToken {
    /// `tokenizer_config.json` has it as the token's key.
    #[serde(default)]
    pub(super) id: u32,
    pub(super) content: String,
    #[serde(default)]
    pub(super) special: bool,
    #[serde(default)]
    pub(super) lstrip: bool,
    #[serde(default)]
    pub(super) rstrip: bool,
    #[serde(default)]
    pub(super) single_word: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct TokenModel {
    /// The oldest files leave it out.
    #[serde(rename = "type")]
    kind: Option<String>,
    pub(super) vocab: Vocabulary,
    merges: Option<Merges>,
    pub(super) ignore_merges: bool,
    byte_fallback: bool,
    dropout: Option<f64>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

impl TokenizerFile {
    /// The merges, each as `"a b"`. Fails unless the model is plain BPE.
    pub(super) fn take_merges(&mut self) -> Result<Array> {
        let model = &mut self.model;
        if model.byte_fallback {
            return Err(is_sentencepiece());
        }
        let kind = model.kind.as_deref();
        let (None | Some("BPE"), Some(Merges(merges))) = (kind, model.merges.take()) else {
            return Err(not_byte_level_bpe(kind.unwrap_or("without merges")));
        };
        let is_set = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
        let others = [
            ("dropout", model.dropout.is_some_and(|rate| rate > 0.0)),
            (
                "continuing_subword_prefix",
                is_set(&model.continuing_subword_prefix),
            ),
            ("end_of_word_suffix", is_set(&model.end_of_word_suffix)),
        ];
        match others.iter().find(|(_, is_set)| *is_set) {
            Some((name, _)) => Err(not_byte_level_bpe(&format!("BPE with {name}"))),
            None => Ok(merges),
        }
    }
}

pub(super) fn is_sentencepiece() -> Error {
    not_byte_level_bpe("SentencePiece's (with byte_fallback)")
}

fn not_byte_level_bpe(what: &str) -> Error {
    Error::unsupported(format!(
        "this tokenizer is {what}, and reslice writes only byte-level BPE to GGUF"
    ))
}

/// Each token and its id. Empty for a Unigram model, which has a list.
#[derive(Default)]
pub(super) struct Vocabulary(pub(super) Vec<(String, u32)>);

impl<'de> Deserialize<'de> for Vocabulary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Vocabulary {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of tokens and their ids")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| self)
    }
}

struct Merges(Array);

/// tokenizers writes pairs since 0.20.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge of two tokens")]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl<'de> Deserialize<'de> for Merges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(MergesVisitor)
    }
}

struct MergesVisitor;

impl<'de> Visitor<'de> for MergesVisitor {
    type Value = Merges;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Merges, A::Error> {
        let mut fault = None;
        let next = || match list.next_element() {
            Ok(Some(Merge::Joined(text))) => Some(text),
            Ok(Some(Merge::Pair(left, right))) => Some(format!("{left} {right}")),
            Ok(None) => None,
            Err(error) => {
                fault = Some(error);
                None
            }
        };
        let merges = Array::of_strings(std::iter::from_fn(next));
        fault.map_or(Ok(Merges(merges)), Err)
    }
}
