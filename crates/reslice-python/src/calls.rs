//! The calls that take paths and give a report.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use reslice::compat::{self, Files};
use reslice::{Rank, strategy, workers};

use crate::running::{Call, place};

/// Runs a command line, and returns its exit status.
#[pyfunction]
pub(crate) fn command(py: Python<'_>, words: Vec<OsString>) -> u8 {
    py.detach(|| reslice_cli::run(words))
}

#[pyfunction]
pub(crate) fn convert(call: Call<'_>, src: PathBuf, dst: Option<PathBuf>) -> PyResult<String> {
    call.report(|options| {
        reslice::convert(&place(src)?, dst.map(place).transpose()?.as_ref(), options)
    })
}

#[pyfunction]
pub(crate) fn reshard(call: Call<'_>, src: PathBuf, dst: PathBuf) -> PyResult<String> {
    call.report(|options| reslice::reshard(&place(src)?, &place(dst)?, options))
}

#[pyfunction]
pub(crate) fn plan(call: Call<'_>, src: PathBuf, dst: Option<PathBuf>) -> PyResult<String> {
    call.report(|options| {
        reslice::plan(&place(src)?, dst.map(place).transpose()?.as_ref(), options)
    })
}

#[pyfunction]
pub(crate) fn average(call: Call<'_>, sources: Vec<PathBuf>, dst: PathBuf) -> PyResult<String> {
    call.report(|options| reslice::average(&places(sources)?, &place(dst)?, options))
}

#[pyfunction]
pub(crate) fn plan_average(
    call: Call<'_>,
    sources: Vec<PathBuf>,
    dst: Option<PathBuf>,
) -> PyResult<String> {
    call.report(|options| {
        let target = dst.map(place).transpose()?;
        reslice::plan_average(&places(sources)?, target.as_ref(), options)
    })
}

fn places(paths: Vec<PathBuf>) -> reslice::Result<Vec<reslice::Location>> {
    paths.into_iter().map(place).collect()
}

#[pyfunction]
pub(crate) fn explain(call: Call<'_>, src: PathBuf, name: String) -> PyResult<Vec<String>> {
    call.run(|options| reslice::explain(&place(src)?, None, &name, options))
}

#[pyfunction]
pub(crate) fn inspect(call: Call<'_>, src: PathBuf) -> PyResult<String> {
    call.report(|options| reslice::inspect(&place(src)?, options))
}

/// `null` for a fresh run.
#[pyfunction]
pub(crate) fn latest(call: Call<'_>, root: PathBuf) -> PyResult<String> {
    call.report(|options| unless_fresh(reslice::latest(&place(root)?, options)))
}

#[pyfunction]
pub(crate) fn saves(call: Call<'_>, root: PathBuf) -> PyResult<String> {
    call.report(|options| {
        Ok(unless_fresh(reslice::saves(&place(root)?, options))?.unwrap_or_default())
    })
}

#[pyfunction]
pub(crate) fn prune(call: Call<'_>, root: PathBuf) -> PyResult<String> {
    call.report(|options| reslice::prune(&place(root)?, options))
}

fn unless_fresh<T>(result: reslice::Result<T>) -> reslice::Result<Option<T>> {
    match result {
        Err(reslice::Error::NoSave(_)) => Ok(None),
        result => result.map(Some),
    }
}

#[pyfunction]
pub(crate) fn verify(call: Call<'_>, src: PathBuf) -> PyResult<String> {
    call.report(|options| reslice::verify(&place(src)?, options))
}

#[pyfunction]
pub(crate) fn diff(call: Call<'_>, a: PathBuf, b: PathBuf) -> PyResult<String> {
    call.report(|options| reslice::diff(&place(a)?, &place(b)?, options))
}

#[pyfunction]
pub(crate) fn stats(call: Call<'_>, src: PathBuf) -> PyResult<String> {
    call.report(|options| reslice::stats(&place(src)?, options))
}

#[pyfunction]
pub(crate) fn watch(call: Call<'_>, root: PathBuf, dst: PathBuf) -> PyResult<()> {
    call.run_with(call.options()?, |options, events| {
        reslice::watch(&place(root)?, &place(dst)?, options, |event| {
            events.tell(event)
        })
    })
}

/// `verb` is `convert` or `reshard`.
#[pyfunction]
pub(crate) fn prepare(call: Call<'_>, verb: &str, src: PathBuf, dst: PathBuf) -> PyResult<String> {
    let prepare = if verb == "reshard" {
        workers::prepare_reshard
    } else {
        workers::prepare_convert
    };
    call.report(|options| prepare(&place(src)?, &place(dst)?, options))
}

#[pyfunction]
pub(crate) fn overwrite(
    call: Call<'_>,
    files: &str,
    src: PathBuf,
    dst: PathBuf,
) -> PyResult<String> {
    let files = match files {
        "converted" => Files::Converted,
        "resharded" => Files::Resharded,
        "of one rank" => Files::OfOneRank,
        _ => {
            return Err(PyValueError::new_err(format!(
                "there are no {files:?} files"
            )));
        }
    };
    call.report(|options| compat::overwrite(&place(src)?, &place(dst)?, files, options))
}

#[pyfunction]
pub(crate) fn tracked_step(call: Call<'_>, root: PathBuf) -> PyResult<Option<u64>> {
    call.run(|_| compat::tracked_step(&place(root)?))
}

#[pyfunction]
pub(crate) fn newest_step(call: Call<'_>, root: PathBuf) -> PyResult<Option<u64>> {
    call.run(|options| compat::newest_step(&place(root)?, options))
}

/// Between the options' `strategy` and `to_strategy`.
#[pyfunction]
pub(crate) fn rank_list_for_transform(call: Call<'_>, rank: Rank) -> PyResult<Vec<Rank>> {
    let open = |path: &Option<PathBuf>| {
        path.as_ref()
            .map(|path| strategy::open(&place(path)?))
            .transpose()
    };
    call.run(|options| {
        let source = open(&options.strategy)?;
        let target = open(&options.to_strategy)?;
        strategy::rank_list_for_transform(rank, source.as_ref(), target.as_ref())
    })
}

#[pyfunction]
pub(crate) fn strategy_stages(call: Call<'_>, file: PathBuf) -> PyResult<Vec<u32>> {
    call.run(|_| {
        Ok(strategy::open(&place(file)?)?
            .stages()
            .iter()
            .copied()
            .collect())
    })
}

#[pyfunction]
pub(crate) fn is_file(call: Call<'_>, path: PathBuf) -> PyResult<bool> {
    call.run(|_| Ok(place(path)?.is_file()?))
}

#[pyfunction]
pub(crate) fn is_folder(call: Call<'_>, path: PathBuf) -> PyResult<bool> {
    call.run(|_| Ok(place(path)?.is_folder()?))
}

#[pyfunction]
pub(crate) fn list_folder(call: Call<'_>, path: PathBuf) -> PyResult<Vec<String>> {
    call.run(|_| {
        Ok(place(path)?
            .list()?
            .into_iter()
            .map(|entry| entry.name)
            .collect())
    })
}
