//! What an [`super::Origin`] serves, and its ledger.
//!
//! | path | answer |
//! |---|---|
//! | `/bytes/N` | N bytes of [`pattern`]; with `?hold`, the second half waits for `release` |
//! | `/endless` | [`pattern`], for ever |
//! | `/mirror` | the request's body, as it arrives |
//! | `/ws` | a WebSocket that echoes |
//! | `/upgrade` | any Upgrade: it echoes until the visitor's end, then says `bye` |
//! | `/health` | 200, or 503 after `set_healthy(false)` |
//! | any other | an [`Echo`], after `?delay=MILLIS`, or with `?hold` after `release` |

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::{Body, body, millis};

/// The request header whose value the ledger counts.
pub const LEDGER_ID: &str = "x-ledger-id";
/// A prime, so that no lost or repeated buffer lines up with it.
const PERIOD: usize = 65_521;

/// How often each request has begun to arrive. Clones share one count.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<HashMap<String, usize>>>);

impl Ledger {
    pub fn count(&self, id: &str) -> usize {
        self.0.lock().get(id).copied().unwrap_or_default()
    }
}

/// A request as the origin saw it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Echo {
    /// The origin's name.
    pub origin: String,
    /// Which of the origin's connections carried it.
    pub connection: usize,
    pub method: String,
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body_length: usize,
    pub body_sha256: String,
}

impl Echo {
    /// A header's value, by its lower-case name. Several lines are joined with `|`.
    pub fn header(&self, name: &str) -> Option<String> {
        let values: Vec<_> = self.headers.iter().filter(|(key, _)| key == name).map(|(_, v)| &**v).collect();
        (!values.is_empty()).then(|| values.join("|"))
    }

    /// The colour of the server that the visitor reached.
    pub fn colour(&self) -> String {
        self.header("x-tealway-colour").unwrap_or_default()
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&tealway_shared::keys::sha256(bytes))
}

/// A part of one fixed, endless, random-looking sequence.
pub fn pattern(offset: usize, length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        bytes.extend_from_slice(&piece(offset + bytes.len(), offset + length));
    }
    bytes
}

pub(super) struct Pages {
    pub name: String,
    pub ledger: Ledger,
    pub requests: AtomicUsize,
    pub bytes_sent: AtomicUsize,
    pub healthy: AtomicBool,
    pub released: watch::Sender<bool>,
}

impl Pages {
    pub async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        connection: usize,
    ) -> anyhow::Result<Response<Body>> {
        let uri = request.uri().clone();
        if uri.path() == "/health" {
            let status = if self.healthy.load(Relaxed) { 200 } else { 503 };
            return Ok(Response::builder().status(status).body(body(""))?);
        }
        self.requests.fetch_add(1, Relaxed);
        if let Some(id) = request.headers().get(LEDGER_ID) {
            *self.ledger.0.lock().entry(id.to_str()?.to_owned()).or_default() += 1;
        }
        let hold = uri.query() == Some("hold");
        if let Some(length) = uri.path().strip_prefix("/bytes/") {
            let download = self.download(length.parse()?, hold);
            return Ok(Response::builder().header("content-length", length).body(download)?);
        }
        let switching = Response::builder().status(101).header("connection", "upgrade");
        Ok(match uri.path() {
            "/endless" => Response::new(self.download(usize::MAX, false)),
            "/mirror" => Response::new(request.into_body().map_err(Into::into).boxed_unsync()),
            "/ws" => {
                let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
                tokio::spawn(echo_messages(hyper::upgrade::on(&mut request)));
                switching
                    .header("upgrade", "websocket")
                    .header("sec-websocket-accept", accept)
                    .body(body(""))?
            }
            "/upgrade" => {
                tokio::spawn(echo_bytes(hyper::upgrade::on(&mut request)));
                switching.header("upgrade", &request.headers()["upgrade"]).body(body(""))?
            }
            _ => {
                let echo = self.echo(request, connection).await?;
                if let Some(delay) = uri.query().and_then(|query| query.strip_prefix("delay=")) {
                    tokio::time::sleep(millis(delay.parse()?)).await;
                }
                if hold {
                    self.release().await;
                }
                Response::builder()
                    .header("content-type", "application/json")
                    .body(body(serde_json::to_vec(&echo)?))?
            }
        })
    }

    async fn echo(&self, request: Request<Incoming>, connection: usize) -> anyhow::Result<Echo> {
        let (head, content) = request.into_parts();
        let content = content.collect().await?.to_bytes();
        let text = |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        Ok(Echo {
            origin: self.name.clone(),
            connection,
            method: head.method.to_string(),
            target: head.uri.to_string(),
            headers: head.headers.iter().map(|(name, value)| (name.to_string(), text(value))).collect(),
            body_length: content.len(),
            body_sha256: sha256(&content),
        })
    }

    fn download(self: Arc<Self>, length: usize, hold: bool) -> Body {
        let pieces = stream::unfold((self, 0), move |(pages, sent)| async move {
            if hold && sent == length / 2 {
                pages.release().await;
            }
            let piece = piece(sent, if sent < length / 2 { length / 2 } else { length });
            pages.bytes_sent.fetch_add(piece.len(), Relaxed);
            let next = sent + piece.len();
            (sent < length).then(|| (Ok(Frame::data(piece)), (pages, next)))
        });
        StreamBody::new(pieces).boxed_unsync()
    }

    async fn release(&self) {
        let _ = self.released.subscribe().wait_for(|&released| released).await;
    }
}

/// The pattern from `start`, up to `end` or the end of its period.
fn piece(start: usize, end: usize) -> Bytes {
    static BLOCK: LazyLock<Bytes> = LazyLock::new(|| {
        let mut block = vec![0; PERIOD];
        fastrand::Rng::with_seed(1).fill(&mut block);
        block.into()
    });
    let from = start % PERIOD;
    BLOCK.slice(from..from + (end - start).min(PERIOD - from))
}

async fn echo_messages(upgrade: OnUpgrade) -> anyhow::Result<()> {
    let mut socket = WebSocketStream::from_raw_socket(TokioIo::new(upgrade.await?), Role::Server, None).await;
    while let Some(message) = socket.next().await.transpose()? {
        if message.is_text() || message.is_binary() {
            socket.send(message).await?;
        }
    }
    Ok(())
}

async fn echo_bytes(upgrade: OnUpgrade) -> anyhow::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(TokioIo::new(upgrade.await?));
    tokio::io::copy(&mut reader, &mut writer).await?;
    writer.write_all(b"bye").await?;
    Ok(writer.shutdown().await?)
}
