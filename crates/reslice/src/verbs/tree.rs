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

use std::collections::HashSet;

use reslice_core::{Checkpoint, Entry, Error, Location, Output, Result, Role, Value};
pub use reslice_pickle::{CallForm, Identity, Kind};
use reslice_torch_zip::{Archive, named_tensors};
pub use reslice_torch_zip::{tensor_of, tensor_value};

use super::convert::write_checkpoint;
use crate::commit::Target;
use crate::output::{Format, OutputPlan, Verb, format_by_extension};
use crate::request::WriteRequest;
use crate::{Options, Report};

/// All that the `torch.save` file holds, as inert data. [`tensor_of`] tells which nodes are tensors.
pub fn open(file: &Location) -> Result<Value> {
    Ok(Archive::open(file.open()?)?.root())
}

/// Writes `root` in the format `options.to`, or else in the one that `target`'s name implies.
///
/// A torch file takes any value. Other formats take nested mappings of tensors, and join their keys with dots.
pub fn write(root: &Value, target: &Location, options: &Options) -> Result<Report> {
    let request = WriteRequest::in_memory(options)?;
    let format = match request.format {
        Some(format) => format.writer.name,
        None => format_by_extension(target, None),
    };
    let tensors = named_tensors(root)?;
    // Lightning's file is a torch file, in which a bare state dict gets a wrapper.
    if format == "torch" || (format == "lightning" && !is_state_dict(root)) {
        let output = Output::single(reslice_torch_zip::describe(root)?);
        let writer = Format::named("torch", Verb::Convert)?.writer;
        let planned = OutputPlan::new(output, writer, tensors.len());
        return request.runtime.run(&[target], |context| {
            Target::new(target, context, &request).write(planned)
        });
    }
    if let Some(what) = first_non_tensor(root) {
        return Err(Error::unsupported(format!(
            "{target}: the format {format} takes only named tensors, and {what} is not one; a .pt file takes plain data too"
        )));
    }
    let mut checkpoint = Checkpoint::default();
    for named in tensors {
        let mut entry = Entry::new(named.name(), named.tensor, Role::Weight);
        if named.path.len() > 1 {
            entry.path = Some(named.path);
        }
        checkpoint.entries.push(entry);
    }
    write_checkpoint(&request, checkpoint, target)
}

/// Whether `root` is a mapping of tensors, with no nesting.
fn is_state_dict(root: &Value) -> bool {
    let Some(entries) = root.entries() else {
        return false;
    };
    entries.iter().all(|(_, value)| tensor_of(value).is_some())
}

/// Words for a leaf that is no tensor under a key, if there is one.
fn first_non_tensor(root: &Value) -> Option<String> {
    if !root.is_mapping() {
        return Some("a value without a name".into());
    }
    let mut pending = vec![(Value::none(), root.clone())];
    let mut seen = HashSet::new();
    while let Some((key, value)) = pending.pop() {
        if tensor_of(&value).is_some() || !seen.insert(value.identity()) {
            continue;
        }
        if let Some(entries) = value.entries() {
            pending.extend(entries);
        } else if let Some(items) = value.items() {
            pending.extend(items.into_iter().map(|item| (key.clone(), item)));
        } else {
            return Some(format!("the value under {key:?}"));
        }
    }
    None
}
