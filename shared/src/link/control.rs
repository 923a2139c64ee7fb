//! The control channel of a link.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::StreamExt;
use russh::Channel;
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};

use super::channel::{ChannelIo, End};
use super::outbox::Outbox;
use super::wire::Wire;
use crate::protocol::Message;
use crate::text::printable;

/// Room for an agent's registrations, or the answers to them.
pub const AGENT_BACKLOG: usize = 4 << 20;
/// Room for all of a server's tunnels.
pub const PEER_BACKLOG: usize = 256 << 20;
/// The longest message that a server may send.
pub const MAX_SERVER_MESSAGE: usize = 1 << 20;
/// Above this backlog, messages that are only for show are dropped.
const BUSY_BACKLOG: usize = 32 << 10;

pub struct Receiver {
    lines: FramedRead<ChannelIo, AnyDelimiterCodec>,
    sender: Sender,
    max_message: usize,
}

/// Sends without waiting. A link whose other end lets too much pile up is closed.
#[derive(Clone)]
pub struct Sender {
    outbox: Arc<Outbox>,
    wire: Arc<Wire>,
    max_backlog: usize,
}

pub fn open(
    channel: Channel<impl End>,
    wire: &Arc<Wire>,
    max_message: usize,
    max_backlog: usize,
) -> (Sender, Receiver) {
    let io = ChannelIo::new(channel, wire, false);
    let sender = Sender { outbox: io.outbox.clone(), wire: wire.clone(), max_backlog };
    let codec = AnyDelimiterCodec::new_with_max_length(b"\n".to_vec(), Vec::new(), max_message);
    (sender.clone(), Receiver { lines: FramedRead::with_capacity(io, codec, 512), sender, max_message })
}

impl Receiver {
    /// The next message. Pongs are also timed here; pings are left for the caller to answer. Cancel-safe.
    pub async fn next(&mut self) -> Result<Message> {
        let line = match self.lines.next().await {
            Some(Ok(line)) => line,
            Some(Err(AnyDelimiterCodecError::Io(error))) => bail!(error),
            Some(Err(_)) => bail!("a control message is longer than {} bytes", self.max_message),
            None => bail!("the connection closed"),
        };
        match serde_json::from_slice(&line) {
            Ok(message) => {
                if matches!(message, Message::Pong { .. }) {
                    self.sender.wire.ponged();
                }
                Ok(message)
            }
            Err(error) => bail!("a control message cannot be read: {}", printable(&error.to_string())),
        }
    }
}

impl Sender {
    pub fn send(&self, message: &Message) {
        if self.outbox.backlog() > self.max_backlog {
            return self.wire.closed().cancel();
        }
        if let Ok(json) = serde_json::to_vec(message) {
            self.outbox.push([json.as_slice(), b"\n"]);
        }
    }

    pub fn send_unless_busy(&self, message: &Message) {
        if self.outbox.backlog() < BUSY_BACKLOG {
            self.send(message);
        }
    }

    pub fn ping(&self) {
        self.wire.pinged();
        self.send(&Message::Ping);
    }
}
