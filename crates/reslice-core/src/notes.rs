//! Warnings, which libraries hand to their caller and never print.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use crate::{Allow, Error, Result};

type Listener = dyn Fn(&str) + Send + Sync;

/// Collects the warnings of one job. Clones share them, and a repeated warning counts once.
#[derive(Clone, Default)]
pub struct Notes {
    said: Arc<Mutex<(Vec<String>, HashSet<String>)>>,
    listener: Option<Arc<Listener>>,
    allowed: Vec<Allow>,
}

impl Notes {
    /// Notes that also pass each warning to `listener` as it comes.
    pub fn with_listener(listener: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), ..Self::default() }
    }

    /// The same notes, for a job that goes on past these kinds of fault.
    pub fn allowing(self, allowed: &[Allow]) -> Self {
        Self { allowed: allowed.to_vec(), ..self }
    }

    /// Whether the job goes on past this kind of fault.
    pub fn allows(&self, allow: Allow) -> bool {
        self.allowed.contains(&allow)
    }

    /// Fails with `fault`, or only warns of it if the caller allowed its kind.
    pub fn refuse(&self, allow: Allow, fault: Error) -> Result<()> {
        if !self.allows(allow) {
            return Err(Error::NotAllowed { allow, cause: Box::new(fault) });
        }
        self.warn(fault.to_string());
        Ok(())
    }

    /// Tells the user something that they may not expect.
    pub fn warn(&self, message: impl Into<String>) {
        let message = message.into();
        {
            let (ordered, seen) = &mut *self.said.lock().unwrap_or_else(PoisonError::into_inner);
            if !seen.insert(message.clone()) {
                return;
            }
            ordered.push(message.clone());
        }
        if let Some(listener) = &self.listener {
            listener(&message);
        }
    }

    /// The warnings so far, in order.
    pub fn warnings(&self) -> Vec<String> {
        self.said.lock().unwrap_or_else(PoisonError::into_inner).0.clone()
    }
}

impl fmt::Debug for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.warnings()).finish()
    }
}
