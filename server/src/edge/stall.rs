//! Ending one HTTP/2 stream whose visitor has stopped reading, and sparing the rest of its connection.
//!
//! Such a stream stalls by flow control, not at the socket: it shows as a body that is not asked for more.

use std::cell::Cell;
use std::time::{Duration, Instant};

tokio::task_local! {
    /// Since when a piece of this stream's response has waited to be taken.
    static OFFERED: Cell<Option<Instant>>;
}

/// Runs a connection's streams, each with this much patience.
#[derive(Clone)]
pub(super) struct Streams(pub Duration);

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        let patience = self.0;
        let stalled = async move {
            let waited = || OFFERED.get().get().map(|since| since.elapsed()).unwrap_or_default();
            while let Some(left) = patience.checked_sub(waited()) {
                tokio::time::sleep(left).await;
            }
        };
        // Dropping the stream resets it.
        tokio::spawn(OFFERED.scope(Cell::new(None), async {
            tokio::select! { biased; _ = stream => {}, () = stalled => {} }
        }));
    }
}

/// Notes whether this task's response now waits for its visitor. Over HTTP/1.1 it does nothing.
pub(super) fn note_offer(offered: bool) {
    let _ = OFFERED.try_with(|since| since.set(offered.then(Instant::now)));
}
