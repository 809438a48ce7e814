//! Python objects as inert values.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use reslice::tree::{self, CallForm};
use reslice::{Error, Value};

use crate::errors::exception;
use crate::tensor::Tensor;
use crate::to_python::DEPTH_LIMIT;

type Object<'py> = Bound<'py, PyAny>;

/// `describe` turns an object of any other type than the few here into one of them, a `Record` or a `Global`.
pub(crate) fn value_of<'py>(root: &Object<'py>, describe: &Object<'py>) -> PyResult<Value> {
    let records = root.py().import("reslice._records")?;
    Reader {
        records,
        describe,
        seen: HashMap::new(),
        depth: 0,
    }
    .value(root)
}

struct Reader<'a, 'py> {
    records: Bound<'py, PyModule>,
    describe: &'a Object<'py>,
    /// By address. The object is kept, or another could take its place.
    seen: HashMap<usize, (Object<'py>, Value)>,
    depth: usize,
}

impl<'py> Reader<'_, 'py> {
    fn value(&mut self, object: &Object<'py>) -> PyResult<Value> {
        if object.is_none() {
            return Ok(Value::none());
        } else if object.is_exact_instance_of::<PyBool>() {
            return Ok(object.is_truthy()?.into());
        } else if object.is_exact_instance_of::<PyFloat>() {
            return Ok(object.extract::<f64>()?.into());
        } else if object.is_exact_instance_of::<PyInt>() {
            let wide = |_| {
                self.records
                    .call_method1("int_bytes", (object,))?
                    .extract::<Vec<u8>>()
            };
            return object
                .extract::<i64>()
                .map(Value::from)
                .or_else(|error| Ok(Value::big_int(&wide(error)?)));
        }
        if let Some((_, value)) = self.seen.get(&object.as_ptr().addr()) {
            return Ok(value.clone());
        }
        if self.depth == DEPTH_LIMIT {
            let reason = format!(
                "cannot save a value that holds itself, or nests more than {DEPTH_LIMIT} deep"
            );
            return Err(exception(object.py(), &Error::limit(reason)));
        }
        self.depth += 1;
        let value = self.first_sight(object)?;
        self.depth -= 1;
        self.seen
            .insert(object.as_ptr().addr(), (object.clone(), value.clone()));
        Ok(value)
    }

    fn first_sight(&mut self, object: &Object<'py>) -> PyResult<Value> {
        Ok(if object.is_exact_instance_of::<PyString>() {
            object.extract::<String>()?.into()
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            Value::bytes(bytes.as_bytes())
        } else if object.is_exact_instance_of::<PyTuple>() {
            Value::tuple(self.items(object)?)
        } else if object.is_exact_instance_of::<PyList>() {
            Value::list(self.items(object)?)
        } else if object.is_exact_instance_of::<PyDict>() {
            Value::dict(self.entries(object)?)
        } else if let Ok(tensor) = object.cast_exact::<Tensor>() {
            tree::tensor_value(tensor.get().inner.clone())
        } else if object.is_instance(&self.records.getattr("Global")?)? {
            let (module, name): (String, String) = object.extract()?;
            Value::new_global(&module, &name)
        } else if object.is_instance(&self.records.getattr("Record")?)? {
            self.record(object)?
        } else {
            self.value(&self.describe.call1((object,))?)?
        })
    }

    fn record(&mut self, record: &Object<'py>) -> PyResult<Value> {
        if record.getattr("kwargs")?.is_truthy()? || record.getattr("items")?.is_truthy()? {
            let reason = format!(
                "cannot save {}: it has keyword arguments, or is a kind of list",
                record.repr()?
            );
            return Err(exception(record.py(), &Error::unsupported(reason)));
        }
        let form = if record.getattr("is_new")?.is_truthy()? {
            CallForm::New
        } else {
            CallForm::Reduce
        };
        let call = Value::new_call(
            form,
            self.value(&record.getattr("callee")?)?,
            self.items(&record.getattr("args")?)?,
        );
        let call = call.with_state(self.value(&record.getattr("state")?)?);
        let entries = record.getattr("entries")?;
        Ok(if entries.is_none() {
            call
        } else {
            call.with_entries(self.entries(&entries)?)
        })
    }

    fn items(&mut self, sequence: &Object<'py>) -> PyResult<Vec<Value>> {
        sequence
            .try_iter()?
            .map(|item| self.value(&item?))
            .collect()
    }

    fn entries(&mut self, dict: &Object<'py>) -> PyResult<Vec<(Value, Value)>> {
        let entries: Vec<_> = dict.cast::<PyDict>()?.iter().collect();
        entries
            .iter()
            .map(|(key, value)| Ok((self.value(key)?, self.value(value)?)))
            .collect()
    }
}
