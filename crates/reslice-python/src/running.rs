//! Runs a call on a thread of its own, while the caller's thread attends to Python: signals, logging and callbacks.

use std::ffi::OsStr;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use reslice::{Error, Location, Notes, Options};
use serde::Serialize;

use crate::errors::OrRaise;
use crate::spelling::spell;

/// How long Ctrl-C, a stop event or progress may go unnoticed.
const TICK: Duration = Duration::from_millis(50);
const STACK_BYTES: usize = 8 << 20;

/// One call's options, and the Python objects that follow it. A `reslice._options.Call`.
#[derive(FromPyObject)]
pub(crate) struct Call<'py> {
    /// A JSON object.
    options: Bound<'py, PyAny>,
    /// Gets each warning.
    warn: Bound<'py, PyAny>,
    /// Gets the bytes done and the bytes in all.
    progress: Option<Bound<'py, PyAny>>,
    /// Gets each event, as JSON.
    tell: Option<Bound<'py, PyAny>>,
    /// Says whether to stop.
    should_stop: Option<Bound<'py, PyAny>>,
}

enum Message {
    Warning(String),
    Event(String),
    Finished,
}

/// The work's way to the caller's thread.
pub(crate) struct Events(Sender<Message>);

impl Events {
    pub(crate) fn tell(&self, event: &impl Serialize) {
        let _ = self.0.send(Message::Event(json(event)));
    }
}

impl Drop for Events {
    // Also when the work panics.
    fn drop(&mut self) {
        let _ = self.0.send(Message::Finished);
    }
}

/// The bytes done, and the bytes in all.
#[derive(Default)]
struct Meter(Mutex<(u64, u64)>);

impl Call<'_> {
    pub(crate) fn options(&self) -> PyResult<Options> {
        let json: String = self.options.extract()?;
        parse_options(&json).or_raise(self.options.py())
    }

    /// The result of `work`, as JSON.
    pub(crate) fn report<R: Serialize>(
        &self,
        work: impl FnOnce(&Options) -> reslice::Result<R> + Send,
    ) -> PyResult<String> {
        self.run(|options| Ok(json(&work(options)?)))
    }

    pub(crate) fn run<R: Send>(
        &self,
        work: impl FnOnce(&Options) -> reslice::Result<R> + Send,
    ) -> PyResult<R> {
        self.run_with(self.options()?, |options, _| work(options))
    }

    /// An exception from a signal handler or a callback stops `work`, and is raised once that has cleared up.
    pub(crate) fn run_with<R: Send>(
        &self,
        mut options: Options,
        work: impl FnOnce(&Options, &Events) -> reslice::Result<R> + Send,
    ) -> PyResult<R> {
        let py = self.options.py();
        let (sender, mut receiver) = mpsc::channel();
        let meter = Arc::new(Meter::default());
        let warnings = sender.clone();
        let counted = meter.clone();
        options.control = Default::default();
        options.control.notes =
            Notes::with_listener(move |text| drop(warnings.send(Message::Warning(text.into()))))
                .with_spelling(spell);
        options.control.progress = Some(Arc::new(move |done, total| counted.set(done, total)));
        let options = &options;
        let events = Events(sender);
        thread::scope(|scope| {
            let builder = thread::Builder::new()
                .name("reslice".into())
                .stack_size(STACK_BYTES);
            let worker = builder.spawn_scoped(scope, move || work(options, &{ events }))?;
            let attended = self.attend(&mut receiver, &meter, options);
            options.control.stop.store(true, Ordering::Relaxed);
            let result = py
                .detach(|| worker.join())
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            attended?;
            result.or_raise(py)
        })
    }

    fn attend(
        &self,
        receiver: &mut Receiver<Message>,
        meter: &Meter,
        options: &Options,
    ) -> PyResult<()> {
        let py = self.options.py();
        let mut shown = (0, 0);
        loop {
            let receiver = &mut *receiver;
            let message = py.detach(move || receiver.recv_timeout(TICK));
            py.check_signals()?;
            let now = *meter.lock();
            if let Some(progress) = &self.progress
                && now != shown
            {
                shown = now;
                progress.call1(now)?;
            }
            if let Some(should_stop) = &self.should_stop
                && should_stop.call0()?.is_truthy()?
            {
                options.control.stop.store(true, Ordering::Relaxed);
            }
            match (message, &self.tell) {
                (Ok(Message::Warning(text)), _) => {
                    drop(self.warn.call1((reslice_cli::printable_lines(&text),))?)
                }
                (Ok(Message::Event(event)), Some(tell)) => drop(tell.call1((event,))?),
                (Ok(Message::Finished) | Err(RecvTimeoutError::Disconnected), _) => return Ok(()),
                (Ok(Message::Event(_)) | Err(RecvTimeoutError::Timeout), _) => {}
            }
        }
    }
}

impl Meter {
    /// Threads report out of order, and a new total means a new batch of files.
    fn set(&self, done: u64, total: u64) {
        let mut state = self.lock();
        let (done_before, total_before) = *state;
        if total == total_before {
            *state = (done.max(done_before), total);
        } else {
            *state = (done, total);
        }
    }

    fn lock(&self) -> MutexGuard<'_, (u64, u64)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Reads a JSON object of keywords.
fn parse_options(json: &str) -> reslice::Result<Options> {
    let mut keywords: serde_json::Map<_, _> = serde_json::from_str(json)
        .map_err(|cause| Error::invalid(format!("the options cannot be read: {cause}")))?;
    for value in keywords.values() {
        refuse_credentials(value)?;
    }
    // A mapped file that shrinks raises SIGBUS, and a handler for that does not last in another's process:
    // Lightning, for one, resets every signal after `fit`.
    let no_mmap = keywords.entry("no_mmap").or_insert(true.into());
    if no_mmap == false {
        reslice::guard_mappings();
    }
    // serde does not say which key an error is about, so each is read alone first.
    for (name, value) in &keywords {
        if let Err(cause) = serde_json::from_value::<Options>(serde_json::json!({ name: value })) {
            return Err(Error::invalid(format!("{name}: {cause}")));
        }
    }
    serde_json::from_value(keywords.into()).map_err(|cause| Error::invalid(cause.to_string()))
}

/// Messages quote options, also those that were not meant to get a URL.
fn refuse_credentials(option: &serde_json::Value) -> reslice::Result<()> {
    match option {
        serde_json::Value::String(text) => Ok(Location::refuse_credentials(text)?),
        serde_json::Value::Array(items) => items.iter().try_for_each(refuse_credentials),
        _ => Ok(()),
    }
}

fn json(value: &impl Serialize) -> String {
    // Reports hold only numbers, strings and maps with string keys, which cannot fail.
    serde_json::to_string(value).unwrap_or_default()
}

pub(crate) fn place(path: impl AsRef<OsStr>) -> reslice::Result<Location> {
    Ok(Location::parse(path)?)
}
