//! What a person can type, and what they are told.

use std::io::Write;
use std::time::Instant;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::*;

#[tokio::test]
#[ignore = "needs ssh"]
async fn it_prints_the_agents_url_and_stays_until_stopped() {
    let mut stage = Stage::start(&[], &[]).await;
    let Stage { visitor, ssh, server, site, origin } = &mut stage;
    let line = ssh.printed("web ").await;
    // As under a supervisor, which gives it no input.
    drop(ssh.take_stdin());
    assert_eq!(visitor.post("/", "hello").await.echo().body_length, 5);
    echoes(&mut visitor.websocket().await, "through ssh").await;
    assert!(ssh.is_running());

    // Not SIGINT: a shell starts background jobs with it ignored, and ssh keeps it so.
    ssh.signal(Signal::TERM);
    server.holds(0).await;
    let agent = site.agent().tunnel("web", &origin).start().await;
    assert_eq!(line, format!("web {}", agent.url("web").await));
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn in_a_terminal_lines_end_in_crlf_and_ctrl_c_ends_it() {
    let mut stage = Stage::start(&[], &["-tt"]).await;
    stage.ssh.printed("web ").await;
    let mut keyboard = stage.ssh.take_stdin();
    keyboard.write_all(b"ls\r").unwrap();
    let mut socket = stage.visitor.upgrade().await;

    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(stage.ssh.finish().await.stdout, format!("web http://{}\r\n", stage.visitor.host));
    stage.server.holds(0).await;
    assert!(read_to_end(&mut socket).await.is_err(), "a cut stream looked complete");
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn without_a_session_it_serves_and_shows_the_url_when_verbose() {
    let stage = Stage::start(&[], &["-N", "-v"]).await;
    stage.ssh.logged(&format!("Remote: web http://{}", stage.visitor.host)).await;
    stage.visitor.echo().await;
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn several_forwards_each_reach_their_own_origin() {
    let site = Site::new().await;
    site.grant(r#"name="docs",domain="www.a.test,www.b.test""#);
    let server = site.server("blue").start().await;
    let forwards = [
        ("80", "app", site.host("app")),
        ("API:443", "api", site.host("api")),
        ("any:0", "any", site.host("any")),
        ("docs:80", "docs", format!("docs.{DOMAIN}")),
        ("www.a.test:80", "www-a-test", "www.a.test".into()),
        ("www.b.test:80", "www-b-test", "www.b.test".into()),
    ];
    let (mut program, mut origins) = (Program::new("ssh"), Vec::new());
    for (listen, name, _) in &forwards {
        let origin = Origin::named(name).start().await;
        program = program.arg(format!("-R{listen}:{origin}"));
        origins.push(origin);
    }
    let ssh = with_key(program, &site, server.ssh, &site.key.path).spawn();
    for (_, name, host) in &forwards {
        ssh.printed(&format!("{name} http://{host}")).await;
        assert_eq!(server.visit(host).echo().await.origin, *name);
    }
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn a_granted_port_carries_tcp_and_each_direction_ends_on_its_own() {
    let (site, (listener, origin), public) = (Site::new().await, listen().await, free_address());
    site.grant(&format!("port=\"{}\"", public.port()));
    let server = site.server("blue").start().await;
    let ssh = ssh(&site, server.ssh, &[&format!("-Rdb:{}:{origin}", public.port())]).spawn();
    ssh.printed(&format!("db tcp://{DOMAIN}:{}", public.port())).await;

    let mut visitor = eventually("the port is open", async || TcpStream::connect(public).await.ok()).await;
    let (mut socket, _) = within("it reaches the origin", listener.accept()).await.unwrap();
    socket.write_all(b"ready\n").await.unwrap();
    read_until(&mut visitor, "ready\n").await;
    visitor.write_all(b"question").await.unwrap();
    visitor.shutdown().await.unwrap();
    assert_eq!(read_to_end(&mut socket).await.unwrap(), "question");
    socket.write_all(b"answer").await.unwrap();
    drop(socket);
    assert_eq!(read_to_end(&mut visitor).await.unwrap(), "answer");
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn a_forward_is_added_refused_and_cancelled_on_a_running_link() {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let control = format!("-S{}/control", folder.path().display());
    let stage = Stage::start(&["--tunnel-wait=0s"], &["-M", &control]).await;
    stage.ssh.printed("web ").await;
    stage.visitor.echo().await;
    let tell = async |command: &str, forward: &str| {
        let args = [&control, command, &format!("-R{forward}:{}", stage.origin)];
        ssh(&stage.site, stage.server.ssh, &args).run().await.status.success()
    };

    assert!(!tell("-Oforward", "no_good:80").await);
    stage.ssh.printed("cannot publish no_good: the tunnel name").await;
    assert!(tell("-Oforward", "api:80").await);
    stage.ssh.printed("api http://").await;
    let api = stage.server.visit(stage.site.host("api"));
    let mut socket = api.websocket().await;

    assert!(tell("-Ocancel", "api:80").await);
    stage.ssh.printed("api is no longer published").await;
    assert_eq!(api.get("/").await.error(), (503, "agent-away"));
    echoes(&mut socket, "an open stream goes on").await;
    stage.visitor.echo().await;
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn ed25519_ecdsa_and_rsa_keys_all_get_the_agents_url() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let server = site.server("blue").args(["--allow-any-key"]).start().await;
    for (kind, bits) in
        [("ed25519", "256"), ("ecdsa", "256"), ("ecdsa", "384"), ("ecdsa", "521"), ("rsa", "2048")]
    {
        let path = site.path(&format!("{kind}{bits}"));
        let keygen = Program::new("ssh-keygen").args(["-t", kind, "-b", bits, "-N", "", "-f"]).arg(&path);
        keygen.run().await.success();
        let key = Key { private: tealway_shared::keys::load(&path).unwrap(), path };
        let ssh = with_key(Program::new("ssh").arg(web(&origin)), &site, server.ssh, &key.path).spawn();
        ssh.printed(&format!("web http://{}", key.host("web"))).await;
        server.visit(key.host("web")).echo().await;
    }
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn a_refusal_says_why_with_or_without_a_session() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let server = site.server("blue").start().await;
    for (listen, why) in [
        ("no_good:80", "use letters, digits and hyphens"),
        ("db:5432", "port 5432 is not granted"),
        ("www.a.test:80", "add domain=\"www.a.test\""),
        ("web:443", "give each forward its own name"),
    ] {
        for mode in ["-T", "-N"] {
            let args = [mode, &web(&origin), &format!("-R{listen}:{origin}")];
            let ended = ssh(&site, server.ssh, &args).run().await;
            assert!(!ended.status.success() && ended.stderr.contains(why), "{ended:#?}");
        }
    }
    server.holds(0).await;

    for command in [&[][..], &["ls"]] {
        let ended = ssh(&site, server.ssh, &["-T"]).args(command).run().await;
        assert!(ended.status.code() == Some(1) && ended.stderr.contains("ssh -R web:80"), "{ended:#?}");
    }
    let stranger = with_key(Program::new("ssh"), &site, server.ssh, &site.new_key("stranger").path);
    assert!(stranger.run().await.stderr.contains("Permission denied (publickey)"));
    let outward = ssh(&site, server.ssh, &[&format!("-W{origin}")]).run().await;
    assert!(!outward.status.success() && origin.accepted() == 0, "{outward:#?}");
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn changes_to_authorized_keys_are_told_and_applied() {
    let stage = Stage::start(&[], &[]).await;
    stage.ssh.printed("web ").await;
    stage.site.grant(r#"name="web""#);
    stage.ssh.printed(&format!("web http://web.{DOMAIN}")).await;
    stage.site.write("authorized_keys", stage.site.new_key("other").line());
    let ended = stage.ssh.finish().await;
    assert!(ended.stderr.contains("the key was removed"), "{ended:#?}");
    stage.server.holds(0).await;
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn an_origin_that_is_down_is_named_and_one_that_returns_is_served() {
    let mut stage = Stage::start(&["--origin-wait=200ms"], &[]).await;
    stage.origin.kill().await;
    assert_eq!(stage.visitor.post("/", "x").await.error(), (502, "origin-refused"));
    stage.origin.resume().await;
    stage.visitor.post("/", "x").await.echo();
}

#[tokio::test]
#[ignore = "needs ssh"]
async fn half_a_minute_over_a_passphrase_is_no_harm_and_neither_is_a_quiet_link() {
    let quiet = Stage::start(&[], &["-N"]).await;
    let (site, server) = (&quiet.site, &quiet.server);
    let prepare = "cp \"$0\" locked && ssh-keygen -q -p -P '' -N sesame -f locked && \
                   printf '#!/bin/sh\\nsleep 30\\necho sesame\\n' > typist && chmod +x typist";
    let shell = Program::new("sh").args(["-c", prepare]).arg(&site.key.path);
    shell.directory(site.path("")).run().await.success();

    let program = Program::new("ssh")
        .args(["-oBatchMode=no", &format!("-Rlate:80:{}", quiet.origin)])
        .env("SSH_ASKPASS", site.path("typist"))
        .env("SSH_ASKPASS_REQUIRE", "force");
    let (began, ssh) = (Instant::now(), with_key(program, site, server.ssh, &site.path("locked")).spawn());
    let printed = async || ssh.stdout().contains("late http://").then_some(());
    eventually_within(secs(30) + DEADLINE, "ssh prints its URL", printed).await;
    assert!(began.elapsed() >= secs(30));
    server.visit(site.host("late")).echo().await;
    quiet.visitor.echo().await;
}
