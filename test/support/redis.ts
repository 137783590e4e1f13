import { spawnSync } from "node:child_process";
import { once } from "node:events";
import { createServer, type AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { launch } from "./built-package.js";

export const whyNoRedis = spawnSync("redis-server", ["--version"]).error
  ? "redis-server is not installed"
  : null;

export async function freePort(): Promise<number> {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

/** A real redis-server on loopback, which saves nothing. */
export async function startRedis(...settings: string[]) {
  const port = await freePort();
  const args = ["--bind", "127.0.0.1", "--port", `${port}`, "--save", "", ...settings];
  const server = launch("redis-server", args, { cwd: tmpdir() });
  await server.printed(/Ready to accept/i);
  return {
    url: `redis://127.0.0.1:${port}`,
    port,
    async [Symbol.asyncDispose]() {
      server.child.kill("SIGKILL");
      await server.ended;
    },
  };
}
