//! Keeps code out of the pickles of an output.

use std::collections::HashSet;

use reslice_core::{Allow, DType, Error, OutputFile, Result};
use reslice_plan::{Plan, in_parallel};
use reslice_torch_zip::{audit_bytes, audit_output};

use crate::context::Context;

/// How many names an error lists.
const SHOWN: usize = 5;
/// Far above the few kilobytes of FP8 scales that a layer's extra state holds.
const EXTRA_STATE_BYTES: u64 = 16 << 20;

/// Refuses files whose pickles would run code when they are loaded. People take a converted file for a clean one.
pub(super) fn refuse_code(context: &Context, plan: &Plan) -> Result<()> {
    let files: Vec<_> = plan.files.iter().map(|planned| &planned.file).collect();
    let found = in_parallel(&files, |file| code_in(context, file));
    let mut reported = HashSet::new();
    for (file, code) in files.iter().zip(found) {
        let code = code?;
        if code.is_empty() || !reported.insert(code.clone()) {
            continue;
        }
        let mut names = code[..code.len().min(SHOWN)].join(", ");
        if code.len() > SHOWN {
            names += &format!(" and {} more", code.len() - SHOWN);
        }
        let file = if file.path.is_empty() {
            "the output"
        } else {
            &file.path
        };
        let fault = format!("loading {file} could run code: its pickle would name {names}");
        context
            .notes
            .refuse(Allow::Code, Error::unsupported(fault))?;
    }
    Ok(())
}

fn code_in(context: &Context, file: &OutputFile) -> Result<Vec<String>> {
    let mut audit = audit_output(file)?;
    for segment in &file.segments {
        // Transformer Engine 2 keeps a pickle in a tensor of bytes (`get_extra_state` in module/base.py).
        if let Some(name) = segment.name()
            && name.contains("_extra_state")
            && let Some(tensor) = segment.elements()?
            && tensor.dtype() == DType::U8
            && tensor.byte_len() <= EXTRA_STATE_BYTES
        {
            let mut bytes = vec![0; tensor.byte_len() as usize];
            context
                .executor
                .read_into(&tensor, &mut bytes)
                .map_err(|error| error.in_tensor(name))?;
            audit.merge(audit_bytes(&bytes));
        }
    }
    Ok(audit.code.into_iter().collect())
}
