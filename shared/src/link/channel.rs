//! An SSH channel as bytes. Unlike russh's own adapter, it never takes a lost link for an end.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use russh::{Channel, ChannelId, ChannelMsg, ChannelReadHalf};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::outbox::Outbox;
use super::wire::Wire;
use crate::pipe::drain_into;

/// How much a writer may have waiting for the pump.
const BATCH: usize = 64 << 10;

/// russh's message type for either end.
pub trait End: From<(ChannelId, ChannelMsg)> + Send + Sync + 'static {}
impl<T: From<(ChannelId, ChannelMsg)> + Send + Sync + 'static> End for T {}

pub(super) struct ChannelIo {
    reader: ChannelReadHalf,
    unread: Bytes,
    pub outbox: Arc<Outbox>,
    /// Told the size of each packet that arrives.
    pub on_data: Option<Box<dyn Fn(usize) + Send + Sync>>,
}

impl ChannelIo {
    /// Starts the pump that sends what is written. A `bulk` channel waits for the socket to catch up.
    pub fn new(channel: Channel<impl End>, wire: &Arc<Wire>, bulk: bool) -> Self {
        let (reader, writer) = channel.split();
        let outbox = Arc::new(Outbox::default());
        let (wire, queued) = (wire.clone(), outbox.clone());
        tokio::spawn(async move {
            let pump = async {
                while let Some(batch) = queued.take().await {
                    if bulk {
                        wire.admit(batch.len()).await;
                    }
                    // Boxed, or every idle link would keep room for it.
                    Box::pin(writer.data_bytes(batch)).await.ok()?;
                }
                Some(())
            };
            // A write to a channel that the other end has closed would wait for ever.
            wire.closed().run_until_cancelled(pump).await;
            queued.close();
        });
        Self { reader, unread: Bytes::new(), outbox, on_data: None }
    }
}

impl AsyncRead for ChannelIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            let message = ready!(pin!(self.reader.wait()).poll(cx));
            match message {
                Some(ChannelMsg::Data { data }) => {
                    self.on_data.iter().for_each(|count| count(data.len()));
                    self.unread = data;
                }
                Some(ChannelMsg::Failure) => {
                    return Poll::Ready(Err(io::Error::other("the server is not a Tealway server")));
                }
                Some(ChannelMsg::Eof | ChannelMsg::Close) | None => {
                    return Poll::Ready(Err(io::Error::new(
                        io::ErrorKind::ConnectionReset,
                        "the connection closed",
                    )));
                }
                Some(_) => {}
            }
        }
        drain_into(&mut self.unread, buffer);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ChannelIo {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.outbox.poll_room(cx, BATCH));
        Poll::Ready(Ok(self.outbox.push(parts.iter().map(|part| &**part))))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
