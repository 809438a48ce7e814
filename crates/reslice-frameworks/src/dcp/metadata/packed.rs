//! Numbers in as few bytes as each needs: seven bits a byte, and the top bit says that more follow.

pub(super) fn push(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

/// Takes the first number off bytes that [`push`] wrote.
pub(super) fn take(bytes: &mut &[u8]) -> u64 {
    let mut number = 0;
    let mut shift = 0;
    while let Some(&byte) = bytes.split_off_first() {
        number |= u64::from(byte & 0x7f) << shift;
        shift += 7;
        if byte < 0x80 {
            break;
        }
    }
    number
}

/// A count, and then that many numbers. Equal lists have equal bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct List<'a>(&'a [u8]);

impl<'a> List<'a> {
    pub(super) const EMPTY: List<'static> = List(&[0]);

    pub(super) fn take(bytes: &mut &'a [u8]) -> Self {
        let all = *bytes;
        for _ in 0..take(bytes) {
            take(bytes);
        }
        Self(&all[..all.len() - bytes.len()])
    }

    pub(super) fn numbers(self) -> impl ExactSizeIterator<Item = u64> {
        let mut bytes = self.0;
        (0..take(&mut bytes) as usize).map(move |_| take(&mut bytes))
    }
}
