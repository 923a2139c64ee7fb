//! SSH keys: reading, making and naming them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use anyhow::{Context, Result, anyhow, bail};
use russh::keys::ssh_key::LineEnding;
use russh::keys::{Algorithm, HashAlg};
pub use russh::keys::{Certificate, PrivateKey, PublicKey};
use serde::{Deserialize, Serialize};

use crate::names::OwnerId;
use crate::text;

/// A key's SHA-256 fingerprint, as `ssh-keygen -l` prints it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Fingerprint(String);

impl Fingerprint {
    pub fn of(key: &PublicKey) -> Self {
        Self(key.fingerprint(HashAlg::Sha256).to_string())
    }

    /// Enough of it to pick one of a server's few keys.
    pub fn hint(&self) -> &str {
        self.0.get(7..15).unwrap_or_default()
    }
}

impl FromStr for Fingerprint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().trim_end_matches('=').parse::<russh::keys::ssh_key::Fingerprint>() {
            Ok(fingerprint) if fingerprint.is_sha256() => Ok(Self(fingerprint.to_string())),
            _ => Err("it is not a fingerprint; use the SHA256:… that the server logs at its start".into()),
        }
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A private key as a setting gives it: a path, or, from the environment, the key's own text.
#[derive(Clone, PartialEq, Eq)]
pub enum KeySource {
    File(PathBuf),
    Text(String),
}

impl KeySource {
    pub fn is_key_text(value: &str) -> bool {
        value.contains("PRIVATE KEY-----")
    }

    pub fn load(&self) -> Result<PrivateKey> {
        match self {
            Self::File(path) => load(path),
            Self::Text(text) => parse(text),
        }
    }

    /// Makes the key if its file does not exist.
    pub fn load_or_create(&self) -> Result<PrivateKey> {
        match self {
            Self::File(path) => load_or_create(path),
            Self::Text(text) => parse(text),
        }
    }
}

impl FromStr for KeySource {
    type Err = std::convert::Infallible;

    fn from_str(value: &str) -> Result<Self, Self::Err> {
        Ok(if Self::is_key_text(value) { Self::Text(value.into()) } else { Self::File(value.into()) })
    }
}

impl fmt::Debug for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.fmt(f),
            Self::Text(_) => f.write_str("(key text)"),
        }
    }
}

pub fn load(path: &Path) -> Result<PrivateKey> {
    let text = text::read(path).map_err(|error| unreadable(path, &error))?;
    parse(&text).with_context(|| path.display().to_string())
}

/// Reads a key, or makes one. Of several processes that start at once, all end up with the same.
pub fn load_or_create(path: &Path) -> Result<PrivateKey> {
    if path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        match text::create_private(path, to_text(&generate()?)?.as_bytes()) {
            Ok(()) => tracing::info!(path = %path.display(), "made a new key"),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => {
                bail!("cannot write {}: {error}; choose a folder that you can write", path.display())
            }
        }
    }
    load(path)
}

/// Reads an OpenSSH or PEM private key, however it was indented, pasted or escaped.
pub fn parse(text: &str) -> Result<PrivateKey> {
    let text = text::decode(text.as_bytes()).replace("\\n", "\n");
    let Some(armour) = text.find("-----BEGIN").and_then(|start| text.get(start..)) else {
        if text.split_whitespace().any(|word| word.starts_with("ssh-") || word.starts_with("ecdsa-")) {
            bail!("this is a public key; give the private one, the file without .pub");
        }
        bail!("this is not a private key; make one with `ssh-keygen -t ed25519`");
    };
    let mut parts = armour.split("-----").skip(1);
    let (Some(begin), Some(body), Some(end)) = (parts.next(), parts.next(), parts.next()) else {
        bail!("the key is cut short; copy it again, with its END line");
    };
    let lines: Vec<&str> = body.split_whitespace().collect();
    let pem = format!("-----{begin}-----\n{}\n-----{end}-----\n", lines.join("\n"));
    let locked = russh::keys::ssh_key::PrivateKey::from_openssh(&pem).is_ok_and(|key| key.is_encrypted());
    if locked || pem.contains("ENCRYPTED") {
        bail!("the key has a passphrase; use a key without one, or remove it with `ssh-keygen -p`");
    }
    russh::keys::decode_secret_key(&pem, None)
        .map_err(|error| anyhow!("the key is damaged ({error}); copy it again, or make a new one"))
}

pub fn generate() -> Result<PrivateKey> {
    Ok(PrivateKey::random(&mut russh::keys::key::safe_rng(), Algorithm::Ed25519)?)
}

/// The key in OpenSSH's file format.
pub fn to_text(key: &PrivateKey) -> Result<String> {
    Ok(key.to_openssh(LineEnding::LF)?.to_string())
}

/// The key's SSH wire form.
pub fn blob(key: &PublicKey) -> Vec<u8> {
    key.to_bytes().unwrap_or_default()
}

/// The key's line for `authorized_keys`.
pub fn authorized_line(key: &PublicKey) -> String {
    format!("{} {}", key.algorithm(), data_encoding::BASE64.encode(&blob(key)))
}

pub fn owner_of(key: &PublicKey) -> OwnerId {
    OwnerId::derive(&blob(key))
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut digest = [0; 32];
    digest.copy_from_slice(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref());
    digest
}

/// The error for a file that a setting names, with its mend.
pub fn unreadable(path: &Path, error: &io::Error) -> anyhow::Error {
    let mend = match error.kind() {
        ErrorKind::NotFound => "check the path, or create the file",
        ErrorKind::PermissionDenied => "let this user read it",
        _ => "give the path of a readable file",
    };
    anyhow!("cannot read {}: {error}; {mend}", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_survives_editors_and_environment_variables() {
        let key = generate().unwrap();
        let text = to_text(&key).unwrap();
        for variant in [
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
            format!("# the agent's key\n\n{}", text.replace('\n', "  \n    ")),
            text.replace('\n', "\\n"),
            text.replace('\n', " "),
            text.trim_end().to_owned(),
        ] {
            assert_eq!(parse(&variant).unwrap().public_key(), key.public_key());
        }
    }

    #[test]
    fn the_wrong_file_is_named_for_what_it_is() {
        let key = generate().unwrap();
        let fault = |text: &str| parse(text).unwrap_err().to_string();
        assert!(fault(&authorized_line(key.public_key())).contains("public key"));
        assert!(fault(&to_text(&key).unwrap()[..100]).contains("cut short"));
    }
}
