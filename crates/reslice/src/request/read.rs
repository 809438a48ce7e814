//! The requests of the verbs that write no checkpoint.

use reslice_core::{Checkpoint, Error, Location, Notes, Rank, Result, Setting, State, message};
use reslice_discovery::{Demands, Save};
use reslice_frameworks::{Writer, writers};
use reslice_plan::edit::Globs;

use super::{Given, Options, edits, location, plain_source, runtime, source};
use crate::context::Runtime;
use crate::edits::{Cast, Edits};
use crate::output::format_by_extension;
use crate::source::Source;

/// For `open`, `explain`, `inspect` and `verify`.
pub(crate) struct ReadRequest {
    pub(crate) runtime: Runtime,
    pub(crate) source: Source,
    pub(crate) edits: Edits,
    /// The format whose names the tensors get.
    writer: Option<&'static Writer>,
    /// Whether a strategy or rules may say how the tensors are cut.
    pub(crate) has_cuts: bool,
}

impl ReadRequest {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        Self::with(options, options.state, options.to.as_deref())
    }

    /// To explain the tensor `name`, as it would be named in `target`.
    pub(crate) fn explain(
        options: &Options,
        target: Option<&Location>,
        name: &str,
    ) -> Result<Self> {
        let mut state = options.state;
        if state.is_none() && name.starts_with("optimizer.") {
            state = Some(State::All);
        }
        let mut format = options.to.as_deref();
        let target_decides =
            format.is_none() && !options.per_file && !Given::of(options).has_layout();
        if target_decides && let Some(target) = target {
            format = Some(format_by_extension(target, None));
        }
        Self::with(options, state, format)
    }

    fn with(options: &Options, state: Option<State>, format: Option<&str>) -> Result<Self> {
        let runtime = runtime(options);
        let edits = edits::load(options, state, &runtime)?;
        Ok(Self {
            source: source(options, state, &edits.rules, &runtime.notes)?,
            writer: writers().find(|writer| Some(writer.name) == format),
            has_cuts: options.strategy.is_some() || options.rules.is_some(),
            runtime,
            edits,
        })
    }

    /// The save under `path`, and its tensors after the edits. `default` counts if the caller chose no state.
    pub(crate) fn open(&self, path: &Location, default: State) -> Result<(Save, Checkpoint)> {
        let save = self.source.choose(path, default)?.save;
        let checkpoint = self.source.read(&save, default)?;
        Ok((save, self.edit(checkpoint)?))
    }

    /// `checkpoint` after the edits.
    pub(crate) fn edit(&self, checkpoint: Checkpoint) -> Result<Checkpoint> {
        let notes = &self.runtime.notes;
        let (checkpoint, _) = self.edits.merge_lora(checkpoint, None, notes)?;
        let (checkpoint, _) = self.edits.apply(checkpoint, None, self.writer, notes)?;
        Ok(checkpoint)
    }
}

/// For `stats`.
pub(crate) struct StatsRequest {
    pub(crate) read: ReadRequest,
    pub(crate) first_bad: bool,
}

impl StatsRequest {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        Ok(Self {
            read: ReadRequest::new(options)?,
            first_bad: options.first_bad,
        })
    }
}

/// For `diff`.
pub(crate) struct DiffRequest {
    pub(crate) a: ReadRequest,
    /// Not edited.
    pub(crate) b: Source,
    /// Without one, dtypes and bits must be equal.
    pub(crate) tolerance: Option<Tolerance>,
    /// How many differences to list.
    pub(crate) top: Option<usize>,
}

#[derive(Clone, Copy)]
pub(crate) struct Tolerance {
    pub(crate) absolute: f64,
    pub(crate) relative: f64,
}

impl DiffRequest {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let tolerance = tolerance(options)?;
        let a = ReadRequest::new(options)?;
        let mut b = plain_source(options.state, &a.runtime.notes);
        b.selection.step = options.step_b;
        b.read_options.strategy = location(&options.strategy_b)?;
        b.read_options.rules = a.edits.rules.clone();
        b.given = Given::of(options).only(Setting::StrategyB);
        Ok(Self {
            a,
            b,
            tolerance,
            top: options.top,
        })
    }
}

fn tolerance(options: &Options) -> Result<Option<Tolerance>> {
    if options.atol.is_none() && options.rtol.is_none() {
        return Ok(None);
    }
    let absolute = options.atol.unwrap_or(0.0);
    let relative = options.rtol.unwrap_or(0.0);
    if absolute >= 0.0 && relative >= 0.0 {
        return Ok(Some(Tolerance { absolute, relative }));
    }
    Err(Error::invalid(message!(
        "{} and {} must be numbers, and not negative",
        Setting::Atol,
        Setting::Rtol
    )))
}

/// For `latest` and `saves`.
#[derive(Clone)]
pub(crate) struct ResumeRequest {
    pub(crate) runtime: Runtime,
    pub(crate) source: Source,
    pub(crate) demands: Demands,
    pub(crate) rank: Option<Rank>,
    pub(crate) finite: Option<FiniteWeights>,
}

/// The weights that must hold no NaN and no infinity.
#[derive(Clone)]
pub(crate) struct FiniteWeights {
    pub(crate) include: Globs,
    pub(crate) exclude: Globs,
}

impl FiniteWeights {
    fn new(options: &Options) -> Result<Option<Self>> {
        if !options.finite {
            return Ok(None);
        }
        Ok(Some(Self {
            include: Globs::new(Setting::Include, &options.include)?,
            exclude: Globs::new(Setting::Exclude, &options.exclude)?,
        }))
    }
}

impl ResumeRequest {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let runtime = runtime(options);
        let rules = edits::rules(options)?;
        let mut demands = Demands::default();
        demands.require = options.require.clone();
        demands.trust_tracker = options.trust_tracker;
        Ok(Self {
            source: source(options, options.state, &rules, &runtime.notes)?,
            runtime,
            demands,
            rank: options.rank,
            finite: FiniteWeights::new(options)?,
        })
    }
}

/// For the verbs that write a MindSpore strategy.
pub(crate) struct StrategyRequest {
    pub(crate) read: ReadRequest,
    pub(crate) force: bool,
    pub(crate) sync: bool,
}

impl StrategyRequest {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        Ok(Self {
            read: ReadRequest::new(options)?,
            force: options.force,
            sync: !options.no_sync,
        })
    }
}

/// To fit tensors to a template in memory.
pub(crate) struct FitRequest {
    pub(crate) is_strict: bool,
    pub(crate) cast: Option<Cast>,
    pub(crate) notes: Notes,
}

impl FitRequest {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        Ok(Self {
            is_strict: options.strict,
            cast: edits::cast(options)?,
            notes: runtime(options).notes,
        })
    }
}
