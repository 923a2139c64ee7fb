//! The public listeners, and the sockets that are on their way from there to a server.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tealway_shared::handoff::Entrance;
use tealway_shared::net;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::child::Child;
use super::fleet::Fleet;
use super::{Supervisor, sniff};

/// Past this, the oldest that has not said which colour it wants is given the active one.
const MAX_UNSORTED: usize = 1024;
/// Past this, connections wait in the kernel's queue instead.
const MAX_WAITING: usize = 1024;
/// How long a socket waits for a server that can take it.
const MAX_WAIT: Duration = Duration::from_secs(30);
const REBIND_AFTER: Duration = Duration::from_secs(1);

/// What a listener is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Port {
    Http,
    Https,
    Ssh,
    ColourSsh(String),
    Tcp(u16),
}

#[derive(Default)]
pub struct Door {
    pub listeners: BTreeMap<Port, Listener>,
    /// Sockets whose first bytes are awaited, oldest first.
    pub unsorted: BTreeMap<u64, Unsorted>,
    pub waiting: VecDeque<Waiting>,
    arrivals: u64,
    /// Granted ports that could not be bound, and when that was last tried.
    unbound: BTreeMap<u16, Instant>,
}

pub struct Listener {
    pub socket: Arc<TcpListener>,
    _task: AbortOnDropHandle<()>,
}

pub struct Unsorted {
    pub port: Port,
    pub socket: Arc<TcpStream>,
    _task: AbortOnDropHandle<()>,
}

pub struct Waiting {
    pub port: Port,
    pub socket: Arc<dyn AsFd + Send + Sync>,
    /// `None` is whichever colour is active when it is handed over.
    colour: Option<String>,
    since: Instant,
}

impl Port {
    fn entrance(&self) -> Entrance {
        match self {
            Self::Http => Entrance::Http,
            Self::Https => Entrance::Https,
            Self::Ssh | Self::ColourSsh(_) => Entrance::Ssh,
            Self::Tcp(port) => Entrance::Tcp(*port),
        }
    }

    pub fn setting(&self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
            Self::Ssh => "ssh",
            Self::ColourSsh(_) => "colour-ssh",
            Self::Tcp(_) => "authorized-keys",
        }
    }
}

impl Door {
    pub fn address(&self, port: &Port) -> Option<SocketAddr> {
        self.listeners.get(port)?.socket.local_addr().ok()
    }

    pub fn open(&mut self, supervisor: &Arc<Supervisor>, port: Port, listener: TcpListener) {
        let socket = Arc::new(listener);
        let task = tokio::spawn(accept(supervisor.clone(), port.clone(), socket.clone()));
        self.listeners.insert(port, Listener { socket, _task: AbortOnDropHandle::new(task) });
    }

    /// No successor will come, so a server that went on taking visitors would never become quiet.
    pub fn close(&mut self, supervisor: &Arc<Supervisor>) {
        for (port, listener) in std::mem::take(&mut self.listeners) {
            // Closing it would reset those in the kernel's queue.
            let queued = std::iter::from_fn(|| rustix::net::accept(&*listener.socket).ok());
            for socket in queued.take(MAX_WAITING) {
                self.readmit(supervisor, port.clone(), socket);
            }
        }
    }

    /// Listens on the granted TCP ports and no others, on the HTTP port's host.
    pub fn grant(&mut self, supervisor: &Arc<Supervisor>, granted: &BTreeSet<u16>) {
        self.listeners.retain(|port, _| !matches!(port, Port::Tcp(number) if !granted.contains(number)));
        self.unbound.retain(|number, _| granted.contains(number));
        let Some(host) = self.address(&Port::Http) else { return };
        for &number in granted {
            let rested = self.unbound.get(&number).is_none_or(|tried| tried.elapsed() >= REBIND_AFTER);
            let port = Port::Tcp(number);
            if self.listeners.contains_key(&port) || !rested {
                continue;
            }
            match net::listen(port.setting(), SocketAddr::new(host.ip(), number)) {
                Ok(listener) => {
                    self.unbound.remove(&number);
                    self.open(supervisor, port, listener);
                }
                Err(error) if self.unbound.insert(number, Instant::now()).is_none() => {
                    tracing::warn!("{error}")
                }
                Err(_) => {}
            }
        }
    }

    pub fn admit(&mut self, supervisor: &Arc<Supervisor>, port: Port, socket: TcpStream) {
        let socket = Arc::new(socket);
        if !matches!(port.entrance(), Entrance::Ssh | Entrance::Https) {
            return self.enqueue(port, socket, None);
        }
        if self.unsorted.len() >= MAX_UNSORTED
            && let Some((_, oldest)) = self.unsorted.pop_first()
        {
            self.enqueue(oldest.port, oldest.socket, None);
        }
        self.arrivals += 1;
        let task = tokio::spawn(sort(supervisor.clone(), self.arrivals, port.entrance(), socket.clone()));
        self.unsorted.insert(self.arrivals, Unsorted { port, socket, _task: AbortOnDropHandle::new(task) });
    }

    /// Takes a socket that an earlier supervisor accepted, or that a server never read.
    pub fn readmit(&mut self, supervisor: &Arc<Supervisor>, port: Port, socket: OwnedFd) {
        let socket = std::net::TcpStream::from(socket);
        if let Ok(socket) = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket)) {
            self.admit(supervisor, port, socket);
        }
    }

    pub fn reclaim(&mut self, supervisor: &Arc<Supervisor>, child: &Child) {
        for (entrance, socket) in child.reclaim() {
            let port = match entrance {
                Entrance::Http => Port::Http,
                Entrance::Https => Port::Https,
                Entrance::Ssh => Port::Ssh,
                Entrance::Tcp(number) => Port::Tcp(number),
            };
            self.readmit(supervisor, port, socket);
        }
    }

    fn enqueue(&mut self, port: Port, socket: Arc<TcpStream>, wanted: Option<String>) {
        let colour = match &port {
            Port::ColourSsh(colour) => wanted.or_else(|| Some(colour.clone())),
            _ => wanted,
        };
        self.waiting.push_back(Waiting { port, socket, colour, since: Instant::now() });
    }
}

impl Fleet {
    /// Hands over every waiting socket that a server can take now. It never waits.
    pub fn dispatch(&mut self) {
        let (children, active) = (&self.children, self.stored.active.as_str());
        let mut full = Vec::new();
        self.door.waiting.retain(|waiting| {
            let colour = waiting.colour.as_deref().unwrap_or(active);
            let serving = || {
                children.iter().filter(|c| c.facts.colour == colour && !c.facts.retired && !c.has_exited())
            };
            let server = match waiting.colour {
                Some(_) => serving().find(|child| child.is_live()),
                // One that is draining still takes visitors, until its successor is ready.
                None => serving().filter(|child| child.facts.proven).max_by_key(|child| child.is_live()),
            };
            let Some(server) = server else {
                // An agent has other links, and dials again.
                return waiting.colour.is_none() && waiting.since.elapsed() < MAX_WAIT;
            };
            if !full.contains(&server.facts.pid) {
                if server.offer(waiting.port.entrance(), waiting.socket.as_fd()) {
                    return false;
                }
                full.push(server.facts.pid);
            }
            // Agents that want a frozen standby must not fill the places of visitors.
            let hopeless = server.down && colour != active;
            !hopeless && waiting.since.elapsed() < MAX_WAIT
        });
    }
}

impl Supervisor {
    fn dispatch(&self, fleet: &mut Fleet) {
        let was_idle = fleet.door.waiting.len() <= 1;
        fleet.dispatch();
        if was_idle && !fleet.door.waiting.is_empty() {
            self.wake.notify_one();
        }
    }
}

async fn accept(supervisor: Arc<Supervisor>, port: Port, listener: Arc<TcpListener>) {
    loop {
        while supervisor.fleet.lock().door.waiting.len() >= MAX_WAITING {
            tokio::time::sleep(net::ACCEPT_PAUSE).await;
        }
        let (socket, _) = net::accept(&listener).await;
        let mut fleet = supervisor.fleet.lock();
        fleet.door.admit(&supervisor, port.clone(), socket);
        supervisor.dispatch(&mut fleet);
    }
}

async fn sort(supervisor: Arc<Supervisor>, number: u64, entrance: Entrance, socket: Arc<TcpStream>) {
    let wanted = sniff::wanted_colour(&socket, entrance).await;
    let mut fleet = supervisor.fleet.lock();
    if let Some(Unsorted { port, .. }) = fleet.door.unsorted.remove(&number) {
        fleet.door.enqueue(port, socket, wanted.map(|colour| colour.to_string()));
        supervisor.dispatch(&mut fleet);
    }
}
