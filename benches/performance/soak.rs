//! A pair that is switched again and again, under load, while agents come and go.
//!
//! No server is restarted, so that whatever leaks has the whole run to show.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::time::{MissedTickBehavior, interval};

use crate::crowd::Crowd;
use crate::pair::Pair;
use crate::process::{descriptors, resident_kib};
use crate::report::{figure, median, table, whole};
use crate::site::{LARGE, SMALL, Site, host};
use crate::visitor::{Route, Steady};

const CHURNING: u32 = 100;
const LONGEST_LIFE_SECS: u64 = 20;
const SWITCH_EVERY: Duration = Duration::from_secs(10);
const PERIODS: u32 = 5;
const WATCHED: [&str; 4] = ["blue", "green", "supervisor", "agent"];

#[derive(Default, clap::Args)]
pub struct Options {
    /// [default: 20, or 1 if quick]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    minutes: Option<u32>,
}

/// Medians over a period, for each watched process.
struct Level {
    mib: f64,
    descriptors: f64,
}

pub async fn run(options: &Options, quick: bool) -> Result<()> {
    let minutes = options.minutes.unwrap_or(if quick { 1 } else { 20 });
    let period = Duration::from_secs(60) * minutes / PERIODS;
    println!("## The soak\n");
    let (site, crowd) = (Site::new().await?, Crowd::new(CHURNING));
    site.authorize("", crowd.keys())?;
    let pair = Pair::start(&site).await?;
    let [blue, green] = pair.servers().await?;
    let agent = site.agent(pair.ports.ssh, &[format!("web={}", site.origin)])?;
    pair.gate_opens(1, None).await?;
    let _members = crowd.start(&site, pair.ports.ssh, Some(LONGEST_LIFE_SECS))?;
    let route = Route::new(pair.ports.http, &host("web", &site.agent_key));
    let load = Steady::start(route.address, vec![route.host.clone()], 5);

    let (mut switches, mut abandoned) = (0, 0);
    let switching = async {
        let mut pace = interval(SWITCH_EVERY);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            pace.tick().await;
            let mut visitor = route.connect().await?;
            tokio::try_join!(visitor.get(LARGE), pair.command("switch", &[]))?;
            switches += 1;
        }
    };
    let leaving = async {
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            route.connect().await?.abandon(LARGE).await?;
            route.connect().await?.get(SMALL).await?;
            abandoned += 1;
        }
    };
    let periods = tokio::select! {
        periods = watch([blue.id, green.id, pair.process.id(), agent.id()], period) => periods,
        failed = switching => failed,
        failed = leaving => failed,
    }?;
    let tally = load.finish().await;

    let row = |(levels, number): (&Vec<Level>, u32)| {
        let minute = |number| (period * number).as_secs_f64() / 60.0;
        let cells = levels.iter().map(|level| format!("{} MiB, {}", figure(level.mib), level.descriptors));
        [format!("{}–{}", minute(number), minute(number + 1))].into_iter().chain(cells).collect()
    };
    let head: Vec<_> = ["memory and descriptors, in minutes"].into_iter().chain(WATCHED).collect();
    table(&head, &periods.iter().zip(0..).map(row).collect::<Vec<_>>());
    println!(
        "{switches} switches, each beside a 16 MiB download; {} abandoned downloads; {CHURNING} agents that each \
         vanish and return within {LONGEST_LIFE_SECS} s; {} small requests served and {} failed.\n",
        whole(abandoned),
        whole(tally.millis.len()),
        tally.failures.len()
    );
    tally.check()?;
    // The first period fills pools and the allocator's caches, and a short run does little else.
    if let ([_, early, .., last], 10..) = (&periods[..], minutes) {
        for ((early, last), name) in early.iter().zip(last).zip(WATCHED) {
            ensure!(last.mib <= early.mib * 1.1 + 1.0, "the memory of {name} grows");
            ensure!(last.descriptors <= early.descriptors * 1.1 + 5.0, "the descriptors of {name} grow");
        }
    }
    Ok(())
}

async fn watch(ids: [u32; WATCHED.len()], period: Duration) -> Result<Vec<Vec<Level>>> {
    let mut periods = Vec::new();
    for _ in 0..PERIODS {
        let (start, mut samples) = (Instant::now(), ids.map(|_| Vec::new()));
        while start.elapsed() < period {
            for (id, samples) in ids.into_iter().zip(&mut samples) {
                samples.push(Level { mib: resident_kib(id)? / 1024.0, descriptors: descriptors(id)? as f64 });
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let levels = samples.map(|samples| Level {
            mib: median(samples.iter().map(|sample| sample.mib)),
            descriptors: median(samples.iter().map(|sample| sample.descriptors)),
        });
        for (name, level) in WATCHED.iter().zip(&levels) {
            eprintln!("  {name}: {} MiB, {} descriptors", figure(level.mib), level.descriptors);
        }
        periods.push(levels.into());
    }
    Ok(periods)
}
