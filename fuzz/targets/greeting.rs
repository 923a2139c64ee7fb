//! A greeting that is read means the same when it is written again.

#![no_main]

use tealway_shared::greeting::{Greeting, alpn_for, colour_of_alpn};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(mut greeting) = Greeting::parse(bytes) {
        greeting.key_hints.truncate(8);
        assert_eq!(Greeting::parse(greeting.line().as_bytes()), Some(greeting));
    }
    if let Some(colour) = colour_of_alpn(bytes) {
        assert!(alpn_for(&colour).eq_ignore_ascii_case(bytes));
    }
});
