import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect } from "node:net";
import { buffer, text } from "node:stream/consumers";
import { beforeAll, expect, test } from "vitest";
import { unwrap } from "../../src/index.js";
import { sh } from "../support/guest-tools.js";
import { failureOf } from "../support/rig.js";
import { md5, readUntil, until, useSandbox } from "./support.js";

const shared = useSandbox();
const [ECHO, SUM, FLOOD, ONLY_V6, UPGRADE, HTTP] = [7001, 7002, 7003, 7004, 7005, 80];

beforeAll(async () => {
  const upgrade = `while read l && [ \${#l} -gt 1 ]; do :; done; printf "HTTP/1.1 101 OK\\r\\n\\r\\n"; cat`;
  const servers = [
    `helper serve 4 ${ECHO} cat`,
    `helper serve 4 ${SUM} md5sum`,
    `helper serve 4 ${FLOOD} 'head -c 24000000 /dev/zero; touch /tmp/flooded'`,
    `helper serve 6 ${ONLY_V6} 'echo six'`,
    `helper serve 4 ${UPGRADE} '${upgrade}'`,
    `mkdir /www; echo hello > /www/index.html; httpd -p ${HTTP} -h /www`,
  ];
  await sh(shared.sandbox, servers.join(" && "));
});

const dial = (port: number) => unwrap(shared.sandbox.connect(port));

test("a half-closed connection still gets its answer", async () => {
  const data = randomBytes(2 << 20);
  expect(await text((await dial(SUM)).end(data))).toContain(md5(data));
});

test("reaches a server on ::1, and says when there is none", async () => {
  expect(await text(await dial(ONLY_V6))).toBe("six\n");
  const refused = await failureOf(shared.sandbox.connect(9));
  expect(refused).toMatchObject({ code: "unavailable", fault: "guest" });
  expect((await failureOf(shared.sandbox.connect(70_000))).code).toBe("invalid_argument");
});

test("writing to a server that has gone ends in an error", async () => {
  const stream = (await dial(ONLY_V6)).resume();
  const write = () => stream.write(Buffer.alloc(1 << 20));
  stream.on("drain", write);
  write();
  expect(await once(stream, "error")).toMatchObject([{ code: "unavailable", fault: "guest" }]);
});

test("a reader that waits holds the server back", async () => {
  const stream = await dial(FLOOD);
  const blocked = "grep -qs -e wait_woken -e sk_stream /proc/$(pidof head)/wchan";
  await sh(shared.sandbox, `${until(blocked)}; usleep 300000; [ ! -e /tmp/flooded ]`);
  expect((await buffer(stream)).length).toBe(24_000_000);
});

test("expose serves HTTP to many clients, until it is disposed", async () => {
  const exposed = await unwrap(shared.sandbox.expose(HTTP));
  expect(exposed.url).toMatch(/^http:\/\/127\.0\.0\.1:\d+$/);
  const get = async () => (await fetch(exposed.url)).text();
  expect(new Set(await Promise.all(Array.from({ length: 20 }, get)))).toEqual(new Set(["hello\n"]));
  const taken = shared.sandbox.expose(HTTP, { hostPort: exposed.hostPort });
  expect((await failureOf(taken)).code).toBe("already_exists");
  await exposed[Symbol.asyncDispose]();
  await expect(get()).rejects.toThrow();
  await using dead = await unwrap(shared.sandbox.expose(9));
  await expect(fetch(dead.url)).rejects.toThrow();
});

test("an upgraded connection lasts through a fork, and the child's copy is closed", async () => {
  await using exposed = await unwrap(shared.sandbox.expose(UPGRADE));
  const socket = connect({ host: "127.0.0.1", port: exposed.hostPort, allowHalfOpen: true });
  socket.write("GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
  await readUntil(socket, "101 OK\r\n\r\n");
  const data = randomBytes(6 << 20);
  socket.write(data);
  const echoed = buffer(socket);
  await using fork = await unwrap(shared.sandbox.fork());
  socket.end();
  expect(md5(await echoed)).toBe(md5(data));
  const child = fork.children[0]!;
  await sh(child, until("! netstat -tn | grep -q ESTABLISHED"));
  expect(await text((await unwrap(child.connect(ECHO))).end("child"))).toBe("child");
});

test("a rollback interrupts connections, and an exposed port outlasts it", async () => {
  const { sandbox } = shared;
  await using snapshot = await unwrap(sandbox.snapshot({ wait: "usable" }));
  const exposed = await unwrap(sandbox.expose(HTTP));
  const failed = once(await dial(ECHO), "error");
  await unwrap(sandbox.rollback(snapshot));
  expect(await failed).toMatchObject([{ code: "interrupted" }]);
  expect(await (await fetch(exposed.url)).text()).toBe("hello\n");
  await unwrap(sandbox.kill());
  await expect(fetch(exposed.url)).rejects.toThrow();
});
