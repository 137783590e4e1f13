import { availableParallelism } from "node:os";
import type { Worker } from "bullmq";
import { EventEmitter } from "eventemitter3";
import type { Result } from "neverthrow";
import { z } from "zod";
import { announce } from "../api/announce.js";
import { abortableSchema } from "../api/options.js";
import { attempt } from "../api/result.js";
import { runtimeSchema } from "../api/runtime.js";
import { onAbort } from "../common/abort.js";
import { Cleanup } from "../common/cleanup.js";
import { callback, parseOptions } from "../common/validate.js";
import { Runtime, unwrap } from "../index.js";
import type { Abortable, AgentEnvError, InRuntime, R, Sandbox } from "../index.js";
import { ask, bullOptions, connected, hangUp, loadBullMq, queueShape } from "./connection.js";
import { redisError, type QueueOptions } from "./connection.js";
import { Expiries } from "./expiries.js";
import type { Callbacks, Rollout, RolloutTask } from "./group.js";
import { Intake, type IntakeOptions } from "./intake.js";

/** What {@link RolloutWorker.start} takes. */
export interface WorkerOptions<Input, Output> extends QueueOptions, InRuntime {
  /** Runs once for a group, in the sandbox that its rollouts are then forked from. */
  prepare?: (sandbox: Sandbox, task: RolloutTask<Input>) => unknown;
  /** Runs one rollout in a sandbox of its own. What it gives travels as JSON; a Result is flattened. */
  rollout: (
    sandbox: Sandbox,
    rollout: Rollout<Input>,
  ) => Output | Result<Output, unknown> | PromiseLike<Output | Result<Output, unknown>>;
  /** How many rollouts run at once: twice the host's CPUs unless given. */
  concurrency?: number;
  /** How long a worker may be silent before its groups go to others: 30 s unless given. */
  leaseMs?: number;
}

/** The events of a {@link RolloutWorker}. */
export interface WorkerEvents {
  /** A host fault that made a group run again, or trouble with Redis. */
  warning: [warning: AgentEnvError];
}

const optionsSchema = z.strictObject({
  ...queueShape,
  runtime: runtimeSchema,
  prepare: callback<Callbacks["prepare"]>().optional(),
  rollout: callback<Callbacks["rollout"]>(),
  concurrency: z.number().int().min(1).optional(),
  leaseMs: z.number().int().min(1000).max(3_600_000).default(30_000),
});

/** A group that takes its worker down with it must not do that to the whole cluster. */
const MOST_DEATHS = 5;

/** A host's end: it takes the groups that it has room for. Disposing gives those in hand back. */
export class RolloutWorker extends EventEmitter<WorkerEvents> implements AsyncDisposable {
  readonly #worker: Worker;
  readonly #intake: Intake;
  #closed?: Promise<void>;

  private constructor(worker: Worker, options: Omit<IntakeOptions, "warn">) {
    super();
    const warn = (warning: AgentEnvError): void => announce(this, "warning", [warning]);
    this.#worker = worker.on("error", (cause) => warn(redisError(cause, "reach Redis")));
    this.#intake = new Intake(worker, { ...options, warn });
  }

  static start<Input = unknown, Output = unknown>(
    options: WorkerOptions<Input, Output>,
  ): R<RolloutWorker> {
    return attempt(async () => {
      const o = parseOptions(optionsSchema, options, "RolloutWorker.start");
      const { Worker } = await loadBullMq();
      const runtime = o.runtime ?? (await unwrap(Runtime.default()));
      await using undo = new Cleanup();
      // With no processor, since BullMQ's own loop counts jobs, and room is counted in rollouts.
      const worker = new Worker(o.name, null, {
        ...bullOptions(o),
        lockDuration: o.leaseMs,
        stalledInterval: Math.ceil(o.leaseMs / 2),
        maxStalledCount: MOST_DEATHS,
        drainDelay: 1,
      });
      undo.defer(() => hangUp(worker.close(true), worker));
      await connected(worker, o.signal);
      await ask("watch for dead workers", worker.startStalledCheckTimer(), o.signal);
      const expiries = await ask("connect to Redis", Expiries.open(worker), o.signal);
      undo.move();
      const concurrency = o.concurrency ?? 2 * availableParallelism();
      return new RolloutWorker(worker, { ...o, runtime, concurrency, expiries });
    });
  }

  /** Takes no more groups, and finishes those in hand. An abort gives them back instead. */
  close(options?: Abortable): R<void> {
    return attempt(async () => {
      const { signal } = parseOptions(abortableSchema, options, "close");
      using _ = onAbort(signal, () => this.#intake.abandon());
      await this.#close();
    });
  }

  [Symbol.asyncDispose](): Promise<void> {
    this.#intake.abandon();
    return this.#close();
  }

  #close(): Promise<void> {
    const worker = this.#worker;
    return (this.#closed ??= this.#intake.drain().then(() => hangUp(worker.close(true), worker)));
  }
}
