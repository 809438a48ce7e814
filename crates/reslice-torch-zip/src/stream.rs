//! A file as the pickle reader streams it.

use reslice_core::{Error, Span};
use reslice_pickle::Stream;

/// Small enough to stay in the processor's cache.
const LOCAL_WINDOW: usize = 256 << 10;
/// Each window is a request.
const REMOTE_WINDOW: usize = 16 << 20;

/// Hands `read` the pickle at the start of `span`, with a window that suits the store.
pub fn with_stream<T>(span: &Span, read: impl FnOnce(&Stream<Error>) -> T) -> T {
    read(&Stream {
        len: span.len(),
        window: if span.source().is_remote() {
            REMOTE_WINDOW
        } else {
            LOCAL_WINDOW
        },
        read_at: &|offset, buffer| Ok(span.read_at(offset, buffer)?),
    })
}
