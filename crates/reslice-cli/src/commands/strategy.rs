//! `strategy`.

use std::collections::HashMap;

use clap::{Args, Subcommand, value_parser};
use reslice::strategy::{self, Layout, Parallelism, Rows};
use reslice::{Error, Location, Options, Rank, Result};
use serde::Serialize;

use super::Answer;
use crate::flags::{Reading, place};
use crate::table::{counted, rank_runs};
use crate::terminal::Terminal;

/// The most rows, and the most columns, that a picture has.
const SHOWN_BLOCKS: u64 = 8;
/// The most replicas that a picture names, unless they follow each other.
const SHOWN_RANKS: usize = 4;

#[derive(Subcommand, Debug)]
pub(crate) enum Strategy {
    /// Show how each tensor is cut, and which ranks hold each block
    #[command(after_help = "Example:
  reslice strategy show src.ckpt layers.0.wq.weight")]
    Show(Show),
    /// Merge the strategy files of a pipeline's ranks into one
    #[command(after_help = "Example:
  reslice strategy merge output/strategy/ merged.ckpt")]
    Merge(Merge),
    /// Write the strategy that cuts a checkpoint as a rules file says
    #[command(after_help = "Example:
  reslice strategy make model.safetensors tp4pp2.ckpt --rules llama.toml --tp 4 --pp 2")]
    Make(Box<Make>),
}

#[derive(Args, Debug)]
pub(crate) struct Show {
    /// A strategy file, or a folder with one for each rank
    #[arg(value_parser = place())]
    file: Location,
    /// Only these tensors
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

#[derive(Args, Debug)]
pub(crate) struct Merge {
    /// The folder with each rank's strategy file
    #[arg(value_parser = place())]
    folder: Location,
    #[command(flatten)]
    out: Out,
}

#[derive(Args, Debug)]
pub(crate) struct Make {
    /// The checkpoint whose tensors are to be cut
    #[arg(value_parser = place())]
    src: Location,
    #[command(flatten)]
    out: Out,
    /// The number of ranks that cut each tensor, by the [[split]] rules
    #[arg(long, value_name = "T", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    tp: Rank,
    /// The number of pipeline stages, filled by the [[layers]] rules
    #[arg(long, value_name = "P", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pp: u32,
    /// The number of data-parallel replicas
    #[arg(long, value_name = "D", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    dp: Rank,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Args, Debug)]
struct Out {
    /// The file to write: JSON if it ends in .json, else protobuf
    #[arg(value_parser = place())]
    out: Location,
    /// Replace an earlier strategy at OUT
    #[arg(long)]
    force: bool,
}

impl Strategy {
    pub(crate) fn run(self, terminal: &Terminal, mut options: Options) -> Result<Answer> {
        let (written, out) = match self {
            Self::Show(show) => return show.run(terminal),
            Self::Merge(Merge {
                folder,
                out: Out { out, force },
            }) => {
                options.force = force;
                (strategy::merge(&folder, &out, &options)?, out)
            }
            Self::Make(make) => {
                let Make {
                    src,
                    out: Out { out, force },
                    tp,
                    pp,
                    dp,
                    reading,
                } = *make;
                reading.set(&mut options);
                options.force = force;
                (
                    strategy::make(&src, &out, Parallelism::new(dp, tp, pp), &options)?,
                    out,
                )
            }
        };
        terminal.status(format_args!("wrote {out}: {}", headline(&written)));
        terminal
            .result(&Shown::of(&written, &[]), Vec::new)
            .map(|()| Answer::Yes)
    }
}

impl Show {
    fn run(self, terminal: &Terminal) -> Result<Answer> {
        let strategy = strategy::open(&self.file)?;
        if let Some(name) = self.names.iter().find(|name| strategy.get(name).is_none()) {
            let near = reslice::nearest(
                name,
                strategy.tensors().iter().map(|listed| listed.name.as_str()),
            );
            let hint = near.map_or(", so every rank holds it whole".into(), |near| {
                format!("; did you mean {near}?")
            });
            return Err(Error::invalid(format!(
                "{} does not list {name}{hint}",
                self.file
            )));
        }
        let shown = Shown::of(&strategy, &self.names);
        terminal
            .result(&shown, || {
                [headline(&strategy)]
                    .into_iter()
                    .chain(shown.lines())
                    .collect()
            })
            .map(|()| Answer::Yes)
    }
}

fn headline(strategy: &strategy::Strategy) -> String {
    format!(
        "{}, {}",
        strategy::summary(strategy),
        counted(strategy.tensors().len(), "tensor")
    )
}

#[derive(Serialize)]
struct Shown<'a> {
    world_size: Rank,
    ranks_per_stage: Rank,
    stages: Vec<u32>,
    /// A tensor comes once for each stage that holds it.
    tensors: Vec<Placed<'a>>,
}

#[derive(Serialize)]
struct Placed<'a> {
    name: &'a str,
    stage: u32,
    shape: Option<&'a [u64]>,
    device_matrix: &'a [Rank],
    tensor_map: &'a [Vec<usize>],
    optimizer_shards: Rank,
    blocks: Vec<u64>,
    replicas: Rank,
    #[serde(skip)]
    layout: &'a Layout,
}

impl<'a> Shown<'a> {
    fn of(strategy: &'a strategy::Strategy, only: &[String]) -> Self {
        let mut tensors = Vec::new();
        for listed in strategy
            .tensors()
            .iter()
            .filter(|listed| only.is_empty() || only.contains(&listed.name))
        {
            tensors.extend(listed.layouts.iter().map(|(stage, layout)| Placed {
                name: &listed.name,
                stage: *stage,
                shape: listed.shape.as_deref(),
                device_matrix: layout.device_matrix(),
                tensor_map: layout.tensor_map(),
                optimizer_shards: layout.optimizer_shards(),
                blocks: layout.grid(),
                replicas: layout.replicas(),
                layout,
            }));
        }
        tensors.sort_by_key(|placed| placed.stage);
        let stages = strategy.stages().iter().copied().collect();
        Self {
            world_size: strategy.world_size(),
            ranks_per_stage: strategy.width(),
            stages,
            tensors,
        }
    }

    /// Each layout of each stage once, with the tensors that have it.
    fn lines(&self) -> Vec<String> {
        let mut groups: Vec<(&Placed, Vec<String>)> = Vec::new();
        let mut places = HashMap::new();
        for placed in &self.tensors {
            let place = *places
                .entry((placed.stage, placed.layout))
                .or_insert(groups.len());
            if place == groups.len() {
                groups.push((placed, Vec::new()));
            }
            let shape = placed
                .shape
                .map(|shape| format!(" {shape:?}"))
                .unwrap_or_default();
            groups[place].1.push(format!("  {}{shape}", placed.name));
        }
        let lines = |(first, names): (&Placed, Vec<String>)| {
            let title = format!("stage {}: {}", first.stage, description(first.layout));
            [String::new(), title]
                .into_iter()
                .chain(picture(first.layout, first.stage * self.ranks_per_stage))
                .chain(names)
        };
        groups.into_iter().flat_map(lines).collect()
    }
}

fn description(layout: &Layout) -> String {
    let blocks = layout
        .grid()
        .iter()
        .map(u64::to_string)
        .collect::<Vec<_>>()
        .join(" x ");
    let axes = |axes: &Vec<usize>| match axes[..] {
        [] => "-1".into(),
        [axis] => axis.to_string(),
        _ => format!("{axes:?}"),
    };
    let map = layout
        .tensor_map()
        .iter()
        .map(axes)
        .collect::<Vec<_>>()
        .join(", ");
    let more = match (layout.rows(), layout.optimizer_shards()) {
        (Rows::Ending(ends), _) => format!(", rows ending at {ends:?}"),
        (Rows::Fields(fields), _) => format!(", in each of {fields} fields"),
        (Rows::Even, 1) => String::new(),
        (Rows::Even, shards) => format!(", {shards} optimizer shards"),
    };
    let cut = if layout.is_whole() {
        "whole".into()
    } else {
        format!("{blocks} blocks")
    };
    format!(
        "{cut} (device matrix {:?}, tensor map [{map}]{more})",
        layout.device_matrix()
    )
}

/// The ranks that hold each block. The last dimension runs across, and all others down.
fn picture(layout: &Layout, first_rank: Rank) -> Vec<String> {
    let grid = layout.grid();
    let columns = if grid.len() > 1 {
        grid[grid.len() - 1]
    } else {
        1
    };
    let cell = |row: Option<u64>, column: Option<u64>| {
        let Some(mut number) = row.zip(column).map(|(row, column)| row * columns + column) else {
            return "...".into();
        };
        let mut block = grid.clone();
        for index in block.iter_mut().rev() {
            let len = *index;
            *index = number % len;
            number /= len;
        }
        holders(
            &layout
                .holders(&block)
                .iter()
                .map(|rank| first_rank + rank)
                .collect::<Vec<_>>(),
        )
    };
    let rows = abridged(grid.iter().product::<u64>() / columns).into_iter();
    let cells: Vec<Vec<String>> = rows
        .map(|row| {
            abridged(columns)
                .into_iter()
                .map(|column| cell(row, column))
                .collect()
        })
        .collect();
    let width = cells.iter().flatten().map(String::len).max().unwrap_or(0);
    let border = format!(
        "  +{}",
        format!("{}+", "-".repeat(width + 2)).repeat(abridged(columns).len())
    );
    let line = |row: &Vec<String>| {
        row.iter().fold("  |".to_owned(), |line, cell| {
            format!("{line} {cell:<width$} |")
        })
    };
    [border.clone()]
        .into_iter()
        .chain(cells.iter().map(line))
        .chain([border])
        .collect()
}

/// All of `0..count`; or the first few, a gap, and the last.
fn abridged(count: u64) -> Vec<Option<u64>> {
    match count {
        ..=SHOWN_BLOCKS => (0..count).map(Some).collect(),
        _ => (0..SHOWN_BLOCKS / 2)
            .map(Some)
            .chain([None, Some(count - 1)])
            .collect(),
    }
}

fn holders(ranks: &[Rank]) -> String {
    match ranks {
        [first, second, .., last]
            if ranks.len() > SHOWN_RANKS && (last - first) as usize >= ranks.len() =>
        {
            format!("{first}, {second}, ..., {last}")
        }
        _ => rank_runs(ranks),
    }
}
