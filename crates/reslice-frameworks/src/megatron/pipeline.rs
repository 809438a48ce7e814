//! Which layers each stage and virtual stage of a job holds.
//!
//! The rules are those of megatron-core 0.19: `validate_args` in `training/arguments.py`, `get_num_layers_to_build` in
//! `transformer_block.py`, and `pipeline_parallel_layer_layout.py`. Megatron loads a file that was split otherwise
//! without an error, so they must be followed exactly.
//!
//! A *chunk* is one virtual stage of one rank. Chunks are listed in the model's order: the first of every stage, then
//! the second of every stage, and so on.

use reslice_core::{Error, Result, Setting, Value, message};

use super::args::Args;
use super::job_flags::flag;
use super::layout_text;
use crate::MegatronOptions;

/// The most virtual stages of one rank.
pub(super) const CHUNK_LIMIT: u32 = 1024;

/// The settings by which a job splits its layers. The default is equal stages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Split {
    layers_per_chunk: Option<u64>,
    chunks_per_rank: Option<u64>,
    first_stage: Option<u64>,
    last_stage: Option<u64>,
    counts_embedding: bool,
    counts_loss: bool,
    layout: Option<String>,
}

/// The stages of the job that will load the output.
pub(super) struct Pipeline {
    /// The number of layers in each chunk.
    pub(super) sizes: Vec<u64>,
    /// The chunk with the layers of multi-token prediction, if the model has any.
    pub(super) mtp_chunk: usize,
    pp: u64,
    /// `None` if the sizes are the source's, and come from a setting that is not known here.
    split: Option<Split>,
}

/// The stages of a save that was read.
pub(super) struct Stages {
    pub(super) pp: u32,
    /// The number of layers in each chunk.
    pub(super) sizes: Vec<u64>,
}

impl Pipeline {
    /// The split that `options` choose, or else the source's.
    pub(super) fn new(
        layers: u64,
        pp: u32,
        options: &MegatronOptions,
        args: &Args,
        source: Option<&Stages>,
    ) -> Result<Self> {
        let chosen = Split::of_options(options);
        // One stage can hold its layers in only one way, so the source's settings have no say.
        if chosen != Split::default() || pp == 1 {
            return Self::by(chosen, layers, pp)
                .map_err(|why| Error::invalid(message!("{}: {why}", Setting::Pp.to(pp))));
        }
        let kept = Split::of_args(args);
        let by_pattern = stages_of_hybrid_pattern(args);
        if let Some(source) = source
            .or(by_pattern.as_ref())
            .filter(|source| !kept.explains(source))
        {
            return Self::like(source, layers, pp, args);
        }
        if kept.layout.is_none() && args.get("pipeline_model_parallel_layout").is_some() {
            return Err(cannot_keep(
                "its pipeline_model_parallel_layout",
                "it is not text",
                pp,
            ));
        }
        Self::by(kept.clone(), layers, pp).map_err(|why| match kept.flags().join(" ") {
            flags if flags.is_empty() => Error::invalid(message!("{}: {why}", Setting::Pp.to(pp))),
            flags => cannot_keep(&flags, &why, pp),
        })
    }

    fn by(split: Split, layers: u64, pp: u32) -> Result<Self, String> {
        let pp = u64::from(pp);
        let (sizes, mtp_chunk) = split.sizes(layers, pp)?;
        Ok(Self {
            mtp_chunk: mtp_chunk.unwrap_or(sizes.len() - 1),
            sizes,
            pp,
            split: Some(split),
        })
    }

    /// The very stages of `source`, whose `args` do not say how they came about.
    fn like(source: &Stages, layers: u64, pp: u32, args: &Args) -> Result<Self> {
        let sizes = source.sizes.clone();
        if source.pp != pp
            || sizes.iter().sum::<u64>() != layers
            || !sizes.len().is_multiple_of(pp as usize)
        {
            let why = format!(
                "they are for {} stages, and no known setting gives them",
                source.pp
            );
            return Err(cannot_keep(
                &format!("stages of {sizes:?} layers"),
                &why,
                pp,
            ));
        }
        let as_layout = Split {
            layout: Some(layout_text::of_sizes(&sizes)),
            ..Split::default()
        };
        let split = (!args.is_known()).then_some(as_layout);
        Ok(Self {
            mtp_chunk: sizes.len() - 1,
            sizes,
            pp: pp.into(),
            split,
        })
    }

    /// Megatron's flags for this split.
    pub(super) fn flags(&self) -> Vec<String> {
        self.split.as_ref().map(Split::flags).unwrap_or_default()
    }

    /// Makes `args` those of a job with this split.
    pub(super) fn record(&self, args: &mut Args) {
        let Some(split) = &self.split else { return };
        let chunks_per_rank = self.sizes.len() as u64 / self.pp;
        let settings: [(&str, Value); 6] = [
            (
                "virtual_pipeline_model_parallel_size",
                (chunks_per_rank > 1).then_some(chunks_per_rank).into(),
            ),
            (
                "num_layers_per_virtual_pipeline_stage",
                split.layers_per_chunk.into(),
            ),
            (
                "num_virtual_stages_per_pipeline_rank",
                split.chunks_per_rank.into(),
            ),
            (
                "decoder_first_pipeline_num_layers",
                split.first_stage.into(),
            ),
            ("decoder_last_pipeline_num_layers", split.last_stage.into()),
            (
                "pipeline_model_parallel_layout",
                split.layout.as_deref().into(),
            ),
        ];
        for (name, value) in settings {
            if value.is_none() {
                args.update(name, value)
            } else {
                args.set(name, value)
            }
        }
        args.switch(
            "account_for_embedding_in_pipeline_split",
            split.counts_embedding,
        );
        args.switch("account_for_loss_in_pipeline_split", split.counts_loss);
    }
}

fn cannot_keep(what: &str, why: &str, pp: u32) -> Error {
    Error::invalid(message!(
        "the source's job had {what}, which {} cannot keep: {why}. Give the new job's pipeline flags, such as {}, or {} \
         for equal stages",
        Setting::Pp.to(pp),
        Setting::PipelineModelParallelLayout,
        Setting::NumVirtualStagesPerPipelineRank.to(1)
    ))
}

/// A hybrid model's pattern has a letter for each layer, and may have `|` between its chunks.
fn stages_of_hybrid_pattern(args: &Args) -> Option<Stages> {
    let pattern = args.text("hybrid_layer_pattern")?;
    let decoder = pattern
        .split('/')
        .next()
        .filter(|decoder| decoder.contains('|'))?;
    let pp = args
        .count("pipeline_model_parallel_size")?
        .try_into()
        .ok()?;
    Some(Stages {
        pp,
        sizes: decoder.split('|').map(|chunk| chunk.len() as u64).collect(),
    })
}

impl Split {
    fn of_options(options: &MegatronOptions) -> Self {
        Self {
            layers_per_chunk: options.num_layers_per_virtual_pipeline_stage.map(u64::from),
            chunks_per_rank: options.num_virtual_stages_per_pipeline_rank.map(u64::from),
            first_stage: options.decoder_first_pipeline_num_layers.map(u64::from),
            last_stage: options.decoder_last_pipeline_num_layers.map(u64::from),
            counts_embedding: options.account_for_embedding_in_pipeline_split,
            counts_loss: options.account_for_loss_in_pipeline_split,
            layout: options.pipeline_model_parallel_layout.clone(),
        }
    }

    fn of_args(args: &Args) -> Self {
        let layout = args.text("pipeline_model_parallel_layout");
        let layers_per_chunk = args.count("num_layers_per_virtual_pipeline_stage");
        // Megatron works this one out from the others, so it counts only where it stands alone.
        let derived = match (&layout, layers_per_chunk) {
            (None, None) => args.count("virtual_pipeline_model_parallel_size"),
            _ => None,
        };
        Self {
            layers_per_chunk,
            chunks_per_rank: args
                .count("num_virtual_stages_per_pipeline_rank")
                .or(derived)
                .filter(|&count| count > 1),
            first_stage: args.count("decoder_first_pipeline_num_layers"),
            last_stage: args.count("decoder_last_pipeline_num_layers"),
            counts_embedding: args.is_on("account_for_embedding_in_pipeline_split"),
            counts_loss: args.is_on("account_for_loss_in_pipeline_split"),
            layout,
        }
    }

    /// Whether a job with these settings has the stages of `source`.
    fn explains(&self, source: &Stages) -> bool {
        let layers = source.sizes.iter().sum();
        source.pp == 1
            || self
                .sizes(layers, source.pp.into())
                .is_ok_and(|(sizes, _)| sizes == source.sizes)
    }

    fn flags(&self) -> Vec<String> {
        let counts = [
            (
                "num_layers_per_virtual_pipeline_stage",
                self.layers_per_chunk,
            ),
            (
                "num_virtual_stages_per_pipeline_rank",
                self.chunks_per_rank.filter(|&count| count > 1),
            ),
            ("decoder_first_pipeline_num_layers", self.first_stage),
            ("decoder_last_pipeline_num_layers", self.last_stage),
        ];
        let mut flags = Vec::new();
        for (name, count) in counts {
            if let Some(count) = count {
                flags.extend([flag(name), count.to_string()]);
            }
        }
        if self.counts_embedding {
            flags.push(flag("account_for_embedding_in_pipeline_split"));
        }
        if self.counts_loss {
            flags.push(flag("account_for_loss_in_pipeline_split"));
        }
        if let Some(layout) = &self.layout {
            flags.extend([flag("pipeline_model_parallel_layout"), layout.clone()]);
        }
        flags
    }

    /// The layers in each chunk, and the chunk that a layout names for multi-token prediction.
    fn sizes(&self, layers: u64, pp: u64) -> Result<(Vec<u64>, Option<usize>), String> {
        self.check_combination()?;
        let (sizes, mtp_chunk) = match &self.layout {
            Some(layout) => layout_text::parse(layout)?,
            None => (self.sizes_by_counts(layers, pp)?, None),
        };
        let chunks = sizes.len() as u64;
        let total: u64 = sizes.iter().sum();
        if !chunks.is_multiple_of(pp) {
            return Err(format!(
                "the layout's {chunks} stages are no multiple of {pp}"
            ));
        }
        if total != layers {
            return Err(format!(
                "the stages hold {total} layers, but the model has {layers}"
            ));
        }
        if pp == 1 && chunks > 1 {
            return Err("Megatron has virtual stages only with two stages or more".into());
        }
        check_chunk_count(chunks / pp)?;
        Ok((sizes, mtp_chunk))
    }

    /// Refuses what Megatron refuses.
    fn check_combination(&self) -> Result<(), String> {
        let is_uneven = self.first_stage.is_some() || self.last_stage.is_some();
        let counts_ends = self.counts_embedding || self.counts_loss;
        let has_chunks = self.layers_per_chunk.is_some() || self.chunks_per_rank.is_some();
        let has_conflict = (self.layout.is_some() && (is_uneven || counts_ends || has_chunks))
            || (self.layers_per_chunk.is_some() && (is_uneven || self.chunks_per_rank.is_some()))
            || (is_uneven && counts_ends);
        if has_conflict {
            return Err(format!(
                "Megatron does not take these together: {}",
                self.flags().join(" ")
            ));
        }
        if [
            self.layers_per_chunk,
            self.chunks_per_rank,
            self.first_stage,
            self.last_stage,
        ]
        .contains(&Some(0))
        {
            return Err("a number of layers or of virtual stages must be above 0".into());
        }
        Ok(())
    }

    /// 6 layers with both ends counted make 8 places: with 2 stages of 2 chunks each, the sizes are 1, 2, 2 and 1.
    fn sizes_by_counts(&self, layers: u64, pp: u64) -> Result<Vec<u64>, String> {
        let by_stage = self.places_by_stage(layers, pp)?;
        let chunks_per_rank = match self.layers_per_chunk {
            Some(size) if by_stage[0].is_multiple_of(size) => by_stage[0] / size,
            Some(size) => {
                return Err(format!(
                    "a stage of {} layers has no virtual stages of {size}",
                    by_stage[0]
                ));
            }
            None => self.chunks_per_rank.unwrap_or(1),
        };
        check_chunk_count(chunks_per_rank)?;
        if let Some(size) = by_stage
            .iter()
            .find(|size| !size.is_multiple_of(chunks_per_rank))
        {
            return Err(format!(
                "a stage of {size} layers does not divide into {chunks_per_rank} virtual stages"
            ));
        }
        let one_round: Vec<u64> = by_stage.iter().map(|size| size / chunks_per_rank).collect();
        let mut sizes = one_round.repeat(chunks_per_rank as usize);
        let last = sizes.len() - 1;
        sizes[0] = sizes[0].saturating_sub(self.counts_embedding.into());
        sizes[last] = sizes[last].saturating_sub(self.counts_loss.into());
        Ok(sizes)
    }

    /// The layers of each stage, with the embedding and the loss as one each where they are counted.
    fn places_by_stage(&self, layers: u64, pp: u64) -> Result<Vec<u64>, String> {
        let ends: Vec<u64> = self
            .first_stage
            .into_iter()
            .chain(self.last_stage)
            .collect();
        let places = layers + u64::from(self.counts_embedding) + u64::from(self.counts_loss);
        let other_places = ends
            .iter()
            .try_fold(places, |left, size| left.checked_sub(*size));
        let other_stages = pp.checked_sub(ends.len() as u64);
        let (Some(places), Some(stages)) = (other_places, other_stages) else {
            return Err(format!(
                "{layers} layers in {pp} stages leave no room for such a first and last stage"
            ));
        };
        if (places == 0) != (stages == 0) || !places.is_multiple_of(stages) {
            let others = if ends.is_empty() { "" } else { "other " };
            return Err(format!(
                "{places} {others}layers do not divide into {stages} equal stages"
            ));
        }
        let middle = (0..stages).map(|_| places / stages);
        Ok(self
            .first_stage
            .into_iter()
            .chain(middle)
            .chain(self.last_stage)
            .collect())
    }
}

fn check_chunk_count(chunks_per_rank: u64) -> Result<(), String> {
    if !(1..=u64::from(CHUNK_LIMIT)).contains(&chunks_per_rank) {
        return Err(format!(
            "a rank may have 1 to {CHUNK_LIMIT} virtual stages, not {chunks_per_rank}"
        ));
    }
    Ok(())
}
