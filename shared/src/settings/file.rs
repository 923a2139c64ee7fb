//! The settings file: TOML or YAML, with one key for each flag.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, Command};
use config::{FileFormat, Format, Map, Value, ValueKind};

use super::{escape, is_setting, name_of};
use crate::keys::{KeySource, unreadable};
use crate::text::{self, printable};

/// For each setting in the file: where it stands, for messages, and its values.
pub(super) type Entries = HashMap<String, (String, Vec<String>)>;

pub(super) fn read(path: &Path, command: &Command, lenders: &[&Command]) -> Result<Entries> {
    let text = text::read(path).map_err(|error| unreadable(path, &error)).context("--config")?;
    let mut entries = Entries::new();
    for (key, value) in parse(path, &text)? {
        let source = format!("{}: {}", path.display(), printable(&key));
        let setting = key.to_ascii_lowercase().replace('_', "-");
        let Some(arg) = find(command, &setting) else {
            if lenders.iter().any(|lender| find(lender, &setting).is_some()) {
                continue;
            }
            bail!(
                "{source}: `tealway {}` has no such setting; {}",
                command.get_name(),
                mend(command, &setting)
            );
        };
        let mut values = flatten(arg, value).map_err(|cause| anyhow!("{source}: {cause}"))?;
        if arg.get_value_names().is_some_and(|names| names.iter().any(|name| name == "FILE" || name == "DIR"))
        {
            values.iter_mut().for_each(|value| *value = beside(path, value));
        }
        if entries.insert(name_of(arg), (source.clone(), values)).is_some() {
            bail!("{source}: it is set twice; remove one");
        }
    }
    Ok(entries)
}

fn parse(path: &Path, text: &str) -> Result<Map<String, Value>> {
    let extension = path.extension().map(|extension| extension.to_string_lossy().to_ascii_lowercase());
    let (toml, yaml) = (|| FileFormat::Toml.parse(None, text), || FileFormat::Yaml.parse(None, text));
    let parsed = match extension.as_deref() {
        Some("toml") => toml(),
        Some("yaml" | "yml" | "json") => yaml(),
        _ => toml().or_else(|error| yaml().map_err(|_| error)),
    };
    parsed.map_err(|error| {
        // TOML's message quotes the line, which may hold a secret.
        let error = error.to_string();
        let quoted =
            |line: &&str| line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|');
        let cause: Vec<&str> = error.lines().filter(|line| !quoted(line)).collect();
        anyhow!("--config: {}: {}; correct the syntax there", path.display(), printable(&cause.join(": ")))
    })
}

fn find<'a>(command: &'a Command, setting: &str) -> Option<&'a Arg> {
    command.get_arguments().filter(|arg| is_setting(arg)).find(|arg| {
        name_of(arg) == setting || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&setting))
    })
}

fn mend(command: &Command, setting: &str) -> String {
    let likeness = |name: &String| strsim::jaro_winkler(name, setting);
    let nearest = command.get_arguments().map(name_of).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|name| likeness(name) > 0.8) {
        Some(name) => format!("did you mean {name}?"),
        None => format!("remove it, or see `tealway {} --help`", command.get_name()),
    }
}

/// A table becomes `NAME=VALUE` items, as on the command line; a table within it is a tunnel's options.
fn flatten(arg: &Arg, value: Value) -> Result<Vec<String>, String> {
    let ValueKind::Table(table) = value.kind else { return scalars(value) };
    let mut items = Vec::new();
    for (name, value) in table {
        let ValueKind::Table(mut options) = value.kind else {
            items.extend(scalars(value)?.iter().map(|value| format!("{name}={value}")));
            continue;
        };
        if !arg.is_positional() {
            return Err("it takes a value, not a table".into());
        }
        let origin = options.shift_remove("origin").map(scalars).transpose()?.unwrap_or_default();
        let [origin] = origin.as_slice() else {
            return Err(format!(
                "{} needs one origin; add, say, origin = \"127.0.0.1:3000\"",
                printable(&name)
            ));
        };
        let mut item = format!("{name}={}", escape(origin));
        for (option, value) in options {
            let values = scalars(value)?;
            // Dropping an empty `basic-auth` in silence would publish the tunnel unprotected.
            if values.is_empty() {
                return Err(format!("{} is empty; give it a value, or remove it", printable(&option)));
            }
            for value in values {
                item += &format!(",{}={}", option.replace('_', "-"), escape(&value));
            }
        }
        items.push(item);
    }
    Ok(items)
}

fn scalars(value: Value) -> Result<Vec<String>, String> {
    let items = match value.kind {
        ValueKind::Nil => Vec::new(),
        ValueKind::Array(items) => items,
        _ => vec![value],
    };
    let text = |item: Value| item.into_string().map_err(|_| "write text or a number here".to_owned());
    items.into_iter().map(text).collect()
}

/// A relative path means the same wherever the command is run.
fn beside(file: &Path, value: &str) -> String {
    if value.is_empty() || KeySource::is_key_text(value) {
        return value.to_owned();
    }
    let path = match (value.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => file.with_file_name(value),
    };
    path.to_string_lossy().into_owned()
}
