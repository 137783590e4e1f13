import { Cleanup, dispose } from "../common/cleanup.js";
import { AgentEnvError } from "../common/errors.js";
import type { Checkpoint } from "../store/checkpoint.js";
import type { SandboxIdentity } from "../store/format/paused-record.js";
import type { LayerStack } from "../volume/layer-stack.js";
import type { Permit } from "./admission.js";
import { salvageDisks } from "./disk/disk-only.js";
import type { ClaimedSandbox, Engine, State } from "./engine.js";
import type { GuestSession } from "./guest-session.js";
import type { Ttl } from "./ttl.js";
import type { OperationQueue } from "./operation-queue.js";

/** The sandbox whose state this is. */
interface Owner extends ClaimedSandbox {
  readonly engine: Pick<Engine, "claimed" | "records" | "host" | "lifecycle">;
  readonly identity: SandboxIdentity;
  readonly id: string;
  readonly family: string;
  onState?(state: State): void;
}

/**
 * A sandbox's state, and what it holds in each: its guest, its permit and its claim. A crash can come
 * at any time. The caller makes every other change in the sandbox's turn.
 */
export class Transitions {
  readonly #owner: Owner;
  readonly #operations: OperationQueue;
  readonly #ttl: Ttl;
  #state: State = "paused";
  #error: AgentEnvError | null = null;
  #session: GuestSession | null = null;
  #crashWatch: Disposable | undefined;
  #permit: Permit | null = null;
  /** While it is crashed: the disks that its guest left. */
  #salvaged: LayerStack[] = [];
  #salvagedBaseline: Checkpoint | null = null;
  #salvagedSleeper: Checkpoint | null = null;
  readonly #salvagedOwner = new Cleanup();

  constructor(owner: Owner, operations: OperationQueue, ttl: Ttl) {
    this.#owner = owner;
    this.#operations = operations;
    this.#ttl = ttl;
  }

  get state(): State {
    return this.#state;
  }

  get error(): AgentEnvError | null {
    return this.#error;
  }

  get session(): GuestSession | null {
    return this.#session;
  }

  /** Held while it is running or crashed, so that a rollback never lacks room. */
  get permit(): Permit | null {
    return this.#permit;
  }

  /** Unless it is running, this throws why it crashed, or `invalid_state`. */
  running(): GuestSession {
    if (this.#state === "running" && this.#session) return this.#session;
    throw this.#state === "crashed" && this.#error ? this.#error : this.wrongState();
  }

  /** Only in its turn, and while it is crashed. They are valid until its state changes. */
  async crashedDisks(): Promise<readonly LayerStack[]> {
    // A call that was queued before the crash has its turn first.
    await this.#clearCrashed();
    if (this.#salvaged.length === 0) this.running();
    return this.#salvaged;
  }

  /** After `crashedDisks`: the baseline that its guest had. */
  get crashedBaseline(): Checkpoint | null {
    return this.#salvagedBaseline;
  }

  /** After `crashedDisks`: the whole guest, if it could not be woken. Its memory has its last writes. */
  get crashedSleeper(): Checkpoint | null {
    return this.#salvagedSleeper?.memory.lost.error ? null : this.#salvagedSleeper;
  }

  wrongState(): AgentEnvError {
    return new AgentEnvError("invalid_state", `Sandbox ${this.#owner.id} is ${this.#state}`);
  }

  interruption(how: string): AgentEnvError {
    return new AgentEnvError("interrupted", `Sandbox ${this.#owner.id} was ${how}`);
  }

  /** Fails a fork or resume that still waits for capacity, since a later call has taken effect. */
  failWaiting(how: string): void {
    this.#operations.failWaiting(this.interruption(how));
  }

  /** Takes over both. */
  run(session: GuestSession, permit: Permit): void {
    const owner = this.#owner;
    permit.started();
    permit.holder = owner;
    this.#permit = permit;
    this.#error = null;
    owner.engine.claimed.set(owner.id, owner);
    this.#session = session;
    void owner.engine.host.inBackground("release a crashed sandbox's disks", this.#dropSalvaged());
    this.failWaiting(this.#state === "paused" ? "resumed" : "rolled back or rebooted");
    this.set("running");
    this.#crashWatch = session.failure.watch((error) => this.#crash(session, error));
  }

  /** Stops the guest, which is no crash, and leaves its volumes to a capture until `endSession`. */
  stopGuest(error: AgentEnvError): void {
    this.#crashWatch?.[Symbol.dispose]();
    this.#session?.failure.raise(error);
  }

  /** The guest's pending calls fail with `interrupted`. */
  async endSession(how: string): Promise<void> {
    const session = this.#session;
    this.#session = null;
    this.#crashWatch?.[Symbol.dispose]();
    // The watch refers to the session, whose memory a kept handle would otherwise hold for good.
    this.#crashWatch = undefined;
    await session?.end(this.interruption(how));
  }

  /** The state changes at once, but is announced only when the VMM has gone and the claim too. */
  async stop(state: "paused" | "killed", unclaim: () => Promise<void>): Promise<void> {
    const [owner, permit] = [this.#owner, this.#permit];
    const { claimed } = owner.engine;
    this.#permit = null;
    this.#enter(state);
    if (state === "paused") this.#error = null;
    await using steps = new Cleanup();
    steps.defer(() => owner.onState?.(state));
    steps.defer(() => claimed.get(owner.id) === owner && claimed.delete(owner.id));
    if (permit) steps.use(permit);
    steps.defer(unclaim);
    steps.defer(() => this.#dropSalvaged());
    await this.endSession(state);
  }

  /** For a change that frees nothing. */
  set(state: State): void {
    if (this.#state === state) return;
    this.#enter(state);
    this.#owner.onState?.(state);
  }

  #enter(state: State): void {
    this.#state = state;
    this.#ttl.setRunning(state === "running" || state === "crashed");
    if (state === "paused" || state === "killed") this.failWaiting(state);
  }

  #dropSalvaged(): Promise<void> {
    this.#salvaged = [];
    this.#salvagedBaseline = this.#salvagedSleeper = null;
    return dispose(this.#salvagedOwner);
  }

  async #clearCrashed(): Promise<void> {
    const { engine, identity } = this.#owner;
    if (!this.#session) return;
    const { baseline } = this.#session;
    this.#salvagedBaseline = baseline && this.#salvagedOwner.use(baseline.retain());
    const sleeper = this.#session.sleeping?.checkpoint;
    this.#salvagedSleeper = sleeper ? this.#salvagedOwner.use(sleeper.retain()) : null;
    const salvaging = salvageDisks(this.#session, this.#salvagedOwner).then((disks) => {
      this.#salvaged = disks;
    });
    await engine.host.inBackground("keep a crashed sandbox's disks", salvaging);
    await this.endSession("stopped");
    await engine.records.update(identity, "crashed");
  }

  #crash(session: GuestSession, error: AgentEnvError): void {
    const { engine, identity } = this.#owner;
    this.#error = error;
    const { code, fault, message } = error;
    identity.lastCrash = { at: new Date().toISOString(), code, fault, message };
    this.#operations.failWaiting(error);
    // In turn, since a capture may still be using the VM's volumes.
    const clearing = this.#operations.run(async () => {
      if (this.#session === session) await this.#clearCrashed();
    });
    void engine.host.inBackground("clear a crashed sandbox", clearing);
    this.set("crashed");
    engine.lifecycle.emit("crash", { sandboxId: identity.id, error });
  }
}
