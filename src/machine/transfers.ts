import type { AgentEnvError } from "../common/errors.js";
import type { OperationQueue } from "./operation-queue.js";
import type { Transitions } from "./transitions.js";

/** Knows when a sandbox's running call waits for data to move, so that a kill need not wait too. */
export class TransferTracker {
  readonly #operations: OperationQueue;
  readonly #hasStore: boolean;
  readonly #sandbox: Transitions;
  #count = 0;

  constructor(operations: OperationQueue, hasStore: boolean, sandbox: Transitions) {
    this.#operations = operations;
    this.#hasStore = hasStore;
    this.#sandbox = sandbox;
  }

  /** For a step of the running call that may use the store, and that heeds its turn's signal. */
  async track<T>(step: Promise<T> | T): Promise<T> {
    return await (this.#hasStore ? this.trackSlow(step) : step);
  }

  /** The same for a step that can take minutes without a store, as the start of services can. */
  async trackSlow<T>(step: Promise<T> | T): Promise<T> {
    this.#count++;
    try {
      return await step;
    } finally {
      this.#count--;
    }
  }

  /** Runs a kill in its turn. An earlier call that waits for a transfer fails with `error`. */
  enqueueKill(error: AgentEnvError, kill: () => Promise<void>): Promise<void> {
    const check = (): void => {
      const stalled = this.#sandbox.session?.stalled;
      // No signal reaches a VMM that cannot pause a guest which waits for its memory.
      if (stalled) this.#sandbox.stopGuest(error);
      if (stalled || this.#count > 0) this.#operations.interrupt(error);
    };
    return this.#operations.runWhileChecking(check, kill);
  }

  /** Like `enqueueKill`, but it interrupts only a call that waits for a sleeper which cannot wake. */
  enqueueDisposal(error: AgentEnvError, dispose: () => Promise<void>): Promise<void> {
    const check = (): void => {
      if (this.#sandbox.session?.sleeping?.blocked) this.#sandbox.stopGuest(error);
    };
    return this.#operations.runWhileChecking(check, dispose);
  }
}
