//! `tealway dashboard`: a pair or a cluster, live, in a page on loopback.

mod history;
mod routes;
mod search;
mod watcher;

use std::io::{IsTerminal, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{ExitCode, Stdio};
use std::sync::Arc;

use anyhow::{Result, ensure};
use tealway_rollout::client::{Client, Target};
use tealway_shared::keys;
use tealway_shared::net::{self, parse_listen};
use tealway_shared::settings::Secret;
use tealway_shared::signals::Signals;
use tokio_util::task::AbortOnDropHandle;

use self::watcher::Watcher;
use crate::cli::Context;

const EXAMPLES: &str = "\
Examples:
  tealway dashboard                           the pair on this host
  tealway dashboard -n tealway                a cluster
  tealway dashboard --listen localhost:9999   on a fixed port, for `ssh -L 9999:localhost:9999`";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where the page is served, on loopback [default: a free port]
    #[arg(long, value_name = "ADDR", value_parser = parse_listen)]
    listen: Option<SocketAddr>,
    /// Only print the page's address
    #[arg(long)]
    no_open: bool,
    #[command(flatten)]
    target: Target,
}

pub async fn run(args: Args, _: Context) -> Result<ExitCode> {
    ensure!(
        args.listen.is_none_or(|address| address.ip().is_loopback()),
        "--listen: the page can switch traffic and has no TLS, so it stays on loopback; \
         write localhost:PORT, and reach it with `ssh -L`"
    );
    let mut signals = Signals::new()?;
    let starting = async {
        let client = Client::connect(&args.target).await?;
        client.status().await.map(|_| client)
    };
    let client = tokio::select! {
        client = starting => client?,
        _ = signals.next() => return Ok(ExitCode::FAILURE),
    };
    eprintln!("Showing {}, until Ctrl-C", client.describe());
    let dashboard = Dashboard::serve(Watcher::new(client, Some(args.target)), args.listen)?;
    writeln!(std::io::stdout(), "{}", dashboard.url)?;
    if !args.no_open && std::io::stdout().is_terminal() {
        open(&dashboard.url);
    }
    signals.next().await;
    Ok(ExitCode::SUCCESS)
}

/// It is served until it is dropped.
pub struct Dashboard {
    /// With the token, without which the page shows and does nothing.
    pub url: String,
    _task: AbortOnDropHandle<()>,
}

impl Dashboard {
    /// Serves the page on a free port.
    pub fn start(client: Client) -> Result<Self> {
        Self::serve(Watcher::new(client, None), None)
    }

    fn serve(watcher: Watcher, address: Option<SocketAddr>) -> Result<Self> {
        let listener = net::listen("listen", address.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()))?;
        // A new key is a handy source of the system's randomness.
        let entropy = keys::sha256(keys::to_text(&keys::generate()?)?.as_bytes());
        let token: String = entropy.iter().take(16).map(|byte| format!("{byte:02x}")).collect();
        // A fragment is sent to no server, in no Referer.
        let url = format!("http://{}/#{token}", listener.local_addr()?);
        let watcher = Arc::new(watcher);
        let task = tokio::spawn(async move {
            tokio::join!(watcher.follow(), routes::serve(listener, Secret::new(token), watcher.clone()));
        });
        Ok(Self { url, _task: AbortOnDropHandle::new(task) })
    }
}

/// Without a desktop, `xdg-open` would start a text browser in this terminal.
fn open(url: &str) {
    let has_desktop = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    let opener = if cfg!(target_os = "macos") { Some("open") } else { has_desktop.then_some("xdg-open") };
    if let Some(opener) = opener {
        let mut command = tokio::process::Command::new(opener);
        command.arg(url).process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let _ = command.spawn();
    }
}
