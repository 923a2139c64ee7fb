//! A request that is routed names one host only. The input is a target, and then a Host on each line.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut lines = bytes.split(|&byte| byte == b'\n');
    let request = http::Request::get(lines.next().unwrap_or_default());
    let Ok(request) = lines.clone().fold(request, |request, host| request.header("host", host)).body(())
    else {
        return;
    };
    let (head, ()) = request.into_parts();
    let Ok(target) = tealway_server::target_of(&head) else { return };
    let (authority, host) = (target.authority.as_str(), &target.host);
    assert!(lines.clone().count() <= 1);
    for named in lines.chain(head.uri.authority().map(|named| named.as_str().as_bytes())) {
        assert!(named.eq_ignore_ascii_case(authority.as_bytes()));
    }
    assert!(authority.to_ascii_lowercase().starts_with(host) && !authority.contains(['@', '/', ' ']));
    // A leading colon marks a TCP tunnel's route.
    assert!(!host.is_empty() && !host.starts_with(':'));
});
