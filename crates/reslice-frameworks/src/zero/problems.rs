//! Collecting every fault of a save, for `verify`, where a reader needs only the first.

use reslice_core::{Error, Result};

/// What is wrong with a save. Never empty.
pub(super) struct Problems(pub(super) Vec<Error>);

pub(super) type Checked<T> = Result<T, Problems>;

impl From<Error> for Problems {
    fn from(error: Error) -> Self {
        Self(vec![error])
    }
}

impl From<Problems> for Error {
    fn from(mut problems: Problems) -> Self {
        problems.0.swap_remove(0)
    }
}

/// Every value, or else every problem.
pub(super) fn all<T, E: Into<Problems>>(
    results: impl IntoIterator<Item = Result<T, E>>,
) -> Checked<Vec<T>> {
    let mut values = Vec::new();
    let mut problems = Vec::new();
    for result in results {
        match result {
            Ok(value) => values.push(value),
            Err(error) => problems.extend(error.into().0),
        }
    }
    if problems.is_empty() {
        Ok(values)
    } else {
        Err(Problems(problems))
    }
}

/// Both values, or else the problems of both.
pub(super) fn both<A, B>(a: Checked<A>, b: Checked<B>) -> Checked<(A, B)> {
    match (a, b) {
        (Ok(a), Ok(b)) => Ok((a, b)),
        (Err(problems), Ok(_)) | (Ok(_), Err(problems)) => Err(problems),
        (Err(mut problems), Err(more)) => {
            problems.0.extend(more.0);
            Err(problems)
        }
    }
}
