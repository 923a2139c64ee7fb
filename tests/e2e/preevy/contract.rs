//! Runs the programs in `node/`, once `npm install --ignore-scripts` has been run there.

use std::path::Path;

use serde_json::json;

use super::*;

const SSH_HOST: &str = "door.test";
const COOKIE_SECRET: &str = "first";

/// Runs a program against blue and green, which relay for each other. Its clients connect to blue.
async fn run(program: &str, transport: &str, secrets: Option<&str>) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/preevy/node");
    assert!(
        folder.join("node_modules").exists(),
        "run `npm install --ignore-scripts` in {}",
        folder.display()
    );
    let (site, authority) = (Site::new().await, Authority::new());
    let leaf = authority.issue(&[DOMAIN, &format!("*.{DOMAIN}"), SSH_HOST]);
    let start = async |colour| {
        let server = server(&site, colour).relay().env("SSH_HOSTNAMES", format!("{DOMAIN},{SSH_HOST}"));
        let server = server.env("TLS_CERT", &leaf.certificate).env("TLS_KEY", &leaf.key);
        let server = server.env("COOKIE_SECRETS", secrets.unwrap_or_default());
        let (https, base) = (format!("--https={}", free_address()), format!("--public-url=https://{DOMAIN}"));
        server.args([&https, &base, "--allow-any-key"]).start().await
    };
    let (blue, green) = (start("blue").await, start("green").await);
    green.has_peers(1).await;
    let ports = |server: &Server| json!({ "ssh": server.ssh.port(), "https": server.https.unwrap().port() });
    let stage = json!({
        "transport": transport, "domain": DOMAIN, "sshHost": SSH_HOST, "cookieSecret": COOKIE_SECRET,
        "ca": authority.pem(), "hostKey": site.host_key.line(), "blue": ports(&blue), "green": ports(&green),
    });
    let node = Program::new("node").arg("--test-reporter=tap").arg(folder.join(program));
    let node = node.env("STAGE", stage.to_string()).spawn();
    eventually_within(5 * DEADLINE, "node ends", async || node.exit_status()).await;
    let ended = node.finish().await;
    assert!(ended.status.success() && ended.stdout.contains("# fail 0"), "{}{}", ended.stdout, ended.stderr);
}

#[tokio::test]
#[ignore = "needs node"]
async fn ssh2_goes_through_the_contract_over_plain_ssh() {
    run("contract.js", "ssh", Some(COOKIE_SECRET)).await;
}

#[tokio::test]
#[ignore = "needs node"]
async fn ssh2_goes_through_the_contract_over_tls() {
    run("contract.js", "tls", Some(COOKIE_SECRET)).await;
}

#[tokio::test]
#[ignore = "needs node and chromium"]
async fn a_browser_logs_in_once_for_both_colours() {
    run("browser.js", "tls", None).await;
}
