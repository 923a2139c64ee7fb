//! An HTTP/1.1 client that connects to one address and names any host. It never retries.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use super::{DEADLINE, Echo, Task, eventually, pattern, read_head, within};

pub type Body = UnsyncBoxBody<Bytes, anyhow::Error>;
pub type WebSocket = WebSocketStream<TcpStream>;

pub fn body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// Each call makes a new connection, and panics if there is no whole reply, unless it returns a `Result`.
#[derive(Clone, Debug)]
pub struct Visitor {
    pub address: SocketAddr,
    pub host: String,
    headers: Vec<(String, String)>,
}

impl Visitor {
    pub fn new(address: SocketAddr, host: impl Into<String>) -> Self {
        Self { address, host: host.into(), headers: Vec::new() }
    }

    /// A visitor who also sends this header.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut visitor = self.clone();
        visitor.headers.push((name.to_owned(), value.to_owned()));
        visitor
    }

    pub fn request(&self, method: &str, path: &str, body: Body) -> Request<Body> {
        let mut request = Request::builder().method(method).uri(path).header("host", &self.host);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        request.body(body).unwrap()
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.try_get(path).await.unwrap()
    }

    pub async fn try_get(&self, path: &str) -> Result<Reply> {
        self.send(self.request("GET", path, body(""))).await
    }

    pub async fn post(&self, path: &str, content: impl Into<Bytes>) -> Reply {
        self.send(self.request("POST", path, body(content))).await.unwrap()
    }

    /// A GET that goes on while the test does something else.
    pub fn begin_get(&self, path: &str) -> Task<Result<Reply>> {
        self.begin(self.request("GET", path, body("")))
    }

    pub fn begin(&self, request: Request<Body>) -> Task<Result<Reply>> {
        let visitor = self.clone();
        Task::spawn(async move { visitor.send(request).await })
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Reply> {
        self.connect().await?.send(request).await
    }

    /// One GET, which an origin must answer.
    pub async fn echo(&self) -> Echo {
        self.get("/").await.echo()
    }

    /// Asks until the answer is 200.
    pub async fn served(&self) -> Reply {
        let what = format!("{} serves {}", self.address, self.host);
        eventually(&what, async || self.try_get("/").await.ok().filter(|reply| reply.status == 200)).await
    }

    /// A connection to keep alive.
    pub async fn connect(&self) -> Result<Connection> {
        let socket = TcpStream::connect(self.address).await.context("connect")?;
        socket.set_nodelay(true)?;
        Connection::over(socket).await
    }

    /// Begins to fetch `/bytes/N` or `/endless`, and reads no more than it is asked to.
    pub async fn download(&self, path: &str) -> Download {
        let mut connection = self.connect().await.unwrap();
        let response = connection.begin(self.request("GET", path, body(""))).await.unwrap();
        assert_eq!(response.status(), 200);
        Download { body: response.into_body(), received: 0, _connection: connection }
    }

    pub async fn websocket(&self) -> WebSocket {
        let socket = TcpStream::connect(self.address).await.unwrap();
        let opening = tokio_tungstenite::client_async(format!("ws://{}/ws", self.host), socket);
        within("the WebSocket opens", opening).await.unwrap().0
    }

    /// A socket that has been upgraded to the origin's echo of bytes.
    pub async fn upgrade(&self) -> TcpStream {
        let mut socket = self.raw("GET /upgrade", "Connection: upgrade\r\nUpgrade: echo\r\n").await;
        let head = read_head(&mut socket).await;
        assert!(head.starts_with("HTTP/1.1 101"), "{head}");
        socket
    }

    /// A socket on which a request's head has been sent. Each of `headers` ends in CRLF.
    pub async fn raw(&self, method_and_path: &str, headers: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let head = format!("{method_and_path} HTTP/1.1\r\nHost: {}\r\n{headers}\r\n", self.host);
        socket.write_all(head.as_bytes()).await.unwrap();
        socket
    }
}

/// Checks that a message comes back.
pub async fn echoes(socket: &mut WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>, text: &str) {
    socket.send(Message::text(text)).await.unwrap();
    assert_eq!(within("the WebSocket echoes", socket.next()).await.unwrap().unwrap(), Message::text(text));
}

pub struct Connection {
    sender: SendRequest<Body>,
    driver: Task<hyper::Result<()>>,
}

impl Connection {
    /// HTTP/1.1 over anything, such as TLS.
    pub async fn over(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Self> {
        let (sender, connection) = handshake(TokioIo::new(socket)).await?;
        Ok(Self { sender, driver: Task::spawn(connection) })
    }

    /// Sends a request, and waits for the response's head.
    pub async fn begin(&mut self, request: Request<Body>) -> Result<Response<Incoming>> {
        self.sender.ready().await.context("the connection was closed without notice")?;
        Ok(timeout(DEADLINE, self.sender.send_request(request)).await.context("no response")??)
    }

    pub async fn send(&mut self, request: Request<Body>) -> Result<Reply> {
        let (head, body) = self.begin(request).await?.into_parts();
        let body = timeout(DEADLINE, body.collect()).await.context("the body never ended")??.to_bytes();
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body })
    }

    pub fn is_closed(&self) -> bool {
        self.driver.is_finished()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The status, and the code that marks one of Tealway's own errors.
    pub fn error(&self) -> (u16, &str) {
        (self.status, self.header("tealway-error").unwrap_or_default())
    }

    /// Whether it tells the visitor to use another connection next time.
    pub fn closes(&self) -> bool {
        self.header("connection").is_some_and(|value| value.eq_ignore_ascii_case("close"))
    }

    #[track_caller]
    pub fn echo(&self) -> Echo {
        assert_eq!(self.error(), (200, ""), "{}", self.text());
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// A download of [`pattern`], every byte of which is checked.
pub struct Download {
    pub received: usize,
    body: Incoming,
    _connection: Connection,
}

impl Download {
    /// Reads until it has `total` bytes in all.
    pub async fn read(&mut self, total: usize) -> Result<()> {
        while self.received < total {
            ensure!(self.step().await?, "it ended after {} bytes", self.received);
        }
        Ok(())
    }

    /// Reads to a clean end, and gives the length.
    pub async fn finish(mut self) -> Result<usize> {
        while self.step().await? {}
        Ok(self.received)
    }

    async fn step(&mut self) -> Result<bool> {
        let Some(frame) = within("the download moves", self.body.frame()).await else { return Ok(false) };
        let data = frame?.into_data().unwrap_or_default();
        assert!(data == pattern(self.received, data.len()), "corrupt after {} bytes", self.received);
        self.received += data.len();
        Ok(true)
    }
}
