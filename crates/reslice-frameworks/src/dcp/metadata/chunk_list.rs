//! The chunks of one tensor, in about 20 bytes each. A large job has millions.

use reslice_core::Region;

use super::packed::{push, take};
use super::{Encoding, Place};

const PLAIN: u64 = 0;
const ZSTD: u64 = 1;
/// The next of [`ChunkList::encodings`].
const LISTED: u64 = 2;

/// Regions of one number of dimensions, each with its place.
#[derive(Clone, Default)]
pub(in crate::dcp) struct ChunkList {
    len: usize,
    ndim: usize,
    /// The start and the length in each dimension.
    regions: Vec<u8>,
    /// The file, offset, length and encoding.
    places: Vec<u8>,
    encodings: Vec<Encoding>,
}

/// Equal for two lists that have the same regions in the same order, as most tensors of one shape do.
#[derive(PartialEq, Eq, Hash)]
pub(in crate::dcp) struct Cut(usize, Vec<u8>);

impl ChunkList {
    pub(in crate::dcp) fn push(&mut self, region: &Region, place: &Place) {
        self.len += 1;
        self.ndim = region.len();
        for range in region.iter() {
            push(&mut self.regions, range.start);
            push(&mut self.regions, range.end - range.start);
        }
        let encoding = match &place.encoding {
            Encoding::Plain => PLAIN,
            Encoding::Zstd => ZSTD,
            other => {
                self.encodings.push(other.clone());
                LISTED
            }
        };
        for number in [place.file as u64, place.offset, place.length, encoding] {
            push(&mut self.places, number);
        }
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.regions.shrink_to_fit();
        self.places.shrink_to_fit();
        self.encodings.shrink_to_fit();
    }

    pub(in crate::dcp) fn len(&self) -> usize {
        self.len
    }

    pub(in crate::dcp) fn cut(&self) -> Cut {
        Cut(self.ndim, self.regions.clone())
    }

    pub(in crate::dcp) fn iter(&self) -> impl Iterator<Item = (Region, Place)> {
        self.regions().zip(self.places())
    }

    pub(in crate::dcp) fn regions(&self) -> impl Iterator<Item = Region> {
        let mut bytes = &self.regions[..];
        (0..self.len).map(move |_| {
            let range = |_| {
                let start = take(&mut bytes);
                start..start + take(&mut bytes)
            };
            (0..self.ndim).map(range).collect()
        })
    }

    pub(in crate::dcp) fn places(&self) -> impl Iterator<Item = Place> {
        let mut bytes = &self.places[..];
        let mut listed = self.encodings.iter().cloned();
        (0..self.len).map_while(move |_| {
            Some(Place {
                file: take(&mut bytes) as usize,
                offset: take(&mut bytes),
                length: take(&mut bytes),
                encoding: match take(&mut bytes) {
                    PLAIN => Encoding::Plain,
                    ZSTD => Encoding::Zstd,
                    _ => listed.next()?,
                },
            })
        })
    }
}

impl Extend<(Region, Place)> for ChunkList {
    fn extend<I: IntoIterator<Item = (Region, Place)>>(&mut self, chunks: I) {
        for (region, place) in chunks {
            self.push(&region, &place);
        }
    }
}
