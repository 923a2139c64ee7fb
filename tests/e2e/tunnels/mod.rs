//! Dual-homed tunnels, end to end.

mod admin;
mod bad_input;
mod discovery;
mod error_pages;
mod instruments;
mod keys;
mod links;
mod messages;
mod programs;
mod shutdown;
mod streams;
mod switching;
mod transport;
