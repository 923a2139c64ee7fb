// The login, in headless Chromium: the one on PATH.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { test } from "node:test";
import { chromium } from "playwright-core";
import { Agent, Profile, encode, origin, relayed, stage } from "./client.js";

test("one link opens all of a key's private tunnels, on both colours", async (t) => {
  const [owner, stranger] = [new Profile(), new Profile()];
  const port = await origin(t, ({ url, headers }, response) => {
    if (url === "/mark.js") return response.end("document.title = 'injected'");
    response.setHeader("content-type", "text/html");
    response.end(`<head></head><body>${headers["x-tealway-colour"]} ${url}`);
  });
  const [agent, other] = [await Agent.connect(t, owner), await Agent.connect(t, stranger)];
  await other.forward("/web#access=private", port);
  await agent.forward(`/web#access=private;inject=${encode([{ src: "/mark.js" }])}`, port);
  await agent.forward("/admin#access=private", port);
  await relayed(owner.url("admin"));

  const [blue, green] = [stage.blue, stage.green].map(({ https }) => `127.0.0.1:${https}`);
  const browser = await chromium.launch({
    executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
    args: [
      "--disable-gpu",
      "--disable-quic",
      `--host-resolver-rules=MAP web-*.${stage.domain} ${blue}, MAP *.${stage.domain} ${green}, MAP * ~NOTFOUND`,
    ],
  });
  t.after(() => browser.close());
  const page = await (await browser.newContext({ ignoreHTTPSErrors: true })).newPage();
  page.setDefaultTimeout(60_000);
  const status = async (/** @type {string} */ url) => (await page.goto(url))?.status();

  assert.equal(await status(owner.url("admin")), 401);
  // As `preevy urls` prints it. Blue gives the cookie, and green's login page has to accept it.
  const link = new URL("/orders?page=2&_preevy_auth_hint=basic", owner.url("web"));
  [link.username, link.password] = ["x-preevy-profile-key", owner.token()];
  assert.equal(await status(link.href), 200);
  assert.equal(page.url(), `${owner.url("web")}orders?page=2`);
  assert.deepEqual([await page.innerText("body"), await page.title()], ["blue /orders?page=2", "injected"]);

  assert.equal(await status(owner.url("admin")), 200);
  assert.equal(await page.innerText("body"), "green /");
  assert.equal(await status(stranger.url("web")), 401);
});
