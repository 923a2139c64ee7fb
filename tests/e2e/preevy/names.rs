//! Who holds a name, and how a client moves between servers.

use std::time::Instant;

use russh::keys::ssh_key::private::Ed25519Keypair;
use tealway_shared::status::Role;

use super::*;

#[tokio::test]
async fn without_the_flag_none_of_it_is_there() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let server = site.server("blue").args(["--tunnel-wait=0s"]).env("BASE_URL", "not a URL").start().await;
    let client = Client::connect(server.ssh, &site.key, &origin).await;
    assert!(!client.forward("/web").await);
    assert_eq!(client.exec("hello").await, None);
    assert_eq!(server.visit(format!("auth.{DOMAIN}")).get("/healthz").await.error(), (404, "unknown-name"));
}

#[tokio::test]
async fn our_own_agent_gets_the_preevy_url() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let server = server(&site, "blue").start().await;
    let agent = site.agent().tunnel("web", &origin).start().await;
    let client = Client::connect(server.ssh, &site.key, &origin).await;
    let url = agent.url("web").await;
    assert_eq!(client.exec("tunnel-url web").await.unwrap()["web"], url);
    server.visit(url.trim_start_matches("http://").trim_end_matches('/')).echo().await;
}

#[tokio::test]
async fn two_keys_with_one_id_never_share_a_name() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    // Found by counting up from 0 until an id came twice.
    let [first, second] = [190_676_u32, 274_190].map(|number| {
        let mut seed = [0; 32];
        seed[..4].copy_from_slice(&number.to_le_bytes());
        Key { path: Default::default(), private: Ed25519Keypair::from_seed(&seed).into() }
    });
    let start = async |colour| server(&site, colour).relay().args(["--allow-any-key"]).start().await;
    let (blue, green) = (start("blue").await, start("green").await);
    let holder = Client::connect(blue.ssh, &first, &origin).await;
    let host = holder.publish("/web").await;
    assert_eq!(host, format!("web-r2kqikbb.{DOMAIN}"));
    green.visit(&host).served().await;

    let other_origin = Origin::start().await;
    for server in [&blue, &green] {
        let twin = Client::connect(server.ssh, &second, &other_origin).await;
        assert_eq!(twin.exec("hello").await.unwrap()["clientId"], "r2kqikbb");
        assert!(!twin.forward("/web").await);
        assert!(twin.forward(&format!("/other-{}", server.ssh.port())).await);
        server.visit(&host).echo().await;
    }

    // Nor while the holder is reconnecting, when its visitors wait.
    drop(holder);
    blue.holds(0).await;
    let twin = Client::connect(blue.ssh, &second, &other_origin).await;
    assert!(!twin.forward("/web").await);
    assert!(Client::connect(blue.ssh, &first, &origin).await.forward("/web").await);
    assert_eq!(other_origin.accepted(), 0);
}

#[tokio::test]
async fn a_name_stays_with_a_holder_that_answers_and_is_taken_from_one_that_does_not() {
    let site = Site::new().await;
    let (old, new) = (Origin::named("old").start().await, Origin::named("new").start().await);
    let server = server(&site, "blue").start().await;
    let network = Proxy::to(server.ssh).await;
    let holder = Client::connect(network.address, &site.key, &old).await;
    let visitor = server.visit(holder.publish("/web").await);
    let newcomer = Client::connect(server.ssh, &site.key, &new).await;
    assert!(!newcomer.forward("/web").await);
    assert_eq!(visitor.echo().await.origin, "old");

    network.forget();
    until("the holder is silent", async || server.tunnels().await.iter().all(|tunnel| tunnel.silent)).await;
    assert!(newcomer.forward("/web").await);
    assert_eq!(visitor.echo().await.origin, "new");
    server.holds(1).await;
}

#[tokio::test]
async fn a_retired_server_lets_its_clients_go_spread_over_time() {
    const CLIENTS: usize = 50;
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (blue, _green) =
        (server(&site, "blue").relay().start().await, server(&site, "green").relay().start().await);
    blue.has_peers(1).await;
    let mut clients = Vec::new();
    for number in 0..CLIENTS {
        clients.push(Client::connect(blue.ssh, &site.key, &origin).await);
        assert!(clients[number].forward(&format!("/web{number}")).await);
    }
    let retired = Instant::now();
    blue.set_role(Role::Retired).await;
    until("every client is let go", async || clients.iter().all(Client::is_closed)).await;
    // Each draws a moment within a second. That all draw the first half has a chance of 2^-50.
    assert!(retired.elapsed() > millis(500), "{:?}", retired.elapsed());
    blue.holds(0).await;
}
