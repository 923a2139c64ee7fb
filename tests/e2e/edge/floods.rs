//! Crowds and floods on our own loopback servers, during which ordinary requests go on.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::stage::*;
use crate::harness::*;

const MEMORY: u64 = 256 << 20;
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// The HPACK block of `GET http://HOST/`.
fn get_block(host: &str) -> Vec<u8> {
    [&[0x82, 0x86, 0x84, 0x01, host.len().try_into().unwrap()], host.as_bytes()].concat()
}

async fn check_memory(server: &Server, load: Load, what: &str) {
    let (report, peak) = (load.finish().await, server.peak_rss());
    println!("measured: {what}: peak {} MiB; {report}", peak >> 20);
    report.assert_clean();
    assert!(peak < MEMORY);
}

#[tokio::test]
#[ignore = "needs 12,000 descriptors"]
async fn five_thousand_silent_or_dribbling_connections_stop_nothing_and_fill_no_memory() {
    let (site, origin, authority) = (Site::new().await, Origin::start().await, Authority::new());
    // Nothing may leave by a timeout before the count is taken.
    let args = ["--https=127.0.0.1:0", "--header-timeout=1h", "--login-timeout=1h"];
    let server = site.server("blue").args(tls_flags(&site, &authority)).args(args).start().await;
    let (_agent, host) = (site.agent().tunnel("web", &origin).start().await, site.host("web"));
    let (load, https) = (Load::start(server.visit(&host), &origin.ledger), server.https.unwrap());

    let head = |size| format!("GET / HTTP/1.1\r\nHost: {host}\r\nX: {}", "a".repeat(size)).into_bytes();
    let upload = format!("POST / HTTP/1.1\r\nHost: {host}\r\nContent-Length: 60000\r\n\r\n").into_bytes();
    let h2_head = [PREFACE, &frame(1, 0, 1, &[0; 4000])[..9]].concat();
    let kinds: [(usize, SocketAddr, bool, &[u8]); 10] = [
        (750, server.http, false, b""),
        (500, https, false, b""),
        (250, server.ssh, false, b"SSH-2.0-slow\r\n\0\0\x10\x04"),
        (500, https, false, b"\x16\x03\x01\x10\0"),
        (500, https, true, b""),
        (500, https, true, &head(10)),
        (500, server.http, false, &head(7000)),
        (500, server.http, false, &head(60_000)),
        (500, server.http, false, &h2_head),
        (500, server.http, false, &upload),
    ];
    let (mut silent, mut dribbling) = (Vec::new(), Vec::new());
    for (count, address, tls, start) in kinds {
        for _ in 0..count {
            let mut socket: Box<dyn tokio::io::AsyncWrite + Unpin> = match tls {
                true => Box::new(handshake(authority.client_config(), address, &host, &[]).await.unwrap()),
                false => Box::new(TcpStream::connect(address).await.unwrap()),
            };
            socket.write_all(start).await.unwrap();
            if start.is_empty() { &mut silent } else { &mut dribbling }.push(socket);
        }
    }
    for _ in 0..5 {
        for socket in &mut dribbling {
            socket.write_all(b"a").await.unwrap();
            socket.flush().await.unwrap();
        }
        load.progress().await;
    }
    until("the server holds them all", async || server.descriptors() >= 5000).await;

    let _late = site.agent().tunnel("late", &origin).start().await;
    let socket = handshake(authority.client_config(), https, &site.host("late"), &["h2"]).await.unwrap();
    H2::over(socket).await.get(&site.host("late"), "/").await.echo();
    check_memory(&server, load, "5,000 silent or dribbling connections").await;
    drop((silent, dribbling));
    until("their descriptors are given back", async || server.descriptors() < 100).await;
}

#[tokio::test]
async fn a_flood_of_http2_resets_stops_nothing_and_fills_no_memory() {
    const RESETS: usize = 20_000;
    let origin = Origin::start().await;
    let Scene { visitor, server, agent, .. } = &Scene::of(&origin).await;
    let (load, mut socket) = (Load::start(visitor.clone(), &origin.ledger), visitor.websocket().await);
    let (block, sent) = (get_block(&visitor.host), Arc::new(AtomicUsize::new(0)));

    // Small batches are each taken up before their resets are seen, and large ones trip the guard.
    let flood = async |(batch, pause): (u32, bool)| {
        while sent.load(Relaxed) < RESETS {
            let (mut reader, mut writer) = connect(server.http).await.into_split();
            writer.write_all(PREFACE).await.unwrap();
            for round in 0..10 {
                let streams = || (round * batch..(round + 1) * batch).map(|number| number * 2 + 1);
                let heads: Vec<u8> = streams().flat_map(|stream| frame(1, 5, stream, &block)).collect();
                let resets: Vec<u8> =
                    streams().flat_map(|stream| frame(3, 0, stream, &[0, 0, 0, 8])).collect();
                let word = format!("round{round:03}");
                let ping = frame(6, 0, 0, word.as_bytes());
                let steps = if pause { vec![heads, resets] } else { vec![[heads, resets].concat()] };
                sent.fetch_add(batch as usize, Relaxed);
                let mut is_open = true;
                for step in steps {
                    is_open = is_open && writer.write_all(&[step, ping.clone()].concat()).await.is_ok();
                    is_open = is_open
                        && within("the ping is answered", skip_past(&mut reader, word.as_bytes())).await;
                }
                if !is_open {
                    break;
                }
            }
        }
    };
    futures_util::future::join_all([(10, true), (20, false), (200, false), (1000, false)].map(flood)).await;

    load.progress().await;
    echoes(&mut socket, "the link was never lost").await;
    check_memory(server, load, &format!("{} HTTP/2 resets", sent.load(Relaxed))).await;
    server.carries(1).await;
    until("the agent holds nothing of them", async || agent.descriptors() < 200).await;
}

/// Returns false if the connection ends first.
async fn skip_past(reader: &mut tokio::net::tcp::OwnedReadHalf, word: &[u8]) -> bool {
    let mut seen = Vec::new();
    while !seen.windows(word.len()).any(|bytes| bytes == word) {
        seen.drain(..seen.len().saturating_sub(word.len()));
        seen.reserve(4096);
        if !tokio::io::AsyncReadExt::read_buf(reader, &mut seen).await.is_ok_and(|count| count > 0) {
            return false;
        }
    }
    true
}

#[tokio::test]
async fn a_head_that_never_ends_is_cut_off_in_http2() {
    let origin = Origin::start().await;
    let scene = Scene::with(&origin, &["--header-timeout=1h"]).await;
    for filler in [frame(9, 0, 1, b""), frame(9, 0, 1, &b"\0\x01a\x01b".repeat(3000))] {
        let mut socket = connect(scene.server.http).await;
        socket
            .write_all(&[PREFACE, &frame(1, 1, 1, &get_block(&scene.visitor.host))].concat())
            .await
            .unwrap();
        let _ = within("it is read or refused", socket.write_all(&filler.repeat(1000))).await;
        closed(&mut socket).await;
    }
    assert_eq!(origin.requests(), 0);
    scene.visitor.echo().await;
}

#[tokio::test]
async fn running_out_of_descriptors_is_survived_and_the_idle_give_way() {
    let (site, origin, ssh) = (Site::new().await, Origin::start().await, free_address());
    let program = Program::new("/bin/sh")
        .args(["-c", "ulimit -n 64 && exec \"$@\"", "sh", TEALWAY, "server", "--log-format=json"])
        .args([
            "--http=127.0.0.1:0",
            "--admin=127.0.0.1:0",
            &format!("--ssh={ssh}"),
            "--public-url=http://t.test",
        ])
        .args(["--header-timeout=1h", "--login-timeout=1h", "--keep-alive-timeout=1h"])
        .args([format!("--dns={}", site.dns.address), format!("--host-key={}", site.host_key.path.display())])
        .arg(format!("--authorized-keys={}", site.authorized_keys.display()));
    let server = Server::spawn(&program).await;
    let _agent = site.agent().server(ssh).tunnel("web", &origin).start().await;
    let visitor = server.visit(site.host("web"));
    let mut socket = visitor.websocket().await;

    let asked_once = format!("GET / HTTP/1.1\r\nHost: {}\r\n\r\n", visitor.host);
    for (address, start) in [(server.http, ""), (ssh, "SSH-2.0-idle\r\n"), (server.http, &asked_once)] {
        let mut crowd = Vec::new();
        for _ in 0..100 {
            crowd.push(connect(address).await);
            let _ = crowd.last_mut().unwrap().write_all(start.as_bytes()).await;
        }
        visitor.served().await;
        echoes(&mut socket, start).await;
    }
    server.logged("raise the descriptor limit").await;
    site.agent().server(ssh).tunnel("late", &origin).start().await;
    assert!(!server.stderr().contains("panicked"));
}
