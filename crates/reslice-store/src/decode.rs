//! Compressed ranges, decoded once into an unlinked spill file.

use std::io::{self, BufReader, Read};
use std::sync::OnceLock;

use crate::spill::Spilled;
use crate::{Error, Location, Result, Source, Span};

/// A way in which bytes are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Codec {
    /// Raw deflate, as in a zip.
    Deflate,
    /// A zstd stream.
    Zstd,
}

pub(crate) struct Decoded {
    packed: Span,
    codec: Codec,
    len: u64,
    spill: OnceLock<Result<Spilled>>,
}

impl Decoded {
    pub(crate) fn new(packed: Span, codec: Codec, len: u64) -> Self {
        Self {
            packed,
            codec,
            len,
            spill: OnceLock::new(),
        }
    }

    pub(crate) fn at_most(packed: Span, codec: Codec, limit: u64) -> Result<Self> {
        let spilled = spill(&packed, codec, limit)?;
        Ok(Self {
            packed,
            codec,
            len: spilled.len(),
            spill: OnceLock::from(Ok(spilled)),
        })
    }
}

fn spill(packed: &Span, codec: Codec, limit: u64) -> Result<Spilled> {
    let decode = || {
        let buffer_len = if packed.source().is_remote() {
            2 << 20
        } else {
            64 << 10
        };
        let input =
            BufReader::with_capacity(packed.len().clamp(1, buffer_len) as usize, packed.reader());
        let decoder: Box<dyn Read> = match codec {
            Codec::Deflate => Box::new(flate2::bufread::DeflateDecoder::new(input)),
            Codec::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
        };
        Spilled::write(decoder.take(limit.saturating_add(1)), packed.len())
    };
    let failed = |cause: io::Error| {
        cause.downcast().unwrap_or_else(|cause| {
            Error::refused(packed.name(), format!("cannot decompress: {cause}"))
        })
    };
    match decode().map_err(failed)? {
        spilled if spilled.len() > limit => Err(Error::refused(
            packed.name(),
            format!("decompresses to over {limit} bytes"),
        )),
        spilled => Ok(spilled),
    }
}

impl Source for Decoded {
    fn name(&self) -> &str {
        self.packed.name()
    }

    fn size(&self) -> u64 {
        self.len
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let needed = offset.saturating_add(buffer.len() as u64);
        if needed > self.len {
            return Err(Error::Short {
                path: self.name().into(),
                len: self.len,
                needed,
            });
        }
        let spill = self
            .spill
            .get_or_init(|| match spill(&self.packed, self.codec, self.len)? {
                spilled if spilled.len() == self.len => Ok(spilled),
                spilled => Err(Error::Short {
                    path: self.name().into(),
                    len: spilled.len(),
                    needed: self.len,
                }),
            });
        let spilled = spill.as_ref().map_err(Clone::clone)?;
        spilled
            .read_at(offset, buffer)
            .map_err(|cause| Error::io("decompress", self.name(), cause))
    }

    fn check_unchanged(&self) -> Result<()> {
        self.packed.source().check_unchanged()
    }

    fn location(&self) -> Option<Location> {
        self.packed.source().location()
    }
}
