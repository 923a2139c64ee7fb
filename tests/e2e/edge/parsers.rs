//! Seeded properties of the parsers that the crates make public. `fuzz/` explores the same ones.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tealway_agent::spec::Spec;
use tealway_shared::address::{Advertised, ServerName};
use tealway_shared::greeting::{Greeting, MAX_LINE, alpn_for, colour_of_alpn};
use tealway_shared::keys::{self, PrivateKey};
use tealway_shared::names::{PublicUrl, TunnelName};
use tealway_shared::protocol::{self, FEATURES, Message, Policy, Tunnel};
use tealway_shared::settings::{escape, parse_duration, parse_size, unescape};
use tealway_shared::{net, text};

const LABEL: &str = "[a-z0-9]([a-z0-9-]{0,20}[a-z0-9])?";
const SYNTAX: &str =
    "(tls|ssh|tcp|https?|h2c|unix|k8s|://|[:/=,+.@\\[\\]]|::1|web|a\\.test|80|65536|é|\\PC|\n){0,9}";

static KEY: LazyLock<PrivateKey> =
    LazyLock::new(|| russh::keys::ssh_key::private::Ed25519Keypair::from_seed(&[7; 32]).into());

fn host() -> impl Strategy<Value = String> {
    prop_oneof!["[a-z][a-z0-9]{0,9}(\\.[a-z0-9_-]{1,9}){0,3}", any::<IpAddr>().prop_map(|ip| ip.to_string())]
}

fn message() -> impl Strategy<Value = Message> {
    let tunnel = (any::<(u64, String, Vec<String>, Option<u16>, Option<u32>)>(), any::<IpAddr>());
    prop_oneof![
        any::<(u64, String)>().prop_map(|(id, url)| Message::Registered { id, url }),
        any::<(String, bool)>()
            .prop_map(|(reason, leaving)| Message::Refused { reason: reason + "\n", leaving }),
        any::<u64>().prop_map(|spread_ms| Message::Redial { spread_ms }),
        tunnel.prop_map(|((id, name, bearer, port, rate), ip)| {
            let policy = Policy { bearer, rate, allow: vec![ip.into()], ..Policy::default() };
            Message::Register(Box::new(
                Tunnel { id, name, port, policy, ..Tunnel::default() }.with_requirements(),
            ))
        }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_control_message_is_one_line_and_survives_fields_from_a_later_release(message in message(), extra: String) {
        let line = serde_json::to_string(&message).unwrap();
        prop_assert!(!line.contains('\n'));
        let mut later: serde_json::Value = serde_json::from_str(&line).unwrap();
        later[format!("later_{extra}")] = serde_json::json!({ "type": [extra] });
        prop_assert_eq!(serde_json::from_str::<Message>(&later.to_string()).unwrap(), message);
    }

    #[test]
    fn a_control_message_that_is_cut_short_is_never_taken(message in message(), cut: prop::sample::Index) {
        let line = serde_json::to_vec(&message).unwrap();
        prop_assert!(serde_json::from_slice::<Message>(&line[..cut.index(line.len())]).is_err());
    }

    #[test]
    fn a_registration_is_refused_exactly_when_it_requires_something_unknown(requires in prop::collection::vec("basic|allow|tls|[a-z]{0,3}", 0..4)) {
        let line = serde_json::json!({ "type": "register", "requires": requires }).to_string();
        let Message::Register(tunnel) = serde_json::from_str(&line).unwrap() else { panic!("{line}") };
        prop_assert_eq!(tunnel.unsupported().is_none(), requires.iter().all(|it| FEATURES.contains(&it.as_str())));
    }

    #[test]
    fn a_greeting_fits_its_line_and_is_read_back_whatever_follows(
        colour in prop::option::of(LABEL),
        key_hints in prop::collection::vec("[A-Za-z0-9+/]{8}", 0..=8),
        after: Vec<u8>,
    ) {
        let greeting = Greeting { colour: colour.map(|colour| colour.parse().unwrap()), key_hints };
        let line = greeting.line() + "\r\n";
        prop_assert!(line.len() <= MAX_LINE);
        prop_assert_eq!(&greeting.colour.as_ref().and_then(|colour| colour_of_alpn(&alpn_for(colour))), &greeting.colour);
        prop_assert_eq!(Greeting::parse(&[line.as_bytes(), &after].concat()), Some(greeting));
        prop_assert_eq!(Greeting::parse(&[b"SSH-2.0-Open", &after[..], line.as_bytes()].concat()), None);
    }

    #[test]
    fn a_server_name_is_read_as_it_is_written(tls: bool, host in host(), port in prop::option::of(1..=u16::MAX)) {
        let name = ServerName { tls, host, port };
        prop_assert_eq!(name.to_string().to_uppercase().replace("TLS:", "tls:").parse(), Ok(name.clone()));
        prop_assert_eq!(format!("blue={name}").parse::<Advertised>().unwrap().address, name);
    }

    #[test]
    fn any_name_that_is_accepted_means_the_same_when_written_back(text in SYNTAX) {
        if let Ok(name) = text.parse::<ServerName>() {
            prop_assert_eq!(name.to_string().parse(), Ok(name));
        }
        if let Ok(url) = format!("http://{text}").parse::<PublicUrl>() {
            prop_assert_eq!(url.to_string().parse(), Ok(url));
        }
        match text.parse::<TunnelName>() {
            Ok(name) => prop_assert!(name.as_str().bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))),
            Err(error) => prop_assert!(!error.contains('\n')),
        }
    }

    #[test]
    fn any_password_protects_its_tunnel_and_changes_no_other_option(password in "([ -~é]|,|,reuse|=){1,12}", port in 1..=u16::MAX) {
        let credential = format!("ann:{password}");
        let spec: Spec = format!("web={port},basic-auth={},rate=3", escape(&credential)).parse().unwrap();
        let tunnel = spec.registration();
        let policy = Policy { basic: vec![protocol::digest(credential.as_bytes())], rate: Some(3), ..Policy::default() };
        prop_assert_eq!((tunnel.policy, tunnel.reuse), (policy, false));
        prop_assert_eq!(tunnel.requires, ["basic", "rate"]);
    }

    #[test]
    fn a_tunnel_is_protected_as_written_or_refused_without_its_secret(origin in prop_oneof![SYNTAX, "(tcp://|h2c://)?[0-9]{1,4}"]) {
        match format!("web={}1,bearer=hunter2", escape(&origin)).parse::<Spec>() {
            Ok(spec) => prop_assert!(spec.kind.is_http() && spec.policy.bearer == [protocol::digest(b"hunter2")]),
            Err(error) => prop_assert!(!error.contains("hunter2") && !error.contains('\n'), "{}", error),
        }
    }

    #[test]
    fn a_list_survives_its_escaping(items in prop::collection::vec("[a-z][a-z,=]{0,6}", 1..5)) {
        prop_assert_eq!(unescape(&items.iter().map(|item| escape(item)).collect::<Vec<_>>().join(",")), items);
    }

    #[test]
    fn sizes_and_times_are_exact_or_refused(count in prop_oneof![0..5000u64, any::<u64>()], power in 0..4usize) {
        let size = usize::try_from(u128::from(count) << (10 * power)).ok().filter(|&size| size > 0);
        prop_assert_eq!(parse_size(&format!("{count}{}", ["", "KiB", "mb", " G"][power])).ok(), size);
        let time = Some(Duration::from_secs(count)).filter(|_| count <= 366 * 86_400);
        prop_assert_eq!(parse_duration(&format!("{count}s")).ok(), time);
    }

    #[test]
    fn addresses_and_networks_are_read_as_they_are_written(ip: IpAddr, other: IpAddr, port: u16) {
        let address = std::net::SocketAddr::new(ip, port);
        prop_assert_eq!(net::parse_listen(&address.to_string()), Ok(address));
        let network = net::parse_network(&ip.to_string()).unwrap();
        prop_assert!(network.contains(&ip) && network.contains(&other) == (other == ip));
    }

    #[test]
    fn a_key_is_read_whatever_became_of_its_line_breaks(before in "(\u{feff})?(# [a-z ]{0,9}\n)?", between in " {0,2}(\n|\r\n|\r|\\\\n| )[ \t]{0,4}") {
        let text = before + &keys::to_text(&KEY).unwrap().replace('\n', &between);
        prop_assert!(keys::parse(&text).unwrap().public_key() == KEY.public_key());
    }

    #[test]
    fn a_damaged_key_is_refused_without_being_quoted_or_is_still_that_key(place: prop::sample::Index, noise in "\\PC{0,3}") {
        let whole = keys::to_text(&KEY).unwrap();
        let place = place.index(whole.len());
        match keys::parse(&format!("{}{noise}{}", &whole[..place], &whole[place + 1..])) {
            Ok(key) => prop_assert_eq!(key.public_key().key_data(), KEY.public_key().key_data()),
            Err(error) => {
                let error = format!("{error:#}");
                prop_assert!(whole.lines().skip(1).take(4).all(|line| !error.contains(line)));
            }
        }
    }

    #[test]
    fn any_bytes_become_one_printable_line(bytes: Vec<u8>) {
        let decoded = text::decode(&bytes);
        prop_assert!(!decoded.contains(['\r', '\u{feff}']), "{:?}", decoded);
        prop_assert!(!text::printable(&decoded).contains(char::is_control));
    }
}
