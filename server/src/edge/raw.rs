//! Visitors of TCP and TLS passthrough tunnels.

use tealway_shared::link::stream::Connect;
use tealway_shared::pipe::{BoxPipe, splice};

use super::errors::Failure;
use super::{Addresses, access};
use crate::routes::Binding;
use crate::routes::search::Search;
use crate::state::Server;

pub(super) async fn serve(server: &Server, key: &str, visitor: BoxPipe, addresses: Addresses) {
    let mut visitor = ResetUnlessFinished(visitor, false);
    let outcome = tokio::select! {
        outcome = carry(server, key, &mut visitor.0, addresses) => outcome,
        () = server.life.turn_to_be_shed() => Err(Failure::AgentAway),
    };
    visitor.1 = outcome.is_ok();
    if server.settings.common.access_log {
        let error = outcome.as_ref().err().map(Failure::code);
        tracing::info!(visitor = %addresses.remote.ip(), tunnel = key, error, "connection");
    }
}

async fn carry(
    server: &Server,
    key: &str,
    visitor: &mut BoxPipe,
    addresses: Addresses,
) -> Result<(), Failure> {
    let _open = access::count_stream(server)?;
    server.metrics.tcp_connections.inc();
    let admits = |binding: &Binding| match binding.tunnel.kind.is_http() {
        true => Err(Failure::Misdirected),
        false => access::check_network(&binding.tunnel.policy, addresses.remote.ip()),
    };
    let mut search = Search::new(server, key);
    let mut lease = search.next(&admits).await?;
    access::check_rate(server, key, &lease)?;
    loop {
        let connect = Connect {
            tunnel: lease.tunnel.id,
            h2: false,
            addresses: Some((addresses.remote, addresses.local)),
        };
        match lease.link.open(connect, || search.has_better_link(&lease)).await {
            Ok(mut origin) => {
                lease.note_success();
                return splice(visitor, &mut origin.pipe).await.map_err(|_| Failure::OriginFailed);
            }
            Err(refusal) => search.refused(lease, refusal),
        }
        lease = search.next(&admits).await?;
    }
}

/// A refusal or a cut must not look like an origin that had nothing more to say.
struct ResetUnlessFinished(BoxPipe, bool);

impl Drop for ResetUnlessFinished {
    fn drop(&mut self) {
        if !self.1 {
            self.0.abort();
        }
    }
}
