//! Certificates from an ACME authority, for the public domain and for names that owners have registered.
//!
//! The name in a tunnel's URL is ordered when the tunnel appears, and its other names when a visitor first
//! asks for them. Servers that share a folder take turns, and each serves what the others have got.

mod ledger;
mod order;
mod settings;
mod store;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::{Mutex, RwLock};
use rustls::sign::CertifiedKey;
use tealway_shared::settings::default_state_dir;
use tealway_shared::status::CertificateStatus;
use tealway_shared::{keys, text};
use tokio::sync::{Notify, Semaphore};

use self::ledger::{Ledger, Verdict};
pub use self::settings::AcmeSettings;
use self::store::{Shelf, Store};
use super::certificate::{Certificate, now};
use crate::settings::Common;
use crate::state::Server;

const LEDGER: &str = "ledger";
const TICK: Duration = Duration::from_secs(1);
/// How often the folder is read for what other servers have got, and so the longest rest for a name.
const RESCAN: Duration = Duration::from_secs(60);
const ORDER_TIMEOUT: Duration = Duration::from_secs(180);
const MAX_ORDERS: usize = 4;
/// Names that are looked at together. Most need only a file read.
const MAX_LOOKS: usize = 32;
const MAX_STATUSES: usize = 20;
/// A certificate that nobody has needed for this long after its end is deleted.
const KEPT_AFTER_EXPIRY: i64 = 30 * 86_400;

pub struct Acme {
    settings: AcmeSettings,
    store: Store,
    held: RwLock<HashMap<String, Certificate>>,
    names: Mutex<Names>,
    statuses: Mutex<Vec<CertificateStatus>>,
    orders: Semaphore,
    /// A handshake has asked for a name.
    asked: Notify,
    /// A look at some name has ended.
    looked: Notify,
}

#[derive(Default)]
struct Names {
    /// Names that a handshake has asked for, and that have no certificate yet.
    asked: HashSet<String>,
    in_hand: HashSet<String>,
    resting: HashMap<String, (Instant, Look)>,
}

/// How a look at a name ended.
#[derive(Clone, Copy, PartialEq)]
enum Look {
    Done,
    /// Another order has its turn, here or on another server.
    Busy,
    /// There will be no certificate for this long.
    Stuck(Duration),
}

impl Acme {
    pub fn new(common: &Common) -> Result<Option<Self>> {
        let settings = common.acme.clone();
        if settings.acme.is_none() {
            return Ok(None);
        }
        settings.acme_ca.as_deref().map(check_root).transpose().context("--acme-ca")?;
        let folder = settings.acme_dir.clone().map_or_else(|| Ok(default_state_dir()?.join("acme")), Ok);
        let store =
            folder.and_then(|folder| Store::open(&folder, &settings.acme_url)).context("--acme-dir")?;
        Ok(Some(Self {
            held: RwLock::new(store.certificates_since(SystemTime::UNIX_EPOCH).into_iter().collect()),
            names: Mutex::default(),
            statuses: Mutex::default(),
            orders: Semaphore::new(MAX_ORDERS),
            asked: Notify::new(),
            looked: Notify::new(),
            settings,
            store,
        }))
    }

    /// Gets and renews certificates for as long as the server runs.
    pub async fn run(&self, server: &Server) {
        tokio::join!(self.look_after_names(server), self.follow_folder());
    }

    /// Holds a handshake back while its certificate is on the way. The caller bounds the wait.
    pub async fn prepare(&self, server: &Server, host: &str) {
        loop {
            let looked = self.looked.notified();
            if self.holds_valid(host) || holder(server, host).is_none() {
                return;
            }
            {
                let mut names = self.names.lock();
                if matches!(names.resting.get(host), Some((_, Look::Stuck(_)))) {
                    return;
                }
                if names.asked.insert(host.to_owned()) {
                    self.asked.notify_one();
                }
            }
            let _ = tokio::time::timeout(TICK, looked).await;
        }
    }

    pub fn certificate(&self, host: &str) -> Option<Arc<CertifiedKey>> {
        self.held.read().get(host).map(|certificate| certificate.key.clone())
    }

    /// The answer for `/.well-known/acme-challenge/TOKEN`. `None` passes the request on to the tunnel.
    pub async fn challenge(&self, token: &str) -> Option<String> {
        self.store.read(Shelf::Challenges, Some(token).filter(|token| order::is_token(token))?).await.ok()?
    }

    /// The first to end of those in use. The others are left to expire, and should alarm nobody.
    pub fn statuses(&self) -> Vec<CertificateStatus> {
        self.statuses.lock().clone()
    }

    fn update_statuses(&self, server: &Server) {
        let held = self.held.read();
        let in_use = held.iter().filter(|(name, _)| holder(server, name).is_some());
        let mut statuses: Vec<_> = in_use.map(|(_, certificate)| certificate.status.clone()).collect();
        statuses.sort_by(|a, b| (a.not_after, &a.names).cmp(&(b.not_after, &b.names)));
        statuses.truncate(MAX_STATUSES);
        *self.statuses.lock() = statuses;
    }

    async fn look_after_names(&self, server: &Server) {
        let (mut looks, mut queue) = (FuturesUnordered::new(), Vec::new());
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    self.update_statuses(server);
                    queue = self.needy(server);
                }
                () = self.asked.notified() => queue = self.needy(server),
                Some(()) = looks.next() => {}
            }
            while let Some(name) = queue.pop_if(|_| looks.len() < MAX_LOOKS) {
                self.names.lock().in_hand.insert(name.clone());
                looks.push(self.look(server, name));
            }
        }
    }

    /// The names that lack a fresh certificate, and are not resting. Those that a visitor waits for are last.
    fn needy(&self, server: &Server) -> Vec<String> {
        let (held, mut names, now) = (self.held.read(), self.names.lock(), now());
        names.resting.retain(|_, (until, _)| Instant::now() < *until);
        names.asked.retain(|name| holder(server, name).is_some());
        let mut wanted = BTreeSet::from([server.settings.common.public_url.domain.to_string()]);
        wanted.extend(server.routes.all().iter().filter_map(|binding| binding.names.routes.first().cloned()));
        wanted.extend(held.keys().chain(&names.asked).cloned());
        wanted.retain(|name| {
            !(names.in_hand.contains(name) || names.resting.contains_key(name))
                && held.get(name).is_none_or(|certificate| is_due(certificate, now))
                && holder(server, name).is_some()
        });
        let mut wanted = Vec::from_iter(wanted);
        wanted.sort_by_key(|name| names.asked.contains(name));
        wanted
    }

    async fn look(&self, server: &Server, name: String) {
        let outcome = tokio::time::timeout(ORDER_TIMEOUT, self.refresh(server, &name)).await;
        let look = outcome.context("the authority took too long").flatten().unwrap_or_else(|error| {
            tracing::warn!(name, "cannot get a certificate: {}", text::printable(&format!("{error:#}")));
            // The ledger sets the pause between orders. This one only paces faults of the folder.
            Look::Stuck(5 * TICK)
        });
        let mut names = self.names.lock();
        names.in_hand.remove(&name);
        let rest = match look {
            Look::Done => {
                names.asked.remove(&name);
                TICK
            }
            Look::Busy => TICK / 2,
            Look::Stuck(rest) => rest.min(RESCAN),
        };
        names.resting.insert(name, (Instant::now() + rest, look));
        self.looked.notify_waiters();
    }

    async fn refresh(&self, server: &Server, name: &str) -> Result<Look> {
        // Locked before the file is read, so that no order can end unseen in between.
        let lock = self.store.try_lock_name(name)?;
        if let Some(certificate) = self.store.certificate(name).await? {
            self.hold(name.to_owned(), certificate);
        }
        let due = self.held.read().get(name).map(|certificate| is_due(certificate, now()));
        if due == Some(false) {
            return Ok(Look::Done);
        }
        let (Some(_lock), Ok(_turn), false, Some(holder)) =
            (lock, self.orders.try_acquire(), server.life.leaving.is_cancelled(), holder(server, name))
        else {
            return Ok(Look::Busy);
        };
        let payer = holder.filter(|_| due.is_none());
        let ration = self.settings.acme_max_names;
        match self.amend_ledger(|ledger| ledger.attempt(name, payer.as_deref(), ration, now())).await? {
            Verdict::Go => tracing::info!(name, "ordering a certificate"),
            Verdict::Pause(until) => return Ok(Look::Stuck(Duration::from_secs(until.abs_diff(now())))),
            Verdict::RationSpent => {
                tracing::warn!(name, "too many new names today for a certificate; see --acme-max-names");
                return Ok(Look::Stuck(RESCAN));
            }
        }
        let certificate = order::obtain(&self.settings, &self.store, name).await?;
        tracing::info!(name, not_after = certificate.status.not_after, "got a certificate");
        self.hold(name.to_owned(), certificate);
        self.amend_ledger(|ledger| ledger.succeeded(name)).await?;
        Ok(Look::Done)
    }

    async fn amend_ledger<T>(&self, amend: impl FnOnce(&mut Ledger) -> T) -> Result<T> {
        let _lock = self.store.lock(LEDGER).await?;
        let mut ledger: Ledger = self.store.load(Shelf::Records, LEDGER).await?.unwrap_or_default();
        let before = ledger.clone();
        let outcome = amend(&mut ledger);
        if ledger != before {
            self.store.save(Shelf::Records, LEDGER, &ledger).await?;
        }
        Ok(outcome)
    }

    /// Takes up what other servers have got, even for names that are away here, and drops the long expired.
    async fn follow_folder(&self) {
        loop {
            // A file's time is from before its rename, so the spans overlap.
            let (store, since) = (self.store.clone(), SystemTime::now() - RESCAN);
            tokio::time::sleep(RESCAN).await;
            let scan = tokio::task::spawn_blocking(move || {
                store.sweep();
                store.certificates_since(since)
            });
            for (name, certificate) in scan.await.unwrap_or_default() {
                self.hold(name, certificate);
            }
            let is_stale =
                |certificate: &Certificate| certificate.status.not_after + KEPT_AFTER_EXPIRY < now();
            let stale: Vec<_> = self.held.write().extract_if(|_, held| is_stale(held)).collect();
            for (name, _) in stale {
                if let Ok(Some(_lock)) = self.store.try_lock_name(&name)
                    && self
                        .store
                        .certificate(&name)
                        .await
                        .is_ok_and(|on_disk| on_disk.is_some_and(|c| is_stale(&c)))
                {
                    self.store.remove(Shelf::Certificates, &name).await;
                }
            }
        }
    }

    /// Keeps the later issued of two, since a reading of the folder may be older than an order.
    fn hold(&self, name: String, certificate: Certificate) {
        let mut held = self.held.write();
        if held.get(&name).is_none_or(|old| old.not_before <= certificate.not_before) {
            held.insert(name, certificate);
        }
    }

    fn holds_valid(&self, host: &str) -> bool {
        self.held.read().get(host).is_some_and(|certificate| !certificate.has_expired())
    }
}

/// Who entitles a name to a certificate: an owner, or, for the public domain, nobody in particular.
fn holder(server: &Server, name: &str) -> Option<Option<String>> {
    if server.tls.has_file_for(name) {
        return None;
    }
    if name == server.settings.common.public_url.domain.as_str() {
        return Some(None);
    }
    let route = server.routes.get(name).filter(|route| !route.passthrough)?;
    let serves_http = route.bindings.iter().any(|binding| binding.tunnel.kind.is_http());
    // The name becomes a file's, and a peer's word is all that there may be for it.
    (serves_http && name.parse::<tealway_shared::names::Domain>().is_ok()).then(|| Some(route.owner.clone()))
}

fn is_due(certificate: &Certificate, now: i64) -> bool {
    ledger::is_due(certificate.not_before, certificate.status.not_after, now)
}

fn check_root(path: &std::path::Path) -> Result<()> {
    let pem = text::read(path).map_err(|error| keys::unreadable(path, &error))?;
    let count = tealway_shared::tls::parse_certificates(&pem)?.len();
    ensure!(count == 1, "{} holds {count} certificates; give only the authority's root", path.display());
    instant_acme::Account::builder_with_root(path).map(drop).context("it is not plain PEM; copy it again")
}
