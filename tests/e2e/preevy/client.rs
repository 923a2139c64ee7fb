//! A small client of Preevy's protocol, with one origin behind all of its forwards.

use std::net::SocketAddr;
use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use data_encoding::BASE64URL_NOPAD;
use russh::client::{self, ChannelOpenHandle, Msg, Session};
use russh::keys::{PrivateKeyWithHashAlg, PublicKeyOrCertificate};
use russh::{Channel, ChannelMsg};
use serde_json::{Value, json};
use tealway_shared::keys::sha256;
use tokio::net::TcpStream;

use crate::harness::*;

pub struct Client(client::Handle<Forwarder>);

struct Forwarder(SocketAddr);

impl Client {
    pub async fn connect(server: SocketAddr, key: &Key, origin: &Origin) -> Self {
        let connecting = client::connect(Arc::default(), server, Forwarder(origin.address));
        let mut handle = within("the handshake ends", connecting).await.unwrap();
        let key = PrivateKeyWithHashAlg::new(Arc::new(key.private.clone()), None);
        assert!(
            handle.authenticate_publickey_direct("env1", key).await.unwrap() == client::AuthResult::Success
        );
        Self(handle)
    }

    pub async fn forward(&self, path: &str) -> bool {
        within("the forward is answered", self.0.streamlocal_forward(path)).await.is_ok()
    }

    /// Forwards, and gives the tunnel's host.
    pub async fn publish(&self, path: &str) -> String {
        assert!(self.forward(path).await, "{path} was refused");
        let hello = self.exec("hello").await.unwrap();
        let url: http::Uri = hello["tunnels"][path].as_str().unwrap().parse().unwrap();
        url.host().unwrap().to_owned()
    }

    /// `None` if it is refused.
    pub async fn exec(&self, command: &str) -> Option<Value> {
        let mut channel = self.0.channel_open_session().await.unwrap();
        channel.exec(true, command).await.unwrap();
        loop {
            match within("the command is answered", channel.wait()).await? {
                ChannelMsg::Data { data } => return Some(serde_json::from_slice(&data).unwrap()),
                ChannelMsg::Failure => return None,
                _ => {}
            }
        }
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

impl client::Handler for Forwarder {
    type Error = russh::Error;

    async fn check_server_key(&mut self, _: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        Ok(true)
    }

    async fn server_channel_open_forwarded_streamlocal(
        &mut self,
        channel: Channel<Msg>,
        _: &str,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        reply.accept().await;
        let origin = self.0;
        tokio::spawn(async move {
            tokio::io::copy_bidirectional(&mut channel.into_stream(), &mut TcpStream::connect(origin).await?)
                .await
        });
        Ok(())
    }
}

pub fn thumbprint(key: &Key) -> String {
    let x = BASE64URL_NOPAD.encode(&key.private.public_key().key_data().ed25519().unwrap().0);
    let digest = sha256(format!(r#"{{"crv":"Ed25519","kty":"OKP","x":"{x}"}}"#).as_bytes());
    format!("urn:ietf:params:oauth:jwk-thumbprint:sha-256:{}", BASE64URL_NOPAD.encode(&digest))
}

/// An owner's claims, which expire this many seconds from now.
pub fn claims(owner: &Key, lifetime: i64) -> Value {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    json!({ "iss": format!("preevy://{}", thumbprint(owner)), "iat": now, "exp": now + lifetime })
}

pub fn unsigned(algorithm: &str, claims: &Value) -> String {
    let encode = |part: &Value| BASE64URL_NOPAD.encode(part.to_string().as_bytes());
    format!("{}.{}", encode(&json!({ "alg": algorithm })), encode(claims))
}

pub fn token(signer: &Key, claims: &Value) -> String {
    let seed = signer.private.key_data().ed25519().unwrap().private.to_bytes();
    let message = unsigned("EdDSA", claims);
    let signature = Ed25519KeyPair::from_seed_unchecked(&seed).unwrap().sign(message.as_bytes());
    format!("{message}.{}", BASE64URL_NOPAD.encode(signature.as_ref()))
}
