//! The transport of a link, from the socket up:
//!
//! - [`wire`] keeps russh's loop from ever blocking on the socket, and notes signs of life;
//! - [`ssh`] logs in and opens the two channels;
//! - [`control`] carries messages on one of them;
//! - [`mux`] runs HTTP/2 on the other, with a [`stream`] for each origin connection, and [`window`] sizes
//!   their flow control.

mod channel;
pub mod control;
pub mod mux;
mod outbox;
pub mod ssh;
pub mod stream;
pub mod window;
pub mod wire;

use std::time::Duration;

/// How often the dialling end pings.
pub const PING_INTERVAL: Duration = Duration::from_secs(4);
/// A link on which no byte has arrived for this long is dead.
pub const DEAD_AFTER: Duration = Duration::from_secs(13);
