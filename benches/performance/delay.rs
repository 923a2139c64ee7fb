//! A delay line: a TCP relay on loopback that stands for a long, and perhaps narrow, path.
//!
//! It loses nothing, and TCP's own congestion control does not see the delay. What it shows is the cost of
//! a tunnel's round trips, windows and queues. It runs on threads, whose sleeps are finer than tokio's.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use crate::process::free_address;

pub const ROUND_TRIP: Duration = Duration::from_millis(50);
/// What may wait at the narrow point: a round trip's worth, the usual size of a router's queue.
pub const QUEUE: Duration = ROUND_TRIP;
/// A narrow line's receive buffer, which is a queue too. Linux gives twice what is asked for.
pub const SOCKET_BUFFER: usize = 32 << 10;
/// Reads on their way, in each direction.
const IN_FLIGHT: usize = 4096;

/// Carries one connection to `server`, at any speed or at so many bits a second. Gives the address to dial.
pub fn line(server: SocketAddr, bits_a_second: Option<f64>) -> Result<SocketAddr> {
    let (address, listener) = (free_address()?, socket(bits_a_second)?);
    listener.set_reuse_address(true)?;
    listener.bind(&address.into())?;
    listener.listen(1)?;
    spawn(move || {
        let (near, _) = TcpListener::from(listener).accept()?;
        let far = socket(bits_a_second)?;
        far.connect(&server.into())?;
        carry(near.try_clone()?, far.try_clone()?.into(), bits_a_second);
        carry(far.into(), near, bits_a_second);
        io::Result::Ok(())
    });
    Ok(address)
}

fn socket(bits_a_second: Option<f64>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_tcp_nodelay(true)?;
    if bits_a_second.is_some() {
        socket.set_recv_buffer_size(SOCKET_BUFFER / 2)?;
        // Loopback's own segments would not fit in that buffer.
        socket.set_tcp_mss(1460)?;
    }
    Ok(socket)
}

fn carry(mut from: TcpStream, mut to: TcpStream, bits_a_second: Option<f64>) {
    let (send, receive) = sync_channel::<(Instant, Vec<u8>)>(IN_FLIGHT);
    spawn(move || {
        let mut buffer = vec![0; if bits_a_second.is_some() { 4 << 10 } else { 256 << 10 }];
        let mut busy_until = Instant::now();
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let crossing = bits_a_second.map_or(0.0, |rate| count as f64 * 8.0 / rate);
            busy_until = busy_until.max(Instant::now()) + Duration::from_secs_f64(crossing);
            if send.send((busy_until + ROUND_TRIP / 2, buffer[..count].to_vec())).is_err() {
                return;
            }
            sleep(busy_until.saturating_duration_since(Instant::now() + QUEUE));
        }
    });
    spawn(move || {
        for (due, bytes) in receive {
            sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Write)
    });
}
