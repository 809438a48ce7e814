//! `latest`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use reslice::{Error, Location, Options, Rank, Result, SaveInfo};
use serde_json::json;

use super::Answer;
use crate::flags::{WhichSave, place, spell};
use crate::table::{bytes, or_dash, table};
use crate::terminal::{Terminal, printable};

#[derive(Args, Debug)]
pub(crate) struct Latest {
    /// A run's root
    #[arg(value_parser = place())]
    root: Location,
    /// List every save, and what is wrong with it
    #[arg(long, conflicts_with_all = ["print", "rank", "step", "tag", "finite"])]
    all: bool,
    /// What to print of the save
    #[arg(long, value_enum, default_value_t = Field::Path)]
    print: Field,
    /// Print this rank's file, where each rank loads one of its own
    #[arg(long, value_name = "R")]
    rank: Option<Rank>,
    /// Count a save as complete only if a path in it matches (repeatable)
    #[arg(long, value_name = "GLOB")]
    require: Vec<String>,
    /// Believe the tracker about a folder in a format that reslice cannot read
    #[arg(long)]
    trust_tracker: bool,
    /// Skip saves whose weights hold a NaN or an infinity; reads the weights
    #[arg(long)]
    finite: bool,
    /// With --finite: tensors that may hold anything; `*` crosses dots (repeatable)
    #[arg(long, value_name = "GLOB", requires = "finite")]
    exclude: Vec<String>,
    /// With --finite: the rules that say how ColossalAI's ranks are cut
    #[arg(long, value_name = "FILE", requires = "finite")]
    rules: Option<PathBuf>,
    #[command(flatten)]
    save: WhichSave,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Field {
    /// The save's folder, or its lowest rank's file
    Path,
    /// The folder that holds the save and its tracker
    Root,
    /// Its step
    Step,
    /// Its name within the root
    Tag,
}

impl Latest {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        self.save.set(&mut options);
        options.rank = self.rank;
        options.require = self.require;
        options.trust_tracker = self.trust_tracker;
        options.finite = self.finite;
        options.exclude = self.exclude;
        options.rules = self.rules;
        let shown = if self.all {
            list(terminal, &self.root, &options)
        } else {
            one(terminal, &self.root, self.print, &options)
        };
        match shown {
            Err(fresh @ Error::NoSave(_)) => {
                terminal.warn(fresh.message().spelled(spell));
                let nothing = if self.all { json!([]) } else { json!(null) };
                terminal.result(&nothing, Vec::new)?;
                Ok(Answer::No)
            }
            shown => shown.map(|()| Answer::Yes),
        }
    }
}

fn one(terminal: &Terminal, root: &Location, field: Field, options: &Options) -> Result<()> {
    let latest = reslice::latest(root, options)?;
    let text = match field {
        Field::Path => latest.path.clone(),
        Field::Root => latest.root.clone(),
        Field::Tag => latest.tag.clone(),
        Field::Step => latest
            .step
            .ok_or_else(|| Error::invalid(format!("{} records no step", latest.path)))?
            .to_string(),
    };
    if text != printable(&text)
        || (root.path().to_str().is_none() && text.contains(char::REPLACEMENT_CHARACTER))
    {
        return Err(Error::invalid(format!(
            "{text} cannot be printed as it is; give a link to it that has a plain name"
        )));
    }
    terminal.result(&latest, || vec![text])
}

fn list(terminal: &Terminal, root: &Location, options: &Options) -> Result<()> {
    let saves = reslice::saves(root, options)?;
    let row = |save: &SaveInfo| {
        let condition = if save.complete {
            "complete".into()
        } else {
            save.problems.join("; ")
        };
        let tag = format!(
            "{}{}",
            save.tag,
            if save.tracked { " (tracked)" } else { "" }
        );
        [
            tag,
            or_dash(save.step),
            bytes(save.bytes),
            or_dash(save.world_size),
            condition,
        ]
    };
    terminal.result(&saves, || {
        table(
            ["save", "step>", "size>", "world size>", "condition"],
            saves.iter().map(row),
        )
    })?;
    if saves.iter().any(|save| save.complete) {
        Ok(())
    } else {
        Err(Error::incomplete(format!("{root} has no complete save")))
    }
}
