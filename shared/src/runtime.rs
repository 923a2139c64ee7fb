//! The runtime of a thread that carries traffic.

use tokio::runtime::Builder;

/// Sockets that are served before what they produced leaves on the link. With all of them at once, requests
/// travel in one convoy, and server, agent and origin take turns to work.
const WAVE: usize = 20;
/// Tasks between two looks at the sockets: enough for a wave to finish before the next joins it.
const TASKS_IN_A_WAVE: u32 = 256;

pub fn builder() -> Builder {
    let mut builder = Builder::new_current_thread();
    builder.max_io_events_per_tick(WAVE).event_interval(TASKS_IN_A_WAVE);
    builder
}
