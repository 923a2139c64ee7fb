//! Carrying one request to an origin and its response back.
//!
//! A request is sent again only if it provably never reached an origin, or if it is idempotent and can be
//! replayed whole. A write into a closing socket proves nothing, so other requests take a fresh stream.

use std::error::Error as _;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONNECTION, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode, Version};
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tealway_shared::link::stream::{Connect, Refusal};
use tealway_shared::pipe::{Pipe, Rewound, splice_within};
use tealway_shared::protocol::Kind;

use super::body::{self, Body, Payload};
use super::errors::Failure;
use super::headers::{self, Target, Visitor};
use super::linger::Lingering;
use super::pool::Carrier;
use super::visit::{Visit, VisitorIo};
use super::{access, backlog};
use crate::preevy::Rewrite;
use crate::routes::search::Search;
use crate::routes::{Binding, Lease};

/// Attempts that may have reached an origin. A request that crashes it should not do so for ever.
const MAX_DELIVERIES: u32 = 3;
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// Looks in a row at a silent link, after which a request that may be repeated takes another.
const SILENT_LOOKS: u32 = 4;

pub(super) struct Exchange<'a> {
    pub visit: &'a Arc<Visit>,
    pub target: &'a Target,
    pub visitor: Visitor,
    pub head: Parts,
    pub payload: Payload,
    pub upgrade: Option<OnUpgrade>,
}

enum Fault {
    /// Nothing reached an origin.
    Refused(Refusal),
    /// A pooled connection had closed, and took nothing.
    Stale,
    /// The request may have been carried out.
    Broken {
        link_lost: bool,
    },
    Final(Failure),
}

struct Answer {
    response: Response<Incoming>,
    carrier: Carrier,
    poolable: bool,
    rewrite: Option<Rewrite>,
}

impl Exchange<'_> {
    /// `chosen` is set to the last binding that was tried.
    pub async fn run(self, chosen: &mut Option<Arc<Binding>>) -> Result<Response<Body>, Failure> {
        let (server, host) = (&self.visit.server, self.target.host.as_str());
        // Ours if any replica knows it, so that it cannot leak through one that asks for nothing.
        let credential_is_ours = AtomicBool::new(false);
        let admits = |binding: &Binding| {
            self.admit(binding).map(|ours| _ = credential_is_ours.fetch_or(ours, Relaxed))
        };
        let mut search = Search::new(server, host);
        let mut lease = search.next(&admits).await?;
        access::check_rate(server, host, &lease)?;
        let (mut deliveries, mut fresh) = (0, false);
        let answer = loop {
            *chosen = Some(lease.clone());
            match self.attempt(&lease, &search, fresh, credential_is_ours.load(Relaxed)).await {
                Ok(answer) => break answer,
                Err(_) if self.payload.has_failed() => {
                    return Err(Failure::BadRequest("The request's body is malformed or cut short."));
                }
                Err(Fault::Final(failure)) => return Err(failure),
                Err(_) if !self.payload.can_replay() => return Err(Failure::OriginFailed),
                Err(Fault::Refused(refusal)) => search.refused(lease, refusal),
                Err(Fault::Stale) => drop(lease),
                Err(Fault::Broken { link_lost }) => {
                    deliveries += 1;
                    if !self.head.method.is_idempotent() || deliveries == MAX_DELIVERIES {
                        return Err(Failure::OriginFailed);
                    }
                    if link_lost { search.refused(lease, Refusal::Gone) } else { drop(lease) }
                }
            }
            server.metrics.retries.inc();
            (lease, fresh) = (search.next(&admits).await?, true);
        };
        lease.note_success();
        self.conclude(answer, lease)
    }

    /// Returns whether the `Authorization` header was meant for this server.
    fn admit(&self, binding: &Binding) -> Result<bool, Failure> {
        let policy = &binding.tunnel.policy;
        if !binding.tunnel.kind.is_http() {
            return Err(Failure::Misdirected);
        }
        access::check_network(policy, self.visitor.ip)?;
        let ours = access::check_credentials(policy, &self.head.headers)?;
        match (&policy.owner_token, &self.visit.server.preevy) {
            (None, _) => Ok(ours),
            (Some(_), Some(preevy)) => Ok(preevy.admit(binding, &self.target.host, &self.head)? || ours),
            (Some(_), None) => Err(Failure::Forbidden),
        }
    }

    async fn attempt(
        &self,
        lease: &Lease,
        search: &Search<'_>,
        fresh: bool,
        strip: bool,
    ) -> Result<Answer, Fault> {
        let (server, tunnel, upgrading) = (&self.visit.server, &lease.tunnel, self.upgrade.is_some());
        // An origin that ignores a body would read it as the next request, so such streams are not shared.
        let poolable =
            !upgrading && (tunnel.reuse || self.head.method.is_idempotent() && self.payload.is_empty());
        // An HTTP/2 origin says which requests it did not take, but that helps only those that can go again.
        let shares = || {
            let can_go_again = self.payload.is_small() || self.payload.has_unknown_length();
            let has_room = lease.link.buffers().is_none_or(|buffers| !buffers.is_full());
            has_room && (tunnel.reuse || can_go_again && self.can_send_unasked(lease, search))
        };
        let pooled = if fresh || upgrading { None } else { lease.pool.take(poolable, shares) };
        let mut carrier = match pooled {
            Some(carrier) => {
                lease.link.probe();
                carrier
            }
            // Boxed, because hyper moves each request's future, and most take a pooled stream.
            None => Box::pin(self.connect(lease, search)).await?,
        };

        let mut head = self.head.clone();
        let rewrite = server.preevy.as_ref().and_then(|preevy| preevy.prepare(lease, &mut head));
        if strip {
            head.headers.remove(AUTHORIZATION);
        }
        let authority = tunnel.host.as_deref().unwrap_or(self.target.authority.as_str());
        headers::shape_for_origin(&mut head, authority, carrier.is_h2(), tunnel.kind == Kind::Alpn)
            .ok_or(Fault::Final(Failure::BadRequest("The request cannot be put to the origin.")))?;
        if !carrier.is_h2() && self.payload.has_unknown_length() {
            // hyper would drop the body of a GET that does not say so.
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if !(carrier.is_h2() || poolable || upgrading) {
            // The origin then closes first, which keeps the agent's ports out of TIME_WAIT.
            head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }

        let sending = carrier.send(Request::from_parts(head, self.payload.attempt()));
        let error = match self.await_answer(sending, lease, search).await? {
            Ok(response) => return Ok(Answer { response, carrier, poolable, rewrite }),
            Err(error) => error,
        };
        lease.pool.unshare(&carrier);
        tracing::debug!(url = lease.names.url, error = ?error.error(), "an attempt failed");
        let (unsent, link_lost) = (
            error.message().is_some() || is_unprocessed(error.error()),
            lease.link.wire.closed().is_cancelled(),
        );
        Err(match carrier.receipt.get() {
            Some(&refusal) => Fault::Refused(refusal),
            None if unsent && carrier.reused => Fault::Stale,
            None if unsent => Fault::Refused(if link_lost { Refusal::Gone } else { Refusal::Origin }),
            None if error.error().is_parse() && !carrier.reused => Fault::Final(Failure::OriginFailed),
            None => Fault::Broken { link_lost },
        })
    }

    /// Whether the request may leave before the link has shown that it is alive.
    fn can_send_unasked(&self, lease: &Lease, search: &Search<'_>) -> bool {
        self.head.method.is_idempotent() || search.can_risk(lease)
    }

    async fn connect(&self, lease: &Lease, search: &Search<'_>) -> Result<Carrier, Fault> {
        let (kind, link, generation) = (lease.tunnel.kind, &lease.link, lease.pool.generation());
        let connect = Connect { tunnel: lease.tunnel.id, h2: self.upgrade.is_none(), addresses: None };

        let give_up = || search.has_better_link(lease);
        let opened = if kind == Kind::Http && self.payload.is_small() && self.can_send_unasked(lease, search)
        {
            link.open_ahead(connect, give_up).await
        } else {
            link.open(connect, give_up).await
        };
        let opened = opened.map_err(Fault::Refused)?;
        let h2 = opened.accepted.h2 || kind == Kind::H2 && self.upgrade.is_none();
        let max_header_size = self.visit.server.settings.common.limits.max_header_size;
        let carrier = Carrier::start(opened, h2, generation, max_header_size)
            .await
            .map_err(|_| Fault::Refused(Refusal::Origin))?;
        if h2 && lease.may_pool() {
            lease.pool.share(&carrier);
        }
        Ok(carrier)
    }

    async fn await_answer<T>(
        &self,
        answer: impl Future<Output = T>,
        lease: &Lease,
        search: &Search<'_>,
    ) -> Result<T, Fault> {
        let timeout = self.visit.server.settings.common.waits.response_timeout;
        let (mut answer, began, mut looks, mut silent_looks) = (pin!(answer), Instant::now(), 0_u64, 0);
        loop {
            if let Ok(answer) = tokio::time::timeout(WATCH_INTERVAL.min(timeout), &mut answer).await {
                return Ok(answer);
            }
            // An upload that still moves is not a slow origin.
            if self.payload.moved_at().map_or(began, |moved| moved.max(began)).elapsed() >= timeout {
                return Err(Fault::Final(Failure::TooSlow));
            }
            silent_looks = if lease.link.wire.is_silent() { silent_looks + 1 } else { 0 };
            let may_repeat = self.head.method.is_idempotent() && self.payload.can_replay();
            looks += 1;
            // Ever more rarely, or each long poll would keep its link pinging.
            if may_repeat && looks.is_power_of_two() {
                lease.link.probe();
            }
            if silent_looks >= SILENT_LOOKS && may_repeat && search.has_other_link(lease) {
                return Err(Fault::Broken { link_lost: true });
            }
        }
    }

    fn conclude(self, answer: Answer, lease: Lease) -> Result<Response<Body>, Failure> {
        let Answer { mut response, carrier, poolable, rewrite } = answer;
        let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        headers::strip_hop_by_hop(response.headers_mut(), switching);
        *response.version_mut() = Version::HTTP_11;
        if switching {
            let (visitor, origin) =
                (self.upgrade.ok_or(Failure::OriginFailed)?, hyper::upgrade::on(&mut response));
            let (server, open) = (self.visit.server.clone(), self.visit.server.life.streams.raise());
            tokio::spawn(async move {
                let _held = (open, lease, carrier);
                let Ok((visitor, origin)) = tokio::try_join!(visitor, origin) else { return None };
                let visitor = visitor.downcast::<TokioIo<VisitorIo>>().ok()?;
                let origin = origin.downcast::<TokioIo<Lingering>>().ok()?;
                let mut visitor = Rewound::new(visitor.read_buf, visitor.io.into_inner().into_pipe()?);
                let mut origin = Rewound::new(origin.read_buf, origin.io.into_inner().pipe);
                let patience = Some(server.settings.common.waits.stall_timeout);
                tokio::select! {
                    _ = splice_within(&mut visitor, &mut origin, patience) => {}
                    () = server.life.turn_to_be_shed() => visitor.abort(),
                }
                Some(())
            });
            return Ok(response.map(|_| body::full("")));
        }
        let buffers = lease.link.buffers().filter(|_| carrier.is_h2()).cloned();
        let held = Some(Held { carrier, lease, poolable, payload: self.payload, visit: self.visit.clone() });
        let mut response = response.map(|incoming| Body::new(FromOrigin { incoming, ended: false, held }));
        if let Some(buffers) = buffers {
            response = response.map(|body| backlog::counted(body, buffers, self.visit.clone()));
        }
        Ok(match rewrite {
            Some(rewrite) => rewrite.finish(response),
            None => response,
        })
    }
}

/// Whether an HTTP/2 origin said that it did not process the request.
fn is_unprocessed(error: &hyper::Error) -> bool {
    error.source().and_then(|source| source.downcast_ref::<h2::Error>()).is_some_and(|error| {
        let going_away = error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR);
        error.is_remote() && (going_away || error.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}

/// An origin's response body. Dropping it before its end cancels the stream.
struct FromOrigin {
    incoming: Incoming,
    ended: bool,
    held: Option<Held>,
}

struct Held {
    carrier: Carrier,
    lease: Lease,
    poolable: bool,
    payload: Payload,
    visit: Arc<Visit>,
}

impl http_body::Body for FromOrigin {
    type Data = Bytes;
    type Error = body::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, body::Error>>> {
        let frame = ready!(Pin::new(&mut self.incoming).poll_frame(cx));
        self.ended = frame.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(Frame::is_trailers));
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

impl Drop for FromOrigin {
    fn drop(&mut self) {
        let Some(mut held) = self.held.take().filter(|_| self.ended || self.incoming.is_end_stream()) else {
            return;
        };
        if held.payload.is_unfinished() && !held.carrier.is_h2() {
            // The origin answered early, and may still be reading. That lasts while both ends stay.
            let open = held.visit.server.life.streams.raise();
            tokio::spawn(async move {
                drop(held.payload);
                held.visit.over.run_until_cancelled(held.carrier.closed()).await;
                drop((open, held.lease));
            });
        } else if held.poolable && held.lease.may_pool() {
            held.lease.pool.put(held.carrier);
        } else {
            held.carrier.retire();
        }
    }
}
