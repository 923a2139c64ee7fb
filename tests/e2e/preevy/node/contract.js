// All that Preevy's agent and command line ask of a tunnel server.

import { deepEqual, equal, ok, rejects } from "node:assert/strict";
import crypto from "node:crypto";
import { once } from "node:events";
import { test } from "node:test";
import zlib from "node:zlib";
import { Agent, Profile, encode, origin, relayed, send, stage, visit } from "./client.js";

const AUTH = `https://auth.${stage.domain}`;
const TAG = '<script src="/a.js" defer></script>';
const INJECT = `inject=${encode([{ src: "/a.js", defer: true }])}`;

/**
 * A new profile with one tunnel, `web`.
 * @param {import("node:test").TestContext} t
 * @param {string} parameters
 * @param {import("node:http").RequestListener} [listener]
 */
async function publish(t, parameters, listener) {
  const profile = new Profile();
  const [agent, port] = await Promise.all([Agent.connect(t, profile), origin(t, listener)]);
  await agent.forward(`/web#${parameters}`, port);
  return { profile, agent, port, url: profile.url("web") };
}

/** @param {string} token */
const bearer = (token) => ({ headers: { authorization: `Bearer ${token}` } });

for (const type of /** @type {const} */ (["ed25519", "rsa", "ecdsa"])) {
  test(`an ${type} key gets its id, and signs for its private tunnel`, async (t) => {
    const profile = new Profile(type);
    const agent = await Agent.connect(t, profile);
    const [hello, urls] = await Promise.all([agent.exec("hello"), agent.exec("tunnel-url web-env1  /b")]);
    deepEqual(hello, {
      clientId: profile.id,
      tunnels: {},
      rootUrl: `https://${stage.domain}/`,
      baseUrl: { hostname: stage.domain, port: "", protocol: "https:" },
    });
    deepEqual(urls, { "web-env1": profile.url("web-env1"), "/b": profile.url("b") });

    await agent.forward("/preevy_proxy-env1#access=private", await origin(t));
    const url = `${profile.url("preevy_proxy-env1")}/tunnels?next=//x`;
    const seen = (await visit(url, bearer(profile.token()))).json();
    deepEqual([seen.url, seen.headers.authorization], ["/tunnels?next=//x", undefined]);
    equal((await visit(url, bearer(profile.token(-60)))).status, 401);
    equal((await visit(url, bearer(new Profile().token()))).status, 307);
  });
}

test("other commands and shells are refused, and commands never run out", async (t) => {
  const { agent } = await publish(t, "access=public");
  deepEqual(await agent.exec("tunnel-url "), {});
  await rejects(agent.exec("tunnel-url"), /Unable to exec/);
  await rejects(agent.exec("ls"), /Unable to exec/);
  for (let round = 0; round < 40; round++) await agent.exec("hello");
  const idle = await Agent.connect(t, new Profile());
  ok(await new Promise((resolve) => idle.ssh.shell(resolve)));
});

test("TLS is SSH by ALPN under any name, and without ALPN under the SSH names", async (t) => {
  for (const options of [{ servername: `any.${stage.domain}` }, { servername: stage.sshHost, ALPNProtocols: [] }]) {
    const profile = new Profile();
    equal((await (await Agent.connect(t, profile, options)).exec("hello")).clientId, profile.id);
  }
});

test("hello lists this connection's forwards as they were written", async (t) => {
  const { profile, agent, port } = await publish(t, "access=public");
  const second = await Agent.connect(t, profile);
  const paths = ["bare", "//two", `/padded#meta=${encode({})}=#ignored`];
  await Promise.all(paths.map((path) => second.forward(path, port)));
  const hello = await second.exec("hello");
  const [bare, two, padded] = ["bare", "two", "padded"].map((name) => profile.url(name));
  deepEqual(hello.tunnels, { [paths[0]]: bare, [paths[1]]: two, [paths[2]]: padded });
  for (const url of [bare, two, padded]) equal((await visit(url)).status, 200);
  deepEqual((await agent.exec("hello")).tunnels, { "/web#access=public": profile.url("web") });

  await agent.forward("/Café.1", port);
  const odd = (await agent.exec("tunnel-url Café.1"))["Café.1"];
  equal((await visit(odd)).status, 200);
});

test("bad and repeated forwards are refused, and the link goes on", async (t) => {
  const { profile, agent, port, url } = await publish(t, "access=public");
  const badRegex = `/a#inject=${encode([{ src: "a", pathRegex: "(" }])}`;
  for (const path of ["/a#", "/a#access=private;", "/a#x=1", "/a#access=open", "/a#meta=ew", badRegex, "web"]) {
    await rejects(agent.forward(path, port), /Unable to bind/, path);
  }
  await rejects((await Agent.connect(t, profile)).forward("/web", port), /Unable to bind/);
  equal((await visit(url)).status, 200);
});

test("a name is free as soon as its cancel is acknowledged", async (t) => {
  const { agent, port, url } = await publish(t, "access=public");
  await rejects(agent.cancel("/web"));
  await agent.cancel("/web#access=public");
  await agent.forward("/web#access=private", port);
  equal((await visit(url)).status, 307);
});

test("requests and upgrades pass, and a dead backend is an error", async (t) => {
  const { profile, agent, url } = await publish(t, "access=public");
  const host = new URL(url).host.toUpperCase();
  const { url: path, headers } = (await visit(`${url}a//b`, { headers: { host } })).json();
  equal(path, "/a//b");
  const forwarded = ["host", "for", "proto", "port"].map((name) => headers[`x-forwarded-${name}`]);
  deepEqual([headers.host, ...forwarded], [host, host, "127.0.0.1", "https", "443"]);

  for (const upgrade of ["websocket", "tcp"]) {
    const [, socket] = await once(send(url, { headers: { connection: "upgrade", upgrade } }), "upgrade");
    equal(Buffer.concat(await socket.end("ping").toArray()).toString(), "ping");
  }
  await agent.forward("/dead", await origin(t, (request) => request.socket.resetAndDestroy()));
  equal((await visit(profile.url("dead"))).status, 502);
});

test("a private tunnel asks in Preevy's words", async (t) => {
  const { profile, url } = await publish(t, "access=private");
  const away = await visit(`${url}a?b=c`);
  const login = `${AUTH}/login?env=web-${profile.id}&returnPath=%2Fa%3Fb%3Dc`;
  deepEqual([away.status, away.text, away.headers.location], [307, "Redirected", login]);
  const hinted = await visit(`${url}?_preevy_auth_hint=basic`, { headers: { accept: "application/json" } });
  deepEqual([hinted.status, hinted.json()], [401, { message: "Unauthorized" }]);
  equal(hinted.headers["www-authenticate"], 'Basic realm="Secure Area"');

  equal((await visit(url, { method: "OPTIONS" })).status, 200);
  equal((await visit(url, { auth: `someone:${profile.token()}` })).status, 307);
  equal((await visit(url, { auth: `x-preevy-profile-key:${profile.token()}` })).json().url, "/");
  const headers = { cookie: `preevy-saas-jwt=${profile.token()}`, authorization: "Mine own" };
  equal((await visit(url, { headers })).json().headers.authorization, "Mine own");
});

test("a browser's password becomes Preevy's cookie", async (t) => {
  const { profile, url } = await publish(t, "access=private");
  const browser = { auth: `x-preevy-profile-key:${profile.token()}`, headers: { "user-agent": "Safari" } };
  const first = await visit(`${url}a?_preevy_auth_hint=basic&b=c`, browser);
  const [session, signature] = (first.headers["set-cookie"] ?? []).map((line) => line.split("; "));
  deepEqual(session.slice(1), ["Path=/", `Domain=${stage.domain}`, "SameSite=None", "Secure", "HttpOnly"]);
  const name = `preevy-${profile.thumbprint}`;
  equal(JSON.parse(session[0].slice(name.length + 1)).role, "admin");
  const tag = crypto.createHmac("sha1", stage.cookieSecret).update(session[0]).digest("base64url");
  equal(signature[0], `${name}.sig=${tag}`);

  const headers = { cookie: `${session[0]}; ${signature[0]}`, authorization: "Bearer the origin's own" };
  const second = await visit(first.headers.location ?? "", { headers });
  deepEqual([first.status, second.status, second.headers.location], [307, 302, `${url}a?b=c`]);
  equal((await visit(url, { headers })).json().headers.authorization, headers.authorization);
  equal((await visit(url, { ...browser, method: "POST" })).status, 200);
});

test("the server's own routes answer on both colours", async (t) => {
  const meta = { service: "web", project: "shop", port: 80 };
  const { profile, agent, port, url } = await publish(t, `meta=${encode(meta)};access=private`);
  await agent.forward("/api", port);
  await relayed(profile.url("api"));
  const [login, list] = [`${AUTH}/login?env=web-${profile.id}`, `${AUTH}/profiles/${profile.thumbprint}/tunnels`];
  for (const { https } of [stage.blue, stage.green]) {
    const [anybody, owner] = [{ port: https }, { port: https, ...bearer(profile.token()) }];
    equal((await visit(`https://api.${stage.domain}/healthz`, anybody)).text, "OK");
    const given = await visit(login, owner);
    deepEqual([given.status, given.headers.location, given.headers["set-cookie"]?.length], [302, url, 2]);
    deepEqual((await visit(list, owner)).json(), [
      { envId: "env1", hostname: `api-${profile.id}`, access: "public" },
      { envId: "env1", hostname: `web-${profile.id}`, access: "private", meta },
    ]);
    for (const [page, options, status] of /** @type {const} */ ([
      [login, anybody, 401],
      [`${login}x`, owner, 404],
      [`${login}&returnPath=elsewhere.test`, owner, 400],
      [`${login}&returnPath=//elsewhere.test`, owner, 400],
      [list, anybody, 401],
      [list, { port: https, ...bearer(new Profile().token()) }, 401],
      [`${AUTH}/profiles/${new Profile().thumbprint}/tunnels`, anybody, 404],
    ])) {
      const answer = await visit(page, options);
      deepEqual([answer.status, answer.json().statusCode], [status, status], page);
    }
  }
});

test("scripts go into the pages that match, on both colours", async (t) => {
  const scripts = [{ src: "/a.js", defer: true }, { src: "/b.js?x&y", async: true, pathRegex: "^(?!/no).*b=1" }];
  const { url } = await publish(t, `inject=${encode(scripts)}`, (request, response) => {
    response.setHeader("content-type", request.url === "/text" ? "text/plain" : "Text/HTML");
    response.end("<head></head>");
  });
  await relayed(url);
  for (const { https: port } of [stage.blue, stage.green]) {
    equal((await visit(`${url}?b=1`, { port })).text, `<head>${TAG}<script src="/b.js?x&y" async></script></head>`);
    equal((await visit(`${url}no?b=1`, { port })).text, `<head>${TAG}</head>`);
    const text = await visit(`${url}text`, { port });
    deepEqual([text.text, text.headers["content-length"]], ["<head></head>", "13"]);
  }
});

test("an injected page has its own ETag, and no length or ranges", async (t) => {
  const { url } = await publish(t, INJECT, ({ headers }, response) => {
    response.setHeader("etag", '"abc"').setHeader("x-offered", headers["accept-encoding"] ?? "");
    if (headers["if-none-match"] === '"abc"') return response.writeHead(304).end();
    const page = { "content-type": "text/html; charset=latin1", "content-length": 7, "accept-ranges": "bytes" };
    response.writeHead(headers.range ? 206 : 200, page).end(Buffer.from("<head>é", "latin1"));
  });
  const etag = '"abc+preevy:3yb5xu"';
  for (const method of ["GET", "HEAD"]) {
    const { headers, body } = await visit(url, { method, headers: { "accept-encoding": "gzip, zstd, br;q=1" } });
    deepEqual([headers.etag, headers["content-length"], headers["accept-ranges"]], [etag, undefined, undefined]);
    equal(headers["x-offered"], "gzip");
    equal(body.toString("latin1"), method === "GET" ? `<head>${TAG}é` : "");
  }
  const same = await visit(url, { headers: { "if-none-match": etag } });
  deepEqual([same.status, same.headers.etag], [304, etag]);
  equal((await visit(url, { headers: { "if-none-match": '"abc+preevy:other"' } })).status, 200);
  equal((await visit(url, { headers: { range: "bytes=0-6" } })).body.length, 7);
});

for (const [coding, pack, unpack] of /** @type {const} */ ([
  ["identity", undefined, undefined],
  ["gzip", zlib.createGzip, zlib.createGunzip],
  ["deflate", zlib.createDeflate, zlib.createInflate],
  ["br", zlib.createBrotliCompress, zlib.createBrotliDecompress],
])) {
  test(`a page in ${coding} is streamed, and one that breaks off looks broken`, async (t) => {
    const rest = crypto.randomBytes(100_000).toString("hex");
    let [finish, breakOff] = [() => {}, () => {}];
    const { url } = await publish(t, INJECT, (_, response) => {
      response.writeHead(200, { "content-type": "text/html", "content-encoding": coding });
      const packer = pack?.();
      packer?.pipe(response);
      (packer ?? response).write("<html><head><title>");
      packer?.flush();
      [finish, breakOff] = [() => void (packer ?? response).end(rest), () => void response.destroy()];
    });
    const start = `<html><head>${TAG}<title>`;
    const [response] = await once(send(url), "response");
    equal(response.headers["content-encoding"], coding);
    let page = "";
    for await (const piece of unpack ? response.pipe(unpack()) : response) {
      page += piece;
      if (page === start) finish();
    }
    ok(page === start + rest);

    const [broken] = await once(send(url).on("error", () => {}), "response");
    breakOff();
    await rejects(broken.toArray(), /aborted/);
  });
}
