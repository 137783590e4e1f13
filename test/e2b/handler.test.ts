import { execFile } from "node:child_process";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer as createHttpServer } from "node:http";
import { createServer } from "node:https";
import { connect, type AddressInfo } from "node:net";
import { join } from "node:path";
import { promisify } from "node:util";
import { AuthenticationError, Sandbox } from "e2b";
import { beforeAll, describe, expect, it } from "vitest";
import { createE2bHandler } from "../../src/e2b/index.js";
import { API_KEY, eventually, headersOf, transcript, useServer } from "./server.js";

const server = useServer();
let open: Sandbox;
let closed: Sandbox;

beforeAll(async () => {
  const network = { allowPublicTraffic: false, maskRequestHost: "inner.test:${PORT}" };
  [open, closed] = await Promise.all([Sandbox.create(), Sandbox.create({ network })]);
});

describe("createE2bHandler", () => {
  it("keeps an idle connection for longer than the Python SDK does", async ({ onTestFinished }) => {
    const plain = createHttpServer(server.handler).listen(0, "127.0.0.1");
    onTestFinished(() => void plain.close());
    await once(plain, "listening");
    const accepted = once(plain, "connection");
    await (await fetch(`http://127.0.0.1:${(plain.address() as AddressInfo).port}/health`)).text();
    const [socket] = await accepted;
    await expect.poll(() => socket.timeout).toBeGreaterThan(300_000);
  });

  it.each([
    [undefined, /apiKey/],
    [{ apiKey: "" }, /apiKey/],
    [{ apiKey: "secret\n" }, /^(?!.*secret).*apiKey/s],
    [{ apiKey: "k", domain: "https://a.test" }, /domain/],
    [{ apiKey: "k", templates: { base: 1 } }, /templates\.base/],
    [{ apiKey: "k", port: 1 }, /port/],
    [{ apiKey: "k", allowOut: ["trainer:8100"] }, /allowOut.*no scheme or port/],
    [{ apiKey: "k", allowOut: ["trainer"], offline: true }, /allowOut.*offline/],
  ])("refuses the options %o", (options, message) => {
    expect(() => createE2bHandler(options as never)).toThrow(
      expect.objectContaining({
        code: "invalid_argument",
        message: expect.stringMatching(message),
      }),
    );
  });

  it("needs the API key, for which a sandbox's token does not stand in", async () => {
    await expect(Sandbox.create({ apiKey: "e2b_00" })).rejects.toBeInstanceOf(AuthenticationError);
    const token = headersOf(open)["x-access-token"]!;
    for (const headers of [{}, { "x-api-key": `${API_KEY}0` }, { "x-api-key": token }]) {
      expect((await server.send("/v2/sandboxes", { headers })).status).toBe(401);
    }
    expect((await server.send("/v2/sandboxes", { headers: headersOf(open) })).status).toBe(501);
  });

  it("finds the sandbox that older SDKs mean", async () => {
    const { sandboxId } = open;
    const named = {
      method: "POST",
      headers: { "x-api-key": API_KEY, "e2b-sandbox-id": sandboxId },
    };
    const connected = await server.send(`/sandboxes/${sandboxId}/connect`, named);
    const read = (token: string) =>
      server.send("/files?path=/etc/hostname", { headers: { "x-access-token": token } });
    expect((await read(connected.json().envdAccessToken)).text).toContain(sandboxId);
    expect((await read("of no sandbox")).status).toBe(502);
  });

  it("lets only a sandbox's own token into it", async () => {
    const read = async (token: string) => {
      const headers = { "e2b-sandbox-id": open.sandboxId, "x-access-token": token };
      return (await server.send("/files?path=/etc/passwd", { headers })).status;
    };
    const [own, other] = [open, closed].map((box) => headersOf(box)["x-access-token"]!);
    expect(await Promise.all([own!, other!, API_KEY, ""].map(read))).toEqual([200, 401, 401, 401]);
  });

  it.each([
    [400, /not usable JSON/, "{"],
    [400, /not usable JSON|templateID/, `{"x":${"[".repeat(200_000)}${"]".repeat(200_000)}}`],
    [413, /larger than/, " ".repeat(5 << 20)],
    [400, /"timeout".*-1/, { templateID: "base", timeout: -1 }],
    [400, /env/, { templateID: "base", envVars: { "A=B": "" } }],
    [400, /reserved/, { templateID: "base", metadata: { "agentenv.e2b": "" } }],
    [404, /no template or snapshot/, { templateID: "../absent" }],
    [403, /offline/, { templateID: "base", network: { allowOut: ["a.test"] } }],
    [501, /egressProxy/, { templateID: "base", network: { egressProxy: { address: "a.test:1" } } }],
    [400, /no volume "v"/, { templateID: "base", volumeMounts: [{ name: "v", path: "/v" }] }],
    [501, /pausedRetention/, { templateID: "base", pausedRetentionSeconds: 3600 }],
  ])("answers %i %s to a bad request for a sandbox", async (code, message, body) => {
    const reply = await server.rest("POST", "/v2/sandboxes", body);
    expect([reply.status, reply.json()]).toEqual([
      code,
      { code, message: expect.stringMatching(message) },
    ]);
  });

  it("serves the routes of older SDKs, and names one that it lacks", async () => {
    expect((await server.rest("GET", "/sandboxes")).json()).toHaveLength(2);
    expect((await server.rest("POST", `/sandboxes/${open.sandboxId}/connect`)).status).toBe(200);
    expect((await server.rest("GET", "/sandboxes/%zz")).status).toBe(404);
    expect((await server.rest("POST", "/secrets")).json().message).toMatch(/POST \/secrets/);
  });

  it("can be mounted on node:https", async () => {
    const run = promisify(execFile);
    const pem = join(server.rig.home, "server.pem");
    const subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1";
    const options = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes ${subject}`;
    await run("openssl", [...options.split(" "), "-keyout", `${pem}.key`, "-out", pem]);
    const [cert, key] = await Promise.all([readFile(pem), readFile(`${pem}.key`)]);
    await using secure = createServer({ cert, key }, server.handler).listen(0, "127.0.0.1");
    await once(secure, "listening");
    const url = `https://127.0.0.1:${(secure.address() as AddressInfo).port}`;
    const script = `
      const box = await (await import("e2b")).Sandbox.connect(process.argv[1]);
      await box.files.write("note", "over TLS");
      process.stdout.write((await box.commands.run("cat note")).stdout);`;
    const env = { ...server.env, E2B_API_URL: url, E2B_SANDBOX_URL: url, NODE_EXTRA_CA_CERTS: pem };
    const args = ["--input-type=module", "-e", script, open.sandboxId];
    const { stdout } = await run(process.execPath, args, { env, cwd: import.meta.dirname });
    expect(stdout).toBe("over TLS");
  });
});

describe("a sandbox's ports", () => {
  const CGI =
    '#!/bin/sh\nprintf "Content-Type: text/plain\\r\\n\\r\\n$HTTP_HOST $QUERY_STRING "; cat';

  async function serve(box: Sandbox, headers: Record<string, string>) {
    await box.files.write("cgi-bin/echo", CGI);
    await box.commands.run("chmod +x cgi-bin/echo && httpd -p 8000");
    return eventually(async () => {
      const reply = await server.send("/cgi-bin/echo?q=1", {
        method: "POST",
        headers,
        body: "body",
      });
      expect(reply.status).toBe(200);
      return reply.text;
    });
  }

  it("are reached by the name that getHost gives", async () => {
    const host = open.getHost(8000);
    expect(host).toBe(`8000-${open.sandboxId}.localhost:${new URL(server.url).port}`);
    const early = await server.send("/", { headers: { host } });
    expect(early.json()).toMatchObject({ code: 502, port: 8000 });
    expect(await serve(open, { host })).toBe(`${host} q=1 body`);
  });

  it("need the traffic token unless they are public", async () => {
    const target = { "e2b-sandbox-id": closed.sandboxId, "e2b-sandbox-port": "8000" };
    const headers = { ...target, "e2b-traffic-access-token": closed.trafficAccessToken! };
    expect(await serve(closed, headers)).toBe("inner.test:8000 q=1 body");
    expect((await server.send("/", { headers: target })).status).toBe(403);
  });

  it("carry an upgraded connection both ways", async () => {
    const upgrade = (host: string) => {
      const [socket, received] = [connect(+new URL(server.url).port, "127.0.0.1"), transcript()];
      socket.write(
        `GET /chat HTTP/1.1\r\nHost: ${host}\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n`,
      );
      return { socket: socket.on("data", received.add), received };
    };
    expect(await upgrade(closed.getHost(9000)).received.until("}")).toMatch(/^HTTP\/1.1 403/);

    await open.commands.run("nc -l -p 9000 -e cat", { background: true });
    await eventually(() => open.commands.run("netstat -ltn | grep :9000"));
    const { socket, received } = upgrade(open.getHost(9000));
    expect(await received.until("\r\n\r\n")).toMatch(/^GET \/chat HTTP\/1.1\r\n.*upgrade: echo/s);
    socket.write("ping");
    await received.until("ping");
    await Promise.all([once(socket, "close"), open.kill()]);
  });
});
