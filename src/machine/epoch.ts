import { setTimeout } from "node:timers/promises";
import { abortable, throwIfAborted } from "../common/abort.js";
import { deferred, ignore } from "../common/async.js";
import { Cleanup, dispose } from "../common/cleanup.js";
import { AgentEnvError, toAgentEnvError } from "../common/errors.js";
import { Failure } from "../common/failure.js";
import { Guest, type CommandDefaults } from "../guest/guest.js";
import type { Checkpoint, Description } from "../store/checkpoint.js";
import { lostWithVmm } from "../vmm/ram-map.js";
import { awaitRoomToCapture, capture, type Capture, type CaptureMode } from "./capture.js";
import type { Engine } from "./engine.js";
import { Vm } from "./vm.js";

const GREETING_MS = 60_000;
const BOOT_MS = 300_000;
/** A VMM's sockets close a moment before its exit is known, and the exit says more. */
const EXIT_NOTICE_MS = 2000;

export interface EpochOptions {
  /** The sandbox's, which the guest is told. */
  id: string;
  defaults: CommandDefaults;
  signal?: AbortSignal;
}

/** A capture whose source is on its way back to running. */
export interface Branch extends Capture {
  /** Once this resolves the checkpoint is final, and others may run from it. */
  committed: Promise<void>;
  /** Resolves when the source answers again. */
  resumed: Promise<void>;
}

/**
 * An unbroken run of a guest, from a boot or restore to its end. Its commands and streams last
 * through any number of captures, although a live one hands the guest over to a new VM.
 */
export class Epoch implements AsyncDisposable {
  /** Raised when the guest can no longer run, or when this is disposed. */
  readonly failure = new Failure();
  readonly guest: Guest;
  readonly #engine: Engine;
  readonly #id: string;
  #vm: Vm;
  #watchVm: Disposable;
  #disposed?: Promise<void>;

  private constructor(engine: Engine, vm: Vm, { id, defaults }: EpochOptions) {
    this.#engine = engine;
    this.#id = id;
    this.#vm = vm;
    this.guest = new Guest({ defaults, onFault: this.failure.raise });
    this.failure.watch((error) => {
      this.guest.close(error);
      this.#vm.failure.raise(error);
    });
    this.#watchVm = vm.failure.watch(this.failure.raise);
  }

  /** Takes over a VM that has just been booted. */
  static boot(engine: Engine, vm: Vm, options: EpochOptions): Promise<Epoch> {
    return new Epoch(engine, vm, options).#begin(BOOT_MS, options.signal);
  }

  /** Loads a checkpoint at once, and runs it when `gate` resolves. */
  static async restore(
    engine: Engine,
    checkpoint: Checkpoint,
    options: EpochOptions & { gate?: Promise<void> },
  ): Promise<Epoch> {
    const vm = await engine.startInTurn(() => {
      throwIfAborted(options.signal);
      return Vm.restore(engine, checkpoint);
    });
    return new Epoch(engine, vm, options).#begin(GREETING_MS, options.signal, options.gate);
  }

  get vm(): Vm {
    return this.#vm;
  }

  /** Captures the guest, and sets it going again. The caller awaits `resumed` before anything else. */
  async branch(about: Description, mode: CaptureMode, signal?: AbortSignal): Promise<Branch> {
    const captured = await this.stop(about, mode, signal);
    const committed = deferred();
    if (captured.copied) committed.resolve();
    const resumed = captured.copied
      ? this.resume()
      : this.#handOver(captured.checkpoint, committed.resolve);
    resumed.catch(committed.reject);
    return { ...captured, committed: committed.promise, resumed };
  }

  /** Captures the guest and leaves it frozen. After a failure it is running again, if it can. */
  async stop(about: Description, mode: CaptureMode, signal?: AbortSignal): Promise<Capture> {
    await awaitRoomToCapture(this.#vm, signal);
    throwIfAborted(signal);
    this.failure.throwIfRaised();
    this.guest.detach();
    try {
      return await capture(this.#engine, this.#vm, about, mode, signal);
    } catch (error) {
      await this.resume();
      throw error;
    }
  }

  /** Runs the present VM, and takes up the channel where it was left. */
  resume(): Promise<void> {
    return this.#run(GREETING_MS);
  }

  /** Ends the run, and settles the guest's pending calls with `reason`. */
  end(reason: AgentEnvError): Promise<void> {
    this.failure.raise(reason);
    return (this.#disposed ??= dispose(this.#vm));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.end(new AgentEnvError("interrupted", "The sandbox was stopped"));
  }

  async #begin(deadlineMs: number, signal?: AbortSignal, gate?: Promise<void>): Promise<Epoch> {
    await using undo = new Cleanup();
    undo.use(this);
    if (gate) await abortable(gate, signal);
    await abortable(this.#run(deadlineMs), signal);
    undo.move();
    return this;
  }

  async #run(deadlineMs: number): Promise<void> {
    const silent = (): AgentEnvError =>
      new AgentEnvError("guest_crashed", `The guest did not answer within ${deadlineMs} ms`);
    try {
      this.failure.throwIfRaised();
      const greeting = this.guest.greet(await this.#vm.vmm.run(), { id: this.#id });
      await this.#engine.host.within(deadlineMs, this.failure.race(greeting), silent);
    } catch (thrown) {
      await this.failure.race(setTimeout(EXIT_NOTICE_MS, null, { ref: false })).catch(ignore);
      this.failure.raise(toAgentEnvError(thrown, "run the guest"));
      this.failure.throwIfRaised();
    }
  }

  /** Moves the guest to a new VM, and leaves the old one to the checkpoint that reads from it. */
  async #handOver(checkpoint: Checkpoint, commit: () => void): Promise<void> {
    const frozen = this.#vm;
    const { memory } = checkpoint;
    const next = await Vm.restore(this.#engine, checkpoint).catch(async (error: unknown) => {
      await this.resume();
      throw error;
    });
    if (this.failure.error) await dispose(next);
    this.failure.throwIfRaised();

    this.#watchVm[Symbol.dispose]();
    this.#vm = next;
    this.#watchVm = next.failure.watch(this.failure.raise);
    frozen.retire();
    const keeping = new Cleanup();
    keeping.use(frozen);
    keeping.use(frozen.failure.watch((cause) => memory.lost.raise(lostWithVmm(cause))));
    void this.#engine.host.inBackground("end a frozen VMM", memory.keepUntilDrained(keeping));
    const running = this.resume();
    commit();
    await running;
  }
}
