//! The supervisor's state, and keeping one live server for each colour.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::child::{Child, Facts};
use super::door::Door;
use super::store::Stored;
use super::{COLOURS, Launch, Supervisor};
use crate::backend::Revision;
use crate::status::Event;
use crate::time::Time;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A server that ran this long is started again at once.
const STABLE_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Fleet {
    pub stored: Stored,
    pub children: Vec<Child>,
    pub door: Door,
    pub overlap_to: Option<String>,
    /// By colour.
    pub troubles: BTreeMap<String, Trouble>,
    /// What the supervisor itself runs.
    pub own: Revision,
    /// The settings as the last few upgrades read them.
    pub launches: VecDeque<(Revision, Launch)>,
    /// By revision id, the settings that each was first started with. An old binary may not know newer ones.
    pub started_with: BTreeMap<String, Launch>,
    pub adoption: Adoption,
    pub events: VecDeque<Event>,
    /// Some server has been ready, so the settings are sound.
    pub booted: bool,
    /// A signal has come, and nothing more is started.
    pub closing: bool,
}

/// A colour's servers have been ending unasked.
pub struct Trouble {
    pub reason: String,
    /// The last one was never ready.
    pub stillborn: bool,
    failures: u32,
    retry: Instant,
}

#[derive(Default)]
pub enum Adoption {
    #[default]
    Idle,
    Trying,
    /// The revision's id, and why.
    Failed(String, String),
}

impl Fleet {
    /// Buries the dead, starts what is missing, and brings peers, ports and waiting sockets up to date.
    pub fn tend(&mut self, supervisor: &Arc<Supervisor>) {
        for mut child in std::mem::take(&mut self.children) {
            child.refresh();
            if child.has_exited() {
                self.door.reclaim(supervisor, &child);
            }
            match child.epitaph() {
                Some(reason) => self.bury(&child.facts, reason),
                None => self.children.push(child),
            }
        }
        for colour in COLOURS {
            let has_server = |c: &Child| c.facts.colour == colour && !c.facts.retired && !c.facts.stopping;
            let rested = self.troubles.get(colour).is_none_or(|trouble| Instant::now() >= trouble.retry);
            if !self.closing && rested && !self.children.iter().any(has_server) {
                self.start(supervisor, colour);
            }
        }
        let running = self.children.iter().filter(|child| !child.has_exited());
        let addresses: Vec<_> = running.filter_map(|child| child.facts.said.ssh).collect();
        for child in &mut self.children {
            let own = child.facts.said.ssh;
            child.tell_peers(addresses.iter().copied().filter(|address| Some(*address) != own).collect());
        }
        let live = self.children.iter().filter(|child| child.is_live());
        let grants: Vec<_> = live.filter_map(|child| child.facts.said.ports.as_ref()).collect();
        if !grants.is_empty() {
            self.door.grant(supervisor, &grants.into_iter().flatten().copied().collect::<BTreeSet<_>>());
        }
        self.dispatch();
    }

    /// Why the pair cannot start, once every colour has failed without any server having been ready.
    pub fn stillborn(&self) -> Option<&str> {
        let all_failed = !self.booted && COLOURS.iter().all(|colour| self.troubles.contains_key(*colour));
        self.troubles.get(&self.stored.active).filter(|_| all_failed).map(|trouble| trouble.reason.as_str())
    }

    /// Whether a visitor would be served.
    pub fn serves(&self, colour: &str) -> bool {
        self.children.iter().any(|c| c.facts.colour == colour && c.is_live() && c.facts.proven && !c.down)
    }

    /// The digests of the binaries that run, or may be run again.
    pub fn binaries(&self) -> HashSet<String> {
        let running = self.children.iter().map(|child| &child.facts.revision).chain([&self.own]);
        let pending = self.launches.iter().map(|(revision, _)| revision);
        self.stored.revisions().chain(running).chain(pending).map(|revision| revision.spec.clone()).collect()
    }

    fn start(&mut self, supervisor: &Supervisor, colour: &str) {
        let Some(revision) = self.stored.colours.get(colour).cloned() else { return };
        let launch = self.launches.iter().find(|(known, _)| known.id == revision.id);
        let launch = launch.map_or(&supervisor.settings.launch, |(_, launch)| launch);
        self.started_with.retain(|id, _| self.stored.revisions().any(|known| known.id == *id));
        let mut launch =
            self.started_with.entry(revision.id.clone()).or_insert_with(|| launch.clone()).clone();
        launch.environment.push(("TEALWAY_ADMIN_TOKEN".into(), supervisor.token.expose().into()));
        self.stored.serial += 1;
        let binary = supervisor.store.binary(&revision.spec);
        let name = format!("{colour}-{}", self.stored.serial);
        let facts = Facts { name, colour: colour.into(), revision, started: Time::now(), ..Facts::default() };
        match Child::spawn(&binary, facts.clone(), &launch, supervisor.wake.clone()) {
            Ok(child) => {
                let Facts { name, pid, revision, .. } = &child.facts;
                tracing::info!(server = %name, pid, version = %revision.label, "started a server");
                self.children.push(child);
            }
            Err(error) => {
                let mend = "--state-dir must be on a file system that lets programs run";
                let mend = if error.kind() == std::io::ErrorKind::PermissionDenied {
                    mend
                } else {
                    "it is tried again"
                };
                self.bury(&facts, format!("cannot run {}: {error}; {mend}", binary.display()));
            }
        }
    }

    fn bury(&mut self, facts: &Facts, reason: String) {
        if facts.retired || facts.stopping || self.closing {
            return tracing::info!(server = %facts.name, "a server has ended: {reason}");
        }
        // Until a server has been ready, the likely cause is a setting, which is reported once.
        if self.booted {
            tracing::warn!(server = %facts.name, "a server has died: {reason}");
        }
        let stable = facts.proven && Time::now().since(facts.started) >= STABLE_AFTER;
        let earlier = self.troubles.get(&facts.colour).filter(|_| !stable);
        let failures = earlier.map_or(0, |trouble| trouble.failures + 1);
        let pause = (FIRST_PAUSE * (1 << failures.min(8)) - FIRST_PAUSE).min(LONGEST_PAUSE);
        let pause = if facts.proven { pause } else { pause.max(FIRST_PAUSE) };
        let trouble = Trouble { reason, stillborn: !facts.proven, failures, retry: Instant::now() + pause };
        self.troubles.insert(facts.colour.clone(), trouble);
    }
}
