//! Two colours with TLS, of which only blue holds agents, so that whatever works on green works by relay.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use tealway_shared::status::Role;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::harness::*;

pub type Tls = tokio_rustls::client::TlsStream<TcpStream>;

pub struct Stage {
    pub blue: Server,
    pub green: Server,
    /// Leads to the active colour's HTTPS port.
    pub selector: Proxy,
    pub authority: Authority,
    pub site: Site,
}

impl Stage {
    pub async fn new(args: &[&str]) -> Self {
        Self::on(Site::new().await, args).await
    }

    /// Green starts first, and so has any granted TCP port.
    pub async fn on(site: Site, args: &[&str]) -> Self {
        let authority = Authority::new();
        let tls = tls_flags(&site, &authority);
        let server = |colour| site.server(colour).relay().args(&tls).args(args).args(["--https=127.0.0.1:0"]);
        let green = server("green").unlisted().start().await;
        let blue = server("blue").start().await;
        green.has_peers(1).await;
        Self { selector: Proxy::to(blue.https.unwrap()).await, blue, green, authority, site }
    }

    pub fn both(&self) -> [&Server; 2] {
        [&self.blue, &self.green]
    }

    /// Starts an agent, and waits until green has heard of its tunnels.
    pub async fn publish(&self, agent: AgentBuilder<'_>) -> Agent {
        let agent = agent.start().await;
        self.settle().await;
        agent
    }

    /// Peers hear of tunnels in order, so green knows all that blue does once it knows a later one.
    pub async fn settle(&self) {
        let (origin, name) = (Origin::start().await, format!("marker{}", fastrand::u32(..)));
        let held = self.blue.status().await.tunnels;
        let marker = self.site.agent().tunnel(&name, &origin).start().await;
        self.green.visit(self.site.host(&name)).served().await;
        drop(marker);
        self.blue.holds(held).await;
    }

    pub async fn switch(&self) {
        self.selector.switch(self.green.https.unwrap());
        self.blue.set_role(Role::Standby).await;
    }

    pub async fn https(&self, server: &Server, host: &str) -> Connection {
        let socket = handshake(self.authority.client_config(), server.https.unwrap(), host, &["http/1.1"]);
        Connection::over(socket.await.unwrap()).await.unwrap()
    }

    pub async fn h2(&self, address: SocketAddr, host: &str) -> H2 {
        let socket = handshake(self.authority.client_config(), address, host, &["h2", "http/1.1"]);
        let socket = socket.await.unwrap();
        assert_eq!(socket.get_ref().1.alpn_protocol(), Some(b"h2".as_slice()));
        H2::over(socket).await
    }
}

/// Flags for a certificate for the public domain and all under it. The authority is saved as `ca.pem`.
pub fn tls_flags(site: &Site, authority: &Authority) -> [String; 2] {
    site.write("ca.pem", authority.pem());
    leaf_flags(site, "tls", &authority.issue(&[DOMAIN, &format!("*.{DOMAIN}")]))
}

pub fn leaf_flags(site: &Site, name: &str, leaf: &Leaf) -> [String; 2] {
    [
        format!("--tls-cert={}", site.write(&format!("{name}.crt"), &leaf.certificate).display()),
        format!("--tls-key={}", site.write(&format!("{name}.key"), &leaf.key).display()),
    ]
}

pub async fn handshake(config: ClientConfig, address: SocketAddr, host: &str, alpn: &[&str]) -> Result<Tls> {
    handshake_over(config, TcpStream::connect(address).await?, host, alpn).await
}

pub async fn handshake_over(
    mut config: ClientConfig,
    socket: TcpStream,
    host: &str,
    alpn: &[&str],
) -> Result<Tls> {
    config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
    socket.set_nodelay(true)?;
    let connecting = TlsConnector::from(Arc::new(config)).connect(host.to_owned().try_into()?, socket);
    Ok(within("the TLS handshake ends", connecting).await?)
}

/// The certificate that the server showed.
pub fn shown(socket: &Tls) -> Vec<u8> {
    socket.get_ref().1.peer_certificates().unwrap()[0].to_vec()
}

pub fn get(host: &str, path: &str) -> Request<Body> {
    Request::get(path).header("host", host).body(body("")).unwrap()
}

/// An HTTP/2 visitor's connection.
pub struct H2 {
    sender: http2::SendRequest<Body>,
    driver: Task<hyper::Result<()>>,
}

impl H2 {
    pub async fn over(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Self {
        let (sender, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await.unwrap();
        Self { sender, driver: Task::spawn(connection) }
    }

    pub fn request(method: &str, host: &str, path: &str) -> http::request::Builder {
        Request::builder().method(method).uri(format!("https://{host}{path}"))
    }

    pub async fn get(&self, host: &str, path: &str) -> Reply {
        self.send(Self::request("GET", host, path).body(body("")).unwrap()).await.unwrap()
    }

    pub async fn begin(&self, request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        within("a response begins", self.sender.clone().send_request(request)).await
    }

    pub async fn send(&self, request: Request<Body>) -> hyper::Result<Reply> {
        let (head, content) = self.begin(request).await?.into_parts();
        let body = within("the response ends", content.collect()).await?.to_bytes();
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body })
    }

    pub async fn closed(self) {
        within("the connection closes", self.driver.join()).await.unwrap();
    }
}

/// A TCP origin that greets, echoes until the visitor's end, and then says `bye`.
pub async fn tcp_origin(greeting: &'static str) -> (Task, String) {
    use tokio::io::AsyncWriteExt;
    let (listener, address) = listen().await;
    let task = Task::spawn(async move {
        let mut connections = tokio::task::JoinSet::new();
        loop {
            let (mut reader, mut writer) = listener.accept().await.unwrap().0.into_split();
            connections.spawn(async move {
                writer.write_all(greeting.as_bytes()).await?;
                tokio::io::copy(&mut reader, &mut writer).await?;
                writer.write_all(b"bye").await
            });
        }
    });
    (task, format!("tcp://{address}"))
}

/// A connection to a port that a process is about to listen on.
pub async fn connect(address: SocketAddr) -> TcpStream {
    eventually(&format!("{address} listens"), async || TcpStream::connect(address).await.ok()).await
}
