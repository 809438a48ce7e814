//! Keeps code out of the pickles of an output, and lists what the pickles of a save name.

use std::collections::HashSet;

use reslice_core::{Allow, DType, Error, Extras, Location, OutputFile, Result, Segment, Value};
use reslice_discovery::Save;
use reslice_pickle::Audit;
use reslice_plan::{Plan, in_parallel};
use reslice_torch_zip::{audit_bytes, audit_file, audit_output};

use crate::job::Job;
use crate::privacy::files_of;

/// How many names an error lists.
const SHOWN: usize = 5;
/// Far above the few kilobytes of FP8 scales that a layer's extra state holds.
const EXTRA_STATE_BYTES: u64 = 16 << 20;

impl Job<'_> {
    /// Refuses files whose pickles would run code when they are loaded. People take a converted file for a clean one.
    pub(crate) fn refuse_code(&self, plan: &Plan) -> Result<()> {
        let files: Vec<_> = plan.files.iter().map(|planned| &planned.file).collect();
        let mut reported = HashSet::new();
        for (file, code) in files
            .iter()
            .zip(in_parallel(&files, |file| self.code_in(file)))
        {
            let code = code?;
            if code.is_empty() || !reported.insert(code.clone()) {
                continue;
            }
            let more = if code.len() > SHOWN {
                format!(" and {} more", code.len() - SHOWN)
            } else {
                String::new()
            };
            let names = code[..code.len().min(SHOWN)].join(", ");
            let file = if file.path.is_empty() {
                "the output"
            } else {
                &file.path
            };
            let fault =
                format!("loading {file} could run code: its pickle would name {names}{more}");
            self.notes()
                .refuse(Allow::Code, Error::unsupported(fault))?;
        }
        Ok(())
    }

    fn code_in(&self, file: &OutputFile) -> Result<Vec<String>> {
        let mut audit = audit_output(file)?;
        for segment in &file.segments {
            // Transformer Engine 2 keeps a pickle in a tensor of bytes (`get_extra_state` in module/base.py).
            if let Segment::Tensor { name, tensor } = segment
                && name.contains("_extra_state")
                && tensor.dtype() == DType::U8
                && tensor.byte_len() <= EXTRA_STATE_BYTES
            {
                let mut bytes = vec![0; tensor.byte_len() as usize];
                self.executor
                    .read_into(tensor, &mut bytes)
                    .map_err(|error| error.in_tensor(name))?;
                audit.merge(audit_bytes(&bytes));
            }
        }
        Ok(audit.code.into_iter().collect())
    }
}

/// What the pickles of `save` name, apart from torch's own means to rebuild tensors.
///
/// Of files whose names differ only in numbers, as those of ranks do, one is read. A file that cannot be read is left out.
pub(crate) fn names_in(save: &Save, extras: &Extras) -> Result<Audit> {
    let mut files = files_of(save)?;
    files.extend(extras.side_files.iter().map(|file| file.location.clone()));
    let mut kinds = HashSet::new();
    files.retain(|file| {
        kinds.insert(
            file.name()
                .replace(|letter: char| letter.is_ascii_digit(), ""),
        )
    });
    // DCP's data files are many archives end to end. Its values are among the extras.
    files.retain(|file| {
        ![".distcp", ".safetensors"]
            .iter()
            .any(|extension| file.name().ends_with(extension))
    });

    let mut audit = Audit::default();
    let read = |file: &Location| audit_file(&file.name(), &file.open().ok()?).ok();
    in_parallel(&files, read)
        .into_iter()
        .flatten()
        .for_each(|found| audit.merge(found));

    let values = Value::list(extras.entries.iter().map(|(_, value)| value.clone()));
    let without_tensors =
        &mut |value: &Value| (value.kind() == reslice_pickle::Kind::Opaque).then(Value::none);
    if let Ok(pickle) = reslice_pickle::write(&values, without_tensors) {
        audit.merge(audit_bytes(&pickle));
    }
    audit.classes.retain(|name| !is_of_tensors(name));
    Ok(audit)
}

fn is_of_tensors(name: &str) -> bool {
    let module = name.rsplit_once('.').map_or("", |(module, _)| module);
    matches!(
        module,
        "torch" | "torch._tensor" | "torch._utils" | "torch.serialization" | "torch.storage"
    ) || module.starts_with("torch.distributed.")
}
