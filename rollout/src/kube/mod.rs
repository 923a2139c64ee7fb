//! The Kubernetes backend, and the way from a command to the controller.

mod backend;
mod cache;
mod cluster;
mod controller;
mod events;
pub mod labels;
mod lease;
mod pods;
mod records;
mod secret;
mod selector;
mod template;

pub use self::cluster::{Cluster, ClusterSettings, call};
pub use self::controller::{ControllerSettings, run_controller};
pub use self::records::{Records, Zone};
