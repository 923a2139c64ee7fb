//! The visitor's address, and the host that the origin is told.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::stage::*;
use crate::harness::*;

const V1: &[u8] = b"PROXY TCP4 192.0.2.7 198.51.100.1 4000 443\r\n";
const V1_IPV6: &[u8] = b"PROXY TCP6 2001:db8::7 2001:db8::1 4000 443\r\n";
/// The same addresses as [`V1`].
const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\xc6\x33\x64\x01\x0f\xa0\x01\xbb";
const V2_HEALTH_CHECK: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";

async fn behind(header: &[u8], address: SocketAddr) -> TcpStream {
    let mut socket = connect(address).await;
    socket.write_all(header).await.unwrap();
    socket
}

async fn ask(header: &[u8], server: &Server, host: &str) -> anyhow::Result<Reply> {
    Connection::over(behind(header, server.http).await).await?.send(get(host, "/")).await
}

#[tokio::test]
async fn a_proxy_header_from_a_listed_network_gives_the_address_on_every_port() {
    let (stage, origin) = (Stage::new(&["--proxy-protocol-from=127.0.0.0/8"]).await, Origin::start().await);
    let agent =
        stage.site.agent().tunnel("web", &origin).tunnel("office", format!("{origin},allow=192.0.2.0/24"));
    let (_agent, web, office) =
        (stage.publish(agent).await, stage.site.host("web"), stage.site.host("office"));
    for server in stage.both() {
        for (header, address) in [
            (V1, "192.0.2.7"),
            (V2, "192.0.2.7"),
            (V1_IPV6, "2001:db8::7"),
            (V2_HEALTH_CHECK, "127.0.0.1"),
            (b"PROXY UNKNOWN\r\n", "127.0.0.1"),
            (b"", "127.0.0.1"),
        ] {
            assert_eq!(
                ask(header, server, &web).await.unwrap().echo().header("x-forwarded-for").unwrap(),
                address
            );
            let socket = behind(header, server.https.unwrap()).await;
            let socket =
                handshake_over(stage.authority.client_config(), socket, &office, &["h2"]).await.unwrap();
            let status = H2::over(socket).await.get(&office, "/").await.status;
            assert_eq!(status, if address == "192.0.2.7" { 200 } else { 403 }, "{address}");
        }
        let before = origin.requests();
        // The second is a visitor's own, behind the load balancer's.
        for header in [&b"PROXY TCP4 192.0.2.7 nonsense\r\n"[..], &[V1_IPV6, V1].concat()] {
            assert!(!ask(header, server, &office).await.is_ok_and(|reply| reply.status != 400));
        }
        assert_eq!(origin.requests(), before);
    }

    let socket = Box::new(behind(V2, stage.blue.ssh).await);
    let mut session =
        tealway_shared::link::ssh::Session::start(socket, &Default::default(), 1 << 30).await.unwrap();
    assert!(!session.log_in("x", stage.site.new_key("stranger").private.into(), None).await.unwrap());
    assert!(stage.blue.logged("refused a login").await.contains("192.0.2.7:4000"));
}

#[tokio::test]
async fn claims_from_a_network_that_is_not_listed_count_for_nothing() {
    let origin = Origin::start().await;
    let args = ["--proxy-protocol-from=10.0.0.0/8", "--trusted-proxies=10.0.0.0/8"];
    let scene = Scene::with(format!("{origin},allow=192.0.2.0/24"), &args).await;
    for header in [V1, V2] {
        assert!(
            !ask(header, &scene.server, &scene.visitor.host).await.is_ok_and(|reply| reply.status != 400)
        );
    }
    for (name, value) in
        [("x-forwarded-for", "192.0.2.7"), ("forwarded", "for=192.0.2.7"), ("x-real-ip", "192.0.2.7")]
    {
        assert_eq!(scene.visitor.with(name, value).get("/").await.error(), (403, "forbidden"));
    }
    assert_eq!(origin.requests(), 0);
}

#[tokio::test]
async fn a_trusted_proxy_is_believed_only_as_far_as_the_first_stranger() {
    let (stage, origin) =
        (Stage::new(&["--trusted-proxies=127.0.0.1,10.0.0.0/8"]).await, Origin::start().await);
    let office = format!("{origin},allow=192.0.2.0/24,allow=127.0.0.1");
    let _agent = stage.publish(stage.site.agent().tunnel("web", office)).await;
    for server in stage.both() {
        let via = |chain| server.visit(stage.site.host("web")).with("x-forwarded-for", chain);
        for chain in ["192.0.2.7", "203.0.113.9, 192.0.2.7, 10.1.1.1", "192.0.2.7:4000", "::ffff:192.0.2.7"] {
            let visitor = via(chain).with("x-forwarded-proto", "https").with("x_forwarded_for", "forged");
            let echo = visitor.echo().await;
            assert_eq!(echo.header("x-forwarded-for").unwrap(), format!("{chain}, 127.0.0.1"));
            assert_eq!(echo.header("x-forwarded-proto").unwrap(), "https");
            assert_eq!(echo.header("x_forwarded_for"), None);
        }
        for visitor in [
            via("192.0.2.7, 203.0.113.9"),
            via("192.0.2.7").with("x-forwarded-for", "203.0.113.9"),
            via("192.0.2.7, unknown"),
            via("203.0.113.9").with("connection", "x-forwarded-for"),
        ] {
            assert_eq!(visitor.get("/").await.error(), (403, "forbidden"), "{visitor:?}");
        }
    }
}

#[tokio::test]
async fn a_tcp_origin_is_told_the_visitors_address_on_request_even_through_a_peer() {
    let (site, (_origin, origin)) = (Site::new().await, tcp_origin("").await);
    let ports = [(); 3].map(|()| free_address());
    site.grant(&format!(
        "port=\"one:{},two:{},plain:{}\"",
        ports[0].port(),
        ports[1].port(),
        ports[2].port()
    ));
    let stage = Stage::on(site, &["--proxy-protocol-from=127.0.0.1"]).await;
    let agent = stage.site.agent().tunnel("one", format!("{origin},proxy-protocol=v1"));
    let _agent = stage
        .publish(agent.tunnel("two", format!("{origin},proxy-protocol=v2")).tunnel("plain", &origin))
        .await;

    for (port, given, told) in [(0, V2, V1), (0, V1_IPV6, V1_IPV6), (1, V1, V2), (2, V1, b"")] {
        let (mut socket, mut back) = (behind(&[given, b"data"].concat(), ports[port]).await, Vec::new());
        socket.shutdown().await.unwrap();
        within("the origin echoes", socket.read_to_end(&mut back)).await.unwrap();
        assert_eq!(back, [told, b"databye"].concat());
    }
    // Here any bytes could be data, so a connection without a header cannot be told from a forgery.
    assert_eq!(read_to_end(&mut behind(b"data", ports[2]).await).await.unwrap_or_default(), "");
}

#[tokio::test]
async fn host_is_rewritten_on_request_and_the_public_one_is_still_told() {
    let (stage, origin, (_h2, h2)) =
        (Stage::new(&[]).await, Origin::start().await, super::http2::h2_origin(None).await);
    let agent = stage.site.agent().tunnel("named", format!("{origin},host=app.localhost:5173"));
    let agent =
        agent.tunnel("own", format!("{origin},host=origin")).tunnel("h2", format!("h2c://{h2},host=inner"));
    let _agent = stage.publish(agent).await;
    for server in stage.both() {
        for (name, told) in [("named", "app.localhost:5173".to_owned()), ("own", origin.address.to_string())]
        {
            let host = stage.site.host(name);
            let by_h2 = stage.h2(server.https.unwrap(), &host).await.get(&host, "/").await.echo();
            for echo in [server.visit(&host).echo().await, by_h2] {
                assert_eq!(echo.header("host").unwrap(), told);
                assert_eq!(echo.header("x-forwarded-host").unwrap(), host);
            }
        }
        assert_eq!(
            server.visit(stage.site.host("h2")).get("/x").await.header("x-uri"),
            Some("http://inner/x")
        );
    }
}
