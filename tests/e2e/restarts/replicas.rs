//! Several agents with one tunnel, and agents that stop.

use std::time::Instant;

use tokio::time::sleep;

use crate::harness::*;

/// Two origins with one ledger, so that a reply says which agent carried it.
async fn origins() -> (Origin, Origin) {
    let old = Origin::named("old").start().await;
    let new = Origin::named("new").ledger(&old.ledger).start().await;
    (old, new)
}

async fn assert_all_go_to(visitor: &Visitor, name: &str) {
    for _ in 0..5 {
        assert_eq!(visitor.echo().await.origin, name);
        assert_eq!(visitor.post("/", "x").await.echo().origin, name);
    }
}

#[tokio::test]
async fn replicas_share_by_least_load_and_do_not_evict_each_other() {
    let (old, new) = origins().await;
    let Scene { site, server, visitor, .. } = &Scene::of(&old).await;
    let mut busy = Vec::new();
    for _ in 0..4 {
        busy.push(visitor.websocket().await);
    }
    let _second = site.agent().tunnel("web", &new).start().await;
    assert_all_go_to(visitor, "new").await;

    until("the older link has proved alive, and takes its share", async || {
        busy.push(visitor.websocket().await);
        assert!(busy.len() < 200);
        old.requests() >= 8
    })
    .await;
    echoes(&mut busy[0], "never evicted").await;

    busy.clear();
    server.carries(0).await;
    let before = [old.requests(), new.requests()];
    for _ in 0..10 {
        busy.push(visitor.websocket().await);
    }
    assert_eq!([old.requests() - before[0], new.requests() - before[1]], [5, 5]);
}

#[tokio::test]
async fn replace_takes_all_new_traffic_on_every_server_and_gives_it_back() {
    let (site, (old, new)) = (Site::new().await, origins().await);
    let (blue, mut green) = (site.server("blue").start().await, site.server("green").start().await);
    let _older = site.agent().tunnel("web", &old).args(["--replace"]).start().await;
    let visitor = blue.visit(site.host("web"));
    let mut socket = visitor.websocket().await;
    visitor.echo().await;

    let newer = site.agent().tunnel("web", &new).args(["--replace"]).start().await;
    let _busy = (visitor.websocket().await, visitor.websocket().await, visitor.websocket().await);
    assert_all_go_to(&visitor, "new").await;
    echoes(&mut socket, "left to finish").await;

    // A restarted server meets them in the wrong order.
    green.stop().await;
    newer.signal(Signal::STOP);
    green.restart().await;
    green.holds(1).await;
    newer.signal(Signal::CONT);
    green.holds(2).await;
    assert_all_go_to(&green.visit(site.host("web")), "new").await;

    newer.kill().await;
    blue.holds(1).await;
    assert_all_go_to(&visitor, "old").await;
}

#[tokio::test]
async fn twenty_handovers_with_slow_posts_in_flight_fail_nothing() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (blue, _green) = (site.server("blue").start().await, site.server("green").start().await);
    let mut agent = site.agent().tunnel("web", &origin).start().await;
    let load =
        Load::on(blue.visit(site.host("web")), &origin.ledger).workers(8).slow_posts(millis(300)).start();

    for round in 0..20 {
        until("the agent carries a POST", async || agent.status().await.open_streams > 0).await;
        let args = &["--replace"][..round % 2];
        let successor = site.agent().tunnel("web", &origin).args(args).start().await;
        agent.stop().await;
        agent = successor;
    }
    let report = load.finish().await;
    println!("measured: 20 agent handovers: {report}");
    report.assert_clean();
}

#[tokio::test]
async fn a_lone_agent_stopped_and_started_again_fails_nothing() {
    let origin = Origin::start().await;
    let Scene { site, mut agent, visitor, server: _server } =
        Scene::with(&origin, &["--tunnel-wait", "60s"]).await;
    let load = Load::on(visitor, &origin.ledger).workers(8).slow_posts(millis(100)).start();
    for gap in [millis(0), millis(200), millis(2500)] {
        load.progress().await;
        agent.stop().await;
        sleep(gap).await;
        agent = site.agent().tunnel("web", &origin).start().await;
    }
    load.progress().await;
    let report = load.finish().await;
    println!("measured: a lone agent away for up to 2.5 s: {report}");
    report.assert_clean();
}

#[tokio::test]
async fn a_stopping_agent_serves_on_until_it_is_replaced_and_finishes_its_streams() {
    let (old, new) = origins().await;
    let Scene { site, server, agent, visitor } = &Scene::of(&old).await;
    let mut socket = visitor.websocket().await;
    agent.signal(Signal::TERM);
    until("it steps back", async || server.tunnels().await[0].stepping_back).await;
    assert_all_go_to(visitor, "old").await;

    let _successor = site.agent().tunnel("web", &new).start().await;
    let _busy = (visitor.websocket().await, visitor.websocket().await);
    assert_all_go_to(visitor, "new").await;
    echoes(&mut socket, "to the end").await;
    drop(socket);
    assert!(agent.exited().await.success());
}

#[tokio::test]
async fn once_its_old_streams_end_a_lone_agent_has_the_server_hold_new_requests() {
    let (old, new) = origins().await;
    let Scene { site, server, agent, visitor } = &Scene::with(&old, &["--tunnel-wait", "60s"]).await;
    let older = visitor.websocket().await;
    agent.signal(Signal::TERM);
    until("it steps back", async || server.tunnels().await[0].stepping_back).await;
    let younger = visitor.begin_get("/?hold");
    old.has_seen(2).await;
    drop(older);

    let held = eventually("a request is held", async || {
        let (seen, request) = (old.requests(), visitor.begin(visitor.request("POST", "/", body("x"))));
        sleep(secs(1)).await;
        (old.requests() == seen).then_some(request)
    })
    .await;
    old.release();
    assert_eq!(younger.join().await.unwrap().echo().origin, "old");
    assert!(agent.exited().await.success());
    let _successor = site.agent().tunnel("web", &new).start().await;
    held.join().await.unwrap().echo();
}

#[tokio::test]
async fn an_agents_drain_deadline_ends_its_streams_visibly() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let server = site.server("blue").start().await;
    let agent = site.agent().tunnel("web", &origin).args(["--drain-timeout", "500ms"]).start().await;
    let mut socket = server.visit(site.host("web")).upgrade().await;
    agent.stop().await;
    assert!(read_to_end(&mut socket).await.is_err());
}

#[tokio::test]
async fn a_silent_link_gets_no_requests_before_it_is_declared_dead() {
    let (old, new) = origins().await;
    let (Scene { site, server, visitor, .. }, network) = &Scene::over_network(&old, |_| {}).await;
    let _replica = site.agent().server(server.ssh).tunnel("web", &new).start().await;
    until("both links are used", async || visitor.echo().await.origin == "old").await;
    network.blackhole();
    let began = Instant::now();
    let gets = Load::on(visitor.clone(), &old.ledger).workers(1).start();
    let caught = [visitor.begin_get("/"), visitor.begin_get("/")];
    until("the link shows as silent", async || server.tunnels().await.iter().any(|tunnel| tunnel.silent))
        .await;
    println!("measured: a silent link is passed over after {:.1?}", began.elapsed());

    for request in caught {
        assert_eq!(request.join().await.unwrap().echo().origin, "new");
    }
    assert!(gets.finish().await.failed.is_empty());

    // The silent link is idle, so least load alone would choose it.
    let _busy = (visitor.websocket().await, visitor.websocket().await);
    assert_all_go_to(visitor, "new").await;
    assert_eq!(server.status().await.errors_total, 0);

    network.heal();
    until("it is used again", async || visitor.echo().await.origin == "old").await;
}

#[tokio::test]
async fn a_restarted_agent_is_not_locked_out_by_its_own_dead_link() {
    let (old, new) = origins().await;
    let (Scene { site, server, visitor, agent }, network) = &Scene::over_network(&old, |_| {}).await;
    visitor.echo().await;
    network.forget();
    agent.kill().await;

    let began = Instant::now();
    let _restarted = site.agent().server(network.address).tunnel("web", &new).start().await;
    let mut socket = visitor.websocket().await;
    println!("measured: an agent restarted behind its dead link serves after {:.1?}", began.elapsed());
    assert_all_go_to(visitor, "new").await;
    assert!(server.metrics().await.contains("retries_total 0\n"), "a request tried the dead link");

    network.heal();
    server.holds(1).await;
    assert_all_go_to(visitor, "new").await;
    echoes(&mut socket, "late clean-up spares the successor").await;
}
