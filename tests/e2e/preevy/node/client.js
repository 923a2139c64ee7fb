// A client that uses ssh2 as Preevy's agent does, and works out ids and tokens for itself.

import assert from "node:assert/strict";
import crypto from "node:crypto";
import { once } from "node:events";
import http from "node:http";
import https from "node:https";
import net from "node:net";
import tls from "node:tls";
import ssh2 from "ssh2";

/** @typedef {{ ssh: number, https: number }} Ports */
/** @typedef {import("node:test").TestContext} Test */

/**
 * What the Rust test has started.
 * @type {{ transport: "ssh" | "tls", domain: string, sshHost: string, cookieSecret: string, ca: string,
 *   hostKey: string, blue: Ports, green: Ports }}
 */
export const stage = JSON.parse(process.env.STAGE ?? "");

/** @param {unknown} value */
export const encode = (value) => Buffer.from(JSON.stringify(value)).toString("base64url");

export class Profile {
  /** @param {"ed25519" | "rsa" | "ecdsa"} type */
  constructor(type = "ed25519") {
    let parsed;
    // Now and then ssh2 writes a key that it cannot read.
    do {
      this.text = ssh2.utils.generateKeyPairSync(type, { bits: type === "rsa" ? 2048 : 256 }).private;
      parsed = ssh2.utils.parseKey(this.text);
    } while (parsed instanceof Error);
    this.algorithm = { ed25519: "EdDSA", rsa: "RS256", ecdsa: "ES256" }[type];
    this.key = crypto.createPrivateKey(parsed.getPrivatePEM());
    const digest = crypto.createHash("sha1").update(parsed.getPublicSSH()).digest("base64url");
    this.id = digest.replaceAll(/[-_]/g, "").slice(0, 8).toLowerCase();
    const { crv, e, kty, n, x, y } = this.key.export({ format: "jwk" });
    const jwk = crypto.createHash("sha256").update(JSON.stringify({ crv, e, kty, n, x, y }));
    this.thumbprint = `urn:ietf:params:oauth:jwk-thumbprint:sha-256:${jwk.digest("base64url")}`;
  }

  /** @param {string} name One that needs no hash. */
  url(name) {
    return `https://${name}-${this.id}.${stage.domain}/`;
  }

  token(lifetime = 60 * 86_400) {
    const iat = Math.floor(Date.now() / 1000);
    const claims = { iss: `preevy://${this.thumbprint}`, iat, exp: iat + lifetime };
    const message = `${encode({ alg: this.algorithm })}.${encode(claims)}`;
    const hash = this.algorithm === "EdDSA" ? null : "sha256";
    const signature = crypto.sign(hash, Buffer.from(message), { key: this.key, dsaEncoding: "ieee-p1363" });
    return `${message}.${signature.toString("base64url")}`;
  }
}

export class Agent {
  ssh = new ssh2.Client();
  /** @type {Map<string, number>} Each socket path's local port. */
  #forwards = new Map();

  /**
   * @param {Test} test
   * @param {Profile} profile
   * @param {tls.ConnectionOptions} [tlsOptions]
   */
  static async connect(test, profile, tlsOptions) {
    const agent = new Agent();
    const host = "127.0.0.1";
    const secure = { servername: stage.domain, ALPNProtocols: ["ssh"], ca: stage.ca, ...tlsOptions };
    const sock =
      stage.transport === "tls" || tlsOptions
        ? tls.connect({ host, port: stage.blue.https, ...secure })
        : net.connect(stage.blue.ssh, host);
    test.after(() => sock.destroy());
    agent.ssh.on("unix connection", ({ socketPath }, accept, reject) => {
      const port = agent.#forwards.get(socketPath);
      if (port === undefined) return reject();
      const channel = accept();
      const local = net.connect({ host, port, allowHalfOpen: true });
      local.on("error", () => channel.close());
      channel.on("close", () => local.destroy());
      channel.pipe(local).pipe(channel);
    });
    agent.ssh.connect({
      sock,
      username: "env1",
      privateKey: profile.text,
      keepaliveInterval: 15_000,
      readyTimeout: 60_000,
      hostVerifier: (/** @type {Buffer} */ key) => stage.hostKey.endsWith(key.toString("base64")),
    });
    await once(agent.ssh, "ready");
    return agent;
  }

  /**
   * @param {string} path
   * @param {number} port
   * @returns {Promise<void>}
   */
  forward(path, port) {
    return new Promise((resolve, reject) => {
      this.ssh.openssh_forwardInStreamLocal(path, (error) => {
        if (error) return reject(error);
        this.#forwards.set(path, port);
        resolve();
      });
    });
  }

  /**
   * @param {string} path
   * @returns {Promise<void>}
   */
  cancel(path) {
    return new Promise((resolve, reject) => {
      this.ssh.openssh_unforwardInStreamLocal(path, (error) => (error ? reject(error) : resolve()));
    });
  }

  /**
   * @param {string} command
   * @returns {Promise<any>}
   */
  exec(command) {
    return new Promise((resolve, reject) => {
      this.ssh.exec(command, (error, channel) => {
        if (error) return reject(error);
        let text = "";
        const exited = once(channel, "exit");
        channel.setEncoding("utf8").on("data", async (/** @type {string} */ piece) => {
          text += piece;
          if (!text.endsWith("\r\n")) return;
          assert.equal(text, `${JSON.stringify(JSON.parse(text))}\r\n`);
          assert.equal((await exited)[0], 0);
          channel.close();
          resolve(JSON.parse(text));
        });
      });
    });
  }
}

/** @type {http.RequestListener} */
const echo = ({ url, headers }, response) => response.end(JSON.stringify({ url, headers }));

/**
 * Starts an origin that also echoes on any upgraded connection, and gives its port.
 * @param {Test} test
 */
export async function origin(test, listener = echo) {
  const server = http.createServer(listener).listen(0, "127.0.0.1");
  server.on("upgrade", ({ headers }, socket) => {
    socket.write(`HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: ${headers.upgrade}\r\n\r\n`);
    socket.on("error", () => {}).pipe(socket);
  });
  test.after(() => server.close().closeAllConnections());
  await once(server, "listening");
  return /** @type {net.AddressInfo} */ (server.address()).port;
}

/**
 * Sends a request to blue, unless the options name another port.
 * @param {string} url
 * @param {https.RequestOptions} [options]
 */
export function send(url, options = {}) {
  const { host, origin: base } = new URL(url);
  const where = { host: "127.0.0.1", port: stage.blue.https, path: url.slice(base.length), agent: false };
  // Node's check of a certificate has no use for the odd labels that Preevy makes.
  const secure = { ca: stage.ca, servername: `any.${stage.domain}` };
  return https.request({ ...where, ...secure, ...options, headers: { host, ...options.headers } }).end();
}

/**
 * @param {string} url
 * @param {https.RequestOptions} [options]
 */
export async function visit(url, options) {
  const [response] = /** @type {[http.IncomingMessage]} */ (await once(send(url, options), "response"));
  const body = Buffer.concat(await response.toArray());
  const text = body.toString();
  return { status: response.statusCode, headers: response.headers, body, text, json: () => JSON.parse(text) };
}

/**
 * Waits until green has heard of a tunnel from blue.
 * @param {string} url
 */
export async function relayed(url) {
  while ((await visit(url, { port: stage.green.https })).status === 404) {
    await new Promise((resolve) => setTimeout(resolve, 50));
  }
}
