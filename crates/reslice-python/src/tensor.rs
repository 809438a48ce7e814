//! Lazy tensors, and the way of their bytes into and out of numpy arrays.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use reslice::{DType, Error, Location, Options, Region, Span, memory};

use crate::errors::OrRaise;
use crate::running::Call;

/// Where tensors were opened, and how they are to be read.
pub(crate) struct Origin {
    location: Location,
    options: Options,
    process: u32,
}

impl Origin {
    pub(crate) fn new(location: Location, options: &Options) -> Arc<Self> {
        let mut options = options.clone();
        options.control = Default::default();
        Arc::new(Self {
            location,
            options,
            process: std::process::id(),
        })
    }

    /// Connections, and the threads that drive them, do not survive a fork: a read would wait for ever.
    fn check_process(&self) -> reslice::Result<()> {
        if self.location.store().is_remote() && self.process != std::process::id() {
            return Err(Error::invalid(format!(
                "{} was opened before a fork; open it again here",
                self.location
            )));
        }
        Ok(())
    }
}

#[pyclass(frozen, module = "reslice._native")]
pub(crate) struct Tensor {
    pub(crate) inner: reslice::Tensor,
    /// What errors call it.
    pub(crate) name: String,
    pub(crate) origin: Option<Arc<Origin>>,
}

#[pymethods]
impl Tensor {
    /// Borrows `data`, a dense numpy array of bytes; without it, the elements are zeros.
    #[new]
    fn new(
        py: Python<'_>,
        dtype: &str,
        shape: Vec<u64>,
        data: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let unknown =
            || Error::unsupported(format!("no checkpoint holds tensors of the dtype {dtype}"));
        let dtype = DType::from_name(dtype).ok_or_else(unknown).or_raise(py)?;
        let inner = match data {
            Some(data) => reslice::Tensor::stored(
                Span::memory("a tensor in memory", Array::new(&data)?),
                dtype,
                shape,
            ),
            None => reslice::Tensor::zeros(dtype, shape),
        };
        Ok(Self {
            inner: inner.or_raise(py)?,
            name: String::new(),
            origin: None,
        })
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.inner.dtype().name()
    }

    #[getter]
    fn shape(&self) -> Vec<u64> {
        self.inner.shape().to_vec()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.inner.byte_len()
    }

    /// Equal for tied tensors.
    #[getter]
    fn identity(&self) -> usize {
        self.inner.identity()
    }

    /// The elements in a `(start, stop, step)` of each dimension.
    fn select(&self, py: Python<'_>, ranges: Vec<(u64, u64, u64)>) -> PyResult<Self> {
        let region: Region = ranges.iter().map(|&(start, stop, _)| start..stop).collect();
        let thin = |tensor, (dim, &(_, _, step))| memory::every(&tensor, dim, step);
        let inner = self
            .inner
            .slice(&region)
            .and_then(|tensor| ranges.iter().enumerate().try_fold(tensor, thin));
        Ok(self.with(inner.or_raise(py)?))
    }

    /// The elements in each `(start, stop)` of `dim`, one run after the other.
    fn take(&self, py: Python<'_>, dim: usize, runs: Vec<(u64, u64)>) -> PyResult<Self> {
        let runs = runs
            .iter()
            .map(|&(start, stop)| self.inner.narrow(dim, start..stop));
        let runs = runs.collect::<reslice::Result<_>>().or_raise(py)?;
        Ok(self.with(reslice::Tensor::concat(runs, dim).or_raise(py)?))
    }

    /// The values in `dtype` if both dtypes are floats of 16 bits or more, and else as they are.
    fn cast_floats(&self, py: Python<'_>, dtype: &str) -> PyResult<Self> {
        let inner = match DType::from_name(dtype) {
            Some(dtype) if dtype.is_wide_float() && self.inner.dtype().is_wide_float() => {
                self.inner.cast(dtype).or_raise(py)?
            }
            _ => self.inner.clone(),
        };
        Ok(self.with(inner))
    }

    /// Raises if the headers show that it cannot be read.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        match self.inner.refusal() {
            Some(why) => Err(why.clone().in_tensor(&self.name)).or_raise(py),
            None => Ok(()),
        }
    }
}

impl Tensor {
    /// Other elements of the same name and origin.
    fn with(&self, inner: reslice::Tensor) -> Self {
        Self {
            inner,
            name: self.name.clone(),
            origin: self.origin.clone(),
        }
    }
}

/// The bytes of each tensor, in a new numpy array.
#[pyfunction]
pub(crate) fn read<'py>(
    py: Python<'py>,
    call: Call<'py>,
    tensors: Vec<Bound<'py, Tensor>>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    // Before memory is taken for a shape that a damaged file claims.
    tensors.iter().try_for_each(|it| it.get().check(py))?;
    let empty = py.import("numpy")?.getattr("empty")?;
    let arrays = tensors
        .iter()
        .map(|it| empty.call1((it.get().inner.byte_len(), "uint8")))
        .collect::<PyResult<Vec<_>>>()?;
    let pairs = tensors.into_iter().zip(arrays.iter().cloned());
    read_into(py, call, pairs.collect())?;
    Ok(arrays)
}

/// Puts the bytes of each tensor into its numpy array, which nothing else may use until this returns.
#[pyfunction]
pub(crate) fn read_into<'py>(
    py: Python<'py>,
    call: Call<'py>,
    pairs: Vec<(Bound<'py, Tensor>, Bound<'py, PyAny>)>,
) -> PyResult<()> {
    let tensors: Vec<&Tensor> = pairs.iter().map(|(tensor, _)| tensor.get()).collect();
    let origin = tensors.iter().find_map(|tensor| tensor.origin.as_deref());
    origin.map_or(Ok(()), Origin::check_process).or_raise(py)?;
    tensors.iter().try_for_each(|it| it.check(py))?;
    let mut buffers = pairs
        .iter()
        .map(|(_, array)| Array::writable(array))
        .collect::<PyResult<Vec<_>>>()?;
    if Array::any_overlap(&buffers) {
        return Err(PyValueError::new_err("the arrays overlap"));
    }
    // SAFETY: the arrays are writable and do not overlap, and callers are told to leave them alone meanwhile.
    let reads = tensors
        .iter()
        .zip(&mut buffers)
        .map(|(it, buffer)| (it.name.as_str(), &it.inner, unsafe { buffer.bytes_mut() }));
    let reads = reads.collect();
    let options = origin
        .map(|origin| origin.options.clone())
        .unwrap_or_default();
    call.run_with(options, |options, _| {
        memory::read_into(reads, origin.map(|origin| &origin.location), options)
    })
}

/// The memory of a dense numpy array. The stable ABI has no buffer protocol before Python 3.11.
struct Array {
    address: usize,
    len: usize,
    /// While it has another owner, numpy neither frees nor resizes an array.
    _owner: Py<PyAny>,
}

impl Array {
    fn new(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let class = array.py().import("numpy")?.getattr("ndarray")?;
        if !array.is_exact_instance(&class)
            || !array
                .getattr("flags")?
                .getattr("c_contiguous")?
                .is_truthy()?
        {
            return Err(PyValueError::new_err("expected a dense numpy array"));
        }
        let address = array
            .getattr("__array_interface__")?
            .get_item("data")?
            .get_item(0)?
            .extract()?;
        let len = array.getattr("nbytes")?.extract()?;
        // An empty array may have any address, but an empty slice may not have 0.
        Ok(Self {
            address: if len == 0 { 1 } else { address },
            len,
            _owner: array.clone().unbind(),
        })
    }

    fn writable(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        if !array.getattr("flags")?.getattr("writeable")?.is_truthy()? {
            return Err(PyValueError::new_err("expected a writable numpy array"));
        }
        Self::new(array)
    }

    fn any_overlap(arrays: &[Self]) -> bool {
        let mut arrays: Vec<_> = arrays.iter().filter(|array| array.len > 0).collect();
        arrays.sort_unstable_by_key(|array| array.address);
        arrays
            .windows(2)
            .any(|pair| pair[0].address + pair[0].len > pair[1].address)
    }

    /// # Safety
    /// The array must be writable, and nobody else may use it meanwhile.
    unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory lives as long as `self`, and the caller vouches that it is not shared.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }
}

impl AsRef<[u8]> for Array {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the memory lives as long as `self`. Callers are told not to change a tensor while it is saved, and
        // its bytes are only ever copied and converted.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}
