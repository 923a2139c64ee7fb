//! Reaching servers through an HTTP CONNECT or SOCKS5 proxy.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, Uri};
use http_body_util::Empty;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tealway_shared::address::{Endpoint, ServerName, join_host_port};
use tealway_shared::net;
use tealway_shared::pipe::BoxPipe;
use tealway_shared::settings::Secret;
use tokio::net::TcpStream;
use tokio_socks::tcp::Socks5Stream;

pub struct Proxy(Intercept);

impl Proxy {
    /// The proxy for a server: `--proxy`, else `HTTPS_PROXY` or `ALL_PROXY`, unless `NO_PROXY` lists it.
    pub fn for_server(server: &ServerName, given: Option<&Secret>) -> Result<Option<Self>> {
        let variable = |name: &str| {
            let value = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
            value(name.to_owned()).or_else(|| value(name.to_ascii_lowercase()))
        };
        let from_environment =
            || ["HTTPS_PROXY", "ALL_PROXY"].into_iter().find_map(|name| Some((name, variable(name)?)));
        let Some((setting, url)) =
            given.map(|url| ("--proxy", url.expose().to_owned())).or_else(from_environment)
        else {
            return Ok(None);
        };
        let uri: Uri =
            format!("https://{}", join_host_port(server.host.trim_end_matches('.'), 443)).parse()?;
        let exempt = variable("NO_PROXY").unwrap_or_default();
        let is_exempt =
            Matcher::builder().all("http://proxy").no(exempt.as_str()).build().intercept(&uri).is_none();
        if is_exempt || exempt.split(',').any(|entry| entry.trim() == "*") {
            return Ok(None);
        }
        match Matcher::builder().all(url).build().intercept(&uri) {
            Some(proxy) if matches!(proxy.uri().scheme_str(), Some("http" | "socks5" | "socks5h")) => {
                Ok(Some(Self(proxy)))
            }
            _ => bail!(
                "{setting}: this proxy cannot be used; write it like http://proxy:3128 or socks5://proxy:1080"
            ),
        }
    }

    /// The proxy resolves the endpoint's name, since DNS may not work on this side of it.
    pub async fn connect(&self, endpoint: &Endpoint) -> Result<BoxPipe> {
        let (uri, is_http) = (self.0.uri(), self.0.uri().scheme_str() == Some("http"));
        let (host, port) = (
            uri.host().unwrap_or_default().trim_matches(['[', ']']),
            uri.port_u16().unwrap_or(if is_http { 80 } else { 1080 }),
        );
        let socket = TcpStream::connect((host, port))
            .await
            .with_context(|| format!("cannot reach the proxy {host}:{port}"))?;
        net::tune(&socket);
        if is_http { self.tunnel(socket, endpoint).await } else { self.socks(socket, endpoint).await }
    }

    async fn tunnel(&self, socket: TcpStream, endpoint: &Endpoint) -> Result<BoxPipe> {
        let mut request = Request::connect(endpoint.to_string()).header(HOST, endpoint.to_string());
        if let Some(credentials) = self.0.basic_auth() {
            request = request.header(PROXY_AUTHORIZATION, credentials);
        }
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .title_case_headers(true)
            .handshake(TokioIo::new(socket))
            .await?;
        let asking = async move {
            let response = sender
                .send_request(request.body(Empty::<Bytes>::new())?)
                .await
                .context("the proxy broke off")?;
            ensure!(response.status().is_success(), "the proxy answered {}", response.status());
            Ok(hyper::upgrade::on(response).await?)
        };
        let driving = async { connection.with_upgrades().await.or(Ok(())) };
        let (upgraded, ()) = tokio::try_join!(asking, driving)?;
        Ok(Box::new(TokioIo::new(upgraded)))
    }

    async fn socks(&self, socket: TcpStream, endpoint: &Endpoint) -> Result<BoxPipe> {
        let target = (endpoint.host.as_str(), endpoint.port);
        let connected = match self.0.raw_auth() {
            Some((user, password)) => {
                Socks5Stream::connect_with_password_and_socket(socket, target, user, password).await
            }
            None => Socks5Stream::connect_with_socket(socket, target).await,
        };
        Ok(Box::new(connected.context("the proxy refused")?.into_inner()))
    }
}
