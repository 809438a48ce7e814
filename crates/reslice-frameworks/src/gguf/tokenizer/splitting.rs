//! Which of llama.cpp's rules for splitting a text a tokenizer has. With another, the model would run on other tokens.
//!
//! The names are those of `llama-vocab.cpp` in build 9222.

use reslice_core::{Error, Result};
use serde_json::Value as Json;

use super::file::TokenizerFile;

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// One step of a `pre_tokenizer`.
enum Step<'a> {
    EachDigit,
    Regex(&'a str),
    /// GPT-2's regex, and then bytes.
    BytesWithRegex,
    Bytes,
    Other,
}

/// The value of `tokenizer.ggml.pre`.
pub(super) fn name(tokenizer: &TokenizerFile) -> Result<&'static str> {
    // Qwen's published tokenizers compose accents (NFC), and llama.cpp runs them on the text as it comes.
    let normalizers = steps_of(&tokenizer.normalizer, "normalizers");
    if let Some(other) = normalizers.iter().find(|step| step["type"] != "NFC") {
        return Err(Error::unsupported(format!(
            "it has the normalizer {}, which llama.cpp would not run",
            other["type"]
        )));
    }
    let steps = steps_of(&tokenizer.pre_tokenizer, "pretokenizers");
    let steps: Vec<Step> = steps.into_iter().map(step).collect();
    let ignores_merges = tokenizer.model.ignore_merges;
    Ok(match (steps.as_slice(), ignores_merges) {
        ([Step::BytesWithRegex], false) => "gpt-2",
        ([Step::EachDigit, Step::BytesWithRegex], false) => "smollm",
        ([Step::Regex(LLAMA3), Step::Bytes], true) => "llama-bpe",
        ([Step::Regex(LLAMA3), Step::Bytes], false) => "smaug-bpe",
        ([Step::Regex(QWEN2), Step::Bytes], false) => "qwen2",
        ([Step::Regex(QWEN35), Step::Bytes], false) => "qwen35",
        _ => {
            return Err(Error::unsupported(format!(
                "reslice knows no rule of llama.cpp for the pre_tokenizer {} with ignore_merges {ignores_merges}",
                tokenizer.pre_tokenizer
            )));
        }
    })
}

/// The steps of `part`, which may be null, one step, or a sequence that lists them under `key`.
pub(super) fn steps_of<'a>(part: &'a Json, key: &str) -> Vec<&'a Json> {
    match part[key].as_array() {
        Some(steps) => steps.iter().flat_map(|step| steps_of(step, key)).collect(),
        None if part.is_null() => Vec::new(),
        None => vec![part],
    }
}

fn step(json: &Json) -> Step<'_> {
    match json["type"].as_str() {
        Some("Digits") if json["individual_digits"] == true => Step::EachDigit,
        Some("Split") if json["behavior"] == "Isolated" && json["invert"] != true => {
            let regex = json["pattern"]["Regex"].as_str();
            regex.map_or(Step::Other, Step::Regex)
        }
        Some("ByteLevel") if json["add_prefix_space"] == true => Step::Other,
        Some("ByteLevel") if json["use_regex"] == false => Step::Bytes,
        Some("ByteLevel") => Step::BytesWithRegex,
        _ => Step::Other,
    }
}
