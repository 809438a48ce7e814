//! Reading pickled objects at a bounded cost. Nodes can be shared, so a small pickle may describe a huge tree.

use reslice_core::{Error, Result, Value};
use reslice_pickle::Peek;

/// The most attributes of an object that are searched. torch's largest here, the mesh, has about 15.
const FIELD_LIMIT: usize = 128;

/// An object's attribute, unless that is absent or `None`.
pub(crate) fn field(object: &Value, name: &str) -> Option<Value> {
    let state = object.state()?;
    let count = state
        .entry_count()
        .unwrap_or_else(|| (0..2).filter_map(|at| state.item(at)?.entry_count()).sum());
    if count > FIELD_LIMIT {
        return None;
    }
    object.attr(name).filter(|value| !value.is_none())
}

/// Several [`field`]s of a borrowed object.
#[inline(always)]
pub(crate) fn fields<'a, const N: usize>(
    object: Peek<'a>,
    names: [&str; N],
) -> [Option<Peek<'a>>; N] {
    object.attrs(names, FIELD_LIMIT)
}

/// How many more bytes may be spent on what is made of one file.
pub(crate) struct Budget<'a> {
    file: &'a str,
    left: u64,
}

impl<'a> Budget<'a> {
    /// What any file may take.
    const BASE: u64 = 64 << 20;
    /// What each byte of the file adds. Real files use under 10.
    const PER_BYTE: u64 = 64;

    pub(crate) fn new(file: &'a str, file_len: u64) -> Self {
        Self {
            file,
            left: file_len
                .saturating_mul(Self::PER_BYTE)
                .saturating_add(Self::BASE),
        }
    }

    pub(crate) fn spend(&mut self, bytes: usize) -> Result<()> {
        let left = self.left.checked_sub(bytes as u64);
        self.left = left.ok_or_else(|| self.exceeded())?;
        Ok(())
    }

    pub(crate) fn exceeded(&self) -> Error {
        Error::limit(format!(
            "{}: it describes far more than a file of its size can hold",
            self.file
        ))
    }

    /// A copy of a string.
    pub(crate) fn text(&mut self, text: &str) -> Result<String> {
        self.spend(size_of::<String>() + text.len())?;
        Ok(text.into())
    }

    /// The items of a list or tuple; none for anything else.
    pub(crate) fn items(&mut self, list: Option<Value>) -> Result<Vec<Value>> {
        let items = list.and_then(|list| list.items()).unwrap_or_default();
        self.spend(size_of_val(items.as_slice()))?;
        Ok(items)
    }

    /// The error for a part of the file that is not as it must be.
    pub(crate) fn damaged(&self, reason: impl std::fmt::Display) -> Error {
        Error::damaged(self.file, reason)
    }
}
