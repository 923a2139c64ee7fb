//! Moving a client that cannot redial: its link is closed at a quiet moment, and its supervisor reconnects.
//! Requests that arrive in between wait, as for any tunnel that has just gone.

use std::time::{Duration, Instant};

use tealway_shared::protocol::TunnelState;

use super::Client;

/// A stream that has been open this long is taken for a long-lived one, for which no request is held.
const LONG_LIVED: Duration = Duration::from_secs(5);
const SPREAD_PER_LINK: Duration = Duration::from_millis(20);
/// Within the time that a draining server gives its clients.
const LONGEST_SPREAD: Duration = Duration::from_secs(6);
const POLL: Duration = Duration::from_millis(100);

/// Resolves when the link should be closed, with the reason to give.
pub(super) async fn when_due(client: &Client) -> &'static str {
    let (server, channels) = (&client.server, &client.channels);
    let _counted = server.stock_links.raise();
    server.life.leaving.run_until_cancelled(channels.worn.cancelled()).await;
    let links = u32::try_from(server.stock_links.get()).unwrap_or(u32::MAX);
    tokio::time::sleep(SPREAD_PER_LINK.saturating_mul(links).min(LONGEST_SPREAD).mul_f64(fastrand::f64()))
        .await;

    // This ends pooling here and on peers, so that every stream which remains is in use.
    if let Some(desk) = &mut *client.desk.lock() {
        desk.stepping_back = true;
        for &id in desk.entries.keys() {
            desk.publisher.set_state(id, TunnelState { stepping_back: true, ..TunnelState::default() });
        }
    }
    // At least half of a held request's wait is left for the reconnection.
    let long_lived = LONG_LIVED.min(server.settings.common.waits.tunnel_wait / 2);
    loop {
        tokio::time::sleep(POLL).await;
        // With no other server to reach, the client is better off here until the end.
        let has_somewhere_to_go = server.peers.any_staying() || !server.life.leaving.is_cancelled();
        if !has_somewhere_to_go || has_stream_older(client, long_lived) {
            continue;
        }
        if quieten(client, long_lived).await {
            return "this server is handing its clients over; connect again";
        }
        client.desk.lock().iter_mut().for_each(|desk| drop(desk.publisher.review()));
    }
}

/// Holds new requests until the running ones have ended. Returns false if one turns out to be long-lived.
async fn quieten(client: &Client, long_lived: Duration) -> bool {
    let began = Instant::now();
    loop {
        // Each time, because a new forward or a change of grants puts tunnels back.
        client.desk.lock().iter_mut().for_each(|desk| desk.publisher.suspend());
        if client.link.load() == 0 {
            return true;
        }
        if began.elapsed() > long_lived || has_stream_older(client, long_lived) {
            return false;
        }
        tokio::time::sleep(POLL / 5).await;
    }
}

fn has_stream_older(client: &Client, limit: Duration) -> bool {
    client.channels.oldest_stream().is_some_and(|age| age > limit)
}
