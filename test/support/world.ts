/**
 * A small closed internet for tests that turn a sandbox's network on.
 *
 * A file named `*.net.test.ts` runs in network and mount namespaces of its own: "the host".
 * `openWorld` joins a second namespace to it by a veth pair, and nothing else is reachable from
 * either. Servers are ordinary Node servers of the test process, on sockets bound in the world.
 *
 *     describe.skipIf(noWorld)(`downloads ${noWorld}`, () => {
 *       const world = useWorld();
 *       it("fetches", async () => {
 *         await world().http("files.test", [PUBLIC[0]], (_, response) => response.end("hi"));
 */
import { execFileSync, spawnSync } from "node:child_process";
import type { Socket as UdpSocket } from "node:dgram";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer as createHttpServer, type RequestListener } from "node:http";
import { createServer, type Server, type Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, beforeAll } from "vitest";
import { addAddress, ip, Namespace, withSbin } from "./namespace.js";
import { WorldDns } from "./world-dns.js";

/** The world's addresses. Those that stand for the internet are from the documentation ranges. */
export const PUBLIC = ["203.0.113.10", "203.0.113.11", "203.0.113.12", "203.0.113.200"] as const;
export const PUBLIC6 = ["2001:db8:1::10", "2001:db8:1::11"] as const;
export const PRIVATE = "10.77.0.10";
export const PRIVATE6 = "fd77::10";
export const LINK_LOCAL = "169.254.77.10";
/** The addresses of the test process's own namespace. */
export const HOST = "198.51.100.1";
export const HOST6 = "2001:db8::1";
const ROUTER = "198.51.100.2";
const ROUTER6 = "2001:db8::2";

/** Why there can be no world here; empty if there can. */
export const noWorld = !process.env.AGENTENV_TEST_ISOLATED
  ? "(skipped: needs a *.net.test.ts file, and the right to make network namespaces)"
  : spawnSync("ip", ["-V"], { env: withSbin }).status === 0
    ? ""
    : "(skipped: needs iproute2)";

function wire(world: number): void {
  const four = [...PUBLIC, PRIVATE, LINK_LOCAL];
  const six = [...PUBLIC6, PRIVATE6];
  ip(["link set lo up", `link add name uplink type veth peer name downlink netns ${world}`]);
  // With no link-local address to probe for, IPv6 works as soon as the link is up.
  ip(
    [
      "link set lo up",
      "link set downlink addrgenmode none",
      "link set downlink up",
      ...[`${ROUTER}/24`, `${ROUTER6}/64`, "fe80::2/64"].map((each) =>
        addAddress(each, "downlink"),
      ),
      ...[...four, ...six].map((each) => addAddress(each, "lo")),
    ],
    world,
  );
  ip([
    "link set uplink addrgenmode none",
    "link set uplink up",
    ...[`${HOST}/24`, `${HOST6}/64`, "fe80::1/64"].map((each) => addAddress(each, "uplink")),
    ...four.map((each) => `route add ${each} via ${ROUTER}`),
    ...six.map((each) => `route add ${each} via ${ROUTER6}`),
  ]);
}

function prepareMounts(): void {
  // The copies of other tests' FUSE mounts would keep those alive after their unmount.
  for (const line of readFileSync("/proc/self/mounts", "utf8").split("\n")) {
    const [, at = "", type] = line.split(" ");
    if (type === "fuse.agentenv") spawnSync("umount", ["--lazy", "--no-canonicalize", at]);
  }
  const folder = mkdtempSync(join(tmpdir(), "world-"));
  writeFileSync(join(folder, "resolv.conf"), `nameserver ${ROUTER}\n`);
  execFileSync("mount", ["--bind", join(folder, "resolv.conf"), "/etc/resolv.conf"]);
  rmSync(folder, { recursive: true });
}

export class World {
  readonly dns = new WorldDns();
  readonly #namespace: Namespace;
  readonly #closers: (() => unknown)[] = [];

  private constructor(namespace: Namespace) {
    this.#namespace = namespace;
  }

  /** Once a test file, and before it opens a runtime. */
  static async open(): Promise<World> {
    const routes = readFileSync("/proc/self/net/route", "utf8").trim().split("\n").slice(1);
    if (noWorld || routes.length > 0) throw new Error(`Not in an empty namespace ${noWorld}`);
    const namespace = await Namespace.create();
    wire(namespace.pid);
    prepareMounts();
    const world = new World(namespace);
    world.dns.serve(await world.udp(ROUTER, 53), await world.listen(createServer(), ROUTER, 53));
    return world;
  }

  /** Makes `server` (net, http or https) listen at one of the world's addresses. */
  async listen<T extends Server>(server: T, host: string, port: number): Promise<T> {
    server.listen(await this.#namespace.open("listen", host, port));
    await once(server, "listening");
    server.on("connection", (socket: Socket) => this.#closers.push(() => socket.destroy()));
    this.#closers.push(() => server.close());
    return server;
  }

  async udp(host: string, port: number): Promise<UdpSocket> {
    const socket = await this.#namespace.open("bind", host, port);
    this.#closers.push(() => socket.close());
    return socket;
  }

  /** Serves HTTP at each of `hosts`, and gives them the name `name`. */
  async http(name: string, hosts: string[], listener: RequestListener, port = 80): Promise<void> {
    for (const host of hosts) await this.listen(createHttpServer(listener), host, port);
    this.dns.records.set(name, hosts);
  }

  async close(): Promise<void> {
    this.#closers.forEach((close) => close());
    await this.#namespace.close();
  }
}

/** A world for the enclosing suite. */
export function useWorld(): () => World {
  let world: World;
  beforeAll(async () => void (world = await World.open()));
  afterAll(() => world?.close());
  return () => world;
}
