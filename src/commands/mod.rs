//! One module for each command.

pub mod agent;
pub mod completions;
pub mod controller;
pub mod dashboard;
pub mod demo;
pub mod dns;
pub mod doctor;
pub mod init;
pub mod pair;
pub mod rollback;
pub mod server;
pub mod status;
pub mod switch;
pub mod upgrade;
