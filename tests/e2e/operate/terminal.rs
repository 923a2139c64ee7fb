//! What the agent shows: piped, as JSON, and in a real terminal.

use serde_json::Value;

use super::assert_has;
use crate::harness::*;

#[tokio::test]
async fn piped_it_prints_only_names_and_urls() {
    let origin = Origin::start().await;
    let scene = Scene::of(&origin).await;
    scene.visitor.served().await;
    scene.agent.stop().await;
    assert_eq!(scene.agent.finish().await.stdout, format!("web http://{}\n", scene.site.host("web")));
}

#[tokio::test]
async fn json_reports_urls_links_and_requests() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let blue = site.server("blue").start().await;
    let agent = site.agent().tunnel("web", &origin).args(["--json"]).spawn().await;
    let event = async |text: &str| serde_json::from_str::<Value>(&agent.printed(text).await).unwrap();
    assert_eq!(event(r#""type":"url""#).await["url"], format!("http://{}", site.host("web")));
    assert_eq!(event(r#""state":"up""#).await["links"][0]["colour"], "blue");

    blue.visit(site.host("web")).post("/orders?card=1234", "x").await;
    let request = event(r#""type":"request""#).await;
    assert_eq!([&request["name"], &request["method"], &request["path"]], ["web", "POST", "/orders"]);
    assert!(request["status"] == 200 && request["ms"].as_f64().unwrap() > 0.0, "{request}");
    blue.kill().await;
    event(r#""state":"down""#).await;
    assert!(agent.stdout().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
}

struct Terminal {
    tmux: Program,
    _server: Process,
}

impl Terminal {
    async fn with_agent(site: &Site, origin: &Origin, variable: &str) -> Self {
        let tmux = Program::new("tmux").args(["-u", "-S", "socket"]);
        let server = tmux.clone().arg("-D").spawn();
        until("tmux listens", async || tmux.home().join("socket").exists()).await;
        let session =
            tmux.clone().args(["new-session", "-d", "-x", "100", "-y", "24", "env", variable, TEALWAY]);
        let agent =
            session.args(["agent", "--server", SERVERS, "--dns", &site.dns.address.to_string(), "--key"]);
        agent.arg(&site.key.path).arg(format!("web={origin}")).run().await.success();
        Self { tmux, _server: server }
    }

    async fn does(&self, args: &[&str]) -> String {
        self.tmux.clone().args(args).run().await.success()
    }

    /// The screen, once one line has all of these words.
    async fn shows(&self, words: &[&str]) -> String {
        eventually(&format!("the terminal shows {words:?}"), async || {
            tokio::time::sleep(millis(150)).await;
            let screen = self.does(&["capture-pane", "-p", "-J"]).await;
            screen.lines().any(|line| words.iter().all(|word| line.contains(word))).then_some(screen)
        })
        .await
    }

    async fn has_colour(&self) -> bool {
        self.does(&["capture-pane", "-p", "-e"]).await.contains("\x1b[3")
    }
}

#[tokio::test]
#[ignore = "needs tmux"]
async fn a_terminal_shows_urls_links_and_requests_live() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    let (blue, green) = (site.server("blue").start().await, site.server("green").start().await);
    let terminal = Terminal::with_agent(&site, &origin, "ANY=1").await;
    terminal.shows(&["web", &format!("http://{}", site.host("web"))]).await;
    terminal.shows(&["blue", " up ", " ms"]).await;
    terminal.shows(&["green", " up ", " ms"]).await;
    assert!(terminal.has_colour().await);

    let visitor = blue.visit(site.host("web"));
    for number in 0..30 {
        visitor.get(&format!("/page/{number}/{}", "x".repeat(number * 4))).await;
    }
    visitor.post("/last", "x").await;
    let screen = terminal.shows(&["POST", "/last", "200", " ms"]).await;
    println!("{screen}");
    assert_has(&screen, &["Tealway", "online", "/page/29/"]);
    assert!(!screen.contains("/page/0/"), "{screen}");

    terminal.does(&["resize-window", "-x", "40", "-y", "30"]).await;
    green.kill().await;
    terminal.shows(&["no spare link"]).await;
    terminal.shows(&[&format!("http://{}", site.host("web"))]).await;
}

#[tokio::test]
#[ignore = "needs tmux"]
async fn a_terminal_says_why_there_is_no_url_and_respects_no_color() {
    let (site, origin) = (Site::new().await, Origin::start().await);
    site.write("authorized_keys", site.new_key("other").line());
    let _blue = site.server("blue").start().await;
    let terminal = Terminal::with_agent(&site, &origin, "NO_COLOR=1").await;
    terminal.shows(&["down", "authorized_keys", &site.key.line()]).await;
    println!("{}", terminal.shows(&["ERROR"]).await);
    assert!(!terminal.has_colour().await);
}
