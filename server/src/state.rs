//! What every part of a running server shares.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use tealway_shared::keys::{Fingerprint, KeySource, PrivateKey};
use tealway_shared::link::window::Budget;
use tealway_shared::lobby::Lobby;
use tealway_shared::names::{OwnerId, new_instance};
use tealway_shared::settings::default_state_dir;
use tokio::sync::watch;

use crate::drain::Life;
use crate::grants::AuthorizedKeys;
use crate::links::login::Logins;
use crate::links::peers::Peers;
use crate::links::stock::spool::Spools;
use crate::metrics::Metrics;
use crate::preevy::Preevy;
use crate::reload;
use crate::routes::Routes;
use crate::settings::Settings;
use crate::shards::Shards;
use crate::tally::{Gauge, Tally};
use crate::tls::Tls;

/// Visitors who may be in the middle of unusually large headers at once. This bounds their memory.
const MAX_LARGE_HEADS: usize = 512;

pub struct Server {
    pub settings: Settings,
    pub instance: String,
    pub started: Instant,
    /// The first is the default.
    pub host_keys: Vec<Arc<PrivateKey>>,
    pub authorized: watch::Sender<Arc<AuthorizedKeys>>,
    pub routes: Routes,
    pub life: Life,
    pub peers: Peers,
    pub tls: Tls,
    pub preevy: Option<Preevy>,
    pub metrics: Metrics,
    pub shards: Shards,

    pub logins: Logins,
    pub pending_visitors: Lobby,
    pub idle_visitors: Lobby,
    pub large_heads: Lobby,
    pub links: Tally<OwnerId>,
    pub stock_links: Gauge,
    pub tunnels: Tally<OwnerId>,
    pub waiting: Tally<String>,
    pub waiting_by_owner: Tally<String>,
    pub buffers: Arc<Budget>,
    pub spools: Spools,
    turn: AtomicUsize,
}

impl Server {
    /// Reads every file that the settings name, so that a mistake shows before any port is taken.
    pub fn new(settings: Settings) -> Result<Arc<Self>> {
        let (common, limits) = (&settings.common, &settings.common.limits);
        if common.authorized_keys.is_none() && !reload::admits_any_key(common) {
            bail!("--authorized-keys: nobody could publish; give a file of public keys, or --allow-any-key");
        }
        let authorized = reload::read_authorized_keys(common)?;
        let tls = Tls::new(&settings)?;
        let spools = Spools::new(limits)?;
        let host_keys = load_host_keys(&settings).context("--host-key")?;
        Ok(Arc::new(Self {
            instance: new_instance(),
            started: Instant::now(),
            authorized: watch::Sender::new(Arc::new(authorized)),
            routes: Routes::new(common.waits.tunnel_wait),
            life: Life::default(),
            peers: Peers::new(&settings),
            preevy: Preevy::new(&settings, &host_keys)?,
            metrics: Metrics::new(&settings.colour),
            logins: Logins::new(limits, &host_keys),
            pending_visitors: Lobby::new(limits.max_pending_visitors),
            idle_visitors: Lobby::new(limits.max_idle_visitors),
            shards: Shards::start(common.threads)?,
            large_heads: Lobby::new(MAX_LARGE_HEADS),
            links: Tally::default(),
            stock_links: Gauge::default(),
            tunnels: Tally::default(),
            waiting: Tally::default(),
            waiting_by_owner: Tally::default(),
            buffers: Budget::new(limits.max_buffer),
            turn: AtomicUsize::new(0),
            spools,
            tls,
            host_keys,
            settings,
        }))
    }

    pub fn fingerprints(&self) -> Vec<Fingerprint> {
        self.host_keys.iter().map(|key| Fingerprint::of(key.public_key())).collect()
    }

    pub fn is_ready(&self) -> bool {
        !self.life.is_draining() && self.peers.have_been_heard()
    }

    /// Whether visitors can reach this server over TLS. A supervisor shows that by what it advertises.
    pub fn has_tls(&self) -> bool {
        self.settings.https.is_some()
            || self.settings.handoff && self.settings.advertise.iter().any(|colour| colour.address.tls)
    }

    pub fn next_turn(&self) -> usize {
        self.turn.fetch_add(1, Relaxed)
    }
}

fn load_host_keys(settings: &Settings) -> Result<Vec<Arc<PrivateKey>>> {
    let sources = match settings.host_key.as_slice() {
        [] => vec![KeySource::File(default_state_dir().context("name a file")?.join("host_key"))],
        sources => sources.to_vec(),
    };
    // During a rotation a missing file is a mistake, and a made-up key would differ between colours.
    let load = if sources.len() == 1 { KeySource::load_or_create } else { KeySource::load };
    sources.iter().map(|source| load(source).map(Arc::new)).collect()
}
