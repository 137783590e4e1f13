/** A whole cluster on this machine: redis-server, a shared folder, two workers and the trainer. */
import { spawn, type ChildProcess } from "node:child_process";
import { once } from "node:events";
import { mkdir, mkdtemp, rm } from "node:fs/promises";
import { createServer, type AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

async function freePort(): Promise<number> {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

function ready(redis: ChildProcess): Promise<void> {
  return new Promise((resolve, reject) => {
    redis.stdout?.on("data", (log) => /Ready to accept/i.test(log) && resolve());
    redis.on("error", (cause) => reject(new Error("This example needs redis-server", { cause })));
    redis.on("exit", () => reject(new Error("redis-server did not start")));
  });
}

async function stop(child: ChildProcess): Promise<void> {
  if (child.kill()) await once(child, "exit");
}

const folder = await mkdtemp(join(tmpdir(), "agentenv-cluster-"));
const port = await freePort();
const cluster = { REDIS_URL: `redis://127.0.0.1:${port}`, AGENTENV_STORE: join(folder, "store") };
await mkdir(cluster.AGENTENV_STORE);

function run(script: string, env = {}): ChildProcess {
  const args = [...process.execArgv, fileURLToPath(new URL(script, import.meta.url))];
  return spawn(process.execPath, args, {
    env: { ...process.env, ...cluster, ...env },
    stdio: "inherit",
  });
}

const redis = spawn("redis-server", ["--bind", "127.0.0.1", "--port", `${port}`, "--save", ""]);
let workers: ChildProcess[] = [];
try {
  await ready(redis);
  workers = ["a", "b"].map((host) => run("worker.ts", { AGENTENV_HOME: join(folder, host) }));
  [process.exitCode] = await once(run("trainer.ts"), "exit");
} finally {
  await Promise.all(workers.map(stop));
  await stop(redis);
  await rm(folder, { recursive: true });
}
