//! A DNS server, over UDP and TCP, whose records and faults change while it runs.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hickory_proto::op::{Message, OpCode, ResponseCode};
use hickory_proto::rr::rdata::{CNAME, SRV};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;

use super::{Task, free_address, listen_on};

/// Longer than any test, so that whoever waits a record out fails.
const TTL: u32 = 3600;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DnsFault {
    ServFail,
    Silence,
    /// No error, and no record.
    Empty,
    NoSuchName,
}

pub struct Dns {
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
    _tasks: [Task; 2],
}

#[derive(Default)]
struct Zone {
    records: Vec<Record>,
    fault: Option<DnsFault>,
    faulty_names: HashMap<Name, DnsFault>,
    asked: HashMap<Name, usize>,
}

impl Dns {
    pub async fn start() -> Self {
        Self::at(free_address()).await
    }

    pub async fn at(address: SocketAddr) -> Self {
        let listener = listen_on(address).await;
        let socket = UdpSocket::bind(address).await.unwrap();
        let zone = Arc::<Mutex<Zone>>::default();
        let tasks =
            [Task::spawn(serve_udp(socket, zone.clone())), Task::spawn(serve_tcp(listener, zone.clone()))];
        Self { address, zone, _tasks: tasks }
    }

    pub fn add(&self, owner: &str, data: RData) {
        self.zone.lock().records.push(Record::from_rdata(name(owner), TTL, data));
    }

    pub fn add_address(&self, host: &str, address: IpAddr) {
        self.add(host, address.into());
    }

    pub fn add_alias(&self, alias: &str, target: &str) {
        self.add(alias, RData::CNAME(CNAME(name(target))));
    }

    pub fn add_srv(&self, owner: &str, priority: u16, target: &str, port: u16) {
        self.add(owner, RData::SRV(SRV::new(priority, 1, port, name(target))));
    }

    /// Adds an SRV record that leads to `address`, by way of a host name made for it.
    pub fn list(&self, owner: &str, address: SocketAddr) {
        let host = format!("port{}.hosts.test", address.port());
        self.remove(&host);
        self.add_address(&host, address.ip());
        self.add_srv(owner, 0, &host, address.port());
    }

    pub fn unlist(&self, owner: &str, address: SocketAddr) {
        let leads_there = |data: &RData| matches!(data, RData::SRV(srv) if srv.port == address.port());
        self.zone.lock().records.retain(|record| record.name != name(owner) || !leads_there(&record.data));
    }

    /// Removes every record of a name.
    pub fn remove(&self, owner: &str) {
        self.zone.lock().records.retain(|record| record.name != name(owner));
    }

    pub fn fail(&self, fault: DnsFault) {
        self.zone.lock().fault = Some(fault);
    }

    pub fn fail_name(&self, owner: &str, fault: DnsFault) {
        self.zone.lock().faulty_names.insert(name(owner), fault);
    }

    pub fn recover(&self) {
        let mut zone = self.zone.lock();
        zone.fault = None;
        zone.faulty_names.clear();
    }

    /// How many queries there have been for a name, answered or not.
    pub fn queries(&self, owner: &str) -> usize {
        self.zone.lock().asked.get(&name(owner)).copied().unwrap_or_default()
    }
}

impl Zone {
    fn answer(&mut self, request: &Message) -> Option<Message> {
        let query = request.queries.first()?;
        *self.asked.entry(query.name.clone()).or_default() += 1;
        let mut reply = Message::response(request.metadata.id, OpCode::Query);
        reply.metadata.authoritative = true;
        reply.metadata.recursion_desired = request.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.add_query(query.clone());
        let wildcard = query.name.clone().into_wildcard();
        reply.metadata.response_code = match self.fault.or(self.faulty_names.get(&query.name).copied()) {
            Some(DnsFault::Silence) => return None,
            Some(DnsFault::ServFail) => ResponseCode::ServFail,
            Some(DnsFault::Empty) => ResponseCode::NoError,
            Some(DnsFault::NoSuchName) => ResponseCode::NXDomain,
            None if !self.has(&query.name) && self.has(&wildcard) => {
                reply.answers = self.find(&wildcard, query.query_type);
                let matched = reply.answers.iter_mut().filter(|record| record.name == wildcard);
                matched.for_each(|record| record.name = query.name.clone());
                ResponseCode::NoError
            }
            None if !self.has(&query.name) => ResponseCode::NXDomain,
            None => {
                reply.answers = self.find(&query.name, query.query_type);
                ResponseCode::NoError
            }
        };
        Some(reply)
    }

    fn has(&self, owner: &Name) -> bool {
        self.records.iter().any(|record| record.name == *owner)
    }

    fn find(&self, owner: &Name, kind: RecordType) -> Vec<Record> {
        let mut found = Vec::new();
        for record in self.records.iter().filter(|record| record.name == *owner) {
            if let RData::CNAME(target) = &record.data {
                found.push(record.clone());
                found.extend(self.find(target, kind));
            } else if record.record_type() == kind {
                found.push(record.clone());
            }
        }
        found
    }
}

async fn serve_udp(socket: UdpSocket, zone: Arc<Mutex<Zone>>) {
    let mut buffer = [0; 4096];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else { continue };
        let Ok(request) = Message::from_vec(&buffer[..length]) else { continue };
        let Some(reply) = zone.lock().answer(&request) else { continue };
        let mut bytes = reply.to_vec().unwrap();
        if bytes.len() > request.max_payload().into() {
            bytes = reply.truncate().to_vec().unwrap();
        }
        let _ = socket.send_to(&bytes, client).await;
    }
}

async fn serve_tcp(listener: TcpListener, zone: Arc<Mutex<Zone>>) {
    let mut connections = JoinSet::new();
    loop {
        let (socket, _) = tealway_shared::net::accept(&listener).await;
        connections.spawn(converse(socket, zone.clone()));
    }
}

async fn converse(mut socket: TcpStream, zone: Arc<Mutex<Zone>>) -> anyhow::Result<()> {
    loop {
        let mut request = vec![0; socket.read_u16().await?.into()];
        socket.read_exact(&mut request).await?;
        let Some(reply) = zone.lock().answer(&Message::from_vec(&request)?) else { continue };
        let reply = reply.to_vec()?;
        socket.write_all(&[&u16::try_from(reply.len())?.to_be_bytes()[..], &reply].concat()).await?;
    }
}

fn name(text: &str) -> Name {
    Name::from_ascii(format!("{}.", text.trim_end_matches('.'))).unwrap()
}
