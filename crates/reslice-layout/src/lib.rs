//! Which elements of a tensor each rank of a training job holds. All of it is arithmetic: no file is in sight.
//!
//! | a job describes its layout by | see |
//! | --- | --- |
//! | a device matrix and a tensor map (MindSpore) | [`Layout`] for one tensor, [`Strategy`] for a pipeline of them |
//! | DTensor placements on a device mesh | [`placement`] |
//! | flat partitions (ZeRO) | [`flat`] |
//! | even cuts over tensor-parallel ranks | [`cut`] |
//!
//! Eight ranks in a 2 x 4 matrix cut the rows of a tensor four ways, so two ranks hold each block:
//!
//! ```
//! use reslice_core::Region;
//! use reslice_layout::Layout;
//!
//! let layout = Layout::new(&[2, 4], &[vec![0], vec![]])?;
//! assert_eq!(layout.region_of(6, &[16, 6])?, Region::from(vec![8..12, 0..6]));
//!
//! let blocks = layout.blocks_within(&Region::from(vec![3..5, 0..1]), &[16, 6])?;
//! let holders: Vec<_> = blocks.iter().map(|block| layout.holders(block)).collect();
//! assert_eq!(holders, [[0, 4], [1, 5]]);
//! # Ok::<(), reslice_core::Error>(())
//! ```

pub mod cut;
pub mod flat;
mod join;
mod matrix;
pub mod placement;
mod strategy;

pub use join::Holdings;
pub use matrix::{Layout, Rows};
pub use strategy::{Listed, Listing, Strategy};
