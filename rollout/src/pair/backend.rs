//! The pair's processes, as the reconciler sees and changes them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use tokio::task::spawn_blocking;

use super::door::Port;
use super::fleet::{Adoption, Fleet};
use super::{COLOURS, Supervisor, handover, store};
use crate::backend::{Action, Backend, ColourState, Revision, Selector, Server, World};
use crate::client::dialable;
use crate::driver::KEPT_EVENTS;
use crate::record::Record;
use crate::request::Source;
use crate::status::Event;
use crate::view::{Contact, Health};

/// A frozen server gets this long to thaw with its streams, and is then replaced.
const KILL_AFTER: Duration = Duration::from_secs(60);
/// A slow disk finishes the write in its own time, so that it cannot hold up a failover.
const DISK_WAIT: Duration = Duration::from_secs(1);

pub struct Processes(pub Arc<Supervisor>);

impl Backend for Processes {
    async fn load(&self) -> Result<Record> {
        Ok(self.0.fleet.lock().stored.record.clone())
    }

    async fn save(&self, record: &Record) -> Result<()> {
        self.0.fleet.lock().stored.record = record.clone();
        let Ok(written) = tokio::time::timeout(DISK_WAIT, self.0.persist_soon()).await else { return Ok(()) };
        written?
    }

    async fn observe(&self) -> Result<World> {
        let fleet = self.0.fleet.lock();
        let colours = COLOURS.map(|name| {
            let trouble = fleet.troubles.get(name).filter(|_| !fleet.serves(name));
            ColourState {
                name: name.into(),
                revision: fleet.stored.colours.get(name).cloned(),
                replicas: 1,
                problem: trouble.map(|trouble| trouble.reason.clone()),
                hopeless: trouble.is_some_and(|trouble| trouble.stillborn),
            }
        });
        let servers = fleet.children.iter().filter(|child| !child.has_exited()).map(|child| Server {
            name: child.facts.name.clone(),
            colour: child.facts.colour.clone(),
            revision: child.facts.revision.id.clone(),
            label: child.facts.revision.label.clone(),
            retired: child.facts.retired,
            terminating: child.facts.stopping || fleet.closing,
            ready: child.facts.proven,
            admin: child.facts.said.admin,
            started: child.facts.started,
            pid: Some(child.facts.pid),
            ..Server::default()
        });
        Ok(World {
            selector: match &fleet.overlap_to {
                Some(to) => Selector::Overlap { to: to.clone() },
                None => Selector::Colour(fleet.stored.active.clone()),
            },
            colours: colours.into(),
            servers: servers.collect(),
            entrance: fleet.door.address(&Port::Http).map(dialable),
            own_revision: Some(fleet.own.id.clone()),
            ..World::default()
        })
    }

    async fn act(&self, action: &Action) -> Result<()> {
        let mut fleet = self.0.fleet.lock();
        ensure!(!fleet.closing, "the pair is stopping");
        match action {
            Action::Select { to: Selector::Cleared, .. } => {}
            // With one door there is no load balancer to wait for, so an overlap is only a pause.
            Action::Select { to: Selector::Overlap { to }, .. } => fleet.overlap_to = Some(to.clone()),
            Action::Select { to: Selector::Colour(colour), .. } => {
                let Fleet { stored, children, door, overlap_to, .. } = &mut *fleet;
                (stored.active, *overlap_to) = (colour.clone(), None);
                for frozen in children.iter().filter(|child| child.down && child.facts.colour != *colour) {
                    door.reclaim(&self.0, frozen);
                }
            }
            Action::Roll { colour, revision, retire } => {
                ensure!(*colour != fleet.stored.active, "it is the active colour");
                let replaced = fleet.children.iter_mut().filter(|child| {
                    child.is_live() && child.facts.colour == *colour && child.facts.revision.id != revision.id
                });
                for child in replaced {
                    // One that has served goes by the same road even if it is empty: that has no deadline.
                    match child.facts.proven || retire.contains(&child.facts.name) {
                        true => child.facts.retired = true,
                        false => child.stop(),
                    }
                }
                fleet.troubles.remove(colour);
                fleet.stored.remember(&revision.spec);
                fleet.stored.colours.insert(colour.clone(), revision.clone());
            }
            Action::Delete { server } => {
                fleet.children.iter_mut().filter(|child| child.facts.name == *server).for_each(|c| c.stop());
            }
            Action::Adopt { revision } => self.adopt(&mut fleet, revision)?,
        }
        fleet.tend(&self.0);
        Ok(())
    }

    async fn resolve(&self, source: &Source, dry_run: bool) -> Result<Revision> {
        let Source::Binary(path) = source else {
            bail!("--image: this is a pair, which runs binaries; give --binary PATH");
        };
        ensure!(!self.0.fleet.lock().closing, "the pair is stopping");
        self.take_in(path, dry_run).await.context("--binary")
    }

    fn announce(&self, event: &Event) {
        let events = &mut self.0.fleet.lock().events;
        events.push_back(event.clone());
        events.drain(..events.len().saturating_sub(KEPT_EVENTS));
    }

    fn heard(&self, server: &str, contact: &Contact) {
        let fleet = &mut *self.0.fleet.lock();
        let Some(child) = fleet.children.iter_mut().find(|child| child.facts.name == server) else { return };
        let (ready, draining) = contact.status.as_ref().map_or((false, false), |s| (s.ready, s.draining));
        if (ready && !child.facts.proven) || (draining && !child.facts.stopping) {
            self.0.wake.notify_one();
        }
        child.facts.proven |= ready;
        child.facts.stopping |= draining;
        fleet.booted |= ready;
        child.down = matches!(contact.health, Health::Down { .. });
        if matches!(contact.health, Health::Down { silent_for, .. } if silent_for >= KILL_AFTER) {
            tracing::warn!(server, "a server stays silent, and is killed");
            child.signal(Signal::KILL);
        }
    }
}

impl Processes {
    async fn take_in(&self, path: &Path, dry_run: bool) -> Result<Revision> {
        let _alone = self.0.importing.lock().await;
        let (store, source) = (self.0.store.clone(), path.to_owned());
        let digest = spawn_blocking(move || match dry_run {
            true => store::open_binary(&source).map(|(_, digest)| digest),
            false => store.import(&source),
        });
        let digest = digest.await??;
        let binary = if dry_run { path.to_owned() } else { self.0.store.binary(&digest) };
        let checked = handover::check(&binary).await;
        let mut fleet = self.0.fleet.lock();
        let checked = checked.with_context(|| {
            self.0.store.keep_only(&fleet.binaries());
            format!("{} cannot run this pair, and nothing was changed", path.display())
        })?;
        let revision = store::new_revision(&checked.version, &digest);
        if !dry_run {
            fleet.launches.push_front((revision.clone(), checked.launch));
            fleet.launches.truncate(2);
        }
        Ok(revision)
    }

    /// The new binary is tried out in the background, so that failover need not wait for it.
    fn adopt(&self, fleet: &mut Fleet, revision: &Revision) -> Result<()> {
        let has_new_settings = fleet.launches.iter().any(|(known, _)| known.id == revision.id);
        match std::mem::take(&mut fleet.adoption) {
            Adoption::Failed(id, reason) if id == revision.id => bail!(reason),
            Adoption::Trying => fleet.adoption = Adoption::Trying,
            _ if fleet.own.spec == revision.spec && !has_new_settings => fleet.own = revision.clone(),
            _ => {
                fleet.adoption = Adoption::Trying;
                let (supervisor, revision) = (self.0.clone(), revision.clone());
                tokio::spawn(async move {
                    let Err(error) = handover::replace(&supervisor, &revision).await;
                    supervisor.fleet.lock().adoption = Adoption::Failed(revision.id, format!("{error:#}"));
                });
            }
        }
        Ok(())
    }
}
