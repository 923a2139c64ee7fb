//! The origin that the cluster suite rolls: `draining_origin ADDR` serves port 8080 by passing each request
//! to the test's ledger at `ADDR`. On SIGTERM it stops listening at once, answers what it has, and exits.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let ledger: SocketAddr = std::env::args().nth(1).context("give the ledger's address")?.parse()?;
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind("0.0.0.0:8080").await?;
    let (stopping, mut connections) = (CancellationToken::new(), JoinSet::new());
    loop {
        tokio::select! {
            accepted = listener.accept() => connections.spawn(converse(accepted?.0, ledger, stopping.clone())),
            _ = terminate.recv() => break,
        };
        while connections.try_join_next().is_some() {}
    }
    stopping.cancel();

    // Closing a listener resets its accept queue, and no client can tell whether such a request ran.
    let listener = listener.into_std()?;
    refuse_new_connections(&listener)?;
    tokio::time::sleep(Duration::from_millis(10)).await;
    let queued: Vec<_> = listener.incoming().map_while(Result::ok).collect();
    drop(listener);
    for socket in queued {
        socket.set_nonblocking(true)?;
        connections.spawn(converse(TcpStream::from_std(socket)?, ledger, stopping.clone()));
    }
    connections.join_all().await;
    Ok(())
}

/// A listener that is tied to loopback refuses everyone else, keeps its queue, and needs no privilege.
#[cfg(target_os = "linux")]
fn refuse_new_connections(listener: &std::net::TcpListener) -> std::io::Result<()> {
    socket2::SockRef::from(listener).bind_device(Some(b"lo"))
}

#[cfg(not(target_os = "linux"))]
fn refuse_new_connections(_: &std::net::TcpListener) -> std::io::Result<()> {
    Ok(())
}

async fn converse(socket: TcpStream, ledger: SocketAddr, stopping: CancellationToken) {
    let asked = Notify::new();
    let service = service_fn(|request| {
        asked.notify_one();
        pass_on(request, ledger)
    });
    let mut connection =
        pin!(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    // A connection is owed its first answer. After that it is closed as soon as it is idle.
    let time_to_close = async {
        asked.notified().await;
        stopping.cancelled().await;
    };
    tokio::select! {
        _ = &mut connection => return,
        () = time_to_close => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

async fn pass_on(request: Request<Incoming>, ledger: SocketAddr) -> Result<Response<Incoming>> {
    let socket = TcpStream::connect(ledger).await?;
    socket.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}
