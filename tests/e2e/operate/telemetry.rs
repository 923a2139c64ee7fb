//! Metrics, logs and request ids, and the files in k8s/monitoring and dist that rely on them.

use std::collections::BTreeSet;
use std::io::Write;

use serde_json::Value;

use super::{assert_has, repository};
use crate::harness::*;
use crate::pair::Pair;

async fn scrape(admin: std::net::SocketAddr) -> String {
    Visitor::new(admin, "localhost").get("/metrics").await.text()
}

/// Those of a reconciler, a server with a certificate, and an agent, all at work.
async fn real_metrics() -> [String; 3] {
    let (site, origin, leaf) =
        (Site::new().await, Origin::start().await, Authority::new().issue(&["*.t.test"]));
    let files = [site.write("cert", leaf.certificate), site.write("key", leaf.key)];
    let [certificate, key] = files.each_ref().map(|path| path.to_str().unwrap());
    let pair =
        Pair::start(&site, &["--https", "127.0.0.1:0", "--tls-cert", certificate, "--tls-key", key]).await;
    let agent = pair.agent(&site, &origin).await;
    pair.visit(site.host("web")).served().await;
    [
        scrape(pair.admin).await,
        scrape(pair.server("blue").await.admin.unwrap()).await,
        scrape(agent.admin).await,
    ]
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_'));
    words.filter(|word| word.starts_with("tealway_") && !word.ends_with('_')).collect()
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn every_process_has_metrics_that_promtool_accepts() {
    for metrics in real_metrics().await {
        assert!(metric_names(&metrics).len() > 8, "{metrics}");
        let mut promtool = Program::new("promtool").args(["check", "metrics"]).spawn();
        promtool.take_stdin().write_all(metrics.as_bytes()).unwrap();
        promtool.finish().await.success();
    }
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn the_alerts_pass_their_tests_and_grafanas_queries_parse() {
    let promtool = Program::new("promtool");
    promtool
        .clone()
        .args(["test", "rules", &repository("k8s/monitoring/alerts.test.yaml")])
        .run()
        .await
        .success();

    let grafana = std::fs::read_to_string(repository("k8s/monitoring/grafana.json")).unwrap();
    let grafana: Value = serde_json::from_str(&grafana.replace("$__rate_interval", "1m")).unwrap();
    let targets =
        grafana["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> =
        targets.map(|target| serde_json::json!({"record": "r", "expr": target["expr"]})).collect();
    let file = serde_json::json!({"groups": [{"name": "grafana", "rules": rules}]});
    std::fs::write(promtool.home().join("rules.yaml"), file.to_string()).unwrap();
    let said = promtool.args(["check", "rules", "--lint=none", "rules.yaml"]).run().await.success();
    assert_has(&said, &[&format!("{} rules found", rules.len())]);
}

#[tokio::test]
async fn alerts_panels_and_the_manual_name_only_real_metrics() {
    let real = real_metrics().await.concat();
    for file in ["k8s/chart/alerts.yaml", "k8s/monitoring/grafana.json", "docs/operations.md"] {
        let text = std::fs::read_to_string(repository(file)).unwrap();
        let named = metric_names(&text);
        assert!(!named.is_empty() && named.is_subset(&metric_names(&real)), "{file}: {named:#?}");
    }
}

#[tokio::test]
async fn no_visitor_or_agent_can_add_a_series() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let blue = site.server("blue").args(["--tunnel-wait", "0s"]).start().await;
    let series = async || blue.metrics().await.lines().count();
    blue.visit("first.t.test").get("/").await;
    let before = series().await;
    let _agent = site.agent().tunnel("web", &origin).tunnel("api", &origin).start().await;
    for number in 0..10 {
        blue.visit(format!("unknown-{number}.t.test")).get("/").await;
        blue.visit(site.host("web")).get(&format!("/path/{number}")).await;
    }
    assert_eq!(series().await, before);
}

#[tokio::test]
async fn one_request_id_joins_the_access_log_the_origin_and_the_error_page() {
    let origin = Origin::start().await;
    let scene = Scene::with(&origin, &["--access-log", "--tunnel-wait", "0s"]).await;
    let logged = async |text| serde_json::from_str::<Value>(&scene.server.logged(text).await).unwrap();
    let reply = scene.visitor.get("/orders?card=secret").await;
    let line = logged("/orders").await;
    assert_eq!((&line["method"], &line["status"]), (&"GET".into(), &200.into()));
    assert_has(&reply.text(), &[line["id"].as_str().unwrap()]);

    let page = scene.server.visit("nobody.t.test").get("/").await;
    let line = logged("nobody.t.test").await;
    assert_eq!(line["error"], "unknown-name");
    assert_has(&page.text(), &[line["id"].as_str().unwrap()]);
    assert!(!scene.server.stderr().contains("secret"));
    assert!(scene.server.stderr().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
}

#[tokio::test]
#[ignore = "needs systemd-analyze"]
async fn systemd_finds_no_fault_in_the_units() {
    let verify = Program::new("systemd-analyze").arg("verify");
    for name in ["tealway-pair.service", "tealway-agent.service"] {
        let unit = std::fs::read_to_string(repository(&format!("dist/{name}"))).unwrap();
        std::fs::write(verify.home().join(name), unit.replace("/usr/local/bin/tealway", TEALWAY)).unwrap();
        let finished = verify.clone().arg(verify.home().join(name)).run().await;
        assert!(finished.status.success() && !finished.stderr.contains(name), "{finished:#?}");
    }
}
