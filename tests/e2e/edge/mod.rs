//! The edge: TLS, HTTP/2, TCP, who may publish and visit, and the limits.

mod access;
mod acme;
mod addresses;
mod credentials;
mod floods;
mod framing;
mod grants;
mod http2;
mod limits;
mod links;
mod parsers;
mod pebble;
mod programs;
mod proxies;
mod stage;
mod tcp;
mod tls;
