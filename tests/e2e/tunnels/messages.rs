//! What happens to a request's and a response's head on the way.

use tokio::io::AsyncWriteExt;

use crate::harness::*;

#[tokio::test]
async fn headers_keep_their_case_and_lose_only_what_is_hop_by_hop() {
    let (origin, address) = listen().await;
    let scene = Scene::of(address).await;
    let hop_by_hop =
        "Connection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=1\r\nProxy-Connection: keep-alive\r\n";
    let sent = "x-lower: 1\r\nX-mIxEd: Two  Words\r\nX-Twice: a\r\nX-Twice: b\r\nAuthorization: Bearer t\r\n";
    let mut visitor = scene.visitor.raw("GET /a%2Fb/../c//d?q=%20&r=|", &format!("{sent}{hop_by_hop}")).await;

    let (mut socket, request) = next_request(&origin).await;
    assert!(request.starts_with("GET /a%2Fb/../c//d?q=%20&r=| HTTP/1.1\r\n"), "{request}");
    assert!(request.contains(&format!("\r\nHost: {}\r\n", scene.visitor.host)), "{request}");
    let answered =
        "SET-cookie: a=1; Expires=Wed, 21 Oct 2099 07:28:00 GMT\r\nSet-Cookie: b=2\r\nETag: \"x\"\r\n";
    let head = format!("HTTP/1.1 299 Quite Fine\r\n{answered}{hop_by_hop}Content-Length: 0\r\n\r\n");
    socket.write_all(head.as_bytes()).await.unwrap();

    let response = read_head(&mut visitor).await;
    assert!(response.starts_with("HTTP/1.1 299 Quite Fine\r\n"), "{response}");
    for (head, lines) in [(request, sent), (response, answered)] {
        lines.lines().for_each(|line| assert!(head.contains(&format!("\r\n{line}\r\n")), "{line} in {head}"));
        for name in ["x-hop", "keep-alive:", "proxy-connection"] {
            assert!(!head.to_lowercase().contains(name), "{name} in {head}");
        }
    }
}

#[tokio::test]
async fn forwarded_headers_are_ours_whatever_the_visitor_says() {
    let origin = Origin::start().await;
    let scene = Scene::with(&origin, &["--public-url", "http://t.test:8080"]).await;
    let host = format!("{}:8080", scene.site.host("web"));
    let mut liar = scene.server.visit(&host).with("connection", "x-forwarded-for, x-forwarded-host, host");
    for name in ["x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-forwarded-port"] {
        liar = liar.with(name, "forged");
    }
    let echo = liar.with("forwarded", "for=forged").with("x-tealway-colour", "forged").echo().await;

    assert!(!format!("{:?}", echo.headers).contains("forged"), "{echo:?}");
    let seen = ["host", "x-forwarded-host", "x-forwarded-for", "x-forwarded-proto", "x-forwarded-port"];
    assert_eq!(
        seen.map(|name| echo.header(name).unwrap_or_default()),
        [&host, &host, "127.0.0.1", "http", "8080"]
    );
    assert_ne!(echo.header("x-request-id"), liar.echo().await.header("x-request-id"));
}

#[tokio::test]
async fn every_spelling_of_a_host_finds_its_tunnel() {
    let origin = Origin::start().await;
    let scene = Scene::of(&origin).await;
    let host = scene.site.host("web");
    for spelling in [host.to_uppercase(), format!("{host}:80"), format!("{host}."), format!("{host}.:8080")] {
        scene.server.visit(spelling).echo().await;
    }
    for other in [format!("x.{host}"), format!("{host}.example.test"), format!("web.{DOMAIN}")] {
        assert_eq!(scene.server.visit(other).get("/").await.error(), (404, "unknown-name"));
    }
}

#[tokio::test]
async fn an_absolute_target_cannot_make_the_agent_dial_anything_else() {
    let (origin, other) = (Origin::start().await, Origin::start().await);
    let scene = Scene::of(&origin).await;
    for line in [format!("GET http://{other}/"), format!("CONNECT {other}")] {
        let head = read_head(&mut scene.visitor.raw(&line, "").await).await;
        assert!(head.starts_with("HTTP/1.1 4") || head.starts_with("HTTP/1.1 501"), "{line}: {head}");
    }
    let mut socket = scene
        .visitor
        .raw(&format!("GET http://{}/path?q", scene.visitor.host), "Connection: close\r\n")
        .await;
    assert!(read_to_end(&mut socket).await.unwrap().contains(r#""target":"/path?q""#));
    assert_eq!((origin.requests(), other.accepted()), (1, 0));
}

#[tokio::test]
async fn methods_and_bodies_of_every_size_arrive_whole() {
    let origin = Origin::start().await;
    let scene = Scene::of(origin.address.port()).await;
    let mut connection = scene.visitor.connect().await.unwrap();
    for (method, size) in
        [("POST", 0), ("PUT", 1), ("PATCH", 65_536), ("PROPFIND", 9), ("GET", 7), ("POST", 5 << 20)]
    {
        let content = pattern(0, size);
        let echo =
            connection.send(scene.visitor.request(method, "/", body(content.clone()))).await.unwrap().echo();
        assert_eq!((&*echo.method, &echo.body_sha256), (method, &sha256(&content)));
        if size > 0 {
            assert_eq!(echo.header("content-length"), Some(size.to_string()));
        }
    }
    let head = connection.send(scene.visitor.request("HEAD", "/bytes/1234", body(""))).await.unwrap();
    assert_eq!((head.header("content-length"), head.body.len()), (Some("1234"), 0));
    connection.send(scene.visitor.request("GET", "/", body(""))).await.unwrap().echo();
}

#[tokio::test]
async fn old_and_pipelining_visitors_are_served() {
    let origin = Origin::start().await;
    let scene = Scene::of(&origin).await;
    let host = &scene.visitor.host;
    let mut socket = tokio::net::TcpStream::connect(scene.server.http).await.unwrap();
    let requests = format!(
        "GET /one?delay=50 HTTP/1.1\r\nHost: {host}\r\n\r\nGET /two HTTP/1.0\r\nHost: {host}\r\n\r\n"
    );
    socket.write_all(requests.as_bytes()).await.unwrap();
    let replies = read_to_end(&mut socket).await.unwrap();
    assert!(replies.find("/one").unwrap() < replies.find("/two").unwrap(), "{replies}");
}

#[tokio::test]
async fn a_visitor_who_expects_100_continue_gets_it() {
    let origin = Origin::start().await;
    let scene = Scene::of(&origin).await;
    let mut socket = scene.visitor.raw("POST /", "Expect: 100-continue\r\nContent-Length: 3\r\n").await;
    assert!(read_head(&mut socket).await.starts_with("HTTP/1.1 100"));
    socket.write_all(b"abc").await.unwrap();
    assert!(read_head(&mut socket).await.starts_with("HTTP/1.1 200"));
    read_until(&mut socket, &sha256(b"abc")).await;
}

#[tokio::test]
async fn a_request_with_two_meanings_reaches_the_origin_with_at_most_one() {
    let origin = Origin::start().await;
    let scene = Scene::of(&origin).await;
    for headers in
        ["Content-Length: 1\r\nContent-Length: 2\r\n", "Host: other.test\r\n", "Content-Length: -1\r\n"]
    {
        let head = read_head(&mut scene.visitor.raw("POST /", headers).await).await;
        assert!(head.starts_with("HTTP/1.1 400"), "{headers}: {head}");
    }
    assert_eq!(origin.requests(), 0);

    let both = "Content-Length: 4\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n1\r\nx\r\n0\r\n";
    let reply = read_to_end(&mut scene.visitor.raw("POST /", both).await).await.unwrap();
    let unambiguous = reply.contains(r#""body_length":1,"#) && !reply.contains(r#"["content-length","4"]"#);
    assert!(reply.starts_with("HTTP/1.1 400") || unambiguous, "{reply}");
}

#[tokio::test]
async fn an_upgrade_handshake_passes_as_it_was_sent() {
    let (origin, address) = listen().await;
    let scene = Scene::of(address).await;
    let offer = "Connection: Upgrade\r\nUpgrade: WebSocket\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\
                 Sec-WebSocket-Protocol: b, a\r\nSec-WebSocket-Extensions: permessage-deflate; x=1\r\n";
    let mut visitor = scene.visitor.raw("GET /", offer).await;
    let (mut socket, request) = next_request(&origin).await;
    let consent = "Connection: Upgrade\r\nUpgrade: WebSocket\r\nSec-WebSocket-Accept: anything\r\n";
    // The first bytes share a packet with the head.
    socket
        .write_all(format!("HTTP/1.1 101 Switching Protocols\r\n{consent}\r\nfirst").as_bytes())
        .await
        .unwrap();

    let response = read_head(&mut visitor).await;
    offer.lines().for_each(|line| assert!(request.contains(line), "{line} in {request}"));
    consent.lines().for_each(|line| assert!(response.contains(line), "{line} in {response}"));
    assert_eq!(read_until(&mut visitor, "first").await, "first");
}

#[tokio::test]
async fn a_refused_upgrade_is_an_ordinary_response() {
    let origin = Origin::start().await;
    let scene = Scene::of(&origin).await;
    let echo =
        scene.visitor.with("connection", "keep-alive, Upgrade").with("upgrade", "other/2").echo().await;
    assert_eq!(echo.header("upgrade").unwrap(), "other/2");
    assert_eq!(scene.visitor.echo().await.header("upgrade"), None);
}
