//! Bodies: a response's, and a request's that can be sent again.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use parking_lot::Mutex;

pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Body = http_body_util::combinators::UnsyncBoxBody<Bytes, Error>;

/// A request body up to this size is kept as it passes, so that it can be sent again.
const REPLAYABLE: u64 = 64 << 10;
/// What a kept piece counts for at least, in a body of unknown length: it may hold on to a whole buffer.
const LEAST_PIECE: u64 = 1 << 10;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A visitor's request body. It streams to each attempt in turn.
pub struct Payload(Option<Arc<Mutex<Source>>>);

struct Source {
    incoming: Incoming,
    length: Option<u64>,
    /// How much more may be kept.
    room: u64,
    kept: Vec<Bytes>,
    trailers: Option<HeaderMap>,
    /// Something has passed that was not kept.
    spent: bool,
    ended: bool,
    failed: bool,
    attempt: u32,
    moved_at: Instant,
}

/// The body as one attempt sends it.
pub struct Sending {
    source: Option<Arc<Mutex<Source>>>,
    attempt: u32,
    next: usize,
    sent: u64,
    sent_trailers: bool,
}

impl Payload {
    pub fn new(incoming: Incoming) -> Self {
        let length = incoming.size_hint().exact();
        Self((!incoming.is_end_stream()).then(|| {
            Arc::new(Mutex::new(Source {
                incoming,
                length,
                room: if length.is_none_or(|length| length <= REPLAYABLE) { REPLAYABLE } else { 0 },
                kept: Vec::new(),
                trailers: None,
                spent: false,
                ended: false,
                failed: false,
                attempt: 0,
                moved_at: Instant::now(),
            }))
        }))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn has_unknown_length(&self) -> bool {
        self.holds(|source| source.length.is_none())
    }

    /// Whether it can be sent again however far an attempt gets.
    pub fn is_small(&self) -> bool {
        !self.holds(|source| source.length.is_none_or(|length| length > REPLAYABLE))
    }

    pub fn can_replay(&self) -> bool {
        !self.holds(|source| source.spent || source.failed)
    }

    /// Whether the visitor broke it off, or framed it wrongly.
    pub fn has_failed(&self) -> bool {
        self.holds(|source| source.failed)
    }

    pub fn is_unfinished(&self) -> bool {
        self.holds(|source| !source.ended && !source.incoming.is_end_stream())
    }

    pub fn moved_at(&self) -> Option<Instant> {
        self.0.as_ref().map(|source| source.lock().moved_at)
    }

    /// Starts over, and cuts off any earlier attempt.
    pub fn attempt(&self) -> Sending {
        let attempt = self.0.as_ref().map_or(0, |source| {
            let mut source = source.lock();
            source.attempt += 1;
            source.attempt
        });
        Sending { source: self.0.clone(), attempt, next: 0, sent: 0, sent_trailers: false }
    }

    fn holds(&self, test: fn(&Source) -> bool) -> bool {
        self.0.as_ref().is_some_and(|source| test(&source.lock()))
    }
}

impl http_body::Body for Sending {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        let Some(mut source) = this.source.as_ref().map(|source| source.lock()) else {
            return Poll::Ready(None);
        };
        if source.attempt != this.attempt || source.failed {
            return Poll::Ready(Some(Err("the request was abandoned".into())));
        }
        let data = loop {
            if let Some(data) = source.kept.get(this.next) {
                this.next += 1;
                break data.clone();
            }
            if source.ended {
                let trailers =
                    source.trailers.clone().filter(|_| !std::mem::replace(&mut this.sent_trailers, true));
                return Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))));
            }
            let frame = ready!(Pin::new(&mut source.incoming).poll_frame(cx));
            source.moved_at = Instant::now();
            match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => {
                    let size = (data.len() as u64).max(if source.length.is_none() { LEAST_PIECE } else { 0 });
                    let Some(room) = source.room.checked_sub(size).filter(|_| !source.spent) else {
                        (source.spent, source.kept) = (true, Vec::new());
                        break data;
                    };
                    source.room = room;
                    source.kept.push(data);
                }
                Some(Ok(Err(other))) => (source.trailers, source.ended) = (other.into_trailers().ok(), true),
                Some(Err(error)) => {
                    source.failed = true;
                    return Poll::Ready(Some(Err(error.into())));
                }
                None => source.ended = true,
            }
        };
        this.sent += data.len() as u64;
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let length = self.source.as_ref().map_or(Some(0), |source| source.lock().length);
        length.map_or_else(SizeHint::default, |length| SizeHint::with_exact(length.saturating_sub(self.sent)))
    }
}
