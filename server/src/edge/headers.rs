//! What a proxy must do to headers, and no more.

use std::net::IpAddr;

use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, FORWARDED, HOST, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Uri, Version};
use ipnet::IpNet;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const COLOUR: HeaderName = HeaderName::from_static("x-tealway-colour");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const HOP_BY_HOP: [HeaderName; 8] = [
    CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];

/// Where a request is for.
#[derive(Debug)]
pub struct Target {
    /// As the visitor wrote it.
    pub authority: Authority,
    /// In lower case, without a port or a final dot.
    pub host: String,
}

/// Who sent a request, as far as can be believed.
pub struct Visitor {
    pub ip: IpAddr,
    pub https: bool,
}

/// The one host that a request names. If it names two, the origin might read the other.
pub fn target_of(head: &Parts) -> Result<Target, &'static str> {
    const BAD_HOST: &str = "The Host header is not a host name.";
    let mut hosts = head.headers.get_all(HOST).iter();
    let header =
        hosts.next().map(|host| Authority::try_from(host.as_bytes()).map_err(|_| BAD_HOST)).transpose()?;
    let authority = match (head.uri.authority(), header, hosts.next()) {
        (_, _, Some(_)) => return Err("The request has several Host headers."),
        (Some(uri), Some(header), _) if *uri != header => {
            return Err("The Host header disagrees with the request's target.");
        }
        (_, Some(header), _) => header,
        (Some(uri), None, _) => uri.clone(),
        (None, None, _) => return Err("The request has no Host header."),
    };
    let port = authority.as_str().strip_prefix(authority.host()).ok_or(BAD_HOST)?;
    let is_port = port.is_empty()
        || port.strip_prefix(':').is_some_and(|port| port.bytes().all(|b| b.is_ascii_digit()));
    let host = authority.host().strip_suffix('.').unwrap_or(authority.host()).to_ascii_lowercase();
    if host.is_empty() || !is_port { Err(BAD_HOST) } else { Ok(Target { authority, host }) }
}

/// hyper has settled where the body ends, and we frame it anew. Other codings would be lost in that.
pub fn check_framing(headers: &HeaderMap) -> Result<(), &'static str> {
    let mut codings = headers.get_all(TRANSFER_ENCODING).iter();
    match (codings.next(), codings.next()) {
        (None, _) => Ok(()),
        (Some(only), None)
            if only.as_bytes().eq_ignore_ascii_case(b"chunked") && !headers.contains_key(CONTENT_LENGTH) =>
        {
            Ok(())
        }
        _ => Err("The request's Transfer-Encoding is ambiguous or unsupported."),
    }
}

/// Whether the request asks to leave HTTP behind. `h2c` is declined by ignoring it, because it would carry
/// further requests past this server's checks.
pub fn wants_upgrade(head: &Parts) -> bool {
    head.version == Version::HTTP_11
        && tokens(&head.headers, &CONNECTION).any(|token| token.eq_ignore_ascii_case("upgrade"))
        && head.headers.contains_key(UPGRADE)
        && !tokens(&head.headers, &UPGRADE).any(|token| token.eq_ignore_ascii_case("h2c"))
}

/// Removes what concerns only one hop. An upgrade's two headers stay, since it concerns both.
pub fn strip_hop_by_hop(headers: &mut HeaderMap, upgrade: bool) {
    let mut present = headers.iter().filter(|(name, _)| HOP_BY_HOP.contains(name));
    match (present.next(), present.next()) {
        (None, _) => return,
        // Nearly every message is like this.
        (Some((&CONNECTION, value)), None) if !upgrade && (value == "keep-alive" || value == "close") => {
            return drop(headers.remove(CONNECTION));
        }
        _ => {}
    }
    let trailers = tokens(headers, &TE).any(|token| token.eq_ignore_ascii_case("trailers"));
    let upgrade_word = tokens(headers, &CONNECTION).find(|token| token.eq_ignore_ascii_case("upgrade"));
    let upgrade_word = upgrade_word.and_then(|word| HeaderValue::from_str(word).ok());
    // A sender must not be able to take away the host, the framing or a proxy's word by naming them.
    let named = tokens(headers, &CONNECTION).filter_map(|token| token.parse().ok());
    let mut unwanted: Vec<HeaderName> =
        named.filter(|name| *name != HOST && *name != CONTENT_LENGTH && !is_a_claim(name)).collect();
    unwanted.extend(headers.contains_key(TRANSFER_ENCODING).then_some(CONTENT_LENGTH));
    for name in unwanted.iter().chain(&HOP_BY_HOP).filter(|name| !(upgrade && **name == UPGRADE)) {
        headers.remove(name);
    }
    if upgrade {
        headers.insert(CONNECTION, upgrade_word.unwrap_or(HeaderValue::from_static("Upgrade")));
    }
    if trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
}

/// Sets the forwarded headers. Those that came with the request count only from a trusted proxy.
pub fn set_forwarded(
    headers: &mut HeaderMap,
    target: &Target,
    direct: Visitor,
    trusted: &[IpNet],
) -> Visitor {
    let is_trusted = |ip: &IpAddr| trusted.iter().any(|network| network.contains(ip));
    let (mut visitor, mut chain) = (Visitor { ..direct }, String::new());
    if is_trusted(&direct.ip) {
        let hops: Vec<&str> = tokens(headers, &FORWARDED_FOR).collect();
        // From the right, because everything left of the first stranger is that stranger's own claim.
        for hop in hops.iter().rev() {
            // What cannot be read must not pass for the proxy's own address, which may be allowed.
            let ip = hop.parse().or_else(|_| hop.parse().map(|address: std::net::SocketAddr| address.ip()));
            visitor.ip = ip.unwrap_or(IpAddr::from([0; 4])).to_canonical();
            if !is_trusted(&visitor.ip) {
                break;
            }
        }
        chain = hops.iter().flat_map(|hop| [hop, ", "]).collect();
        if let Some(proto) = tokens(headers, &FORWARDED_PROTO).last() {
            visitor.https = proto.eq_ignore_ascii_case("https");
        }
    }
    // No proxy writes these with underscores, but many pass on a visitor's.
    let is_forged = |name: &&HeaderName| !is_trusted(&direct.ip) || name.as_str().contains('_');
    let forged: Vec<_> = headers.keys().filter(|name| is_a_claim(name)).filter(is_forged).cloned().collect();
    forged.iter().for_each(|name| drop(headers.remove(name)));
    let port = target.authority.port_u16().unwrap_or(if visitor.https { 443 } else { 80 });
    // Room for all that this server adds, in one step.
    let _ = headers.try_reserve(6);
    set(headers, FORWARDED_FOR, &format!("{chain}{}", direct.ip));
    headers.insert(FORWARDED_PROTO, HeaderValue::from_static(if visitor.https { "https" } else { "http" }));
    headers.entry(FORWARDED_PORT).or_insert(port.into());
    if !headers.contains_key(FORWARDED_HOST) {
        set(headers, FORWARDED_HOST, target.authority.as_str());
    }
    visitor
}

/// The visitor's own id if it is a sane one, since webhook senders rely on theirs.
pub fn request_id(headers: &HeaderMap) -> String {
    let is_sane = |id: &&str| (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_sane);
    given.map_or_else(|| format!("{:032x}", fastrand::u128(..)), str::to_owned)
}

pub fn set_ours(headers: &mut HeaderMap, request_id: &str, colour: &str) {
    set(headers, REQUEST_ID, request_id);
    set(headers, COLOUR, colour);
}

/// Puts a head in the form that the origin's version of HTTP has.
pub fn shape_for_origin(head: &mut Parts, authority: &str, h2: bool, https: bool) -> Option<()> {
    let path =
        head.uri.path_and_query().cloned().unwrap_or_else(|| http::uri::PathAndQuery::from_static("/"));
    if h2 {
        head.headers.remove(HOST);
        let scheme = if https { "https" } else { "http" };
        head.uri = Uri::builder().scheme(scheme).authority(authority).path_and_query(path).build().ok()?;
        head.version = Version::HTTP_2;
        return Some(());
    }
    if head.headers.get(HOST).is_none_or(|host| host != authority) {
        head.headers.insert(HOST, HeaderValue::from_str(authority).ok()?);
    }
    // HTTP/2 lets a browser split its cookies, where HTTP/1.1 allows one line.
    if head.version == Version::HTTP_2 && head.headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        let joined = HeaderValue::from_bytes(&crumbs.join(b"; ".as_slice())).ok()?;
        head.headers.insert(COOKIE, joined);
    }
    (head.uri, head.version) = (path.into(), Version::HTTP_11);
    Some(())
}

/// Also with underscores, which many frameworks read as hyphens.
fn is_a_claim(name: &HeaderName) -> bool {
    let matches = |prefix: &str| {
        name.as_str().len() >= prefix.len()
            && name
                .as_str()
                .bytes()
                .zip(prefix.bytes())
                .all(|(has, wants)| has == wants || (has, wants) == (b'_', b'-'))
    };
    name == FORWARDED || matches("x-forwarded-") || matches("x-real-ip")
}

fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter();
    let tokens = values.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    tokens.map(|token| str::from_utf8(token.trim_ascii()).unwrap_or("?")).filter(|token| !token.is_empty())
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        headers.insert(name, value);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn head(uri: &str, hosts: &[String]) -> Option<Parts> {
        let request = hosts.iter().fold(http::Request::get(uri), |request, host| request.header(HOST, host));
        Some(request.body(()).ok()?.into_parts().0)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_spelling_of_a_host_gives_that_host(host in "[a-zA-Z0-9]{1,8}(\\.[a-zA-Z0-9-]{1,8}){0,3}", end in "\\.?(:[0-9]{0,5})?") {
            let written = format!("{host}{end}");
            for head in [head("/", std::slice::from_ref(&written)), head(&format!("http://{written}/"), &[])] {
                prop_assert_eq!(target_of(&head.unwrap()).unwrap().host, host.to_lowercase());
            }
        }

        #[test]
        fn an_accepted_request_names_one_host_and_the_origin_is_told_that_one(
            uri in "(http://[abAB@:.]{1,3})?/[ab/@]{0,3}",
            hosts in prop::collection::vec("[abAB@:./ ,%1]{0,3}", 0..3),
            h2: bool,
        ) {
            let Some(mut head) = head(&uri, &hosts) else { return Ok(()) };
            let Ok(target) = target_of(&head) else { return Ok(()) };
            let named = head.uri.authority().map(Authority::as_str).into_iter().chain(hosts.iter().map(String::as_str));
            for named in named {
                prop_assert_eq!(named.to_lowercase(), target.authority.as_str().to_lowercase());
            }
            prop_assert!(hosts.len() <= 1 && !target.authority.as_str().contains(['@', '/', ' ']));
            prop_assert!(!target.host.contains(':'), "it could pass for a TCP tunnel's key");

            shape_for_origin(&mut head, target.authority.as_str(), h2, false).unwrap();
            let told: Vec<_> = head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes)
                .chain(head.uri.authority().map(|authority| authority.as_str().as_bytes())).collect();
            prop_assert_eq!(told, [target.authority.as_str().as_bytes()]);
        }

        #[test]
        fn nothing_that_a_visitor_writes_changes_its_address(claim in "([ -~]|10\\.0\\.0\\.1|, ){0,12}", proxies in 0..3usize) {
            let (stranger, proxy) = (IpAddr::from([192, 0, 2, 7]), IpAddr::from([10, 0, 0, 9]));
            let hops = [stranger, proxy].map(|hop| format!(", {hop}"))[..proxies].concat();
            let mut head = head("/", &["a".into()]).unwrap();
            head.headers.insert(FORWARDED_FOR, format!("{claim}{hops}").parse().unwrap());
            head.headers.insert("x_forwarded_for", claim.parse().unwrap());
            let (target, ip) = (target_of(&head).unwrap(), if proxies == 0 { stranger } else { proxy });
            let trusted = ["10.0.0.0/8".parse().unwrap()];
            let visitor = set_forwarded(&mut head.headers, &target, Visitor { ip, https: false }, &trusted);
            prop_assert_eq!(visitor.ip, stranger);
            prop_assert!(!head.headers.contains_key("x_forwarded_for"));
        }
    }
}
