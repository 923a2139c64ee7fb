//! The chart's settings reach the servers, and `tealway dns` reads its Services.

use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::json;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::harness::*;
use crate::namespace::*;
use crate::release::*;

#[tokio::test]
#[ignore = "needs a cluster"]
async fn tls_tcp_and_keys_are_set_by_values_and_reload_without_a_rollout() {
    let (namespace, origin) = (Namespace::create("values").await, Origin::start().await);
    let (old_key, new_key) = (namespace.site.host_key.text(), namespace.site.new_key("new_host_key"));
    namespace
        .secret("own", &[("host_key", &old_key), ("next", &new_key.text()), ("admin_token", "t0ken\n")])
        .await;
    let first = certify(&namespace).await;
    let grant = format!("authorizedKeys=port=\"15432\" {}", namespace.site.key.line());
    let values =
        ["keys.secret=own", "keys.hostKeys={host_key,next}", "tls.secrets={tls}", "tcpPorts={15432}", &grant];
    let release = Release::install_in(namespace, &values).await;
    let (site, before) = (&release.site, release.status().await);
    assert_eq!(release.names("secrets", "app.kubernetes.io/name=tealway").await, [""; 0]);

    // This agent pins the second host key, and comes in by each colour's HTTPS port.
    for service in ["tealway-blue", "tealway-green"] {
        site.dns.add_address(&format!("{service}.{DOMAIN}"), release.address(service, 443).await.ip());
    }
    let agent = site
        .agent()
        .server(format!("tls://tealway-blue.{DOMAIN}:443"))
        .server(format!("tls://tealway-green.{DOMAIN}:443"));
    let authority = site.write("authority.pem", first.pem());
    let agent =
        agent.args(["--host-key", &new_key.fingerprint(), "--server-ca", authority.to_str().unwrap()]);
    let _agent =
        agent.tunnel("web", &origin).tunnel("db", format!("tcp://{origin},port=15432")).start().await;
    release.dual_homed().await;
    let https = release.address("tealway", 443).await;
    comes_true("HTTPS is served", async || is_served(https, &site.host("web"), &first).await).await;
    Visitor::new(release.address("tealway", 15432).await, "anything").served().await;

    let (second, newcomer) = (certify(&release).await, site.new_key("newcomer"));
    release.helm_upgrade(&format!("{grant}\n{},server.replicas=2", newcomer.line())).await;
    // Any change to a pod makes the kubelet refresh its volumes now, instead of within a minute.
    let mut nudges = 0;
    let mut nudge = async || {
        nudges += 1;
        release
            .kubectl(&[
                "annotate",
                "pods",
                "--overwrite",
                "--selector",
                SERVER_PODS,
                &format!("nudge={nudges}"),
            ])
            .await;
    };
    let after = release
        .when("both colours have two servers", |status| is_steady(status) && live(status, "blue").len() == 2)
        .await;
    let old_pod = SocketAddr::new(live(&before, "blue")[0].admin.unwrap().ip(), 8443);
    comes_true("the old pod has the new certificate and keys", async || {
        nudge().await;
        let status = release.status().await;
        let digests: Vec<_> =
            status.servers.iter().flat_map(|server| &server.report).map(|r| &r.grants_digest).collect();
        digests.iter().all(|digest| *digest == digests[0])
            && is_served(old_pod, &site.host("web"), &second).await
    })
    .await;
    site.agent()
        .key(&newcomer)
        .server(SocketAddr::new(old_pod.ip(), 2222))
        .tunnel("web", &origin)
        .start()
        .await;
    assert_eq!((&after.active, &after.outcomes), (&before.active, &before.outcomes));
    assert!(
        before.servers.iter().all(|old| live(&after, &old.colour).iter().any(|new| new.name == old.name))
    );
}

/// Puts a certificate from a new authority in the Secret `tls`.
async fn certify(namespace: &Namespace) -> Authority {
    let authority = Authority::new();
    let leaf = authority.issue(&[DOMAIN, &format!("*.{DOMAIN}")]);
    namespace.secret("tls", &[("tls.crt", &leaf.certificate), ("tls.key", &leaf.key)]).await;
    authority
}

async fn is_served(address: SocketAddr, host: &str, authority: &Authority) -> bool {
    let exchange = async {
        let connector = TlsConnector::from(Arc::new(authority.client_config()));
        let socket =
            connector.connect(host.to_owned().try_into()?, TcpStream::connect(address).await?).await?;
        Connection::over(socket).await?.send(Visitor::new(address, host).request("GET", "/", body(""))).await
    };
    exchange.await.is_ok_and(|reply| reply.status == 200)
}

#[tokio::test]
#[ignore = "needs a cluster"]
async fn dns_prints_the_records_and_checks_them() {
    let release =
        Release::install("records", &["service.type=LoadBalancer", "colours.type=LoadBalancer"]).await;
    let dns = &release.site.dns;
    let check = async || release.tealway(&["dns", "--dns", &dns.address.to_string()]).await;
    let early = check().await;
    assert!(!early.status.success() && early.stderr.contains("tealway has no address yet"), "{early:#?}");

    for (service, address) in
        [("tealway", "192.0.2.1"), ("tealway-blue", "192.0.2.2"), ("tealway-green", "192.0.2.3")]
    {
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}}).to_string();
        release.kubectl(&["patch", "service", service, "--subresource=status", "-p", &status]).await;
    }
    for (name, address) in
        [("", "192.0.2.1"), ("*.", "192.0.2.1"), ("blue.", "192.0.2.2"), ("green.", "192.0.2.3")]
    {
        dns.add_address(&format!("{name}{DOMAIN}"), address.parse().unwrap());
    }
    dns.add_srv("_tealway._tcp.t.test", 0, "blue.t.test", 2222);
    let half = check().await;
    half.assert_error(&["1 of 5"]);
    assert!(
        half.stderr.contains("wrong  _tealway._tcp.t.test: DNS answers blue.t.test.:2222, and should"),
        "{half:#?}"
    );

    dns.add_srv("_tealway._tcp.t.test", 0, "green.t.test", 2222);
    assert_eq!(
        check().await.success(),
        "t.test. 60 IN A 192.0.2.1\n\
         *.t.test. 60 IN A 192.0.2.1\n\
         blue.t.test. 60 IN A 192.0.2.2\n\
         green.t.test. 60 IN A 192.0.2.3\n\
         _tealway._tcp.t.test. 60 IN SRV 0 0 2222 blue.t.test.\n\
         _tealway._tcp.t.test. 60 IN SRV 0 0 2222 green.t.test.\n"
    );
}
