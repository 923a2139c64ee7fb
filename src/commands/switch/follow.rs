//! Asking the reconciler for a change, and showing it happen.

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use console::style;
use indicatif::{ProgressBar, ProgressStyle};
use tealway_rollout::client::Client;
use tealway_rollout::gate::Gate;
use tealway_rollout::record::Phase;
use tealway_rollout::request::{Change, Options, Request};
use tealway_rollout::status::Event;
use tealway_rollout::time::millis;
use tealway_shared::settings::parse_duration;
use tealway_shared::signals::Signals;
use tealway_shared::text::printable;

use crate::commands::status::table;

/// How long to wait for new servers, whose image may have to be pulled.
pub const ROLL_TIMEOUT: Duration = Duration::from_secs(300);
/// Long enough for a controller to be replaced.
const OUTAGE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(150);
/// Without a terminal, a wait gets a line once it has lasted this long, and no more often.
const WAIT_LINE_AFTER: Duration = Duration::from_secs(2);

#[derive(Default, clap::Args)]
pub struct ChangeSettings {
    /// Go through a closed gate. Traffic still moves only to a colour that is seen working
    #[arg(long)]
    force: bool,
    /// Go ahead with up to this many tunnels missing from the new colour
    #[arg(long, value_name = "N")]
    allow_missing: Option<usize>,
    /// Select both colours for this long first, for a load balancer that is slow to add targets
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    overlap: Option<Duration>,
    /// Show the steps and change nothing; the exit status is 1 if the gate would hold them up
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for the servers and the gate [default: 30s for a switch, else 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub async fn run(
    client: &Client,
    change: Change,
    settings: &ChangeSettings,
    timeout: Duration,
) -> Result<ExitCode> {
    let options = Options {
        force: settings.force,
        allow_missing: settings.allow_missing,
        overlap_ms: settings.overlap.map(millis),
        timeout_ms: Some(millis(settings.timeout.unwrap_or(timeout))),
        dry_run: settings.dry_run,
    };
    let mut progress = Progress::new("");
    progress.line(&style(format!("Using {}", client.describe())).dim().to_string());
    progress.waiting("asking");
    let (request, mut signals) = (Request { change, options }, Signals::new()?);
    let reply = tokio::select! {
        reply = client.request(&request) => reply?,
        _ = signals.next() => bail!("interrupted, but it may have begun; see `tealway status`"),
    };
    let Some(id) = reply.id else {
        if settings.dry_run {
            progress.line("Dry run; nothing is changed:");
        }
        reply.plan.iter().for_each(|step| progress.line(&format!("  {}", printable(step))));
        return Ok(if reply.blocked { ExitCode::FAILURE } else { ExitCode::SUCCESS });
    };
    tokio::select! {
        outcome = follow(client, id, &mut progress) => return outcome.map(|()| ExitCode::SUCCESS),
        _ = signals.next() => {}
    }
    let cancel = Request { change: Change::Cancel { id }, options: Options::default() };
    tokio::select! {
        reply = client.request(&cancel) => match reply {
            Ok(reply) => bail!("interrupted: {}", printable(&reply.plan.join("; "))),
            Err(error) => bail!("interrupted, but it goes on: {error:#}; see `tealway status`"),
        },
        _ = signals.next() => bail!("interrupted, but it may go on; see `tealway status`"),
    }
}

/// Shows an operation's events until it ends. An error says why it failed.
pub async fn follow(client: &Client, id: u64, progress: &mut Progress) -> Result<()> {
    let (mut shown, mut closed_gate, mut heard) = (Vec::<Event>::new(), None::<Gate>, Instant::now());
    loop {
        let status = match client.status().await {
            Ok(status) => status,
            Err(error) if heard.elapsed() >= OUTAGE => {
                return Err(error.context("lost sight of the change, which may still go on"));
            }
            Err(error) => {
                progress.waiting(&format!("no answer for now: {error:#}"));
                tokio::time::sleep(POLL).await;
                continue;
            }
        };
        heard = Instant::now();
        let own = status.events.iter().skip_while(|event| event.operation != Some(id));
        for event in own.filter(|event| event.operation == Some(id) || event.reason == Event::FAILOVER) {
            if !["Started", "Finished", "Failed"].contains(&event.reason.as_str()) && !shown.contains(event) {
                progress.event(event.warning, &event.message);
                shown.push(event.clone());
            }
        }
        match (status.outcome(id), status.operation.as_ref().filter(|operation| operation.id == id)) {
            (Some(outcome), _) if outcome.succeeded => {
                progress.event(false, &outcome.message);
                return Ok(());
            }
            (Some(outcome), _) => {
                let at_gate = outcome.message.contains("the gate is closed");
                let gate = status.gate.clone().filter(|gate| !gate.open).or(closed_gate).filter(|_| at_gate);
                let advice = gate.map(|gate| advice(&gate)).unwrap_or_default();
                bail!("the {} failed: {}{advice}", outcome.kind.name(), printable(&outcome.message));
            }
            (None, Some(operation)) => {
                progress.waiting(&operation.waiting);
                closed_gate = status.gate.clone().filter(|gate| !gate.open && operation.phase == Phase::Gate);
            }
            (None, None) => bail!("the reconciler no longer knows of this change; see `tealway status`"),
        }
        tokio::time::sleep(POLL).await;
    }
}

fn advice(gate: &Gate) -> String {
    if !gate.obstacles.is_empty() {
        return "\nMend that, or pass --force if it is meant.".into();
    }
    let count = gate.missing.count;
    let lacks = table::lacks(&gate.missing, usize::MAX);
    format!("\n{lacks}Wait for those agents to reach {}, or pass --allow-missing {count}.", gate.to)
}

/// Lines that stay, above a spinner on a terminal. Elsewhere a long wait gets a line of its own.
pub struct Progress {
    indent: &'static str,
    spinner: ProgressBar,
    said_at: Instant,
    said: String,
}

impl Progress {
    pub fn new(indent: &'static str) -> Self {
        let spinner = ProgressBar::new_spinner();
        if let Ok(look) = ProgressStyle::with_template(&format!("{indent}{{spinner:.cyan}} {{wide_msg}}")) {
            spinner.set_style(look);
        }
        Self { indent, spinner, said_at: Instant::now(), said: String::new() }
    }

    pub fn line(&mut self, line: &str) {
        self.said_at = Instant::now();
        // A reader that has gone, such as `head`, must not stop the change.
        let _ = self.spinner.suspend(|| writeln!(std::io::stdout(), "{line}"));
    }

    pub fn event(&mut self, warning: bool, message: &str) {
        let mark = if warning { style("!").yellow().bold() } else { style("✓").green() };
        self.line(&format!("{}{mark} {}", self.indent, printable(message)));
    }

    pub fn waiting(&mut self, why: &str) {
        let why = printable(why);
        if !self.spinner.is_hidden() {
            self.spinner.set_message(why);
            self.spinner.enable_steady_tick(Duration::from_millis(100));
        } else if why != self.said && self.said_at.elapsed() >= WAIT_LINE_AFTER {
            self.line(&format!("{}… {why}", self.indent));
            self.said = why;
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}
