//! A far agent: round trips, one download, and small requests beside a download on a narrow link.
//!
//! rathole is left out. It makes a TCP connection for each stream, and the delay line can neither delay
//! their handshakes nor share a rate among them as a network would.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::contenders::Entrant;
use crate::delay::{self, QUEUE, ROUND_TRIP, SOCKET_BUFFER};
use crate::report::{Column, MIB, median, percentile, side_by_side};
use crate::site::{HUGE, SMALL, Site};
use crate::visitor::{Route, Steady};

const NARROW: f64 = 20e6;
/// For the download to fill whatever queues it can.
const HEAD_START: Duration = Duration::from_secs(2);

pub async fn run(quick: bool) -> Result<()> {
    println!(
        "## Over distance\n\nThe link has {ROUND_TRIP:?} of round-trip delay. At {} Mbit/s the line queues \
         {QUEUE:?} of data, behind a socket buffer of {} KiB.\n",
        NARROW / 1e6,
        SOCKET_BUFFER >> 10
    );
    let (site, time) = (Site::new().await?, Duration::from_secs(if quick { 3 } else { 8 }));
    // The first reading of a file is slower than the rest.
    Route::new(site.origin, "origin").connect().await?.get(HUGE).await?;
    let mut columns = Vec::new();
    for (name, entrant) in [("Tealway", Entrant::Tealway), ("OpenSSH + nginx", Entrant::Openssh)] {
        eprintln!("{name}");
        let mut column = Column::default();
        wide(&site, entrant, time, &mut column).await?;
        narrow(&site, entrant, time, &mut column).await?;
        columns.push((name.to_owned(), column));
    }
    side_by_side(&columns);
    Ok(())
}

async fn wide(site: &Site, entrant: Entrant, time: Duration, column: &mut Column) -> Result<()> {
    let tunnel = entrant.start(site, &|server| delay::line(server, None)).await?;
    let mut visitor = tunnel.http.connect().await?;
    column.add("a GET, on a pooled stream", latency(async || visitor.get(SMALL).await).await?, "ms");
    column.add("a POST", latency(async || visitor.post().await).await?, "ms");
    let cold = latency(async || tunnel.raw.connect().await?.get(SMALL).await).await?;
    column.add("a request on a cold stream (raw TCP)", cold, "ms");
    column.add("one download, from its request on", visitor.download(HUGE, time).await? / MIB, "MiB/s");
    Ok(())
}

async fn narrow(site: &Site, entrant: Entrant, time: Duration, column: &mut Column) -> Result<()> {
    let tunnel = entrant.start(site, &|server| delay::line(server, Some(NARROW))).await?;
    let download = tunnel.http.connect().await?.download(HUGE, HEAD_START + time);
    let small = async {
        tokio::time::sleep(HEAD_START).await;
        let load = Steady::start(tunnel.http.address, vec![tunnel.http.host.clone()], 8);
        tokio::time::sleep(time).await;
        load.finish().await
    };
    let (rate, small) = tokio::join!(download, small);
    small.check()?;
    column.add("narrow link: a download", rate? * 8.0 / 1e6, "Mbit/s");
    column.add("narrow link: small requests beside it, p50", median(small.millis.clone()), "ms");
    column.add("narrow link: small requests beside it, p99", percentile(small.millis, 99), "ms");
    Ok(())
}

/// The median, in milliseconds.
pub async fn latency(mut action: impl AsyncFnMut() -> Result<()>) -> Result<f64> {
    let mut millis = Vec::new();
    for _ in 0..7 {
        let start = Instant::now();
        action().await?;
        millis.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(median(millis))
}
