//! The edge: from an accepted socket to a stream over a link.
//!
//! This file finds out what a connection is. `connection` serves HTTP on it, `request` checks and routes
//! each request, and `exchange` carries it to an origin.

pub mod access;
pub mod body;
mod connection;
pub mod errors;
mod exchange;
pub mod headers;
mod linger;
pub mod pool;
pub mod proxy_protocol;
mod raw;
mod request;
mod visit;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tealway_shared::greeting::SSH_ALPN;
use tealway_shared::handoff::Entrance;
use tealway_shared::net;
use tealway_shared::pipe::{self, BoxPipe, Pipe, Rewound};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use self::visit::Visit;
use crate::links::login;
use crate::routes::port_key;
use crate::state::Server;
use crate::tls::H2_ALPN;

const H2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
const SSH_PREFIX: &[u8] = b"SSH-";
/// Room for post-quantum key shares, many times over.
const MAX_CLIENT_HELLO: usize = 16 << 10;

/// The two ends of a connection, after any PROXY header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Addresses {
    pub remote: SocketAddr,
    pub local: SocketAddr,
}

enum Purpose {
    Http {
        h2: bool,
        tls: bool,
    },
    Ssh,
    /// Bytes for the tunnel with this key.
    Raw(String),
}

pub fn welcome(server: &Arc<Server>, socket: TcpStream, entrance: Entrance) {
    if entrance != Entrance::Ssh {
        server.life.note_arrival();
    }
    tokio::spawn(serve(server.clone(), socket, entrance));
}

async fn serve(server: Arc<Server>, socket: TcpStream, entrance: Entrance) {
    let evicted = CancellationToken::new();
    let seat = server.pending_visitors.enter(evicted.clone());
    let opening = tokio::time::timeout(
        server.settings.common.waits.header_timeout,
        identify(&server, socket, entrance),
    );
    let Some(Ok(Some((pipe, addresses, purpose)))) = evicted.run_until_cancelled(opening).await else {
        return;
    };
    // The futures are boxed so that a connection pays only for the one that it runs.
    match purpose {
        Purpose::Http { h2, tls } => {
            Box::pin(connection::serve(Visit::new(server, addresses, tls, h2, seat), pipe)).await
        }
        Purpose::Ssh => {
            drop(seat);
            Box::pin(login::serve(server, pipe, addresses.remote)).await;
        }
        Purpose::Raw(key) => {
            drop(seat);
            Box::pin(raw::serve(&server, &key, pipe, addresses)).await;
        }
    }
}

async fn identify(
    server: &Arc<Server>,
    mut socket: TcpStream,
    entrance: Entrance,
) -> Option<(BoxPipe, Addresses, Purpose)> {
    net::tune(&socket);
    let (remote, local) =
        (net::canonical(socket.peer_addr().ok()?), net::canonical(socket.local_addr().ok()?));
    let (mut addresses, mut first) = (Addresses { remote, local }, BytesMut::new());
    if server.settings.common.proxy_protocol_from.iter().any(|network| network.contains(&remote.ip())) {
        addresses = proxy_protocol::read(&mut socket, &mut first, entrance).await?.unwrap_or(addresses);
    }
    let purpose = match entrance {
        Entrance::Ssh => Purpose::Ssh,
        Entrance::Tcp(port) => Purpose::Raw(port_key(port)),
        Entrance::Http => {
            Purpose::Http { h2: starts_with(&mut socket, &mut first, H2_PREFACE).await?, tls: false }
        }
        Entrance::Https => {
            let (pipe, purpose) = Box::pin(identify_tls(server, socket, first)).await?;
            return Some((pipe, addresses, purpose));
        }
    };
    Some((Box::new(Rewound::new(first.freeze(), socket)), addresses, purpose))
}

async fn identify_tls(
    server: &Arc<Server>,
    mut socket: TcpStream,
    mut first: BytesMut,
) -> Option<(BoxPipe, Purpose)> {
    let host = server_name(&mut socket, &mut first).await?;
    let socket = Rewound::new(first.freeze(), socket);
    if server.routes.get(&host).is_some_and(|route| route.passthrough) {
        return Some((Box::new(socket), Purpose::Raw(host)));
    }
    if let Some(acme) = server.tls.acme() {
        acme.prepare(server, &host).await;
    }
    let mut tls = server.tls.acceptor.accept(socket).await.ok()?;
    let mut first = BytesMut::new();
    let purpose = match tls.get_ref().1.alpn_protocol() {
        Some(SSH_ALPN) => Purpose::Ssh,
        Some(H2_ALPN) => Purpose::Http { h2: true, tls: true },
        Some(_) => Purpose::Http { h2: false, tls: true },
        None if server.preevy.as_ref().is_some_and(|preevy| preevy.is_ssh_host(&host)) => Purpose::Ssh,
        None => match starts_with(&mut tls, &mut first, SSH_PREFIX).await? {
            true => Purpose::Ssh,
            false => Purpose::Http { h2: false, tls: true },
        },
    };
    Some((Box::new(Rewound::new(first.freeze(), tls)), purpose))
}

/// Reads a ClientHello into `first`, and returns its SNI, which is empty if it has none.
async fn server_name(socket: &mut TcpStream, first: &mut BytesMut) -> Option<String> {
    let (mut acceptor, mut fed) = (rustls::server::Acceptor::default(), 0);
    loop {
        while fed < first.len() {
            fed += acceptor.read_tls(&mut &first[fed..]).ok().filter(|&count| count > 0)?;
            if let Some(accepted) = acceptor.accept().ok()? {
                return Some(accepted.client_hello().server_name().unwrap_or_default().to_ascii_lowercase());
            }
        }
        first.extend_from_slice(&more(socket).await.filter(|_| fed < MAX_CLIENT_HELLO)?);
    }
}

/// Reads into `first` until it is known whether the connection begins with `prefix`.
async fn starts_with(pipe: &mut impl Pipe, first: &mut BytesMut, prefix: &[u8]) -> Option<bool> {
    while first.len() < prefix.len() && prefix.starts_with(first) {
        first.extend_from_slice(&more(pipe).await?);
    }
    Some(first.starts_with(prefix))
}

/// `None` if the connection has ended, in whichever way.
async fn more(pipe: &mut impl Pipe) -> Option<Bytes> {
    pipe::recv(pipe).await.ok().flatten()
}
