//! The request of `average`.

use std::num::NonZeroUsize;

use reslice_core::{Error, Result, Setting, State, message};

use super::{Given, Options, Situation, WriteRequest, runtime};
use crate::output::Verb;

/// The most sources of one average. Each holds its index in memory, and some of its files open.
const SOURCE_LIMIT: usize = 1024;

pub(crate) struct AverageRequest {
    pub(crate) write: WriteRequest,
    /// How many of a run's newest saves are the sources.
    pub(crate) last: Option<usize>,
    /// Empty if all count alike.
    weights: Vec<f64>,
}

impl AverageRequest {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let runtime = runtime(options);
        let given = Given::of(options);
        given.check(Situation::Average, &runtime.notes)?;
        given.check(Situation::Verb(Verb::Convert), &runtime.notes)?;
        if options.state.is_some_and(|state| state != State::Model) {
            return Err(Error::invalid(message!(
                "an average has weights alone, since an optimizer's state cannot be averaged; leave out {}",
                Setting::State
            )));
        }
        let total: f64 = options.weights.iter().sum();
        let has_valid_sum = total.is_finite() && total > 0.0;
        if !options.weights.is_empty() && !has_valid_sum {
            return Err(Error::invalid(message!(
                "{} must be finite, and have a positive sum",
                Setting::Weights
            )));
        }
        Ok(Self {
            write: WriteRequest::resolve(options, Verb::Convert, runtime)?,
            last: options.last.map(NonZeroUsize::get),
            weights: options.weights.clone(),
        })
    }

    /// The weight of each of `count` sources.
    pub(crate) fn weights_for(&self, count: usize) -> Result<Vec<f64>> {
        if count > SOURCE_LIMIT {
            return Err(Error::limit(format!(
                "an average of {count} sources is over the limit of {SOURCE_LIMIT}"
            )));
        }
        match self.weights.len() {
            0 => Ok(vec![1.0; count]),
            given if given == count => Ok(self.weights.clone()),
            given => Err(Error::invalid(message!(
                "{} has {given} numbers, but there are {count} sources",
                Setting::Weights
            ))),
        }
    }
}
