//! A token for each row of the embedding.

use std::collections::HashSet;

use reslice_core::{Error, Result, Setting, message};
use reslice_gguf::Array;
use serde::Deserialize;
use serde_json::Value as Json;

use super::SETTINGS;
use super::file::{AddedToken, TokenizerFile};

/// The most rows of an embedding. The largest published vocabularies have a sixteenth of this.
const MAX_TOKENS: u64 = 1 << 22;

/// llama.cpp's `token_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Normal = 1,
    Special = 3,
    Added = 4,
    Filler = 5,
}

/// By id.
pub(super) struct Tokens(Vec<(String, Kind)>);

impl Tokens {
    /// `settings` may add tokens that the tokenizer's own file lacks.
    pub(super) fn new(tokenizer: TokenizerFile, settings: &Json, count: u64) -> Result<Self> {
        if count > MAX_TOKENS {
            return Err(Error::limit(format!(
                "the embedding has {count} rows, over the limit of {MAX_TOKENS} tokens"
            )));
        }
        let mut tokens = Self(vec![(String::new(), Kind::Filler); count as usize]);
        for (text, id) in tokenizer.model.vocab.0 {
            tokens.put(id, text, Kind::Normal)?;
        }
        for added in tokenizer.added_tokens {
            tokens.add(added)?;
        }
        let listed = settings["added_tokens_decoder"].as_object();
        for (id, token) in listed.into_iter().flatten() {
            let (Ok(id), Ok(token)) = (id.parse(), AddedToken::deserialize(token)) else {
                let reason = format!("its added token {id} is not understood");
                return Err(Error::damaged(SETTINGS, reason));
            };
            tokens.add(AddedToken { id, ..token })?;
        }
        for (id, (text, kind)) in tokens.0.iter_mut().enumerate() {
            if *kind == Kind::Filler {
                *text = format!("[PAD{id}]");
            }
        }
        // llama.cpp aborts on a text that two ids have.
        let mut seen = HashSet::with_capacity(tokens.0.len());
        if let Some((text, _)) = tokens.0.iter().find(|(text, _)| !seen.insert(text)) {
            return Err(Error::mismatch(format!("the token {text:?} has two ids")));
        }
        Ok(tokens)
    }

    fn add(&mut self, token: AddedToken) -> Result<()> {
        if token.lstrip || token.rstrip || token.single_word {
            return Err(Error::unsupported(format!(
                "the added token {:?} has lstrip, rstrip or single_word, which llama.cpp would ignore",
                token.content
            )));
        }
        let kind = if token.special {
            Kind::Special
        } else {
            Kind::Added
        };
        self.put(token.id, token.content, kind)
    }

    fn put(&mut self, id: u32, text: String, kind: Kind) -> Result<()> {
        let rows = self.0.len();
        let Some(place) = self.0.get_mut(id as usize) else {
            return Err(Error::mismatch(message!(
                "the token {text:?} has the id {id}, but the embedding has {rows} rows; give {} a folder with this model's tokenizer",
                Setting::Assets
            )));
        };
        if place.1 != Kind::Filler && place.0 != text {
            return Err(Error::mismatch(format!(
                "the tokens {:?} and {text:?} both have the id {id}",
                place.0
            )));
        }
        if place.1 != Kind::Special {
            *place = (text, kind);
        }
        Ok(())
    }

    pub(super) fn id_of(&self, text: &str) -> Option<u32> {
        let position = self.0.iter().position(|(own, _)| own == text);
        position.map(|id| id as u32)
    }

    pub(super) fn text_of(&self, id: u32) -> Option<&str> {
        Some(&self.0.get(id as usize)?.0)
    }

    pub(super) fn texts(&self) -> Array {
        Array::of_strings(self.0.iter().map(|(text, _)| text))
    }

    pub(super) fn kinds(&self) -> Array {
        Array::of_i32(self.0.iter().map(|(_, kind)| *kind as i32))
    }
}
