#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args, _: crate::cli::Context) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("`tealway doctor` is not built yet")
}
