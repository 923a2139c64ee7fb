//! Tealway's agent.

pub mod settings;
