//! Telling apart the files that are all named `.ckpt`.

use reslice_core::{Result, Span};

/// What a file is, by its first bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A run of records.
    Checkpoint,
    /// A checkpoint encrypted with this cipher.
    Encrypted(&'static str),
    /// A strategy in protobuf form.
    Strategy,
    /// A safetensors file, whose header length can begin with any byte.
    Safetensors,
    /// It has no bytes.
    Empty,
    /// None of MindSpore's.
    Other,
}

impl Kind {
    /// Enough for a safetensors header's length and first byte, and for a record's length and first key.
    pub(crate) const HEAD_LEN: u64 = 16;

    /// Reads the first bytes of `file`.
    pub fn of(file: &Span) -> Result<Self> {
        Ok(Self::of_head(
            &file.slice(0, file.len().min(Self::HEAD_LEN))?.read_all()?,
        ))
    }

    pub(crate) fn of_head(head: &[u8]) -> Self {
        match head {
            [] => Self::Empty,
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            [0x0A, ..] => Self::Checkpoint,
            [0x08, ..] => Self::Strategy,
            [0xD8, 0x5E, 0x3A, 0x7F, ..] => Self::Encrypted("AES-GCM"),
            [0xD9, 0x5E, 0x3A, 0x7F, ..] => Self::Encrypted("AES-CBC"),
            [0xDA, 0x5E, 0x3A, 0x7F, ..] => Self::Encrypted("SM4-CBC"),
            _ => Self::Other,
        }
    }
}
