//! A stock client's streams: an SSH channel each.
//!
//! russh grants window as bytes arrive and stops the whole link when one channel's queue is full. So each
//! channel has a pump that always drains it, into a [`Spool`].

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use russh::server::{Handle, Msg};
use russh::{Channel, ChannelMsg, ChannelOpenFailure};
use tealway_shared::link::stream::{Connect, Refusal};
use tealway_shared::link::wire::Wire;
use tealway_shared::pipe::{CHUNK, Pipe, drain_into};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::{CancellationToken, PollSender};

use super::forward::Forward;
use super::spool::{Account, QUEUE, Spool};
use crate::links::Link;
use crate::state::Server;
use crate::tally::Gauge;

/// While the link is held up for one visitor, a packet still passes this often, or the client's
/// keepalives would never get through.
const TRICKLE: Duration = Duration::from_millis(250);
/// How long the client gets to close a channel first, after both sides have ended, or after we gave up.
const CLOSE_AFTER_END: Duration = Duration::from_secs(10);
const CLOSE_AFTER_ABANDONING: Duration = Duration::from_millis(500);
/// russh keeps about 4 KiB for each channel that we close first, so after this many the link is replaced.
const WORN_AT: usize = 10_000;

pub struct Channels {
    pub(super) handle: Handle,
    /// Notified when another visitor needs the link.
    pub wanted: Notify,
    pub(super) worn: CancellationToken,
    /// The link is to end now, as after Ctrl-C at the client.
    pub(super) dismissed: CancellationToken,
    /// Channels whose last bytes are still on their way to the client.
    pub(super) sending: Gauge,
    server: Arc<Server>,
    account: Arc<Account>,
    forwards: Mutex<BTreeMap<u64, Forward>>,
    /// When each open stream began, oldest first.
    streams: Mutex<BTreeMap<u64, Instant>>,
    next_stream: AtomicU64,
    closed_first: AtomicUsize,
    pings: Arc<tokio::sync::Semaphore>,
}

pub struct Stream {
    number: u64,
    channels: Arc<Channels>,
    spool: Arc<Spool>,
    unread: Bytes,
    outgoing: PollSender<Bytes>,
    /// Cancelled to stop sending what is still queued.
    aborted: CancellationToken,
}

impl Channels {
    pub(super) fn new(server: Arc<Server>, handle: Handle) -> Self {
        Self {
            handle,
            wanted: Notify::new(),
            worn: CancellationToken::new(),
            dismissed: CancellationToken::new(),
            sending: Gauge::default(),
            account: server.spools.link_account(),
            server,
            forwards: Mutex::default(),
            streams: Mutex::default(),
            next_stream: 0.into(),
            closed_first: 0.into(),
            pings: Arc::new(tokio::sync::Semaphore::new(4)),
        }
    }

    pub async fn open(self: &Arc<Self>, link: Arc<Link>, connect: Connect) -> Result<Stream, Refusal> {
        let forward = self.forwards.lock().get(&connect.tunnel).cloned().ok_or(Refusal::Gone)?;
        let (channels, (answer, answered)) = (self.clone(), oneshot::channel());
        // In a task of its own, so that a channel which opens after its visitor has left is still closed.
        tokio::spawn(async move {
            let (ip, port) =
                connect.addresses.map_or(("127.0.0.1".into(), 1), |(v, _)| (v.ip().to_string(), v.port()));
            let opened = match forward {
                Forward::Port(name, at) => {
                    channels.handle.channel_open_forwarded_tcpip(name, at, ip, port.into()).await
                }
                Forward::Socket(path) => channels.handle.channel_open_forwarded_streamlocal(path).await,
            };
            match opened {
                Ok(channel) => channels.pump(&link, channel, answer).await,
                Err(russh::Error::ChannelOpenFailure(ChannelOpenFailure::ConnectFailed)) => {
                    drop(answer.send(Err(Refusal::Origin)))
                }
                Err(_) => drop(answer.send(Err(Refusal::Gone))),
            }
        });
        answered.await.unwrap_or(Err(Refusal::Gone))
    }

    /// russh's own keepalive would break a login that waits for a passphrase, and cannot be sent on demand.
    /// Any request that a client must refuse does as well.
    pub fn ping(&self, wire: &Arc<Wire>) {
        let Ok(permit) = self.pings.clone().try_acquire_owned() else { return };
        let (handle, wire) = (self.handle.clone(), wire.clone());
        wire.pinged();
        tokio::spawn(async move {
            let _ = handle.cancel_forward_tcpip("keepalive.tealway.invalid".into(), 0).await;
            wire.ponged();
            drop(permit);
        });
    }

    /// Returns false if it is already there.
    pub(super) fn add(&self, id: u64, forward: Forward) -> bool {
        let mut forwards = self.forwards.lock();
        !forwards.values().any(|known| *known == forward) && forwards.insert(id, forward).is_none()
    }

    pub(super) fn remove(&self, forward: &Forward) -> Option<u64> {
        self.forwards.lock().extract_if(.., |_, known| known == forward).next().map(|(id, _)| id)
    }

    pub(super) fn sockets(&self) -> Vec<String> {
        let path =
            |forward: &Forward| if let Forward::Socket(path) = forward { Some(path.clone()) } else { None };
        self.forwards.lock().values().filter_map(path).collect()
    }

    pub(super) fn oldest_stream(&self) -> Option<Duration> {
        self.streams.lock().values().next().map(Instant::elapsed)
    }

    /// Counts a channel that we close first. A link that is long overdue for replacement is ended.
    pub(super) fn note_closing_first(&self) {
        match self.closed_first.fetch_add(1, Relaxed) / WORN_AT {
            0 => {}
            1..4 => self.worn.cancel(),
            _ => self.dismissed.cancel(),
        }
    }

    async fn pump(
        self: &Arc<Self>,
        link: &Link,
        channel: Channel<Msg>,
        answer: oneshot::Sender<Result<Stream, Refusal>>,
    ) {
        let (mut reader, writer) = channel.split();
        let (spool, aborted) = (self.server.spools.spool(&self.account), CancellationToken::new());
        let (outgoing, mut to_send) = mpsc::channel::<Bytes>(1);
        let number = self.next_stream.fetch_add(1, Relaxed);
        self.streams.lock().insert(number, Instant::now());
        let (outgoing, unread) = (PollSender::new(outgoing), Bytes::new());
        let stream = Stream {
            number,
            channels: self.clone(),
            spool: spool.clone(),
            unread,
            outgoing,
            aborted: aborted.clone(),
        };
        drop(answer.send(Ok(stream)));

        // Each returns whether the client has closed the channel.
        let receiving = async {
            let mut unwanted = 0;
            loop {
                match reader.wait().await {
                    Some(ChannelMsg::Data { data }) if spool.abandoned.is_cancelled() => {
                        unwanted += data.len();
                        if unwanted > 16 * QUEUE {
                            return false;
                        }
                    }
                    Some(ChannelMsg::Data { data }) => {
                        self.server.metrics.spool_resets.inc_by(self.server.spools.push(&spool, &data));
                        self.push_back(link, &spool).await;
                    }
                    Some(ChannelMsg::Eof) => spool.finish(true),
                    Some(ChannelMsg::Close) | None => return true,
                    Some(_) => {}
                }
            }
        };
        let sending = async {
            let queued = async {
                let _counted = self.sending.raise();
                while let Some(data) = to_send.recv().await {
                    // Not counted ahead, as on our own links: one channel's shut window would stop the rest.
                    link.wire.admit(0).await;
                    writer.data_bytes(data).await.ok()?;
                }
                Some(())
            };
            // An origin that never reads a departed visitor's last bytes must not keep the channel.
            let stalled = async {
                spool.abandoned.cancelled().await;
                tokio::time::sleep(self.server.settings.common.waits.stall_timeout).await;
            };
            tokio::select! {
                _ = queued => {}
                () = aborted.cancelled() => {}
                () = stalled => {}
            }
            let _ = writer.eof().await;
            spool.abandoned.cancelled().await;
            tokio::time::sleep(if aborted.is_cancelled() { CLOSE_AFTER_ABANDONING } else { CLOSE_AFTER_END })
                .await;
            false
        };
        let closed = tokio::select! { closed = receiving => closed, closed = sending => closed };
        spool.finish(false);
        drop(reader);
        if !closed {
            self.note_closing_first();
            let _ = writer.close().await;
        }
    }

    /// Holds up the whole link for a slow visitor, but only while nobody else is using it.
    async fn push_back(&self, link: &Link, spool: &Spool) {
        let (wanted, taken) = (self.wanted.notified(), spool.taken.notified());
        if link.load() > 1 || spool.held() < QUEUE {
            return;
        }
        tokio::select! {
            () = wanted => {}
            () = taken => {}
            () = spool.abandoned.cancelled() => {}
            () = tokio::time::sleep(TRICKLE) => {}
        }
        link.wire.touch();
    }
}

impl Pipe for Stream {
    fn abort(&mut self) {
        self.aborted.cancel();
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        if self.unread.is_empty() {
            self.spool.poll_take(cx)
        } else {
            Poll::Ready(Ok(Some(std::mem::take(&mut self.unread))))
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>, data: &mut Bytes) -> Poll<io::Result<()>> {
        let sent = ready!(self.outgoing.poll_reserve(cx))
            .and_then(|()| self.outgoing.send_item(std::mem::take(data)));
        Poll::Ready(sent.map_err(|_| io::ErrorKind::BrokenPipe.into()))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.unread = ready!(self.poll_recv(cx))?.unwrap_or_default();
        drain_into(&mut self.unread, buffer);
        Poll::Ready(Ok(()))
    }
}

/// As on our own links, hyper learns of a failed write by reading, after any early response.
impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let count = data.len().min(CHUNK);
        if ready!(self.outgoing.poll_reserve(cx)).is_ok() {
            let _ = self.outgoing.send_item(Bytes::copy_from_slice(&data[..count]));
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.outgoing.abort_send();
        self.outgoing.close();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.outgoing.is_closed() {
            self.aborted.cancel();
        }
        self.channels.streams.lock().remove(&self.number);
        self.channels.server.spools.discard(&self.spool);
    }
}
