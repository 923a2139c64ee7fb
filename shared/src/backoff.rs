//! Pauses between attempts.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(4);

/// The pause after this many failures in a row. `chance`, from 0 to 1, picks it from the upper three
/// quarters of a doubling range, so that clients which failed together do not return together.
pub fn pause(failures: u32, chance: f64) -> Duration {
    let ceiling = FIRST.saturating_mul(1 << failures.saturating_sub(1).min(16)).min(LONGEST);
    ceiling.mul_f64(0.25 + 0.75 * chance)
}
