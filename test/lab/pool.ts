import { EventEmitter } from "node:events";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import type { PoolOptions, PoolRunnerInitializer, PoolWorker } from "vitest/node";
import { sha256 } from "../../src/common/ids.js";
import { Lock } from "../../src/host/lock.js";
import { fixtureCache } from "../support/debian-image.js";
import { encode, onMessages } from "./frames.mjs";
import { startLab, type Lab } from "./lab.js";

const WORKER = fileURLToPath(new URL("worker.mjs", import.meta.url));

/** Through a pipe, as Node would tie up one of its four file threads to read a device. */
const START =
  'find "$TMPDIR" -mindepth 1 -delete; exec 3<>/dev/lab-channel; exec "$@" < <(cat <&3)';

/** A disk that keeps the templates from run to run, unless another run is using it now. */
async function lastingDisk(root: string, env: PoolOptions["env"]) {
  const firecracker = env.AGENTENV_VMM === "qemu" ? null : env.AGENTENV_FIRECRACKER;
  const path = join(fixtureCache, `lab-disk-${sha256(`${root} ${firecracker}`).slice(0, 12)}`);
  const lock = await Lock.tryMutex(`${path}.lock`);
  return lock && { path, lock };
}

/** Vitest starts a worker while the one before it is still stopping, and holding its disk. */
let lastEnded = Promise.resolve();

type Message = { type?: string; error?: unknown };

/** Only the tests run in the lab. Vitest compiles and reports outside, at native speed. */
class LabWorker extends EventEmitter implements PoolWorker {
  readonly name = "lab";
  #lab!: Lab;
  /** What Vitest has sent while the worker is still starting. */
  #held: Message[] | null = null;
  #ended!: Promise<void>;

  constructor(
    readonly options: PoolOptions,
    readonly wrapper: string[],
  ) {
    super();
  }

  async start() {
    const { env, execArgv, project } = this.options;
    const ours = Object.entries(env).filter(([name]) => /^(AGENTENV_|VITEST|NODE_ENV)/.test(name));
    const node = [...this.wrapper, process.execPath, ...execArgv, WORKER];
    await lastEnded;
    const disk = await lastingDisk(project.config.root, env);
    const lab = await startLab(["bash", "-c", START, "bash", ...node], {
      env: { ...Object.fromEntries(ours), AGENTENV_TEST_TEMPLATES: "/scratch/templates" },
      cwd: project.config.root,
      cpus: Number(process.env.AGENTENV_LAB_CPUS ?? 1),
      memoryMiB: 6144,
      disk: process.env.AGENTENV_LAB_DISK ?? disk?.path,
    });
    this.#lab = lab;
    lab.stdout.pipe(process.stdout);
    lab.stderr.pipe(process.stderr);
    onMessages(lab.channel, (message) => this.#receive(message));
    lastEnded = this.#ended = lab.exited
      .catch((error) => {
        console.error(error);
        process.exitCode = 1;
      })
      .then(() => disk?.lock[Symbol.asyncDispose]())
      .then(() => void this.emit("exit"));
  }

  /** Vitest allows a start 60 s, too few on a busy machine, so it is told "started" at once. */
  send(message: Message) {
    if (this.#held) return void this.#held.push(message);
    this.#lab.channel.write(encode(message));
    if (message.type !== "start") return;
    this.#held = [];
    queueMicrotask(() =>
      this.emit("message", { type: "started", __vitest_worker_response__: true }),
    );
  }

  #receive(message: Message) {
    if (message.type !== "started") return void this.emit("message", message);
    if (message.error) this.emit("error", new Error("No worker", { cause: message.error }));
    const held = this.#held ?? [];
    this.#held = null;
    for (const each of held) this.send(each);
  }

  async stop() {
    this.#lab.channel.write(encode("exit"));
    await this.#ended;
  }

  deserialize(message: unknown) {
    return message;
  }
}

/** `wrapper` is a command that the worker runs under. */
export function labPool(wrapper: string[] = []): PoolRunnerInitializer {
  return { name: "lab", createPoolWorker: (options) => new LabWorker(options, wrapper) };
}
