//! Steady GETs and POSTs, on new and kept-alive connections, checked against the origin's ledger.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    Body, Connection, Echo, LEDGER_ID, Ledger, Reply, Task, Visitor, body, millis, pattern, sha256, until,
};

pub struct LoadBuilder {
    visitor: Visitor,
    ledger: Ledger,
    workers: usize,
    pause: Duration,
    post_time: Duration,
}

impl LoadBuilder {
    /// Workers take turns to be of four kinds: GET or POST, on a new or a kept-alive connection.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// How long each worker rests between requests, on average.
    pub fn pause(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }

    /// Makes each POST stop this long in the middle of its body.
    pub fn slow_posts(self, post_time: Duration) -> Self {
        Self { post_time, ..self }
    }

    pub fn start(self) -> Load {
        let (plan, stopping) = (Arc::new(self), CancellationToken::new());
        let tally = Arc::new(Mutex::new(Tally { by_worker: vec![0; plan.workers], ..Tally::default() }));
        let start = |number| Task::spawn(work(number, plan.clone(), tally.clone(), stopping.clone()));
        Load { workers: (0..plan.workers).map(start).collect(), ledger: plan.ledger.clone(), tally, stopping }
    }
}

pub struct Load {
    workers: Vec<Task>,
    ledger: Ledger,
    tally: Arc<Mutex<Tally>>,
    stopping: CancellationToken,
}

impl Load {
    /// Four workers, and up to 40 requests a second in all.
    pub fn start(visitor: Visitor, ledger: &Ledger) -> Self {
        Self::on(visitor, ledger).start()
    }

    pub fn on(visitor: Visitor, ledger: &Ledger) -> LoadBuilder {
        LoadBuilder {
            visitor,
            ledger: ledger.clone(),
            workers: 4,
            pause: millis(100),
            post_time: Duration::ZERO,
        }
    }

    /// Waits until every worker has begun and ended a request after this call.
    pub async fn progress(&self) {
        let before = self.tally.lock().by_worker.clone();
        let moved = || self.tally.lock().by_worker.iter().zip(&before).all(|(now, then)| *now >= then + 2);
        until("every worker makes requests", async || moved()).await;
    }

    /// Waits until this colour serves one more request.
    pub async fn served_by(&self, colour: &str) {
        let count = || self.tally.lock().report.colours.get(colour).copied();
        let before = count();
        until(&format!("{colour} serves the load"), async || count() > before).await;
    }

    /// The counts so far, without duplicates.
    pub fn so_far(&self) -> Report {
        self.tally.lock().report.clone()
    }

    /// How long the slowest request since the last call took.
    pub fn take_slowest(&self) -> Duration {
        std::mem::take(&mut self.tally.lock().slowest_lately)
    }

    /// Lets the requests in flight end.
    pub async fn finish(self) -> Report {
        self.stopping.cancel();
        for worker in self.workers {
            worker.join().await;
        }
        let Tally { mut report, ids, .. } = std::mem::take(&mut *self.tally.lock());
        for id in ids.into_iter().filter(|id| self.ledger.count(id) > 1) {
            if id.starts_with("POST") { &mut report.duplicated } else { &mut report.repeated_gets }.push(id);
        }
        report
    }
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub sent: usize,
    pub failed: Vec<Failure>,
    /// POSTs that reached an origin more than once.
    pub duplicated: Vec<String>,
    /// GETs that did, which is allowed after a fault.
    pub repeated_gets: Vec<String>,
    /// Replies that were damaged, meant for another request, or unknown to the ledger.
    pub corrupt: Vec<String>,
    /// Good replies by the colour that the visitor reached, and by the origin's name.
    pub colours: BTreeMap<String, usize>,
    pub origins: BTreeMap<String, usize>,
    pub slowest: Duration,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub id: String,
    /// When its connection was opened.
    pub connected: Instant,
    pub began: Instant,
    pub ended: Instant,
    pub reason: String,
}

impl Report {
    /// Checks that there were requests, and that none failed, ran twice or was corrupt.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.assert_harmless();
        assert!(self.failed.is_empty() && self.repeated_gets.is_empty(), "{self}");
    }

    /// Checks what must hold even when requests fail: no POST ran twice, and no reply was corrupt.
    #[track_caller]
    pub fn assert_harmless(&self) {
        assert!(self.sent > 0 && self.duplicated.is_empty() && self.corrupt.is_empty(), "{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sent, failed, duplicated, repeated_gets, corrupt, colours, slowest, .. } = self;
        write!(f, "{sent} sent, {} failed, slowest {slowest:.2?}, by {colours:?}; ", failed.len())?;
        write!(f, "run twice: {duplicated:?} {repeated_gets:?}; corrupt: {corrupt:?}")?;
        failed.iter().take(10).try_for_each(|Failure { id, began, ended, reason, .. }| {
            write!(f, "\n  {id}, {:.2?} ago, after {:.2?}: {reason}", ended.elapsed(), *ended - *began)
        })
    }
}

#[derive(Default)]
struct Tally {
    report: Report,
    ids: Vec<String>,
    by_worker: Vec<usize>,
    slowest_lately: Duration,
}

async fn work(number: usize, plan: Arc<LoadBuilder>, tally: Arc<Mutex<Tally>>, stopping: CancellationToken) {
    let (method, kind) = (["GET", "POST"][number % 2], ["new", "kept"][number / 2 % 2]);
    let (mut kept, mut connected) = (None, Instant::now());
    while !stopping.is_cancelled() {
        let id = format!("{method}-{kind}-{:016x}", fastrand::u64(..));
        let length = if method == "POST" { fastrand::usize(2..8192) } else { 0 };
        let content = Bytes::from(pattern(fastrand::usize(..1 << 16), length));
        let request =
            plan.visitor.with(LEDGER_ID, &id).request(method, "/load", paced(&content, plan.post_time));
        let began = Instant::now();
        if kept.is_none() {
            connected = began;
        }
        let outcome = exchange(&plan.visitor, &mut kept, request).await;
        if kind == "new" {
            kept = None;
        }
        {
            let Tally { report, ids, by_worker, slowest_lately } = &mut *tally.lock();
            report.sent += 1;
            report.slowest = report.slowest.max(began.elapsed());
            *slowest_lately = began.elapsed().max(*slowest_lately);
            by_worker[number] += 1;
            ids.push(id.clone());
            match outcome.map(|reply| genuine(&reply, &id, &content, &plan.ledger)) {
                Ok(Some(echo)) => {
                    *report.colours.entry(echo.colour()).or_default() += 1;
                    *report.origins.entry(echo.origin).or_default() += 1;
                }
                Ok(None) => report.corrupt.push(id),
                Err(error) => {
                    report.failed.push(Failure {
                        id,
                        connected,
                        began,
                        ended: Instant::now(),
                        reason: format!("{error:#}"),
                    });
                }
            }
        }
        sleep(plan.pause.mul_f64(0.5 + fastrand::f64())).await;
    }
}

/// A kept connection that closes without notice counts as a failure, since that races with a POST.
async fn exchange(
    visitor: &Visitor,
    kept: &mut Option<Connection>,
    request: http::Request<Body>,
) -> Result<Reply> {
    let mut connection = match kept.take() {
        Some(connection) => connection,
        None => visitor.connect().await?,
    };
    let reply = connection.send(request).await?;
    ensure!(reply.status == 200, "{} {}", reply.status, reply.error().1);
    *kept = (!reply.closes()).then_some(connection);
    Ok(reply)
}

fn genuine(reply: &Reply, id: &str, content: &[u8], ledger: &Ledger) -> Option<Echo> {
    let echo: Echo = serde_json::from_slice(&reply.body).ok()?;
    (echo.header(LEDGER_ID)? == id && echo.body_sha256 == sha256(content) && ledger.count(id) > 0)
        .then_some(echo)
}

fn paced(content: &Bytes, pause: Duration) -> Body {
    if pause.is_zero() || content.is_empty() {
        return body(content.clone());
    }
    let middle = content.len() / 2;
    let halves = [(Duration::ZERO, content.slice(..middle)), (pause, content.slice(middle..))];
    let frames = stream::iter(halves).then(|(pause, half)| async move {
        sleep(pause).await;
        Ok(Frame::data(half))
    });
    StreamBody::new(frames).boxed_unsync()
}
