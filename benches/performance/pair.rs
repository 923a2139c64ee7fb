//! `tealway pair`, for the benchmarks that need both colours and the gate.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tealway_rollout::client::{Client, Target};
use tealway_rollout::status::{State, Status};
use tealway_shared::admin::client::Call;
use tealway_shared::status::ServerStatus;

use crate::process::{PATIENCE, Process, output};
use crate::site::{ADMIN_TOKEN, Ports, Site, tealway};

pub struct Pair {
    pub ports: Ports,
    pub process: Process,
    pub client: Client,
    state_dir: PathBuf,
}

pub struct Server {
    pub id: u32,
    pub admin: SocketAddr,
    pub instance: String,
}

impl Pair {
    pub async fn start(site: &Site) -> Result<Self> {
        let ((mut command, ports), state_dir) = (site.serving("pair")?, site.path("pair"));
        let process = site.start(command.arg("--state-dir").arg(&state_dir))?;
        let target = Target { state_dir: Some(state_dir.clone()), ..Target::default() };
        let connect = async || {
            let client = Client::connect(&target).await?;
            client.status().await.map(|_| client)
        };
        Ok(Self { ports, client: process.until("the pair", connect).await?, process, state_dir })
    }

    /// The active server and the standby, once both are ready.
    pub async fn servers(&self) -> Result<[Server; 2]> {
        let both = async || {
            let status = self.client.status().await?;
            Ok([server(&status, true).context("no active")?, server(&status, false).context("no standby")?])
        };
        self.process.until("both colours", both).await
    }

    /// Waits until the gate is open with every tunnel held, and none excused, on a standby other than `not`.
    pub async fn gate_opens(&self, tunnels: usize, not: Option<&Server>) -> Result<()> {
        let is_open = async || {
            let gate = self.client.status().await?.gate.context("there is no gate")?;
            let is_old = not.is_some_and(|old| gate.instances.contains(&old.instance));
            ensure!(gate.open && gate.held == tunnels && !is_old, "{}", gate.summary());
            Ok(())
        };
        self.process.until("the gate", is_open).await
    }

    pub async fn command(&self, name: &str, arguments: &[&str]) -> Result<()> {
        let mut command = tealway(name);
        command.args(arguments).arg("--state-dir").arg(&self.state_dir);
        output(command).await.map(drop)
    }
}

pub async fn status_of(admin: SocketAddr) -> Result<ServerStatus> {
    Call::get("/v1/status").token(Some(&ADMIN_TOKEN)).to(admin, PATIENCE).await
}

fn server(status: &Status, active: bool) -> Option<Server> {
    let mut ready = status.servers.iter().filter(|server| server.state == State::Ready);
    let row = ready.find(|server| (status.active.as_ref() == Some(&server.colour)) == active)?;
    Some(Server { id: row.pid?, admin: row.admin?, instance: row.report.as_ref()?.instance.clone() })
}
