//! The routes of a running server: lock-free to read, and told to peers as they change.

mod binding;
mod choose;
pub mod search;
mod table;

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tealway_shared::link::control;
use tealway_shared::protocol::{Message, TunnelState};
use tokio::sync::Notify;

pub use self::binding::{Binding, Lease, Source, ago};
pub use self::table::Claim;
use self::table::Table;

pub type Route = table::Route<Binding>;

/// For this long after its wait, a tunnel that has gone gives 503 instead of 404.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 100_000;
/// Waiting requests are woken in this many groups, so that one change does not wake them all.
const STRIPES: usize = 256;

/// The key of a TCP tunnel. No host can look like it.
pub fn port_key(port: u16) -> String {
    format!(":{port}")
}

pub struct Routes {
    snapshot: ArcSwap<Table<Binding>>,
    /// Held while the table changes, so that peers hear of changes in their order.
    books: Mutex<Books>,
    changes: [Notify; STRIPES],
    hasher: RandomState,
    memory: Duration,
}

#[derive(Default)]
struct Books {
    /// Only these are announced and relayed to, which is why a relay has one hop and no loop.
    direct: HashMap<u64, Arc<Binding>>,
    subscribers: HashMap<u64, control::Sender>,
    next_subscriber: u64,
    gone: VecDeque<(Instant, String)>,
    /// Relayed bindings whose key another owner still holds, as when a peer reads new grants first.
    contenders: HashMap<String, Vec<Arc<Binding>>>,
}

/// A peer's interest in this server's tunnels, until dropped.
pub struct Subscription<'a>(&'a Routes, u64);

impl Routes {
    pub fn new(tunnel_wait: Duration) -> Self {
        Self {
            snapshot: ArcSwap::default(),
            books: Mutex::default(),
            changes: std::array::from_fn(|_| Notify::new()),
            hasher: RandomState::new(),
            memory: tunnel_wait + REMEMBERED_FOR,
        }
    }

    pub fn get(&self, key: &str) -> Option<Arc<Route>> {
        self.snapshot.load().get(key).cloned()
    }

    /// Every binding, relayed ones too. One with several names comes once for each.
    pub fn all(&self) -> Vec<Arc<Binding>> {
        self.snapshot.load().routes().flat_map(|route| route.bindings.iter().cloned()).collect()
    }

    /// The bindings on this server's own links.
    pub fn direct(&self) -> Vec<Arc<Binding>> {
        self.books.lock().direct.values().cloned().collect()
    }

    pub fn direct_count(&self) -> usize {
        self.books.lock().direct.len()
    }

    pub fn direct_by_id(&self, id: u64) -> Option<Arc<Binding>> {
        self.books.lock().direct.get(&id).cloned()
    }

    /// Returns false if another owner keeps one of its names. A relayed binding takes each once it is free.
    pub fn insert(&self, binding: &Arc<Binding>, claim: Claim) -> bool {
        let mut books = self.books.lock();
        let mut table = Table::clone(&self.snapshot.load());
        let mut elders = Vec::new();
        for key in &binding.names.routes {
            elders.extend(table.get(key).cloned());
            match (table.insert(key, binding, claim), claim) {
                (true, _) => {}
                (false, Claim::Relayed) => {
                    books.contenders.entry(key.clone()).or_default().push(binding.clone())
                }
                (false, _) => return false,
            }
        }
        binding.names.routes.iter().for_each(|key| books.admit_contenders(&mut table, key, None));
        // A newcomer often means that an older link has died unnoticed. A peer's view of one agent does not.
        for elder in elders.iter().flat_map(|route| &route.bindings) {
            let same_agent = elder.source.agent == binding.source.agent;
            if !(elder.link.is_peer()
                || Arc::ptr_eq(&elder.link, &binding.link)
                || same_agent && claim == Claim::Relayed)
            {
                elder.link.doubt();
            }
        }
        self.snapshot.store(Arc::new(table));
        binding.link.attach(binding);
        if !binding.link.is_peer() {
            books.direct.insert(binding.id, binding.clone());
            books.announce(|| Message::Register(Box::new(binding.announcement())));
        }
        self.wake(binding);
        true
    }

    pub fn remove(&self, binding: &Binding) {
        let (mut books, now) = (self.books.lock(), Instant::now());
        let mut table = Table::clone(&self.snapshot.load());
        for key in &binding.names.routes {
            if table.remove(key, binding.id, now) {
                books.gone.push_back((now, key.clone()));
            }
            books.admit_contenders(&mut table, key, Some(binding.id));
        }
        self.expire(&mut books, &mut table);
        self.snapshot.store(Arc::new(table));
        binding.mark_removed();
        binding.link.detach(binding);
        if books.direct.remove(&binding.id).is_some() {
            books.announce(|| Message::Unregister { id: binding.id });
        }
        self.wake(binding);
    }

    /// Sets a binding's state, or with `None` only passes on that its link's has changed.
    pub fn restate(&self, binding: &Binding, state: Option<TunnelState>) {
        let books = self.books.lock();
        state.into_iter().for_each(|state| binding.set_state(state));
        if books.direct.contains_key(&binding.id) {
            books.announce(|| Message::State { id: binding.id, state: binding.state() });
        }
        self.wake(binding);
    }

    /// Forgets tunnels that went long ago.
    pub fn sweep(&self) {
        let mut books = self.books.lock();
        let mut table = Table::clone(&self.snapshot.load());
        self.expire(&mut books, &mut table);
        self.snapshot.store(Arc::new(table));
    }

    /// Tells a peer of every direct tunnel, now and as they change.
    pub fn subscribe(&self, peer: control::Sender) -> Subscription<'_> {
        let mut books = self.books.lock();
        for binding in books.direct.values() {
            peer.send(&Message::Register(Box::new(binding.announcement())));
        }
        peer.send(&Message::Synced);
        books.next_subscriber += 1;
        let number = books.next_subscriber;
        books.subscribers.insert(number, peer);
        Subscription(self, number)
    }

    pub fn has_subscribers(&self) -> bool {
        !self.books.lock().subscribers.is_empty()
    }

    /// Notified when the route may have changed.
    fn changes(&self, key: &str) -> &Notify {
        &self.changes[self.hasher.hash_one(key) as usize % STRIPES]
    }

    fn wake(&self, binding: &Binding) {
        binding.names.routes.iter().for_each(|key| self.changes(key).notify_waiters());
    }

    fn expire(&self, books: &mut Books, table: &mut Table<Binding>) {
        loop {
            let crowded = books.gone.len() > MAX_REMEMBERED;
            match books.gone.pop_front_if(|(when, _)| crowded || when.elapsed() > self.memory) {
                Some((when, key)) => table.forget(&key, when),
                None => return,
            }
        }
    }
}

impl Books {
    fn admit_contenders(&mut self, table: &mut Table<Binding>, key: &str, withdrawn: Option<u64>) {
        let Some(waiting) = self.contenders.get_mut(key) else { return };
        waiting
            .retain(|binding| Some(binding.id) != withdrawn && !table.insert(key, binding, Claim::Relayed));
        if waiting.is_empty() {
            self.contenders.remove(key);
        }
    }

    fn announce(&self, message: impl FnOnce() -> Message) {
        if !self.subscribers.is_empty() {
            let message = message();
            self.subscribers.values().for_each(|peer| peer.send(&message));
        }
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.0.books.lock().subscribers.remove(&self.1);
    }
}
