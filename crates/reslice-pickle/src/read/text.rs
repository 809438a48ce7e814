//! The arguments that protocol 0 writes as lines of text.

use super::{Fault, Step};
use std::str::FromStr;

/// Python's own limit on decimal integers, whose conversion takes quadratic time.
const MAX_DIGITS: usize = 4300;

const BAD_NUMBER: Fault = Fault::Malformed("a number that cannot be read");
const BAD_STRING: Fault = Fault::Malformed("a string that is badly quoted or escaped");

pub(super) fn number<T: FromStr>(line: &[u8]) -> Step<T> {
    std::str::from_utf8(line)
        .ok()
        .and_then(|text| text.trim().parse().ok())
        .ok_or(BAD_NUMBER)
}

/// A decimal integer of any width, as little-endian two's complement.
pub(super) fn integer(line: &[u8]) -> Step<Vec<u8>> {
    let line = line.strip_suffix(b"L").unwrap_or(line);
    let (sign, digits) = line
        .strip_prefix(b"-")
        .map_or((1, line), |digits| (-1, digits));
    if digits.is_empty() || digits.len() > MAX_DIGITS || !digits.iter().all(u8::is_ascii_digit) {
        return Err(BAD_NUMBER);
    }
    // Two digits never need more than a byte, and one more holds the sign.
    let mut bytes = vec![0u8; digits.len() / 2 + 2];
    for digit in digits {
        let mut carry = sign * i32::from(digit - b'0');
        for byte in &mut bytes {
            carry += 10 * i32::from(*byte);
            *byte = carry as u8;
            carry >>= 8;
        }
    }
    Ok(bytes)
}

/// Python's `raw-unicode-escape`: Latin-1, with `\uXXXX` and `\UXXXXXXXX`.
pub(super) fn unicode(mut rest: &[u8]) -> Step<String> {
    let mut text = String::new();
    while let Some(&byte) = rest.split_off_first() {
        if let (b'\\', Some(&letter @ (b'u' | b'U'))) = (byte, rest.first()) {
            rest = &rest[1..];
            let code = hex(&mut rest, if letter == b'u' { 4 } else { 8 })?;
            text.push(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
        } else {
            text.push(byte.into());
        }
    }
    Ok(text)
}

/// The `repr` of a Python 2 `str`.
pub(super) fn quoted(line: &[u8]) -> Step<Vec<u8>> {
    let ([b'\'', inner @ .., b'\''] | [b'"', inner @ .., b'"']) = line else {
        return Err(BAD_STRING);
    };
    let mut rest = inner;
    let mut bytes = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        bytes.push(match byte {
            b'\\' => match *rest.split_off_first().ok_or(BAD_STRING)? {
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                b'x' => hex(&mut rest, 2)? as u8,
                plain @ (b'\\' | b'\'' | b'"') => plain,
                _ => return Err(BAD_STRING),
            },
            plain => plain,
        });
    }
    Ok(bytes)
}

fn hex(rest: &mut &[u8], count: usize) -> Step<u32> {
    let text = rest
        .split_off(..count)
        .and_then(|digits| std::str::from_utf8(digits).ok());
    text.and_then(|text| u32::from_str_radix(text, 16).ok())
        .ok_or(BAD_STRING)
}
