//! `reslice._native`: turns Python's arguments into the `reslice` crate's, and its results into Python's.
//!
//! Options go in, and reports come out, as JSON. `python/reslice/_native.pyi` must say what is here.

mod calls;
mod checkpoint;
mod errors;
mod from_python;
mod running;
mod spelling;
mod tensor;
mod to_python;
mod unify;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::calls::{
        average, command, convert, diff, explain, inspect, is_file, is_folder, latest, list_folder,
        newest_step, overwrite, plan, plan_average, prepare, prune, rank_list_for_transform,
        reshard, saves, stats, strategy_stages, tracked_step, verify, watch,
    };
    #[pymodule_export]
    use crate::checkpoint::{Checkpoint, Tree, fit, write_tree};
    #[pymodule_export]
    use crate::tensor::{Tensor, read, read_into};
    #[pymodule_export]
    use crate::unify::{strategy_names, unify};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
