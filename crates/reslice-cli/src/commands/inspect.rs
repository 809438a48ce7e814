//! `inspect`.

use std::collections::HashSet;

use clap::Args;
use reslice::{Inspection, Location, Options, Result};

use super::Answer;
use crate::flags::{Reading, place};
use crate::table::{bytes, or_dash, table};
use crate::terminal::Terminal;

/// Its header describes also the tensors that cannot be read.
const GGUF: &str = "gguf";

#[derive(Args, Debug)]
pub(crate) struct Inspect {
    /// A file, a save, or a run's root
    #[arg(value_parser = place())]
    src: Location,
    #[command(flatten)]
    reading: Reading,
}

impl Inspect {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.reading.set(&mut options);
        let inspection = reslice::inspect(&self.src, &options)?;
        terminal.result(&inspection, || text(&inspection))?;
        let mut reasons = HashSet::new();
        for tensor in &inspection.tensors {
            // Nearly all tensors of a quantised GGUF have one of two or three reasons.
            if let Some(why) = &tensor.unreadable
                && (reasons.insert(why) || inspection.format != GGUF)
            {
                terminal.warn(format_args!("tensor {}: {why}", tensor.name));
            }
        }
        for problem in &inspection.problems {
            terminal.warn(problem);
        }
        Ok(Answer::Yes)
    }
}

fn text(inspection: &Inspection) -> Vec<String> {
    let sizes: Vec<_> = inspection
        .bytes_by_role
        .iter()
        .rev()
        .map(|(role, &count)| format!("{role} {}", bytes(count)))
        .collect();
    let mut lines = vec![
        format!("save        {}", inspection.path),
        format!("format      {}", inspection.format),
        format!("step        {}", or_dash(inspection.step)),
        format!("world size  {}", or_dash(inspection.world_size)),
        format!("layout      {}", or_dash(inspection.layout.as_ref())),
        format!("bytes       {}", sizes.join(", ")),
    ];
    if !inspection.ema.is_empty() {
        let keys = inspection.ema.join(", ");
        lines.push(format!("average     {keys} (take it with --ema)"));
    }
    for (label, names) in [("classes", &inspection.classes), ("code", &inspection.code)] {
        for (index, name) in names.iter().enumerate() {
            lines.push(format!("{:<12}{name}", if index == 0 { label } else { "" }));
        }
    }
    lines.push(String::new());
    let rows = inspection.tensors.iter().map(|tensor| {
        let facts = [
            tensor.dtype.into(),
            format!("{:?}", tensor.shape),
            bytes(tensor.bytes),
        ];
        let [dtype, shape, size] = facts.map(|fact| {
            if tensor.unreadable.is_some() && inspection.format != GGUF {
                "?".into()
            } else {
                fact
            }
        });
        [tensor.name.clone(), dtype, shape, size, tensor.role.into()]
    });
    lines.extend(table(["tensor", "dtype", "shape", "bytes>", "role"], rows));
    lines
}
