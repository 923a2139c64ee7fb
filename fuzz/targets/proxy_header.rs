//! A verdict on a PROXY header comes within a bound, and no later byte changes it.

#![no_main]

use tealway_server::parse_proxy_header as parse;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (verdict, incomplete) = (parse(bytes), parse(b""));
    assert!(verdict != incomplete || bytes.len() < 4096);
    for length in 0..bytes.len().min(256) {
        let earlier = parse(&bytes[..length]);
        assert!(earlier == incomplete || earlier == verdict, "{earlier:?} became {verdict:?}");
    }
});
