//! An HTTP origin that keeps a ledger, and can stop and come back. Its pages are listed in `pages.rs`.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::pages::Pages;
use super::{Leaf, Ledger, Task, free_address, listen_on, millis, until, within};

#[derive(Default)]
pub struct OriginBuilder {
    name: String,
    ledger: Ledger,
    address: Option<SocketAddr>,
    unix: Option<PathBuf>,
    tls: Option<TlsAcceptor>,
    idle_timeout: Option<Duration>,
}

impl OriginBuilder {
    /// Shares a ledger with other origins.
    pub fn ledger(self, ledger: &Ledger) -> Self {
        Self { ledger: ledger.clone(), ..self }
    }

    pub fn at(self, address: SocketAddr) -> Self {
        Self { address: Some(address), ..self }
    }

    pub fn unix(self, path: PathBuf) -> Self {
        Self { unix: Some(path), ..self }
    }

    pub fn tls(self, leaf: &Leaf) -> Self {
        Self { tls: Some(leaf.acceptor()), ..self }
    }

    /// Closes a connection this long after its last request, without warning.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout), ..self }
    }

    pub async fn start(self) -> Origin {
        let pages = Pages {
            name: self.name,
            ledger: self.ledger.clone(),
            requests: 0.into(),
            bytes_sent: 0.into(),
            healthy: true.into(),
            released: watch::Sender::new(false),
        };
        let shared = Shared {
            pages: Arc::new(pages),
            tls: self.tls,
            idle_timeout: self.idle_timeout,
            accepted: 0.into(),
            open: Arc::default(),
        };
        let address = self.address.unwrap_or_else(free_address);
        let mut origin =
            Origin { address, ledger: self.ledger, unix: self.unix, shared: Arc::new(shared), run: None };
        origin.resume().await;
        origin
    }
}

/// It displays as what an agent is given for it.
pub struct Origin {
    pub address: SocketAddr,
    pub ledger: Ledger,
    unix: Option<PathBuf>,
    shared: Arc<Shared>,
    run: Option<(CancellationToken, Task)>,
}

impl Origin {
    pub async fn start() -> Self {
        Self::named("origin").start().await
    }

    /// The name comes back in each [`super::Echo`].
    pub fn named(name: &str) -> OriginBuilder {
        OriginBuilder { name: name.to_owned(), ..OriginBuilder::default() }
    }

    /// Stops listening, and answers every connection that it had, even those still in its accept queue.
    pub async fn stop(&mut self) {
        let (stopping, task) = self.run.take().expect("the origin is not running");
        stopping.cancel();
        within("the origin finishes its requests", task.join()).await;
    }

    /// Drops its listener and its HTTP connections, as a crash would.
    pub async fn kill(&mut self) {
        self.run = None;
        until("the origin's connections are gone", async || self.open_connections() == 0).await;
    }

    /// Listens again, at the same address.
    pub async fn resume(&mut self) {
        let (shared, stopping) = (self.shared.clone(), CancellationToken::new());
        let task = match &self.unix {
            Some(path) => {
                let _ = std::fs::remove_file(path);
                Task::spawn(serve_unix(UnixListener::bind(path).unwrap(), shared, stopping.clone()))
            }
            None => Task::spawn(serve_tcp(listen_on(self.address).await, shared, stopping.clone())),
        };
        self.run = Some((stopping, task));
    }

    /// Lets every `?hold` request go on, now and later.
    pub fn release(&self) {
        self.shared.pages.released.send_replace(true);
    }

    pub fn set_healthy(&self, healthy: bool) {
        self.shared.pages.healthy.store(healthy, Relaxed);
    }

    /// Requests so far, without health checks.
    pub fn requests(&self) -> usize {
        self.shared.pages.requests.load(Relaxed)
    }

    /// Waits until at least this many requests have arrived.
    pub async fn has_seen(&self, count: usize) {
        until(&format!("the origin sees {count} requests"), async || self.requests() >= count).await;
    }

    /// Bytes of downloads so far.
    pub fn bytes_sent(&self) -> usize {
        self.shared.pages.bytes_sent.load(Relaxed)
    }

    pub fn accepted(&self) -> usize {
        self.shared.accepted.load(Relaxed)
    }

    /// Open connections, without upgraded ones.
    pub fn open_connections(&self) -> usize {
        Arc::strong_count(&self.shared.open) - 1
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.unix, &self.shared.tls) {
            (Some(path), _) => write!(f, "unix:{}", path.display()),
            (None, Some(_)) => write!(f, "https://{}", self.address),
            (None, None) => self.address.fmt(f),
        }
    }
}

struct Shared {
    pages: Arc<Pages>,
    tls: Option<TlsAcceptor>,
    idle_timeout: Option<Duration>,
    accepted: AtomicUsize,
    /// Each open connection holds a clone.
    open: Arc<()>,
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Socket for T {}

async fn serve_tcp(listener: TcpListener, shared: Arc<Shared>, stopping: CancellationToken) {
    let mut connections = JoinSet::new();
    while let Some((socket, _)) = stopping.run_until_cancelled(tealway_shared::net::accept(&listener)).await {
        let _ = socket.set_nodelay(true);
        connections.spawn(converse(socket, shared.clone(), stopping.clone()));
        while connections.try_join_next().is_some() {}
    }
    let listener = listener.into_std().unwrap();
    ignore_new_connections(&listener).await;
    let queued: Vec<_> = listener.incoming().map_while(Result::ok).collect();
    drop(listener);
    for socket in queued {
        socket.set_nonblocking(true).unwrap();
        connections.spawn(converse(TcpStream::from_std(socket).unwrap(), shared.clone(), stopping.clone()));
    }
    connections.join_all().await;
}

/// Closing a listener resets whoever connected since the last `accept`. Dropping SYNs first leaves nobody
/// in that gap: they try again, and are refused.
async fn ignore_new_connections(listener: &std::net::TcpListener) {
    #[cfg(target_os = "linux")]
    {
        use socket2::{SockFilter, SockRef};
        let load_flags = SockFilter::new(0x30, 0, 0, 13);
        let if_syn = SockFilter::new(0x45, 0, 1, 0x02);
        let (discard, keep) = (SockFilter::new(0x06, 0, 0, 0), SockFilter::new(0x06, 0, 0, u32::MAX));
        // Some sandboxes have no socket filters, which leaves the gap of a few microseconds.
        if SockRef::from(listener).attach_filter(&[load_flags, if_syn, discard, keep]).is_ok() {
            sleep(millis(10)).await;
        }
    }
}

async fn serve_unix(listener: UnixListener, shared: Arc<Shared>, stopping: CancellationToken) {
    let mut connections = JoinSet::new();
    while let Some(Ok((socket, _))) = stopping.run_until_cancelled(listener.accept()).await {
        connections.spawn(converse(socket, shared.clone(), stopping.clone()));
    }
    drop(listener);
    connections.join_all().await;
}

async fn converse(socket: impl Socket, shared: Arc<Shared>, stopping: CancellationToken) {
    let _open = shared.open.clone();
    let number = shared.accepted.fetch_add(1, Relaxed);
    let socket: Box<dyn Socket> = match &shared.tls {
        Some(acceptor) => match acceptor.accept(socket).await {
            Ok(socket) => Box::new(socket),
            Err(_) => return,
        },
        None => Box::new(socket),
    };
    let (arrived, mut requests) = watch::channel(());
    let service = service_fn(|request| {
        arrived.send_replace(());
        shared.pages.clone().answer(request, number)
    });
    let connection =
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service);
    let mut connection = pin!(connection.with_upgrades());
    // A connection is owed its first answer, whatever happens meanwhile.
    let time_to_close = async {
        let _ = requests.changed().await;
        let idle = shared.idle_timeout.unwrap_or(Duration::MAX);
        let busy = async { while tokio::time::timeout(idle, requests.changed()).await.is_ok() {} };
        stopping.run_until_cancelled(busy).await;
    };
    tokio::select! {
        _ = &mut connection => return,
        () = time_to_close => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
