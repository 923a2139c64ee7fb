#[derive(Clone, Debug, clap::Args)]
pub struct AcmeSettings {
    /// Get and renew certificates from an ACME authority, under this contact address
    #[arg(long, value_name = "EMAIL")]
    pub acme: Option<String>,
    /// Where those certificates are kept; both colours must share it
    #[arg(long, value_name = "DIR")]
    pub acme_dir: Option<std::path::PathBuf>,
}

pub struct Acme;

impl Acme {
    pub fn new(common: &crate::settings::Common) -> anyhow::Result<Option<Self>> {
        anyhow::ensure!(common.acme.acme.is_none(), "--acme is not built yet");
        Ok(None)
    }

    /// Gets and renews certificates for as long as the server runs.
    pub async fn run(&self, _server: &std::sync::Arc<crate::state::Server>) {}

    /// Awaited before each TLS handshake, within the header timeout.
    pub async fn prepare(&self, _server: &std::sync::Arc<crate::state::Server>, _host: &str) {}

    pub fn certificate(&self, _host: &str) -> Option<std::sync::Arc<rustls::sign::CertifiedKey>> {
        None
    }

    /// The answer for `/.well-known/acme-challenge/TOKEN`. `None` passes the request on to the tunnel.
    pub async fn challenge(&self, _token: &str) -> Option<String> {
        None
    }

    pub fn statuses(&self) -> Vec<tealway_shared::status::CertificateStatus> {
        Vec::new()
    }
}
