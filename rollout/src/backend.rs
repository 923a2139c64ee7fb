//! What the reconciler needs from the place where servers run.

use std::net::SocketAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::plan::Policy;
use crate::record::Record;
use crate::request::Source;
use crate::status::Event;
use crate::time::Time;
use crate::view::Contact;

/// A cluster, or the processes of a pair. The reconciler asks the servers themselves for the rest.
///
/// One loop awaits every call but `resolve`, and failover shares it, so none may wait for a server to
/// start or stop. A call that fails, or takes five seconds, is made again if it is still needed.
pub trait Backend: Send + Sync + 'static {
    /// The record as last saved, or the default. It is read once, when [`crate::Reconciler::run`] begins.
    fn load(&self) -> impl Future<Output = Result<Record>> + Send;

    fn save(&self, record: &Record) -> impl Future<Output = Result<()>> + Send;

    /// Called ten times a second, so it should read a cache. It must show the effect of every `Select`
    /// and `Roll` that has succeeded, or the old value would be taken for a change made by hand.
    fn observe(&self) -> impl Future<Output = Result<World>> + Send;

    /// Doing an action twice must be harmless.
    fn act(&self, action: &Action) -> impl Future<Output = Result<()>> + Send;

    /// The revision that `upgrade` asks for. On a dry run it must leave nothing behind.
    fn resolve(&self, source: &Source, dry_run: bool) -> impl Future<Output = Result<Revision>> + Send;

    /// Publishes an event, which is already logged. It must not block.
    fn announce(&self, _event: &Event) {}

    /// Passes on, at each observation, what the reconciler last heard from a server.
    fn heard(&self, _server: &str, _contact: &Contact) {}
}

/// A version of the servers, with whatever else makes one pod or process differ from another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Revision {
    /// Two revisions are the same if their ids are.
    pub id: String,
    /// For people: an image, or a binary's version.
    pub label: String,
    /// Whatever the backend needs to run it again, in a rollback. It is stored in the record.
    pub spec: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct World {
    pub selector: Selector,
    /// Every colour that should exist. The first is active at the very start.
    pub colours: Vec<ColourState>,
    pub servers: Vec<Server>,
    /// The declared revision. A change of its id is an upgrade.
    pub template: Option<Revision>,
    /// The public HTTP port, to check where the selector really leads. Without it a flip is believed.
    pub entrance: Option<SocketAddr>,
    /// The id of the revision that the reconciler itself runs, if upgrades are to replace that too.
    pub own_revision: Option<String>,
    /// Settings that come with the template, in place of those that the reconciler was made with.
    pub policy: Option<Policy>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Selector {
    /// It is missing, or names no colour and no overlap's target.
    #[default]
    Cleared,
    Colour(String),
    /// Every colour is selected, on the way to this one.
    Overlap {
        to: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ColourState {
    pub name: String,
    /// What its servers are meant to run, changes by hand included. `None` if it is not yet created.
    pub revision: Option<Revision>,
    pub replicas: usize,
    /// Why it cannot get its servers, such as a quota.
    pub problem: Option<String>,
    /// Waiting will not mend the problem, so an upgrade to this revision fails at once.
    pub hopeless: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Server {
    /// Unique among the servers.
    pub name: String,
    pub colour: String,
    /// The [`Revision::id`] that it runs.
    pub revision: String,
    /// That revision's label.
    pub label: String,
    pub retired: bool,
    pub terminating: bool,
    /// The selector would send it traffic: a pod's Ready condition.
    pub ready: bool,
    /// It has exited and will not start again.
    pub stopped: bool,
    pub admin: Option<SocketAddr>,
    pub started: Time,
    pub pid: Option<u32>,
    /// Why it does not run, such as an image that cannot be pulled.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Compare and swap: fail unless the selector is still `from`.
    Select { from: Selector, to: Selector },
    /// First retire the named servers, then create the colour or set its revision. Its other servers
    /// are replaced in the usual way. The colour is never the active one, unless it does not exist.
    Roll { colour: String, revision: Revision, retire: Vec<String> },
    /// Stop a retired server, gracefully.
    Delete { server: String },
    /// Replace the reconciler itself. It is asked only of a backend that sets [`World::own_revision`].
    Adopt { revision: Revision },
}
