//! The keys of a tokenizer, from Hugging Face's files. Only byte-level BPE is written.

mod file;
mod special;
mod splitting;
mod tokens;

use reslice_conventions::hf_trainer::{
    GENERATION_CONFIG as GENERATION, TOKENIZER_CONFIG as SETTINGS,
};
use reslice_core::{Checkpoint, Error, Location, Notes, Result, Setting, message};
use reslice_gguf::Value;
use serde_json::Value as Json;

use self::file::TokenizerFile;
use self::tokens::Tokens;
use super::keys::Keys;
use super::{NAME, files};
use crate::WriteOptions;
use crate::common::support::read_json;
use crate::common::tensor_parallel::config::Config;

const TOKENIZER: &str = "tokenizer.json";
/// Where older releases of transformers name the special tokens.
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
const SENTENCEPIECE: &str = "tokenizer.model";
const TOKENS_KEY: &str = "tokenizer.ggml.tokens";
const TEMPLATE_KEY: &str = "tokenizer.chat_template";

/// Those of a tokenizer's files that its folder has.
struct Files(Vec<Location>);

impl Files {
    fn get(&self, name: &str) -> Option<&Location> {
        self.0.iter().find(|file| file.name() == name)
    }

    /// Null if it is absent.
    fn json(&self, name: &str) -> Result<Json> {
        self.get(name).map_or(Ok(Json::Null), read_json)
    }
}

/// The keys for a model of `config` whose embedding has `token_count` rows.
pub(super) fn keys(
    checkpoint: &Checkpoint,
    config: &Config,
    token_count: u64,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Keys> {
    let wanted = [
        TOKENIZER,
        SETTINGS,
        SPECIAL_TOKENS,
        GENERATION,
        TEMPLATE,
        SENTENCEPIECE,
    ];
    let files = Files(crate::tokenizer_files(checkpoint, options, &wanted, notes)?);
    let Some(location) = files.get(TOKENIZER) else {
        return match files.get(SENTENCEPIECE) {
            Some(model) => Err(file::is_sentencepiece().within(model)),
            None => of_source(options, token_count),
        };
    };
    let mut tokenizer: TokenizerFile = read_json(location)?;
    let settings = files.json(SETTINGS)?;
    let in_file = |error: Error| error.within(location);
    let merges = tokenizer.take_merges().map_err(in_file)?;
    let splitting = splitting::name(&tokenizer).map_err(in_file)?;
    let added = special::Added::by(&tokenizer.post_processor).map_err(in_file)?;
    let tokens = Tokens::new(tokenizer, &settings, token_count).map_err(in_file)?;

    let sources = special::Sources {
        by_text: [&settings, &files.json(SPECIAL_TOKENS)?],
        by_id: [&config.json, &files.json(GENERATION)?],
    };
    let mut keys = vec![
        ("tokenizer.ggml.model".into(), "gpt2".into()),
        ("tokenizer.ggml.pre".into(), splitting.into()),
        (TOKENS_KEY.into(), Value::Array(tokens.texts())),
        (
            "tokenizer.ggml.token_type".into(),
            Value::Array(tokens.kinds()),
        ),
        ("tokenizer.ggml.merges".into(), Value::Array(merges)),
    ];
    keys.extend(special::keys(&tokens, added, &sources, notes).map_err(in_file)?);
    keys.extend(chat_templates(&files, &settings)?);
    Ok(keys)
}

/// The tokenizer of a source that is a GGUF file itself.
fn of_source(options: &WriteOptions, token_count: u64) -> Result<Keys> {
    let Some(save) = options.source.as_ref().filter(|save| save.family == NAME) else {
        return Err(Error::incomplete(message!(
            "a GGUF file needs the model's {TOKENIZER}; give its folder with {}",
            Setting::Assets
        )));
    };
    let mut header = files::open(save)?;
    if !matches!(header.get(TOKENS_KEY), Some(Value::Array(tokens)) if tokens.count() == token_count)
    {
        return Err(Error::mismatch(message!(
            "{} has no tokenizer of {token_count} tokens; give {} a folder with a {TOKENIZER}",
            &save.path,
            Setting::Assets
        )));
    }
    header.keys.retain(|(key, _)| key.starts_with("tokenizer."));
    Ok(header.keys)
}

/// As in transformers, a template's own file goes before the settings, which may list several by name.
fn chat_templates(files: &Files, settings: &Json) -> Result<Keys> {
    if let Some(file) = files.get(TEMPLATE) {
        // Python reads every line end as `\n`.
        let text = file.read_text()?.replace("\r\n", "\n").replace('\r', "\n");
        return Ok(vec![(TEMPLATE_KEY.into(), Value::String(text))]);
    }
    let named = |template: &Json| {
        let key = match template["name"].as_str()? {
            "default" => TEMPLATE_KEY.into(),
            name => format!("{TEMPLATE_KEY}.{name}"),
        };
        Some((key, template["template"].as_str()?.into()))
    };
    Ok(match &settings["chat_template"] {
        Json::String(text) => vec![(TEMPLATE_KEY.into(), text.as_str().into())],
        Json::Array(templates) => templates.iter().filter_map(named).collect(),
        _ => Keys::new(),
    })
}
