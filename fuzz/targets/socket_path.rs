//! The socket path in which a Preevy client puts a tunnel's options.

#![no_main]

use tealway_server::preevy::socket_path::SocketPath;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Err(error) = text.parse::<SocketPath>() {
        assert!(!error.contains(char::is_control), "{error:?}");
    }
});
