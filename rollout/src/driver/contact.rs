//! Staying in touch with one server: asking how it is, and telling it its role.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tealway_shared::admin::client::Call;
use tealway_shared::settings::Secret;
use tealway_shared::status::{Role, ServerStatus, SetRole};
use tealway_shared::text::printable;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::time::brief;
use crate::view::{Contact, Health};

const POLL: Duration = Duration::from_millis(250);
/// Silence is counted in slices, and one that this process overslept counts no more than any other.
/// So a reconciler that is starved or stopped does not take its own absence for the server's.
const SLICE: Duration = Duration::from_millis(100);
/// Well within the minute after which a standby's role lapses.
const REPEAT_ROLE: Duration = Duration::from_secs(10);
const REFUSALS: u32 = 2;

pub struct Line {
    pub address: SocketAddr,
    pub patience: Duration,
    pub role: watch::Sender<Role>,
    pub contact: Arc<Mutex<Contact>>,
    _task: AbortOnDropHandle<()>,
}

struct Caller {
    address: SocketAddr,
    colour: String,
    token: Option<Secret>,
    patience: Duration,
    contact: Arc<Mutex<Contact>>,
    silent_for: Duration,
    refusals: u32,
}

impl Line {
    /// A server that says nothing for `patience` is down.
    pub fn open(
        address: SocketAddr,
        colour: &str,
        token: Option<Secret>,
        role: Role,
        patience: Duration,
    ) -> Self {
        let (role, wanted) = watch::channel(role);
        let contact = Arc::<Mutex<Contact>>::default();
        let caller = Caller {
            address,
            colour: colour.to_owned(),
            token,
            patience,
            contact: contact.clone(),
            silent_for: Duration::ZERO,
            refusals: 0,
        };
        Self {
            address,
            patience,
            role,
            contact,
            _task: AbortOnDropHandle::new(tokio::spawn(caller.run(wanted))),
        }
    }
}

impl Caller {
    async fn run(mut self, mut wanted: watch::Receiver<Role>) {
        let mut told = Instant::now();
        loop {
            let role = *wanted.borrow_and_update();
            let known = self.contact.lock().status.as_ref().is_some_and(|status| status.role == role);
            // Addresses get reused, so a server is told nothing until it has said who it is.
            let identified = self.contact.lock().health == Health::Up;
            let call = if role == Role::Unknown || !identified || (known && told.elapsed() < REPEAT_ROLE) {
                Call::get("/v1/status")
            } else {
                told = Instant::now();
                Call::post("/v1/role", &SetRole { role })
            };
            let answered = self.ask(call).await;
            let settled = self.contact.lock().status.as_ref().is_some_and(|status| {
                status.ready && (role == Role::Unknown || status.role == role || identified)
            });
            tokio::select! {
                () = sleep(if answered && settled { POLL } else { SLICE }) => {}
                Ok(()) = wanted.changed() => continue,
            }
            if !answered {
                self.count_silence();
            }
        }
    }

    async fn ask(&mut self, call: Call) -> bool {
        let (address, call) = (self.address, call.token(self.token.as_ref()));
        let mut answer = std::pin::pin!(async { call.over(TcpStream::connect(address).await?).await });
        let give_up = self.silent_for + 2 * self.patience;
        let answer: anyhow::Result<ServerStatus> = loop {
            tokio::select! {
                biased;
                answer = &mut answer => break answer,
                () = sleep(SLICE) => self.count_silence(),
            }
            if self.silent_for >= give_up {
                return false;
            }
        };
        let mut contact = self.contact.lock();
        match answer {
            Ok(status) if status.colour != self.colour => {
                let colour = printable(&status.colour);
                contact.health = Health::Unreadable(format!("its address answers as colour \"{colour}\""));
            }
            Ok(status) => *contact = Contact { health: Health::Up, status: Some(status) },
            Err(error) if error.is::<std::io::Error>() || error.is::<hyper::Error>() => {
                let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
                self.refusals += u32::from(kind == Some(ErrorKind::ConnectionRefused));
                if contact.health == Health::Up {
                    contact.health = Health::Unsure;
                }
                return false;
            }
            Err(error) => contact.health = Health::Unreadable(format!("{error:#}")),
        }
        (self.silent_for, self.refusals) = (Duration::ZERO, 0);
        true
    }

    fn count_silence(&mut self) {
        self.silent_for += SLICE;
        let down = |reason| Health::Down { reason, silent_for: self.silent_for };
        self.contact.lock().health = if self.refusals >= REFUSALS {
            down("refuses connections".into())
        } else if self.silent_for >= self.patience {
            down(format!("has not answered for {}", brief(self.silent_for)))
        } else if self.silent_for >= self.patience / 2 {
            Health::Unsure
        } else {
            return;
        };
    }
}
