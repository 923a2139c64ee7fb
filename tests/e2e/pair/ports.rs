use tealway_shared::status::LinkState;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::*;

async fn colours_linked(agent: &Agent) -> Vec<String> {
    let links = agent.status().await.links.into_iter().filter(|link| link.state == LinkState::Up);
    let mut colours: Vec<_> = links.filter_map(|link| link.colour).collect();
    colours.sort();
    colours
}

#[tokio::test]
async fn a_granted_tcp_port_follows_the_file_and_spans_upgrades() {
    let (site, origin, port) = (Site::new().await, Origin::start().await, free_address());
    let pair = Pair::start(&site, &[]).await;
    let before = pair.server("blue").await.report.unwrap().grants_digest;
    site.grant(&format!("port=\"{}\"", port.port()));
    until("the port is open", async || TcpStream::connect(port).await.is_ok()).await;
    let reloaded = |server: &ServerRow| server.report.as_ref().unwrap().grants_digest != before;
    pair.shows("the grant on both colours", |status| status.servers.iter().all(reloaded)).await;
    let tunnel = format!("tcp://{},port={}", origin.address, port.port());
    let _agent = site.agent().server(pair.ssh).tunnel("db", tunnel).start().await;
    pair.holds(1).await;

    let visitor = Visitor::new(port, "db.test");
    let mut sockets = Vec::new();
    for _ in 0..2 {
        sockets.push(visitor.upgrade().await);
        pair.does(&["upgrade"]).await;
    }
    sockets.push(visitor.upgrade().await);
    for mut socket in sockets {
        socket.write_all(b"hello ").await.unwrap();
        socket.shutdown().await.unwrap();
        assert_eq!(read_to_end(&mut socket).await.unwrap(), "hello bye");
    }
    site.grant("");
    until("the port is closed", async || TcpStream::connect(port).await.is_err()).await;
}

#[tokio::test]
async fn an_agent_on_the_https_port_stays_dual_homed_through_an_upgrade() {
    let (site, origin, authority) = (Site::new().await, Origin::start().await, Authority::new());
    let leaf = authority.issue(&[DOMAIN, &format!("*.{DOMAIN}")]);
    let [certificate, key, ca] =
        [("cert.pem", leaf.certificate), ("key.pem", leaf.key), ("ca.pem", authority.pem())]
            .map(|(name, pem)| site.write(name, pem).to_str().unwrap().to_owned());
    let https = free_address();
    let pair =
        Pair::start(&site, &["--https", &https.to_string(), "--tls-cert", &certificate, "--tls-key", &key])
            .await;
    site.dns.add_address(DOMAIN, https.ip());
    let agent = site.agent().server(format!("tls://{DOMAIN}:{}", https.port())).args(["--server-ca", &ca]);
    let agent = agent.tunnel("web", &origin).start().await;
    let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(authority.client_config()));
    let visitor = Visitor::new(https, site.host("web"));

    for colour in ["green", "blue"] {
        pair.does(&["upgrade"]).await;
        pair.holds(1).await;
        until("it has both colours", async || colours_linked(&agent).await == ["blue", "green"]).await;
        let socket = TcpStream::connect(https).await.unwrap();
        let tls = connector.connect(site.host("web").try_into().unwrap(), socket).await.unwrap();
        let reply = Connection::over(tls).await.unwrap().send(visitor.request("GET", "/", body(""))).await;
        assert_eq!(reply.unwrap().echo().colour(), colour);
    }
}

#[tokio::test]
async fn an_agent_finds_each_colours_own_port_by_srv() {
    let (site, origin, ports) = (Site::new().await, Origin::start().await, [free_address(), free_address()]);
    let [blue, green] = [format!("blue={}", ports[0]), format!("green={}", ports[1])];
    let pair = Pair::start(&site, &["--colour-ssh", &blue, "--colour-ssh", &green]).await;
    ports.iter().for_each(|port| site.dns.list(SRV, *port));
    let agent = site.agent().tunnel("web", &origin).start().await;
    pair.does(&["upgrade"]).await;
    pair.holds(1).await;
    until("it has both colours", async || colours_linked(&agent).await == ["blue", "green"]).await;
    assert_eq!(pair.visit(site.host("web")).echo().await.colour(), "green");
}
