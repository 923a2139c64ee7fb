use super::*;

#[tokio::test]
async fn a_bad_setting_gets_one_message_and_no_restart_loop() {
    let site = Site::new().await;
    let (_listener, taken) = listen().await;
    let (taken, absent) = (taken.to_string(), site.path("absent").to_str().unwrap().to_owned());
    let file = site.write("file", "neither a key nor a folder").to_str().unwrap().to_owned();
    let cases: [(&[&str], &[&str]); 7] = [
        (&["--http", &taken], &["--http", &taken, "choose another"]),
        (&["--admin", &taken], &["--admin", &taken]),
        (&["--authorized-keys", &absent], &["--authorized-keys", &absent]),
        (&["--host-key", &file], &["--host-key", "not a private key"]),
        (&["--state-dir", &file], &["--state-dir", &file]),
        (&["--colour-ssh", "red=:2223"], &["--colour-ssh", "blue and green"]),
        (&["--tls-cert", &file, "--tls-key", &file], &["--https"]),
    ];
    for (args, words) in cases {
        pair_program(&site, args).run().await.assert_error(words);
    }
    assert!(!site.path("state/pair.json").exists());
}

#[tokio::test]
async fn a_state_folder_that_is_taken_damaged_or_newer_is_refused_and_left_alone() {
    let site = Site::new().await;
    let pair = Pair::start(&site, &[]).await;
    pair_program(&site, &[]).run().await.assert_error(&["--state-dir", "already running"]);
    pair.does(&["status"]).await;
    pair.stop().await;
    for (text, cause) in
        [("{\"format\": 1, \"act", "damaged"), ("{\"format\": 99, \"colours\": 7}", "newer release")]
    {
        let path = site.write("state/pair.json", text);
        pair_program(&site, &[]).run().await.assert_error(&["pair.json", cause]);
        assert_eq!(std::fs::read_to_string(path).unwrap(), text);
    }
}

#[tokio::test]
async fn settings_from_the_environment_reach_the_servers_and_secrets_stay_out_of_their_arguments() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let file = site.write(
        "pair.toml",
        "authorized-keys = \"authorized_keys\"\nstate-dir = \"state\"\nssh = \"127.0.0.1:0\"",
    );
    let program = tealway(["pair", "--log-format", "json", "--failover-after", "50s"])
        .env("TEALWAY_CONFIG", &file)
        .env("TEALWAY_PUBLIC_URL", format!("http://{DOMAIN}"))
        .env("TEALWAY_HTTP", free_address().to_string())
        .env("TEALWAY_ADMIN", free_address().to_string())
        .env("TEALWAY_ADMIN_TOKEN", "open-sesame")
        .env("TEALWAY_HOST_KEY", site.host_key.text());
    let pair = Pair::run(&program, site.path("state")).await;
    let _agent = pair.agent(&site, &origin).await;
    pair.visit(site.host("web")).echo().await;
    tealway(["status", "--config"]).arg(file).run().await.success();

    let pid = pair.server("blue").await.pid.unwrap().to_string();
    let arguments = match std::fs::read_to_string(format!("/proc/{pid}/cmdline")) {
        Ok(arguments) => arguments,
        Err(_) => Program::new("ps").args(["-ww", "-o", "args=", "-p", &pid]).run().await.success(),
    };
    assert!(
        arguments.contains("--handoff") && !arguments.contains("sesame") && !arguments.contains("PRIVATE")
    );
}
