import pLimit from "p-limit";
import { sleep } from "../../common/abort.js";
import { ignore, withDeadline } from "../../common/async.js";
import { AgentEnvError, hasCode, toAgentEnvError } from "../../common/errors.js";
import { checkIdle } from "../../guest/idle.js";
import { cpuMsOf } from "../../host/process-usage.js";
import type { SnapshotMetadata } from "../../store/checkpoint.js";
import type { SandboxIdentity } from "../../store/format/paused-record.js";
import type { Engine } from "../engine.js";
import type { GuestSession } from "../guest-session.js";
import type { UsageMeter } from "../metrics.js";
import type { OperationQueue } from "../operation-queue.js";
import { IdleClock } from "./idle-clock.js";
import type { SleepCandidate } from "./memory-pressure.js";
import { wakeWithRetries } from "./wake.js";

const [MIN_SAMPLE_MS, MAX_SAMPLE_MS] = [25, 1000];
/** A guest that takes longer to say whether it is idle is not. A start may be waiting for this. */
const ANSWER_DEADLINE_MS = 5000;
/** After a capture has failed, as on a full disk. */
const RETRY_MS = 30_000;

/** The parts of a running sandbox that sleep needs. */
export interface WatchedSandbox {
  engine: Pick<Engine, "admission" | "host" | "lifecycle">;
  identity: SandboxIdentity;
  session: GuestSession;
  operations: OperationQueue;
  meter: UsageMeter;
  /** What a capture would record now. */
  nextSnapshot(): SnapshotMetadata;
  isHeldAwake(): boolean;
}

/** Decides when one guest goes to sleep, for as long as its session lasts. */
export class IdleWatcher implements SleepCandidate {
  readonly #sandbox: WatchedSandbox;
  readonly #clock: IdleClock;
  readonly #sampling = pLimit(1);
  #attempt: Promise<boolean> | undefined;
  #retryAt = 0;
  /** As of the clock's last sample. */
  #activity: number | null = null;

  private constructor(sandbox: WatchedSandbox, sleepAfterMs: number) {
    this.#sandbox = sandbox;
    this.#clock = new IdleClock(sleepAfterMs, sandbox.identity.limits?.cpus);
  }

  /** Does nothing for a sandbox that does not allow sleep. */
  static start(sandbox: WatchedSandbox): void {
    const { sleepAfterMs } = sandbox.identity;
    if (sleepAfterMs !== undefined)
      void new IdleWatcher(sandbox, sleepAfterMs).#watch(sleepAfterMs);
  }

  get unoccupied(): boolean {
    const { session, operations } = this.#sandbox;
    if (this.#attempt) return true;
    if (this.#sandbox.isHeldAwake()) return false;
    return session.awakeVmm !== null && !session.guest.hasPendingCall && operations.isEmpty;
  }

  async measureIdleMs(): Promise<number> {
    await this.#sample();
    return this.#clock.inBurst ? 0 : this.#clock.idleMs;
  }

  trySleep(): Promise<boolean> {
    if (performance.now() < this.#retryAt || !this.unoccupied) return Promise.resolve(false);
    return (this.#attempt ??= this.#trySleep().finally(() => (this.#attempt = undefined)));
  }

  async #watch(sleepAfterMs: number): Promise<void> {
    const { engine, session } = this.#sandbox;
    const ended = new AbortController();
    session.failure.watch(() => ended.abort());
    using _ = engine.admission.pressure.add(this);
    const intervalMs = Math.min(Math.max(sleepAfterMs / 4, MIN_SAMPLE_MS), MAX_SAMPLE_MS);
    while (!ended.signal.aborted) {
      await this.#sample();
      if (this.#clock.idleMs >= sleepAfterMs && !this.#clock.inBurst) await this.trySleep();
      await session.sleeping?.over;
      await sleep(intervalMs, ended.signal).catch(ignore);
    }
  }

  /** A sum of counters, which changes with any call or traffic. */
  async #readActivity(): Promise<number> {
    const { guest, network } = this.#sandbox.session;
    const { sentBytes, receivedBytes } = await network.metrics();
    return guest.activity + sentBytes + receivedBytes;
  }

  #sample(): Promise<void> {
    const { session } = this.#sandbox;
    return this.#sampling(async () => {
      const vmm = session.awakeVmm;
      const cpuMs = vmm ? await cpuMsOf(vmm.process.pid).catch(ignore) : undefined;
      if (cpuMs === undefined) return this.#clock.restart();
      this.#activity = await this.#readActivity();
      const activity = session.guest.hasPendingCall ? null : this.#activity;
      this.#clock.record({ atMs: performance.now(), cpuMs, activity });
    });
  }

  async #trySleep(): Promise<boolean> {
    const { engine, identity, session, operations } = this.#sandbox;
    const activity = this.#activity;
    if (session.guest.doesHousekeeping) return false;
    if (!(await this.#guestAgrees())) {
      this.#clock.restart();
      return false;
    }
    if (activity !== (await this.#readActivity())) return false;
    // Never behind another operation, which may itself be waiting for the memory that this frees.
    if (!operations.isEmpty) return false;
    try {
      return await operations.run(() => this.#fallAsleep(activity));
    } catch (error) {
      if (hasCode(error, "aborted") || session.failure.error) return false;
      this.#retryAt = performance.now() + RETRY_MS;
      engine.host.warn(toAgentEnvError(error, `put sandbox ${identity.id} to sleep`));
      return false;
    }
  }

  /** Only the guest knows of the time-outs that it inherited, and of tasks that get no CPU. */
  async #guestAgrees(): Promise<boolean> {
    const { session, meter } = this.#sandbox;
    const ask = async (): Promise<void> => {
      await checkIdle(session.guest);
      meter.lastGuestUsage = await session.guest.usage();
    };
    const late = (): AgentEnvError => new AgentEnvError("unavailable", "The guest is busy");
    return withDeadline(ask(), ANSWER_DEADLINE_MS, late).then(
      () => true,
      () => false,
    );
  }

  async #fallAsleep(activity: number): Promise<boolean> {
    const { engine, identity, session, meter } = this.#sandbox;
    const { awakeVmm, guest } = session;
    if (!awakeVmm || guest.hasPendingCall || guest.doesHousekeeping) return false;
    const [since, details] = [performance.now(), { sandboxId: identity.id }];
    await session.sleep(this.#sandbox.nextSnapshot(), {
      stillIdle: async () => {
        await meter.read(session);
        return activity === (await this.#readActivity());
      },
      wake: (...args) =>
        engine.lifecycle.track("wake", details, () => wakeWithRetries(engine, ...args)),
    });
    engine.lifecycle.emit("sleep", details, performance.now() - since);
    return true;
  }
}
