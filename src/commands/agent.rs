//! `tealway agent`

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, bail};
use tealway_agent::settings::Settings;
use tealway_agent::{Agent, Event, Reload};

use crate::cli::{Command, Context, Invocation};

const EXAMPLES: &str = "\
Examples:
  tealway agent --server t.example.com web=3000 api=127.0.0.1:8080
  tealway agent --server t.example.com web=3000,basic-auth=me:secret,host=origin
  tealway agent --server tls://t.example.com db=tcp://127.0.0.1:5432
  tealway agent --config agent.toml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
}

pub async fn run(args: Args, context: Context) -> Result<ExitCode> {
    let print = |event: Event| {
        if let Event::Url { name, url } = event {
            // Whoever read the URL may have closed the pipe since.
            let _ = writeln!(std::io::stdout(), "{name} {url}");
        }
    };
    let agent = Agent::new(args.settings, false, print).await?;
    agent.run(context.config.map(|file| Reload { file, load: Box::new(reload) })).await?;
    Ok(ExitCode::SUCCESS)
}

fn reload() -> Result<Settings> {
    match Invocation::load()?.command {
        Command::Agent(args) => Ok(args.settings),
        _ => bail!("the command has changed"),
    }
}
