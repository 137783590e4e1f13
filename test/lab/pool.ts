import { EventEmitter } from "node:events";
import { fileURLToPath } from "node:url";
import type { PoolOptions, PoolRunnerInitializer, PoolWorker } from "vitest/node";
import { encode, onMessages } from "./frames.mjs";
import { startLab, type Lab } from "./lab.js";

const WORKER = fileURLToPath(new URL("worker.mjs", import.meta.url));

/** Through a pipe, as Node would tie up one of its four file threads to read a device. */
const WITH_CHANNEL = 'exec 3<>/dev/lab-channel; exec "$@" < <(cat <&3)';

/** Only the tests run in the lab. Vitest compiles and reports outside, at native speed. */
class LabWorker extends EventEmitter implements PoolWorker {
  readonly name = "lab";
  #lab!: Lab;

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
    const lab = await startLab(["bash", "-c", WITH_CHANNEL, "bash", ...node], {
      env: Object.fromEntries(ours),
      cwd: project.config.root,
      cpus: Number(process.env.AGENTENV_LAB_CPUS ?? 1),
      memoryMiB: 6144,
      disk: process.env.AGENTENV_LAB_DISK,
    });
    this.#lab = lab;
    lab.stdout.pipe(process.stdout);
    lab.stderr.pipe(process.stderr);
    onMessages(lab.channel, (message) => this.emit("message", message));
    lab.exited.then(
      () => this.emit("exit"),
      (error) => this.emit("error", error),
    );
  }

  send(message: unknown) {
    this.#lab.channel.write(encode(message));
  }

  /** Rejects if a process that cannot be killed was left behind. */
  async stop() {
    this.send("exit");
    await this.#lab.exited;
  }

  deserialize(message: unknown) {
    return message;
  }
}

/** `wrapper` is a command that the worker runs under. */
export function labPool(wrapper: string[] = []): PoolRunnerInitializer {
  return { name: "lab", createPoolWorker: (options) => new LabWorker(options, wrapper) };
}
