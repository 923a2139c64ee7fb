//! Ports that stay a test's own while the process on them restarts.
//!
//! They lie below every system's ephemeral range, so no outgoing connection takes one. Test runs keep
//! out of each other's way by binding a matching UDP port as a lock, which the system frees at exit.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

use super::eventually;

const PORTS: Range<u16> = 10_300..21_300;
const LOCK_OFFSET: u16 = 11_000;

/// A loopback address that nothing listens on, and that no other test is given.
pub fn free_address() -> SocketAddr {
    tealway_shared::net::raise_descriptor_limit();
    for _ in PORTS {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(PORTS)));
        let Ok(lock) = UdpSocket::bind((Ipv4Addr::LOCALHOST, address.port() + LOCK_OFFSET)) else { continue };
        let trial = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        trial.set_reuse_address(true).unwrap();
        if trial.bind(&address.into()).is_ok() {
            std::mem::forget(lock);
            return address;
        }
    }
    panic!("no port is free in {PORTS:?}");
}

/// A listener for a test that speaks the bytes itself.
pub async fn listen() -> (TcpListener, SocketAddr) {
    let address = free_address();
    (listen_on(address).await, address)
}

/// A child that another test is starting holds copies of closed sockets for a moment, hence the wait.
pub async fn listen_on(address: SocketAddr) -> TcpListener {
    eventually(&format!("{address} is free"), async || tealway_shared::net::listen("test", address).ok())
        .await
}
