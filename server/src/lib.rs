//! Tealway's tunnel server: `edge` takes visitors, `routes` finds their tunnel, `links` reach its agent.

mod admin;
mod drain;
mod edge;
mod grants;
mod links;
mod listen;
mod metrics;
pub mod preevy;
mod reload;
mod routes;
pub mod settings;
mod shards;
mod state;
mod tally;
mod tls;

use std::time::Duration;

use anyhow::Result;
use tealway_shared::handoff::{Entrance, Note};
use tealway_shared::net;
use tealway_shared::signals::{Signals, Stop};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use crate::edge::{headers::target_of, proxy_protocol::parse as parse_proxy_header};
pub use crate::grants::AuthorizedKeys;
use crate::settings::Settings;
use crate::state::Server;

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// Runs a server until a signal has drained it.
pub async fn run(settings: Settings) -> Result<()> {
    let mut signals = Signals::new()?;
    let token = settings.token.load()?;
    let server = Server::new(settings)?;
    let settings = &server.settings;

    let supervisor = settings.handoff.then(listen::supervisor).transpose()?;
    let own = |name, address| (!settings.handoff).then(|| net::listen(name, address)).transpose();
    let http = own("http", settings.http)?;
    let https = settings.https.map(|address| own("https", address)).transpose()?.flatten();
    let (ssh, admin) = (net::listen("ssh", settings.ssh)?, net::listen("admin", settings.admin)?);
    let (ssh_address, admin_address) = (ssh.local_addr()?, admin.local_addr()?);
    let shown = |listener: &Option<TcpListener>| Some(listener.as_ref()?.local_addr().ok()?.to_string());
    tracing::info!(
        colour = %settings.colour,
        instance = server.instance,
        http = shown(&http),
        https = shown(&https),
        ssh = %ssh_address,
        admin = %admin_address,
        host_key = server.fingerprints().first().map(ToString::to_string),
        "listening"
    );

    let mut tasks = JoinSet::new();
    for (listener, entrance) in [(http, Entrance::Http), (https, Entrance::Https), (Some(ssh), Entrance::Ssh)]
    {
        listener.map(|listener| tasks.spawn(listen::accept(server.clone(), listener, entrance)));
    }
    tasks.spawn(tealway_shared::admin::serve(admin, token, server.clone()));
    tasks.spawn(reload::follow_authorized_keys(server.clone()));
    tasks.spawn(tls::keep_current(server.clone()));
    tasks.spawn(links::peers::keep(server.clone(), links::peers::resolver(settings)?, ssh_address.port()));
    let sweeper = server.clone();
    tasks.spawn(async move {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            sweeper.routes.sweep();
        }
    });
    let listening = Note::Listening { ssh: ssh_address, admin: admin_address };
    let mut orphaned = match supervisor {
        Some(channel) => tokio::spawn(listen::take_handoffs(server.clone(), channel, listening)),
        None => {
            tasks.spawn(listen::accept_on_granted_ports(server.clone()));
            tokio::spawn(std::future::pending())
        }
    };

    let stop = tokio::select! {
        stop = signals.next() => stop,
        _ = &mut orphaned => Stop::Interrupt,
    };
    tokio::select! {
        () = drain::drain(&server, stop) => {}
        _ = signals.next() => tracing::warn!("a second signal; ending now"),
    }
    server.shards.stop();
    Ok(())
}
