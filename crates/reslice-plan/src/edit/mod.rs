//! Edits of a checkpoint's tensors. They compose operator stacks, and read nothing.
//!
//! An edit of a weight applies to its optimizer state too, and tied tensors that an edit treats alike stay tied.
//!
//! ```
//! use reslice_core::{Checkpoint, DType, Entry, Notes, Role, Tensor};
//! use reslice_plan::edit;
//!
//! let tensor = Tensor::zeros(DType::F32, vec![2, 3])?;
//! let entries = vec![Entry::new("net.w", tensor.clone(), Role::Weight), Entry::state("net.w", "exp_avg", tensor)];
//! let mut checkpoint = Checkpoint { entries, ..Checkpoint::default() };
//! edit::strip_prefix(&mut checkpoint, "net.", &Notes::default());
//! assert_eq!(checkpoint.entries[1].name, "optimizer.w.exp_avg");
//! # Ok::<(), reslice_core::Error>(())
//! ```

mod by_rules;
mod dtype;
mod groups;
mod like;
mod names;
mod naming;
mod regroup;
mod select;
pub mod shapes;
mod unmatched;
mod vocabulary;

use std::collections::HashMap;

use reslice_core::{Entry, Result, Role, Tensor};

pub use by_rules::apply_rules;
pub use dtype::{cast, cast_working_copies, is_narrow_float, is_quantized};
pub use like::{Fit, fit};
pub use names::{
    NameMap, Substitution, drop_wrappers, rename_with, strip_prefix, without_wrappers,
};
pub use regroup::{Joined, divide_each, join_each};
pub use select::{Globs, leave_out, select};
pub(crate) use unmatched::Unmatched;
pub use unmatched::nearest;
pub use vocabulary::{crop_vocabulary, has_token_rows};

/// What edits did beyond renaming and casting, so that a writer can tell what the user asked for from a fault.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Changes {
    /// The tensors that patterns and rules left out, by the names that they had then.
    pub left_out: Vec<String>,
    /// The tensors that an edit made or gave another shape, and those that a template has no place for.
    pub reshaped: Vec<String>,
    /// Whether the output layer turned out to have values of its own, though the config ties it to the embedding.
    pub unties_head: bool,
}

/// The name by which edits know an entry: its own, or for optimizer state its parameter's.
pub fn subject(entry: &Entry) -> &str {
    match &entry.role {
        Role::State { of, .. } => of,
        _ => &entry.name,
    }
}

/// What `entry` becomes when its [`subject`] gets another name, and it another tensor.
pub fn derived(entry: &Entry, subject: &str, tensor: Tensor) -> Entry {
    let mut result = match &entry.role {
        Role::State { of, key } => {
            let mut state = Entry::state(subject, key, tensor);
            // A family may name its state otherwise, as in MindSpore's `moment1.OF`.
            if let Some((before, after)) =
                around(&entry.name, of).filter(|_| !is_usual_name(&entry.name, of, key))
            {
                state.name = format!("{before}{subject}{after}");
            }
            state
        }
        role => Entry::new(subject, tensor, role.clone()),
    };
    result.prefix = entry.prefix.clone();
    result.parameter = entry.parameter;
    result
}

fn is_usual_name(name: &str, of: &str, key: &str) -> bool {
    let rest = name
        .strip_prefix("optimizer.")
        .and_then(|rest| rest.strip_prefix(of));
    rest.and_then(|rest| rest.strip_prefix('.')) == Some(key)
}

/// What stands before and after `part` in `name`, between dots if it can: `a` is also a letter of `exp_avg`.
fn around<'a>(name: &'a str, part: &str) -> Option<(&'a str, &'a str)> {
    let is_between_dots = |(before, after): &(&str, &str)| {
        (before.is_empty() || before.ends_with('.')) && (after.is_empty() || after.starts_with('.'))
    };
    let mut places = name
        .rmatch_indices(part)
        .map(|(at, _)| (&name[..at], &name[at + part.len()..]));
    places
        .find(is_between_dots)
        .or_else(|| name.rsplit_once(part))
}

/// Whether it is one number for a whole parameter, such as Adam's `step`, which no change of shape concerns.
pub fn is_scalar_state(entry: &Entry) -> bool {
    matches!(&entry.role, Role::State { key, .. }
        if entry.tensor.ndim() == 0 || (key == "step" && entry.tensor.element_count() == 1))
}

/// Fails if the tensor is refused. Such a tensor's shape may be a stand-in, so ask this before going by a shape.
pub fn check_readable(entry: &Entry) -> Result<()> {
    entry
        .tensor
        .refusal()
        .map_or(Ok(()), |why| Err(why.clone().in_tensor(&entry.name)))
}

/// The results of one edit by its inputs, so that tied inputs give tied results.
pub struct Ties<T>(HashMap<Vec<usize>, (Vec<Tensor>, T)>);

impl<T> Default for Ties<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Clone> Ties<T> {
    /// The result of `edit`, or the earlier one if these very `inputs` have been edited before.
    pub fn once(&mut self, inputs: &[Tensor], edit: impl FnOnce() -> Result<T>) -> Result<T> {
        let key: Vec<usize> = inputs.iter().map(Tensor::identity).collect();
        if let Some((_, result)) = self.0.get(&key) {
            return Ok(result.clone());
        }
        let result = edit()?;
        // The inputs are kept, since an identity holds only while its tensor lives.
        self.0.insert(key, (inputs.to_vec(), result.clone()));
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_not_found_within_the_key_of_its_state() {
        assert_eq!(around("state.a.exp_avg", "a"), Some(("state.", ".exp_avg")));
        assert_eq!(around("adam_m.m", "m"), Some(("adam_m.", "")));
    }
}
