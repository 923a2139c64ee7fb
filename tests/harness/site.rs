//! What one installation shares: DNS, a host key, `authorized_keys`, and a key that it admits.

use std::io::Write;
use std::path::{Path, PathBuf};

use tealway_shared::keys::{self, Fingerprint, PrivateKey};
use tempfile::TempDir;

use super::{AgentBuilder, Dns, ServerBuilder};

/// The domain of the public URL.
pub const DOMAIN: &str = "t.test";
/// What agents are given as `--server`.
pub const SERVERS: &str = "servers.test";
/// The SRV name that agents then follow.
pub const SRV: &str = "_tealway._tcp.servers.test";

pub struct Site {
    pub dns: Dns,
    pub host_key: Key,
    /// The agents' key, unless they are given another.
    pub key: Key,
    pub authorized_keys: PathBuf,
    directory: TempDir,
}

impl Site {
    pub async fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let site = Self {
            dns: Dns::start().await,
            host_key: Key::create(directory.path().join("host_key")),
            key: Key::create(directory.path().join("agent_key")),
            authorized_keys: directory.path().join("authorized_keys"),
            directory,
        };
        site.grant("");
        site
    }

    pub fn server(&self, colour: &str) -> ServerBuilder<'_> {
        ServerBuilder::new(self, colour)
    }

    pub fn agent(&self) -> AgentBuilder<'_> {
        AgentBuilder::new(self)
    }

    /// The public host of a tunnel that belongs to the site's key.
    pub fn host(&self, tunnel: &str) -> String {
        self.key.host(tunnel)
    }

    /// Makes a key, which is not yet authorized.
    pub fn new_key(&self, name: &str) -> Key {
        Key::create(self.path(name))
    }

    /// Adds a line to `authorized_keys`. The options may be empty.
    pub fn authorize(&self, key: &Key, options: &str) {
        let lines = std::fs::read_to_string(&self.authorized_keys).unwrap();
        self.write("authorized_keys", lines + format!("{options} {}\n", key.line()).trim_start());
    }

    /// Makes `authorized_keys` hold only the site's key, with these options.
    pub fn grant(&self, options: &str) {
        self.write("authorized_keys", format!("{options} {}\n", self.key.line()).trim_start());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Writes a file in one step, so that no reload sees half of it.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        write(&self.path(name), contents.as_ref());
        self.path(name)
    }
}

#[derive(Clone)]
pub struct Key {
    pub path: PathBuf,
    pub private: PrivateKey,
}

impl Key {
    pub fn create(path: PathBuf) -> Self {
        let key = Self { path, private: keys::generate().unwrap() };
        write(&key.path, key.text().as_bytes());
        key
    }

    pub fn text(&self) -> String {
        keys::to_text(&self.private).unwrap()
    }

    /// Its line for `authorized_keys`.
    pub fn line(&self) -> String {
        keys::authorized_line(self.private.public_key())
    }

    pub fn fingerprint(&self) -> String {
        Fingerprint::of(self.private.public_key()).to_string()
    }

    /// The owner's id, worked out here so that the product's own sum is checked.
    pub fn id(&self) -> String {
        let digest = keys::sha256(&self.private.public_key().to_bytes().unwrap());
        data_encoding::BASE32.encode(&digest)[..16].to_lowercase()
    }

    pub fn host(&self, tunnel: &str) -> String {
        format!("{tunnel}-{}.{DOMAIN}", self.id())
    }
}

fn write(path: &Path, contents: &[u8]) {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap()).unwrap();
    file.write_all(contents).unwrap();
    file.persist(path).unwrap();
}
