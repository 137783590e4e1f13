import { randomBytes } from "node:crypto";
import { availableParallelism } from "node:os";
import { LRUCache } from "lru-cache";
import pLimit from "p-limit";
import { awaitAll, once } from "../common/async.js";
import { withSubject } from "../common/errors.js";
import {
  Sandbox,
  unwrap,
  type AgentEnvError,
  type Drive,
  type Fault,
  type NetworkPolicy,
  type Runtime,
  type Snapshot,
} from "../index.js";
import { E2bSandbox, lifetimeOf, noSuchSandbox } from "./e2b-sandbox.js";
import { splitLabel, withLabel, type E2bLabel } from "./label.js";
import type { E2bOptions } from "./options.js";
import { tokensOf } from "./secrets.js";
import type { VolumeMounts } from "./volumes/mounts.js";

export interface NewSandbox {
  from: Snapshot;
  settings: Pick<
    E2bLabel,
    | "templateId"
    | "alias"
    | "defaults"
    | "onTimeout"
    | "keepMemory"
    | "autoResume"
    | "allowPublicTraffic"
    | "maskRequestHost"
    | "volumeMounts"
  >;
  timeoutMs: number;
  env: Record<string, string>;
  metadata: Record<string, string>;
  network: NetworkPolicy;
}

/** Beyond these, a sandbox that the host has lost is simply not found. */
const MAX_LOST = 1000;

/** What the operator is told. */
interface Reporter {
  warn(this: void, warning: AgentEnvError): void;
  countCrash(fault: Fault): void;
}

/** The sandboxes that clients can see: those running here, and those that a handler paused. */
export class SandboxRegistry implements AsyncDisposable {
  readonly #options: E2bOptions;
  readonly #runtime: Runtime | undefined;
  readonly #sandboxes = new Map<string, E2bSandbox>();
  /** Those that crashed by the host's fault. Calls into them fail with the cause. */
  readonly #lost = new LRUCache<string, E2bSandbox>({ max: MAX_LOST });
  readonly #loaded = once(() => this.#track(() => this.#load()));
  /** Starts, and the clean-up after crashes. */
  readonly #pending = new Set<Promise<unknown>>();

  constructor(
    options: E2bOptions,
    private readonly closing: AbortSignal,
    private readonly mounts: () => Promise<VolumeMounts>,
    private readonly reporter: Reporter,
  ) {
    this.#options = options;
    this.#runtime = options.runtime;
  }

  /** For callers without the key, who must not be able to make it read the home again and again. */
  async known(): Promise<ReadonlyMap<string, E2bSandbox>> {
    await this.#loaded();
    return this.#sandboxes;
  }

  /** The sandbox that a call into a guest is for. */
  async target(id: string): Promise<E2bSandbox | undefined> {
    return (await this.known()).get(id) ?? this.#lost.get(id);
  }

  /** All that `target` can give. */
  async targets(): Promise<E2bSandbox[]> {
    return [...(await this.known()).values(), ...this.#lost.values()];
  }

  /** `fresh` makes sure that a paused one is still there. A call that acts on it finds out anyway. */
  async get(id: string, { fresh = false } = {}): Promise<E2bSandbox> {
    const known = this.#sandboxes.get(id);
    if (!known || (fresh && known.isPausedAndIdle)) await this.list();
    const e2bSandbox = this.#sandboxes.get(id);
    if (!e2bSandbox) throw noSuchSandbox(id);
    return e2bSandbox;
  }

  /** Also learns what other processes have paused, resumed or killed. */
  async list(): Promise<E2bSandbox[]> {
    const before = new Map([...this.#sandboxes.values()].map((each) => [each.id, each.endAt]));
    const infos = await unwrap(Sandbox.list({ runtime: this.#runtime, state: "paused" }));
    const paused = new Set(infos.map((info) => info.id));
    for (const e2bSandbox of this.#sandboxes.values()) {
      const slept = e2bSandbox.isPausedAndIdle && before.get(e2bSandbox.id) === e2bSandbox.endAt;
      if (slept && !paused.has(e2bSandbox.id)) this.#sandboxes.delete(e2bSandbox.id);
    }
    for (const { id, metadata, createdAt } of infos) {
      if (!before.has(id) && !this.#sandboxes.has(id)) this.#add(id, metadata, createdAt);
    }
    return [...this.#sandboxes.values()];
  }

  create(wanted: NewSandbox, signal: AbortSignal): Promise<E2bSandbox> {
    const { from, settings, timeoutMs, env, network } = wanted;
    const { vcpus, memoryMiB, diskMiB, user, workdir } = from;
    const salt = randomBytes(16).toString("hex");
    const label = {
      version: 1 as const,
      ...settings,
      timeoutMs,
      salt,
      vcpus,
      memoryMiB,
      diskMiB,
      user,
      workdir,
    };
    const metadata = withLabel(wanted.metadata, label);
    return this.#track(async () => {
      const { runtime, sleepAfterMs } = this.#options;
      const o = {
        ...lifetimeOf(label, timeoutMs),
        env,
        metadata,
        network,
        signal,
        runtime,
        sleepAfterMs,
      };
      const create = (drives?: Drive[]): Promise<Sandbox> =>
        unwrap(Sandbox.create(from, { ...o, drives }));
      const sandbox = await (label.volumeMounts
        ? (await this.mounts()).start(label.volumeMounts, signal, create)
        : create());
      return this.#run(sandbox, timeoutMs, network);
    });
  }

  fork(
    source: E2bSandbox,
    count: number,
    timeoutMs: number,
    signal: AbortSignal,
  ): Promise<E2bSandbox[]> {
    const life = lifetimeOf(source.label, timeoutMs);
    const fork = async (sandbox: Sandbox): Promise<E2bSandbox[]> => {
      const { metadata } = sandbox;
      await using branch = await unwrap(sandbox.fork({ ...life, count, metadata, signal }));
      return branch.children.map((child) =>
        this.#run(branch.keep(child), timeoutMs, source.network),
      );
    };
    return this.#track(() => source.whileRunning(fork));
  }

  /** The caller has aborted whatever is starting. */
  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.allSettled(this.#pending);
    await awaitAll([...this.#sandboxes.values()].map((each) => each.close(this.#options.onClose)));
  }

  /** A sandbox that cannot go on, as for want of capacity, stays suspended until its next request. */
  async #load(): Promise<void> {
    const limit = pLimit(Math.max(availableParallelism(), 2));
    const unsuspend = (each: E2bSandbox): Promise<void> =>
      each.unsuspend().catch((error: unknown) => {
        if (this.closing.aborted) return;
        this.reporter.warn(withSubject(`Cannot resume sandbox ${each.id}`, error));
      });
    await Promise.all((await this.list()).map((each) => limit(unsuspend, each)));
  }

  #track<T>(work: () => Promise<T>): Promise<T> {
    const pending = work().finally(() => this.#pending.delete(pending));
    this.#pending.add(pending);
    return pending;
  }

  #run(sandbox: Sandbox, timeoutMs: number, network: NetworkPolicy | undefined): E2bSandbox {
    const e2bSandbox = this.#add(sandbox.id, sandbox.metadata, new Date())!;
    e2bSandbox.network = network;
    e2bSandbox.run(sandbox, timeoutMs);
    return e2bSandbox;
  }

  #add(id: string, metadata: Readonly<Record<string, string>>, startedAt: Date): E2bSandbox | null {
    const ours = splitLabel(metadata);
    if (!ours) return null;
    const info = {
      ...ours,
      id,
      startedAt,
      tokens: tokensOf(this.#options.apiKey, ours.label.salt, id),
    };
    const e2bSandbox = new E2bSandbox(info, {
      runtime: this.#runtime,
      offline: this.#options.offline,
      closing: this.closing,
      mounts: ours.label.volumeMounts && this.mounts,
      warn: this.reporter.warn,
      onCrash: (error) => {
        this.reporter.countCrash(error.fault);
        if (error.fault !== "host") return;
        this.#lost.set(id, e2bSandbox);
        this.reporter.warn(withSubject(`Sandbox ${id} crashed`, error));
      },
      onGone: (cleanup) => {
        if (this.#sandboxes.get(id) === e2bSandbox) this.#sandboxes.delete(id);
        if (cleanup) void this.#track(() => cleanup);
      },
    });
    this.#sandboxes.set(id, e2bSandbox);
    return e2bSandbox;
  }
}
