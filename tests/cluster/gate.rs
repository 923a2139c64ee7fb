//! Switches that must not happen, or do not take effect.

use tealway_rollout::status::Status;

use crate::harness::*;
use crate::namespace::*;
use crate::release::*;

#[tokio::test]
#[ignore = "needs a cluster"]
async fn a_closed_gate_changes_nothing_and_relay_serves_what_an_override_leaves_behind() {
    let (release, origin) = (Release::install("gate", &[]).await, Origin::start().await);
    let blue = release.address("tealway-blue", 2222).await;
    // Its second address is dead. With none it would be single-homed, and the gate would not wait for it.
    let agent = release.pin(release.site.agent().server(blue).server(free_address())).await;
    let agent = agent.args(["--label", "laptop"]).tunnel("web", &origin).start().await;
    let (url, load) = (agent.url("web").await, Load::start(release.visitor().await, &origin.ledger));
    let lacks_one = |status: &Status| status.gate.as_ref().is_some_and(|gate| gate.missing.count == 1);
    let before = release.when("the tunnel is too old to be excused", lacks_one).await;

    let dry_run = release.tealway(&["switch", "--dry-run"]).await;
    assert!(dry_run.status.code() == Some(1) && dry_run.stdout.contains(&url), "{dry_run:?}");
    release.tealway(&["upgrade", "--image", &image(1), "--dry-run", "--force"]).await.success();
    release.tealway(&["switch", "--timeout", "2s"]).await.assert_error(&["gate is closed", &url, "laptop"]);
    assert_eq!(pod(&release.serves("blue", &image(0)).await, "green"), pod(&before, "green"));

    for way in [&["switch", "--allow-missing", "1"][..], &["switch", "--force"]] {
        release.tealway(way).await.success();
        load.served_by("green").await;
        release.tealway(&["switch"]).await.success();
        load.served_by("blue").await;
    }
    load.finish().await.assert_clean();
}

#[tokio::test]
#[ignore = "needs a cluster"]
async fn a_flip_that_does_not_lead_to_the_new_colour_is_undone() {
    let release = Release::install("undone", &[]).await;
    let astray = r#"{"spec": {"ports": [{"port": 80, "targetPort": 8081}]}}"#;
    release.kubectl(&["patch", "service", "tealway", "--patch", astray]).await;
    release.tealway(&["switch"]).await.assert_error(&["did not reach green"]);
    release.serves("blue", &image(0)).await;
    assert_eq!(release.get("service/tealway").await["spec"]["selector"]["colour"], "blue");
}
