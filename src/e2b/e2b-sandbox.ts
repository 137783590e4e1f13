import pLimit from "p-limit";
import { ignore, startTimer } from "../common/async.js";
import { hasCode, ignoreCodes, withSubject, type AgentEnvError } from "../common/errors.js";
import { Sandbox, unwrap, type NetworkPolicy, type R, type Runtime } from "../index.js";
import { EnvdState } from "./envd/state.js";
import { notRunning, HttpError } from "./http.js";
import { splitLabel, withLabel, type E2bLabel } from "./label.js";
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
  offline: boolean | undefined;
  closing: AbortSignal;
  /** Only for a sandbox that has volumes. */
  mounts: (() => Promise<VolumeMounts>) | undefined;
  /** `cleanup` is what remains to be done after a crash. It never rejects. */
  onGone(cleanup?: Promise<void>): void;
  onCrash(error: AgentEnvError): void;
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

/**
 * One sandbox as E2B sees it: running, paused, or gone. Changes of state run one at a time.
 *
 * A sandbox that a closing handler paused is suspended. Its client takes it to be running, so its
 * timeout runs on, and any call that needs it resumes it.
 */
export class E2bSandbox {
  readonly id: string;
  readonly label: E2bLabel;
  readonly metadata: Record<string, string>;
  readonly tokens: Tokens;
  readonly startedAt: Date;
  readonly samples = new MetricsHistory();
  /** When it will time out or, if it is paused and not suspended, when it stopped. */
  endAt: Date;
  /** Unknown for one that an earlier handler paused. */
  network: NetworkPolicy | undefined;
  /** Why it crashed, if it has. */
  crash: AgentEnvError | null = null;
  readonly #owner: Owner;
  readonly #mutex = pLimit(1);
  readonly #log = new Log();
  #envd: EnvdState | null = null;
  #timer: Disposable | undefined;
  #gone = false;
  #suspended = false;

  /** It is paused until `run` is called. */
  constructor(info: E2bSandboxInfo, owner: Owner) {
    ({ id: this.id, label: this.label, metadata: this.metadata, tokens: this.tokens } = info);
    this.startedAt = this.endAt = info.startedAt;
    this.#owner = owner;
    this.#noteSuspension(info.label.suspendedEndAt);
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
    this.#noteSuspension(undefined);
    this.#noteTimeout(timeoutMs);
    const stopped = (): void => {
      envd.stop();
      this.#timer?.[Symbol.dispose]();
      this.#log.add("info", `The sandbox is ${sandbox.state}`);
      // Any process may take up a paused sandbox, so no handle is kept.
      if (this.#envd === envd) this.#envd = null;
      this.endAt = new Date();
      if (sandbox.state === "paused") return;
      this.crash = sandbox.state === "crashed" ? sandbox.error : null;
      if (this.crash) this.#owner.onCrash(this.crash);
      // E2B has no way back from a crash.
      this.#forget(this.crash ? this.#end(sandbox) : undefined);
    };
    if (sandbox.state === "running") sandbox.once("state", stopped);
    else stopped();
  }

  /** For traffic, which wakes it if the client asked for that. */
  async ensureRunning(signal: AbortSignal): Promise<EnvdState> {
    await this.unsuspend();
    if (this.label.autoResume && (!this.envd || this.#endsWithin(0))) {
      const timeoutMs = Math.max(this.label.timeoutMs ?? 0, DEFAULT_TIMEOUT_MS);
      await this.#runExclusive(async (running) => {
        if (running) return;
        // As on E2B, mere traffic never causes a reboot.
        if (!this.label.needsReboot) return void (await this.#resume(timeoutMs, { signal }));
        const message = "The sandbox was paused without its memory, so only connect resumes it";
        throw new HttpError(502, message, { sandboxId: this.id });
      }).catch((error: unknown) => {
        if (!this.#gone) throw error;
      });
    }
    if (this.envd) return this.envd;
    if (this.crash?.fault !== "host") throw notRunning(this.id);
    throw new HttpError(500, `The host lost sandbox ${this.id}: ${this.crash.message}`);
  }

  /** Leaves it running with at least that long to go. True if it was paused. */
  connect(timeoutMs: number, o: Resuming): Promise<boolean> {
    return this.#runExclusive(async (running) => {
      if (!running) await this.#resume(Math.max(timeoutMs, this.#leftMs), o);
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
    return this.#runExclusive(async (running) => {
      if (this.#suspended && keepMemory) return this.#pauseSuspended();
      const sandbox = running ?? (await this.#resumeSuspended());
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
      if (this.#suspended) this.#timer?.[Symbol.dispose]();
      if (!sandbox) return this.#envd?.stopped;
      if (onClose !== "pause" || this.#endsWithin(0)) return this.#expire(sandbox);
      await this.#pause(sandbox, true);
      // Only now, or a failed pause would leave this mark on the pause before it.
      await this.#relabel(sandbox, { suspendedEndAt });
    }).catch((error: unknown) => {
      if (!this.#gone) throw this.#warn(`Cannot save sandbox ${this.id}`, error);
    });
  }

  /** Resumes it if it is suspended, unless its time has run out. */
  async unsuspend(): Promise<void> {
    if (!this.#suspended) return;
    await this.#runExclusive(async () => this.#suspended && this.#resumeSuspended()).catch(
      (error: unknown) => {
        if (!this.#gone) throw error;
      },
    );
  }

  /** What its services have printed, and then what clients have done to it under this handler. */
  async readLog(): Promise<LogEntry[]> {
    const printed = this.envd ? await unwrap(this.envd.sandbox.logs()) : "";
    const lines = printed.split("\n").filter(Boolean);
    const start = { timestamp: this.startedAt, level: "info" as const };
    return [...lines.map((message) => ({ ...start, message })), ...this.#log.entries];
  }

  whileRunning<T>(work: (sandbox: Sandbox) => Promise<T>): Promise<T> {
    return this.#runExclusive(async (running) => work(running ?? (await this.#resumeSuspended())));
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
    try {
      if (sandbox) await this.#expire(sandbox);
      else if (this.#suspended) await this.#expireSuspended();
    } catch (error) {
      if (this.#gone) return;
      this.#warn(`Cannot stop sandbox ${this.id} at its timeout`, error);
      if (this.#suspended) this.#noteSuspension(Date.now() + TIMEOUT_RETRY_MS);
    }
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
    await this.#setTimeout(sandbox, this.#leftMs || TIMEOUT_RETRY_MS).catch(ignore);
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

  get #leftMs(): number {
    return Math.max(this.endAt.getTime() - Date.now(), 0);
  }

  #endsWithin(ms: number): boolean {
    return this.#leftMs <= ms;
  }

  async #resume(timeoutMs: number, { reboot, signal }: Resuming): Promise<Sandbox> {
    const o = { runtime: this.#owner.runtime, reboot: reboot || undefined, signal };
    const resume = (): Promise<Sandbox> => this.#forgetIfMissing(Sandbox.resume(this.id, o));
    const sandbox = await ((await this.#owner.mounts?.())?.resume(this, resume) ?? resume());
    if (this.#owner.offline) await this.#takeOffline(sandbox);
    this.run(sandbox, timeoutMs);
    await this.#setTimeout(sandbox, timeoutMs);
    if (this.label.suspendedEndAt !== undefined || this.label.needsReboot) {
      await this.#relabel(sandbox, { suspendedEndAt: undefined, needsReboot: undefined });
    }
    return sandbox;
  }

  /** A resume restores the policy of the pause, which an online server may have set. */
  async #takeOffline(sandbox: Sandbox): Promise<void> {
    await unwrap(sandbox.setNetwork("off")).catch(async (error: unknown) => {
      await this.#end(sandbox);
      throw error;
    });
    this.network = "off";
  }

  #resumeSuspended(): Promise<Sandbox> {
    if (!this.#suspended) throw new HttpError(409, `Sandbox ${this.id} is paused`);
    return this.#resume(this.#leftMs, { signal: this.#owner.closing });
  }

  /** It is paused already, so it only has to stop counting as suspended. */
  async #pauseSuspended(): Promise<void> {
    const { runtime } = this.#owner;
    const paused = await this.#forgetIfMissing(Sandbox.get(this.id, { runtime }));
    await this.#relabel(paused, { suspendedEndAt: undefined });
    this.#noteSuspension(undefined);
    this.endAt = new Date();
  }

  async #expireSuspended(): Promise<void> {
    if (this.label.onTimeout === "pause") return this.#noteSuspension(undefined);
    // Another handler on this home may have resumed it since its label was read.
    const getting = this.#forgetIfMissing(Sandbox.get(this.id, { runtime: this.#owner.runtime }));
    const paused = await getting.catch(ignoreCodes("invalid_state"));
    const endAt = paused && splitLabel(paused.metadata)?.label.suspendedEndAt;
    if (endAt === undefined || endAt > Date.now()) this.#noteSuspension(endAt);
    else await this.#kill(null);
  }

  #noteSuspension(endAt: number | undefined): void {
    this.#timer?.[Symbol.dispose]();
    this.#timer = undefined;
    this.#suspended = endAt !== undefined;
    if (endAt === undefined) return;
    this.endAt = new Date(endAt);
    this.#startTimer(this.#leftMs);
  }

  async #setTimeout(sandbox: Sandbox, timeoutMs: number): Promise<void> {
    await unwrap(sandbox.setTtl(lifetimeOf(this.label, Math.max(timeoutMs, 1)).ttlMs ?? null));
    this.#noteTimeout(timeoutMs);
  }

  #noteTimeout(timeoutMs: number): void {
    this.endAt = new Date(Date.now() + timeoutMs);
    if (lifetimeOf(this.label, timeoutMs).ttlMs === undefined) this.#startTimer(timeoutMs);
  }

  #startTimer(ms: number): void {
    this.#timer?.[Symbol.dispose]();
    // A call that was queued first may have set a new timeout.
    const fire = (): void =>
      void this.#mutex(() => (this.#timer === timer ? this.#timeOut() : undefined));
    const timer = startTimer(ms, fire, { unref: this.#suspended });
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
    this.#noteSuspension(undefined);
    this.#owner.onGone(cleanup);
  }
}
