//! A name or a URL that is accepted means the same when it is written back.

#![no_main]

use tealway_shared::address::{Advertised, ServerName};
use tealway_shared::names::{Domain, PublicUrl};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(name) = text.parse::<ServerName>() {
        assert_eq!(name.to_string().parse(), Ok(name));
    }
    if let Ok(advertised) = text.parse::<Advertised>() {
        assert_eq!(String::from(advertised.clone()).parse(), Ok(advertised));
    }
    if let Ok(url) = text.parse::<PublicUrl>() {
        assert_eq!(url.to_string().parse(), Ok(url));
    }
    // ACME names files after these.
    if let Ok(domain) = text.parse::<Domain>() {
        assert!(!domain.as_str().contains('/') && !domain.as_str().starts_with('.'));
    }
});
