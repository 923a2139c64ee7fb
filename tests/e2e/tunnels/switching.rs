//! Two colours behind one selector.

use tealway_shared::status::Role;

use crate::harness::*;

#[tokio::test]
async fn both_colours_give_the_same_url_and_serve_it() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (blue, green) = (site.server("blue").start().await, site.server("green").start().await);
    let agent = site.agent().tunnel("web", &origin).tunnel("api", &origin).start().await;

    // The URL is printed only once every server has the tunnel, so nothing is waited for here.
    for (server, colour) in [(&blue, "blue"), (&green, "green")] {
        let mut urls: Vec<_> = server.tunnels().await.into_iter().map(|tunnel| tunnel.url).collect();
        urls.sort();
        assert_eq!(urls, [agent.url("api").await, agent.url("web").await]);
        assert_eq!(server.visit(site.host("web")).echo().await.colour(), colour);
    }
    assert_eq!(agent.url("web").await, format!("http://{}", site.host("web")));
    assert_eq!(agent.stdout().lines().count(), 2);
}

#[tokio::test]
async fn killing_one_colour_fails_nothing_on_the_other() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (blue, mut green) = (site.server("blue").start().await, site.server("green").start().await);
    let agent = site.agent().tunnel("web", &origin).start().await;
    let load = Load::start(blue.visit(site.host("web")), &origin.ledger);
    let mut socket = blue.visit(site.host("web")).websocket().await;
    assert!(!agent.status().await.degraded);

    green.kill().await;
    until("the agent shows as degraded", async || agent.status().await.degraded).await;
    assert!(agent.status().await.ready);
    load.progress().await;

    green.restart().await;
    until("the agent is whole again", async || !agent.status().await.degraded).await;
    green.visit(site.host("web")).served().await;
    echoes(&mut socket, "still here").await;
    load.finish().await.assert_clean();
}

#[tokio::test]
async fn twenty_rounds_of_restart_and_switch_fail_nothing() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (mut active, mut standby) = (site.server("blue").start().await, site.server("green").start().await);
    let _agent = site.agent().tunnel("web", &origin).start().await;
    let service = Proxy::to(active.http).await;
    let load = Load::start(service.visit(site.host("web")), &origin.ledger);
    load.progress().await;

    for round in 0..20 {
        // Nobody has told the standby its role, so only SIGTERM moves its kept-alive visitors along.
        standby.restart().await;
        standby.holds(1).await;
        service.switch(standby.http);
        std::mem::swap(&mut active, &mut standby);
        load.served_by(["green", "blue"][round % 2]).await;
    }
    let report = load.finish().await;
    println!("measured: 20 rounds of restart and switch: {report}");
    report.assert_clean();
}

#[tokio::test]
async fn a_websocket_and_a_download_outlive_a_switch_and_sigterm() {
    const SIZE: usize = 8 << 20;
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (blue, green) = (site.server("blue").start().await, site.server("green").start().await);
    let _agent = site.agent().tunnel("web", &origin).start().await;
    let service = Proxy::to(blue.http).await;
    let visitor = service.visit(site.host("web"));
    let mut socket = visitor.websocket().await;
    let mut download = visitor.download(&format!("/bytes/{SIZE}?hold")).await;
    download.read(SIZE / 4).await.unwrap();

    service.switch(green.http);
    blue.begin_drain().await;
    assert_eq!(visitor.echo().await.colour(), "green");
    // Well past the quiet time, after which an empty server would have gone.
    tokio::time::sleep(secs(1)).await;
    origin.release();
    assert_eq!(download.finish().await.unwrap(), SIZE);

    tokio::time::sleep(secs(1)).await;
    echoes(&mut socket, "the last stream").await;
    drop(socket);
    assert!(blue.exited().await.success());
}

#[tokio::test]
async fn a_standby_moves_kept_alive_visitors_along_until_it_is_active_again() {
    let origin = Origin::start().await;
    let Scene { visitor, server, .. } = &Scene::of(&origin).await;
    let post = || visitor.request("POST", "/", body("x"));
    let mut kept = visitor.connect().await.unwrap();
    assert!(!kept.send(post()).await.unwrap().closes());

    assert!(!server.set_role(Role::Standby).await.empty);
    let last = kept.send(post()).await.unwrap();
    assert!(last.status == 200 && last.closes(), "{last:?}");
    until("the standby is empty", async || server.status().await.empty).await;

    server.set_role(Role::Active).await;
    assert!(!visitor.post("/", "x").await.closes());
}

#[tokio::test]
async fn a_retired_server_keeps_its_streams_while_the_agent_finds_its_successor() {
    let origin = Origin::start().await;
    let (scene, address) = Scene::over_network(&origin, |_| {}).await;
    let mut socket = scene.visitor.websocket().await;
    scene.server.set_role(Role::Retired).await;
    until("the agent redials", async || address.accepted() >= 2).await;

    let successor = scene.site.server("blue").unlisted().start().await;
    address.switch(successor.ssh);
    successor.holds(1).await;
    echoes(&mut socket, "on the old one").await;
    scene.visitor.echo().await;
    assert_eq!(scene.server.set_role(Role::Active).await.role, Role::Retired);
}

#[tokio::test]
async fn an_advertised_colour_is_dialled_without_srv() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let green = site.server("green").unlisted().start().await;
    let advertised = format!("green={}", green.ssh);
    let blue = site.server("blue").unlisted().args(["--advertise", &advertised]).start().await;
    let _agent = site.agent().server(blue.ssh).tunnel("web", &origin).start().await;

    green.holds(1).await;
    assert!(!green.tunnels().await[0].single_homed);
    blue.kill().await;
    green.visit(site.host("web")).echo().await;
}

#[tokio::test]
async fn two_names_for_one_server_count_once() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let blue = site.server("blue").start().await;
    let alias = Proxy::to(blue.ssh).await;
    site.dns.list(SRV, alias.address);
    let agent = site.agent().tunnel("web", &origin).start().await;

    until("the second name is dialled", async || alias.accepted() > 0).await;
    until("one link is left", async || blue.status().await.agents == 1).await;
    let status = agent.status().await;
    assert!(status.degraded && status.tunnels[0].servers == 1, "{status:?}");
    blue.visit(site.host("web")).echo().await;
}
