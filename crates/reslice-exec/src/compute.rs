//! Reads the inputs of a computed tile, runs its kernel, and places the result.

use std::mem::take;

use reslice_core::Result;
use reslice_plan::Computation;

use crate::compare::Difference;
use crate::executor::room;
use crate::fill::Filler;
use crate::kernels::{self, Input, Tile};

impl Filler<'_> {
    /// Does `computation`, and tells which copies among its inputs differ.
    pub(crate) fn compute(
        &mut self,
        computation: Computation,
        out: &mut [u8],
    ) -> Result<Vec<Difference>> {
        let mut inputs = self.spare.pop().unwrap_or_default();
        let mut result = self.spare.pop().unwrap_or_default();
        let differences = self.compute_in(computation, &mut inputs, &mut result, out);
        self.spare.extend([result, inputs]);
        differences
    }

    fn compute_in(
        &mut self,
        mut computation: Computation,
        inputs: &mut Vec<u8>,
        result: &mut Vec<u8>,
        out: &mut [u8],
    ) -> Result<Vec<Difference>> {
        // Faults are reported by a place in `out`, which tells the tensor.
        let place = computation.placements[0].out;
        let earlier_overflows = take(&mut self.overflows);
        let inputs = room(inputs, computation.input_len());
        let mut differences = self.fill_work(take(&mut computation.reads), inputs)?;
        for difference in &mut differences {
            difference.offset = place;
        }
        let mut overflowed = !self.overflows.is_empty();
        self.overflows = earlier_overflows;

        let operands = computation.operands.iter();
        let inputs: Vec<_> = operands
            .map(|operand| Input::new(operand, inputs))
            .collect();
        let len = computation.result_len();
        let run = |bytes: &mut [u8]| {
            let tile = Tile::new(&computation.tile, computation.dtype, bytes);
            kernels::run(&computation.kernel, &inputs, tile)
        };
        match computation.placements.as_slice() {
            [whole] if whole.is_plain() && whole.source_len() == len => {
                overflowed |= run(&mut out[place as usize..][..len as usize]);
            }
            placements => {
                let result = room(result, len);
                overflowed |= run(result);
                for placement in placements {
                    self.place(placement, &result[placement.offset as usize..], out);
                }
            }
        }
        self.overflows.extend(overflowed.then_some(place));
        Ok(differences)
    }
}
