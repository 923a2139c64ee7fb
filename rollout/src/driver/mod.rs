//! The loop that observes, decides and acts.

mod api;
mod contact;
mod survey;

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tealway_shared::admin::client::Call;
use tealway_shared::settings::Secret;
use tealway_shared::status::Shed;
use tealway_shared::text::printable;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use self::contact::Line;
use self::survey::Survey;
use crate::backend::{Action, Backend, Selector, World};
use crate::gate::Gate;
use crate::plan::{self, Policy, Step, Wish};
use crate::record::Record;
use crate::request::{Options, Reply};
use crate::status::Event;
use crate::time::Time;
use crate::view::{Probe, View};

const TICK: Duration = Duration::from_millis(100);
const BACKEND_TIMEOUT: Duration = Duration::from_secs(5);
/// An action other than a flip is not repeated sooner, whether it failed or has yet to show.
const REPEAT_AFTER: Duration = Duration::from_secs(1);
pub(crate) const KEPT_EVENTS: usize = 50;

/// Runs rollouts on a backend. It is also the [`tealway_shared::admin::Admin`] that commands talk to.
pub struct Reconciler<B> {
    backend: B,
    policy: Policy,
    /// For the servers' admin ports.
    token: Option<Secret>,
    inbox: Mutex<Option<mpsc::Sender<Asked>>>,
    shown: Mutex<Option<Arc<Shown>>>,
    problem: Mutex<Option<String>>,
    events: Mutex<VecDeque<Event>>,
    survey: tokio::sync::Mutex<Survey>,
    gate: Mutex<Option<Gate>>,
    probe: Mutex<Option<(Selector, Probe)>>,
    failovers: Counter,
    switches: Counter,
}

/// The loop's last turn, for those who look on.
struct Shown {
    view: View,
    record: Record,
    waiting: String,
}

struct Asked {
    wish: Wish,
    options: Options,
    reply: oneshot::Sender<Result<Reply, String>>,
}

/// What lasts for one call of [`Reconciler::run`].
struct Term<'a, B> {
    reconciler: &'a Reconciler<B>,
    record: Record,
    saved: Record,
    lines: BTreeMap<String, Line>,
    /// Cleared once the selected colour has been seen working.
    booting: Option<Instant>,
    recent: Vec<(Action, Instant, Option<String>)>,
}

impl<B: Backend> Reconciler<B> {
    pub fn new(backend: B, policy: Policy, token: Option<Secret>) -> Arc<Self> {
        Arc::new(Self {
            backend,
            policy,
            token,
            inbox: Mutex::default(),
            shown: Mutex::default(),
            problem: Mutex::default(),
            events: Mutex::default(),
            survey: Default::default(),
            gate: Mutex::default(),
            probe: Mutex::default(),
            failovers: Counter::default(),
            switches: Counter::default(),
        })
    }

    pub fn backend(&self) -> &B {
        &self.backend
    }

    /// Reconciles until the future is dropped, as on losing a lease. It can then be run again.
    /// While it is not running, `/v1` answers 503.
    pub async fn run(&self) -> Infallible {
        let record = loop {
            match bounded(BACKEND_TIMEOUT, self.backend.load()).await {
                Ok(record) => break record,
                Err(error) => self.note_problem(Some(format!("cannot load the record: {error:#}"))),
            }
            sleep(REPEAT_AFTER).await;
        };
        let (sender, mut inbox) = mpsc::channel(16);
        *self.inbox.lock() = Some(sender);
        let (saved, booting) = (record.clone(), Some(Instant::now()));
        let mut term =
            Term { reconciler: self, record, saved, lines: BTreeMap::new(), booting, recent: vec![] };
        let turns = async {
            let mut asked = None;
            loop {
                let outcome = term.turn(asked.take()).await;
                let pause = if matches!(outcome, Ok(true)) { TICK / 10 } else { TICK };
                self.note_problem(outcome.err().map(|error| format!("{error:#}")));
                asked = tokio::time::timeout(pause, inbox.recv()).await.ok().flatten();
            }
        };
        let (never, (), ()) = tokio::join!(turns, self.keep_surveying(), self.keep_probing());
        never
    }

    /// Logs an event, keeps it for the status, and passes it to the backend.
    pub fn announce(&self, mut event: Event) {
        event.at = Time::now();
        match event.warning {
            true => tracing::warn!(reason = %event.reason, "{}", printable(&event.message)),
            false => tracing::info!(reason = %event.reason, "{}", printable(&event.message)),
        }
        match event.reason.as_str() {
            Event::FAILOVER => self.failovers.inc(),
            Event::SWITCHED => self.switches.inc(),
            _ => 0,
        };
        self.backend.announce(&event);
        let mut events = self.events.lock();
        if events.len() == KEPT_EVENTS {
            events.pop_front();
        }
        events.push_back(event);
    }

    /// Takes over the events of a predecessor.
    pub fn recall(&self, events: Vec<Event>) {
        *self.events.lock() = events.into();
    }

    fn policy<'a>(&'a self, view: &'a View) -> &'a Policy {
        view.world.policy.as_ref().unwrap_or(&self.policy)
    }

    fn shown(&self) -> Option<Arc<Shown>> {
        self.shown.lock().clone()
    }

    fn note_problem(&self, problem: Option<String>) {
        let before = std::mem::replace(&mut *self.problem.lock(), problem.clone());
        if let Some(problem) = problem.filter(|problem| before.as_ref() != Some(problem)) {
            tracing::warn!("{}", printable(&problem));
        }
    }
}

impl<B: Backend> Term<'_, B> {
    /// Says whether it changed anything, in which case the next turn should follow at once.
    async fn turn(&mut self, asked: Option<Asked>) -> Result<bool> {
        let backend = &self.reconciler.backend;
        let world = bounded(BACKEND_TIMEOUT, backend.observe()).await.context("cannot see the servers")?;
        let view = self.look(world);
        let before = self.record.clone();
        // A request is answered only after the turn is shown, so that its sender finds it in the status.
        let answer = match asked {
            Some(asked) => Some((self.admit(&view, asked.wish, &asked.options).await, asked.reply)),
            None => None,
        };
        let outcome = self.step(&view).await;
        let waiting =
            outcome.as_ref().map_or_else(|error| format!("{error:#}"), |(_, waiting)| waiting.clone());
        *self.reconciler.shown.lock() = Some(Arc::new(Shown { view, record: self.record.clone(), waiting }));
        if let Some((answer, reply)) = answer {
            let _ = reply.send(answer);
        }
        Ok(outcome?.0 || self.record != before)
    }

    async fn step(&mut self, view: &View) -> Result<(bool, String)> {
        let policy = self.reconciler.policy(view);
        let before = self.record.clone();
        let Step { actions, shed, events, waiting, urgent } = plan::step(&mut self.record, view, policy);
        if !urgent && let Err(error) = self.save().await {
            // Retired servers and operations can wait, but the selector must still be followed.
            self.record = Record { active: self.record.active.take(), ..before };
            return Err(error);
        }
        events.into_iter().for_each(|event| self.reconciler.announce(event));
        shed.iter().for_each(|server| self.shed(server, policy.shed_over));
        let mut acted = Ok(false);
        for (action, event) in actions {
            match self.act(&action).await {
                Ok(false) => {}
                Ok(true) => {
                    event.into_iter().for_each(|event| self.reconciler.announce(event));
                    acted = acted.map(|_| true);
                }
                Err(error) => {
                    let step = plan::failed(&mut self.record, view, policy, &action, &format!("{error:#}"));
                    step.events.into_iter().for_each(|event| self.reconciler.announce(event));
                    acted = Err(error);
                }
            }
        }
        // An urgent step is saved by the next turn.
        if !urgent {
            self.save().await?;
        }
        Ok((acted?, waiting))
    }

    fn look(&mut self, world: World) -> View {
        let reconciler = self.reconciler;
        let probe = reconciler.probe.lock().clone().filter(|(selector, _)| *selector == world.selector);
        let gate = reconciler.gate.lock().clone();
        let mut view =
            View { now: Time::now(), world, gate, probe: probe.map(|(_, p)| p), ..View::default() };
        let (mut lines, patience) = (BTreeMap::new(), reconciler.policy(&view).failover_after);
        for server in &view.world.servers {
            let Some(address) = server.admin.filter(|_| !server.stopped) else { continue };
            let role = view.role(server);
            let line = self
                .lines
                .remove(&server.name)
                .filter(|line| (line.address, line.patience) == (address, patience));
            let line = line.unwrap_or_else(|| {
                Line::open(address, &server.colour, reconciler.token.clone(), role, patience)
            });
            line.role.send_if_modified(|told| std::mem::replace(told, role) != role);
            let contact = line.contact.lock().clone();
            reconciler.backend.heard(&server.name, &contact);
            view.contacts.insert(server.name.clone(), contact);
            lines.insert(server.name.clone(), line);
        }
        self.lines = lines;
        self.booting.take_if(|_| view.active().is_some_and(|active| view.works(active)));
        view.booting = self.booting.map(|since| since.elapsed());
        view
    }

    async fn admit(&mut self, view: &View, wish: Wish, options: &Options) -> Result<Reply, String> {
        let before = self.record.clone();
        let (reply, events) =
            plan::admit(&mut self.record, view, self.reconciler.policy(view), wish, options)?;
        if let Err(error) = self.save().await {
            self.record = before;
            return Err(format!("{error:#}"));
        }
        events.into_iter().for_each(|event| self.reconciler.announce(event));
        Ok(reply)
    }

    async fn save(&mut self) -> Result<()> {
        if self.record != self.saved {
            let saving = self.reconciler.backend.save(&self.record);
            bounded(BACKEND_TIMEOUT, saving).await.context("cannot save the record")?;
            self.saved = self.record.clone();
        }
        Ok(())
    }

    /// Says whether the action was done now, as opposed to a moment ago.
    async fn act(&mut self, action: &Action) -> Result<bool> {
        self.recent.retain(|(_, at, _)| at.elapsed() < REPEAT_AFTER);
        if let Some((_, _, error)) = self.recent.iter().find(|(recent, ..)| recent == action) {
            return error.clone().map_or(Ok(false), |error| Err(anyhow!(error)));
        }
        let what = match action {
            Action::Select { .. } => "cannot move the selector".to_owned(),
            Action::Roll { colour, .. } => format!("cannot roll {colour}"),
            Action::Delete { server } => format!("cannot stop {server}"),
            Action::Adopt { revision } => format!("cannot run {}", revision.label),
        };
        let outcome = bounded(BACKEND_TIMEOUT, self.reconciler.backend.act(action)).await.context(what);
        if !matches!(action, Action::Select { .. }) {
            let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
            self.recent.push((action.clone(), Instant::now(), error));
        }
        outcome.map(|()| true)
    }

    fn shed(&self, server: &str, over: Duration) {
        let Some(line) = self.lines.get(server) else { return };
        let body = Shed { over_secs: over.as_secs() };
        let call = Call::post("/v1/shed", &body).token(self.reconciler.token.as_ref());
        // If it is lost, the plan sends it again.
        tokio::spawn(call.to::<serde::de::IgnoredAny>(line.address, BACKEND_TIMEOUT));
    }
}

impl<B> Drop for Term<'_, B> {
    fn drop(&mut self) {
        *self.reconciler.inbox.lock() = None;
        *self.reconciler.shown.lock() = None;
        *self.reconciler.gate.lock() = None;
        *self.reconciler.probe.lock() = None;
    }
}

async fn bounded<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, call).await.map_err(|_| anyhow!("no answer in {limit:?}"))?
}
