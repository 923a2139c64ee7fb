//! Settings: each comes from a flag, else `TEALWAY_*`, else the `--config` file, else its default.
//!
//! The clap definitions are the only list of settings. The environment and the file are turned into
//! further arguments, so that all three sources are parsed, checked and documented alike.

mod file;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};

pub use self::values::{Secret, escape, parse_duration, parse_positive, parse_size, parse_timeout, unescape};
use crate::text::printable;

/// Looks up an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The folder for keys and state when no setting names one.
pub fn default_state_dir() -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("XDG_STATE_HOME")
        .or_else(|| variable("HOME").map(|home| home.join(".local/state")))
        .map(|base| base.join("tealway"))
        .ok_or_else(|| anyhow!("--state-dir: HOME is not set, so there is no default; name a folder"))
}

/// The variable for a setting: `public-url` is `TEALWAY_PUBLIC_URL`.
pub fn variable_for(setting: &str) -> String {
    format!("TEALWAY_{}", setting.to_ascii_uppercase().replace('-', "_"))
}

/// The name of a setting in files, and after `--` unless it is positional.
pub fn name_of(arg: &Arg) -> String {
    arg.get_long().map_or_else(|| arg.get_id().as_str().replace('_', "-"), str::to_owned)
}

/// Adds to `arguments` what the environment and the file give for settings that they leave out.
///
/// `borrowed` names, for a subcommand, the others whose files it may read: their keys are passed over.
pub fn complete(
    root: &Command,
    mut arguments: Vec<OsString>,
    environment: Environment,
    borrowed: fn(&str) -> &'static [&'static str],
) -> Result<Vec<OsString>> {
    let mut root = root.clone().ignore_errors(true);
    root.build();
    // Help, and mistakes on the command line, are for the real parse to report.
    let Ok(matches) = root.clone().try_get_matches_from(&arguments) else { return Ok(arguments) };
    let Some((name, given)) = matches.subcommand() else { return Ok(arguments) };
    let Some(command) = root.find_subcommand(name) else { return Ok(arguments) };

    let environment = |name: &str| environment(name).filter(|value| !value.trim().is_empty());
    let path = given.try_get_one::<PathBuf>("config").ok().flatten().cloned();
    let path = path.or_else(|| environment("TEALWAY_CONFIG").map(PathBuf::from));
    let lenders: Vec<&Command> =
        borrowed(name).iter().filter_map(|name| root.find_subcommand(name)).collect();
    let mut file = path.map(|path| file::read(&path, command, &lenders)).transpose()?.unwrap_or_default();

    let (mut flags, mut positionals) = (Vec::new(), Vec::new());
    for arg in command.get_arguments().filter(|arg| is_setting(arg) && !is_given(given, arg)) {
        let setting = name_of(arg);
        let variable = variable_for(&setting);
        let (source, values) = match (environment(&variable), file.remove(&setting)) {
            (Some(value), _) => (variable, split(arg, &value)),
            (None, Some(entry)) => entry,
            (None, None) => continue,
        };
        if values.len() > 1 && !matches!(arg.get_action(), ArgAction::Append) {
            bail!("{source}: it takes one value, not a list");
        }
        for value in values {
            let argument = argument(arg, &value).map_err(|cause| anyhow!("{source}: {cause}"))?;
            if arg.is_positional() { &mut positionals } else { &mut flags }.extend(argument);
        }
    }
    let end_of_flags = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    arguments.splice(end_of_flags..end_of_flags, flags);
    arguments.extend(positionals);
    Ok(arguments)
}

/// The flags that repeat, for another process, the settings of group `A` that were given at all.
/// Defaults are left out, so that an older or newer binary applies its own.
pub fn repeat<A: clap::Args>(matches: &ArgMatches) -> Vec<OsString> {
    let mut flags = Vec::new();
    for arg in A::augment_args(Command::new("")).get_arguments().filter(|arg| is_given(matches, arg)) {
        if is_switch(arg) {
            flags.push(format!("--{}", name_of(arg)).into());
            continue;
        }
        for value in matches.get_raw(arg.get_id().as_str()).into_iter().flatten() {
            let mut flag = OsString::from(format!("--{}=", name_of(arg)));
            flag.push(value);
            flags.push(flag);
        }
    }
    flags
}

fn is_setting(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Set | ArgAction::Append | ArgAction::SetTrue)
}

fn is_switch(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::SetTrue)
}

fn is_given(matches: &ArgMatches, arg: &Arg) -> bool {
    matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
}

/// A variable holds a list of flags' values with commas between, and of positional ones with spaces.
fn split(arg: &Arg, value: &str) -> Vec<String> {
    if !matches!(arg.get_action(), ArgAction::Append) || crate::keys::KeySource::is_key_text(value) {
        return vec![value.trim().to_owned()];
    }
    let items = value.split(|c: char| if arg.is_positional() { c.is_whitespace() } else { c == ',' });
    items.map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

/// The argument that gives `arg` this value. It is checked here, where its source is still known.
fn argument(arg: &Arg, value: &str) -> Result<Option<OsString>, String> {
    if is_switch(arg) {
        return match value.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(Some(format!("--{}", name_of(arg)).into())),
            "false" | "no" | "off" | "0" => Ok(None),
            _ => Err(format!("\"{}\" is neither true nor false; write one of them", printable(value))),
        };
    }
    let lone = Arg::new("value")
        .long("value")
        .value_parser(arg.get_value_parser().clone())
        .value_delimiter(arg.get_value_delimiter());
    match Command::new("").arg(lone).try_get_matches_from(["", &format!("--value={value}")]) {
        Ok(_) if arg.is_positional() => Ok(Some(value.into())),
        Ok(_) => Ok(Some(format!("--{}={value}", name_of(arg)).into())),
        Err(error) => {
            let choices: Vec<_> = arg.get_possible_values().iter().map(|v| v.get_name().to_owned()).collect();
            let cause = match std::error::Error::source(&error) {
                Some(cause) => cause.to_string(),
                None if choices.is_empty() => "give it a value".to_owned(),
                None => format!("use one of {}", choices.join(", ")),
            };
            Err(format!("\"{}\" will not do: {cause}", printable(value)))
        }
    }
}
