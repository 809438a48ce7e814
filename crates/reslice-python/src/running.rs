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
        let parsed =
            serde_json::from_str::<serde_json::Map<_, _>>(&self.options.extract::<String>()?);
        let parsed =
            parsed.map_err(|cause| Error::invalid(format!("the options cannot be read: {cause}")));
        let options = parsed.and_then(|mut all| {
            all.values().try_for_each(refuse_credentials)?;
            // A mapped file that shrinks raises SIGBUS, and a handler for that does not last in another's process:
            // Lightning, for one, resets every signal after `fit`.
            if all.entry("no_mmap").or_insert(true.into()) == false {
                reslice::guard_mappings();
            }
            let read = |map| serde_json::from_value::<Options>(serde_json::Value::Object(map));
            read(all.clone()).map_err(|cause| {
                let is_bad =
                    |entry: &(String, _)| read([entry.clone()].into_iter().collect()).is_err();
                let name = all
                    .into_iter()
                    .find(is_bad)
                    .map(|(name, _)| name)
                    .unwrap_or_default();
                Error::invalid(format!("{name}: {cause}"))
            })
        });
        options.or_raise(self.options.py())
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
        let (py, (sender, mut receiver), meter) = (
            self.options.py(),
            mpsc::channel(),
            Arc::new(Meter::default()),
        );
        let (warnings, counted) = (sender.clone(), meter.clone());
        options.control = Default::default();
        options.control.notes =
            Notes::with_listener(move |text| drop(warnings.send(Message::Warning(text.into()))));
        options.control.progress = Some(Arc::new(move |done, total| counted.set(done, total)));
        let (options, events) = (&options, Events(sender));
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
        let (py, mut shown) = (self.options.py(), (0, 0));
        loop {
            let receiver = &mut *receiver;
            let message = py.detach(move || receiver.recv_timeout(TICK));
            py.check_signals()?;
            let now = *meter.lock();
            if let Some(progress) = self.progress.as_ref().filter(|_| now != shown) {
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
        *state = (
            if state.1 == total {
                done.max(state.0)
            } else {
                done
            },
            total,
        );
    }

    fn lock(&self) -> MutexGuard<'_, (u64, u64)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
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
