//! The Kubernetes backend, and the way from a command to the controller.

use anyhow::{Result, bail};
use serde::de::DeserializeOwned;
use tealway_shared::admin::client::Call;

/// Which cluster a command works on.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct ClusterSettings {
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace that Tealway is installed in
    #[arg(long, short, value_name = "NAME")]
    pub namespace: Option<String>,
}

impl ClusterSettings {
    /// Whether any of these settings was given, which chooses a cluster over a local pair.
    pub fn is_given(&self) -> bool {
        self.context.is_some() || self.namespace.is_some()
    }
}

/// The leading controller of one installation.
pub struct Cluster {}

impl Cluster {
    pub async fn connect(_settings: &ClusterSettings) -> Result<Self> {
        bail!("this build cannot reach a cluster")
    }

    /// For people, such as `namespace tealway of context prod`.
    pub fn describe(&self) -> String {
        String::new()
    }

    /// Makes one call, with the token, to whichever controller leads now. The caller bounds the wait.
    pub async fn call<T: DeserializeOwned>(&self, _call: Call) -> Result<T> {
        bail!("this build cannot reach a cluster")
    }
}
