//! Tealway's tunnel server.

mod preevy;
pub mod settings;
mod tls;
