//! The checks on an OpenSSH user certificate that do not depend on who signed it.

use std::net::IpAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use tealway_shared::keys::Certificate;
use tealway_shared::net::parse_network;
use tealway_shared::text::printable;

pub(super) fn check(certificate: &Certificate, from: IpAddr) -> Result<(), String> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    if !certificate.cert_type().is_user() || certificate.verify_signature().is_err() {
        return Err("it is not a soundly signed user certificate".into());
    }
    if !(certificate.valid_after()..certificate.valid_before()).contains(&now) {
        return Err("it has expired, or is not yet valid".into());
    }
    for (option, value) in certificate.critical_options().iter() {
        if option != "source-address" {
            return Err(format!("its critical option {} cannot be honoured", printable(option)));
        }
        if !value.split(',').any(|network| parse_network(network.trim()).is_ok_and(|net| net.contains(&from)))
        {
            return Err(format!("its source-address does not include {from}"));
        }
    }
    Ok(())
}
