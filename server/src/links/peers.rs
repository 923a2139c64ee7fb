//! Finding peers, and holding a link to each, over which their tunnels can be used.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tealway_shared::discovery::{Discovery, Resolver};
use tealway_shared::greeting::Greeting;
use tealway_shared::link::control;
use tealway_shared::link::mux::Opener;
use tealway_shared::link::ssh::{Dialled, MAX_REKEY_BYTES, Session};
use tealway_shared::link::window::Buffers;
use tealway_shared::protocol::{Hello, Message, PEER_USER, Tunnel};
use tealway_shared::{backoff, net};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{Link, Transport};
use crate::grants::naming::Names;
use crate::routes::{Binding, Claim, Source, ago};
use crate::settings::Settings;
use crate::state::Server;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(2);
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// An address that led to this very server may lead elsewhere later.
const RECHECK_SELF: Duration = Duration::from_secs(60);

pub struct Peers {
    book: watch::Sender<Book>,
    /// By instance.
    links: Mutex<BTreeMap<String, Arc<Link>>>,
    heard: AtomicBool,
    patience_ends: Instant,
}

/// Where peers are said to be.
#[derive(Default)]
struct Book {
    /// From DNS; `None` until it has answered, if it is asked at all.
    listed: Option<BTreeSet<SocketAddr>>,
    /// From the supervisor, likewise.
    siblings: Option<BTreeSet<SocketAddr>>,
    /// Peers that have dialled this server, with how many links each.
    callers: BTreeMap<SocketAddr, usize>,
    /// Addresses that have shown the host key.
    proven: BTreeSet<SocketAddr>,
    /// Addresses whose tunnels have all been heard.
    synced: BTreeSet<SocketAddr>,
}

/// Keeps a peer that dialled this server in the book.
pub struct CallerNote<'a>(&'a Peers, SocketAddr);

impl Book {
    fn expected(&self) -> impl Iterator<Item = &SocketAddr> {
        self.listed.iter().chain(&self.siblings).flatten()
    }

    fn wanted(&self) -> BTreeSet<SocketAddr> {
        self.expected().chain(self.callers.keys()).copied().collect()
    }

    /// Whether the server may be ready, given by how much `--peer-wait` has passed, if it has.
    fn is_enough(&self, overdue: Option<Duration>) -> bool {
        let known = self.listed.is_some() && self.siblings.is_some();
        // A peer that has proved itself is only slow, and its tunnels are worth one more wait.
        let grace = if self.proven.is_subset(&self.synced) { Duration::ZERO } else { DIAL_TIMEOUT };
        let all = known && self.expected().all(|address| self.synced.contains(address));
        all || overdue.is_some_and(|overdue| overdue >= grace)
    }
}

impl Peers {
    pub fn new(settings: &Settings) -> Self {
        let book = Book {
            listed: settings.peers.is_empty().then(BTreeSet::new),
            siblings: (!settings.handoff).then(BTreeSet::new),
            ..Book::default()
        };
        let patience_ends = Instant::now() + settings.common.waits.peer_wait;
        Self { book: watch::Sender::new(book), links: Mutex::default(), heard: false.into(), patience_ends }
    }

    /// Once true it stays so: a peer that appears later must not take this server out of service.
    pub fn have_been_heard(&self) -> bool {
        if self.book.borrow().is_enough(Instant::now().checked_duration_since(self.patience_ends)) {
            self.heard.store(true, Relaxed);
        }
        self.heard.load(Relaxed)
    }

    pub fn instances(&self) -> Vec<String> {
        self.links.lock().keys().cloned().collect()
    }

    /// Whether there is a peer that clients could move to.
    pub fn any_staying(&self) -> bool {
        self.links.lock().values().any(|link| !link.is_leaving())
    }

    pub fn set_siblings(&self, addresses: Vec<SocketAddr>) {
        self.book.send_modify(|book| book.siblings = Some(addresses.into_iter().collect()));
    }

    pub fn note_caller(&self, address: SocketAddr) -> CallerNote<'_> {
        self.book.send_modify(|book| *book.callers.entry(address).or_default() += 1);
        CallerNote(self, address)
    }

    fn note_synced(&self, address: SocketAddr) {
        self.book.send_if_modified(|book| book.synced.insert(address));
        self.have_been_heard();
    }
}

impl Drop for CallerNote<'_> {
    fn drop(&mut self) {
        self.0.book.send_modify(|book| {
            book.callers.entry(self.1).and_modify(|links| *links -= 1);
            book.callers.retain(|_, links| *links > 0);
        });
    }
}

pub fn resolver(settings: &Settings) -> Result<Option<Resolver>> {
    ensure!(settings.peers.iter().all(|name| !name.tls), "--peers: peers use the SSH port; leave out tls://");
    (!settings.peers.is_empty()).then(|| Resolver::new(settings.common.dns)).transpose()
}

pub async fn keep(server: Arc<Server>, resolver: Option<Resolver>, ssh_port: u16) {
    let dialling = async {
        let mut book = server.peers.book.subscribe();
        let mut tasks: HashMap<SocketAddr, JoinHandle<()>> = HashMap::new();
        loop {
            tasks.retain(|_, task| !task.is_finished());
            let wanted = book.borrow_and_update().wanted();
            for address in wanted {
                tasks.entry(address).or_insert_with(|| {
                    server.shards.next().spawn(keep_one(server.clone(), address, ssh_port))
                });
            }
            let _ = tokio::time::timeout(LOOKUP_INTERVAL, book.changed()).await;
        }
    };
    tokio::join!(dialling, follow_dns(&server, resolver));
}

async fn follow_dns(server: &Server, resolver: Option<Resolver>) {
    let Some(resolver) = resolver else { return };
    let mut names: Vec<_> =
        server.settings.peers.iter().map(|name| Discovery::new(name.clone(), true)).collect();
    loop {
        let found =
            futures_util::future::join_all(names.iter_mut().map(|name| name.look(&resolver, drop))).await;
        let endpoints = found.iter().flat_map(|found| &found.endpoints);
        let addresses: BTreeSet<_> = endpoints
            .filter_map(|endpoint| Some(SocketAddr::new(endpoint.host.parse().ok()?, endpoint.port)))
            .collect();
        if !addresses.is_empty() {
            let listed = Some(addresses);
            server
                .peers
                .book
                .send_if_modified(|book| std::mem::replace(&mut book.listed, listed.clone()) != listed);
        }
        let hurry = if server.peers.have_been_heard() { 1 } else { 8 };
        tokio::time::sleep(LOOKUP_INTERVAL / hurry).await;
    }
}

/// Holds a link to one address. Leaving the book stops further dials, but never closes a link.
async fn keep_one(server: Arc<Server>, address: SocketAddr, ssh_port: u16) {
    let mut failures = 0;
    while server.peers.book.borrow().wanted().contains(&address) {
        let dialled = tokio::time::timeout(DIAL_TIMEOUT, dial(&server, address, ssh_port)).await;
        let outcome = match dialled.context("no answer").flatten() {
            Ok(dialled) => hold(&server, address, dialled).await,
            Err(error) => Err(error),
        };
        failures = if outcome.is_ok() { 1 } else { failures + 1 };
        if let (Err(error), 4) = (outcome, failures) {
            tracing::warn!(%address, "cannot link to a peer: {error:#}");
        }
        // A peer that has just dialled in is up, whatever happened before.
        let called = server.peers.book.borrow().callers.contains_key(&address);
        let (pause, mut book) = (backoff::pause(failures, fastrand::f64()), server.peers.book.subscribe());
        let _ =
            tokio::time::timeout(pause, book.wait_for(|book| !called && book.callers.contains_key(&address)))
                .await;
    }
    server.peers.book.send_modify(|book| {
        book.proven.remove(&address);
        book.synced.remove(&address);
    });
}

async fn dial(server: &Server, address: SocketAddr, ssh_port: u16) -> Result<Dialled> {
    let socket = TcpStream::connect(address).await?;
    net::tune(&socket);
    let fingerprints = server.fingerprints();
    let greeting =
        Greeting { colour: None, key_hints: fingerprints.iter().map(|key| key.hint().to_owned()).collect() };
    let mut session = Session::start(Box::new(socket), &greeting, MAX_REKEY_BYTES).await?;
    let shared = fingerprints.iter().position(|key| *key == session.host_key);
    let shared =
        shared.with_context(|| format!("its host key {} is not one of this server's", session.host_key))?;
    server.peers.book.send_if_modified(|book| book.proven.insert(address));
    ensure!(
        session.log_in(PEER_USER, server.host_keys[shared].clone(), None).await?,
        "it refused the host key"
    );
    session
        .greet(Hello { instance: server.instance.clone(), ssh_port: Some(ssh_port), ..Hello::default() })
        .await
}

/// Returns when the address is worth dialling again.
async fn hold(server: &Arc<Server>, address: SocketAddr, dialled: Dialled) -> Result<()> {
    let Dialled { session, welcome, sender, mut receiver, data } = dialled;
    let (peers, instance) = (&server.peers, welcome.instance);
    if instance == server.instance {
        drop(session);
        peers.note_synced(address);
        tokio::time::sleep(RECHECK_SELF).await;
        return Ok(());
    }
    // All of a peer's tunnels share this link, so it may use all of the server's memory.
    let buffers = Buffers::new(server.settings.common.limits.max_buffer, server.buffers.clone());
    let opener = Opener::start(data, &session.wire, buffers).await?;
    let link = Link::new(session.wire.clone(), &instance, Transport::Peer(opener, sender.clone()));
    let first = peers.links.lock().entry(instance.clone()).or_insert_with(|| link.clone()).clone();
    if !Arc::ptr_eq(&first, &link) {
        // Two addresses of one peer count once. The second is synced when it has seen the same list.
        while !matches!(receiver.next().await, Ok(Message::Synced) | Err(_)) {}
        drop(session);
        peers.note_synced(address);
        first.wire.closed().cancelled().await;
        return Ok(());
    }

    tracing::info!(%address, instance, colour = welcome.colour, "linked to a peer");
    let parting = tokio::select! {
        _ = link.watch(&server.routes) => false,
        ended = listen(server, &link, address, &sender, &mut receiver) => ended.is_ok(),
    };
    link.bindings().iter().for_each(|binding| server.routes.remove(binding));
    peers.links.lock().remove(&instance);
    tracing::info!(%address, instance, "a peer's link ended");
    if parting {
        // Its streams finish here, while the address is dialled again.
        let server = server.clone();
        tokio::spawn(async move {
            let answering = async { while receiver.next().await.is_ok() {} };
            tokio::select! { () = link.idle() => {}, _ = link.watch(&server.routes) => {}, () = answering => {} }
            drop(session);
        });
    }
    Ok(())
}

/// Follows a peer's announcements, until it says goodbye or the link breaks.
async fn listen(
    server: &Server,
    link: &Arc<Link>,
    address: SocketAddr,
    sender: &control::Sender,
    receiver: &mut control::Receiver,
) -> Result<()> {
    let mut bindings: HashMap<u64, Arc<Binding>> = HashMap::new();
    loop {
        let remove =
            |binding: Option<Arc<Binding>>| binding.iter().for_each(|gone| server.routes.remove(gone));
        match receiver.next().await? {
            Message::Register(tunnel) => {
                let Some(binding) = relayed(server, link, *tunnel) else { continue };
                server.routes.insert(&binding, Claim::Relayed);
                remove(bindings.insert(binding.tunnel.id, binding));
            }
            Message::Unregister { id } => remove(bindings.remove(&id)),
            Message::State { id, state } => {
                bindings.get(&id).into_iter().for_each(|binding| server.routes.restate(binding, Some(state)));
            }
            Message::Redial { .. } => {
                link.leaving.store(true, Relaxed);
                bindings.values().for_each(|binding| binding.pool.flush());
            }
            Message::Synced => server.peers.note_synced(address),
            Message::Ping => sender.send(&Message::Pong { spread_ms: 0 }),
            Message::Bye => return Ok(()),
            _ => {}
        }
    }
}

/// `None` for a tunnel whose policy this server could not enforce.
fn relayed(server: &Server, link: &Arc<Link>, mut tunnel: Tunnel) -> Option<Arc<Binding>> {
    let relayed = tunnel.relayed.take()?;
    let lacking = tunnel
        .unsupported()
        .or((tunnel.policy.owner_token.is_some() && server.preevy.is_none()).then_some("--preevy"));
    if let Some(lacking) = lacking {
        tracing::warn!(
            url = relayed.url,
            lacking,
            "not relaying to a tunnel that needs what this server lacks"
        );
        return None;
    }
    let source =
        Source { owner: relayed.owner, agent: relayed.agent_instance, started: ago(relayed.agent_uptime_ms) };
    let (names, offered) = (Names { routes: relayed.routes, url: relayed.url }, ago(tunnel.age_ms));
    Some(Binding::new(link.clone(), tunnel, source, names, offered))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_dns_only_a_peer_that_is_still_answering_prolongs_the_wait() {
        let peer = SocketAddr::from(([127, 0, 0, 1], 2222));
        let mut book = Book { siblings: Some([].into()), proven: [peer].into(), ..Book::default() };
        assert!(!book.is_enough(Some(Duration::ZERO)));
        assert!(book.is_enough(Some(DIAL_TIMEOUT)));

        book.synced.insert(peer);
        assert!(!book.is_enough(None));
        assert!(book.is_enough(Some(Duration::ZERO)));
    }
}
