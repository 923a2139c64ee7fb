//! `--preevy`. The tests in `contract` drive the library that Preevy itself uses; the rest need only Rust.

mod client;
mod contract;
mod names;
mod private;
mod settings;

use self::client::Client;
use crate::harness::*;

/// A server that admits the site's key.
fn server<'a>(site: &'a Site, colour: &str) -> ServerBuilder<'a> {
    site.server(colour).args(["--preevy"])
}
