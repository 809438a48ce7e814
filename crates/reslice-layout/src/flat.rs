//! Flat partitions, as DeepSpeed's ZeRO makes them (0.8 to 0.20).

use std::ops::Range;

use reslice_core::Rank;

/// `parameter_alignment` starts each parameter at a multiple of this many bytes.
const ALIGNMENT_BYTES: u64 = 16;

/// A run of elements cut into one piece for each rank. All pieces have one length, so the last ones end in padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    element_count: u64,
    piece_len: u64,
}

impl Partition {
    /// Stages 1 and 2 cut a whole parameter group, into pieces of even length.
    ///
    /// ```
    /// # use reslice_layout::flat::Partition;
    /// // 7 elements on 3 ranks:  0 1 2 3 | 4 5 6 . | . . . .
    /// let group = Partition::of_group(7, 3);
    /// assert_eq!((group.piece_len(), group.held_by(1), group.held_by(2)), (4, 4..7, 7..7));
    /// ```
    pub fn of_group(element_count: u64, ranks: Rank) -> Self {
        let pairs = element_count.div_ceil(2 * u64::from(ranks.max(1)));
        Self {
            element_count,
            piece_len: pairs.saturating_mul(2),
        }
    }

    /// Stage 3 cuts each parameter by itself.
    ///
    /// ```
    /// # use reslice_layout::flat::Partition;
    /// // 7 elements on 3 ranks:  0 1 2 | 3 4 5 | 6 . .
    /// let parameter = Partition::of_parameter(7, 3);
    /// assert_eq!((parameter.piece_len(), parameter.held_by(2), parameter.padding_of(2)), (3, 6..7, 2));
    /// assert_eq!(parameter.holders(2..6), 0..2);
    /// ```
    pub fn of_parameter(element_count: u64, ranks: Rank) -> Self {
        Self {
            element_count,
            piece_len: element_count.div_ceil(u64::from(ranks.max(1))),
        }
    }

    /// The number of elements, without padding.
    pub fn element_count(self) -> u64 {
        self.element_count
    }

    /// The length of every piece, with its padding.
    pub fn piece_len(self) -> u64 {
        self.piece_len
    }

    /// The elements that `rank` holds, at the start of its piece. There may be none.
    pub fn held_by(self, rank: Rank) -> Range<u64> {
        let start = self.piece_len.saturating_mul(rank.into());
        start.min(self.element_count)..start.saturating_add(self.piece_len).min(self.element_count)
    }

    /// How many elements at the end of `rank`'s piece are padding.
    pub fn padding_of(self, rank: Rank) -> u64 {
        let held = self.held_by(rank);
        self.piece_len - (held.end - held.start)
    }

    /// The ranks that hold some of `elements`.
    pub fn holders(self, elements: Range<u64>) -> Range<Rank> {
        let end = elements.end.min(self.element_count);
        if elements.start >= end {
            return 0..0;
        }
        (elements.start / self.piece_len) as Rank..end.div_ceil(self.piece_len) as Rank
    }
}

/// Which parameters share a flat tensor at stage 3, given the length of each one's piece.
///
/// A sub-group closes as soon as it has `size` elements, so the result depends on the number of ranks.
///
/// ```
/// assert_eq!(reslice_layout::flat::sub_groups(&[26, 12, 3, 12, 2], 20), [0..1, 1..4, 4..5]);
/// ```
pub fn sub_groups(piece_lens: &[u64], size: u64) -> Vec<Range<usize>> {
    if piece_lens.iter().copied().fold(0, u64::saturating_add) <= size {
        return vec![0..piece_lens.len()];
    }
    let mut closed = Vec::new();
    let mut start = 0;
    let mut filled = 0u64;
    for (index, &len) in piece_lens.iter().enumerate() {
        filled = filled.saturating_add(len);
        if filled >= size || index + 1 == piece_lens.len() {
            closed.push(start..index + 1);
            start = index + 1;
            filled = 0;
        }
    }
    closed
}

/// A group's parameters in the order of `round_robin_gradients`, which deals them out to the ranks like cards.
///
/// ```
/// # use reslice_layout::flat::{round_robin, undo_round_robin};
/// let dealt = round_robin(vec!['a', 'b', 'c', 'd', 'e'], 3);
/// assert_eq!(dealt, ['a', 'd', 'b', 'e', 'c']);
/// assert_eq!(undo_round_robin(dealt, 3), ['a', 'b', 'c', 'd', 'e']);
/// ```
pub fn round_robin<T>(parameters: Vec<T>, ranks: Rank) -> Vec<T> {
    let hands = ranks.max(1) as usize;
    sorted_by((0..parameters.len()).map(|index| index % hands), parameters)
}

/// The order that [`round_robin`] started from.
pub fn undo_round_robin<T>(dealt: Vec<T>, ranks: Rank) -> Vec<T> {
    sorted_by(round_robin((0..dealt.len()).collect(), ranks), dealt)
}

fn sorted_by<T>(keys: impl IntoIterator<Item = usize>, items: Vec<T>) -> Vec<T> {
    let mut keyed: Vec<_> = keys.into_iter().zip(items).collect();
    keyed.sort_by_key(|(key, _)| *key);
    keyed.into_iter().map(|(_, item)| item).collect()
}

/// The unused elements that `parameter_alignment` leaves after each parameter. The last has none.
///
/// ```
/// // In bf16, parameters start at multiples of 8 elements: here at 0, 8 and 16.
/// assert_eq!(reslice_layout::flat::alignment_gaps(&[5, 8, 3], 2), [3, 0, 0]);
/// ```
pub fn alignment_gaps(element_counts: &[u64], element_size: u64) -> Vec<u64> {
    let unit = (ALIGNMENT_BYTES / element_size.max(1)).max(1);
    let mut gaps: Vec<_> = element_counts
        .iter()
        .map(|count| (unit - count % unit) % unit)
        .collect();
    if let Some(last) = gaps.last_mut() {
        *last = 0;
    }
    gaps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_element_has_one_holder() {
        for (count, ranks) in (0..40).flat_map(|count| (1..12).map(move |ranks| (count, ranks))) {
            for partition in [
                Partition::of_group(count, ranks),
                Partition::of_parameter(count, ranks),
            ] {
                assert!(
                    (0..ranks)
                        .flat_map(|rank| partition.held_by(rank))
                        .eq(0..count)
                );
                for element in 0..count {
                    let holders = partition.holders(element..element + 1);
                    assert!(
                        holders.len() == 1 && partition.held_by(holders.start).contains(&element)
                    );
                }
            }
        }
    }

    #[test]
    fn round_robin_can_be_undone_with_more_ranks_than_parameters() {
        for ranks in 1..12 {
            assert_eq!(
                undo_round_robin(round_robin((0..7).collect(), ranks), ranks),
                [0, 1, 2, 3, 4, 5, 6]
            );
        }
    }

    #[test]
    fn a_group_that_just_fits_is_not_split_before_an_empty_parameter() {
        assert_eq!(sub_groups(&[4, 6, 0], 10), [0..3]);
    }
}
