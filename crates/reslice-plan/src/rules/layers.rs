//! Layer numbers: each pipeline stage counts from 0, and a whole model counts on.
//!
//! A *run* is the layers of one chunk of one stage. Model order is chunk 0 of every stage, then chunk 1 of every
//! stage. With 2 stages, 2 chunks and 2 layers a run, layer 1 of chunk 1 of stage 0 is layer 5 of the model.

use std::collections::BTreeMap;
use std::ops::Range;

use reslice_core::{Error, Result, Setting, message};

use super::{Fields, Located, Pattern, Rules};

/// The most layers in a model, and the most chunks.
const LAYER_LIMIT: u64 = 1 << 16;

#[derive(Debug)]
pub(super) struct Layers {
    pub(super) local: Pattern,
    pub(super) merged: Pattern,
    pub(super) counts: Option<Vec<u64>>,
}

/// The names that one pipeline stage uses.
#[derive(Clone, Debug, Default)]
pub struct StageNames {
    /// Those of its tensors.
    pub tensors: Vec<String>,
    /// Those of its modules, such as `blocks.2`, which alone show a layer without tensors.
    pub modules: Vec<String>,
}

/// Where in a pipeline a tensor or a module belongs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placed {
    /// Its stage.
    pub stage: u32,
    /// Its name there.
    pub name: String,
    /// Whether a `[[layers]]` rule placed it. Any other goes by its place in the list: to the first stage if it comes
    /// before all layers, to the last if after them, and else with the layer before it.
    pub is_layer: bool,
}

impl Rules {
    /// The same names, stage by stage, with the layer numbers of the whole model. A chunk's own module keeps its name.
    pub fn merge_layers(&self, stages: &[StageNames]) -> Result<Vec<StageNames>> {
        let mut lengths = vec![BTreeMap::<(u64, usize), u64>::new(); self.0.layers.len()];
        for (stage, names) in stages.iter().enumerate() {
            for name in names
                .tensors
                .iter()
                .cloned()
                .chain(names.modules.iter().map(|path| as_tensor(path)))
            {
                if let Some((index, fields)) = self.layers_for(&name, |layers| &layers.local) {
                    let length = lengths[index]
                        .entry((number(&fields, "chunk")?, stage))
                        .or_default();
                    *length = (number(&fields, "n")? + 1).max(*length);
                }
            }
        }
        let starts = self
            .0
            .layers
            .iter()
            .zip(lengths)
            .map(|(layers, lengths)| starts(layers, lengths, stages.len()));
        let starts = starts.collect::<Result<Vec<_>>>()?;
        let merge = |stage: usize, name: &str| {
            let Some((index, fields)) = self.layers_for(name, |layers| &layers.local) else {
                return Ok(name.into());
            };
            let layer = (starts[index][&(number(&fields, "chunk")?, stage)]
                + number(&fields, "n")?)
            .to_string();
            Ok(self.0.layers[index]
                .rule
                .merged
                .fill(&fields.with("n", &layer)))
        };
        let merge_stage = |(stage, names): (usize, &StageNames)| {
            let module = |path: &String| merge(stage, &as_tensor(path)).map(as_module);
            Ok(StageNames {
                tensors: names
                    .tensors
                    .iter()
                    .map(|name| merge(stage, name))
                    .collect::<Result<_>>()?,
                modules: names.modules.iter().map(module).collect::<Result<_>>()?,
            })
        };
        stages.iter().enumerate().map(merge_stage).collect()
    }

    /// The number of the layer that a whole model's tensor is in, if it is in one.
    pub fn layer_of(&self, name: &str) -> Option<u64> {
        number(&self.layers_for(name, |layers| &layers.merged)?.1, "n").ok()
    }

    /// The number of chunks that these stage-local tensor names show.
    pub fn chunk_count(&self, names: &[String]) -> Result<u32> {
        let found = names
            .iter()
            .filter_map(|name| self.layers_for(name, |layers| &layers.local));
        found
            .map(|(_, fields)| number(&fields, "chunk"))
            .try_fold(1, |count, chunk| Ok(count.max(chunk? as u32 + 1)))
    }

    /// The stage that each of a whole model's tensors falls in, in a pipeline of `stages` stages.
    ///
    /// Of L layers each of P stages gets L / P, and the last L mod P stages one more: 7 layers in 3 stages are 2, 2
    /// and 3. `counts` says otherwise if it has a number for each stage.
    pub fn stages_of(&self, names: &[String], stages: u32) -> Result<Vec<Placed>> {
        let model = StageNames {
            tensors: names.to_vec(),
            modules: Vec::new(),
        };
        Ok(self.spread_layers(&model, stages, 1)?.0)
    }

    /// The reverse of [`merge_layers`](Self::merge_layers): the places of the model's tensors, and the modules of each
    /// stage, among which is every layer.
    pub fn spread_layers(
        &self,
        model: &StageNames,
        stages: u32,
        chunks: u32,
    ) -> Result<(Vec<Placed>, Vec<Placed>)> {
        let modules: Vec<String> = model.modules.iter().map(|path| as_tensor(path)).collect();
        let mut totals = vec![(0, None); self.0.layers.len()];
        for name in model.tensors.iter().chain(&modules) {
            if let Some((index, fields)) = self.layers_for(name, |layers| &layers.merged) {
                totals[index] = (totals[index].0.max(number(&fields, "n")? + 1), Some(fields));
            }
        }
        if stages > 1 && totals.iter().all(|(total, _)| *total == 0) {
            return Err(Error::invalid(message!(
                "no rule says which tensors are the layers to spread over {stages} stages. Give {} a file \
                 with, for example,\n    [[layers]]\n    name = \"layers.{{n}}.{{rest}}\"",
                Setting::Rules
            )));
        }
        let runs = self
            .0
            .layers
            .iter()
            .zip(&totals)
            .map(|(layers, (total, _))| runs(layers, *total, stages, chunks));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        let place = |index: usize, fields: Fields, layer: u64| {
            let run = runs[index].partition_point(|run| run.end <= layer);
            let chunk = (run as u32 / stages).to_string();
            let local = (layer - runs[index][run].start).to_string();
            let name = self.0.layers[index]
                .rule
                .local
                .fill(&fields.with("n", &local).with("chunk", &chunk));
            Placed {
                stage: run as u32 % stages,
                name,
                is_layer: true,
            }
        };
        let place_name = |name: &String| match self.layers_for(name, |layers| &layers.merged) {
            Some((index, fields)) => number(&fields, "n").map(|layer| place(index, fields, layer)),
            None => Ok(Placed {
                stage: 0,
                name: name.clone(),
                is_layer: false,
            }),
        };
        let mut tensors = model
            .tensors
            .iter()
            .map(place_name)
            .collect::<Result<Vec<_>>>()?;
        place_the_rest(&mut tensors, stages);
        let mut layer_modules = Vec::new();
        for (index, (_, example)) in totals.iter().enumerate() {
            let Some(example) = example else { continue };
            let Some(leaf) = self.0.layers[index].rule.local.leaf() else {
                continue;
            };
            for layer in 0..runs[index].last().map_or(0, |run| run.end) {
                let placed = place(index, example.clone().with(leaf, LEAF), layer);
                layer_modules.push(Placed {
                    name: as_module(placed.name),
                    ..placed
                });
            }
        }
        Ok((tensors, layer_modules))
    }

    fn layers_for<'a>(
        &'a self,
        name: &'a str,
        side: fn(&Layers) -> &Pattern,
    ) -> Option<(usize, Fields<'a>)> {
        self.0
            .layers
            .iter()
            .enumerate()
            .find_map(|(index, layers)| Some((index, side(&layers.rule).captures(name)?)))
    }
}

/// Stands for a tensor within a module, so that the module's path can meet a pattern for tensors.
const LEAF: &str = "_";

fn as_tensor(module: &str) -> String {
    format!("{module}.{LEAF}")
}

fn as_module(mut tensor: String) -> String {
    if let Some(path) = tensor
        .strip_suffix(LEAF)
        .and_then(|rest| rest.strip_suffix('.'))
    {
        tensor.truncate(path.len());
    }
    tensor
}

fn number(fields: &Fields, field: &str) -> Result<u64> {
    let text = fields.get(field).unwrap_or("0");
    let too_high = || {
        Error::limit(format!(
            "the layer or chunk number {text} is over the limit of {LAYER_LIMIT}"
        ))
    };
    text.parse()
        .ok()
        .filter(|&number| number < LAYER_LIMIT)
        .ok_or_else(too_high)
}

/// The model's number for the first layer of each (chunk, stage), given the least length of each.
fn starts(
    Located { at, rule }: &Located<Layers>,
    mut runs: BTreeMap<(u64, usize), u64>,
    stages: usize,
) -> Result<BTreeMap<(u64, usize), u64>> {
    let Some(((last_chunk, _), _)) = runs.last_key_value() else {
        return Ok(runs);
    };
    let run_count = (*last_chunk as usize + 1) * stages;
    // Runs that show all the layers need no `counts`, which may then be those of the pipeline before a reshard.
    let shown: u64 = runs.values().sum();
    let has_all =
        |counts: &Vec<u64>| counts.len() != run_count && shown == counts.iter().sum::<u64>();
    let counts = rule.counts.as_ref().filter(|counts| !has_all(counts));
    if let Some(counts) = counts.filter(|counts| counts.len() != run_count) {
        let listed = counts.len();
        return Err(Error::invalid(format!(
            "{at} has {listed} `counts`, but the save has {run_count} runs of layers"
        )));
    }
    let mut next = 0;
    for (&(chunk, stage), run) in &mut runs {
        let length = *run;
        if let Some(counts) = counts {
            let index = chunk as usize * stages + stage;
            if counts[index] < length {
                let count = counts[index];
                return Err(Error::invalid(format!(
                    "{at} gives stage {stage} {count} layers, but it holds {length}"
                )));
            }
            next = counts[..index].iter().sum();
        }
        *run = next;
        next += length;
    }
    Ok(runs)
}

/// The layers of each run, in model order. This is ColossalAI's `partition_uniform`.
fn runs(
    Located { at, rule }: &Located<Layers>,
    total: u64,
    stages: u32,
    chunks: u32,
) -> Result<Vec<Range<u64>>> {
    let stages = u64::from(stages);
    let chunks = if rule.local.has("chunk") {
        u64::from(chunks)
    } else {
        1
    };
    let fits = |counts: &&Vec<u64>| {
        counts.len() as u64 == stages * chunks && counts.iter().sum::<u64>() >= total
    };
    let counts = match rule.counts.as_ref().filter(fits) {
        _ if total == 0 => Vec::new(),
        Some(counts) => counts.clone(),
        None if stages * chunks == 0
            || total < stages * chunks
            || !total.is_multiple_of(chunks) =>
        {
            let chunks = if chunks > 1 {
                format!(" of {chunks} chunks")
            } else {
                String::new()
            };
            return Err(Error::invalid(format!(
                "{at} finds {total} layers, which cannot fill {stages} stages{chunks}"
            )));
        }
        None => {
            let each = total / chunks / stages;
            let spare = total / chunks % stages;
            (0..stages * chunks)
                .map(|run| each + u64::from(run % stages >= stages - spare))
                .collect()
        }
    };
    let next_run = |start: &mut u64, count: &u64| {
        *start += count;
        Some(*start - count..*start)
    };
    Ok(counts.iter().scan(0, next_run).collect())
}

fn place_the_rest(placed: &mut [Placed], stages: u32) {
    let Some(last_layer) = placed.iter().rposition(|place| place.is_layer) else {
        return;
    };
    let mut stage = 0;
    for (index, place) in placed.iter_mut().enumerate() {
        if !place.is_layer {
            place.stage = if index > last_layer {
                stages - 1
            } else {
                stage
            };
        }
        stage = place.stage;
    }
}

pub(super) fn check_counts(counts: &[u64]) -> Result<()> {
    if counts
        .iter()
        .fold(0, |sum: u64, &count| sum.saturating_add(count))
        > LAYER_LIMIT
    {
        return Err(Error::limit(format!(
            "`counts` has more than {LAYER_LIMIT} layers"
        )));
    }
    Ok(())
}
