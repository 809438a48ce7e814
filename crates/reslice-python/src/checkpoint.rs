//! An opened checkpoint, and nested values.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use reslice::{Entry, Error, Rank, Role, Value, memory, strategy, tree};

use crate::from_python::value_of;
use crate::running::{Call, place};
use crate::tensor::{Origin, Tensor};
use crate::to_python::object_of;

#[pyclass(frozen, module = "reslice._native")]
pub(crate) struct Checkpoint {
    inner: reslice::Checkpoint,
    origin: Arc<Origin>,
    #[pyo3(get)]
    path: String,
}

#[pymethods]
impl Checkpoint {
    /// With `to_strategy` and `rank`, it has only that rank's slices.
    #[new]
    fn open(call: Call<'_>, src: PathBuf) -> PyResult<Self> {
        call.run(|options| {
            let cut = match (&options.to_strategy, options.rank) {
                (Some(file), Some(rank)) => Some((strategy::open(&place(file)?)?, rank)),
                (None, None) => None,
                _ => {
                    return Err(Error::invalid(
                        "one rank's slices need both `rank` and `to_strategy`",
                    ));
                }
            };
            let reslice::Opened {
                checkpoint: mut inner,
                path,
                ..
            } = reslice::open(&place(src)?, options)?;
            if let Some((strategy, rank)) = cut {
                inner = strategy::rank_slices(&inner, &strategy, rank)?;
            }
            Ok(Self {
                inner,
                path: path.to_string(),
                origin: Origin::new(path, options),
            })
        })
    }

    /// In the form that fits `model` best. `config` is that model's, as JSON.
    #[staticmethod]
    fn for_model(
        call: Call<'_>,
        src: PathBuf,
        model: Named<'_>,
        config: Option<String>,
    ) -> PyResult<Self> {
        let mut model = checkpoint_of(model);
        model.extras.derived_config = config;
        call.run(|options| {
            let opened = memory::open_for(&place(src)?, &model, options)?;
            Ok(Self {
                inner: opened.checkpoint,
                path: opened.path.to_string(),
                origin: Origin::new(opened.path, options),
            })
        })
    }

    #[getter]
    fn format(&self) -> &'static str {
        self.inner.extras.format
    }

    #[getter]
    fn step(&self) -> Option<u64> {
        self.inner.extras.step
    }

    #[getter]
    fn world_size(&self) -> Option<Rank> {
        self.inner.extras.world_size
    }

    #[getter]
    fn metadata(&self) -> BTreeMap<String, String> {
        self.inner.extras.metadata.clone()
    }

    fn tensors(&self) -> Vec<(String, Tensor)> {
        named(&self.inner, Some(&self.origin))
    }

    fn extras(&self) -> Tree {
        Tree {
            root: Value::dict(self.inner.extras.entries.iter().cloned()),
            origin: self.origin.clone(),
        }
    }

    /// The same checkpoint in the names, shapes and dtypes of `template`.
    fn fitted(&self, call: Call<'_>, template: Named<'_>) -> PyResult<Self> {
        let mut inner = self.inner.clone();
        let template = checkpoint_of(template);
        call.run(|options| memory::fit(&mut inner, &template, options))?;
        Ok(Self {
            inner,
            origin: self.origin.clone(),
            path: self.path.clone(),
        })
    }
}

type Named<'py> = Vec<(String, Bound<'py, Tensor>)>;

/// `tensors` in the names, shapes and dtypes of `template`.
#[pyfunction]
pub(crate) fn fit(
    call: Call<'_>,
    tensors: Named<'_>,
    template: Named<'_>,
) -> PyResult<Vec<(String, Tensor)>> {
    let mut checkpoint = checkpoint_of(tensors);
    let template = checkpoint_of(template);
    call.run(|options| memory::fit(&mut checkpoint, &template, options))?;
    Ok(named(&checkpoint, None))
}

fn checkpoint_of(tensors: Named<'_>) -> reslice::Checkpoint {
    let entries = tensors
        .into_iter()
        .map(|(name, it)| Entry::new(name, it.get().inner.clone(), Role::Weight));
    reslice::Checkpoint {
        entries: entries.collect(),
        ..Default::default()
    }
}

fn named(checkpoint: &reslice::Checkpoint, origin: Option<&Arc<Origin>>) -> Vec<(String, Tensor)> {
    let tensor = |it: &Entry| Tensor {
        inner: it.tensor.clone(),
        name: it.name.clone(),
        origin: origin.cloned(),
    };
    checkpoint
        .entries
        .iter()
        .map(|entry| (entry.name.clone(), tensor(entry)))
        .collect()
}

/// Inert data that may hold tensors.
#[pyclass(frozen, module = "reslice._native")]
pub(crate) struct Tree {
    root: Value,
    origin: Arc<Origin>,
}

#[pymethods]
impl Tree {
    /// All of a `torch.save` file.
    #[new]
    fn open(call: Call<'_>, file: PathBuf) -> PyResult<Self> {
        call.run(|options| {
            let file = place(file)?;
            Ok(Self {
                root: tree::open(&file)?,
                origin: Origin::new(file, options),
            })
        })
    }

    /// As Python values. Each tensor is what `make(tensor, is_numpy)` gives, and they are asked for in a fixed order.
    fn build<'py>(&self, make: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        object_of(&self.root, &self.origin, make)
    }
}

/// Writes `root`, in which `describe` turns all that is not plain data into a `Tensor`, a `Record` or a `Global`.
#[pyfunction]
pub(crate) fn write_tree<'py>(
    call: Call<'py>,
    root: &Bound<'py, PyAny>,
    describe: &Bound<'py, PyAny>,
    dst: PathBuf,
) -> PyResult<String> {
    let root = value_of(root, describe)?;
    call.report(|options| tree::write(&root, &place(dst)?, options))
}
