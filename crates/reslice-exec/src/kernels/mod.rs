//! The arithmetic of each [`Kernel`].
//!
//! They are plain loops over chunks that fit the first cache, and the compiler turns them into vector instructions.
//! Each is inlined in [`run`] twice: for any processor, and for one with AVX2. No sum depends on where a tile starts.

mod fp8;
mod groups;
mod low_rank;
mod matrix;
mod mean;

use reslice_core::Kernel;

pub(crate) use matrix::{Input, Tile};

/// Fills `tile` from `inputs`. Returns whether a finite number became infinite in fp16.
pub(crate) fn run(kernel: &Kernel, inputs: &[Input], mut tile: Tile) -> bool {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the feature.
        unsafe { with_avx2(kernel, inputs, &mut tile) };
        return tile.overflowed;
    }
    portable(kernel, inputs, &mut tile);
    tile.overflowed
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(kernel: &Kernel, inputs: &[Input], tile: &mut Tile) {
    portable(kernel, inputs, tile);
}

#[inline(always)]
fn portable(kernel: &Kernel, inputs: &[Input], tile: &mut Tile) {
    match kernel {
        Kernel::Mean { weights } => mean::mean(inputs, weights, tile),
        Kernel::LowRank { scale } => {
            low_rank::add_product(&inputs[0], &inputs[1], &inputs[2], *scale, tile)
        }
        Kernel::RowNorms => low_rank::set_row_norms(&inputs[0], &inputs[1], tile),
        Kernel::BlockScaled { block } => fp8::scale_blocks(&inputs[0], &inputs[1], *block, tile),
        Kernel::ToFp8 { block } => fp8::quantize(&inputs[0], *block, tile),
        Kernel::Fp8Scales { block } => fp8::scales(&inputs[0], *block, tile),
        Kernel::FromMxfp4 => groups::from_mxfp4(&inputs[0], &inputs[1], tile),
        Kernel::ToQ8_0 => groups::to_q8_0(&inputs[0], tile),
        Kernel::FromQ8_0 => groups::from_q8_0(&inputs[0], tile),
    }
}
