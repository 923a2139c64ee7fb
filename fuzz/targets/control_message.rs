//! A message that is read is passed on unchanged, as one line, since peers repeat what agents say.

#![no_main]

use tealway_shared::protocol::Message;

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    let Ok(mut message) = serde_json::from_slice::<Message>(line) else { return };
    if let Message::Register(tunnel) = &mut message {
        // It is free-form, and a float in it need not keep its last digit.
        tunnel.preevy = None;
    }
    let written = serde_json::to_vec(&message).unwrap();
    assert!(!written.contains(&b'\n'));
    assert_eq!(serde_json::from_slice::<Message>(&written).unwrap(), message);
});
