import type { Duplex } from "node:stream";
import { EventEmitter } from "eventemitter3";
import type { ZodType } from "zod";
import { onAbort } from "../common/abort.js";
import { dispose } from "../common/cleanup.js";
import { checkEnvironment } from "../common/command-limits.js";
import type { AgentEnvError } from "../common/errors.js";
import type { ExecResult } from "../common/exec-result.js";
import { parseLabelChanges } from "../common/labels.js";
import { parseArgument, parseOptions } from "../common/validate.js";
import { markBaseline, startCleanCopy } from "../compose/clean-copy/clean-copy.js";
import type { CleanCopyRequest } from "../compose/clean-copy/clean-copy.js";
import type { Change } from "../guest/disk-changes.js";
import { listServices, type ServiceInfo } from "../guest/stack.js";
import { captureNow } from "../machine/changes/capture-now.js";
import { listChanges } from "../machine/changes/list-changes.js";
import { readRootDisk } from "../machine/changes/new-links.js";
import { snapshotDrive } from "../machine/disk/drive-snapshot.js";
import type { State } from "../machine/engine.js";
import { forkMachine } from "../machine/fork.js";
import { killById } from "../machine/kill.js";
import { listSandboxes } from "../machine/list.js";
import { SandboxStateMachine } from "../machine/state-machine.js";
import type { SandboxMetrics } from "../machine/metrics.js";
import { takeSnapshot } from "../machine/snapshot.js";
import { openOrigin } from "../machine/warm-pool.js";
import { networkPolicySchema, type NetworkPolicy } from "../network/policy.js";
import { safeEmit } from "../common/safe-emit.js";
import { progressReporter } from "./template/build.js";
import { settingsOfChildren } from "./fork-each.js";
import { Fork } from "./fork.js";
import type { ReadFiles } from "./guest/copy-from.js";
import * as guest from "./guest/index.js";
import { changesSchema, type ChangesOptions } from "./options/changes.js";
import { abortableSchema, referenceSchema, type Abortable } from "./options/shared.js";
import { attempt, type R } from "../common/result.js";
import { staticCallSchema, withRuntime, type InRuntime, type Runtime } from "./runtime.js";
import * as given from "./options/sandbox.js";
import { logsIn, Service, serviceGuest, type LogOptions } from "./service.js";
import { Snapshot } from "./snapshot.js";
import { startSandbox } from "./start-sandbox.js";
import type { StartOptions } from "./options/start.js";
import type { Template } from "./template/template.js";

/** The events of a {@link Sandbox}. */
export interface SandboxEvents {
  /** The sandbox's state changed. */
  state: [state: State];
  /** The sandbox crashed with this error, or was killed, in which case the error is null. */
  exit: [error: AgentEnvError | null];
}

/**
 * A microVM that you can run commands in, snapshot, pause and fork. Disposing of a sandbox kills
 * it, unless it is paused.
 */
export class Sandbox extends EventEmitter<SandboxEvents> implements AsyncDisposable {
  readonly id: string;
  /** Reads and writes the guest's files. */
  readonly files: guest.Files;
  /** Lists, attaches to and kills the guest's processes. */
  readonly processes: guest.Processes;
  readonly #runtime: Runtime;
  readonly #machine: SandboxStateMachine;
  /** Fires when the sandbox is killed, or this handle disposed. */
  readonly #gone = new AbortController();
  readonly #onEnd = (close: () => void): Disposable => onAbort(this.#gone.signal, close);

  /** @internal */
  constructor(runtime: Runtime, machine: SandboxStateMachine) {
    super();
    this.id = machine.id;
    this.files = new guest.Files(machine.guest);
    this.processes = new guest.Processes(machine.guest);
    this.#runtime = runtime;
    this.#machine = machine;
    const { warn } = runtime.engine.host;
    let exited = false;
    machine.onState = (state) => {
      if (state === "killed") this.#gone.abort();
      const exits = state === "killed" || state === "crashed";
      safeEmit(this, "state", [state], warn);
      if (exits && !exited) safeEmit(this, "exit", [machine.error], warn);
      exited = exits;
    };
  }

  /** Starts a sandbox from a template or a snapshot, or from the name or id of one. */
  static create(from: Template | Snapshot | string, options?: given.CreateOptions): R<Sandbox> {
    return attempt(() => {
      const origin = given.parseOrigin(from, "the origin of Sandbox.create");
      const o = parseOptions(given.createSchema, options, "Sandbox.create");
      return withRuntime(
        { ...o, runtime: o.runtime ?? origin.runtime },
        async (runtime, signal) => {
          await using checkpoint = await openOrigin(runtime.engine, origin.reference, signal);
          const request = { ...o, signal, onProgress: progressReporter(runtime, undefined) };
          return new Sandbox(runtime, await startSandbox(runtime.engine, checkpoint, request));
        },
      );
    });
  }

  /**
   * Resumes a sandbox that any process paused in this home, or that any host pushed to the store.
   * If several callers try at once, exactly one succeeds.
   */
  static resume(
    id: string,
    options?: given.ResumeOptions & InRuntime & given.Forceable,
  ): R<Sandbox> {
    return attempt(() => {
      const wanted = parseArgument(referenceSchema, id, "the sandbox's id");
      const o = parseOptions(given.resumeByIdSchema, options, "Sandbox.resume");
      return withRuntime(o, async (runtime, signal) => {
        return new Sandbox(
          runtime,
          await SandboxStateMachine.resume(runtime.engine, wanted, { ...o, signal }),
        );
      });
    });
  }

  /**
   * Returns a handle to a paused sandbox, and leaves it paused. Use it to label, snapshot or fork
   * the sandbox without running it.
   */
  static get(id: string, options?: InRuntime & Abortable): R<Sandbox> {
    return attempt(() => {
      const wanted = parseArgument(referenceSchema, id, "the sandbox's id");
      const o = parseOptions(staticCallSchema, options, "Sandbox.get");
      return withRuntime(o, async (runtime, signal) => {
        return new Sandbox(runtime, await SandboxStateMachine.open(runtime.engine, wanted, signal));
      });
    });
  }

  /** Lists the sandboxes of every runtime on the home, and those in the store, oldest first. */
  static list(options?: given.ListOptions): R<given.SandboxInfo[]> {
    return attempt(() => {
      const o = parseOptions(given.listSchema, options, "Sandbox.list");
      return withRuntime(o, ({ engine }, signal) => listSandboxes(engine, o, signal));
    });
  }

  /** Kills a sandbox by its id. The sandbox must be paused, or belong to this runtime. */
  static kill(id: string, options?: InRuntime & given.Forceable & Abortable): R<void> {
    return attempt(() => {
      const wanted = parseArgument(referenceSchema, id, "the sandbox's id");
      const o = parseOptions(given.killByIdSchema, options, "Sandbox.kill");
      return withRuntime(o, ({ engine }, signal) => killById(engine, wanted, { ...o, signal }));
    });
  }

  /** The sandbox's labels, as this handle last read or set them. */
  get metadata(): Readonly<Record<string, string>> {
    return Object.freeze({ ...this.#machine.identity.metadata });
  }

  /** Whether the sandbox is running, paused, crashed or killed. */
  get state(): State {
    return this.#machine.state;
  }

  /** Whether the sandbox sleeps, as `sleepAfterMs` allows. Its state is then still `running`. */
  get asleep(): boolean {
    return this.#machine.asleep;
  }

  /** Why the sandbox crashed, or null if it has not crashed. */
  get error(): AgentEnvError | null {
    return this.#machine.error;
  }

  /**
   * Runs a command and waits for it to exit. A string runs in `/bin/sh -c`, and an array runs
   * directly. A non-zero exit code is not an error unless you pass `check`.
   */
  exec(command: string | readonly string[], options?: guest.ExecOptions): R<ExecResult> {
    return guest.execIn(this.#machine.guest, command, options);
  }

  /** Starts a command without waiting for it, and returns a handle with its standard streams. */
  spawn(command: string | readonly string[], options?: guest.SpawnOptions): R<guest.GuestProcess> {
    return guest.spawnIn(this.#machine.guest, command, options);
  }

  /** Opens a shell that keeps its directory, variables and functions between commands. */
  shell(options?: guest.ShellOptions): R<guest.Shell> {
    return guest.shellIn(this.#machine.guest, options);
  }

  /** Opens a TCP connection to a port in the guest. It works even when the network is off. */
  connect(port: number, options?: guest.ConnectOptions): R<Duplex> {
    return guest.connectIn(this.#machine.guest, port, options);
  }

  /**
   * Forwards a port on the host's 127.0.0.1 to a port in the guest, until you dispose of the result
   * or of the sandbox.
   */
  expose(port: number, options?: guest.ExposeOptions): R<guest.ExposedPort> {
    return guest.exposeIn(this.#machine.guest, port, options, this.#onEnd);
  }

  /** Returns the output of the entry point and `start` services, or of a stack's main service. */
  logs(options?: LogOptions): R<string> {
    return logsIn(this.#machine.guest, options);
  }

  /** Lists a Compose stack's services in start order. For other sandboxes, the list is empty. */
  services(options?: Abortable): R<ServiceInfo[]> {
    return this.#call(abortableSchema, options, "services", ({ signal }) =>
      listServices(this.#machine.guest(), this.#machine.stack, signal),
    );
  }

  /**
   * Returns a handle to one service of a Compose stack. If no service has this name, the handle's
   * calls fail with `not_found`.
   */
  service(name: string): Service {
    const machine = this.#machine;
    return new Service(name, () => serviceGuest(machine.guest(), machine.stack, name), this.#onEnd);
  }

  /**
   * Lists the files that were added, changed or deleted since the template, or since `since`. A
   * clean guest compares the two root disks, so nothing in the sandbox can hide a change. Times do
   * not count, and mounts and memory are not covered. A folder comes before what it holds.
   */
  changes(options?: ChangesOptions): R<Change[]> {
    return this.#call(changesSchema, options, "changes", async (o) => {
      await using checkpoint = await captureNow(this.#machine, o.signal);
      return await listChanges(this.#runtime.engine, checkpoint, o);
    });
  }

  /** @internal For `files.copyFrom`. One that does not run has only its root disk to show. */
  withFiles(given: AbortSignal | undefined, read: ReadFiles, path?: string): Promise<void> {
    const { engine } = this.#runtime;
    return engine.call(given, async (signal) => {
      if (this.state === "running") return read(this.#machine.guest(), signal);
      await using checkpoint = await captureNow(this.#machine, signal);
      await readRootDisk(engine, checkpoint, { path, signal }, read);
    });
  }

  /** @internal For E2B's volumes: a snapshot of one drive, which another sandbox can attach. */
  snapshotDrive(mountAt: string): R<{ snapshot: Snapshot; repaired: boolean }> {
    return this.#call(abortableSchema, {}, "snapshotDrive", async ({ signal }) => {
      const { info, repaired } = await snapshotDrive(this.#machine, mountAt, signal);
      return { snapshot: new Snapshot(this.#runtime, info, { owned: true }), repaired };
    });
  }

  /** @internal For tasks: it does not fall asleep until the result is disposed. */
  holdAwake(): Disposable {
    this.#machine.awakeHolds++;
    return { [Symbol.dispose]: () => void this.#machine.awakeHolds-- };
  }

  /** @internal For tasks: the present state is the one that `cleanCopy` goes back to. */
  markBaseline(options?: Abortable): R<void> {
    return this.#call(abortableSchema, options, "markBaseline", ({ signal }) =>
      markBaseline(this.#machine, signal),
    );
  }

  /** @internal For tasks: a copy whose main service is as at the baseline, but for some folders. */
  cleanCopy(request: Omit<CleanCopyRequest, "signal"> & Abortable): R<Sandbox> {
    return this.#call(abortableSchema, { signal: request.signal }, "cleanCopy", async (o) => {
      return new Sandbox(this.#runtime, await startCleanCopy(this.#machine, { ...request, ...o }));
    });
  }

  /**
   * Saves the sandbox's memory and disks. The guest stops briefly, and pending calls continue. A
   * paused sandbox is not started for this. Of one that has crashed, only the disks are saved.
   */
  snapshot(options?: given.SnapshotOptions): R<Snapshot> {
    return this.#call(given.snapshotSchema, options, "snapshot", async (o) => {
      return new Snapshot(this.#runtime, await takeSnapshot(this.#machine, o), { owned: true });
    });
  }

  /**
   * Starts copies of the sandbox, each with its current memory, disks and running processes. The
   * sandbox keeps running, or stays paused. If any child cannot start, the fork fails and leaves no children.
   */
  fork(options?: given.ForkOptions): R<Fork> {
    return this.#call(given.forkSchema, options, "fork", async (o) => {
      const perChild = o.each && settingsOfChildren(o, o.each);
      for (const { env } of perChild ?? [o]) {
        if (env) checkEnvironment({ ...this.#machine.env, ...env }, "fork");
      }
      const { children, snapshot, timings } = await forkMachine(this.#machine, { ...o, perChild });
      return new Fork(
        children.map((child) => new Sandbox(this.#runtime, child)),
        new Snapshot(this.#runtime, snapshot, { owned: true }),
        timings,
      );
    });
  }

  /**
   * Returns the sandbox to a snapshot, keeping its id and network policy. The sandbox may be
   * running, paused or crashed, and is running afterwards. A failed rollback changes nothing.
   */
  rollback(to: Snapshot, options?: Abortable): R<void> {
    return this.#call(abortableSchema, options, "rollback", ({ signal }) => {
      const { reference } = given.parseOrigin(to, "the snapshot of rollback");
      return this.#machine.rollback(reference, signal);
    });
  }

  /**
   * Boots the sandbox's disk afresh, at a new size if you give one. The sandbox keeps its id, files,
   * drives and settings. Its processes end, and its template's services start again. It may be
   * running, paused or crashed, and is running afterwards. A failed reboot changes nothing.
   */
  reboot(options?: given.RebootOptions): R<void> {
    return this.#call(given.rebootSchema, options, "reboot", ({ signal, ...size }) =>
      this.#machine.reboot(size, signal),
    );
  }

  /** Saves the sandbox durably in the home and stops it. It then uses no CPU or memory. */
  pause(options?: given.PauseOptions): R<void> {
    return this.#call(given.pauseSchema, options, "pause", ({ push, onProgress, ...o }) => {
      if (!push) return this.#machine.pause(o);
      return this.#machine.pauseAndPush({
        ...o,
        onProgress: progressReporter(this.#runtime, onProgress),
      });
    });
  }

  /** Continues a paused sandbox from where it stopped. */
  resume(options?: given.ResumeOptions): R<void> {
    return this.#call(given.resumeSchema, options, "resume", (o) => this.#machine.resume(o));
  }

  /**
   * Adds or changes these labels, removes those that are null, and keeps the others. The sandbox
   * may be running, paused or crashed. The labels last as long as it does.
   */
  setMetadata(labels: Readonly<Record<string, string | null>>, options?: Abortable): R<void> {
    return this.#call(abortableSchema, options, "setMetadata", ({ signal }) =>
      this.#machine.setMetadata(parseLabelChanges(labels), signal),
    );
  }

  /** Sets how much longer the sandbox may run, counted from now. Null removes the limit. */
  setTtl(ttlMs: number | null, options?: Pick<StartOptions, "onExpire"> & Abortable): R<void> {
    return this.#call(given.setTtlSchema, options, "setTtl", (o) => {
      return this.#machine.setTtl(parseArgument(given.ttlSchema, ttlMs, "ttlMs"), o);
    });
  }

  /** Replaces the network policy. Open connections that the new policy denies are reset. */
  setNetwork(policy: NetworkPolicy, options?: Abortable): R<void> {
    return this.#call(abortableSchema, options, "setNetwork", ({ signal }) => {
      const parsed = parseArgument(networkPolicySchema, policy, "the network policy");
      return this.#machine.setNetwork(parsed, signal);
    });
  }

  /** Measures the CPU, memory, disk and network use of a running sandbox. It does not wake it. */
  metrics(options?: Abortable): R<SandboxMetrics> {
    return this.#call(abortableSchema, options, "metrics", (o) => this.#machine.metrics(o.signal));
  }

  /** Destroys the sandbox, even if it is paused. Killing it again does nothing. */
  kill(): R<void> {
    const [machine, { engine }] = [this.#machine, this.#runtime];
    const kill = (): Promise<void> => machine.kill();
    return attempt(() => (machine.state === "paused" ? engine.call(undefined, kill) : kill()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    this.#gone.abort();
    return this.#runtime.warnOnFailure("stop a sandbox", dispose(this.#machine));
  }

  #call<O extends Abortable, T>(
    schema: ZodType<O>,
    options: unknown,
    name: string,
    work: (o: O & { signal: AbortSignal }) => Promise<T>,
  ): R<T> {
    return attempt(() => {
      const o = parseOptions(schema, options, name);
      return this.#runtime.engine.call(o.signal, (signal) => work({ ...o, signal }));
    });
  }
}
