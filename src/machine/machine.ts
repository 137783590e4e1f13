import pLimit from "p-limit";
import { abortable, throwIfAborted } from "../common/abort.js";
import { allSettled, ignore } from "../common/async.js";
import { Cleanup } from "../common/cleanup.js";
import { AgentEnvError, hasCode } from "../common/errors.js";
import { newId } from "../common/ids.js";
import type { CommandDefaults, Guest } from "../guest/guest.js";
import { Checkpoint, type Description } from "../store/checkpoint.js";
import type { Context, Manifest } from "../store/manifest.js";
import type { PausedRecord, SandboxFacts } from "../store/sandbox-records.js";
import type { CaptureMode } from "./capture.js";
import type { Claimed, Engine, State } from "./engine.js";
import { Epoch, type Branch } from "./epoch.js";

/** What a caller may set for a sandbox that starts from a snapshot. */
export interface Settings {
  env?: Record<string, string>;
  metadata?: Record<string, string>;
}

export interface StartRequest extends Settings {
  forkIndex?: number;
  /** The guest is loaded at once, but runs only when this resolves. */
  gate?: Promise<void>;
  signal?: AbortSignal;
}

/** While a sandbox has a guest: that guest, and the snapshot that it last came from or made. */
interface Life {
  epoch: Epoch;
  watch: Disposable;
  about: Description;
}

function commandDefaults(
  { image, env }: Context,
  { id, forkIndex }: SandboxFacts,
): CommandDefaults {
  const index: Record<string, string> =
    forkIndex === null ? {} : { AGENTENV_FORK_INDEX: `${forkIndex}` };
  return { ...image, env: { ...image.env, ...env, AGENTENV_SANDBOX_ID: id, ...index } };
}

/** A sandbox's state machine. The calls that change its state run one at a time, in order. */
export class Machine implements Claimed {
  onState?: (state: State) => void;
  readonly #inTurn = pLimit(1);
  #state: State = "paused";
  #error: AgentEnvError | null = null;
  #life: Life | null = null;
  #context: Context;

  private constructor(
    readonly engine: Engine,
    readonly facts: SandboxFacts,
    context: Context,
  ) {
    this.#context = context;
  }

  static async start(
    engine: Engine,
    checkpoint: Checkpoint,
    request: StartRequest,
  ): Promise<Machine> {
    const { metadata = {}, forkIndex = null, env } = request;
    const facts = { id: newId("sbx"), createdAt: new Date().toISOString(), metadata, forkIndex };
    const inherited = checkpoint.about.context;
    const context = { ...inherited, env: { ...inherited.env, ...env } };
    const machine = new Machine(engine, facts, context);

    await using undo = new Cleanup();
    undo.defer(() => engine.records.release(facts.id));
    const restoring = machine
      .#restore(checkpoint, context, request)
      .then((epoch) => undo.use(epoch));
    await allSettled<unknown>([restoring, engine.records.claim(facts)]);
    machine.#live(await restoring, checkpoint.about, context);
    undo.move();
    return machine;
  }

  /** Takes up a sandbox that any runtime on this home has paused. */
  static async resume(engine: Engine, id: string, signal?: AbortSignal): Promise<Machine> {
    await using undo = new Cleanup();
    const { facts, manifest } = await engine.records.claimPaused(id, signal);
    undo.defer(() => engine.records.release(id));
    const machine = new Machine(engine, facts, manifest.context);
    await machine.#wake(manifest, signal);
    undo.move();
    return machine;
  }

  get id(): string {
    return this.facts.id;
  }

  get state(): State {
    return this.#state;
  }

  get error(): AgentEnvError | null {
    return this.#error;
  }

  /** Unless it is running, this throws why it crashed, or `invalid_state`. */
  get epoch(): Epoch {
    return this.#running().epoch;
  }

  readonly guest = (): Guest => this.epoch.guest;

  /**
   * Captures the guest and hands the branch to `use` while the guest is on its way back. It resolves
   * once the guest answers again; `use` retains the checkpoint if it needs it for longer.
   */
  branch<T>(
    mode: CaptureMode,
    o: { signal?: AbortSignal; before?(): Promise<void> },
    use: (branch: Branch) => T,
  ): Promise<T> {
    return this.#turn(o.signal, async () => {
      this.#running();
      await o.before?.();
      const life = this.#running();
      await using branch = await life.epoch.branch(this.#describe(life), mode, o.signal);
      const used = use(branch);
      await branch.resumed;
      life.about = branch.checkpoint.about;
      return used;
    });
  }

  rollback(snapshotId: string, signal?: AbortSignal): Promise<void> {
    return this.#turn(signal, async () => {
      if (this.#state === "killed") throw this.#wrongState();
      await using to = await this.engine.snapshots.open(snapshotId, signal);
      await using undo = new Cleanup();
      if (this.#state === "paused") await this.#claimPaused(undo, signal);
      const earlier = to.about.context;
      const context = {
        ...this.#context,
        ...earlier,
        env: { ...earlier.env, ...this.#context.env },
      };
      const epoch = undo.use(await this.#restore(to, context, { signal }));
      if (this.#state === "crashed") await this.engine.records.claim(this.facts);
      undo.move();
      const ending = this.#endLife("rolled back");
      this.#live(epoch, to.about, context);
      await this.engine.host.inBackground("stop a VMM", ending);
    });
  }

  pause(signal?: AbortSignal): Promise<void> {
    return this.#turn(signal, async () => {
      const { engine, facts } = this;
      const life = this.#running();
      await using captured = await life.epoch.stop(this.#describe(life), "sealed", signal);
      try {
        const manifest = await abortable(captured.checkpoint.commit(engine.layers), signal);
        await engine.records.writePaused({ facts, manifest });
      } catch (error) {
        await life.epoch.resume();
        throw error;
      }
      await this.#leave("paused", () => engine.records.release(facts.id));
    });
  }

  resume(signal?: AbortSignal): Promise<void> {
    return this.#turn(signal, async () => {
      if (this.#state !== "paused") throw this.#wrongState();
      await using undo = new Cleanup();
      await this.#wake((await this.#claimPaused(undo, signal)).manifest, signal);
      undo.move();
    });
  }

  kill(): Promise<void> {
    return this.#inTurn(async () => {
      if (this.#state !== "paused") return this.#killOwn();
      await killById(this.engine, this.id).catch((error: unknown) => {
        if (!hasCode(error, "not_found")) throw error;
      });
      this.#setState("killed");
    });
  }

  /** A paused sandbox stays. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.#inTurn(() => (this.#state === "paused" ? undefined : this.#killOwn()));
  }

  /** An abort takes a call out of the queue at once. One that has begun unwinds first. */
  #turn<T>(signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
    let begun = false;
    const turn = this.#inTurn(() => {
      throwIfAborted(signal);
      begun = true;
      return work();
    });
    return abortable(turn, signal).catch((error: unknown) => {
      if (begun) return turn;
      throw error;
    });
  }

  #wrongState(): AgentEnvError {
    return new AgentEnvError("invalid_state", `Sandbox ${this.id} is ${this.#state}`);
  }

  #running(): Life {
    if (this.#state === "running" && this.#life) return this.#life;
    throw this.#state === "crashed" && this.#error ? this.#error : this.#wrongState();
  }

  #describe({ about }: Life): Description {
    const createdAt = new Date().toISOString();
    return { ...about, id: newId("snp"), parentId: about.id, createdAt, context: this.#context };
  }

  #restore(checkpoint: Checkpoint, context: Context, o: StartRequest): Promise<Epoch> {
    const defaults = commandDefaults(context, this.facts);
    return Epoch.restore(this.engine, checkpoint, {
      id: this.id,
      defaults,
      gate: o.gate,
      signal: o.signal,
    });
  }

  async #claimPaused(undo: Cleanup, signal?: AbortSignal): Promise<PausedRecord> {
    const record = await this.engine.records.claimPaused(this.id, signal);
    undo.defer(() => this.engine.records.release(this.id));
    return record;
  }

  async #wake(manifest: Manifest, signal?: AbortSignal): Promise<void> {
    await using checkpoint = await Checkpoint.open(this.engine.layers, manifest, signal);
    const { context, parentId, id } = checkpoint.about;
    const epoch = await this.#restore(checkpoint, context, { signal });
    // The point of a pause is no snapshot that a caller could know as a parent.
    this.#live(epoch, { ...checkpoint.about, id: parentId ?? id }, context);
  }

  #live(epoch: Epoch, about: Description, context: Context): void {
    this.#context = context;
    this.#error = null;
    this.engine.claimed.set(this.id, this);
    const life: Life = { epoch, about, watch: { [Symbol.dispose]: ignore } };
    this.#life = life;
    this.#setState("running");
    life.watch = epoch.failure.watch((error) => this.#crash(life, error));
  }

  #crash(life: Life, error: AgentEnvError): void {
    this.#error = error;
    // In turn, since a capture may still be using the VM's volumes.
    const clearing = this.#inTurn(async () => {
      if (this.#life !== life) return;
      await this.#endLife("stopped");
      await this.engine.records.claim(this.facts, "crashed");
    });
    void this.engine.host.inBackground("clear a crashed sandbox", clearing);
    this.#setState("crashed");
  }

  async #endLife(how: string): Promise<void> {
    const life = this.#life;
    this.#life = null;
    life?.watch[Symbol.dispose]();
    await life?.epoch.end(new AgentEnvError("interrupted", `Sandbox ${this.id} was ${how}`));
  }

  async #killOwn(): Promise<void> {
    if (this.#state === "killed") return;
    const { records, layers } = this.engine;
    await this.#leave("killed", async () => {
      if (await records.removeClaimed(this.id)) await layers.sweeper.sweep();
    });
  }

  /** The state changes at once, but is announced only when the VMM has gone and the claim too. */
  async #leave(state: "paused" | "killed", unclaim: () => Promise<void>): Promise<void> {
    this.#state = state;
    if (state === "paused") this.#error = null;
    await using steps = new Cleanup();
    steps.defer(() => this.onState?.(state));
    steps.defer(
      () => this.engine.claimed.get(this.id) === this && this.engine.claimed.delete(this.id),
    );
    steps.defer(unclaim);
    await this.#endLife(state);
  }

  #setState(state: State): void {
    if (this.#state === state) return;
    this.#state = state;
    this.onState?.(state);
  }
}

/** Kills a sandbox that is this runtime's, or paused. */
export async function killById(engine: Engine, id: string): Promise<void> {
  const own = engine.claimed.get(id);
  if (own) return own.kill();
  await engine.records.removePaused(id);
  await engine.layers.sweeper.sweep();
}
