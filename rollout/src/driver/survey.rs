//! The slow questions, kept off the loop that fails over: tunnel lists, and where the public port leads.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tealway_shared::admin::client::{Call, probe};
use tealway_shared::status::TunnelList;
use tokio::time::{Instant, sleep};

use super::{Reconciler, TICK};
use crate::backend::{Backend, Server};
use crate::gate::{self, Lists};
use crate::record::Phase;
use crate::view::Probe;

/// How old the lists may be while an operation waits at the gate, when somebody looks, and otherwise.
const AT_GATE: Duration = Duration::from_millis(300);
pub const ON_DEMAND: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(15);
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const PROBE_PAUSE: Duration = Duration::from_millis(30);

#[derive(Default)]
pub struct Survey {
    finished: Option<Instant>,
    lists: Arc<Lists>,
}

impl<B: Backend> Reconciler<B> {
    pub(super) async fn keep_surveying(&self) {
        loop {
            self.survey(if self.phase() == Some(Phase::Gate) { AT_GATE } else { IDLE }).await;
            sleep(TICK).await;
        }
    }

    /// Brings the gate up to date, unless it is younger than `max_age` and about today's servers.
    pub(super) async fn survey(&self, max_age: Duration) -> Arc<Lists> {
        let mut survey = self.survey.lock().await;
        let Some(shown) = self.shown() else { return Arc::default() };
        let view = &shown.view;
        let stands = self.gate.lock().as_ref().is_some_and(|gate| {
            view.active() == Some(&gate.from) && gate.instances == view.instances(&gate.to)
        });
        if survey.finished.is_some_and(|at| at.elapsed() < max_age) && (stands || view.active().is_none()) {
            return survey.lists.clone();
        }
        let fetch = |server: &Server| {
            let (name, admin) = (server.name.clone(), server.admin);
            let call = Call::get("/v1/tunnels").token(self.token.as_ref());
            async move { Some((name, call.to::<TunnelList>(admin?, LIST_TIMEOUT).await.ok()?.tunnels)) }
        };
        let answering = view.world.servers.iter().filter(|server| view.answer(server).is_some());
        let lists: Lists =
            join_all(answering.map(fetch).collect::<Vec<_>>()).await.into_iter().flatten().collect();
        let wanted = shown.record.operation.as_ref().map(|operation| operation.to.as_str());
        *self.gate.lock() = view.active().and_then(|from| {
            let to = wanted.filter(|to| *to != from).or_else(|| view.other(from))?;
            Some(gate::evaluate(view, &lists, from, to))
        });
        *survey = Survey { finished: Some(Instant::now()), lists: Arc::new(lists) };
        survey.lists.clone()
    }

    pub(super) async fn keep_probing(&self) {
        loop {
            let needed = matches!(self.phase(), Some(Phase::Roll | Phase::Verify));
            let world = self.shown().filter(|_| needed).map(|shown| shown.view.world.clone());
            let Some((entrance, selector)) = world.and_then(|world| Some((world.entrance?, world.selector)))
            else {
                *self.probe.lock() = None;
                sleep(TICK).await;
                continue;
            };
            let colour = probe(entrance, PROBE_TIMEOUT).await.ok().map(|identity| identity.colour);
            {
                let mut last = self.probe.lock();
                let same = last.take().filter(|(then, probe)| *then == selector && probe.colour == colour);
                let streak = same.map_or(1, |(_, probe)| probe.streak.saturating_add(1));
                *last = Some((selector, Probe { colour, streak }));
            }
            sleep(PROBE_PAUSE).await;
        }
    }

    fn phase(&self) -> Option<Phase> {
        Some(self.shown()?.record.operation.as_ref()?.phase)
    }
}
