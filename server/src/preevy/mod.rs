#[derive(Clone, Debug, clap::Args)]
pub struct PreevySettings {
    /// Speak Preevy's tunnel protocol, and name tunnels as Preevy does
    #[arg(long)]
    pub preevy: bool,
}

use std::sync::Arc;

use http::request::Parts;
use tealway_shared::keys::{PrivateKey, PublicKey};
use tealway_shared::protocol::Tunnel;

use crate::edge::body::Body;
use crate::edge::errors::Failure;
use crate::routes::Binding;
use crate::settings::Settings;
use crate::state::Server;

/// The value that Preevy's own environment gives for a `TEALWAY_*` variable. Asked only under `--preevy`.
pub fn environment(_variable: &str) -> Option<String> {
    None
}

pub(crate) struct Preevy;

/// What `prepare` leaves for `finish`.
pub(crate) struct Rewrite;

impl Preevy {
    pub fn new(settings: &Settings, _host_keys: &[Arc<PrivateKey>]) -> anyhow::Result<Option<Self>> {
        anyhow::ensure!(!settings.common.preevy.preevy, "--preevy is not built yet");
        Ok(None)
    }

    /// The host label of a tunnel, from any kind of client.
    pub fn label(&self, name: &str, _key: &PublicKey) -> String {
        name.into()
    }

    /// The registration for a streamlocal forward. The caller sets its id and requirements.
    pub fn forward(&self, _socket_path: &str, _key: &PublicKey, _user: &str) -> Result<Tunnel, String> {
        Err("not built yet".into())
    }

    /// Standard output for an exec command, or `None` to refuse it. `forwards` are socket paths and URLs.
    pub fn exec(&self, _command: &str, _key: &PublicKey, _forwards: &[(String, String)]) -> Option<String> {
        None
    }

    /// Whether TLS with this SNI and no ALPN is SSH, without waiting for the client to speak.
    pub fn is_ssh_host(&self, _host: &str) -> bool {
        false
    }

    /// Sees each request before it is routed, and may change it, or answer it.
    pub fn intercept(
        &self,
        _server: &Server,
        _host: &mut String,
        _head: &mut Parts,
    ) -> Option<http::Response<Body>> {
        None
    }

    /// Judges a request for a binding that has `policy.owner_token`. `Ok(true)` strips `Authorization`.
    /// `Failure::Answered` carries a response of Preevy's own.
    pub fn admit(&self, _binding: &Binding, _host: &str, _head: &Parts) -> Result<bool, Failure> {
        Err(Failure::Forbidden)
    }

    /// Adjusts the head that goes to the chosen binding's origin.
    pub fn prepare(&self, _binding: &Binding, _head: &mut Parts) -> Option<Rewrite> {
        None
    }
}

impl Rewrite {
    pub fn finish(self, response: http::Response<Body>) -> http::Response<Body> {
        response
    }
}
