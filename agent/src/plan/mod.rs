//! Which links to hold: a function of what DNS lists, whom each dial met, and the time. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tealway_shared::address::{Endpoint, ServerName};
use tealway_shared::backoff;
use tealway_shared::names::Colour;

/// Dials after a redial or a loss are spread over at least this, and over at most that.
const LEAST_SPREAD: Duration = Duration::from_millis(300);
const MOST_SPREAD: Duration = Duration::from_secs(20);
/// With no link left, visitors are waiting.
const URGENT_SPREAD: Duration = Duration::from_secs(2);
/// A link that ends sooner than this counts as a failed dial.
const STABLE_AFTER: Duration = Duration::from_secs(5);

/// A name that is looked up: a `--server`, or a colour's address that one of them advertised.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    /// The `--server`, to which host keys are pinned.
    pub server: ServerName,
    pub advertised: Option<(Colour, ServerName)>,
}

/// A place to dial.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub server: ServerName,
    pub endpoint: Endpoint,
    /// The colour that it was advertised for. It is dialled only while that colour has no live link.
    pub colour: Option<Colour>,
}

pub type LinkId = u64;

pub struct Plan {
    lists: BTreeMap<Source, BTreeSet<Target>>,
    slots: BTreeMap<Target, Slot>,
    links: BTreeMap<LinkId, Link>,
    next_link: LinkId,
    spread: Duration,
    random: fastrand::Rng,
}

pub struct Slot {
    pub state: State,
    pub failures: u32,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Due(Instant),
    Dialling,
    /// It leads to this link's server, whether or not the link was made through it.
    Held(LinkId),
}

pub struct Link {
    pub target: Target,
    pub instance: String,
    pub colour: String,
    pub standing: Standing,
    since: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Live,
    /// Its server sent redial. It serves on while a successor is sought.
    Leaving,
    /// It is running out of stream ids, and its own server is to be dialled anew.
    Worn,
}

impl Source {
    pub fn name(&self) -> &ServerName {
        self.advertised.as_ref().map_or(&self.server, |(_, name)| name)
    }

    pub fn target(&self, endpoint: Endpoint) -> Target {
        Target {
            server: self.server.clone(),
            endpoint,
            colour: self.advertised.as_ref().map(|(colour, _)| colour.clone()),
        }
    }
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let (lists, slots, links) = Default::default();
        Self {
            lists,
            slots,
            links,
            next_link: 0,
            spread: LEAST_SPREAD,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn slots(&self) -> &BTreeMap<Target, Slot> {
        &self.slots
    }

    pub fn links(&self) -> &BTreeMap<LinkId, Link> {
        &self.links
    }

    pub fn live_links(&self) -> impl Iterator<Item = &Link> {
        self.links.values().filter(|link| link.standing != Standing::Leaving)
    }

    pub fn live_colours(&self) -> usize {
        self.live_links().map(|link| &link.colour).collect::<BTreeSet<_>>().len()
    }

    /// Takes a server's word on how many others will be dialling too.
    pub fn set_spread(&mut self, spread: Duration) {
        self.spread = spread.clamp(LEAST_SPREAD, MOST_SPREAD);
    }

    /// Adds one target to what a source lists, ahead of the whole answer.
    pub fn add(&mut self, source: &Source, endpoint: Endpoint, now: Instant) {
        let target = source.target(endpoint);
        self.lists.entry(source.clone()).or_default().insert(target.clone());
        if !self.slots.contains_key(&target) {
            // A new server is news to every agent at once, unlike an agent's own start.
            let is_news = self.links.values().any(|link| now - link.since > STABLE_AFTER);
            let due = if is_news { now + self.jitter() } else { now };
            self.slots.insert(target, Slot { state: State::Due(due), failures: 0, error: None });
        }
    }

    /// Replaces what a source lists. That stops dials to the rest, but never closes a link.
    pub fn list(&mut self, source: &Source, endpoints: BTreeSet<Endpoint>, now: Instant) {
        self.lists.remove(source);
        endpoints.into_iter().for_each(|endpoint| self.add(source, endpoint, now));
        self.prune();
    }

    /// The targets to dial now. Each must be answered with [`Self::failed`] or [`Self::met`].
    pub fn due(&mut self, now: Instant) -> Vec<Target> {
        let due: Vec<_> =
            self.waiting().filter(|(_, due)| *due <= now).map(|(target, _)| target.clone()).collect();
        due.iter().for_each(|target| self.set(target, State::Dialling));
        due
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.waiting().map(|(_, due)| due).min()
    }

    /// Whether a target's first dial is still to come, or under way.
    pub fn has_untried(&self) -> bool {
        let is_untried = |slot: &Slot| slot.failures == 0 && !matches!(slot.state, State::Held(_));
        self.slots.iter().any(|(target, slot)| is_untried(slot) && self.is_needed(target))
    }

    /// Returns whether this is another error than the last, and so worth a log line.
    pub fn failed(&mut self, target: &Target, error: String, now: Instant) -> bool {
        let (chance, spread) = (self.random.f64(), self.jitter());
        let Some(slot) = self.slots.get_mut(target) else { return false };
        slot.failures = slot.failures.saturating_add(1);
        slot.state = State::Due(now + backoff::pause(slot.failures, chance).max(spread));
        let is_news = slot.error.replace(error.clone()) != Some(error);
        self.prune();
        is_news
    }

    /// A dial was welcomed. `None` means that this server has a link already, and the new one is to go.
    pub fn met(&mut self, target: &Target, instance: &str, colour: &str, now: Instant) -> Option<LinkId> {
        let known =
            self.links.iter().find(|(_, link)| link.instance == instance && link.standing != Standing::Worn);
        match known.map(|(&id, link)| (id, link.standing)) {
            Some((id, Standing::Live)) => self.set(target, State::Held(id)),
            Some(_) => _ = self.failed(target, "the server is leaving".into(), now),
            None => {
                self.next_link += 1;
                let (instance, colour) = (instance.into(), colour.into());
                let link =
                    Link { target: target.clone(), instance, colour, standing: Standing::Live, since: now };
                self.links.insert(self.next_link, link);
                self.set(target, State::Held(self.next_link));
                return Some(self.next_link);
            }
        }
        None
    }

    /// Keeps the link, and dials again every address that led to it.
    pub fn supersede(&mut self, id: LinkId, standing: Standing, now: Instant) {
        if let Some(link) = self.links.get_mut(&id).filter(|link| link.standing != Standing::Leaving) {
            link.standing = standing;
            self.release(id, true, now);
        }
    }

    pub fn lost(&mut self, id: LinkId, now: Instant) {
        if let Some(link) = self.links.remove(&id) {
            self.release(id, now - link.since > STABLE_AFTER, now);
        }
    }

    fn release(&mut self, id: LinkId, was_stable: bool, now: Instant) {
        let targets: Vec<_> = self.slots.keys().cloned().collect();
        for target in targets {
            let (chance, spread) = (self.random.f64(), self.jitter());
            let Some(slot) = self.slots.get_mut(&target) else { continue };
            match slot.state {
                State::Held(held) if held == id && was_stable => {
                    (slot.failures, slot.state) = (0, State::Due(now + spread))
                }
                State::Held(held) if held == id => {
                    slot.failures = slot.failures.saturating_add(1);
                    slot.state = State::Due(now + backoff::pause(slot.failures, chance).max(spread));
                }
                // An advertised address that was not needed until now is long overdue, for every agent.
                State::Due(due) if due < now && target.colour.is_some() => {
                    slot.state = State::Due(now + spread)
                }
                _ => {}
            }
        }
        self.prune();
    }

    fn waiting(&self) -> impl Iterator<Item = (&Target, Instant)> {
        self.slots.iter().filter_map(|(target, slot)| match slot.state {
            State::Due(due) if self.is_needed(target) => Some((target, due)),
            _ => None,
        })
    }

    pub fn is_needed(&self, target: &Target) -> bool {
        let holds = |colour: &Colour| {
            self.links.values().any(|l| l.standing == Standing::Live && l.colour == colour.as_str())
        };
        !target.colour.as_ref().is_some_and(holds)
    }

    fn set(&mut self, target: &Target, state: State) {
        if let Some(slot) = self.slots.get_mut(target) {
            slot.state = state;
            slot.error.take_if(|_| matches!(state, State::Held(_)));
        }
    }

    fn prune(&mut self) {
        let is_listed = |target: &Target| self.lists.values().any(|list| list.contains(target));
        self.slots.retain(|target, slot| !matches!(slot.state, State::Due(_)) || is_listed(target));
    }

    fn jitter(&mut self) -> Duration {
        let spread = if self.links.is_empty() { self.spread.min(URGENT_SPREAD) } else { self.spread };
        spread.mul_f64(self.random.f64())
    }
}

#[cfg(test)]
mod tests;
