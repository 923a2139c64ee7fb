//! A bound on connections that have not yet shown a purpose.
//!
//! When it is full the oldest gives way. Refusing the newest would let silent sockets lock everyone out.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub struct Lobby {
    capacity: usize,
    seats: Arc<Mutex<Seats>>,
}

#[derive(Default)]
struct Seats {
    next: u64,
    taken: BTreeMap<u64, CancellationToken>,
}

/// A place in a lobby, given up when dropped.
pub struct Seat {
    number: u64,
    evicted: CancellationToken,
    seats: Arc<Mutex<Seats>>,
}

impl Lobby {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, seats: Arc::default() }
    }

    /// Takes a seat. `evicted` is cancelled if it is needed for somebody newer.
    pub fn enter(&self, evicted: CancellationToken) -> Seat {
        let mut seats = self.seats.lock();
        if seats.taken.len() >= self.capacity {
            seats.evict();
        }
        let number = seats.next;
        seats.next += 1;
        seats.taken.insert(number, evicted.clone());
        Seat { number, evicted, seats: self.seats.clone() }
    }

    /// Evicts the older half, to free their descriptors, and returns how many that is.
    pub fn thin_out(&self) -> usize {
        let mut seats = self.seats.lock();
        let half = seats.taken.len() / 2;
        (0..half).for_each(|_| seats.evict());
        half
    }

    pub fn is_empty(&self) -> bool {
        self.seats.lock().taken.is_empty()
    }
}

impl Seats {
    fn evict(&mut self) {
        if let Some((_, oldest)) = self.taken.pop_first() {
            oldest.cancel();
        }
    }
}

impl Seat {
    pub fn evicted(&self) -> &CancellationToken {
        &self.evicted
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.lock().taken.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_who_still_waits_gives_way() {
        let lobby = Lobby::new(2);
        let tokens: [CancellationToken; 4] = Default::default();
        drop(lobby.enter(tokens[0].clone()));
        let _seats: Vec<_> = tokens[1..].iter().map(|token| lobby.enter(token.clone())).collect();
        assert_eq!(tokens.map(|token| token.is_cancelled()), [false, true, false, false]);
    }
}
