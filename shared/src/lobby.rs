//! A bound on connections that have not yet shown a purpose.
//!
//! When it is full the oldest gives way. Refusing the newest would let silent sockets lock everyone out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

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
    /// By when each may be evicted.
    taken: BTreeMap<(Instant, u64), CancellationToken>,
}

/// A place in a lobby, given up when dropped.
pub struct Seat {
    number: (Instant, u64),
    evicted: CancellationToken,
    seats: Arc<Mutex<Seats>>,
}

impl Lobby {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, seats: Arc::default() }
    }

    /// Takes a seat. `evicted` is cancelled if it is needed for somebody newer.
    pub fn enter(&self, evicted: CancellationToken) -> Seat {
        self.enter_with_grace(evicted, Duration::ZERO)
    }

    /// Takes a seat that is safe for `grace`, or is turned away if all the others are. A crowd whose work is
    /// under way would otherwise evict each other in a ring, and none would finish.
    pub fn enter_with_grace(&self, evicted: CancellationToken, grace: Duration) -> Seat {
        let mut seats = self.seats.lock();
        let now = Instant::now();
        let number = (now + grace, seats.next);
        seats.next += 1;
        if seats.taken.len() >= self.capacity
            && seats.taken.keys().next().is_some_and(|(safe, _)| *safe <= now)
        {
            seats.evict();
        }
        if seats.taken.len() < self.capacity {
            seats.taken.insert(number, evicted.clone());
        } else {
            evicted.cancel();
        }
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

    #[test]
    fn work_under_way_is_spared_and_the_newcomer_turned_away() {
        let lobby = Lobby::new(2);
        let tokens: [CancellationToken; 4] = Default::default();
        let graces = [60, 0, 60, 60].map(Duration::from_secs);
        let _seats: Vec<_> =
            tokens.iter().zip(graces).map(|(t, grace)| lobby.enter_with_grace(t.clone(), grace)).collect();
        assert_eq!(tokens.map(|token| token.is_cancelled()), [false, true, false, true]);
    }
}
