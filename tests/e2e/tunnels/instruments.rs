//! The harness notices what it is meant to notice. Otherwise "0 failed" would mean nothing.

use crate::harness::*;

#[tokio::test]
async fn the_load_reports_failed_and_foreign_replies() {
    let origin = Origin::start().await;
    let service = Proxy::to(origin.address).await;
    let load = Load::on(service.visit("web"), &origin.ledger).slow_posts(millis(10)).start();
    load.progress().await;
    load.so_far().assert_clean();

    let impostor = Origin::start().await;
    service.switch(impostor.address);
    service.cut();
    load.progress().await;
    let report = load.finish().await;
    assert!(report.failed.len() >= 2 && !report.corrupt.is_empty(), "{report}");
}

#[tokio::test]
async fn the_load_reports_requests_that_ran_twice() {
    use tokio::io::AsyncWriteExt;

    let origin = Origin::start().await;
    let (listener, address) = listen().await;
    let load = Load::on(Visitor::new(address, "web"), &origin.ledger).workers(2).pause(secs(1)).start();
    while origin.requests() < 8 {
        let mut visitor = listener.accept().await.unwrap().0;
        let head = read_head(&mut visitor).await;
        for _ in 0..2 {
            let (mut socket, seen) =
                (tokio::net::TcpStream::connect(origin.address).await.unwrap(), origin.requests());
            socket.write_all(head.as_bytes()).await.unwrap();
            origin.has_seen(seen + 1).await;
        }
    }
    drop(listener);
    let report = load.finish().await;
    assert!(!report.duplicated.is_empty() && !report.repeated_gets.is_empty(), "{report}");
}

#[tokio::test]
async fn a_stopping_origin_answers_all_that_it_accepted() {
    let mut origin = Origin::start().await;
    let visitor = Visitor::new(origin.address, "web");
    let mut queued = visitor.connect().await.unwrap();
    let late = async {
        tokio::time::sleep(millis(50)).await;
        queued.send(visitor.request("POST", "/", body("late"))).await.unwrap().echo()
    };
    assert_eq!(tokio::join!(origin.stop(), late).1.body_length, 4);
    until("the origin refuses", async || visitor.connect().await.is_err()).await;

    origin.resume().await;
    assert_eq!(visitor.download("/bytes/200001").await.finish().await.unwrap(), 200_001);
    echoes(&mut visitor.websocket().await, "back").await;
}

#[tokio::test]
async fn dns_answers_follow_the_records_and_faults() {
    let dns = Dns::start().await;
    let resolver = tealway_shared::discovery::Resolver::new(Some(dns.address)).unwrap();
    // Too many for one datagram.
    (1..=100).for_each(|port| dns.list(SRV, ([127, 0, 0, 1], port).into()));
    assert_eq!(resolver.srv(SRV).await.unwrap().len(), 100);
    dns.fail(DnsFault::ServFail);
    assert!(resolver.srv(SRV).await.is_err());
}

#[tokio::test]
async fn a_process_is_watched_and_signalled() {
    let process = Program::new("sh").args(["-c", "echo up; read _"]).spawn();
    process.printed("up").await;
    assert!(process.is_running() && process.rss() > 0 && process.descriptors() >= 3);
    process.kill().await;
    assert_eq!(Program::new("sh").args(["-c", "exit 3"]).run().await.status.code(), Some(3));
}
