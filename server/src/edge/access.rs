//! Who may visit a tunnel, and how often.

use std::net::IpAddr;
use std::time::Instant;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use parking_lot::Mutex;
use subtle::{Choice, ConstantTimeEq};
use tealway_shared::protocol::{Policy, digest};

use super::errors::Failure;
use crate::routes::Binding;
use crate::state::Server;
use crate::tally::Raised;

/// Counts a request or a connection among the server's streams.
pub fn count_stream(server: &Server) -> Result<Raised, Failure> {
    let counted = server.life.streams.raise();
    if server.life.streams.get() > server.settings.common.limits.max_streams {
        Err(Failure::Overloaded)
    } else {
        Ok(counted)
    }
}

pub fn check_network(policy: &Policy, visitor: IpAddr) -> Result<(), Failure> {
    let allowed = policy.allow.is_empty() || policy.allow.iter().any(|network| network.contains(&visitor));
    if allowed { Ok(()) } else { Err(Failure::Forbidden) }
}

/// Any one credential will do. Returns whether `Authorization` was ours, and so must not reach the origin.
pub fn check_credentials(policy: &Policy, headers: &HeaderMap) -> Result<bool, Failure> {
    if policy.basic.is_empty() && policy.bearer.is_empty() {
        return Ok(false);
    }
    let is_valid = |value: &str| {
        let (scheme, credential) = value.split_once(' ')?;
        let (known, given) = match scheme.to_ascii_lowercase().as_str() {
            "basic" => {
                (&policy.basic, digest(&data_encoding::BASE64.decode(credential.trim().as_bytes()).ok()?))
            }
            "bearer" => (&policy.bearer, digest(credential.trim().as_bytes())),
            _ => return None,
        };
        Some(
            known
                .iter()
                .fold(Choice::from(0), |found, known| found | known.as_bytes().ct_eq(given.as_bytes()))
                .into(),
        )
    };
    match headers.get(AUTHORIZATION).and_then(|value| is_valid(value.to_str().ok()?)) {
        Some(true) => Ok(true),
        _ => Err(Failure::Unauthorized { basic: !policy.basic.is_empty() }),
    }
}

/// Takes one request from the tunnel's allowance, which its replicas share.
pub fn check_rate(server: &Server, key: &str, binding: &Binding) -> Result<(), Failure> {
    let own = binding.tunnel.policy.rate.map(|rate| rate as usize);
    let Some(rate) = own.into_iter().chain(server.settings.common.limits.max_request_rate).min() else {
        return Ok(());
    };
    let route = server.routes.get(key);
    let oldest = route.as_ref().and_then(|route| route.bindings.first()).map_or(binding, |oldest| oldest);
    if oldest.bucket.take(rate as f64, Instant::now()) { Ok(()) } else { Err(Failure::RateLimited) }
}

/// A token bucket that holds one second's worth.
#[derive(Default)]
pub struct Bucket(Mutex<Option<(f64, Instant)>>);

impl Bucket {
    fn take(&self, rate: f64, now: Instant) -> bool {
        let mut state = self.0.lock();
        let tokens = state
            .map_or(rate, |(left, then)| (left + rate * now.duration_since(then).as_secs_f64()).min(rate));
        let granted = tokens >= 1.0;
        *state = Some((tokens - f64::from(u8::from(granted)), now));
        granted
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_bucket_allows_a_burst_and_then_its_rate() {
        let (bucket, start) = (Bucket::default(), Instant::now());
        let granted_at =
            |millis| (0..100).filter(|_| bucket.take(10.0, start + Duration::from_millis(millis))).count();
        assert_eq!([0, 500, 60_000].map(granted_at), [10, 5, 10]);
    }
}
