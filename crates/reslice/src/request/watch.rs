//! The request of `watch`.

use std::num::NonZeroU64;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use reslice_core::{Error, Result, Setting, State, message};
use reslice_discovery::Need;

use super::{Given, Options, Situation, WriteRequest, fingerprint, runtime};
use crate::context::Runtime;
use crate::output::Verb;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(2);

/// For `watch`.
pub(crate) struct WatchRequest<'a> {
    pub(crate) interval: Duration,
    pub(crate) once: bool,
    /// Only steps that are multiples of this are converted.
    pub(crate) every: u64,
    /// What a save must have to be converted.
    pub(crate) need: Need,
    pub(crate) stop: &'a AtomicBool,
    /// The same for a later `watch` that writes the same bytes.
    pub(crate) fingerprint: String,
    /// Resolved anew for each conversion, since a rules file or a template may change while a run trains.
    options: &'a Options,
}

impl<'a> WatchRequest<'a> {
    pub(crate) fn new(options: &'a Options) -> Result<Self> {
        let interval = match options.interval {
            None => DEFAULT_INTERVAL,
            Some(seconds) => Duration::try_from_secs_f64(seconds).map_err(|_| {
                Error::invalid(message!(
                    "{} must be a number of seconds",
                    Setting::Interval
                ))
            })?,
        };
        Given::of(options).check(Situation::Watch, &options.control.notes)?;
        Ok(Self {
            interval,
            once: options.once,
            every: options.every.map_or(1, NonZeroU64::get),
            need: Need::Tensors(options.state.unwrap_or(State::Model)),
            stop: &options.control.stop,
            fingerprint: fingerprint::of_watch(options),
            options,
        })
    }

    /// The request for one conversion, with notes of its own.
    pub(crate) fn conversion(&self) -> Result<WriteRequest> {
        WriteRequest::resolve(self.options, Verb::Convert, self.runtime())
    }

    /// The same, without warnings or progress.
    pub(crate) fn quiet_conversion(&self) -> Result<WriteRequest> {
        let mut runtime = self.runtime();
        runtime.notes = runtime.notes.quiet();
        runtime.progress = None;
        WriteRequest::resolve(self.options, Verb::Convert, runtime)
    }

    fn runtime(&self) -> Runtime {
        // A trainer may cut or replace a file at any time, and a mapping would not take that well.
        Runtime {
            map: false,
            ..runtime(self.options)
        }
    }
}
