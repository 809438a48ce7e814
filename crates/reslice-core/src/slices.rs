//! Keeps the description of many ranks' files small: a thousand ranks hold a slice each of the same thousand tensors.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{Op, Region, Result, Segment, Tensor, row_major_strides};

/// A box of a tensor. It shares all but its place with the other boxes of its shape.
#[derive(Clone, Debug)]
pub struct Slice {
    cut: Arc<Cut>,
    /// The box's first element, counted row-major in the whole tensor.
    first: u64,
}

#[derive(Debug)]
struct Cut {
    name: Arc<str>,
    whole: Tensor,
    shape: Vec<u64>,
}

impl Slice {
    pub(crate) fn name(&self) -> &Arc<str> {
        &self.cut.name
    }

    pub(crate) fn byte_len(&self) -> u64 {
        self.cut.shape.iter().product::<u64>() * self.cut.whole.dtype().size()
    }

    pub(crate) fn tensor(&self) -> Result<Tensor> {
        let Cut { whole, shape, .. } = &*self.cut;
        let mut start = row_major_strides(whole.shape());
        for (stride, len) in start.iter_mut().zip(whole.shape()) {
            *stride = self.first / *stride % len;
        }
        whole.slice(&Region::at(&start, shape))
    }
}

/// The ways in which the files of one output cut their tensors.
#[derive(Debug, Default)]
pub struct Slices {
    /// The last cut of each whole tensor, by its identity and its name. Ranks in a row mostly cut it alike.
    cuts: HashMap<(usize, Arc<str>), Arc<Cut>>,
}

impl Slices {
    /// Turns each of `segments` that is a box of a larger tensor into a [`Segment::Slice`] of the same bytes.
    pub fn share(&mut self, segments: &mut [Segment]) {
        for segment in segments {
            if let Segment::Tensor { name, tensor } = segment
                && let Some(slice) = self.slice(name, tensor)
            {
                *segment = Segment::Slice(slice);
            }
        }
    }

    fn slice(&mut self, name: &Arc<str>, tensor: &Tensor) -> Option<Slice> {
        let Op::Slice { input, start } = tensor.op() else {
            return None;
        };
        // An empty box has no first element.
        if tensor.element_count() == 0 {
            return None;
        }
        let new_cut = || {
            Arc::new(Cut {
                name: name.clone(),
                whole: input.clone(),
                shape: tensor.shape().into(),
            })
        };
        let key = (input.identity(), name.clone());
        let cut = self.cuts.entry(key).or_insert_with(new_cut);
        if cut.shape != tensor.shape() {
            *cut = new_cut();
        }
        let strides = row_major_strides(input.shape());
        let first = start.iter().zip(strides).map(|(at, stride)| at * stride);
        Some(Slice {
            cut: cut.clone(),
            first: first.sum(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn a_shared_slice_is_the_box_that_it_replaced() {
        let whole = Tensor::zeros(DType::F16, vec![4, 5, 6]).unwrap();
        let regions = [[0..2, 1..5, 3..6], [2..4, 0..4, 1..4], [3..4, 4..5, 5..6]];
        let regions = regions.map(|ranges| Region::from(ranges.to_vec()));
        let segment = |region| Segment::tensor("w", whole.slice(region).unwrap());
        let mut segments: Vec<_> = regions.iter().map(segment).collect();
        Slices::default().share(&mut segments);
        for (segment, region) in segments.iter().zip(&regions) {
            assert!(matches!(segment, Segment::Slice(_)));
            let tensor = segment.elements().unwrap().unwrap();
            let Op::Slice { input, start } = tensor.op() else {
                panic!("{tensor} is no slice");
            };
            assert!(input.same(&whole));
            assert_eq!(&Region::at(start, tensor.shape()), region);
            assert_eq!(segment.byte_len(), tensor.byte_len());
            assert_eq!(&**segment.name().unwrap(), "w");
        }
    }
}
