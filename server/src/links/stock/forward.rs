//! From a forward to a tunnel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tealway_shared::names::{MAX_NAME_LEN, TunnelName};
use tealway_shared::protocol::{Kind, Tunnel, TunnelState};
use tealway_shared::text::printable;

use super::{Client, Desk};
use crate::links::publisher::Outcome;

/// The tunnel's name when `-R` gives none.
const DEFAULT_NAME: &str = "app";
/// How long the holder of a Preevy name has to show that it is alive.
const HOLDER_WAIT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);
const TWICE: &str = "this connection already publishes it; give each forward its own name";

/// A forward, in the words that its client knows it by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Forward {
    Port(String, u32),
    Socket(String),
}

/// What a link's forwards must differ in. Two with one URL would be taken for replicas, and share visitors.
#[derive(PartialEq)]
pub(super) enum Place {
    Name(String),
    Port(u16),
}

pub(super) struct Entry {
    pub name: String,
    place: Place,
}

impl Client {
    pub(super) fn add(&self, desk: &mut Desk, forward: Forward, tunnel: Tunnel) -> Outcome {
        let id = desk.next_id;
        desk.next_id += 1;
        let place = match (tunnel.port, &self.server.preevy) {
            (Some(port), _) => Place::Port(port),
            (None, Some(preevy)) => {
                Place::Name(preevy.label(&tunnel.name, desk.publisher.credential().key()))
            }
            (None, None) => Place::Name(tunnel.name.clone()),
        };
        if desk.entries.values().any(|entry| entry.place == place) || !self.channels.add(id, forward.clone())
        {
            return Err(TWICE.into());
        }
        let entry = Entry { name: printable(&tunnel.name), place };
        let state = TunnelState { stepping_back: desk.stepping_back, ..TunnelState::default() };
        let outcome = desk.publisher.offer(Tunnel { id, state, ..tunnel }.with_requirements());
        if outcome.is_ok() {
            desk.entries.insert(id, entry);
        } else {
            desk.publisher.withdraw(id);
            self.channels.remove(&forward);
        }
        outcome
    }

    /// Preevy has no replicas: a name stays with a connection that answers, and is taken from one that does
    /// not. A link to another server is no rival, since it may be this client's last.
    pub(super) async fn contest(&self, host: &str) -> Result<(), String> {
        let owner = self.desk.lock().as_ref().map(|desk| desk.publisher.owner().to_string());
        // Another key's hold is for the routes to refuse, whether or not it answers.
        let route = self.server.routes.get(host).filter(|route| Some(&route.owner) == owner.as_ref());
        let holder = route.iter().flat_map(|route| &route.bindings).find(|binding| {
            binding.link.is_stock()
                && binding.tunnel.preevy.is_some()
                && !Arc::ptr_eq(&binding.link, &self.link)
        });
        let Some(holder) = holder.map(|binding| binding.link.clone()) else { return Ok(()) };
        let asked = Instant::now();
        holder.doubt();
        while !holder.wire.closed().is_cancelled() {
            if holder.wire.heard() > asked {
                return Err("another connection holds this name".into());
            }
            if asked.elapsed() > HOLDER_WAIT {
                holder.wire.closed().cancel();
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }
}

/// `-R [NAME:]PORT:…` is HTTP for ports 80, 443 and 0, and TCP otherwise. A name with dots is a domain.
pub(super) fn tunnel_for(address: &str, port: u32) -> Result<Tunnel, String> {
    let address = address.to_ascii_lowercase();
    let mut tunnel = Tunnel::default();
    if !matches!(port, 0 | 80 | 443) {
        (tunnel.kind, tunnel.port) = (Kind::Tcp, Some(port.try_into().map_err(|_| "there is no such port")?));
    }
    if matches!(address.as_str(), "" | "*" | "localhost") || address.parse::<std::net::IpAddr>().is_ok() {
        tunnel.name = DEFAULT_NAME.into();
    } else if address.contains('.') {
        // All of it, so that www.a.com and www.b.com are two tunnels.
        let name: String = address.replace('.', "-").chars().take(MAX_NAME_LEN).collect();
        tunnel.name = name.trim_end_matches('-').into();
        tunnel.domains.extend(tunnel.kind.is_http().then_some(address));
    } else {
        tunnel.name = address;
    }
    tunnel.name.parse::<TunnelName>().map(|_| tunnel)
}
