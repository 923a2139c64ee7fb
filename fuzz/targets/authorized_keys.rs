//! No text spoils the line after it, and every complaint is one printable line.

#![no_main]

use tealway_server::AuthorizedKeys;

const NEXT: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOpKbGPinFIKvvVQexMuxfmVR3auvr57kkIe6mkURtIs";

libfuzzer_sys::fuzz_target!(|text: &str| {
    let base = "t.test".parse().unwrap();
    let (file, complaints) = AuthorizedKeys::parse(&format!("{text}\ncert-authority {NEXT}"), &base, false);
    assert!(file.might_admit(&NEXT.parse().unwrap()));
    assert!(!file.ports().contains(&0));
    for (line, complaint) in complaints {
        assert!(line <= text.split('\n').count() && !complaint.contains(char::is_control), "{complaint:?}");
    }
});
