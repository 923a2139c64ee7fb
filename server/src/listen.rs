//! Where connections come from: the server's own listeners, or a supervisor's.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tealway_shared::handoff::{self, Entrance, Frame, Note};
use tealway_shared::net;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio_util::task::AbortOnDropHandle;

use crate::edge;
use crate::state::Server;

const RETRY_PORTS: Duration = Duration::from_secs(2);

pub async fn accept(server: Arc<Server>, listener: TcpListener, entrance: Entrance) {
    loop {
        let accepted = tokio::select! {
            biased;
            accepted = listener.accept() => accepted,
            () = server.life.closing.cancelled() => return,
        };
        match accepted {
            Ok((socket, _)) => edge::welcome(&server, socket, entrance),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                make_room(&server, &error);
                tokio::time::sleep(net::ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Listens on every granted port, held or not, so that the standby and a relaying server have it too.
pub async fn accept_on_granted_ports(server: Arc<Server>) {
    let mut authorized = server.authorized.subscribe();
    let mut listeners: BTreeMap<u16, Option<AbortOnDropHandle<()>>> = BTreeMap::new();
    loop {
        let ports = authorized.borrow_and_update().ports();
        listeners.retain(|port, _| ports.contains(port));
        for port in ports {
            let known = listeners.get(&port);
            if matches!(known, Some(Some(_))) {
                continue;
            }
            let listener = net::listen("authorized-keys", SocketAddr::new(server.settings.http.ip(), port));
            if let (Err(error), None) = (&listener, known) {
                tracing::warn!("{error:#}");
            }
            let task =
                listener.map(|listener| tokio::spawn(accept(server.clone(), listener, Entrance::Tcp(port))));
            listeners.insert(port, task.ok().map(AbortOnDropHandle::new));
        }
        if listeners.values().all(Option::is_some) {
            let _ = authorized.changed().await;
        } else {
            let _ = tokio::time::timeout(RETRY_PORTS, authorized.changed()).await;
        }
    }
}

/// The channel to the supervisor, which is standard input.
pub fn supervisor() -> Result<UnixStream> {
    let open = || {
        let channel = std::os::unix::net::UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        channel.local_addr()?;
        channel.set_nonblocking(true)?;
        UnixStream::from_std(channel)
    };
    open().context("--handoff is for `tealway pair`; standard input is not its socket")
}

/// Takes sockets from the supervisor, until it has gone.
pub async fn take_handoffs(server: Arc<Server>, channel: UnixStream, listening: Note) {
    let telling = async {
        handoff::send_note(&channel, &listening).await?;
        let mut authorized = server.authorized.subscribe();
        loop {
            let ports = authorized.borrow_and_update().ports().into_iter().collect();
            if let Err(error) = handoff::send_note(&channel, &Note::Ports { ports }).await {
                tracing::warn!(%error, "cannot tell the supervisor the granted ports");
            }
            let _ = authorized.changed().await;
        }
    };
    let taking = async {
        loop {
            match handoff::receive(&channel).await {
                Ok(Frame::Socket(entrance, socket)) => match adopt(socket) {
                    Ok(socket) => edge::welcome(&server, socket, entrance),
                    Err(error) => make_room(&server, &error),
                },
                Ok(Frame::Dropped) => make_room(&server, &rustix::io::Errno::MFILE.into()),
                Ok(Frame::Note(Note::Peers { addresses })) => server.peers.set_siblings(addresses),
                Ok(Frame::Note(_)) => {}
                Err(error) => return Err(error),
            }
        }
    };
    let ended: std::io::Result<()> = tokio::select! { ended = telling => ended, ended = taking => ended };
    tracing::warn!(error = ?ended.err().map(|error| error.kind()), "the supervisor has gone");
}

fn adopt(socket: OwnedFd) -> std::io::Result<TcpStream> {
    let socket = std::net::TcpStream::from(socket);
    socket.set_nonblocking(true)?;
    TcpStream::from_std(socket)
}

/// Descriptors have run out, as a rule. Connections that have asked for nothing give up theirs, or
/// else idle ones do.
fn make_room(server: &Server, error: &std::io::Error) {
    if server.metrics.accept_failures.inc().is_multiple_of(500) {
        tracing::warn!(%error, "cannot take a connection; raise the descriptor limit if this lasts");
    }
    if server.pending_visitors.thin_out() + server.logins.thin_out() == 0 {
        server.idle_visitors.thin_out();
    }
}
