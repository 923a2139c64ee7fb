//! Keys, fingerprints and certificates, as they come from files and the environment.

#![no_main]

use tealway_shared::keys::{self, Fingerprint};
use tealway_shared::{text, tls};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = text::decode(bytes);
    if let Ok(key) = keys::parse(&text) {
        let again = keys::parse(&keys::to_text(&key).unwrap()).unwrap();
        assert_eq!(keys::owner_of(again.public_key()), keys::owner_of(key.public_key()));
    }
    if let Ok(fingerprint) = text.parse::<Fingerprint>() {
        assert_eq!(fingerprint.hint().len(), 8);
        assert_eq!(fingerprint.to_string().parse(), Ok(fingerprint));
    }
    assert!(!tls::parse_certificates(&text).is_ok_and(|certificates| certificates.is_empty()));
});
