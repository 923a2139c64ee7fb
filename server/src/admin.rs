//! The server's admin port.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use tealway_shared::admin::{self, Admin, Response};
use tealway_shared::status::{Role, ServerStatus, SetRole, Shed, TunnelList, TunnelStatus};

use crate::routes::Binding;
use crate::state::Server;

const MAX_SHED: Duration = Duration::from_secs(86_400);

impl Admin for Server {
    fn ready(&self) -> bool {
        self.is_ready()
    }

    fn metrics(&self) -> String {
        self.metrics.text(self, &status(self))
    }

    async fn call(&self, method: &Method, path: &str, body: Bytes) -> Option<Response> {
        let done = match (method.as_str(), path) {
            ("GET", "/v1/status") => Ok(()),
            ("GET", "/v1/tunnels") => {
                let tunnels = self.routes.direct().iter().map(|binding| tunnel_status(binding)).collect();
                return Some(admin::json(StatusCode::OK, &TunnelList { tunnels }));
            }
            ("POST", "/v1/role") => {
                serde_json::from_slice(&body).map(|SetRole { role }| self.life.set_role(role))
            }
            ("POST", "/v1/shed") if self.life.role() != Role::Retired => {
                return Some(admin::error(StatusCode::CONFLICT, "only a retired server sheds its streams"));
            }
            ("POST", "/v1/shed") => serde_json::from_slice(&body)
                .map(|Shed { over_secs }| self.life.shed(Duration::from_secs(over_secs).min(MAX_SHED))),
            _ => return None,
        };
        Some(match done {
            Ok(()) => admin::json(StatusCode::OK, &status(self)),
            Err(error) => admin::error(StatusCode::BAD_REQUEST, error),
        })
    }
}

fn status(server: &Server) -> ServerStatus {
    let (life, common) = (&server.life, &server.settings.common);
    ServerStatus {
        instance: server.instance.clone(),
        colour: server.settings.colour.to_string(),
        version: tealway_shared::VERSION.into(),
        role: life.role(),
        ready: server.is_ready(),
        draining: life.is_draining(),
        uptime_secs: server.started.elapsed().as_secs(),
        agents: server.links.total(),
        tunnels: server.routes.direct_count(),
        peers: server.peers.instances(),
        open_streams: life.streams.get(),
        keep_alive_visitors: life.keep_alive_visitors.get(),
        empty: life.is_empty(),
        requests_total: server.metrics.requests_total(),
        errors_total: server.metrics.errors_total(),
        public_url: common.public_url.to_string(),
        host_keys: server.fingerprints().iter().map(ToString::to_string).collect(),
        grants_digest: server.authorized.borrow().digest.clone(),
        drain_timeout_secs: common.waits.drain_timeout.as_secs(),
        certificates: server.tls.statuses(),
    }
}

fn tunnel_status(binding: &Binding) -> TunnelStatus {
    let (link, state) = (&binding.link, binding.state());
    TunnelStatus {
        url: binding.names.url.clone(),
        name: tealway_shared::text::printable(&binding.tunnel.name),
        owner: binding.source.owner.clone(),
        agent: link.label.clone(),
        agent_instance: binding.source.agent.clone(),
        client: if link.is_stock() { "stock" } else { "agent" }.into(),
        age_secs: binding.offered.elapsed().as_secs(),
        silent: link.wire.is_silent(),
        single_homed: link.is_single_homed(),
        stepping_back: state.stepping_back,
        origin_down: state.down_ms.is_some(),
        open_streams: binding.load(),
    }
}
