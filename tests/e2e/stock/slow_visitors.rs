//! SSH gives the server no way to slow one channel, so it spools.

use super::*;

const MIB: usize = 1 << 20;
const LARGE: usize = 200_000_000;

impl Stage {
    async fn spools(&self, least: usize) {
        until(&format!("{least} bytes are spooled"), async || self.metric("spooled_bytes").await >= least)
            .await;
    }

    async fn is_empty(&self) {
        until("the spool is empty", async || self.metric("spooled_bytes").await == 0).await;
    }

    fn assert_small(&self, what: &str) {
        let peak = self.server.peak_rss() as usize / MIB;
        println!("measured: {what}: the server's peak memory was {peak} MiB");
        assert!(peak < 100, "{peak} MiB");
    }
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn a_stalled_visitor_holds_nobody_up_and_costs_no_memory() {
    let folder = tempfile::tempdir().unwrap();
    let stage = Stage::start(&["--spool-dir", folder.path().to_str().unwrap()], &[]).await;
    let mut socket = stage.visitor.websocket().await;
    let load = Load::start(stage.visitor.clone(), &stage.origin.ledger);
    let stalled = stage.visitor.download(&format!("/bytes/{LARGE}")).await;
    stage.spools(LARGE - 40 * MIB).await;
    load.progress().await;
    echoes(&mut socket, "beside a stalled visitor").await;
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0, "spool files have no names");

    let report = load.finish().await;
    println!("measured: beside a stalled visitor: {report}");
    report.assert_clean();
    assert_eq!(stalled.finish().await.unwrap(), LARGE);
    stage.is_empty().await;
    stage.assert_small("a stalled visitor");
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn a_slow_visitor_alone_is_pushed_back_on_and_gets_everything() {
    // Far less than the download, which therefore cannot simply be spooled.
    let stage = Stage::start(&["--max-link-spool=32MiB"], &[]).await;
    let mut download = stage.visitor.download(&format!("/bytes/{LARGE}")).await;
    // Longer than the server bears with a silent link.
    tokio::time::sleep(secs(15)).await;
    for total in (0..LARGE).step_by(MIB) {
        download.read(total).await.unwrap();
        tokio::time::sleep(millis(50)).await;
    }
    assert_eq!(download.finish().await.unwrap(), LARGE);
    stage.assert_small("a slow visitor");
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn pushing_back_ends_when_somebody_else_comes() {
    let stage = Stage::start(&[], &[]).await;
    let stalled = stage.visitor.download("/endless").await;
    stage.spools(1).await;
    // At a trickle, each of these would wait for many seconds behind the download.
    within("others are served", async {
        for _ in 0..20 {
            stage.visitor.post("/", "next").await.echo();
        }
    })
    .await;
    drop(stalled);
    stage.is_empty().await;
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn when_a_budget_runs_out_the_stream_that_holds_most_is_reset() {
    for budget in ["--max-link-spool=64MiB", "--max-spool=64MiB"] {
        let stage = Stage::start(&[budget], &[]).await;
        let mut socket = stage.visitor.websocket().await;
        // The kernel's buffers take a few MiB of each.
        let larger = stage.visitor.download(&format!("/bytes/{}", 60 * MIB)).await;
        stage.spools(40 * MIB).await;
        let smaller = stage.visitor.download(&format!("/bytes/{}", 36 * MIB)).await;
        until("a stream is reset", async || stage.metric("spool_resets_total").await == 1).await;

        assert_eq!(smaller.finish().await.unwrap(), 36 * MIB);
        assert!(larger.finish().await.is_err());
        echoes(&mut socket, "untouched").await;
        stage.is_empty().await;
    }
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn when_the_disk_fails_a_stream_without_a_length_is_reset_and_not_ended() {
    let folder = tempfile::tempdir().unwrap();
    let stage = Stage::start(&["--spool-dir", folder.path().to_str().unwrap()], &[]).await;
    drop(folder);
    // HTTP/1.0 has no chunks, so only the way that the connection ends can tell.
    let mut socket = tokio::net::TcpStream::connect(stage.server.http).await.unwrap();
    let request = format!("GET /endless HTTP/1.0\r\nHost: {}\r\n\r\n", stage.visitor.host);
    tokio::io::AsyncWriteExt::write_all(&mut socket, request.as_bytes()).await.unwrap();
    until("the stream is reset", async || stage.metric("spool_resets_total").await == 1).await;
    assert!(read_to_end(&mut socket).await.is_err());
    stage.visitor.echo().await;
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn visitors_who_leave_in_the_middle_leave_nothing_behind() {
    let stage = Stage::start(&[], &[]).await;
    for _ in 0..20 {
        stage.visitor.download("/endless").await.read(100_000).await.unwrap();
    }
    until("the origin's connections close", async || stage.origin.open_connections() == 0).await;
    stage.server.carries(0).await;
    stage.is_empty().await;
    stage.visitor.echo().await;
}
