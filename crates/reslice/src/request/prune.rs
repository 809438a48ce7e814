//! The request of `prune`.

use std::num::NonZeroU64;

use reslice_core::{Error, Result, Setting, State, message};

use super::{Options, ResumeRequest, WriteRequest};
use crate::output::Verb;

/// For `prune`.
pub(crate) struct PruneRequest {
    pub(crate) resume: ResumeRequest,
    pub(crate) keep_last: usize,
    pub(crate) keep_every: Option<NonZeroU64>,
    pub(crate) keep_best: Option<Metric>,
    pub(crate) strips: bool,
    /// Whether anything is changed.
    pub(crate) applies: bool,
    pub(crate) sync: bool,
    /// For exporting a save's weights as they are. No edit of the caller's applies.
    plain: Options,
}

/// What saves are ranked by.
pub(crate) struct Metric {
    pub(crate) name: String,
    /// `None` leaves that to the trainer's record.
    pub(crate) is_more_better: Option<bool>,
}

impl PruneRequest {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let Some(keep_last) = options.keep_last.filter(|count| *count > 0) else {
            return Err(Error::invalid(message!(
                "{} must say how many saves to keep, and at least 1",
                Setting::KeepLast
            )));
        };
        for (setting, is_given) in [
            (Setting::Step, options.step.is_some()),
            (Setting::Tag, options.tag.is_some()),
            (Setting::Rank, options.rank.is_some()),
            (Setting::Stage, options.stage.is_some()),
            (Setting::SourceFiles, !options.source_files.is_empty()),
            (Setting::ExcludeFrozen, options.exclude_frozen),
            (Setting::TrustTracker, options.trust_tracker),
        ] {
            if is_given {
                return Err(Error::invalid(message!(
                    "{} does not apply to prune, which checks every save whole",
                    setting
                )));
            }
        }
        let mut plain = Options {
            threads: options.threads,
            reads: options.reads,
            block_size: options.block_size,
            no_mmap: options.no_mmap,
            no_sync: options.no_sync,
            allow: options.allow.clone(),
            control: options.control.clone(),
            keep_names: true,
            state: Some(State::Model),
            force: true,
            ..Options::default()
        };
        // That the optimizer is lost is what the caller asked for.
        plain.control.notes = options.control.notes.quiet();
        Ok(Self {
            resume: ResumeRequest::new(options)?,
            keep_last,
            keep_every: options.keep_every,
            keep_best: options.keep_best.as_deref().map(Metric::parse),
            strips: options.strip_optimizer,
            applies: options.yes,
            sync: !options.no_sync,
            plain,
        })
    }

    /// For writing a save's weights as one file.
    pub(crate) fn export(&self) -> Result<WriteRequest> {
        WriteRequest::new(&self.plain, Verb::Convert)
    }

    /// For writing them in the save's own format, as one rank would.
    pub(crate) fn export_in_own_format(&self) -> Result<WriteRequest> {
        let mut options = self.plain.clone();
        options.world_size = Some(1);
        WriteRequest::new(&options, Verb::Reshard)
    }
}

impl Metric {
    /// `NAME`, `NAME:min` or `NAME:max`.
    fn parse(text: &str) -> Self {
        let (name, is_more_better) = match text.rsplit_once(':') {
            Some((name, "min")) => (name, Some(false)),
            Some((name, "max")) => (name, Some(true)),
            _ => (text, None),
        };
        Self {
            name: name.into(),
            is_more_better,
        }
    }
}
