#[derive(Clone, Debug, clap::Args)]
pub struct AcmeSettings {
    /// Get and renew certificates from an ACME authority, under this contact address
    #[arg(long, value_name = "EMAIL")]
    pub acme: Option<String>,
    /// Where those certificates are kept; both colours must share it
    #[arg(long, value_name = "DIR")]
    pub acme_dir: Option<std::path::PathBuf>,
}
