//! Tealway among programs that others wrote.

use std::net::SocketAddr;

use futures_util::{SinkExt, StreamExt};
use tokio::net::TcpStream;

use crate::harness::*;

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn srv_records_from_dnsmasq_lead_to_both_colours() {
    let (site, origin, dns) = (Site::new().await, Origin::start().await, free_address());
    let (blue, green) =
        (site.server("blue").unlisted().start().await, site.server("green").unlisted().start().await);
    let dnsmasq = Program::new("dnsmasq")
        .args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/test/"])
        .args(["--bind-interfaces", "--listen-address=127.0.0.1", &format!("--port={}", dns.port())])
        .args(["--host-record=blue.test,127.0.0.1", "--host-record=green.test,127.0.0.1"])
        .arg(format!("--srv-host={SRV},blue.test,{},0,5", blue.ssh.port()))
        .arg(format!("--srv-host={SRV},green.test,{},10,0", green.ssh.port()))
        .spawn();
    dnsmasq.logged("started").await;

    let _agent = site.agent().args(["--dns", &dns.to_string()]).tunnel("web", &origin).start().await;
    assert_eq!(blue.visit(site.host("web")).echo().await.colour(), "blue");
    assert_eq!(green.visit(site.host("web")).echo().await.colour(), "green");
}

#[tokio::test]
#[ignore = "needs curl and nginx"]
async fn curl_uploads_to_nginx_and_downloads_from_it() {
    let address = free_address();
    let scene = Scene::of(address).await;
    let _nginx = nginx(&scene.site, address).await;
    let url = scene.agent.url("web").await + "/file";
    let curl = async |args: &[&str]| {
        let curl =
            Program::new("curl").args(["-sS", "--fail", "--connect-to", &format!("::{}", scene.server.http)]);
        curl.directory(scene.site.path("")).args(args).arg(&url).run().await.success()
    };
    let saved = || std::fs::read(scene.site.path("saved")).unwrap();
    let content = pattern(0, 6 << 20);
    scene.site.write("upload", &content);

    assert_eq!(curl(&["-T", "upload", "-w", "%{http_code}"]).await, "201");
    assert_eq!(
        curl(&["-T", "upload", "-H", "Transfer-Encoding: chunked", "-w", "%{http_code}"]).await,
        "204"
    );
    curl(&["-o", "saved"]).await;
    assert_eq!(sha256(&saved()), sha256(&content));
    assert_eq!(curl(&["--compressed", "-o", "saved", "-w", "%{content_type}"]).await, "text/plain");
    assert_eq!(sha256(&saved()), sha256(&content));
    assert_eq!(curl(&["-r", "100-199", "-o", "saved", "-w", "%{http_code}"]).await, "206");
    assert_eq!(saved(), content[100..200]);

    let head = curl(&["-I"]).await;
    let tag = head.lines().find_map(|line| line.strip_prefix("ETag: ")).unwrap();
    assert_eq!(curl(&["-H", &format!("If-None-Match: {tag}"), "-w", "%{http_code}"]).await, "304");
    // This offers an upgrade to HTTP/2, which nginx passes over.
    assert_eq!(curl(&["--http2", "-o", "saved", "-w", "%{http_code}"]).await, "200");
}

#[tokio::test]
async fn a_websocket_librarys_own_server_and_client_talk_through_a_tunnel() {
    let (listener, address) = listen().await;
    let _origin = Task::spawn(async move {
        loop {
            let Ok(mut socket) = tokio_tungstenite::accept_async(listener.accept().await.unwrap().0).await
            else {
                continue;
            };
            while let Some(Ok(message)) = socket.next().await {
                if message.is_text() {
                    socket.send(message).await.unwrap();
                }
            }
        }
    });
    let scene = Scene::of(address).await;
    let mut socket = scene.visitor.websocket().await;
    for size in [0, 125, 126, 65_536, 1 << 20] {
        echoes(&mut socket, &"x".repeat(size)).await;
    }
    socket.close(None).await.unwrap();
    assert!(within("the close is answered", socket.next()).await.unwrap().unwrap().is_close());
}

async fn nginx(site: &Site, address: SocketAddr) -> Process {
    std::fs::create_dir(site.path("www")).unwrap();
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let settings = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
         http {{ access_log off; {} client_max_body_size 0; gzip on; gzip_types *;
                 server {{ listen {address}; root www; dav_methods PUT; }} }}",
        temporary.join(" ")
    );
    let nginx =
        Program::new("nginx").arg("-p").arg(site.path("")).arg("-c").arg(site.write("nginx.conf", settings));
    let nginx = nginx.args(["-e", "stderr"]).spawn();
    until("nginx listens", async || TcpStream::connect(address).await.is_ok()).await;
    nginx
}
