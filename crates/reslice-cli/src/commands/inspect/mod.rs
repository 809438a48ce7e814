//! `inspect`.

mod summary;

use std::collections::HashSet;

use clap::Args;
use reslice::{Inspection, Location, Options, Result, TensorInfo};

use super::Answer;
use crate::flags::{Reading, place};
use crate::table::{bytes, or_dash, table};
use crate::terminal::Terminal;
use crate::view::{View, ViewFlags, fact};

/// Its header describes also the tensors that cannot be read.
const GGUF: &str = "gguf";
const HEADS: [&str; 5] = ["tensor", "dtype", "shape", "bytes>", "role"];
/// On a screen, more warnings of tensors that cannot be read would push the summary off it.
const WARNINGS_SHOWN: usize = 3;

#[derive(Args, Debug)]
pub(crate) struct Inspect {
    /// A file, a save, or a run's root
    #[arg(value_parser = place())]
    src: Location,
    #[command(flatten)]
    view: ViewFlags,
    #[command(flatten)]
    reading: Reading,
}

impl Inspect {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.reading.set(&mut options);
        let inspection = reslice::inspect(&self.src, &options)?;
        let view = self.view.view();
        terminal.result(&inspection, || match view {
            View::Full => text(&inspection),
            _ => summary::text(&inspection, view),
        })?;
        warn_of_unreadable(terminal, &inspection, view);
        for problem in &inspection.problems {
            terminal.warn(problem);
        }
        Ok(Answer::Yes)
    }
}

fn warn_of_unreadable(terminal: &Terminal, inspection: &Inspection, view: View) {
    let mut reasons = HashSet::new();
    let mut warnings = Vec::new();
    for tensor in &inspection.tensors {
        // Nearly all tensors of a quantized GGUF have one of two or three reasons.
        if let Some(why) = &tensor.unreadable
            && (reasons.insert(why) || inspection.format != GGUF)
        {
            warnings.push(format!("tensor {}: {why}", tensor.name));
        }
    }
    if matches!(view, View::Screen(_)) && warnings.len() > WARNINGS_SHOWN + 1 {
        let more = warnings.split_off(WARNINGS_SHOWN).len();
        warnings.push(format!("and {more} more like these; --full shows them"));
    }
    warnings.iter().for_each(|warning| terminal.warn(warning));
}

/// Scripts parse these lines, so new facts go in the summary and in the JSON.
fn text(inspection: &Inspection) -> Vec<String> {
    let mut lines = vec![
        fact("save", &inspection.path),
        fact("format", inspection.format),
        fact("step", or_dash(inspection.step)),
        fact("world size", or_dash(inspection.world_size)),
        fact("layout", or_dash(inspection.layout.as_ref())),
        fact("bytes", sizes(inspection)),
    ];
    lines.extend(average(inspection).map(|keys| fact("average", keys)));
    for (label, names) in [("classes", &inspection.classes), ("code", &inspection.code)] {
        for (index, name) in names.iter().enumerate() {
            lines.push(fact(if index == 0 { label } else { "" }, name));
        }
    }
    lines.push(String::new());
    let row = |tensor: &TensorInfo| cells(inspection, tensor.name.clone(), tensor, tensor.bytes);
    lines.extend(table(HEADS, inspection.tensors.iter().map(row)));
    lines
}

fn sizes(inspection: &Inspection) -> String {
    let sizes: Vec<_> = inspection
        .bytes_by_role
        .iter()
        .rev()
        .map(|(role, &count)| format!("{role} {}", bytes(count)))
        .collect();
    sizes.join(", ")
}

fn average(inspection: &Inspection) -> Option<String> {
    let keys = inspection.ema.join(", ");
    (!inspection.ema.is_empty()).then(|| format!("{keys} (take it with --ema)"))
}

/// The row `name`, for tensors like `tensor` that have `size` bytes in all.
fn cells(inspection: &Inspection, name: String, tensor: &TensorInfo, size: u64) -> [String; 5] {
    let facts = [
        tensor.dtype.into(),
        format!("{:?}", tensor.shape),
        bytes(size),
    ];
    let [dtype, shape, size] = facts.map(|fact| {
        if tensor.unreadable.is_some() && inspection.format != GGUF {
            "?".into()
        } else {
            fact
        }
    });
    [name, dtype, shape, size, tensor.role.into()]
}
