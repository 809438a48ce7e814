//! Which of the package's exceptions an error becomes.

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use reslice::{Error, StoreError};

use crate::spelling::spell;

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, &error.into()))
    }
}

pub(crate) fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let class = match error.root_cause() {
        Error::Interrupted => return PyKeyboardInterrupt::new_err(()),
        Error::NoSave(_) | Error::Store(StoreError::NotFound { .. }) => "NotFoundError",
        Error::Store(StoreError::Exists { .. }) => "ExistsError",
        Error::Damaged { .. }
        | Error::Store(StoreError::Short { .. } | StoreError::Escapes { .. }) => "DamagedError",
        Error::Store(_) => "StorageError",
        Error::Incomplete(_) => "IncompleteError",
        Error::Mismatch(_) | Error::UnknownCut(_) => "MismatchError",
        Error::Unsupported(_) | Error::Limit(_) => "UnsupportedError",
        Error::Invalid(_) => "OptionError",
        _ => "Error",
    };
    // A traceback puts the message on a terminal.
    let message = reslice_cli::printable_lines(&error.message().spelled(spell));
    let made = py
        .import("reslice._errors")
        .and_then(|module| module.call_method1(class, (message,)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}
