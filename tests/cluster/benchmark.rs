//! Times with the chart's default settings. They mean something only on an idle machine, so nothing here is
//! asserted, and CI skips it.

use std::time::Duration;

use crate::failover::outage;
use crate::harness::*;
use crate::release::*;
use crate::upgrades::three_upgrades;

const ROUNDS: usize = 5;

#[tokio::test]
#[ignore = "needs a cluster"]
async fn failover_and_retirement() {
    let defaults = [
        "rollout.failoverAfter=2s",
        "server.readinessProbe.timeoutSeconds=2",
        "server.settings.peer-wait=5s",
    ];
    let (release, origin) = (Release::install("benchmark", &defaults).await, Origin::start().await);
    let _agent = release.agent(&origin).await;
    report("a retired pod is gone after its last stream", three_upgrades(&release, &origin).await);

    let visitor = release.visitor().await;
    for (fault, signal) in [("kill", Signal::KILL), ("freeze", Signal::STOP)] {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let status = release.status().await;
            let (from, to) =
                if status.active.as_deref() == Some("blue") { ("blue", "green") } else { ("green", "blue") };
            let victim = pod(&status, from);
            release.process(&victim).await.signal(signal);
            times.push(outage(&visitor, to).await);
            // A new pod for each round, so that no round waits for the kubelet's back-off.
            release.kubectl(&["delete", "pod", &victim, "--now"]).await;
            release.when("both colours work", is_steady).await;
            release.dual_homed().await;
            // kube-proxy puts off a change that comes within a second of the last.
            tokio::time::sleep(secs(3)).await;
        }
        report(&format!("new requests succeed after a {fault}"), times);
    }
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let load = load.split(' ').next().unwrap_or_default();
    println!("{what}: median {:.2?} of {times:.2?}; load average {load}", times[times.len() / 2]);
}
