//! The tokens that start and end a text.

use reslice_core::{Error, Notes, Result};
use reslice_gguf::Value;
use serde_json::Value as Json;

use super::splitting::steps_of;
use super::tokens::Tokens;
use super::{Keys, SETTINGS};

/// llama.cpp stops at these whatever the keys say (`llama-vocab.cpp`, build 9222).
const KNOWN_ENDS: [&str; 5] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
];
/// Besides `eos`, the roles whose tokens end a reply.
const OTHER_END_ROLES: [&str; 2] = ["eot", "eom"];

/// The tokens that a post-processor puts around each text.
#[derive(Clone, Copy, Default)]
pub(super) struct Added {
    before: Option<u32>,
    after: Option<u32>,
}

impl Added {
    pub(super) fn by(post_processor: &Json) -> Result<Self> {
        let mut steps = steps_of(post_processor, "processors");
        // This one only trims offsets.
        steps.retain(|step| step["type"] != "ByteLevel");
        let added = match steps[..] {
            [] => Some(Self::default()),
            [step] if step["type"] == "TemplateProcessing" => Self::by_template(step),
            _ => None,
        };
        added.ok_or_else(|| {
            Error::unsupported(format!(
                "llama.cpp adds at most one token at each end of a text, and cannot follow the post_processor {post_processor}"
            ))
        })
    }

    fn by_template(template: &Json) -> Option<Self> {
        let pieces = template["single"].as_array()?;
        let text = pieces.iter().position(|it| it["Sequence"].is_object())?;
        let id_of = |piece: &Json| {
            let name = piece["SpecialToken"]["id"].as_str()?;
            match ids(&template["special_tokens"][name]["ids"])[..] {
                [id] => Some(id),
                _ => None,
            }
        };
        let at_most_one = |pieces: &[Json]| match pieces {
            [] => Some(None),
            [piece] => id_of(piece).map(Some),
            _ => None,
        };
        Some(Self {
            before: at_most_one(&pieces[..text])?,
            after: at_most_one(&pieces[text + 1..])?,
        })
    }
}

/// The files that name special tokens, best first.
pub(super) struct Sources<'a> {
    /// With keys such as `eos_token`.
    pub(super) by_text: [&'a Json; 2],
    /// With keys such as `eos_token_id`.
    pub(super) by_id: [&'a Json; 2],
}

impl Sources<'_> {
    /// The ids of all tokens that have `role`, best first.
    fn ids(&self, role: &str, tokens: &Tokens) -> Vec<u32> {
        let named = |file: &&Json| {
            let token = &file[format!("{role}_token")];
            tokens.id_of(token.as_str().or(token["content"].as_str())?)
        };
        let mut found = Vec::from_iter(self.by_text.iter().find_map(named));
        for file in self.by_id {
            for id in ids(&file[format!("{role}_token_id")]) {
                if tokens.text_of(id).is_some() && !found.contains(&id) {
                    found.push(id);
                }
            }
        }
        found
    }
}

/// One id, or a list of them.
fn ids(json: &Json) -> Vec<u32> {
    match json {
        Json::Array(items) => items.iter().flat_map(ids).collect(),
        _ => Vec::from_iter(json.as_u64().and_then(|id| u32::try_from(id).ok())),
    }
}

pub(super) fn keys(
    tokens: &Tokens,
    added: Added,
    sources: &Sources,
    notes: &Notes,
) -> Result<Keys> {
    let mut added_ids = added.before.into_iter().chain(added.after);
    if let Some(id) = added_ids.find(|id| tokens.text_of(*id).is_none()) {
        return Err(Error::mismatch(format!(
            "its post_processor adds the id {id}, which the embedding has no row for"
        )));
    }
    let first = |role| sources.ids(role, tokens).first().copied();
    let known_end = || KNOWN_ENDS.iter().find_map(|text| tokens.id_of(text));
    // Without one, llama.cpp would end each reply at token 11.
    let eos = added.after.or(first("eos")).or_else(known_end);
    let eos = eos.ok_or_else(|| {
        Error::incomplete(format!(
            "no token ends a text; llama.cpp needs an eos_token in {SETTINGS}, or an eos_token_id in the config"
        ))
    })?;
    let mut roles = vec![
        ("bos", added.before.or(first("bos"))),
        ("eos", Some(eos)),
        ("padding", first("pad")),
    ];

    let mut spare_roles = OTHER_END_ROLES.into_iter();
    for id in sources.ids("eos", tokens) {
        let text = tokens.text_of(id).unwrap_or_default();
        if id == eos || KNOWN_ENDS.contains(&text) {
            continue;
        }
        match spare_roles.next() {
            Some(role) => roles.push((role, Some(id))),
            None => notes.warn(format!(
                "GGUF has no key left for the end token {text:?}, so llama.cpp may not stop at it"
            )),
        }
    }

    let mut keys = Keys::new();
    for (role, id) in roles {
        keys.extend(id.map(|id| (format!("tokenizer.ggml.{role}_token_id"), Value::U32(id))));
    }
    // Always written, since llama.cpp's default depends on the splitting rule.
    for (role, id) in [("bos", added.before), ("eos", added.after)] {
        let key = format!("tokenizer.ggml.add_{role}_token");
        keys.push((key, Value::Bool(id.is_some())));
    }
    Ok(keys)
}
