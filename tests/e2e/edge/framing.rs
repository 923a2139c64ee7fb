//! Requests that could be read in two ways, and text that could be read as something else.

use tealway_shared::protocol::Tunnel;
use tokio::io::AsyncWriteExt;

use super::links::{Link, log_in, named};
use super::stage::*;
use crate::harness::*;

/// Sends bytes, and gives all that comes back before the server closes.
async fn exchange(server: &Server, request: &str) -> String {
    let mut socket = connect(server.http).await;
    socket.write_all(request.as_bytes()).await.unwrap();
    read_to_end(&mut socket).await.unwrap_or_else(|error| panic!("{error} after {request:?}"))
}

#[tokio::test]
async fn a_host_that_disagrees_with_the_target_reaches_neither_tunnel() {
    let (stage, origin) = (Stage::new(&[]).await, Origin::start().await);
    let _agent = stage.publish(stage.site.agent().tunnel("a", &origin).tunnel("b", &origin)).await;
    let (a, b) = (stage.site.host("a"), stage.site.host("b"));
    for server in stage.both() {
        for (target, hosts) in [
            (format!("http://{a}/"), format!("Host: {b}\r\n")),
            (format!("http://{a}@{b}/"), format!("Host: {a}\r\n")),
            (format!("http://{a}@{b}/"), String::new()),
            ("/".into(), format!("Host: {a}\r\nHost: {b}\r\n")),
            ("/".into(), format!("Host: {a}, {b}\r\n")),
            ("/".into(), format!("Host: {a}\r\n {b}\r\n")),
            ("/".into(), format!("Host: {a}\r\nHost : {b}\r\n")),
            ("/".into(), format!("Host: {a}:80@{b}\r\n")),
            ("/".into(), format!("Host: {a}:{b}\r\n")),
            ("/".into(), format!("Host: {a}/{b}\r\n")),
            ("/".into(), String::new()),
        ] {
            let answer = exchange(server, &format!("GET {target} HTTP/1.1\r\n{hosts}\r\n")).await;
            assert!(answer.starts_with("HTTP/1.1 400"), "{target} {hosts:?}: {answer}");
        }
        let visitor = stage.h2(server.https.unwrap(), &a).await;
        let request = H2::request("GET", &a, "/").header("host", &b).body(body("")).unwrap();
        assert_eq!(visitor.send(request).await.unwrap().error(), (400, "bad-request"));
        assert_eq!(origin.requests(), 0);
    }
}

#[tokio::test]
async fn ambiguous_framing_smuggles_nothing_and_poisons_no_pooled_stream() {
    let (stage, origin) = (Stage::new(&[]).await, Origin::start().await);
    let agent = stage
        .site
        .agent()
        .tunnel("open", format!("{origin},reuse"))
        .tunnel("shut", format!("{origin},bearer=x"));
    let (_agent, open, shut) = (stage.publish(agent).await, stage.site.host("open"), stage.site.host("shut"));
    // Both lead to one origin, so a request that slipped through would pass the password by.
    let inner =
        format!("GET / HTTP/1.1\r\nHost: {shut}\r\n{LEDGER_ID}: smuggled\r\nConnection: close\r\n\r\n");
    let (length, ended) = (inner.len(), format!("0\r\n\r\n{inner}"));
    let all = ended.len();
    let last = format!("GET / HTTP/1.1\r\nHost: {open}\r\nConnection: close\r\n\r\n");
    for server in stage.both() {
        let is_clean = async |case: &str| {
            assert_eq!(server.visit(&open).get("/mine").await.echo().target, "/mine", "{case}");
            assert_eq!(origin.ledger.count("smuggled"), 0, "{case}");
        };
        for (headers, content) in [
            (format!("Content-Length: {all}\r\nTransfer-Encoding: chunked"), &ended),
            (format!("Transfer-Encoding: chunked\r\nContent-Length: {all}"), &ended),
            (format!("Content-Length: {length}\r\nContent-Length: 0"), &inner),
            (format!("Content-Length: 0, {length}"), &inner),
            (format!("Content-Length: +{length}"), &inner),
            (format!("Content-Length: {length}\r\nConnection: content-length"), &inner),
            (format!("Content-Length: {all}\r\nTransfer-Encoding : chunked"), &ended),
            (format!("Content-Length: {all}\r\nTransfer-Encoding: xchunked"), &ended),
            (format!("Content-Length: {all}\r\nX: y\rTransfer-Encoding: chunked"), &ended),
            ("Transfer-Encoding: chunked, identity".into(), &ended),
            ("Transfer-Encoding: identity\r\nTransfer-Encoding: chunked".into(), &ended),
            (
                "Transfer-Encoding: chunked\r\nConnection: transfer-encoding".into(),
                &format!("{length:x}\r\n{inner}\r\n0\r\n\r\n"),
            ),
            ("Transfer-Encoding: chunked".into(), &format!("2;\nxx\r\n{all:x}\r\n{ended}\r\n0\r\n\r\n")),
            ("Connection: upgrade\r\nUpgrade: websocket".into(), &inner),
            ("Connection: upgrade, http2-settings\r\nUpgrade: h2c\r\nHTTP2-Settings: ".into(), &inner),
        ] {
            for method in ["GET", "POST"] {
                exchange(
                    server,
                    &format!("{method} / HTTP/1.1\r\nHost: {open}\r\n{headers}\r\n\r\n{content}{last}"),
                )
                .await;
                is_clean(&headers).await;
            }
        }

        // HTTP/2 frames its own bodies, so a length that disagrees with them must not reach an old origin.
        for claimed in [Some(0), Some(1), Some(length + 50), None] {
            let (mut sender, connection) = h2::client::handshake(connect(server.http).await).await.unwrap();
            let _driver = Task::spawn(connection);
            let mut request = H2::request("GET", &open, "/").body(()).unwrap();
            request.headers_mut().extend(claimed.map(|length| (http::header::CONTENT_LENGTH, length.into())));
            let (response, mut upload) = sender.send_request(request, false).unwrap();
            upload.send_data(inner.clone().into(), true).unwrap();
            let _ = within("it is answered or reset", response).await;
            is_clean(&format!("HTTP/2 with {claimed:?}")).await;
        }
    }
}

#[tokio::test]
async fn an_origin_that_says_too_much_cannot_answer_the_next_visitor() {
    let (listener, address) = listen().await;
    let scene = Scene::of(address).await;
    let spare = "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\npoison";
    let mut held = Vec::new();
    for (method, answer) in [
        ("GET", "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n".to_owned() + spare),
        ("HEAD", format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{spare}", spare.len())),
        ("GET", format!("HTTP/1.1 204 No Content\r\nContent-Length: {}\r\n\r\n{spare}", spare.len())),
        ("GET", "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n".to_owned()),
    ] {
        // Each must come on a new stream, since every earlier one has something left over.
        let reply = scene.visitor.begin(scene.visitor.request(method, "/", body("")));
        let (mut socket, _) = next_request(&listener).await;
        socket.write_all(answer.as_bytes()).await.unwrap();
        assert_eq!(reply.join().await.unwrap().text(), "");
        held.push(socket);
    }
}

#[tokio::test]
async fn what_visitors_and_clients_write_stays_text_in_pages_and_logs() {
    const MARKUP: &str = "<script>alert(\"x\")</script>";
    const FORGERY: &str = "a\nFORGED \x1b[2J\u{9b}\u{202e}";
    let site = Site::new().await;
    let [http, ssh] = [(); 2].map(|()| free_address());
    let server = site.server("blue").args([format!("--http={http}"), format!("--ssh={ssh}")]);
    let server = server
        .args(["--log-format=text", "--log=debug", "--access-log", "--tunnel-wait=0s"])
        .program()
        .spawn();
    server.logged("listening").await;

    let visitor = Visitor::new(http, "a'b&c.t.test").with("x-request-id", MARKUP);
    let page = visitor.get("/").await;
    assert_eq!(page.status, 404);
    assert!(!page.text().contains("<script") && !page.text().contains("a'b&c"), "{}", page.text());
    let json = visitor.with("accept", "application/json").get("/").await;
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&json.body).unwrap()["request_id"], MARKUP);
    assert_eq!(json.header("x-content-type-options"), Some("nosniff"));
    assert!(!Visitor::new(http, MARKUP).get("/").await.text().contains("<script"));
    read_head(&mut visitor.raw("GET /\u{9b}2J\u{202e}%0aFORGED", "").await).await;

    assert!(log_in(ssh, FORGERY, &site.new_key("stranger"), None).await.is_none());
    let mut link = Link::greet(log_in(ssh, FORGERY, &site.key, None).await.unwrap(), FORGERY).await.unwrap();
    for tunnel in [
        named(FORGERY),
        Tunnel { domains: vec![FORGERY.into()], ..named("web") },
        Tunnel { requires: vec![FORGERY.into()], ..named("web") },
        Tunnel { host: Some("a\r\nX-Forged: 1".into()), ..named("web") },
    ] {
        let reason = link.register(tunnel).await.unwrap_err();
        assert!(!reason.contains(['\n', '\x1b']), "{reason:?}");
    }
    drop(link);
    server.logged("link ended").await;
    let log = server.stderr();
    assert!(
        log.contains("FORGED") && !log.contains("\nFORGED") && !log.contains(['\x1b', '\u{9b}', '\u{202e}']),
        "{log}"
    );
}
