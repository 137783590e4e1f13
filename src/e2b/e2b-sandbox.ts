import pLimit from "p-limit";
import { ignore, startTimer } from "../common/async.js";
import { hasCode, withSubject, type AgentEnvError } from "../common/errors.js";
import { Sandbox, unwrap, type NetworkPolicy, type R, type Runtime } from "../index.js";
import { EnvdState } from "./envd/state.js";
import { notRunning, HttpError } from "./http.js";
import { withLabel, type E2bLabel } from "./label.js";
import { Log, type LogEntry } from "./log.js";
import { MetricsHistory } from "./metrics-history.js";
import type { E2bOptions } from "./options.js";
import type { Tokens } from "./secrets.js";
import type { VolumeMounts } from "./volumes/mounts.js";

export const DEFAULT_TIMEOUT_MS = 300_000;
/** After a pause or a kill at the timeout has failed, as on a full disk. */
const TIMEOUT_RETRY_MS = 10_000;

export interface E2bSandboxInfo {
  id: string;
  label: E2bLabel;
  metadata: Record<string, string>;
  tokens: Tokens;
  startedAt: Date;
}

interface Owner {
  runtime: Runtime | undefined;
  /** Only for a sandbox that has volumes. */
  mounts: (() => Promise<VolumeMounts>) | undefined;
  /** `cleanup` is what remains to be done after a crash. It never rejects. */
  onGone(cleanup?: Promise<void>): void;
  warn(warning: AgentEnvError): void;
}

interface Resuming {
  /** Boots its disk, and does not restore its memory. */
  reboot?: boolean;
  signal: AbortSignal;
}

export function noSuchSandbox(id: string): HttpError {
  return new HttpError(404, `There is no sandbox ${JSON.stringify(id)}`);
}

/** A TTL cannot pause without the memory or save a volume, so those have a timer here instead. */
export function lifetimeOf(
  { onTimeout, keepMemory = true, volumeMounts }: E2bLabel,
  timeoutMs: number,
): { ttlMs?: number; onExpire?: "kill" | "pause" } {
  const needsTimer = volumeMounts || (onTimeout === "pause" && !keepMemory);
  return needsTimer ? {} : { ttlMs: timeoutMs, onExpire: onTimeout };
}

/** One sandbox as E2B sees it: running, paused, or gone. Changes of state run one at a time. */
export class E2bSandbox {
  readonly id: string;
  readonly label: E2bLabel;
  readonly metadata: Record<string, string>;
  readonly tokens: Tokens;
  readonly startedAt: Date;
  readonly samples = new MetricsHistory();
  /** When it will time out or, if it is paused, when it stopped. */
  endAt: Date;
  /** Unknown for one that an earlier handler paused. */
  network: NetworkPolicy | undefined;
  readonly #owner: Owner;
  readonly #mutex = pLimit(1);
  readonly #log = new Log();
  #envd: EnvdState | null = null;
  #timer: Disposable | undefined;
  #gone = false;
  #timeoutMs = DEFAULT_TIMEOUT_MS;

  /** It is paused until `run` is called. */
  constructor(info: E2bSandboxInfo, owner: Owner) {
    ({ id: this.id, label: this.label, metadata: this.metadata, tokens: this.tokens } = info);
    this.startedAt = this.endAt = info.startedAt;
    this.#owner = owner;
  }

  /** Null unless it is running. */
  get envd(): EnvdState | null {
    return this.#envd?.sandbox.state === "running" ? this.#envd : null;
  }

  /** Whether only the home can tell what has become of it. */
  get isPausedAndIdle(): boolean {
    return !this.#envd && this.#mutex.activeCount + this.#mutex.pendingCount === 0;
  }

  /** Takes over a running sandbox, whose TTL is the caller's to set. */
  run(sandbox: Sandbox, timeoutMs: number): void {
    const envd = new EnvdState(sandbox, this.label, this.#log);
    this.#log.add("info", "The sandbox is running");
    this.#envd = envd;
    this.#noteTimeout(timeoutMs);
    const stopped = (): void => {
      envd.stop();
      this.#timer?.[Symbol.dispose]();
      this.#log.add("info", `The sandbox is ${sandbox.state}`);
      // Any process may take up a paused sandbox, so no handle is kept.
      if (this.#envd === envd) this.#envd = null;
      this.endAt = new Date();
      if (sandbox.state === "paused") return;
      // E2B has no way back from a crash.
      this.#forget(sandbox.state === "crashed" ? this.#end(sandbox) : undefined);
    };
    if (sandbox.state === "running") sandbox.once("state", stopped);
    else stopped();
  }

  /** For traffic, which wakes it if the client asked for that. */
  async ensureRunning(signal: AbortSignal): Promise<EnvdState> {
    if (this.label.autoResume && (!this.envd || this.#endsWithin(0))) {
      const timeoutMs = Math.max(this.#timeoutMs, DEFAULT_TIMEOUT_MS);
      await this.#runExclusive(async (running) => {
        if (running) return;
        // As on E2B, mere traffic never causes a reboot.
        if (!this.label.needsReboot) return this.#resume(timeoutMs, { signal });
        const message = "The sandbox was paused without its memory, so only connect resumes it";
        throw new HttpError(502, message, { sandboxId: this.id });
      }).catch((error: unknown) => {
        if (!this.#gone) throw error;
      });
    }
    if (!this.envd) throw notRunning(this.id);
    return this.envd;
  }

  /** Leaves it running with at least that long to go. True if it was paused. */
  connect(timeoutMs: number, o: Resuming): Promise<boolean> {
    return this.#runExclusive(async (running) => {
      if (!running) await this.#resume(timeoutMs, o);
      else if (this.#endsWithin(timeoutMs)) await this.#setTimeout(running, timeoutMs);
      return !running;
    });
  }

  setTimeout(timeoutMs: number, { onlyLater = false } = {}): Promise<void> {
    return this.whileRunning(async (sandbox) => {
      if (!onlyLater || this.#endsWithin(timeoutMs)) await this.#setTimeout(sandbox, timeoutMs);
    });
  }

  pause({ keepMemory = true } = {}): Promise<void> {
    return this.whileRunning(async (sandbox) => {
      await this.#pause(sandbox, keepMemory);
      if (!keepMemory && this.label.autoResume) await this.#relabel(sandbox, { needsReboot: true });
    });
  }

  kill(): Promise<void> {
    return this.#runExclusive((running) => this.#kill(running));
  }

  /**
   * Does now what its time-out would do, or pauses it for the next handler to resume. After a
   * failure it is left running, since killing it would also delete its last pause.
   */
  close(onClose: E2bOptions["onClose"]): Promise<void> {
    return this.#mutex(async () => {
      const [sandbox, suspendedEndAt] = [this.envd?.sandbox, this.endAt.getTime()];
      if (!sandbox) return this.#envd?.stopped;
      if (onClose !== "pause" || this.#endsWithin(0)) return this.#expire(sandbox);
      await this.#pause(sandbox, true);
      // Only now, or a failed pause would leave this mark on the pause before it.
      await this.#relabel(sandbox, { suspendedEndAt });
    }).catch((error: unknown) => {
      if (!this.#gone) throw this.#warn(`Cannot save sandbox ${this.id}`, error);
    });
  }

  /** If an earlier handler suspended it, this goes on as if its time had kept running. */
  async unsuspend(signal: AbortSignal): Promise<void> {
    if (this.label.suspendedEndAt === undefined) return;
    const leftMs = this.label.suspendedEndAt - Date.now();
    if (leftMs > 0) await this.connect(leftMs, { signal });
    else if (this.label.onTimeout === "kill") await this.kill();
  }

  /** What its services have printed, and then what clients have done to it under this handler. */
  async readLog(): Promise<LogEntry[]> {
    const printed = this.envd ? await unwrap(this.envd.sandbox.logs()) : "";
    const lines = printed.split("\n").filter(Boolean);
    const start = { timestamp: this.startedAt, level: "info" as const };
    return [...lines.map((message) => ({ ...start, message })), ...this.#log.entries];
  }

  whileRunning<T>(work: (sandbox: Sandbox) => Promise<T>): Promise<T> {
    return this.#runExclusive((running) => {
      if (running) return work(running);
      throw new HttpError(409, `Sandbox ${this.id} is paused`);
    });
  }

  #runExclusive<T>(work: (running: Sandbox | null) => Promise<T>): Promise<T> {
    return this.#mutex(async () => {
      // A sandbox that is timing out still counts as running, but cannot be saved from it.
      if (this.#endsWithin(0)) await this.#timeOut();
      if (!this.envd) await this.#envd?.stopped;
      if (this.#gone) throw noSuchSandbox(this.id);
      return work(this.envd?.sandbox ?? null);
    });
  }

  /** As with a TTL, a failure is a warning, and the sandbox runs on until the next try. */
  async #timeOut(): Promise<void> {
    const sandbox = this.envd?.sandbox;
    if (!sandbox) return;
    await this.#expire(sandbox).catch((error: unknown) => {
      if (!this.#gone) this.#warn(`Cannot stop sandbox ${this.id} at its timeout`, error);
    });
  }

  #expire(sandbox: Sandbox): Promise<void> {
    const { onTimeout, keepMemory } = this.label;
    if (onTimeout === "pause") return this.#pause(sandbox, keepMemory);
    return this.#kill(sandbox).catch((error: unknown) => this.#keepRunning(sandbox, error));
  }

  async #pause(sandbox: Sandbox, keepMemory: boolean | undefined): Promise<void> {
    // This waits for a pause that its TTL has begun. It also drops what is left of the TTL, which
    // could run out between a resume and its new time-out.
    await sandbox.setTtl(null);
    if (sandbox.state === "paused") return;
    const pause = (): Promise<Sandbox> => unwrap(sandbox.pause({ keepMemory }).map(() => sandbox));
    try {
      await ((await this.#owner.mounts?.())?.pause(this, pause) ?? pause());
    } catch (error) {
      await this.#keepRunning(sandbox, error);
    }
  }

  /** Sets the timeout again of a sandbox that `error` has kept from stopping, and throws `error`. */
  async #keepRunning(sandbox: Sandbox, error: unknown): Promise<never> {
    const leftMs = this.endAt.getTime() - Date.now();
    await this.#setTimeout(sandbox, leftMs > 0 ? leftMs : TIMEOUT_RETRY_MS).catch(ignore);
    throw error;
  }

  async #kill(running: Sandbox | null): Promise<void> {
    const { runtime } = this.#owner;
    const kill = (): Promise<void> =>
      this.#forgetIfMissing(running?.kill() ?? Sandbox.kill(this.id, { runtime }));
    await ((await this.#owner.mounts?.())?.kill(this, kill) ?? kill());
    this.#forget();
  }

  /** For a sandbox that must not run on, even if its volumes cannot be saved. It never fails. */
  async #end(sandbox: Sandbox): Promise<void> {
    if (!this.#owner.mounts) return sandbox[Symbol.asyncDispose]();
    await (await this.#owner.mounts()).expire(this, sandbox);
    if (sandbox.state === "killed") this.#forget();
  }

  async #relabel(sandbox: Sandbox, changes: Partial<E2bLabel>): Promise<void> {
    Object.assign(this.label, changes);
    await unwrap(sandbox.setMetadata(withLabel({}, this.label)));
  }

  #endsWithin(ms: number): boolean {
    return Date.now() + ms >= this.endAt.getTime();
  }

  async #resume(timeoutMs: number, { reboot, signal }: Resuming): Promise<void> {
    const o = { runtime: this.#owner.runtime, reboot: reboot || undefined, signal };
    const resume = (): Promise<Sandbox> => this.#forgetIfMissing(Sandbox.resume(this.id, o));
    const sandbox = await ((await this.#owner.mounts?.())?.resume(this, resume) ?? resume());
    this.run(sandbox, timeoutMs);
    await this.#setTimeout(sandbox, timeoutMs);
    if (this.label.suspendedEndAt === undefined && !this.label.needsReboot) return;
    await this.#relabel(sandbox, { suspendedEndAt: undefined, needsReboot: undefined });
  }

  async #setTimeout(sandbox: Sandbox, timeoutMs: number): Promise<void> {
    await unwrap(sandbox.setTtl(lifetimeOf(this.label, Math.max(timeoutMs, 1)).ttlMs ?? null));
    this.#noteTimeout(timeoutMs);
  }

  #noteTimeout(timeoutMs: number): void {
    this.#timeoutMs = timeoutMs;
    this.endAt = new Date(Date.now() + timeoutMs);
    if (lifetimeOf(this.label, timeoutMs).ttlMs !== undefined) return;
    this.#timer?.[Symbol.dispose]();
    const timer = startTimer(timeoutMs, () => {
      // A call that was queued first may have set a new timeout.
      void this.#mutex(() => (this.#timer === timer ? this.#timeOut() : undefined));
    });
    this.#timer = timer;
  }

  /** Another process may have killed it while it was paused. */
  async #forgetIfMissing<T>(call: R<T>): Promise<T> {
    try {
      return await unwrap(call);
    } catch (error) {
      if (hasCode(error, "not_found")) this.#forget();
      throw error;
    }
  }

  #warn(subject: string, error: unknown): AgentEnvError {
    const warning = withSubject(subject, error);
    this.#owner.warn(warning);
    return warning;
  }

  #forget(cleanup?: Promise<void>): void {
    this.#gone = true;
    this.#owner.onGone(cleanup);
  }
}
