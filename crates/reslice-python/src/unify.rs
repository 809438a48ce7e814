//! What the stand-in for MindSpore's `unified_safetensors` needs.

use std::collections::HashMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use reslice::{compat, strategy};

use crate::running::{Call, place};

/// The tensors that a strategy lists.
#[pyfunction]
pub(crate) fn strategy_names(call: Call<'_>, file: PathBuf) -> PyResult<Vec<String>> {
    call.run(|_| {
        let strategy = strategy::open(&place(file)?)?;
        let listed = strategy.tensors().iter();
        Ok(listed.map(|tensor| tensor.name.clone()).collect())
    })
}

#[pyfunction]
pub(crate) fn unify(
    call: Call<'_>,
    src: PathBuf,
    dst: PathBuf,
    choices: HashMap<String, Option<String>>,
) -> PyResult<String> {
    call.report(|options| compat::unify(&place(src)?, &place(dst)?, &choices, options))
}
