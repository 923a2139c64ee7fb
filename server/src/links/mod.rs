//! Links of every kind, behind one way to open a stream.

mod agent;
mod handler;
pub mod login;
pub mod peers;
mod publisher;
mod relay;
pub mod stock;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tealway_shared::link::mux::Opener;
use tealway_shared::link::stream::{Accepted, Connect, Receipt, Refusal};
use tealway_shared::link::wire::Wire;
use tealway_shared::link::{PING_INTERVAL, coarse, control, window};
use tealway_shared::pipe::BoxPipe;
use tealway_shared::protocol::{Message, Served};
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;

use crate::routes::{Binding, Routes};

/// A link that is used after this long without a sign of life is pinged.
const FRESH_FOR: Duration = Duration::from_millis(500);
/// How often a link in doubt is looked at.
const CLOSE_WATCH: Duration = Duration::from_millis(250);
/// A little over the agents' own interval, so that an idle link needs only their pings.
const HEARTBEAT: Duration = PING_INTERVAL.saturating_add(Duration::from_secs(1));
const POOLED_FOR: Duration = Duration::from_secs(30);
/// A peer cannot tell a pooled stream from a busy one, and is not empty while it has either.
const POOLED_FOR_PEER: Duration = Duration::from_secs(1);
/// Longer than an agent's own limit on a dial.
const OPEN_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Link {
    pub wire: Arc<Wire>,
    pub label: String,
    /// The thread that it runs on.
    pub home: tokio::runtime::Handle,
    transport: Transport,
    bindings: Mutex<HashMap<u64, Arc<Binding>>>,
    load: AtomicUsize,
    single_homed: AtomicBool,
    /// It leads to a peer that is retired or draining.
    leaving: AtomicBool,
    doubted: Mutex<Option<Instant>>,
    ping_wanted: Notify,
}

enum Transport {
    Agent(Opener, control::Sender),
    Peer(Opener, control::Sender),
    Stock(Arc<stock::stream::Channels>),
}

pub struct Opened {
    pub pipe: BoxPipe,
    pub accepted: Accepted,
    /// For a stream that was not waited for: where its refusal will show.
    pub receipt: Receipt,
}

impl Link {
    fn new(wire: Arc<Wire>, label: &str, transport: Transport) -> Arc<Self> {
        Arc::new(Self {
            wire,
            label: tealway_shared::text::printable(&label.chars().take(80).collect::<String>()),
            single_homed: matches!(transport, Transport::Stock(_)).into(),
            transport,
            home: tokio::runtime::Handle::current(),
            bindings: Mutex::default(),
            load: 0.into(),
            leaving: false.into(),
            doubted: Mutex::default(),
            ping_wanted: Notify::new(),
        })
    }

    /// Opens a stream and waits until it has reached the origin, so that any failure is a refusal.
    /// A link that is merely full looks silent too, so the wait ends early only if `give_up` says so.
    pub async fn open(
        self: &Arc<Self>,
        connect: Connect,
        give_up: impl Fn() -> bool,
    ) -> Result<Opened, Refusal> {
        self.probe();
        let opening = async {
            match &self.transport {
                Transport::Stock(channels) => {
                    let pipe = Box::new(channels.open(self.clone(), connect).await?);
                    Ok(Opened { pipe, accepted: Accepted::default(), receipt: Receipt::default() })
                }
                Transport::Agent(opener, _) | Transport::Peer(opener, _) => {
                    let mut stream = opener.open(connect)?;
                    let accepted = stream.accepted().await?;
                    Ok(Opened { receipt: stream.receipt(), pipe: Box::new(stream), accepted })
                }
            }
        };
        let (mut opening, began) = (std::pin::pin!(opening), Instant::now());
        loop {
            match tokio::time::timeout(CLOSE_WATCH, &mut opening).await {
                Ok(outcome) => return outcome,
                Err(_) if give_up() => return Err(Refusal::Gone),
                Err(_) if began.elapsed() > OPEN_TIMEOUT => return Err(Refusal::Timeout),
                Err(_) => self.probe(),
            }
        }
    }

    /// Opens a stream whose first bytes can follow at once, which saves a round trip, where the link can.
    pub async fn open_ahead(
        self: &Arc<Self>,
        connect: Connect,
        give_up: impl Fn() -> bool,
    ) -> Result<Opened, Refusal> {
        let (Transport::Agent(opener, _) | Transport::Peer(opener, _)) = &self.transport else {
            return self.open(connect, give_up).await;
        };
        self.probe();
        let stream = opener.open(connect)?;
        Ok(Opened { receipt: stream.receipt(), pipe: Box::new(stream), accepted: Accepted::default() })
    }

    /// Whether [`Self::open_with`] can take this many bytes.
    pub fn can_send_ahead(&self, count: usize) -> bool {
        !self.is_stock() && count <= window::LEAST
    }

    /// Opens a stream with its first bytes behind the CONNECT, and waits for the answer. `None` means
    /// that none came, so they may have been delivered.
    pub async fn open_with(&self, connect: Connect, first: &[u8]) -> Option<Result<BoxPipe, Refusal>> {
        let (Transport::Agent(opener, _) | Transport::Peer(opener, _)) = &self.transport else {
            return Some(Err(Refusal::Gone));
        };
        self.probe();
        let mut stream = match opener.open(connect) {
            Ok(stream) => stream,
            Err(refusal) => return Some(Err(refusal)),
        };
        let opening = async { stream.write_all(first).await.ok().zip(stream.accepted().await.ok()) };
        match tokio::time::timeout(OPEN_TIMEOUT, opening).await.ok()? {
            Some(_) => Some(Ok(Box::new(stream))),
            None => stream.receipt().get().copied().map(Err),
        }
    }

    pub fn report(&self, served: Served) {
        if let Transport::Agent(_, control) | Transport::Peer(_, control) = &self.transport {
            control.send_unless_busy(&Message::Served(served));
        }
    }

    /// A stock client's link has a spool instead.
    pub fn buffers(&self) -> Option<&Arc<window::Buffers>> {
        match &self.transport {
            Transport::Agent(opener, _) | Transport::Peer(opener, _) => Some(opener.buffers()),
            Transport::Stock(_) => None,
        }
    }

    pub fn is_peer(&self) -> bool {
        matches!(self.transport, Transport::Peer(..))
    }

    pub fn is_stock(&self) -> bool {
        matches!(self.transport, Transport::Stock(_))
    }

    pub fn is_single_homed(&self) -> bool {
        self.single_homed.load(Relaxed)
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.load(Relaxed)
    }

    pub fn is_fresh(&self) -> bool {
        self.wire.heard().elapsed() < FRESH_FOR
    }

    pub fn is_doubtful(&self) -> bool {
        self.wire.is_silent() || self.doubted.lock().is_some_and(|since| self.wire.heard() < since)
    }

    /// Has the link prove that it is alive before it is preferred again.
    pub fn doubt(&self) {
        *self.doubted.lock() = Some(Instant::now());
        self.ping_wanted.notify_one();
    }

    /// Finds out soon whether a link that is about to be used has gone silent.
    pub fn probe(&self) {
        if !self.is_fresh() {
            self.ping_wanted.notify_one();
        }
    }

    /// Returns the new load.
    pub fn add_load(&self) -> usize {
        let load = self.load.fetch_add(1, SeqCst) + 1;
        if let Transport::Stock(channels) = &self.transport {
            channels.wanted.notify_waiters();
        }
        load
    }

    pub fn remove_load(&self) {
        self.load.fetch_sub(1, SeqCst);
    }

    pub fn attach(&self, binding: &Arc<Binding>) {
        self.bindings.lock().insert(binding.id, binding.clone());
    }

    pub fn detach(&self, binding: &Binding) {
        self.bindings.lock().remove(&binding.id);
    }

    fn load(&self) -> usize {
        self.load.load(SeqCst)
    }

    fn bindings(&self) -> Vec<Arc<Binding>> {
        self.bindings.lock().values().cloned().collect()
    }

    async fn idle(&self) {
        while self.load() > 0 {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }

    /// Keeps watch until the link ends, and says why it did.
    async fn watch(&self, routes: &Routes) -> &'static str {
        tokio::select! {
            reason = self.wire.ended() => reason,
            never = self.keep_up(routes) => never,
        }
    }

    async fn keep_up(&self, routes: &Routes) -> &'static str {
        let (heartbeat, pooled_for) =
            if self.is_peer() { (POOLED_FOR_PEER, POOLED_FOR_PEER) } else { (HEARTBEAT, POOLED_FOR) };
        let (mut was_doubtful, mut next_beat) = (false, coarse(Instant::now() + heartbeat));
        self.ping();
        loop {
            let wake =
                if self.wire.is_asked() || was_doubtful { Instant::now() + CLOSE_WATCH } else { next_beat };
            if tokio::time::timeout_at(wake.min(next_beat).into(), self.ping_wanted.notified()).await.is_ok()
            {
                if !self.wire.is_asked() {
                    self.ping();
                }
                // Under constant use this branch would otherwise be the only one taken.
                if Instant::now() < next_beat && self.wire.is_silent() == was_doubtful {
                    continue;
                }
            }
            if Instant::now() >= next_beat {
                next_beat = coarse(Instant::now() + heartbeat);
                // Only an agent can be relied on to ping, and its pings may be stuck behind its own bulk.
                if self.load() > 0
                    || self.wire.heard().elapsed() > PING_INTERVAL + FRESH_FOR
                    || !matches!(self.transport, Transport::Agent(..))
                {
                    self.ping();
                }
                self.bindings().iter().for_each(|binding| binding.pool.sweep(pooled_for));
                self.buffers().inspect(|buffers| buffers.refresh());
            }
            if was_doubtful != self.is_doubtful() {
                was_doubtful = !was_doubtful;
                self.bindings().iter().for_each(|binding| routes.restate(binding, None));
            }
        }
    }

    fn ping(&self) {
        match &self.transport {
            Transport::Agent(_, control) | Transport::Peer(_, control) => control.ping(),
            Transport::Stock(channels) => channels.ping(&self.wire),
        }
    }
}
