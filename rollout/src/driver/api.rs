//! The reconciler's admin port: status, tunnels, requests and metrics.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tealway_shared::admin::{self, Admin, Response};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::survey::ON_DEMAND;
use super::{Asked, Reconciler, Shown};
use crate::backend::{Backend, Selector, Server};
use crate::gate;
use crate::plan::Wish;
use crate::request::{Change, Reply, Request};
use crate::status::{ColourStatus, Listing, Progress, ServerRow, State, Status};
use crate::time::Time;
use crate::view::{Health, View};

/// A frozen server delays the gate, and the status is wanted most at just such times.
const SURVEY_WAIT: Duration = Duration::from_secs(1);
const NOT_RUNNING: &str = "this reconciler is starting, or is not the leader; try again";

impl<B: Backend> Reconciler<B> {
    /// The status as last seen, or `None` while the reconciler is not running.
    pub fn status(&self) -> Option<Status> {
        let shown = self.shown()?;
        let Shown { record, waiting, .. } = &*shown;
        let view = View { gate: self.gate.lock().clone(), ..shown.view.clone() };
        let colours = view.world.colours.iter().map(|colour| {
            let revision = colour.revision.clone().unwrap_or_default();
            ColourStatus {
                name: colour.name.clone(),
                revision: revision.id,
                version: revision.label,
                replicas: colour.replicas,
                working: view.working(&colour.name).count(),
                problem: view.problem(&colour.name),
            }
        });
        let mut servers: Vec<_> = view.world.servers.iter().collect();
        servers
            .sort_by_key(|s| (s.retired || s.terminating, &s.colour, std::cmp::Reverse(s.started), &s.name));
        Some(Status {
            now: Time::now(),
            version: tealway_shared::VERSION.to_owned(),
            active: view.active().map(str::to_owned),
            overlap_to: match &view.world.selector {
                Selector::Overlap { to } => Some(to.clone()),
                Selector::Cleared | Selector::Colour(_) => None,
            },
            colours: colours.collect(),
            servers: servers.into_iter().map(|server| row(&view, server)).collect(),
            gate: view.current_gate().cloned(),
            operation: record.operation.as_ref().map(|operation| Progress {
                id: operation.id,
                kind: operation.kind,
                from: operation.from.clone(),
                to: operation.to.clone(),
                version: operation.revision.as_ref().map(|revision| revision.label.clone()),
                phase: operation.phase,
                started: operation.started,
                waiting: waiting.clone(),
            }),
            outcomes: record.outcomes.clone(),
            previous: record.previous.as_ref().map(|revision| revision.label.clone()),
            events: self.events.lock().iter().cloned().collect(),
            problem: self.problem.lock().clone(),
        })
    }

    pub async fn tunnels(&self) -> Option<Listing> {
        let lists = self.survey(ON_DEMAND).await;
        Some(gate::listing(&self.shown()?.view, &lists))
    }

    pub async fn request(&self, Request { change, options }: Request) -> Result<Reply, String> {
        let inbox = self.inbox.lock().clone().ok_or(NOT_RUNNING)?;
        let wish = match change {
            Change::Switch { colour } => Wish::Switch { colour },
            Change::Upgrade { source, no_switch } => {
                let revision = self.backend.resolve(&source, options.dry_run).await;
                Wish::Upgrade { revision: revision.map_err(|error| format!("{error:#}"))?, no_switch }
            }
            Change::Rollback => Wish::Rollback,
            Change::Cancel { id } => Wish::Cancel { id },
        };
        if options.dry_run {
            self.survey(Duration::ZERO).await;
        }
        let (reply, answer) = oneshot::channel();
        inbox.try_send(Asked { wish, options, reply }).map_err(|_| "too many requests at once; try again")?;
        answer.await.map_err(|_| self.problem.lock().clone().unwrap_or(NOT_RUNNING.into()))?
    }
}

impl<B: Backend> Admin for Reconciler<B> {
    /// A reconciler that waits for its lease is ready too, or a rolling update of it would never end.
    fn ready(&self) -> bool {
        true
    }

    fn metrics(&self) -> String {
        let mut registry = Registry::with_prefix("tealway_rollout");
        let status = self.status();
        let mut gauge = |name: &str, help: &str, value: usize| {
            let gauge = Gauge::<i64>::default();
            gauge.set(value as i64);
            registry.register(name, help, gauge);
        };
        gauge("leader", "Whether this reconciler is the one that acts", status.is_some().into());
        if let Some(status) = &status {
            if let Some(gate) = &*self.gate.lock() {
                gauge("gate_open", "Whether the standby holds every tunnel", gate.open.into());
                gauge("missing_tunnels", "Tunnels that the gate waits for", gate.missing.count);
                gauge("single_homed_tunnels", "Tunnels that only relay covers", gate.single_homed.count);
            }
            let healthy = status.colours.iter().filter(|colour| colour.working > 0).count();
            gauge("healthy_colours", "Colours with a working server", healthy);
            let retired = status.servers.iter().filter(|server| server.state == State::Draining).count();
            gauge("retired_servers", "Retired servers that still carry streams", retired);
            gauge(
                "in_progress",
                "Whether a switch or upgrade is under way",
                status.operation.is_some().into(),
            );
            let failed = status.outcomes.last().is_some_and(|outcome| !outcome.succeeded);
            gauge("last_failed", "Whether the last switch or upgrade failed", failed.into());
            let active = Family::<[(&str, String); 1], Gauge>::default();
            for colour in &status.colours {
                let selected = status.active.as_ref() == Some(&colour.name);
                active.get_or_create(&[("colour", colour.name.clone())]).set(selected.into());
            }
            registry.register("active", "Whether the colour is selected", active);
        }
        registry.register("failovers", "Flips away from a dead colour", self.failovers.clone());
        registry.register("switches", "Planned flips, by command or by hand", self.switches.clone());
        admin::metrics_text(&registry)
    }

    async fn call(&self, method: &Method, path: &str, body: Bytes) -> Option<Response> {
        let answer = match (method.as_str(), path) {
            ("GET", "/v1/status") => {
                let _ = timeout(SURVEY_WAIT, self.survey(ON_DEMAND)).await;
                self.status().map(|status| admin::json(StatusCode::OK, &status))
            }
            ("GET", "/v1/tunnels") => self.tunnels().await.map(|list| admin::json(StatusCode::OK, &list)),
            ("POST", "/v1/requests") if self.shown().is_none() => None,
            ("POST", "/v1/requests") => Some(match serde_json::from_slice(&body) {
                Ok(request) => match self.request(request).await {
                    Ok(reply) => admin::json(StatusCode::OK, &reply),
                    Err(refusal) => admin::error(StatusCode::CONFLICT, refusal),
                },
                Err(error) => {
                    admin::error(StatusCode::BAD_REQUEST, format!("the request is not understood: {error}"))
                }
            }),
            _ => return None,
        };
        let why = || self.problem.lock().clone().unwrap_or(NOT_RUNNING.into());
        Some(answer.unwrap_or_else(|| admin::error(StatusCode::SERVICE_UNAVAILABLE, why())))
    }
}

fn row(view: &View, server: &Server) -> ServerRow {
    let contact = view.contact(server);
    let draining = contact.status.as_ref().is_some_and(|status| status.draining);
    let silence = match &contact.health {
        Health::Down { reason, .. } if contact.status.is_some() || server.ready => {
            Some(format!("it {reason}"))
        }
        Health::Unreadable(error) => Some(error.clone()),
        _ => None,
    };
    let state = if server.terminating || draining {
        State::Terminating
    } else if server.stopped || silence.is_some() || (server.problem.is_some() && !server.ready) {
        State::Down
    } else if server.retired {
        State::Draining
    } else if server.ready && contact.status.as_ref().is_some_and(|status| status.ready) {
        State::Ready
    } else {
        State::Starting
    };
    ServerRow {
        name: server.name.clone(),
        colour: server.colour.clone(),
        role: view.role(server),
        state,
        revision: server.revision.clone(),
        version: server.label.clone(),
        age_secs: view.now.since(server.started).as_secs(),
        pid: server.pid,
        admin: server.admin,
        problem: server.problem.clone().or(silence.filter(|_| state != State::Terminating)),
        report: contact.status.clone(),
    }
}
