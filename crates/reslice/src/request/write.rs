//! The request of the verbs that write a checkpoint, or say what they would write.

use regex::Regex;
use reslice_core::{DType, Error, Location, Optional, Rank, Result, Setting, State, message};
use reslice_frameworks::{MegatronOptions, WriteOptions};

use super::{
    Given, JobTemplate, Options, Part, Situation, edits, fingerprint, location, runtime, source,
    template,
};
use crate::context::Runtime;
use crate::edits::Edits;
use crate::output::{Format, Verb};
use crate::source::Source;

/// For `convert`, `reshard`, `plan`, `write`, and each conversion of `watch`.
pub(crate) struct WriteRequest {
    pub(crate) runtime: Runtime,
    pub(crate) source: Source,
    pub(crate) edits: Edits,
    /// Set if the output is the source's run as another job would have saved it.
    pub(crate) job_template: Option<JobTemplate>,
    pub(crate) verb: Verb,
    /// The format that the caller named. Without one, the target's name or the source decides.
    pub(crate) format: Option<Format>,
    pub(crate) write_options: WriteOptions,
    /// Set if each file is converted on its own: those in whose names this is found.
    pub(crate) per_file: Option<Regex>,
    pub(crate) given: Given,
    pub(crate) commit: CommitRequest,
}

/// How the files are put in place.
pub(crate) struct CommitRequest {
    pub(crate) force: bool,
    pub(crate) sync: bool,
    pub(crate) share: Share,
    /// The strategies, configs and rules that the call names.
    pub(crate) inputs: Vec<Location>,
    pub(crate) template: Option<Location>,
    pub(crate) assets: Option<Location>,
    pub(crate) ds_config: Option<Location>,
    /// The settings that can change the bytes of the output, as text.
    pub(crate) fingerprint: String,
}

/// This worker's share of an output.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub(crate) rank: Option<Rank>,
    pub(crate) stage: Option<u32>,
    pub(crate) part: Option<Part>,
    pub(crate) per_file: bool,
    pub(crate) skip_existing: bool,
}

impl Share {
    /// Whether other workers, or an earlier run, add to the same output.
    pub(crate) fn is_shared(&self) -> bool {
        self.rank.is_some()
            || self.stage.is_some()
            || self.part.is_some()
            || self.per_file
            || self.skip_existing
    }
}

impl WriteRequest {
    pub(crate) fn new(options: &Options, verb: Verb) -> Result<Self> {
        let runtime = runtime(options);
        Given::of(options).check(Situation::Verb(verb), &runtime.notes)?;
        Self::resolve(options, verb, runtime)
    }

    /// For `plan`, whose settings tell which verb is meant.
    pub(crate) fn plan(
        options: &Options,
        source: &Location,
        target: Option<&Location>,
    ) -> Result<Self> {
        if options.like.is_some()
            && let Some(request) = Self::new(options, Verb::Reshard).optional()?
            && request.hands_over(source, target)?
        {
            return Ok(request);
        }
        let is_reshard = match options.to.as_deref() {
            _ if Given::of(options).has_layout() => true,
            Some(name) => Format::is_only_for_reshard(name),
            None => options.rank.is_some(),
        };
        let verb = if is_reshard {
            Verb::Reshard
        } else {
            Verb::Convert
        };
        Self::new(options, verb)
    }

    /// Whether a run can go from `source` to the template's job, and `target` is not named as a file of weights.
    fn hands_over(&self, source: &Location, target: Option<&Location>) -> Result<bool> {
        let Some(template) = self
            .job_template
            .as_ref()
            .filter(|template| template.has_optimizer())
        else {
            return Ok(false);
        };
        let is_file = |target: &Location| {
            let name = target.name();
            [".safetensors", ".pt", ".gguf"]
                .iter()
                .any(|end| name.ends_with(end))
        };
        if target.is_some_and(is_file) && !is_file(&template.save.path) {
            return Ok(false);
        }
        self.runtime.run(&[source], |_| {
            let finder = self.source.quiet_finder(self.source.selection.clone());
            match finder.for_reading(source, State::Model).optional()? {
                Some(chosen) => Ok(self.source.holds_optimizer(&chosen.save)? != Some(false)),
                None => Ok(false),
            }
        })
    }

    /// For tensors that the caller holds.
    pub(crate) fn in_memory(options: &Options) -> Result<Self> {
        let verb = if Given::of(options).has_layout() {
            Verb::Reshard
        } else {
            Verb::Convert
        };
        Self::resolve(options, verb, runtime(options))
    }

    /// For the scripts that write a ZeRO save's fp32 weights in `format`. What they always do overrules the caller.
    pub(crate) fn zero_to_fp32(options: &Options, format: &str) -> Result<Self> {
        let options = Options {
            to: Some(format.into()),
            state: Some(State::Model),
            dtype: Some(DType::F32),
            only_tracked: true,
            force: true,
            ..options.clone()
        };
        Self::resolve(&options, Verb::Convert, runtime(&options))
    }

    pub(super) fn resolve(options: &Options, verb: Verb, runtime: Runtime) -> Result<Self> {
        let job_template = match verb {
            Verb::Reshard => template::of_job(options, &runtime)?,
            Verb::Convert => None,
        };
        let edits = match job_template {
            Some(_) => edits::load(&template::other_options(options)?, options.state, &runtime)?,
            None => edits::load(options, options.state, &runtime)?,
        };
        let format = options.to.as_deref().map(|name| Format::named(name, verb));
        Ok(Self {
            source: source(options, options.state, &edits.rules, &runtime.notes)?,
            verb,
            format: format.transpose()?,
            write_options: write_options(options, &edits)?,
            per_file: per_file(options)?,
            given: Given::of(options),
            commit: commit(options, &edits)?,
            runtime,
            edits,
            job_template,
        })
    }

    /// The tensors that are taken if the caller chose no state.
    pub(crate) fn default_state(&self) -> State {
        match (self.verb, self.format) {
            (Verb::Reshard, _) => State::All,
            (Verb::Convert, Some(format)) => format.writer.default_state,
            (Verb::Convert, None) => State::Model,
        }
    }
}

fn per_file(options: &Options) -> Result<Option<Regex>> {
    if !options.per_file {
        return Ok(None);
    }
    let pattern = options.matching.as_deref().unwrap_or_default();
    match Regex::new(pattern) {
        Ok(regex) => Ok(Some(regex)),
        Err(cause) => Err(Error::invalid(message!(
            "{}: {cause}",
            Setting::Match.to(pattern)
        ))),
    }
}

fn write_options(options: &Options, edits: &Edits) -> Result<WriteOptions> {
    let mut write = WriteOptions::default();
    write.max_shard_size = options.max_shard_size.map(|size| size.0);
    write.assets = edits.preset_options.assets.clone();
    write.name = options.name.clone();
    write.wrap = options.wrap.clone();
    write.rank = options.rank;
    write.stage = options.stage;
    write.to_strategy = location(&options.to_strategy)?;
    write.ds_config = location(&options.ds_config)?;
    write.world_size = options.world_size;
    write.zero_stage = options.zero_stage;
    write.tp = options.tp;
    write.pp = options.pp;
    write.megatron = megatron_options(options);
    write.vocab_size = options.vocab_size;
    write.rules = edits.rules.clone();
    write.model_file = edits.forms.file.clone();
    write.has_edits = Given::of(options).has_edits();
    write.exclude_frozen = options.exclude_frozen;
    write.best_effort = options.state.is_none();
    Ok(write)
}

fn megatron_options(options: &Options) -> MegatronOptions {
    let mut megatron = MegatronOptions::default();
    megatron.num_layers_per_virtual_pipeline_stage = options.num_layers_per_virtual_pipeline_stage;
    megatron.num_virtual_stages_per_pipeline_rank = options.num_virtual_stages_per_pipeline_rank;
    megatron.decoder_first_pipeline_num_layers = options.decoder_first_pipeline_num_layers;
    megatron.decoder_last_pipeline_num_layers = options.decoder_last_pipeline_num_layers;
    megatron.account_for_embedding_in_pipeline_split =
        options.account_for_embedding_in_pipeline_split;
    megatron.account_for_loss_in_pipeline_split = options.account_for_loss_in_pipeline_split;
    megatron.pipeline_model_parallel_layout = options.pipeline_model_parallel_layout.clone();
    megatron.ep = options.ep;
    megatron.expert_tensor_parallel_size = options.expert_tensor_parallel_size;
    megatron.moe_grouped_gemm = options.moe_grouped_gemm;
    megatron
}

fn commit(options: &Options, edits: &Edits) -> Result<CommitRequest> {
    let mut inputs = Vec::new();
    for path in [
        &options.strategy,
        &options.to_strategy,
        &options.ds_config,
        &options.name_map,
        &options.rules,
    ] {
        inputs.extend(location(path)?);
    }
    let share = Share {
        rank: options.rank,
        stage: options.stage,
        part: options.part,
        per_file: options.per_file,
        skip_existing: options.skip_existing,
    };
    Ok(CommitRequest {
        force: options.force,
        sync: !options.no_sync,
        share,
        inputs,
        template: location(&options.like)?,
        assets: edits.preset_options.assets.clone(),
        ds_config: location(&options.ds_config)?,
        fingerprint: fingerprint::of_output(options),
    })
}
