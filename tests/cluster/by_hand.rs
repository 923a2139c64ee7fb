//! `kubectl` alone: the plain manifests, and the rendered chart under its controller.

use crate::harness::*;
use crate::namespace::*;
use crate::release::*;

/// The three commands of an upgrade by hand.
async fn upgrade(namespace: &Namespace, load: &Load, colour: &str, image: &str) {
    let deployment = format!("tealway-{colour}");
    namespace.kubectl(&["set", "image", "deployment", &deployment, &format!("server={image}")]).await;
    namespace.rolled_out(&deployment).await;
    let selector = format!(r#"{{"spec":{{"selector":{{"colour":"{colour}"}}}}}}"#);
    namespace.kubectl(&["patch", "service", "tealway", "-p", &selector]).await;
    load.served_by(colour).await;
}

#[tokio::test]
#[ignore = "needs a cluster"]
async fn the_plain_pattern_needs_no_controller() {
    let (namespace, origin) = (Namespace::create("plain").await, Origin::start().await);
    namespace.install_plain("plain/blue-green.yaml", &["tealway-blue", "tealway-green"]).await;
    let _agent = namespace.agent_by_dns("tealway-peers").await.tunnel("web", &origin).start().await;
    let visitor = namespace.visitor().await;
    let (load, mut socket) = (Load::start(visitor.clone(), &origin.ledger), visitor.websocket().await);

    upgrade(&namespace, &load, "green", &image(1)).await;
    upgrade(&namespace, &load, "blue", &image(2)).await;
    echoes(&mut socket, "on a terminating pod").await;
    drop(socket);
    namespace.none_terminating("app=tealway").await;
    load.progress().await;
    load.finish().await.assert_clean();
}

#[tokio::test]
#[ignore = "needs a cluster"]
async fn a_single_deployment_rolls_behind_one_address() {
    let (namespace, origin) = (Namespace::create("single").await, Origin::start().await);
    namespace.install_plain("plain/single.yaml", &["tealway"]).await;
    let _agent = namespace
        .site
        .agent()
        .server(namespace.address("tealway", 2222).await)
        .tunnel("web", &origin)
        .start()
        .await;
    let load = Load::start(namespace.visitor().await, &origin.ledger);

    for image in [image(1), image(2)] {
        let before = namespace.names("pods", "app=tealway").await;
        namespace.kubectl(&["set", "image", "deployment/tealway", &format!("server={image}")]).await;
        namespace.rolled_out("tealway").await;
        namespace.none_terminating("app=tealway").await;
        assert!(namespace.names("pods", "app=tealway").await.iter().all(|pod| !before.contains(pod)));
        load.progress().await;
    }
    load.finish().await.assert_clean();
}

#[tokio::test]
#[ignore = "needs a cluster"]
async fn the_controller_follows_changes_by_hand_and_applying_again_changes_nothing() {
    let (namespace, origin) = (Namespace::create("manifest").await, Origin::start().await);
    let manifest = namespace.manifest("tealway.yaml");
    namespace.submit(&["apply"], &manifest).await;
    let release = Release::installed(namespace).await;
    let _agent = release.agent(&origin).await;
    let load = Load::start(release.visitor().await, &origin.ledger);

    upgrade(&release, &load, "green", &image(1)).await;
    release.event("Switched", "by hand from blue to green").await;
    let before = release.serves("green", &image(1)).await;
    assert_eq!(before.previous, Some(image(0)));
    release.none_terminating(SERVER_PODS).await;
    let pods = release.names("pods", "app.kubernetes.io/name=tealway").await;
    let selector = release.get("service/tealway").await["spec"]["selector"].take();

    let server_side = ["apply", "--server-side"];
    let forced = ["apply", "--server-side", "--force-conflicts", "--field-manager=gitops"];
    for apply in [&["apply"][..], &["apply", "--force"], &server_side, &forced] {
        release.submit(apply, &manifest).await;
        assert_eq!(release.get("service/tealway").await["spec"]["selector"], selector, "{apply:?}");
        load.progress().await;
    }
    let after = release.status().await;
    assert_eq!((after.operation, after.outcomes, after.colours), (None, before.outcomes, before.colours));
    assert_eq!(release.names("pods", "app.kubernetes.io/name=tealway").await, pods);
    load.finish().await.assert_clean();

    release.kubectl(&["patch", "service", "tealway", "-p", r#"{"spec":{"selector":null}}"#]).await;
    release.event("Restored", "green is selected again").await;
    assert_eq!(release.get("service/tealway").await["spec"]["selector"], selector);
}
