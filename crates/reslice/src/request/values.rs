//! The values of options that users write as text.

use std::str::FromStr;

use reslice_core::{Allow, DType, Error, Result, State};
use serde::{Deserialize, Deserializer, de};

/// A number of bytes: `5GB` is 5 x 10^9, and `5GiB` 5 x 2^30.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteSize(pub u64);

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let unit_start = lower.find(|c: char| c.is_ascii_alphabetic());
        let (number, unit) = lower.split_at(unit_start.unwrap_or(lower.len()));
        let unit = unit.strip_suffix('b').unwrap_or(unit);
        let (prefix, base) = match unit.strip_suffix('i') {
            Some(prefix) => (prefix, 1024f64),
            None => (unit, 1000f64),
        };
        let prefixes = ["", "k", "m", "g", "t"];
        if let Some(power) = prefixes.iter().position(|known| *known == prefix)
            && let Ok(number) = number.trim().parse::<f64>()
        {
            let bytes = number * base.powi(power as i32);
            if bytes >= 1.0 {
                return Ok(Self(bytes.round() as u64));
            }
        }
        Err(Error::invalid(format!(
            "{text:?} is not a size such as 5GB or 512MiB"
        )))
    }
}

/// One of several workers' shares of a job: `I/N`, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub(crate) index: usize,
    pub(crate) count: usize,
}

impl Part {
    /// Share `index` of `count`.
    pub fn new(index: usize, count: usize) -> Result<Self> {
        if index < count {
            return Ok(Self { index, count });
        }
        Err(Error::invalid(format!(
            "there is no part {index}/{count}: parts count from 0 to one less than their number"
        )))
    }
}

impl FromStr for Part {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((index, count)) = text.split_once('/')
            && let Ok(index) = index.trim().parse()
            && let Ok(count) = count.trim().parse()
        {
            return Self::new(index, count);
        }
        Err(Error::invalid(format!(
            "{text:?} is not a part such as 0/8"
        )))
    }
}

/// The dtype that is meant by `fp32`, `bf16`, `fp16` or `fp8`, or by torch's name for one of those; or GGUF's `q8_0`.
pub fn parse_dtype(text: &str) -> Result<DType> {
    match text.to_ascii_lowercase().trim_start_matches("torch.") {
        "fp32" | "float32" | "f32" => Ok(DType::F32),
        "bf16" | "bfloat16" => Ok(DType::BF16),
        "fp16" | "float16" | "f16" => Ok(DType::F16),
        "fp8" | "float8_e4m3fn" => Ok(DType::F8E4M3),
        "q8_0" => Ok(DType::Q8_0),
        name if is_of_llama_quantize(name) => Err(Error::invalid(format!(
            "reslice does not write {text}; write a GGUF file in bf16, and give it to llama.cpp's llama-quantize"
        ))),
        _ => Err(Error::invalid(format!(
            "cannot cast to {text:?}: the choices are fp32, bf16, fp16 and fp8, and q8_0 for GGUF"
        ))),
    }
}

/// Such as `q4_k_m`, `iq3_xs` and `tq1_0`.
fn is_of_llama_quantize(name: &str) -> bool {
    let bits = name.trim_start_matches(['i', 't']).strip_prefix('q');
    bits.is_some_and(|bits| bits.starts_with(|first: char| first.is_ascii_digit()))
}

/// The state that is meant by `model`, `optimizer` or `all`.
pub fn parse_state(text: &str) -> Result<State> {
    match text {
        "model" => Ok(State::Model),
        "optimizer" => Ok(State::Optimizer),
        "all" => Ok(State::All),
        _ => Err(Error::invalid(format!(
            "{text:?} is not a state: the choices are model, optimizer and all"
        ))),
    }
}

pub(super) fn dtype<'de, D: Deserializer<'de>>(from: D) -> Result<Option<DType>, D::Error> {
    parsed(from, parse_dtype)
}

pub(super) fn state<'de, D: Deserializer<'de>>(from: D) -> Result<Option<State>, D::Error> {
    parsed(from, parse_state)
}

pub(super) fn allowed<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Allow>, D::Error> {
    let words = Vec::<String>::deserialize(from)?;
    words
        .iter()
        .map(|word| word.parse().map_err(de::Error::custom))
        .collect()
}

pub(super) fn from_text<'de, D: Deserializer<'de>, T: FromStr<Err = Error>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    parsed(from, str::parse)
}

fn parsed<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: fn(&str) -> Result<T>,
) -> Result<Option<T>, D::Error> {
    let text = match Option::<serde_json::Value>::deserialize(from)? {
        None => return Ok(None),
        Some(serde_json::Value::String(text)) => text,
        Some(number) => number.to_string(),
    };
    parse(&text).map(Some).map_err(de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_decimal_unless_they_say_binary() {
        let size = |text: &str| text.parse::<ByteSize>().ok().map(|size| size.0);
        let expected = [5_000_000_000, 5 << 30, 3000, 1_500_000, 7].map(Some);
        assert_eq!(["5GB", "5GiB", "3kb", "1.5 MB", "7"].map(size), expected);
        assert_eq!(["", "GB", "0", "-1GB", "5 parsecs"].map(size), [None; 5]);
    }
}
