import pLimit from "p-limit";
import { abortable, throwIfAborted } from "../common/abort.js";

/** Runs calls one at a time, in order. */
export class Turns {
  readonly #limit = pLimit(1);

  take<T>(work: () => T | Promise<T>): Promise<T> {
    return this.#limit(work);
  }

  /** An abort takes a call out of the queue at once. One that has begun unwinds first. */
  takeUnless<T>(signal: AbortSignal | undefined, work: () => T | Promise<T>): Promise<T> {
    let begun = false;
    const turn = this.#limit(() => {
      throwIfAborted(signal);
      begun = true;
      return work();
    });
    return abortable(turn, signal).catch((error: unknown) => {
      if (begun) return turn;
      throw error;
    });
  }
}
