//! Many bytes, and many connections.

use std::time::Instant;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const PIECE: usize = 64 << 10;

#[tokio::test]
#[ignore = "needs ssh"]
async fn three_gib_over_sixteen_streams_arrive_intact_across_rekeys() {
    const EACH: usize = (3 << 30) / 16;
    // The test's own reading may lag, and the spool then has to hold the difference.
    let stage = Stage::start(&["--max-link-spool=4GiB"], &["-v", "-oRekeyLimit=32M"]).await;
    let (began, path) = (Instant::now(), format!("/bytes/{EACH}"));
    let downloads = (0..14).map(|_| async { stage.visitor.download(&path).await.finish().await.unwrap() });
    let echoes = (0..2).map(|_| there_and_back(&stage.visitor, EACH));
    let (downloaded, _) = tokio::join!(join_all(downloads), join_all(echoes));
    assert_eq!(downloaded, [EACH; 14]);

    let rekeys = stage.ssh.stderr().matches("SSH2_MSG_NEWKEYS received").count() - 1;
    let (took, peak) = (began.elapsed(), stage.server.peak_rss() >> 20);
    println!("measured: 3 GiB over 16 streams: {took:.1?}, {rekeys} rekeys, peak memory {peak} MiB");
    assert!(rekeys >= 10, "{rekeys} rekeys");
}

async fn there_and_back(visitor: &Visitor, length: usize) {
    let (mut reader, mut writer) = visitor.upgrade().await.into_split();
    let writing = async {
        for offset in (0..length).step_by(PIECE) {
            within("the upload moves", writer.write_all(&pattern(offset, PIECE))).await.unwrap();
        }
    };
    let reading = async {
        let mut piece = vec![0; PIECE];
        for offset in (0..length).step_by(PIECE) {
            within("the echo moves", reader.read_exact(&mut piece)).await.unwrap();
            assert!(piece == pattern(offset, PIECE), "corrupt after {offset} bytes");
        }
    };
    tokio::join!(writing, reading);
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn twenty_thousand_short_connections_leak_nothing() {
    const WORKERS: usize = 8;
    let stage = Stage::start(&[], &["-N"]).await;
    let (descriptors, began) = (stage.server.descriptors(), Instant::now());
    // A POST never takes a pooled stream, so each is a channel of its own.
    let visit = async |count: usize| {
        let worker = async |_| {
            for _ in 0..count / WORKERS {
                assert_eq!(stage.visitor.post("/mirror", "x").await.body, "x");
            }
        };
        join_all((0..WORKERS).map(worker)).await;
        stage.server.carries(0).await;
        until("every connection closes", async || {
            stage.origin.open_connections() == 0 && stage.server.descriptors() <= descriptors + 2
        })
        .await;
        stage.server.private_memory() as i64 >> 10
    };
    let (warm, after) = (visit(2_000).await, visit(18_000).await);
    println!("measured: 20,000 connections in {:.1?}: memory {warm} KiB, then {after} KiB", began.elapsed());
    assert!(stage.origin.accepted() >= 20_000);
    // A channel that is kept costs 4 KiB, which would come to 70 MiB.
    assert!(after - warm < 12 << 10, "from {warm} KiB to {after} KiB");
    assert!(stage.ssh.is_running());
}
