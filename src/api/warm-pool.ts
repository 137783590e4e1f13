import { dispose } from "../common/cleanup.js";
import type { Pool } from "../machine/warm-pool.js";
import { attempt, type R } from "./result.js";
import type { Runtime } from "./runtime.js";

/**
 * Sandboxes of a template that run ahead of need. `Sandbox.create` takes one if one is ready, and
 * the pool then starts another. Disposing kills those that were not taken.
 */
export class WarmPool implements AsyncDisposable {
  readonly #runtime: Runtime;
  readonly #pool: Pool;

  /** @internal */
  constructor(runtime: Runtime, pool: Pool) {
    this.#runtime = runtime;
    this.#pool = pool;
  }

  /** How many it keeps, as far as there is room. */
  get size(): number {
    return this.#pool.size;
  }

  /** How many can be taken now. */
  get ready(): number {
    return this.#pool.ready;
  }

  close(): R<void> {
    return attempt(() => dispose(this.#pool));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#runtime.quietly("close a warm pool", dispose(this.#pool));
  }
}
