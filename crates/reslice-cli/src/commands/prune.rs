//! `prune`.

use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::Args;
use reslice::{Fate, Location, Options, Pruned, PrunedSave, Result};

use super::Answer;
use crate::flags::place;
use crate::table::{bytes, counted, or_dash, table};
use crate::terminal::Terminal;

#[derive(Args, Debug)]
pub(crate) struct Prune {
    /// A run's root
    #[arg(value_parser = place())]
    root: Location,
    /// Keep the N newest complete saves
    #[arg(long, value_name = "N")]
    keep_last: usize,
    /// Also keep the steps that are multiples of K
    #[arg(long, value_name = "K")]
    keep_every: Option<NonZeroU64>,
    /// Also keep the best save by a metric that the trainer records
    ///
    /// METRIC:min or METRIC:max says whether less or more is better.
    #[arg(long, value_name = "METRIC")]
    keep_best: Option<String>,
    /// Keep the weights of the other saves, and delete only their optimizer state
    #[arg(long)]
    strip_optimizer: bool,
    /// Do it. Without this, nothing is changed
    #[arg(long)]
    yes: bool,
    /// A save is complete only if something in it matches (repeatable)
    #[arg(long, value_name = "GLOB")]
    require: Vec<String>,
    /// Only the saves whose file names end in TEXT (MindSpore, ColossalAI)
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    suffix: Option<String>,
    /// The saves' MindSpore strategy: a file, or a folder of them
    #[arg(long, value_name = "PATH")]
    strategy: Option<PathBuf>,
}

impl Prune {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        options.keep_last = Some(self.keep_last);
        options.keep_every = self.keep_every;
        options.keep_best = self.keep_best;
        options.strip_optimizer = self.strip_optimizer;
        options.yes = self.yes;
        options.require = self.require;
        options.suffix = self.suffix;
        options.strategy = self.strategy;
        let pruned = reslice::prune(&self.root, &options)?;
        terminal.result(&pruned, || {
            let heads = ["save", "step>", "size>", "fate", "freed>", "why"];
            let mut lines = table(heads, pruned.saves.iter().map(row));
            lines.push(summary(&pruned));
            lines
        })?;
        Ok(Answer::Yes)
    }
}

fn row(save: &PrunedSave) -> [String; 6] {
    let fate = match save.fate {
        Fate::Delete => "delete",
        Fate::Strip => "strip",
        _ => "keep",
    };
    let left = match save.left.as_slice() {
        [] => String::new(),
        [only] => format!("; {only} stays"),
        [first, rest @ ..] => format!("; {first} and {} stay", counted(rest.len(), "other file")),
    };
    [
        save.tag.clone(),
        or_dash(save.step),
        bytes(save.bytes),
        fate.into(),
        or_dash((save.fate != Fate::Keep).then(|| bytes(save.bytes_freed))),
        format!("{}{left}", save.reason),
    ]
}

fn summary(pruned: &Pruned) -> String {
    let freed = bytes(pruned.bytes_freed);
    if pruned.saves.iter().all(|save| save.fate == Fate::Keep) {
        "nothing to prune".into()
    } else if pruned.applied {
        format!("freed {freed}")
    } else {
        format!("would free {freed}; nothing is changed without --yes")
    }
}
