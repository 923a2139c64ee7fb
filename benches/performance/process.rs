//! Child processes, and what Linux says that they use.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

pub const PATIENCE: Duration = Duration::from_secs(120);
/// `USER_HZ`, the unit of `/proc/PID/stat`.
const TICK: Duration = Duration::from_millis(10);

/// A program that is killed, with its descendants, when this is dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Its output goes to a file in `folder`. Its input stays open for as long as this process lives.
    pub fn start(command: &mut Command, folder: &Path) -> Result<Self> {
        let log = folder.join(format!("{:08x}.log", fastrand::u32(..)));
        let file = File::create(&log)?;
        let child = command.stdin(Stdio::piped()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.with_context(|| cannot_run(command))?, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// It and its descendants.
    pub fn family(&self) -> Vec<u32> {
        let ids = fs::read_dir("/proc").into_iter().flatten().flatten();
        let ids = ids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let parents: Vec<(u32, u64)> = ids.filter_map(|id| Some((id, stat(id, 4).ok()?))).collect();
        let (mut family, mut next) = (vec![self.id()], 0);
        while let Some(&elder) = family.get(next) {
            family.extend(parents.iter().filter(|(_, parent)| *parent == u64::from(elder)).map(|(id, _)| id));
            next += 1;
        }
        family
    }

    pub fn last_words(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(10)..].join("\n")
    }

    pub async fn listens_on(&self, address: SocketAddr) -> Result<()> {
        let connect = async || Ok(tokio::net::TcpStream::connect(address).await.map(drop)?);
        self.until(&format!("a listener on {address}"), connect).await
    }

    /// Tries again and again, for as long as this process runs.
    pub async fn until<T>(&self, what: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) if start.elapsed() > PATIENCE || self.has_ended() => {
                    bail!("gave up waiting for {what}: {error:#}\n{}", self.last_words())
                }
                // The pause stays a small part of the time that is being measured.
                Err(_) => tokio::time::sleep((start.elapsed() / 50).max(Duration::from_millis(5))).await,
            }
        }
    }

    fn has_ended(&self) -> bool {
        stat_field(self.id(), 3).map_or(true, |state| state == "Z")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.family().into_iter().for_each(kill);
        let _ = self.child.wait();
    }
}

pub fn kill(id: u32) {
    if let Some(id) = i32::try_from(id).ok().and_then(Pid::from_raw) {
        let _ = kill_process(id, Signal::KILL);
    }
}

/// Runs a command that must succeed, and gives all that it printed.
pub async fn output(command: Command) -> Result<String> {
    let (failure, name) = (cannot_run(&command), format!("{command:?}"));
    let mut command = tokio::process::Command::from(command);
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await.context(failure)?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{name} failed: {text}");
    Ok(text)
}

/// An outside program: the one that its name in capitals gives, else the one on `PATH` or in `/usr/sbin`.
pub fn program(name: &str) -> Result<Command> {
    let variable = name.to_uppercase();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::env::split_paths(&path).chain(["/usr/sbin".into()]).map(|folder| folder.join(name));
    let found = std::env::var_os(&variable).map(PathBuf::from).or_else(|| places.find(|path| path.is_file()));
    let found =
        found.with_context(|| format!("{name} is missing; install it, or give its path in {variable}"))?;
    Ok(Command::new(found))
}

/// A loopback address below the ephemeral ports, which the loads use up.
pub fn free_address() -> Result<SocketAddr> {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(3000..9000).into());
    let addresses = (0..1000).map(|_| SocketAddr::from((Ipv4Addr::LOCALHOST, NEXT.fetch_add(1, Relaxed))));
    addresses.into_iter().find(|address| TcpListener::bind(address).is_ok()).context("no port is free")
}

/// User and system time, in seconds.
pub fn cpu(ids: &[u32]) -> Result<f64> {
    let ticks: Result<u64> = ids.iter().map(|&id| Ok(stat(id, 14)? + stat(id, 15)?)).sum();
    Ok(ticks? as f64 * TICK.as_secs_f64())
}

pub fn resident_kib(id: u32) -> Result<f64> {
    memory_kib(id, "Rss:")
}

/// Without the pages of the binary and its libraries, which the kernel shares and can drop.
pub fn anonymous_kib(id: u32) -> Result<f64> {
    memory_kib(id, "Anonymous:")
}

/// Counts a page that several processes share once.
pub fn proportional_kib(ids: &[u32]) -> Result<f64> {
    ids.iter().map(|&id| memory_kib(id, "Pss:")).sum()
}

pub fn descriptors(id: u32) -> Result<usize> {
    Ok(fs::read_dir(format!("/proc/{id}/fd")).with_context(|| gone(id))?.count())
}

fn memory_kib(id: u32, label: &str) -> Result<f64> {
    let text = fs::read_to_string(format!("/proc/{id}/smaps_rollup")).with_context(|| gone(id))?;
    let value = text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    Ok(value.with_context(|| gone(id))?.parse()?)
}

fn stat(id: u32, field: usize) -> Result<u64> {
    Ok(stat_field(id, field)?.parse()?)
}

/// Fields are numbered as in proc(5). The second, a name, may hold anything.
fn stat_field(id: u32, field: usize) -> Result<String> {
    let text = fs::read_to_string(format!("/proc/{id}/stat")).with_context(|| gone(id))?;
    let value = text.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(field - 3));
    Ok(value.with_context(|| gone(id))?.to_owned())
}

fn gone(id: u32) -> String {
    format!("process {id} has ended")
}

fn cannot_run(command: &Command) -> String {
    format!("cannot run {}", command.get_program().display())
}
