#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args, _: crate::cli::Context) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("`tealway dashboard` is not built yet")
}
