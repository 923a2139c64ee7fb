//! HTTP connections to an origin, each over one stream, and the pool that keeps idle ones.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tealway_shared::link::stream::Receipt;
use tokio::task::JoinHandle;

use super::body::Sending;
use super::connection::{BUFFER, MAX_HEADERS};
use super::linger::Lingering;
use crate::links::Opened;

const MAX_IDLE: usize = 128;
/// Below the 100 streams that origins commonly allow, past which calls would queue unseen.
const H2_CALLS: usize = 64;
pub(super) const H2_STREAM_WINDOW: u32 = 1 << 20;
/// How long a finished connection waits for the origin to close its side.
const LINGER: Duration = Duration::from_secs(2);

/// A connection to an origin, held for one request.
pub struct Carrier {
    sender: Sender,
    /// The pool's generation when the connection was asked for.
    generation: u64,
    pub reused: bool,
    pub receipt: Receipt,
}

enum Sender {
    /// Dropping the task cancels the stream, and so tells the origin that the visitor has left.
    H1(http1::SendRequest<Sending>, Task),
    /// Clones of the `Arc` count the calls.
    H2(http2::SendRequest<Sending>, Arc<()>),
}

struct Task(Option<JoinHandle<()>>);

#[derive(Default)]
pub struct Pool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    generation: u64,
    /// Most recently used last.
    h1: Vec<(http1::SendRequest<Sending>, Option<JoinHandle<()>>, Instant)>,
    h2: Vec<(http2::SendRequest<Sending>, Arc<()>, Instant)>,
}

impl Carrier {
    pub async fn start(
        opened: Opened,
        h2: bool,
        generation: u64,
        max_header_size: usize,
    ) -> hyper::Result<Self> {
        let io = TokioIo::new(Lingering::new(opened.pipe, LINGER));
        let sender = if h2 {
            let (sender, connection) = http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(H2_STREAM_WINDOW)
                // Every call's window at once, so that stalled visitors stop nobody else.
                .initial_connection_window_size(H2_STREAM_WINDOW * (H2_CALLS as u32 + 1))
                .max_header_list_size(u32::try_from(max_header_size).unwrap_or(u32::MAX))
                .max_send_buf_size(BUFFER)
                .max_local_error_reset_streams(None)
                .handshake(io)
                .await?;
            tokio::spawn(connection);
            Sender::H2(sender, Arc::default())
        } else {
            let (sender, connection) = http1::Builder::new()
                .preserve_header_case(true)
                .title_case_headers(true)
                .max_headers(MAX_HEADERS)
                .max_header_size(max_header_size)
                .max_buf_size(BUFFER.max(max_header_size))
                .handshake(io)
                .await?;
            Sender::H1(sender, Task(Some(tokio::spawn(async { drop(connection.with_upgrades().await) }))))
        };
        Ok(Self { sender, generation, reused: false, receipt: opened.receipt })
    }

    pub fn is_h2(&self) -> bool {
        matches!(self.sender, Sender::H2(..))
    }

    pub fn send(
        &mut self,
        request: Request<Sending>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<Sending>>>> + use<> {
        match &mut self.sender {
            Sender::H1(sender, _) => futures_util::future::Either::Left(sender.try_send_request(request)),
            Sender::H2(sender, _) => futures_util::future::Either::Right(sender.try_send_request(request)),
        }
    }

    /// Resolves when an HTTP/1.1 connection has ended.
    pub async fn closed(&mut self) {
        if let Sender::H1(_, Task(Some(task))) = &mut self.sender {
            let _ = task.await;
        }
    }

    /// Lets a connection whose exchange is complete close in good order.
    pub fn retire(mut self) {
        if let Sender::H1(_, task) = &mut self.sender {
            task.0.take();
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}

impl Pool {
    pub fn generation(&self) -> u64 {
        self.0.lock().generation
    }

    /// If `h2` allows, an HTTP/2 connection with room; or else, with `h1`, an idle HTTP/1.1 one.
    pub fn take(&self, h1: bool, h2: impl FnOnce() -> bool) -> Option<Carrier> {
        let mut idle = self.0.lock();
        idle.h2.retain(|(sender, ..)| !sender.is_closed());
        let roomy = idle.h2.iter_mut().find(|(_, calls, _)| Arc::strong_count(calls) <= H2_CALLS);
        let sender = match roomy.filter(|_| h2()) {
            Some((sender, calls, used)) => {
                *used = Instant::now();
                Sender::H2(sender.clone(), calls.clone())
            }
            None => {
                let index = idle.h1.iter().rposition(|(sender, ..)| h1 && sender.is_ready())?;
                let (sender, task, _) = idle.h1.remove(index);
                Sender::H1(sender, Task(task))
            }
        };
        Some(Carrier { sender, generation: idle.generation, reused: true, receipt: Receipt::default() })
    }

    /// Offers a new HTTP/2 connection to other requests, while its first still runs.
    pub fn share(&self, carrier: &Carrier) {
        let mut idle = self.0.lock();
        if let Sender::H2(sender, calls) = &carrier.sender
            && carrier.generation == idle.generation
            && idle.h2.len() < MAX_IDLE
        {
            idle.h2.push((sender.clone(), calls.clone(), Instant::now()));
        }
    }

    /// Stops offering an HTTP/2 connection that has failed a request.
    pub fn unshare(&self, carrier: &Carrier) {
        if let Sender::H2(_, failed) = &carrier.sender {
            self.0.lock().h2.retain(|(_, calls, _)| !Arc::ptr_eq(calls, failed));
        }
    }

    /// Keeps an HTTP/1.1 connection whose exchange is complete, if there is room.
    pub fn put(&self, carrier: Carrier) {
        let Sender::H1(sender, mut task) = carrier.sender else { return };
        let (task, mut idle) = (task.0.take(), self.0.lock());
        if idle.h1.len() >= MAX_IDLE {
            idle.h1.retain(|(sender, ..)| !sender.is_closed());
        }
        if carrier.generation == idle.generation && idle.h1.len() < MAX_IDLE && !sender.is_closed() {
            idle.h1.push((sender, task, Instant::now()));
        }
    }

    /// Gives up every connection: idle ones now, the others when their requests end.
    pub fn flush(&self) {
        let mut idle = self.0.lock();
        *idle = Idle { generation: idle.generation + 1, ..Idle::default() };
    }

    pub fn sweep(&self, idle_for: Duration) {
        let mut idle = self.0.lock();
        idle.h1.retain(|(sender, _, since)| !sender.is_closed() && since.elapsed() < idle_for);
        idle.h2.retain(|(_, calls, used)| Arc::strong_count(calls) > 1 || used.elapsed() < idle_for);
    }
}
