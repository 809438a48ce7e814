//! Warnings and losses, which libraries hand to their caller and never print.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Allow, Error, Hint, Loss, Message, Result, Spelling};

type Listener = dyn Fn(&str) + Send + Sync;

/// Collects the warnings and the losses of one job. Clones share them, and a repeated one counts once.
#[derive(Clone, Default)]
pub struct Notes {
    collected: Arc<Mutex<Collected>>,
    listener: Option<Arc<Listener>>,
    allowed: Vec<Allow>,
    spelling: Option<Spelling>,
}

#[derive(Default)]
struct Collected {
    warnings: Vec<String>,
    seen: HashSet<String>,
    losses: Vec<Loss>,
}

impl Notes {
    /// Notes that also pass each warning to `listener` as it comes.
    pub fn with_listener(listener: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self {
            listener: Some(Arc::new(listener)),
            ..Self::default()
        }
    }

    /// The same notes, whose texts name options as `spelling` writes them.
    pub fn with_spelling(self, spelling: Spelling) -> Self {
        Self {
            spelling: Some(spelling),
            ..self
        }
    }

    /// The same notes, for a job that goes on past these kinds of fault.
    pub fn allowing(self, allowed: &[Allow]) -> Self {
        Self {
            allowed: allowed.to_vec(),
            ..self
        }
    }

    /// Empty notes for one job, which pass each warning on to these.
    pub fn for_one_job(&self) -> Self {
        let outer = self.clone();
        let listener = Arc::new(move |warning: &str| outer.warn(warning));
        Self {
            listener: Some(listener),
            ..self.quiet()
        }
    }

    /// Empty notes with the same settings, whose warnings go nowhere.
    pub fn quiet(&self) -> Self {
        Self {
            allowed: self.allowed.clone(),
            spelling: self.spelling,
            ..Self::default()
        }
    }

    /// The text of `message` for this caller.
    pub fn spell(&self, message: impl Into<Message>) -> String {
        message
            .into()
            .spelled(self.spelling.unwrap_or(Hint::to_string))
    }

    /// Whether the job goes on past this kind of fault.
    pub fn allows(&self, allow: Allow) -> bool {
        self.allowed.contains(&allow)
    }

    /// Fails with `fault`, or only warns of it if the caller allowed its kind.
    pub fn refuse(&self, allow: Allow, fault: Error) -> Result<()> {
        if !self.allows(allow) {
            return Err(Error::NotAllowed {
                allow,
                cause: Box::new(fault),
            });
        }
        self.warn(fault);
        Ok(())
    }

    /// Tells the user something that they may not expect.
    pub fn warn(&self, message: impl Into<Message>) {
        let text = self.spell(message);
        {
            let mut collected = self.lock();
            if !collected.seen.insert(text.clone()) {
                return;
            }
            collected.warnings.push(text.clone());
        }
        if let Some(listener) = &self.listener {
            listener(&text);
        }
    }

    /// Records a part of the run that the output lacks. [`warn_of_losses`](Self::warn_of_losses) tells the user.
    pub fn lose(&self, loss: Loss) {
        let losses = &mut self.lock().losses;
        if !losses.contains(&loss) {
            losses.push(loss);
        }
    }

    /// Gives a warning for each loss so far, the one that matters most first.
    pub fn warn_of_losses(&self) {
        for loss in self.losses() {
            self.warn(loss.message());
        }
    }

    /// The losses so far, the one that matters most first.
    pub fn losses(&self) -> Vec<Loss> {
        let mut losses = self.lock().losses.clone();
        losses.sort_by_key(|loss| loss.kind);
        losses
    }

    /// The warnings so far, in order.
    pub fn warnings(&self) -> Vec<String> {
        self.lock().warnings.clone()
    }

    fn lock(&self) -> MutexGuard<'_, Collected> {
        self.collected
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.warnings()).finish()
    }
}
