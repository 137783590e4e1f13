import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { Cleanup, dispose } from "../../src/common/cleanup.js";
import { Sandbox, Snapshot, unwrap, type Runtime } from "../../src/index.js";
import type { Task } from "../../src/tasks/index.js";
import { Model } from "../../test/support/model.js";
import { processesIn } from "../../test/support/rig.js";
import { MAY_SLEEP, putToSleep } from "../../test/support/sleep.js";
import type { Ledger } from "./ledger.js";
import { rewardOf } from "./task.js";

interface Life {
  sandbox: Sandbox;
  model: Model;
  /** Whether it descends from the task's template. */
  isStack: boolean;
}

const [MAX_ALIVE, MAX_SAVED, MAX_SHARED, MAX_CHILDREN] = [3, 3, 4, 6];

/** One process's sandboxes and snapshots, their models, and the random things that happen to them. */
export class Player {
  lifetimes = 0;
  /** Whether a VMM was killed on purpose since this player last held nothing. */
  sabotaged = false;
  readonly #alive: Life[] = [];
  readonly #saved: { snapshot: Snapshot; model: Model; isStack: boolean }[] = [];

  constructor(
    private readonly runtime: Runtime,
    private readonly templateId: string,
    private readonly task: Task,
    private readonly ledger: Ledger,
    private readonly random: (below: number) => number,
  ) {}

  /** Each with its weight. A move that is aborted or refused must leave every model true. */
  readonly moves: Record<string, [number, (life: Life, signal?: AbortSignal) => Promise<unknown>]> =
    {
      fork: [
        30,
        async ({ sandbox, model, isStack }, signal) => {
          const o = {
            count: 1 + this.random(MAX_CHILDREN),
            ...(this.random(3) === 0 && this.#sleepOption()),
            capture: this.#pick(["live", "live", "sealed"] as const),
          };
          const fork = await unwrap(sandbox.fork({ ...o, signal }));
          for (const child of fork) this.#add(fork.keep(child), model, isStack);
          this.#saved.push({ snapshot: fork.snapshot, model, isStack });
        },
      ],
      snapshot: [
        5,
        async ({ sandbox, model, isStack }, signal) => {
          const wait = this.#pick(["durable", "usable"] as const);
          this.#saved.push({
            snapshot: await unwrap(sandbox.snapshot({ wait, signal })),
            model,
            isStack,
          });
        },
      ],
      rollback: [
        5,
        async (life, signal) => {
          const saved = this.#pick(this.#saved.filter((each) => each.isStack === life.isStack));
          if (!saved) return;
          await unwrap(life.sandbox.rollback(saved.snapshot, { signal }));
          life.model = saved.model;
        },
      ],
      pause: [
        4,
        async (life, signal) => {
          const { sandbox, model } = life;
          const push = this.random(3) === 0;
          await this.ledger.during(sandbox.id, model, () =>
            unwrap(sandbox.pause({ push, signal })),
          );
        },
      ],
      forkPaused: [
        3,
        async (life, signal) => {
          const { sandbox, model } = life;
          await this.ledger.during(sandbox.id, model, () => unwrap(sandbox.pause()));
          await using fork = await unwrap(sandbox.fork({ count: 1 + this.random(2), signal }));
          // Another process may have run it, and paused it again, in between.
          for (const child of fork) await this.#adopt(sandbox.id, fork.keep(child));
        },
      ],
      reboot: [
        3,
        async (life, signal) => {
          await unwrap(life.sandbox.reboot({ signal }));
          life.model = await life.model.afterReboot(life.sandbox);
        },
      ],
      resume: [
        5,
        async (_, signal) => {
          const { runtime } = this;
          const paused = this.#pick(await unwrap(Sandbox.list({ runtime, state: "paused" })));
          if (paused)
            await this.#adopt(
              paused.id,
              await unwrap(Sandbox.resume(paused.id, { runtime, signal })),
            );
        },
      ],
      name: [
        3,
        async ({ sandbox, model }, signal) => {
          const name = randomUUID();
          const saveLater = async (): Promise<Snapshot> => {
            await using unnamed = await unwrap(sandbox.snapshot({ signal }));
            // A collector then knows the record from before its disks are flushed.
            await unwrap(this.runtime.gc());
            await unwrap(unnamed.save(name, { signal }));
            return unnamed;
          };
          const snapshot = await this.ledger.during(name, model, () =>
            this.random(2) ? saveLater() : unwrap(sandbox.snapshot({ name, signal })),
          );
          if (this.random(2)) await unwrap(snapshot.push({ signal }));
        },
      ],
      borrow: [
        4,
        async (_, signal) => {
          const named = (await unwrap(Snapshot.list({ runtime: this.runtime }))).filter(
            (each) => each.name,
          );
          const chosen = this.#pick(named);
          if (chosen?.name)
            await this.#adopt(
              chosen.name,
              await unwrap(Sandbox.create(chosen, { ...this.#sleepOption(), signal })),
            );
          if (named[0] && named.length > MAX_SHARED) await unwrap(named[0].delete());
        },
      ],
      sleep: [
        5,
        async (life, signal) => {
          await putToSleep(this.runtime, life.sandbox);
          const next =
            this.#pick(["fork", "snapshot", "rollback", "pause", "reboot", "grade", "killVmm"]) ??
            "";
          await this.moves[next]?.[1](life, signal);
        },
      ],
      startStack: [3, (_, signal) => this.#start(true, signal)],
      grade: [
        8,
        async (life, signal) => {
          const stack = life.isStack ? life : this.#alive.find(({ isStack }) => isStack);
          const { sandbox, model } = stack ?? (await this.#start(true, signal));
          const { reward } = await unwrap(this.task.grade(sandbox, { signal }));
          assert.equal(reward, rewardOf(model), `The reward of ${sandbox.id} is wrong`);
        },
      ],
      gc: [1, () => unwrap(this.runtime.gc({ store: this.random(2) === 0 }))],
      killVmm: [
        2,
        async () => {
          const pid = this.#pick(await processesIn(this.runtime.engine.host.folder.path));
          this.sabotaged = true;
          try {
            if (pid) process.kill(pid, "SIGKILL");
          } catch {
            // It was on its way out.
          }
        },
      ],
    };

  chooseMove(): string {
    return (
      this.#pick(
        Object.entries(this.moves).flatMap(([name, [weight]]) => Array<string>(weight).fill(name)),
      ) ?? ""
    );
  }

  async play(move: string): Promise<void> {
    await this.#retire(MAX_ALIVE, MAX_SAVED);
    // Stacks would otherwise take over, as no other move brings a plain sandbox from its template.
    if (this.#alive.every(({ isStack }) => isStack)) await this.#start(false);
    const life = this.#pick(this.#alive) as Life;
    life.model = await life.model.write(life.sandbox, this.random);
    // With no copy limit a live capture is a hand-over, however little is dirty.
    Object.assign(this.runtime.engine.driver, { copyLimitBytes: this.random(2) ? 0 : 2 ** 26 });
    const signal = this.random(10) === 0 ? AbortSignal.timeout(this.random(400)) : undefined;
    await this.moves[move]?.[1](life, signal);
  }

  /** Checks and ends all that it holds. */
  async finish(): Promise<void> {
    await this.#retire(0, 0);
    this.sabotaged = false;
  }

  #pick<T>(list: readonly T[]): T | undefined {
    return list[this.random(list.length || 1)];
  }

  /** With a short time, a sandbox falls asleep by itself in the midst of the other moves. */
  #sleepOption(): { sleepAfterMs: number } {
    return this.random(3) === 0 ? { sleepAfterMs: 1 + this.random(300) } : MAY_SLEEP;
  }

  #add(sandbox: Sandbox, model: Model, isStack: boolean): Life {
    const life = { sandbox, model, isStack };
    this.lifetimes++;
    this.#alive.push(life);
    return life;
  }

  async #start(isStack: boolean, signal?: AbortSignal): Promise<Life> {
    const o = { ...this.#sleepOption(), signal };
    const starting = isStack
      ? this.task.start(o)
      : Sandbox.create(this.templateId, { ...o, runtime: this.runtime });
    await using undo = new Cleanup();
    const sandbox = undo.use(await unwrap(starting));
    const life = this.#add(sandbox, await Model.start(sandbox), isStack);
    undo.move();
    return life;
  }

  async #adopt(key: string, sandbox: Sandbox): Promise<void> {
    await using undo = new Cleanup();
    undo.use(sandbox);
    const isStack = (await unwrap(sandbox.services())).length > 0;
    this.#add(sandbox, await this.ledger.recognise(key, sandbox), isStack);
    undo.move();
  }

  async #retire(alive: number, saved: number): Promise<void> {
    const stopped = (): number => this.#alive.findIndex((life) => life.sandbox.state !== "running");
    while (this.#alive.length > alive || stopped() >= 0) {
      const index = stopped() >= 0 ? stopped() : this.random(this.#alive.length);
      const { sandbox, model, isStack } = this.#alive.splice(index, 1)[0] as Life;
      await using _ = sandbox;
      if (sandbox.state === "paused") continue;
      await model.check(sandbox);
      const states = isStack ? (await unwrap(sandbox.services())).map(({ state }) => state) : null;
      if (states) assert.deepEqual(states, ["running", "running"]);
    }
    while (this.#saved.length > saved) await dispose(this.#saved.shift()?.snapshot);
  }
}
