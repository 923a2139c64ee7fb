//! The reconciler: gate, switch, upgrade, retire and failover, over Kubernetes or the local pair.
//!
//! [`gate`] and [`plan`] decide, as plain functions of state and time. [`Reconciler`] runs them against
//! a [`Backend`], and commands reach it through a [`client::Client`].

pub mod backend;
pub mod client;
mod driver;
pub mod gate;
pub mod kube;
pub mod pair;
pub mod plan;
pub mod record;
pub mod request;
pub mod status;
pub mod time;
pub mod view;

pub use self::backend::Backend;
pub use self::driver::Reconciler;
pub use self::plan::Policy;

#[cfg(test)]
mod tests;
