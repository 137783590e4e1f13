import pLimit from "p-limit";
import { abortable, onAbort, throwIfAborted } from "../common/abort.js";
import { deferred } from "../common/async.js";
import { hasCode, toAgentEnvError, type AgentEnvError } from "../common/errors.js";
import { FailureSignal } from "../common/failure-signal.js";

/** A call that a store answers at once, or that finds its data in the home, has ended by then. */
const CHECK_INTERVAL_MS = 500;

/** `signal` fires if the caller aborts, or if the call is interrupted. */
type Work<T> = (signal: AbortSignal) => T | Promise<T>;

/** Given to a call that may have to wait for something outside its queue, such as capacity. */
export interface WaitHooks {
  /** To be called if it does have to wait. */
  onWait(this: void): void;
  /** Raised if a later call takes effect meanwhile. */
  cancelledBy: FailureSignal;
}

/** Runs calls one at a time, in order. */
export class OperationQueue {
  readonly #limit = pLimit(1);
  #interruptRunning: ((error: AgentEnvError) => void) | null = null;
  #waitersFailed = new FailureSignal();

  /** Whether no call has its turn, or waits for it. */
  get isEmpty(): boolean {
    return this.#limit.activeCount + this.#limit.pendingCount === 0;
  }

  run<T>(work: () => T | Promise<T>): Promise<T> {
    return this.#limit(work);
  }

  /** Calls `check` now and then until it is the turn of `work`. `check` may interrupt an earlier call. */
  runWhileChecking(check: () => void, work: () => Promise<void>): Promise<void> {
    const checking = setInterval(check, CHECK_INTERVAL_MS);
    return this.run(() => {
      clearInterval(checking);
      return work();
    });
  }

  /** An abort takes a call out of the queue at once. One that has begun unwinds first. */
  runAbortable<T>(signal: AbortSignal | undefined, work: Work<T>): Promise<T> {
    let begun = false;
    const turn = this.#limit(() => {
      throwIfAborted(signal);
      begun = true;
      return this.#execute(signal, work);
    });
    return abortable(turn, signal).catch((error: unknown) => {
      if (begun) return turn;
      throw error;
    });
  }

  /**
   * Runs `prepare` and then `work` in one turn. If `prepare` has to wait, later calls go ahead, since
   * one of them may end the wait. `work` then gets a new turn, unless `failWaiting` came first.
   */
  async runAfter<T>(
    signal: AbortSignal | undefined,
    prepare: (wait: WaitHooks) => Promise<void>,
    work: Work<T>,
  ): Promise<T> {
    const first = await this.runAbortable(signal, async (operationSignal) => {
      const [waits, cancelledBy] = [deferred<true>(), this.#waitersFailed];
      const prepared = prepare({ onWait: () => waits.resolve(true), cancelledBy });
      if (await Promise.race([prepared, waits.promise])) return { prepared, cancelledBy };
      return { result: await work(operationSignal) };
    });
    if (!first.cancelledBy) return first.result;
    await first.prepared;
    return this.runAbortable(signal, (operationSignal) => {
      first.cancelledBy.throwIfRaised();
      return work(operationSignal);
    });
  }

  /** Fails the calls that are waiting in `runAfter`, which could now only take effect out of order. */
  failWaiting(error: AgentEnvError): void {
    const failed = this.#waitersFailed;
    this.#waitersFailed = new FailureSignal();
    failed.raise(error);
  }

  /** Aborts the call that has its turn, which then fails with `error`. */
  interrupt(error: AgentEnvError): void {
    this.#interruptRunning?.(error);
  }

  async #execute<T>(signal: AbortSignal | undefined, work: Work<T>): Promise<T> {
    const [either, interrupted] = [new AbortController(), new FailureSignal()];
    using _ = onAbort(signal, () => either.abort(signal?.reason));
    interrupted.watch(() => either.abort());
    this.#interruptRunning = interrupted.raise;
    try {
      return await work(either.signal);
    } catch (error) {
      if (hasCode(toAgentEnvError(error), "aborted")) interrupted.throwIfRaised();
      throw error;
    } finally {
      this.#interruptRunning = null;
    }
  }
}
