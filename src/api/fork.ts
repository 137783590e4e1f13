import { err, type Result } from "neverthrow";
import pLimit from "p-limit";
import { z } from "zod";
import { allSettled } from "../common/async.js";
import { dispose } from "../common/cleanup.js";
import { toAgentEnvError, type AgentEnvError } from "../common/errors.js";
import { callback, parseArgument, parseOptions } from "../common/validate.js";
import { outcomeOf } from "./outcome.js";
import { attempt, unwrap, type R } from "./result.js";
import type { Sandbox } from "./sandbox.js";
import type { Snapshot } from "./snapshot.js";

/** How long a fork took, from the moment when it had its turn on the source. */
export interface ForkTimings {
  /** Until the source answered again. */
  pausedMs: number;
  /** Until every child did. */
  readyMs: number;
  /** The memory that the source had changed since its VMM started. */
  dirtyMiB: number;
}

/** The value of a Result, and any other type itself. */
export type Flattened<T> = T extends Result<infer V, unknown> ? V : T;

const mapSchema = z.strictObject({
  concurrency: z.union([z.number().int().min(1), z.literal(Infinity)]).default(Infinity),
});

/** The children of one fork. Disposing kills those that were not kept, and drops the snapshot. */
export class Fork implements Iterable<Sandbox>, AsyncDisposable {
  readonly children: readonly Sandbox[];
  /** The branch point, from which more children can be started. */
  readonly snapshot: Snapshot;
  readonly timings: Readonly<ForkTimings>;
  readonly #kept = new Set<Sandbox>();

  /** @internal */
  constructor(children: Sandbox[], snapshot: Snapshot, timings: ForkTimings) {
    this.children = Object.freeze(children);
    this.snapshot = snapshot;
    this.timings = Object.freeze(timings);
  }

  [Symbol.iterator](): Iterator<Sandbox> {
    return this.children[Symbol.iterator]();
  }

  /**
   * Calls `f` on each child, all at once unless limited, and gives the outcomes in child order. A
   * Result from `f` is flattened, and an {@link AgentEnvError} stays as it is, with its fault.
   * Anything else that `f` throws or fails with is the cause of a `callback_failed`.
   */
  map<T>(
    f: (child: Sandbox, index: number) => T | PromiseLike<T>,
    options?: { concurrency?: number },
  ): Promise<Result<Flattened<T>, AgentEnvError>[]> {
    try {
      parseArgument(callback(), f, "the callback of map");
      const inTurn = pLimit(parseOptions(mapSchema, options, "map").concurrency);
      const outcomes = this.children.map((child, index) =>
        inTurn(() => outcomeOf(() => f(child, index), `child ${index}`)),
      );
      return Promise.all(outcomes) as Promise<Result<Flattened<T>, AgentEnvError>[]>;
    } catch (error) {
      return Promise.resolve(this.children.map(() => err(toAgentEnvError(error))));
    }
  }

  /** Lets a child outlive this fork. It is then the caller's to dispose of. */
  keep(child: Sandbox): Sandbox {
    this.#kept.add(child);
    return child;
  }

  /** Kills the children that were not kept, paused ones too, and drops the snapshot. */
  kill(): R<void> {
    return attempt(async () => {
      const kills = this.#unkept().map((child) => unwrap(child.kill()));
      await allSettled([...kills, dispose(this.snapshot)]);
    });
  }

  /** A child that is paused stays in the home, as it would if it were disposed by itself. */
  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all([...this.#unkept(), this.snapshot].map(dispose));
  }

  #unkept(): Sandbox[] {
    return this.children.filter((child) => !this.#kept.has(child));
  }
}
