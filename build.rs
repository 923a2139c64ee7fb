//! Finds the commit for `--version`: in git, or in what `cargo package` recorded.

use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-env-changed=TEALWAY_COMMIT");
    let commit = std::env::var("TEALWAY_COMMIT").ok().or_else(packaged).or_else(checked_out);
    let commit: String = commit.as_deref().unwrap_or("unknown").chars().take(12).collect();
    println!("cargo::rustc-env=TEALWAY_COMMIT={commit}");
}

fn packaged() -> Option<String> {
    let record = std::fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(record.split_once("\"sha1\"")?.1.split('"').nth(1)?.to_owned())
}

fn checked_out() -> Option<String> {
    let git = |arguments: &[&str]| {
        let output =
            Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
    };
    // A copy of the sources inside somebody else's repository must not take its commit.
    if !Path::new(".git").exists() {
        return None;
    }
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|log| Path::new(log).exists());
    log.inspect(|log| println!("cargo::rerun-if-changed={log}"));
    git(&["rev-parse", "HEAD"])
}
