use serde_json::Value;
use tealway_shared::admin::client::Call;
use tealway_shared::settings::Secret;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::*;

#[tokio::test]
async fn twenty_rounds_of_restarting_the_standby_and_switching_fail_nothing() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let pair = Pair::start(&site, &[]).await;
    let _agent = pair.agent(&site, &origin).await;
    let load = Load::start(pair.visit(site.host("web")), &origin.ledger);
    for standby in ["green", "blue"].repeat(10) {
        let old = pair.server(standby).await;
        signal(&old, Signal::TERM);
        pair.successor(&old).await;
        assert!(pair.does(&["switch"]).await.contains(&format!("{standby} is active")));
        load.served_by(standby).await;
    }
    let report = load.finish().await;
    println!("{report}");
    report.assert_clean();
}

#[tokio::test]
async fn a_websocket_and_a_download_span_a_switch_and_their_servers_sigterm() {
    const SIZE: usize = 8 << 20;
    let (site, origin) = (Site::new().await, Origin::start().await);
    let pair = Pair::start(&site, &[]).await;
    let _agent = pair.agent(&site, &origin).await;
    let visitor = pair.visit(site.host("web"));
    let mut socket = visitor.websocket().await;
    let mut download = visitor.download(&format!("/bytes/{SIZE}?hold")).await;
    download.read(SIZE / 4).await.unwrap();

    pair.does(&["switch", "green"]).await;
    assert_eq!(visitor.echo().await.colour(), "green");
    let blue = pair.server("blue").await;
    signal(&blue, Signal::TERM);
    pair.successor(&blue).await;
    let table = pair.does(&["status"]).await;
    let row = table.lines().find(|line| line.starts_with(&blue.name)).unwrap();
    assert!(row.contains("terminating") && row.ends_with(" 2"), "{table}");

    origin.release();
    assert_eq!(download.finish().await.unwrap(), SIZE);
    echoes(&mut socket, "still here").await;
    drop(socket);
    pair.loses(&blue).await;
}

#[tokio::test]
async fn a_closed_gate_names_what_it_lacks_and_changes_nothing() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let pair = Pair::start(&site, &[]).await;
    // The agent's first link goes to blue, and every later connection is refused.
    let (relay, address) = listen().await;
    let target = pair.ssh;
    let _relay = Task::spawn(async move {
        let (mut agent, _) = relay.accept().await.unwrap();
        drop(relay);
        let _ =
            tokio::io::copy_bidirectional(&mut agent, &mut TcpStream::connect(target).await.unwrap()).await;
    });
    let agent = site.agent().server(address).args(["--label", "laptop"]).tunnel("web", &origin).start().await;
    let url = agent.url("web").await;
    // Relay excuses a tunnel for its first 30 seconds.
    pair.shows("a closed gate", |status| status.gate.as_ref().is_some_and(|gate| gate.missing.count == 1))
        .await;

    let table = pair.does(&["status"]).await;
    assert!(table.contains("closed: green lacks 1 tunnel") && table.contains(&url), "{table}");
    let dry_run = pair.command(&["switch", "--dry-run"]).run().await;
    assert!(dry_run.status.code() == Some(1) && dry_run.stdout.contains(&url), "{dry_run:?}");
    let refused = pair.command(&["switch", "--timeout", "1s"]).run().await;
    refused.assert_error(&["gate is closed", &url, "laptop", "--allow-missing 1"]);

    let waiting = pair.command(&["switch", "--timeout", "1h"]).spawn();
    waiting.printed("the gate is closed").await;
    waiting.signal(Signal::INT);
    waiting.finish().await.assert_error(&["cancelled"]);
    assert_eq!(pair.status().await.operation, None);
    let visitor = pair.visit(site.host("web"));
    assert_eq!(visitor.echo().await.colour(), "blue");
    assert_eq!(pair.client.tunnels().await.unwrap().tunnels[0].colours, ["blue"]);

    pair.does(&["switch", "--allow-missing", "1"]).await;
    assert_eq!(visitor.echo().await.colour(), "green");
}

#[tokio::test]
async fn commands_find_the_default_pair_with_no_flags() {
    let program =
        tealway(["pair", "--public-url", "http://t.test", "--allow-any-key", "--log-format", "json"])
            .args(["--http", "127.0.0.1:0", "--ssh", "127.0.0.1:0", "--admin", "127.0.0.1:0"])
            .args(["--failover-after", "50s"]);
    let pair = Pair::run(&program, program.home().join(".local/state/tealway")).await;
    let run = async |args: &[&str]| tealway(args).env("HOME", program.home()).run().await;

    assert!(run(&["switch", "blue"]).await.success().contains("blue is already active"));
    run(&["switch", "red"]).await.assert_error(&["\"red\"", "blue or green"]);
    run(&["rollback"]).await.assert_error(&["no previous version"]);
    run(&["upgrade", "--image", "tealway:2"]).await.assert_error(&["--image", "--binary"]);
    assert!(run(&["upgrade", "--dry-run"]).await.success().contains("start green on"));
    assert!(run(&["switch"]).await.success().starts_with(&format!("Using the pair at {}", pair.admin)));
    pair.holds(0).await;
    let status: Value = serde_json::from_str(&run(&["status", "--json"]).await.success()).unwrap();
    assert_eq!((&status["active"], &status["gate"]["open"]), (&"green".into(), &true.into()), "{status}");
    assert_eq!(status["servers"].as_array().unwrap().len(), 2);

    let elsewhere = pair.server("blue").await.admin.unwrap().to_string();
    run(&["status", "--admin", &elsewhere]).await.assert_error(&["admin token"]);

    let watch = tealway(["status", "--watch", "--json"]).env("HOME", program.home()).spawn();
    watch.printed("\"active\":\"green\"").await;
    run(&["switch"]).await.success();
    watch.printed("\"active\":\"blue\"").await;

    pair.signal(Signal::INT);
    assert!(pair.exited().await.success());
    run(&["status"]).await.assert_error(&["no pair is running", "tealway pair"]);
}

#[tokio::test]
async fn the_admin_port_needs_its_token_except_for_health_and_metrics() {
    let site = Site::new().await;
    let pair = Pair::start(&site, &[]).await;
    let request = serde_json::json!({ "change": { "type": "switch" } });
    for admin in [pair.admin, pair.server("blue").await.admin.unwrap()] {
        let refusal = Call::post("/v1/requests", &request).to::<Value>(admin, DEADLINE).await.unwrap_err();
        assert!(format!("{refusal:#}").contains("admin token"), "{refusal:#}");
    }
    let token = Secret::new(std::fs::read_to_string(pair.state_dir.join("admin_token")).unwrap().trim());
    let targets: Vec<Value> =
        Call::get("/v1/targets").token(Some(&token)).to(pair.admin, DEADLINE).await.unwrap();
    let server = Visitor::new(targets[1]["targets"][0].as_str().unwrap().parse().unwrap(), "localhost");
    assert!(server.get("/metrics").await.text().contains("tealway_"));

    for port in [pair.http, pair.ssh, pair.admin] {
        TcpStream::connect(port).await.unwrap().write_all(&pattern(7, 300)).await.unwrap();
    }
    pair.does(&["switch"]).await;
    let admin = Visitor::new(pair.admin, "localhost");
    assert_eq!(admin.get("/readyz").await.status, 200);
    let metrics = admin.get("/metrics").await.text();
    for line in ["switches_total 1", "failovers_total 0", "active{colour=\"green\"} 1"] {
        assert!(metrics.contains(&format!("\ntealway_rollout_{line}\n")), "{metrics}");
    }
}
