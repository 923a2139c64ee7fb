//! Links from clients that are not ours: OpenSSH's `-R`, and Preevy's agent.

mod handover;
pub mod spool;
pub mod stream;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use russh::server::{Handle, Session};
use russh::{ChannelId, Disconnect};
use tealway_shared::names::new_instance;
use tealway_shared::protocol::{Kind, Tunnel};
use tealway_shared::text::printable;

use self::stream::Channels;
use super::login::Login;
use super::publisher::{Admission, Outcome, Publisher};
use super::{Link, Transport};
use crate::grants::Credential;
use crate::state::Server;

/// The tunnel's name when `-R` gives none.
const DEFAULT_NAME: &str = "app";
/// Forwards asked for this soon came from the command line.
const STARTING: Duration = Duration::from_secs(3);
/// Where the ports begin that `-R 0:…` is told. They only tell forwards apart; nothing listens.
const NOMINAL_PORTS: u32 = 60_000;
const USAGE: &str =
    "This is a Tealway tunnel server, with no shell. Publish a port with: ssh -R web:80:localhost:3000 …";

type Handled<T = ()> = Result<T, russh::Error>;

/// A forward, in the words that its client knows it by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Forward {
    Port(String, u32),
    Socket(String),
}

pub struct Client {
    server: Arc<Server>,
    link: Arc<Link>,
    channels: Arc<Channels>,
    user: String,
    started: Instant,
    /// `None` once the link has ended.
    desk: Mutex<Option<Desk>>,
}

struct Desk {
    publisher: Publisher,
    names: BTreeMap<u64, String>,
    next_id: u64,
    terminals: HashSet<ChannelId>,
    /// The session that shows the URLs.
    screen: Option<ChannelId>,
}

impl Client {
    pub(super) fn start(
        login: &Login,
        credential: Credential,
        user: &str,
        handle: Handle,
    ) -> Result<Arc<Self>, String> {
        let server = &login.server;
        let admission = Admission::new(server, credential)?;
        let channels = Arc::new(Channels::new(server.clone(), handle));
        let label = format!("{}@{}", printable(user), login.remote.ip());
        let link = Link::new(login.wire.clone(), &label, Transport::Stock(channels.clone()));
        let started = Instant::now();
        let publisher = Publisher::new(server.clone(), link.clone(), admission, new_instance(), started);
        let desk =
            Desk { publisher, names: BTreeMap::new(), next_id: 1, terminals: HashSet::new(), screen: None };
        let client = Self {
            server: server.clone(),
            link,
            channels,
            user: user.into(),
            started,
            desk: Some(desk).into(),
        };
        let client = Arc::new(client);
        login.settled.cancel();
        tokio::spawn(client.clone().run());
        Ok(client)
    }

    pub(super) fn forward_port(&self, address: &str, port: &mut u32, session: &mut Session) -> Handled<bool> {
        let Some(desk) = &mut *self.desk.lock() else { return Ok(false) };
        let tunnel = tunnel_for(address, *port);
        if *port == 0 {
            *port = NOMINAL_PORTS + (desk.next_id % 5000) as u32;
        }
        let name = tunnel.as_ref().map_or_else(|_| printable(address), |tunnel| printable(&tunnel.name));
        let outcome = tunnel.and_then(|tunnel| self.add(desk, Forward::Port(address.into(), *port), tunnel));
        let line = line_for(&name, &outcome);
        // With -N or ExitOnForwardFailure, a disconnect is the only message that ssh shows.
        if outcome.is_err() && desk.screen.is_none() && self.started.elapsed() < STARTING {
            session.disconnect(Disconnect::ByApplication, &line, "")?;
        } else {
            session.debug(true, &line, "")?;
            desk.say(&line, session)?;
        }
        Ok(outcome.is_ok())
    }

    pub(super) fn forward_socket(&self, path: &str) -> bool {
        let (Some(preevy), Some(desk)) = (&self.server.preevy, &mut *self.desk.lock()) else { return false };
        let tunnel = preevy.forward(path, desk.publisher.credential().key(), &self.user);
        let outcome = tunnel.and_then(|tunnel| self.add(desk, Forward::Socket(path.into()), tunnel));
        outcome
            .inspect_err(|reason| tracing::info!(client = self.link.label, reason, "refused a forward"))
            .is_ok()
    }

    pub(super) fn cancel(&self, forward: &Forward, session: &mut Session) -> Handled<bool> {
        let (Some(desk), Some(id)) = (&mut *self.desk.lock(), self.channels.remove(forward)) else {
            return Ok(false);
        };
        desk.publisher.withdraw(id);
        let name = desk.names.remove(&id).unwrap_or_default();
        desk.say(&format!("{name} is no longer published"), session).map(|()| true)
    }

    pub(super) fn note_terminal(&self, id: ChannelId, session: &mut Session) -> Handled {
        self.desk.lock().iter_mut().for_each(|desk| _ = desk.terminals.insert(id));
        session.channel_success(id)
    }

    pub(super) fn forget_session(&self, id: ChannelId) {
        if let Some(desk) = &mut *self.desk.lock() {
            desk.terminals.remove(&id);
            desk.screen.take_if(|screen| *screen == id);
        }
    }

    /// Stands in for a shell: it lists the URLs, and stays open.
    pub(super) fn show(&self, id: ChannelId, session: &mut Session) -> Handled {
        let desk = &mut *self.desk.lock();
        let Some(desk) =
            desk.as_mut().filter(|_| self.server.preevy.is_none() || self.channels.has_port_forward())
        else {
            return session.channel_failure(id);
        };
        session.channel_success(id)?;
        desk.screen = Some(id);
        if desk.names.is_empty() {
            session.extended_data(id, 1, desk.ended(USAGE))?;
            return end_session(id, 1, session);
        }
        let urls = desk
            .names
            .iter()
            .filter_map(|(&id, name)| Some(format!("{name} {}", desk.publisher.url_of(id)?)));
        urls.into_iter().try_for_each(|line| desk.say(&line, session))
    }

    pub(super) fn exec(&self, id: ChannelId, command: &[u8], session: &mut Session) -> Handled {
        let output = self.desk.lock().as_ref().zip(self.server.preevy.as_ref()).and_then(|(desk, preevy)| {
            let sockets = self.channels.sockets().into_iter();
            let forwards: Vec<_> =
                sockets.filter_map(|(id, path)| Some((path, desk.publisher.url_of(id)?.into()))).collect();
            preevy.exec(str::from_utf8(command).ok()?, desk.publisher.credential().key(), &forwards)
        });
        self.channels.note_closing_first();
        let Some(output) = output else {
            session.channel_failure(id)?;
            return session.close(id);
        };
        session.channel_success(id)?;
        session.data(id, output)?;
        end_session(id, 0, session)
    }

    /// In a terminal, ssh passes Ctrl-C and Ctrl-D on instead of stopping.
    pub(super) fn typed(&self, id: ChannelId, keys: &[u8], session: &mut Session) -> Handled {
        let is_terminal = self.desk.lock().as_ref().is_some_and(|desk| desk.terminals.contains(&id));
        if is_terminal && keys.iter().any(|key| matches!(key, 3 | 4)) {
            // ssh would go on waiting for open channels, so the whole link has to end.
            self.channels.dismissed.cancel();
            end_session(id, 0, session)?;
        }
        Ok(())
    }

    fn add(&self, desk: &mut Desk, forward: Forward, tunnel: Tunnel) -> Outcome {
        let (id, name) = (desk.next_id, printable(&tunnel.name));
        desk.next_id += 1;
        if !self.channels.add(id, forward.clone()) {
            return Err("this connection already forwards it".into());
        }
        // Two forwards with one URL would be taken for replicas, and share its visitors.
        let outcome = desk.publisher.offer(Tunnel { id, ..tunnel }.with_requirements()).and_then(|url| {
            let twice =
                self.link.bindings().iter().any(|other| other.tunnel.id != id && other.names.url == url);
            if twice {
                Err(format!("this connection already publishes {url}; give each forward a name"))
            } else {
                Ok(url)
            }
        });
        if outcome.is_ok() {
            desk.names.insert(id, name);
        } else {
            desk.publisher.withdraw(id);
            self.channels.remove(&forward);
        }
        outcome
    }

    async fn run(self: Arc<Self>) {
        let _closes = self.link.wire.closed().clone().drop_guard();
        tracing::info!(client = self.link.label, "a stock client linked");
        let reason = tokio::select! {
            reason = self.link.watch(&self.server.routes) => reason,
            reason = self.follow_grants() => reason,
            reason = handover::when_due(&self) => reason,
            () = self.channels.dismissed.cancelled() => "goodbye",
        };
        self.desk.lock().take();
        tracing::info!(client = self.link.label, reason, "a stock client's link ended");
        let farewell = async {
            if self.channels.dismissed.is_cancelled() {
                // Its pooled streams are closing, after which ssh leaves by itself, with status 0.
                let _ =
                    tokio::time::timeout(Duration::from_secs(1), self.link.wire.closed().cancelled()).await;
            }
            let _ = self
                .channels
                .handle
                .disconnect(Disconnect::ByApplication, reason.into(), String::new())
                .await;
            self.link.wire.closed().cancelled().await;
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), farewell).await;
    }

    async fn follow_grants(&self) -> &'static str {
        let mut authorized = self.server.authorized.subscribe();
        authorized.mark_changed();
        while authorized.changed().await.is_ok() {
            let mut news = Vec::new();
            if let Some(desk) = self.desk.lock().as_mut().filter(|desk| desk.publisher.is_authorised()) {
                for (id, outcome) in desk.publisher.review() {
                    let line = line_for(desk.names.get(&id).map_or("", String::as_str), &outcome);
                    news.extend(desk.screen.map(|screen| (screen, desk.ended(&line))));
                }
            } else {
                break;
            }
            for (screen, line) in news {
                let _ = tokio::time::timeout(Duration::from_secs(1), self.channels.handle.data(screen, line))
                    .await;
            }
        }
        "the key was removed from authorized_keys, or given another id"
    }
}

impl Desk {
    /// A client that has stopped reading its session misses lines, instead of piling them up.
    fn say(&self, line: &str, session: &mut Session) -> Handled {
        let screen = self.screen.filter(|&screen| !session.has_pending_data(screen));
        screen.map_or(Ok(()), |screen| session.data(screen, self.ended(line)))
    }

    fn ended(&self, line: &str) -> String {
        let is_terminal = self.screen.is_some_and(|screen| self.terminals.contains(&screen));
        format!("{line}{}", if is_terminal { "\r\n" } else { "\n" })
    }
}

/// `-R [NAME:]PORT:…` is HTTP for ports 80, 443 and 0, and TCP otherwise. A name with dots is a domain.
fn tunnel_for(address: &str, port: u32) -> Result<Tunnel, String> {
    let address = address.to_ascii_lowercase();
    let unnamed =
        matches!(address.as_str(), "" | "*" | "localhost") || address.parse::<std::net::IpAddr>().is_ok();
    let name = address.split('.').next().filter(|_| !unnamed);
    let mut tunnel = Tunnel { name: name.unwrap_or(DEFAULT_NAME).into(), ..Tunnel::default() };
    tunnel.name.parse::<tealway_shared::names::TunnelName>()?;
    if !matches!(port, 0 | 80 | 443) {
        (tunnel.kind, tunnel.port) = (Kind::Tcp, Some(port.try_into().map_err(|_| "there is no such port")?));
    } else if address.contains('.') && !unnamed {
        tunnel.domains.push(address);
    }
    Ok(tunnel)
}

fn line_for(name: &str, outcome: &Outcome) -> String {
    match outcome {
        Ok(url) => format!("{name} {url}"),
        Err(reason) if reason.starts_with("port ") => {
            format!("cannot publish {name}: {reason}, or use port 80 for HTTP")
        }
        Err(reason) => format!("cannot publish {name}: {reason}"),
    }
}

fn end_session(id: ChannelId, status: u32, session: &mut Session) -> Handled {
    session.exit_status_request(id, status)?;
    session.eof(id)?;
    session.close(id)
}
