//! HTTP/2, from visitors and to origins.

use std::convert::Infallible;
use std::error::Error as _;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::channel::Channel;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::stage::*;
use crate::harness::*;

/// An origin that speaks only HTTP/2. It mirrors body and trailers, and tells the URI that it was asked for.
/// `/endless` never ends.
pub async fn h2_origin(leaf: Option<&Leaf>) -> (Task, SocketAddr) {
    async fn serve(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let mirror = hyper::service::service_fn(async |request: Request<Incoming>| {
            let te = request.headers().get("te").cloned().unwrap_or("none".parse().unwrap());
            let response = Response::builder().header("x-uri", request.uri().to_string()).header("x-te", te);
            let response = response.header("set-cookie", "a=1").header("set-cookie", "b=2");
            let content = if request.uri().path() == "/endless" {
                let piece = || Ok(Frame::data(Bytes::from_static(&[0; 1 << 14])));
                StreamBody::new(futures_util::stream::repeat_with(piece)).boxed_unsync()
            } else {
                request.into_body().boxed_unsync()
            };
            Ok::<_, Infallible>(response.body(content).unwrap())
        });
        let builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        let _ = builder.serve_connection(TokioIo::new(socket), mirror).await;
    }
    let tls = leaf.map(|leaf| {
        let mut config = leaf.server_config();
        config.alpn_protocols = vec![b"h2".into()];
        tokio_rustls::TlsAcceptor::from(Arc::new(config))
    });
    let (listener, address) = listen().await;
    let task = Task::spawn(async move {
        let mut connections = tokio::task::JoinSet::new();
        loop {
            let (socket, tls) = (listener.accept().await.unwrap().0, tls.clone());
            connections.spawn(async move {
                match tls {
                    Some(tls) => serve(tls.accept(socket).await?).await,
                    None => serve(socket).await,
                }
                std::io::Result::Ok(())
            });
        }
    });
    (task, address)
}

#[tokio::test]
async fn split_cookies_are_joined_for_an_old_origin_and_set_cookies_stay_apart() {
    let (stage, (listener, address)) = (Stage::new(&[]).await, listen().await);
    let (_agent, host) =
        (stage.publish(stage.site.agent().tunnel("web", address)).await, stage.site.host("web"));
    for server in stage.both() {
        let visitor = stage.h2(server.https.unwrap(), &host).await;
        let request = H2::request("GET", &host, "/in?x=1").header("cookie", "a=1").header("cookie", "b=2");
        let answering = async {
            let (mut socket, head) = next_request(&listener).await;
            let answer = "HTTP/1.1 200 OK\r\nSet-Cookie: c=3\r\nSet-Cookie: d=4\r\nConnection: close\r\n\
                          Keep-Alive: timeout=5\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n";
            socket.write_all(answer.as_bytes()).await.unwrap();
            head.to_lowercase()
        };
        let (reply, head) = tokio::join!(visitor.send(request.body(body("")).unwrap()), answering);
        assert!(
            head.starts_with("get /in?x=1 http/1.1\r\n") && head.contains(&format!("\nhost: {host}\r")),
            "{head}"
        );
        assert!(head.contains("\ncookie: a=1; b=2\r") && head.matches("cookie").count() == 1, "{head}");
        let reply = reply.unwrap();
        assert_eq!(Vec::from_iter(reply.headers.get_all("set-cookie")), ["c=3", "d=4"]);
        assert_eq!(reply.text(), "ok");
    }
}

#[tokio::test]
async fn origins_get_http2_by_h2c_or_alpn_with_both_directions_streaming_and_trailers() {
    let stage = Stage::new(&[]).await;
    let (_clear, clear) = h2_origin(None).await;
    let (_secure, secure) = h2_origin(Some(&stage.authority.issue(&["127.0.0.1"]))).await;
    let secure = format!("https://{secure},ca={}", stage.site.path("ca.pem").display());
    let _agent = stage
        .publish(stage.site.agent().tunnel("clear", format!("h2c://{clear}")).tunnel("secure", secure))
        .await;

    for (server, (name, scheme)) in
        stage.both().into_iter().flat_map(|it| [(it, ("clear", "http")), (it, ("secure", "https"))])
    {
        let host = stage.site.host(name);
        let visitor = stage.h2(server.https.unwrap(), &host).await;
        let (mut upload, content) = Channel::<Bytes, anyhow::Error>::new(1);
        let request =
            H2::request("POST", &host, "/call").header("te", "trailers").body(content.boxed_unsync());
        let (head, mut download) = visitor.begin(request.unwrap()).await.unwrap().into_parts();
        assert_eq!(head.headers["x-uri"], format!("{scheme}://{host}/call"));
        assert_eq!(head.headers["x-te"], "trailers");
        let mut next = async || within("a frame comes back", download.frame()).await.unwrap().unwrap();
        for word in ["one", "two"] {
            upload.send_data(word.into()).await.unwrap();
            assert_eq!(next().await.into_data().unwrap(), word);
        }
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 7.into())]);
        upload.send_trailers(trailers.clone()).await.unwrap();
        drop(upload);
        assert_eq!(next().await.into_trailers().unwrap(), trailers);

        let old = server.visit(&host).post("/", pattern(0, 300_000)).await;
        assert!(old.body == pattern(0, 300_000) && old.headers.get_all("set-cookie").iter().count() == 2);
    }
}

#[tokio::test]
async fn a_stalled_or_cancelled_stream_spares_the_others_on_its_connection() {
    let origin = Origin::start().await;
    let scene = Scene::of(&origin).await;
    // Without TLS, as from a load balancer that knows what the server speaks.
    let (visitor, host) = (H2::over(connect(scene.server.http).await).await, scene.site.host("web"));
    let download =
        async || visitor.begin(H2::request("GET", &host, "/endless").body(body("")).unwrap()).await.unwrap();
    let stalled = download().await;
    for _ in 0..30 {
        drop(download().await);
    }
    let upload = H2::request("POST", &host, "/").body(body(pattern(0, 3 << 20))).unwrap();
    assert_eq!(visitor.send(upload).await.unwrap().echo().body_sha256, sha256(&pattern(0, 3 << 20)));
    scene.server.carries(1).await;
    drop(stalled);
    scene.server.carries(0).await;
}

#[tokio::test]
async fn a_visitor_moves_to_the_new_colour_with_no_failed_request_while_its_download_stays() {
    let (stage, origin) = (Stage::new(&[]).await, Origin::start().await);
    let (_agent, host) =
        (stage.publish(stage.site.agent().tunnel("web", &origin)).await, stage.site.host("web"));
    let old = stage.h2(stage.selector.address, &host).await;
    let download =
        old.begin(H2::request("GET", &host, "/bytes/100000?hold").body(body("")).unwrap()).await.unwrap();
    let post =
        |id: &str| H2::request("POST", &host, "/?delay=20").header(LEDGER_ID, id).body(body("x")).unwrap();

    // Each worker does as a browser does: it moves when told that its request was not begun.
    let work = async |worker: usize| {
        for number in 0.. {
            let id = format!("{worker}-{number}");
            let Err(error) = old.send(post(&id)).await.map(|reply| assert_eq!(reply.echo().colour(), "blue"))
            else {
                assert_eq!(origin.ledger.count(&id), 1);
                continue;
            };
            let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
            let told =
                cause.is_some_and(|cause| cause.is_go_away() && cause.reason() == Some(h2::Reason::NO_ERROR));
            assert!(told || error.is_canceled() || error.is_closed(), "{error:?}");
            let new = stage.h2(stage.selector.address, &host).await;
            assert_eq!(new.send(post(&id)).await.unwrap().echo().colour(), "green");
            return assert_eq!(origin.ledger.count(&id), 1);
        }
    };
    let switching = async {
        origin.has_seen(20).await;
        stage.switch().await;
    };
    within(
        "every worker moves",
        futures_util::future::join(futures_util::future::join_all((0..4).map(work)), switching),
    )
    .await;

    origin.release();
    assert!(download.into_body().collect().await.unwrap().to_bytes() == pattern(0, 100_000));
    old.closed().await;
    until("blue has no visitor left", async || stage.blue.status().await.keep_alive_visitors == 0).await;
}

#[tokio::test]
async fn a_stall_ends_only_its_own_stream_however_busy_or_quiet_the_others_are() {
    let origin = Origin::start().await;
    let Scene { server, visitor, .. } = &Scene::with(&origin, &["--stall-timeout=1s"]).await;
    let h2 = H2::over(connect(server.http).await).await;
    let begin =
        async |path| h2.begin(H2::request("GET", &visitor.host, path).body(body("")).unwrap()).await.unwrap();
    let (quiet, stalled) = (begin("/bytes/1000?hold").await, begin("/endless").await);
    until("the stalled stream ends", async || {
        h2.get(&visitor.host, "/").await.echo();
        server.status().await.open_streams == 1
    })
    .await;
    assert!(within("it shows as cut", stalled.into_body().collect()).await.is_err());
    origin.release();
    assert!(quiet.into_body().collect().await.unwrap().to_bytes() == pattern(0, 1000));
}

#[tokio::test]
async fn what_an_http2_origin_sends_for_slow_visitors_counts_against_the_buffer() {
    let (_origin, address) = h2_origin(None).await;
    let Scene { server, visitor, .. } =
        &Scene::with(format!("h2c://{address}"), &["--max-link-buffer=2MiB"]).await;
    let h2 = H2::over(connect(server.http).await).await;
    // Short calls of unknown length, however many, are not slow.
    let calls = async |_| {
        for _ in 0..10 {
            let pieces = ["a", "b", "c"].map(|piece| Ok(Frame::data(Bytes::from(piece))));
            let content = StreamBody::new(futures_util::stream::iter(pieces)).boxed_unsync();
            let reply = h2.send(H2::request("POST", &visitor.host, "/").body(content).unwrap()).await;
            assert_eq!(reply.unwrap().text(), "abc");
        }
    };
    futures_util::future::join_all((0..50).map(calls)).await;

    let mut stalled = Vec::new();
    for _ in 0..20 {
        stalled.push(visitor.raw("GET /endless", "Connection: close\r\n").await);
    }
    until("the link is full", async || visitor.get("/").await.error() == (503, "overloaded")).await;
    until("only twice the limit is held", async || server.status().await.open_streams <= 4).await;
    drop(stalled);
    server.carries(0).await;
    visitor.served().await;
}

#[tokio::test]
async fn a_post_does_not_take_a_shared_connection_on_a_link_that_has_died() {
    let (_origin, address) = h2_origin(None).await;
    let origin = format!("h2c://{address}");
    let (Scene { site, server, visitor, .. }, network) = &Scene::over_network(&origin, |_| {}).await;
    let _replica = site.agent().server(server.ssh).tunnel("web", &origin).start().await;
    // Equals take turns, so each link now has a connection to share.
    for _ in 0..10 {
        assert_eq!(visitor.post("/", "x").await.text(), "x");
    }
    network.blackhole();
    // Long enough for the link to be no longer fresh, but it is not yet known to be silent.
    tokio::time::sleep(secs(1)).await;
    for reply in futures_util::future::join_all((0..4).map(|_| visitor.post("/", "x"))).await {
        assert_eq!((reply.status, reply.text()), (200, "x".into()));
    }
}
