#[derive(Clone, Debug, clap::Args)]
pub struct PreevySettings {
    /// Speak Preevy's tunnel protocol, and name tunnels as Preevy does
    #[arg(long)]
    pub preevy: bool,
}
