//! Walks protobuf framing in a file, and reads only what it does not step over.

use reslice_core::{Error, Result, Span};

/// Bytes in one read: a record's head, and with luck the small records behind it.
const LOCAL_WINDOW: u64 = 1 << 10;
/// The same where each read is a request.
const REMOTE_WINDOW: u64 = 64 << 10;

/// The value of a field.
pub(crate) enum Field {
    Number(u64),
    /// The cursor is at the first of these bytes, and they end here.
    BytesUntil(u64),
}

pub(crate) struct Cursor<'a> {
    file: &'a Span,
    pub(crate) at: u64,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(file: &'a Span) -> Self {
        Self {
            file,
            at: 0,
            window: Vec::new(),
            window_start: 0,
        }
    }

    pub(crate) fn damaged(&self, reason: impl std::fmt::Display) -> Error {
        Error::damaged(
            self.file.name(),
            format!("{reason} (near byte {})", self.at),
        )
    }

    /// The next `len` bytes, without passing them. The caller bounds `len`.
    pub(crate) fn peek(&mut self, len: u64) -> Result<&[u8]> {
        let left = self.file.len().saturating_sub(self.at);
        if len > left {
            return Err(self.damaged("it is cut short"));
        }
        if self.at < self.window_start
            || self.at + len > self.window_start + self.window.len() as u64
        {
            let ahead = if self.file.source().is_remote() {
                REMOTE_WINDOW
            } else {
                LOCAL_WINDOW
            };
            self.window = self
                .file
                .slice(self.at, len.max(ahead).min(left))?
                .read_all()?;
            self.window_start = self.at;
        }
        Ok(&self.window[(self.at - self.window_start) as usize..][..len as usize])
    }

    pub(crate) fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.peek(1)?[0];
            self.at += 1;
            value |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(self.damaged("a number has more than 10 bytes"))
    }

    /// The number and value of the next field of a message that ends at `end`.
    pub(crate) fn field(&mut self, end: u64) -> Result<(u64, Field)> {
        let key = self.varint()?;
        let (field, len) = match (key >> 3, key & 7) {
            (1.., 0) => (Some(Field::Number(self.varint()?)), 0),
            (1.., 1) => (None, 8),
            (1.., 2) => (None, self.varint()?),
            (1.., 5) => (None, 4),
            _ => return Err(self.damaged(format!("{key:#04x} starts no protobuf field"))),
        };
        let field_end = self
            .at
            .checked_add(len)
            .filter(|&field_end| field_end <= end);
        let field_end =
            field_end.ok_or_else(|| self.damaged("a field is longer than its message"))?;
        Ok((key >> 3, field.unwrap_or(Field::BytesUntil(field_end))))
    }

    /// The UTF-8 text from here to `end`, of at most `limit` bytes.
    pub(crate) fn text(&mut self, end: u64, limit: u64) -> Result<String> {
        let len = end - self.at;
        if len > limit {
            return Err(self.damaged(format!("a name has {len} bytes, over the limit of {limit}")));
        }
        let text = String::from_utf8(self.peek(len)?.to_vec())
            .map_err(|_| self.damaged("a name is not UTF-8"))?;
        self.at = end;
        Ok(text)
    }
}
