//! Inert values as Python objects. Nothing that a file names is imported or called.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyFrozenSet, PyList, PySet, PyTuple};
use reslice::tree::{CallForm, Identity, Kind};
use reslice::{Error, Value, tree};

use crate::errors::exception;
use crate::tensor::{Origin, Tensor};

/// How deep values may nest.
pub(crate) const DEPTH_LIMIT: usize = 200;
/// How many values one conversion may visit.
const VISIT_LIMIT: usize = 1 << 24;
/// How many values a key may consist of. Python hashes a shared part anew each time, and by recursion.
const KEY_LIMIT: usize = 1024;

type Object<'py> = Bound<'py, PyAny>;

pub(crate) fn object_of<'py>(
    root: &Value,
    origin: &Arc<Origin>,
    make: &Object<'py>,
) -> PyResult<Object<'py>> {
    let py = make.py();
    let made = HashMap::new();
    let records = py.import("reslice._records")?;
    Builder {
        py,
        records,
        origin,
        make,
        made,
        depth: 0,
        visits: 0,
    }
    .object(root)
}

struct Builder<'a, 'py> {
    py: Python<'py>,
    records: Bound<'py, PyModule>,
    origin: &'a Arc<Origin>,
    make: &'a Object<'py>,
    /// What is shared stays so. A container enters before its contents do, which closes cycles.
    made: HashMap<Identity, Object<'py>>,
    depth: usize,
    visits: usize,
}

impl<'py> Builder<'_, 'py> {
    fn object(&mut self, value: &Value) -> PyResult<Object<'py>> {
        self.spend(1)?;
        match value.kind() {
            Kind::None => return Ok(self.py.None().into_bound(self.py)),
            Kind::Bool => return value.as_bool().into_bound_py_any(self.py),
            Kind::Int => return value.as_i64().into_bound_py_any(self.py),
            Kind::Float => return value.as_f64().into_bound_py_any(self.py),
            _ => {}
        }
        if let Some(object) = self.made.get(&value.identity()) {
            return Ok(object.clone());
        }
        if self.depth == DEPTH_LIMIT {
            return Err(self.over_limit(format!("values nest more than {DEPTH_LIMIT} deep")));
        }
        self.depth += 1;
        let object = self.first_sight(value)?;
        self.depth -= 1;
        Ok(self.made.entry(value.identity()).or_insert(object).clone())
    }

    fn first_sight(&mut self, value: &Value) -> PyResult<Object<'py>> {
        let py = self.py;
        if let Some(inner) = tree::tensor_of(value) {
            let is_numpy = value
                .class()
                .is_some_and(|(module, _)| module.starts_with("numpy"));
            return self.make.call1((
                Tensor {
                    inner,
                    name: String::new(),
                    origin: Some(self.origin.clone()),
                },
                is_numpy,
            ));
        }
        let bytes = || value.as_bytes().unwrap_or_default();
        match value.kind() {
            Kind::BigInt => self.records.call_method1(
                "big_int",
                (value.as_big_int().map(|it| PyBytes::new(py, it)),),
            ),
            Kind::Str => value.as_str().into_bound_py_any(py),
            Kind::Bytes => Ok(PyBytes::new(py, bytes()).into_any()),
            Kind::ByteArray => Ok(PyByteArray::new(py, bytes()).into_any()),
            Kind::Tuple => Ok(PyTuple::new(py, self.all(value.items())?)?.into_any()),
            Kind::Set => Ok(PySet::new(py, self.keys(value)?)?.into_any()),
            Kind::FrozenSet => Ok(PyFrozenSet::new(py, self.keys(value)?)?.into_any()),
            Kind::List => self.sequence(value, PyList::empty(py).into_any()),
            Kind::Dict => self.mapping(value, PyDict::new(py).into_any()),
            Kind::Global => self
                .records
                .call_method1("Global", value.global().unwrap_or_default()),
            Kind::Call => self.call(value),
            // Such as a storage that no tensor views.
            _ => {
                let callee = self
                    .records
                    .call_method1("Global", ("pickle", "persistent_load"))?;
                let id = self.all(value.persistent_id().map(|id| vec![id]))?;
                self.records
                    .call_method1("Record", (callee, PyTuple::new(py, id)?))
            }
        }
    }

    /// The containers of the standard library are made; any other object becomes a record.
    fn call(&mut self, value: &Value) -> PyResult<Object<'py>> {
        let py = self.py;
        let has_items = value.item_count().is_some();
        match value.class().unwrap_or_default() {
            ("builtins" | "__builtin__", "set") if has_items => {
                Ok(PySet::new(py, self.keys(value)?)?.into_any())
            }
            ("builtins" | "__builtin__", "frozenset") if has_items => {
                Ok(PyFrozenSet::new(py, self.keys(value)?)?.into_any())
            }
            ("torch", "Size") if has_items => {
                Ok(PyTuple::new(py, self.all(value.items())?)?.into_any())
            }
            ("collections", "deque") => {
                let maxlen = value
                    .arg(1)
                    .and_then(|maxlen| maxlen.as_i64())
                    .filter(|maxlen| *maxlen >= 0);
                self.sequence(
                    value,
                    py.import("collections")?
                        .call_method1("deque", ((), maxlen))?,
                )
            }
            ("collections", name @ ("OrderedDict" | "Counter" | "defaultdict")) => {
                let factory = self.object(
                    &value
                        .arg(0)
                        .filter(|_| name == "defaultdict")
                        .unwrap_or_default(),
                )?;
                let empty = self
                    .records
                    .call_method1("empty_mapping", (name, factory))?;
                let mapping = self.mapping(value, empty)?;
                // A module's state dict keeps the versions of its layers here.
                if let Some(versions) = value.attr("_metadata").filter(|_| name == "OrderedDict") {
                    mapping.setattr("_metadata", self.object(&versions)?)?;
                }
                Ok(mapping)
            }
            _ => match value.as_bytes() {
                Some(bytes) => {
                    self.spend(bytes.len() / 64)?;
                    Ok(PyByteArray::new(py, bytes).into_any())
                }
                None => self.record(value),
            },
        }
    }

    fn record(&mut self, value: &Value) -> PyResult<Object<'py>> {
        let callee = self.object(&value.callee().unwrap_or_default())?;
        let args = PyTuple::new(self.py, self.all(value.args())?)?;
        let record = self.records.call_method1("Record", (callee, args))?;
        record.setattr("is_new", value.call_form() == Some(CallForm::New))?;
        self.made.insert(value.identity(), record.clone());
        record.setattr("kwargs", self.object(&value.kwargs().unwrap_or_default())?)?;
        record.setattr("state", self.object(&value.state().unwrap_or_default())?)?;
        if value.is_mapping() {
            let entries = PyDict::new(self.py).into_any();
            self.fill(value, &entries)?;
            record.setattr("entries", entries)?;
        } else if value.item_count().is_some() && value.arg(0).is_none() {
            record.setattr("items", self.all(value.items())?)?;
        }
        let plain = self.records.call_method1("plain_if_known", (record,))?;
        self.made.insert(value.identity(), plain.clone());
        Ok(plain)
    }

    fn sequence(&mut self, value: &Value, empty: Object<'py>) -> PyResult<Object<'py>> {
        self.made.insert(value.identity(), empty.clone());
        empty.call_method1("extend", (self.all(value.items())?,))?;
        Ok(empty)
    }

    fn mapping(&mut self, value: &Value, empty: Object<'py>) -> PyResult<Object<'py>> {
        self.made.insert(value.identity(), empty.clone());
        self.fill(value, &empty).map(|()| empty)
    }

    fn fill(&mut self, value: &Value, mapping: &Object<'py>) -> PyResult<()> {
        let entries = value.entries().unwrap_or_default();
        entries
            .iter()
            .try_for_each(|(key, value)| mapping.set_item(self.key(key)?, self.object(value)?))
    }

    fn all(&mut self, values: Option<Vec<Value>>) -> PyResult<Vec<Object<'py>>> {
        values
            .unwrap_or_default()
            .iter()
            .map(|value| self.object(value))
            .collect()
    }

    fn keys(&mut self, set: &Value) -> PyResult<Vec<Object<'py>>> {
        set.items()
            .unwrap_or_default()
            .iter()
            .map(|key| self.key(key))
            .collect()
    }

    fn key(&mut self, key: &Value) -> PyResult<Object<'py>> {
        let mut pending = vec![key.clone()];
        let mut parts = 1;
        while let Some(part) = pending.pop() {
            parts += part.item_count().unwrap_or(0);
            if parts > KEY_LIMIT {
                return Err(
                    self.over_limit(format!("a key consists of more than {KEY_LIMIT} values"))
                );
            }
            pending.extend(part.items().unwrap_or_default());
        }
        self.spend(parts - 1)?;
        let object = self.object(key)?;
        match object.hash() {
            Err(error) if error.is_instance_of::<PyTypeError>(self.py) => Err(exception(
                self.py,
                &Error::damaged("the checkpoint", format!("{key:?} cannot be a key")),
            )),
            result => result.map(|_| object),
        }
    }

    fn spend(&mut self, visits: usize) -> PyResult<()> {
        self.visits = self.visits.saturating_add(visits);
        if self.visits > VISIT_LIMIT {
            return Err(self.over_limit(format!("there are more than {VISIT_LIMIT} values")));
        }
        self.py.check_signals()
    }

    fn over_limit(&self, what: String) -> PyErr {
        exception(
            self.py,
            &Error::limit(format!("the plain data cannot be given to Python: {what}")),
        )
    }
}
