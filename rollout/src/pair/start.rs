//! Getting a supervisor: afresh from the state folder, or from the one before it.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tealway_shared::names::new_instance;
use tealway_shared::net;
use tealway_shared::settings::Secret;
use tokio::net::TcpListener;

use super::child::Child;
use super::fleet::Fleet;
use super::handover::{self, Handover};
use super::store::{self, Store};
use super::{COLOURS, Settings, Supervisor};
use crate::client::{ADDRESS_FILE, TOKEN_FILE, dialable};

/// With `may_pass_on`, a pair that has been upgraded is started by the binary that it was upgraded to.
pub async fn afresh(settings: Settings, may_pass_on: bool) -> Result<Arc<Supervisor>> {
    let store = Store { folder: settings.state_dir.clone() };
    let lock = store.lock()?;
    let mut stored = store.load()?;
    let digest = store.import(&std::env::current_exe().context("cannot find this program's own file")?)?;
    let mut own = store::new_revision(tealway_shared::VERSION, &digest);
    if !COLOURS.contains(&stored.active.as_str()) {
        stored.active = COLOURS[0].into();
    }
    let newly_installed = !stored.known.contains(&digest);
    for colour in COLOURS {
        let usable =
            stored.colours.get(colour).is_some_and(|revision| store.binary(&revision.spec).is_file());
        if newly_installed || !usable {
            stored.colours.insert(colour.into(), own.clone());
        }
    }
    if newly_installed {
        (stored.record.operation, stored.record.repair) = (None, None);
        stored.remember(&digest);
    }
    match stored.colours.get(&stored.active) {
        Some(active) if active.spec == digest => own = active.clone(),
        Some(active) if may_pass_on => {
            tracing::info!(
                "this pair was last upgraded to {}, so that runs; `tealway upgrade --binary` moves it to {}",
                active.label,
                own.label
            );
            let Err(error) = handover::boot(&store.binary(&active.spec)).await;
            tracing::warn!("{} cannot supervise, so {} does: {error:#}", active.label, own.label);
        }
        _ => {}
    }

    let mut listeners = Vec::new();
    for (port, address) in &settings.ports {
        listeners.push((port.clone(), net::listen(port.setting(), *address)?));
    }
    let admin = net::listen("admin", settings.admin)?;
    // The admin port can run a binary, so even on loopback it is not left open to other users.
    // The token is new at each start, since whoever took the port meanwhile may have been sent the old.
    let token = settings.token.clone().unwrap_or_else(|| Secret::new(new_instance() + &new_instance()));
    store.write(TOKEN_FILE, token.expose())?;
    store.write(ADDRESS_FILE, &dialable(admin.local_addr()?).to_string())?;

    let fleet = Fleet { stored, own, ..Fleet::default() };
    let supervisor = Supervisor::new(settings, token, lock, admin.into_std()?, fleet);
    for (port, listener) in listeners {
        supervisor.fleet.lock().door.open(&supervisor, port, listener);
    }
    Ok(supervisor)
}

/// Traffic is flowing, so a setting that cannot be followed is only a warning.
pub fn take_over(settings: Settings, handover: Handover) -> Result<Arc<Supervisor>> {
    let Handover {
        own, stored, started_with, token, events, lock, admin, listeners, sockets, children, ..
    } = handover;
    let admin = std::net::TcpListener::from(admin.take()?);
    warn_if_moved("admin", admin.local_addr().ok(), settings.admin);
    let fleet = Fleet { stored, own, started_with, events: events.into(), booted: true, ..Fleet::default() };
    let supervisor = Supervisor::new(settings, Secret::new(token), lock.take()?.into(), admin, fleet);
    let mut fleet = supervisor.fleet.lock();
    for (facts, [near_end, far_end, log]) in children {
        let descriptors = [near_end.take()?, far_end.take()?, log.take()?];
        fleet.children.push(Child::adopt(facts, descriptors, supervisor.wake.clone())?);
    }
    for (port, listener) in listeners {
        fleet.door.open(&supervisor, port, listener_from(listener.take()?)?);
    }
    for (port, socket) in sockets {
        fleet.door.readmit(&supervisor, port, socket.take()?);
    }
    for (port, address) in &supervisor.settings.ports {
        match fleet.door.address(port) {
            Some(bound) => warn_if_moved(port.setting(), Some(bound), *address),
            None => match net::listen(port.setting(), *address) {
                Ok(listener) => fleet.door.open(&supervisor, port.clone(), listener),
                Err(error) => tracing::warn!("{error}"),
            },
        }
    }
    tracing::info!(version = %fleet.own.label, "took over from the previous supervisor");
    drop(fleet);
    Ok(supervisor)
}

impl Supervisor {
    fn new(
        settings: Settings,
        token: Secret,
        lock: File,
        admin: std::net::TcpListener,
        fleet: Fleet,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: Store { folder: settings.state_dir.clone() },
            settings,
            token,
            lock,
            admin,
            fleet: Mutex::new(fleet),
            wake: Arc::default(),
            disk: Arc::default(),
            importing: Arc::default(),
        })
    }
}

fn listener_from(descriptor: OwnedFd) -> std::io::Result<TcpListener> {
    TcpListener::from_std(descriptor.into())
}

fn warn_if_moved(setting: &str, bound: Option<SocketAddr>, wanted: SocketAddr) {
    let same_host = |bound: &SocketAddr| {
        bound.ip() == wanted.ip() || (bound.ip().is_unspecified() && wanted.ip().is_unspecified())
    };
    if let Some(bound) =
        bound.filter(|bound| !same_host(bound) || ![0, bound.port()].contains(&wanted.port()))
    {
        tracing::warn!("--{setting} stays on {bound}; moving it to {wanted} takes a restart of the pair");
    }
}
