//! `tealway demo`: the whole system on this machine, upgraded twice under measured traffic.

mod dns;
mod sample;
mod stage;
mod traffic;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use console::style;
use tealway_rollout::client::{Client, Target};
use tealway_rollout::gate::plural;
use tealway_rollout::request::{Change, Options, Request, Source};
use tealway_rollout::time::millis;
use tealway_shared::signals::Signals;
use tokio::signal::unix::{SignalKind, signal};

use self::stage::{Scene, Stage};
use self::traffic::{Tally, Traffic};
use super::dashboard::Dashboard;
use super::status::table;
use super::switch::follow::{Progress, follow};
use crate::cli::Context;

/// How long traffic runs before, between and after the upgrades.
const INTERVAL: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
Examples:
  tealway demo        with a sample page
  tealway demo 3000   with your own app, which is sent nothing but GET /";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The port of a local web app to publish [default: a sample page]
    #[arg(value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    app_port: Option<u16>,
    /// Exit after the upgrades, with status 1 if anything failed
    #[arg(long)]
    once: bool,
}

pub async fn run(args: Args, _: Context) -> Result<ExitCode> {
    let (mut signals, mut hang_up) = (Signals::new()?, signal(SignalKind::hangup())?);
    let mut stage = Stage::new()?;
    let outcome = tokio::select! {
        // Ctrl-C reaches the other processes too, and their going is then no error.
        biased;
        _ = signals.next() => Ok(ExitCode::SUCCESS),
        _ = hang_up.recv() => Ok(ExitCode::SUCCESS),
        outcome = perform(&args, &mut stage) => outcome,
    };
    stage.clear().await;
    if outcome.is_ok() {
        say("\nEverything is stopped and removed.");
    }
    outcome
}

async fn perform(args: &Args, stage: &mut Stage) -> Result<ExitCode> {
    heading("Starting two servers, DNS and an agent, all on this machine");
    let scene = stage.set(args.app_port, &mut Progress::new("  ")).await?;
    let target = Target { state_dir: Some(stage.state_dir()), ..Target::default() };
    let dashboard = Dashboard::start(Client::connect(&target).await?)?;
    let traffic = Traffic::start(&scene).await?;
    tokio::time::sleep(INTERVAL).await;

    heading("Upgrading under steady requests and an open WebSocket: restart the standby, then switch");
    upgrade(&scene).await?;
    heading("And again, while the server to be replaced still carries the WebSocket");
    upgrade(&scene).await?;
    say("");
    table::servers(&scene.client.status().await?).lines().for_each(|line| say(&format!("  {line}")));

    let tally = traffic.finish().await;
    report(&tally);
    if args.once {
        return Ok(if tally.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    invite(&scene, stage, &dashboard.url);
    bail!("{}", stage.collapse().await)
}

async fn upgrade(scene: &Scene) -> Result<()> {
    let mut progress = Progress::new("  ");
    progress.waiting("checking the binary");
    let change = Change::Upgrade { source: Source::Binary(std::env::current_exe()?), no_switch: false };
    let options = Options { timeout_ms: Some(millis(stage::PATIENCE)), ..Options::default() };
    let reply = scene.client.request(&Request { change, options }).await?;
    let Some(id) = reply.id else { bail!("the pair would not upgrade: {}", reply.plan.join("; ")) };
    follow(&scene.client, id, &mut progress).await?;
    drop(progress);
    tokio::time::sleep(INTERVAL).await;
    Ok(())
}

fn report(tally: &Tally) {
    let count = |count: usize, what: &str| {
        let text = style(format!("{count} {what}")).bold();
        if count == 0 { text.green() } else { text.red() }
    };
    heading("Measured");
    say(&format!(
        "  Requests    {} sent, {}, {}; the slowest took {} ms",
        tally.sent,
        count(tally.failed, "failed"),
        count(tally.run_twice, "run twice"),
        tally.slowest.as_millis()
    ));
    let colours = tally.colours.iter().map(|(colour, count)| format!("{count} by {}", table::colour(colour)));
    let by_app = (tally.by_app > 0).then(|| format!("{} more by your app, through either", tally.by_app));
    say(&format!("  Served      {}", colours.chain(by_app).collect::<Vec<_>>().join(", ")));
    let echoes = plural(tally.echoes, "message");
    say(&match &tally.socket_fault {
        None => {
            format!("  WebSocket   {echoes} echoed on one connection, {}", style("never cut").green().bold())
        }
        Some(fault) => format!("  WebSocket   {} after {echoes}: {fault}", style("cut").red().bold()),
    });
    if let Some(fault) = &tally.first_fault {
        say(&format!("  First fault {fault}"));
    }
}

fn invite(scene: &Scene, stage: &Stage, dashboard: &str) {
    let program = std::env::args().next().unwrap_or("tealway".into());
    let url = |host: &str| style(format!("http://{host}:{}", scene.http.port())).cyan().underlined();
    heading("It is still running");
    say(&format!("  Open        {}  (or {})", url("demo.localhost"), url("localhost")));
    say(&format!("  Dashboard   {}", style(dashboard).cyan().underlined()));
    for (what, command) in [("Watch", "status --watch"), ("Switch", "switch"), ("Upgrade", "upgrade")] {
        let folder = stage.state_dir().display().to_string();
        say(&format!("  {what:<12}{} {command} --state-dir {}", quoted(&program), quoted(&folder)));
    }
    say("  Stop        Ctrl-C");
}

/// A word as a shell needs it.
fn quoted(word: &str) -> String {
    match word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c)) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

fn heading(text: &str) {
    say(&format!("\n{}", style(text).bold()));
}

/// A closed terminal must not stop the clearing up.
fn say(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
