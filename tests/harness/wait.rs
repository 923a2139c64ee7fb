//! Waiting for conditions, never for fixed times.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

/// Long enough for an overloaded machine; only a failing test waits it out.
pub const DEADLINE: Duration = secs(60);
const POLL: Duration = millis(40);

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The future's output, or a panic that names `what` at the deadline.
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("waited {DEADLINE:?} in vain: {what}"))
}

/// Asks until `check` gives a value.
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> T {
    eventually_within(DEADLINE, what, check).await
}

pub async fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Option<T>,
) -> T {
    let asking = async {
        loop {
            match check().await {
                Some(value) => return value,
                None => sleep(POLL).await,
            }
        }
    };
    timeout(limit, asking).await.unwrap_or_else(|_| panic!("waited {limit:?} in vain: {what}"))
}

/// Asks until `check` is true.
pub async fn until(what: &str, mut check: impl AsyncFnMut() -> bool) {
    eventually(what, async || check().await.then_some(())).await;
}

/// A task that ends when this is dropped.
pub struct Task<T = ()>(JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(future))
    }

    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    pub async fn join(mut self) -> T {
        (&mut self.0).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
