//! Tensors and plain data in one nested value, as `torch.save` keeps them.
//!
//! ```
//! use reslice::{DType, Location, Options, Tensor, Value, tree};
//!
//! let folder = tempfile::tempdir()?;
//! let file = Location::local(folder.path().join("state.pt"));
//! let bias = tree::tensor_value(Tensor::zeros(DType::F32, vec![3])?);
//! tree::write(&Value::dict([("epoch", 7.into()), ("bias", bias)]), &file, &Options::default())?;
//! assert_eq!(tree::open(&file)?.get("epoch"), Some(7.into()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use reslice_core::{Checkpoint, Entry, Error, Location, Output, Result, Role, Value};
pub use reslice_pickle::{CallForm, Identity, Kind};
use reslice_torch_zip::{Archive, named_tensors};
pub use reslice_torch_zip::{tensor_of, tensor_value};

use crate::describe::{Described, format_by_name};
use crate::job::Job;
use crate::{Options, Report};

/// All that the `torch.save` file holds, as inert data. [`tensor_of`] tells which nodes are tensors.
pub fn open(file: &Location) -> Result<Value> {
    Ok(Archive::open(file.open()?)?.root())
}

/// Writes `root` in the format `options.to`, or else in the one that `target`'s name implies.
///
/// A torch file takes any value. Other formats take nested mappings of tensors, and join their keys with dots.
pub fn write(root: &Value, target: &Location, options: &Options) -> Result<Report> {
    let (format, tensors) = (
        options
            .to
            .as_deref()
            .unwrap_or(format_by_name(Some(target), "")),
        named_tensors(root)?,
    );
    // Lightning's file is a torch file, in which a bare state dict gets a wrapper.
    let is_flat = || {
        root.entries()
            .is_some_and(|entries| entries.iter().all(|(_, it)| tensor_of(it).is_some()))
    };
    if format == "torch" || (format == "lightning" && !is_flat()) {
        let output = Output::single(reslice_torch_zip::describe(root)?);
        let described = Described {
            output,
            format: "torch",
            saves: Vec::new(),
            step: None,
            tensors: tensors.len(),
        };
        return Job::run(options, &[target], |job| job.deliver(described, target));
    }
    if let Some(what) = first_non_tensor(root) {
        return Err(Error::unsupported(format!(
            "{target}: the format {format} takes only named tensors, and {what} is none; a .pt file takes plain data too"
        )));
    }
    let entries = tensors.into_iter().map(|named| {
        let mut entry = Entry::new(named.name(), named.tensor, Role::Weight);
        entry.path = (named.path.len() > 1).then_some(named.path);
        entry
    });
    crate::write(
        Checkpoint {
            entries: entries.collect(),
            ..Checkpoint::default()
        },
        target,
        options,
    )
}

/// Words for a leaf that is no tensor under a key, if there is one.
fn first_non_tensor(root: &Value) -> Option<String> {
    if !root.is_mapping() {
        return Some("a value without a name".into());
    }
    let (mut pending, mut seen) = (
        vec![(Value::none(), root.clone())],
        std::collections::HashSet::new(),
    );
    while let Some((key, value)) = pending.pop() {
        if tensor_of(&value).is_some() || !seen.insert(value.identity()) {
            continue;
        }
        let items = || {
            Some(
                value
                    .items()?
                    .into_iter()
                    .map(|item| (key.clone(), item))
                    .collect(),
            )
        };
        match value.entries().or_else(items) {
            Some(children) => pending.extend(children),
            None => return Some(format!("the value under {key:?}")),
        }
    }
    None
}
