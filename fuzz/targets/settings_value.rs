//! Every kind of value is refused, or is within the bounds that its users count on.

#![no_main]

use std::time::Instant;

use tealway_shared::settings::{escape, parse_positive, parse_size, parse_timeout, unescape};
use tealway_shared::{discovery, net, text};

libfuzzer_sys::fuzz_target!(|value: &str| {
    if let Ok(time) = parse_timeout(value) {
        assert!(!time.is_zero() && Instant::now().checked_add(time).is_some());
    }
    assert!(parse_size(value) != Ok(0) && parse_positive(value) != Ok(0));
    for address in [net::parse_listen(value), discovery::parse_dns_server(value)].into_iter().flatten() {
        assert_eq!(net::parse_listen(&address.to_string()), Ok(address));
    }
    if let Ok(network) = net::parse_network(value) {
        assert_eq!(net::parse_network(&network.to_string()), Ok(network));
    }
    assert_eq!(unescape(&escape(value)), [value]);
    assert!(!text::printable(value).contains(char::is_control));
});
