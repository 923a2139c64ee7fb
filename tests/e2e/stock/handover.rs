//! Upgrades, for a client that holds one link and cannot be told to redial.

use tealway_shared::status::Role;

use super::*;

const HANDED_OVER: &str = "handing its clients over";

/// As in docs/ssh.md.
fn autossh(site: &Site, server: SocketAddr, origin: &Origin) -> Process {
    let program = Program::new("autossh").args(["-M", "0", "-nT", "-oServerAliveInterval=15", &web(origin)]);
    let program = program.env("AUTOSSH_GATETIME", "0").env("AUTOSSH_POLL", "5");
    with_key(program, site, server, &site.key.path).spawn()
}

async fn colours(site: &Site) -> (Server, Server) {
    let start = async |colour| site.server(colour).relay().args(["--tunnel-wait=60s"]).start().await;
    let (blue, green) = (start("blue").await, start("green").await);
    blue.has_peers(1).await;
    green.has_peers(1).await;
    (blue, green)
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn two_commands_make_a_client_that_outlives_either_colour() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (blue, green) = (site.server("blue").start().await, site.server("green").start().await);
    let clients = [&blue, &green].map(|server| ssh(&site, server.ssh, &[&web(&origin)]).spawn());
    assert_eq!(clients[0].printed("web ").await, clients[1].printed("web ").await);
    let service = Proxy::to(blue.http).await;
    let load = Load::start(service.visit(site.host("web")), &origin.ledger);
    load.served_by("blue").await;

    service.switch(green.http);
    blue.stop().await;
    load.served_by("green").await;
    load.finish().await.assert_clean();
}

#[tokio::test]
#[ignore = "needs autossh"]
async fn upgrades_under_load_fail_nothing_whether_a_server_drains_or_retires() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let mut old = site.server("blue").relay().start().await;
    let (http, door) = (Proxy::to(old.http).await, Proxy::to(old.ssh).await);
    let _client = autossh(&site, door.address, &origin);
    old.holds(1).await;
    let load =
        Load::on(http.visit(site.host("web")), &origin.ledger).workers(8).slow_posts(millis(200)).start();

    for (colour, retiring) in [("green", false), ("blue", true), ("green", false)] {
        load.progress().await;
        let new = site.server(colour).relay().start().await;
        new.visit(site.host("web")).served().await;
        http.switch(new.http);
        door.switch(new.ssh);
        old.set_role(Role::Standby).await;
        load.served_by(colour).await;
        assert_eq!(new.status().await.tunnels, 0, "so far it is reached by relay");
        if retiring {
            old.set_role(Role::Retired).await;
            new.holds(1).await;
        }
        old.stop().await;
        new.holds(1).await;
        old = new;
    }
    load.progress().await;
    let report = load.finish().await;
    println!("measured: three upgrades with autossh: {report}");
    report.assert_clean();
}

#[tokio::test]
#[ignore = "needs autossh"]
async fn a_pairs_upgrades_under_load_fail_nothing() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let pair = Pair::start(&site, &[]).await;
    let client = autossh(&site, pair.ssh, &origin);
    let visitor = pair.visit(site.host("web"));
    visitor.served().await;
    let load = Load::start(visitor, &origin.ledger);
    // The first leaves the client on the standby, and the second replaces that.
    for (release, colour) in [("v2", "green"), ("v3", "blue")] {
        upgrade(&site, &pair, release).await;
        load.served_by(colour).await;
    }
    client.logged(HANDED_OVER).await;
    load.progress().await;
    load.finish().await.assert_clean();
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn a_link_is_closed_after_its_streams_and_held_requests_follow_the_client() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (blue, green) = colours(&site).await;
    let first = ssh(&site, blue.ssh, &[&web(&origin)]).spawn();
    let visitors = [&blue, &green].map(|server| server.visit(site.host("web")));
    blue.holds(1).await;
    let mut socket = visitors[1].websocket().await;
    let running = visitors[0].begin_get("/?hold");
    origin.has_seen(2).await;

    blue.set_role(Role::Retired).await;
    // Past the time for which running requests are waited for.
    tokio::time::sleep(secs(6)).await;
    echoes(&mut socket, "still here").await;
    visitors[1].post("/", "served meanwhile").await.echo();
    drop(socket);
    origin.release();
    running.join().await.unwrap().echo();
    let ended = first.finish().await;
    assert!(!ended.status.success() && ended.stderr.contains(HANDED_OVER), "{ended:#?}");
    let refused = ssh(&site, blue.ssh, &[&web(&origin)]).run().await;
    assert!(refused.stderr.contains("this server is leaving"), "{refused:#?}");

    let held = visitors.each_ref().map(|visitor| visitor.begin(visitor.request("POST", "/", body("held"))));
    for server in [&blue, &green] {
        until("a request waits", async || server.metrics().await.contains("waiting_requests 1")).await;
    }
    let _second = ssh(&site, green.ssh, &[&web(&origin)]).spawn();
    for request in held {
        assert_eq!(request.join().await.unwrap().echo().body_length, 4);
    }
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn a_draining_server_with_no_successor_keeps_its_client() {
    let stage = Stage::start(&["--drain-quiet=1h"], &[]).await;
    stage.server.begin_drain().await;
    tokio::time::sleep(secs(2)).await;
    stage.visitor.echo().await;
    assert!(stage.ssh.is_running());
}

#[tokio::test]
#[ignore = "needs autossh"]
async fn slow_requests_that_always_overlap_do_not_keep_a_client_for_ever() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (blue, green) = colours(&site).await;
    let door = Proxy::to(blue.ssh).await;
    let _client = autossh(&site, door.address, &origin);
    blue.holds(1).await;
    let load = Load::on(green.visit(site.host("web")), &origin.ledger).workers(8).slow_posts(secs(3)).start();
    load.served_by("green").await;
    door.switch(green.ssh);
    blue.set_role(Role::Retired).await;
    green.holds(1).await;
    load.served_by("green").await;
    load.finish().await.assert_clean();
}
