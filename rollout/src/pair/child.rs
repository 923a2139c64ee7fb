//! One server process, and the supervisor's channel to it.

use std::io::{self, BufRead, BufReader, IoSliceMut, PipeReader, Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;

use futures_util::FutureExt;
use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recv, recvmsg};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::{Deserialize, Serialize};
use tealway_shared::handoff::{self, Entrance, Frame, Note};
use tealway_shared::text::printable;
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::task::coop::unconstrained;
use tokio_util::task::AbortOnDropHandle;

use super::Launch;
use crate::backend::Revision;
use crate::time::Time;

const MAX_LOG_LINE: u64 = 64 << 10;

/// What a new supervisor needs to know of a server that is already running.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub name: String,
    pub colour: String,
    pub revision: Revision,
    pub pid: u32,
    pub started: Time,
    pub retired: bool,
    /// It has been told to stop, by the supervisor or by somebody else.
    pub stopping: bool,
    /// It has been ready.
    pub proven: bool,
    pub said: Said,
}

/// What a server has told the supervisor.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Said {
    pub ssh: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    pub ports: Option<Vec<u16>>,
}

pub struct Child {
    pub facts: Facts,
    /// The reconciler has given up waiting for its answer.
    pub down: bool,
    channel: Arc<UnixStream>,
    /// The server's own end. Holding it lets the supervisor take back what the server never read.
    far_end: OwnedFd,
    log: Arc<PipeReader>,
    said: Arc<Mutex<Said>>,
    told_peers: Option<Vec<SocketAddr>>,
    last_words: Arc<Mutex<Option<String>>>,
    exit: Option<(String, Time)>,
    copier: JoinHandle<()>,
    _reader: AbortOnDropHandle<()>,
}

impl Child {
    pub fn spawn(binary: &Path, mut facts: Facts, launch: &Launch, wake: Arc<Notify>) -> io::Result<Self> {
        let (near_end, far_end) = std::os::unix::net::UnixStream::pair()?;
        let (log, log_input) = io::pipe()?;
        let mut command = Command::new(binary);
        command.arg0("tealway").args(["server", "--handoff", "--colour", &facts.colour]);
        command.args(["--ssh", "127.0.0.1:0", "--admin", "127.0.0.1:0"]).args(&launch.flags);
        // The flags already hold these, and some, such as the admin port, mean something else to a server.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TEALWAY_"))
        {
            command.env_remove(name);
        }
        command.envs(launch.environment.iter().cloned());
        command.stdin(OwnedFd::from(far_end.try_clone()?)).stdout(Stdio::null()).stderr(log_input);
        // Otherwise a terminal's Ctrl-C would reach it twice, and a second signal ends it at once.
        facts.pid = command.process_group(0).spawn()?.id();
        Self::adopt(facts, [near_end.into(), far_end.into(), log.into()], wake)
    }

    /// Takes charge of a running server, given its [`Self::descriptors`].
    pub fn adopt(
        facts: Facts,
        [near_end, far_end, log]: [OwnedFd; 3],
        wake: Arc<Notify>,
    ) -> io::Result<Self> {
        let near_end = std::os::unix::net::UnixStream::from(near_end);
        near_end.set_nonblocking(true)?;
        let channel = Arc::new(UnixStream::from_std(near_end)?);
        let (said, log) = (Arc::new(Mutex::new(facts.said.clone())), Arc::new(PipeReader::from(log)));
        let last_words = Arc::<Mutex<_>>::default();
        // A thread of its own, so that a busy access log never delays an accept.
        let copier = std::thread::Builder::new().spawn({
            let (name, log, last_words) = (facts.name.clone(), log.clone(), last_words.clone());
            move || copy_log(&name, &log, &last_words)
        })?;
        let _reader = AbortOnDropHandle::new(tokio::spawn(read_notes(channel.clone(), said.clone(), wake)));
        let (down, told_peers, exit) = (false, None, None);
        Ok(Self { facts, down, channel, far_end, log, said, told_peers, last_words, exit, copier, _reader })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.channel.as_fd(), self.far_end.as_fd(), self.log.as_fd()]
    }

    pub fn is_live(&self) -> bool {
        !self.facts.retired && !self.facts.stopping && !self.has_exited()
    }

    pub fn has_exited(&self) -> bool {
        self.exit.is_some()
    }

    /// Takes in its notes, and notices its exit.
    pub fn refresh(&mut self) {
        self.facts.said = self.said.lock().clone();
        let Some(pid) = self.pid() else { return };
        let how = match waitpid(Some(pid), WaitOptions::NOHANG) {
            Ok(None) => return,
            Ok(Some((_, status))) => match (status.exit_status(), status.terminating_signal()) {
                (Some(code), _) => format!("it exited with status {code}"),
                (_, signal) => format!("it was ended by signal {}", signal.unwrap_or_default()),
            },
            Err(_) => "it is gone".to_owned(),
        };
        self.exit = Some((how, Time::now()));
    }

    /// Why it ended, once its log has been read to the end.
    pub fn epitaph(&self) -> Option<String> {
        let (how, at) = self.exit.as_ref()?;
        let complete = self.copier.is_finished() || Time::now().since(*at).as_secs() >= 2;
        complete.then(|| self.last_words.lock().clone().unwrap_or_else(|| how.clone()))
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid() {
            let _ = kill_process(pid, signal);
        }
    }

    /// Lets it finish its streams. It is told only once, since a second signal would cut them.
    pub fn stop(&mut self) {
        if !std::mem::replace(&mut self.facts.stopping, true) {
            self.signal(if self.facts.said.admin.is_some() { Signal::TERM } else { Signal::KILL });
        }
    }

    /// Hands a socket over if that can be done at once. A frozen server's channel fills up.
    pub fn offer(&self, entrance: Entrance, socket: BorrowedFd<'_>) -> bool {
        matches!(
            unconstrained(handoff::send_socket(&self.channel, entrance, socket)).now_or_never(),
            Some(Ok(()))
        )
    }

    /// Tries to pass on a changed list. A note this small is sent whole or not at all.
    pub fn tell_peers(&mut self, addresses: Vec<SocketAddr>) {
        if self.told_peers.as_ref() != Some(&addresses) {
            let note = Note::Peers { addresses: addresses.clone() };
            if let Some(Ok(())) = unconstrained(handoff::send_note(&self.channel, &note)).now_or_never() {
                self.told_peers = Some(addresses);
            }
        }
    }

    /// Takes back the sockets that a dead or frozen server has not read.
    pub fn reclaim(&self) -> Vec<(Entrance, OwnedFd)> {
        let mut sockets = Vec::new();
        loop {
            let mut head = [0; 4];
            if !matches!(
                recv(&self.far_end, &mut head[..1], RecvFlags::PEEK | RecvFlags::DONTWAIT),
                Ok((1, _))
            ) {
                return sockets;
            }
            // No byte of a note's JSON looks like a socket's frame, and its head is skipped whole.
            let length = match head[0] {
                1..=4 => 4,
                // One that may thaw must still find its notes.
                _ if !self.has_exited() => return sockets,
                0 => 4,
                _ => 1,
            };
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let into = &mut [IoSliceMut::new(&mut head[..length])];
            if recvmsg(&self.far_end, into, &mut control, RecvFlags::DONTWAIT).is_err() {
                return sockets;
            }
            let entrance = match head[0] {
                1 => Entrance::Http,
                2 => Entrance::Https,
                3 => Entrance::Ssh,
                4 => Entrance::Tcp(u16::from_be_bytes([head[2], head[3]])),
                _ => {
                    // If it thawed between the two reads, its channel is now out of step.
                    self.signal(Signal::KILL);
                    continue;
                }
            };
            if let Some(RecvAncillaryMessage::ScmRights(descriptors)) = control.drain().next() {
                let kept = descriptors.filter(|socket| fcntl_setfd(socket, FdFlags::CLOEXEC).is_ok());
                sockets.extend(kept.map(|socket| (entrance, socket)));
            }
        }
    }

    /// Once it has been waited for, the number may be somebody else's.
    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.facts.pid.try_into().ok()?).filter(|_| !self.has_exited())
    }
}

async fn read_notes(channel: Arc<UnixStream>, said: Arc<Mutex<Said>>, wake: Arc<Notify>) {
    while let Ok(frame) = handoff::receive(&channel).await {
        let mut said = said.lock();
        match frame {
            Frame::Note(Note::Listening { ssh, admin }) => (said.ssh, said.admin) = (Some(ssh), Some(admin)),
            Frame::Note(Note::Ports { ports }) => said.ports = Some(ports),
            _ => {}
        }
        wake.notify_one();
    }
}

/// Copies a server's log to ours, under its name. Its parting error is kept for the supervisor to report.
fn copy_log(name: &str, log: &PipeReader, last_words: &Mutex<Option<String>>) {
    let (mut log, mut line) = (BufReader::new(log), Vec::new());
    while (&mut log).take(MAX_LOG_LINE).read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
        let text = String::from_utf8_lossy(&line);
        let text = text.trim_end();
        let labelled = if let Some(error) = text.strip_prefix("error: ") {
            *last_words.lock() = Some(printable(error));
            None
        } else if let Some(fields) = text.strip_prefix("{\"") {
            Some(format!("{{\"process\":\"{name}\",\"{fields}\n"))
        } else {
            // What follows an error is usage, for a command line that nobody typed.
            last_words.lock().is_none().then(|| format!("{text} process={name}\n"))
        };
        if let Some(labelled) = labelled {
            let _ = io::stderr().write_all(labelled.as_bytes());
        }
        line.clear();
    }
}
