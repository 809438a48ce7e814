//! What a checkpoint holds, from its headers.

use std::collections::BTreeMap;

use reslice_core::{Entry, Location, Notes, Optional, Rank, Result, Role, State};
use reslice_discovery::Need;
use serde::Serialize;

use crate::Options;
use crate::code::names_in;
use crate::job::{Job, framework_of};

/// What the headers of a save say.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The save.
    pub path: String,
    /// Its format.
    pub format: &'static str,
    /// Its step, where it has one.
    pub step: Option<u64>,
    /// How many ranks wrote it.
    pub world_size: Option<Rank>,
    /// How it is cut, in a few words.
    pub layout: Option<String>,
    /// Bytes of whole tensors, by [role](TensorInfo::role). The optimizer counts even if it is not listed.
    pub bytes_by_role: BTreeMap<&'static str, u64>,
    /// The tensors asked for.
    pub tensors: Vec<TensorInfo>,
    /// The classes and functions of other modules than Python's own that its pickles name. Loading it imports them.
    pub classes: Vec<String>,
    /// What its pickles name that could run code. An output takes these only with [`Allow::Code`](crate::Allow::Code).
    pub code: Vec<String>,
    /// What the save lacks.
    pub problems: Vec<String>,
}

/// One whole tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name.
    pub name: String,
    /// torch's name for its dtype.
    pub dtype: &'static str,
    /// Its shape.
    pub shape: Vec<u64>,
    /// Its size.
    pub bytes: u64,
    /// `weight`, `buffer`, `optimizer` or `other`.
    pub role: &'static str,
    /// Why it cannot be read, if it cannot. Its dtype and shape may then be placeholders.
    pub unreadable: Option<String>,
}

/// Says what `source` holds, from headers alone.
pub fn inspect(source: &Location, options: &Options) -> Result<Inspection> {
    Job::run(options, &[source], |job| {
        let (save, checkpoint) = job.open(source, State::Model)?;
        let unlisted = if options.state.is_none() {
            job.peek(&save, State::Optimizer).ok()
        } else {
            None
        };
        let names = names_in(
            &save,
            unlisted
                .as_ref()
                .map_or(&checkpoint.extras, |more| &more.extras),
        )?;
        let mut bytes_by_role = BTreeMap::new();
        for entry in checkpoint
            .entries
            .iter()
            .chain(unlisted.iter().flat_map(|more| &more.entries))
        {
            let bytes: &mut u64 = bytes_by_role.entry(role_name(&entry.role)).or_default();
            *bytes = bytes.saturating_add(entry.tensor.byte_len());
        }
        let (framework, extras) = (framework_of(&save)?, checkpoint.extras);
        Ok(Inspection {
            path: save.path.to_string(),
            format: save.family,
            step: extras.step,
            world_size: match extras.world_size {
                None => framework.world_size(&save).optional()?.flatten(),
                known => known,
            },
            layout: extras.layout,
            bytes_by_role,
            tensors: checkpoint
                .entries
                .into_iter()
                .map(|entry| TensorInfo::of(entry, job.notes()))
                .collect(),
            classes: names.classes.into_iter().collect(),
            code: names.code.into_iter().collect(),
            problems: framework
                .check(&save, Need::Tensors(State::All))
                .iter()
                .map(|problem| job.notes().spell(problem))
                .collect(),
        })
    })
}

impl TensorInfo {
    fn of(
        Entry {
            name, tensor, role, ..
        }: Entry,
        notes: &Notes,
    ) -> Self {
        let (dtype, shape, bytes) = (
            tensor.dtype().name(),
            tensor.shape().to_vec(),
            tensor.byte_len(),
        );
        Self {
            name,
            dtype,
            shape,
            bytes,
            role: role_name(&role),
            unreadable: tensor.refusal().map(|why| notes.spell(why)),
        }
    }
}

fn role_name(role: &Role) -> &'static str {
    match role {
        Role::Weight => "weight",
        Role::Buffer => "buffer",
        role if role.is_optimizer() => "optimizer",
        _ => "other",
    }
}
