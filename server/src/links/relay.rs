//! Serving a peer: telling it this server's tunnels, and carrying its visitors' streams to them.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use russh::Channel;
use russh::server::Msg;
use tealway_shared::link::mux::{Asked, answer_streams};
use tealway_shared::link::stream::{Connect, Refusal};
use tealway_shared::link::window::Buffers;
use tealway_shared::link::{PING_INTERVAL, control};
use tealway_shared::pipe::splice;
use tealway_shared::protocol::{Hello, Message, Served};
use tokio_util::sync::CancellationToken;

use super::login::Login;
use crate::state::Server;

pub(super) async fn serve(
    login: &Login,
    hello: &Hello,
    sender: control::Sender,
    receiver: control::Receiver,
    data: Channel<Msg>,
) {
    let server = &login.server;
    // Dialling back spares an older server the wait for DNS to show its successor.
    let back = hello.ssh_port.filter(|_| hello.instance != server.instance);
    let _caller = back.map(|port| server.peers.note_caller(SocketAddr::new(login.remote.ip(), port)));
    let buffers = Buffers::new(server.settings.common.limits.max_buffer, server.buffers.clone());
    let worn = CancellationToken::new();
    let streams = answer_streams(data, login.wire.clone(), buffers.clone(), |asked| {
        if asked.link_is_worn() {
            worn.cancel();
        }
        tokio::spawn(carry(server.clone(), asked));
    });
    tokio::select! {
        _ = streams => {}
        _ = login.wire.ended() => {}
        _ = converse(server, &sender, receiver, &buffers, &worn) => {}
    }
}

async fn converse(
    server: &Server,
    sender: &control::Sender,
    mut receiver: control::Receiver,
    buffers: &Buffers,
    worn: &CancellationToken,
) -> Result<()> {
    let _subscription = server.routes.subscribe(sender.clone());
    let mut heartbeat = tokio::time::interval(PING_INTERVAL);
    heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (mut leaving, mut parting) = (false, false);
    loop {
        tokio::select! {
            message = receiver.next() => match message? {
                Message::Ping => sender.send(&Message::Pong { spread_ms: 0 }),
                Message::Served(served) => {
                    if let Some(binding) = server.routes.direct_by_id(served.id) {
                        binding.link.report(Served { id: binding.tunnel.id, ..served });
                    }
                }
                _ => {}
            },
            _ = heartbeat.tick() => {
                buffers.refresh();
                sender.ping();
            }
            () = server.life.leaving.cancelled(), if !leaving => {
                leaving = true;
                sender.send(&Message::Redial { spread_ms: 0 });
            }
            _ = server.life.closing.run_until_cancelled(worn.cancelled()), if !parting => {
                parting = true;
                sender.send(&Message::Bye);
            }
        }
    }
}

/// The peer that has the visitor has applied the tunnel's policy.
async fn carry(server: Arc<Server>, asked: Asked) {
    let (_open, connect) = (server.life.streams.raise(), asked.connect);
    let opening = async {
        let binding =
            server.routes.direct_by_id(connect.tunnel).filter(|binding| !binding.link.wire.is_silent());
        let lease = binding.ok_or(Refusal::Gone)?.lease(server.settings.common.limits.max_link_streams)?;
        // The peer hears if this link falls silent, and knows whether it has another.
        let opened = lease.link.open(Connect { tunnel: lease.tunnel.id, ..connect }, || false).await?;
        Ok(((opened.pipe, lease), opened.accepted))
    };
    let Some((mut stream, (mut origin, _lease))) = asked.answer(opening).await else { return };
    server.metrics.relayed.inc();
    tokio::select! {
        _ = splice(&mut stream, &mut origin) => {}
        () = server.life.turn_to_be_shed() => {}
    }
}
