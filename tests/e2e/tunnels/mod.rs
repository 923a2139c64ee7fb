//! Dual-homed tunnels, end to end.

mod instruments;
