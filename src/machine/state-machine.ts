import { abortable } from "../common/abort.js";
import { awaitAll } from "../common/async.js";
import { Cleanup, dispose } from "../common/cleanup.js";
import { hasCode, type AgentEnvError } from "../common/errors.js";
import { newId } from "../common/ids.js";
import { changeLabels, type LabelChanges } from "../common/labels.js";
import type { Guest } from "../guest/guest.js";
import type { NetworkPolicy } from "../network/policy.js";
import { Checkpoint, type SnapshotMetadata } from "../store/checkpoint.js";
import type { GuestContext, Manifest } from "../store/format/manifest.js";
import { summaryOf, type MachineSummary } from "../store/format/paused-record.js";
import type { PausedRecord, SandboxIdentity, TtlRecord } from "../store/format/paused-record.js";
import { ancestryBelow } from "../store/lineage.js";
import type { TakeOptions } from "../store/remote/pushed-sandboxes.js";
import type { PushOptions } from "../store/remote/remote-layers.js";
import type { ServiceStack } from "../store/format/startup.js";
import type { Permit, PermitRequest } from "./admission.js";
import { CacheReclaimer } from "./cache-reclaimer.js";
import type { Capture, CaptureMode } from "./capture.js";
import { checkResize, type Resize, type StartedGuest } from "./disk/boot.js";
import { captureDisks, openForBoot, withoutMemory } from "./disk/disk-only.js";
import { captureFlushed } from "./disk/flush.js";
import { openRestorable } from "./disk/rebuild-template.js";
import type { ClaimedSandbox, Engine, State } from "./engine.js";
import { GuestSession, type Resumption } from "./guest-session.js";
import { killById, registerPush } from "./kill.js";
import { bootSandbox, finishRestore, type LaunchOptions } from "./launch.js";
import type { LifecycleKind } from "./lifecycle.js";
import { UsageMeter, type SandboxMetrics } from "./metrics.js";
import { checkPausedWithoutMemory, openPaused, savePaused, type PauseRequest } from "./pause.js";
import { commandDefaults, policyOf, withEnv, type StartRequest } from "./settings.js";
import { IdleWatcher } from "./sleep/idle-watcher.js";
import { TransferTracker } from "./transfers.js";
import { Transitions } from "./transitions.js";
import { Ttl } from "./ttl.js";
import { OperationQueue, type WaitHooks } from "./operation-queue.js";
import { WarmGuestPool } from "./warm-pool.js";

/** After a pause at the end of a TTL has failed, as on a full disk. */
const EXPIRE_RETRY_MS = 10_000;

interface CaptureOptions {
  /** Flushes the file systems first, and holds them frozen. */
  flush?: boolean;
  /** Gives the repaired disks of a sandbox that has crashed, instead of failing. */
  crashed?: boolean;
  /** With false, it does not become the parent of later snapshots. */
  isSnapshot?: boolean;
}

type ResumeRequest = PermitRequest & Pick<LaunchOptions, "reboot">;

/** A capture that stopped no guest. It takes over the checkpoint. */
function storedCapture(checkpoint: Checkpoint): Capture & { resumeSource(): Resumption } {
  const done = Promise.resolve();
  return {
    checkpoint,
    dirtyBytes: 0,
    copied: true,
    resumeSource: () => ({ handedOver: done, resumed: done }),
    [Symbol.asyncDispose]: () => dispose(checkpoint),
  };
}

/** A caller's part in a capture. Both steps run in the sandbox's turn, before the guest stops. */
export interface CaptureHooks extends Pick<CaptureOptions, "crashed"> {
  signal?: AbortSignal;
  admit?(wait: WaitHooks): Promise<void>;
  before?(signal: AbortSignal): Promise<void> | undefined;
}

/** Moves one sandbox between running, paused, crashed and killed, one operation at a time. */
export class SandboxStateMachine implements ClaimedSandbox {
  onState?: (state: State) => void;
  /** The id of the first sandbox in the chain of forks that led to it, which may be its own. */
  family: string;
  /** How many snapshots this handle has been asked for. */
  snapshotCount = 0;
  /** While this is above 0, it does not fall asleep. */
  awakeHolds = 0;
  readonly #operations = new OperationQueue();
  #context: GuestContext;
  /** The snapshot that its guest last came from or made. Set whenever it starts to run. */
  #parent!: SnapshotMetadata;
  #policy: NetworkPolicy = "off";
  readonly #ttl = new Ttl(() => this.#expire());
  readonly #transitions = new Transitions(this, this.#operations, this.#ttl);
  #isRebooting = false;
  readonly #meter = new UsageMeter();
  readonly #transfers: TransferTracker;

  private constructor(
    readonly engine: Engine,
    readonly identity: SandboxIdentity,
    context: GuestContext,
  ) {
    this.#context = context;
    this.family = identity.id;
    this.#transfers = new TransferTracker(
      this.#operations,
      !!engine.layers.remote,
      this.#transitions,
    );
  }

  static start(
    engine: Engine,
    checkpoint: Checkpoint,
    request: StartRequest,
  ): Promise<SandboxStateMachine> {
    return engine.lifecycle.track(
      "create",
      { snapshotId: checkpoint.metadata.id },
      async (details) => {
        const machine = await SandboxStateMachine.#start(engine, checkpoint, request);
        details.sandboxId = machine.id;
        return machine;
      },
    );
  }

  static async #start(
    engine: Engine,
    checkpoint: Checkpoint,
    request: StartRequest,
  ): Promise<SandboxStateMachine> {
    const { metadata = {}, forkIndex = null, env, ttlMs = null, onExpire = "kill" } = request;
    await using undo = new Cleanup();
    const warm = WarmGuestPool.take(engine, checkpoint);
    const permit = undo.use(
      warm?.permit ?? request.permit ?? (await engine.admission.admitOne(request)),
    );
    const id = warm?.id ?? newId("sbx");
    const [{ sleepAfterMs, limits }, createdAt] = [request, new Date().toISOString()];
    const identity = { id, createdAt, metadata, forkIndex, sleepAfterMs, limits };
    const context = withEnv(checkpoint.metadata.context, env);
    const machine = new SandboxStateMachine(engine, identity, context);
    machine.#policy = request.network ?? policyOf(checkpoint.metadata);
    machine.#ttl.record = { leftMs: ttlMs, onExpire };

    undo.defer(() => engine.records.release(identity.id));
    const launching = warm
      ? machine.#adopt(undo.use(warm.session), checkpoint, context, request.signal)
      : machine.#launch(checkpoint, context, request, undo);
    const claiming = engine.records.claim(identity, machine.#summaryBelow(checkpoint.metadata));
    await awaitAll<unknown>([launching, claiming]);
    const started = await launching;
    await request.setUp?.(started.session.guest, async (policy) => {
      await started.session.setNetwork(policy);
      machine.#policy = policy;
    });
    machine.#enterRunning(started.session, started.metadata, context, permit);
    undo.move();
    if (warm) setImmediate(() => engine.admission.reevaluate());
    return machine;
  }

  /** Takes up a sandbox that any runtime on this home has paused. */
  static resume(
    engine: Engine,
    id: string,
    request: ResumeRequest & TakeOptions,
  ): Promise<SandboxStateMachine> {
    return engine.lifecycle.track("resume", { sandboxId: id }, async () => {
      await using undo = new Cleanup();
      const early = request.waitForCapacity
        ? undo.use(await engine.admission.admitOne(request))
        : null;
      const record = await engine.records.claimPaused(id, request);
      undo.defer(() => engine.records.release(id));
      const permit = early ?? undo.use(await engine.admission.admitOne(request));
      const machine = new SandboxStateMachine(engine, record.facts, record.manifest.context);
      machine.#loadPausedSettings(record);
      await machine.#restorePaused(record.manifest, permit, request);
      undo.move();
      return machine;
    });
  }

  /** A handle on a paused sandbox, which stays paused. */
  static open(engine: Engine, id: string, signal?: AbortSignal): Promise<SandboxStateMachine> {
    return engine.records.whilePaused(
      id,
      signal,
      ({ facts, manifest }) => new SandboxStateMachine(engine, facts, manifest.context),
    );
  }

  get id(): string {
    return this.identity.id;
  }

  get state(): State {
    return this.#transitions.state;
  }

  get asleep(): boolean {
    return this.state === "running" && this.session.asleep;
  }

  get error(): AgentEnvError | null {
    return this.#transitions.error;
  }

  /** Unless it is running, this throws why it crashed, or `invalid_state`. */
  get session(): GuestSession {
    return this.#transitions.running();
  }

  get stack(): ServiceStack | undefined {
    return this.#context.startup?.stack;
  }

  /** The variables that its commands get. */
  get env(): Record<string, string> {
    return commandDefaults(this.#context, this.identity).env;
  }

  readonly guest = (): Guest => this.session.guest;

  /** Runs `work`, which captures the sandbox, with no other operation on this sandbox meanwhile. */
  exclusively<T>(o: CaptureHooks, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const admit = async (wait: WaitHooks): Promise<void> => {
      if (this.state !== "paused" && !(this.state === "crashed" && o.crashed))
        this.#transitions.running();
      await o.admit?.(wait);
    };
    return this.#operations.runAfter(o.signal, admit, async (signal) => {
      if (this.state === "running") await this.#meter.read(this.session);
      await this.#transfers.track(o.before?.(signal));
      return work(signal);
    });
  }

  /** Only inside `exclusively`. Unless this fails, the guest stays frozen until `resumeSource`. */
  async capture(
    mode: CaptureMode,
    signal: AbortSignal,
    { flush, crashed, isSnapshot = true }: CaptureOptions = {},
  ): Promise<Capture & { resumeSource(): Resumption }> {
    const { engine } = this;
    if (this.state === "paused") {
      return storedCapture(await this.#transfers.track(openPaused(engine, this.id, signal)));
    }
    if (this.state === "crashed" && crashed) {
      await using left = await this.#openCrashed();
      return storedCapture(await this.#transfers.trackSlow(withoutMemory(engine, left, signal)));
    }
    const { session } = this;
    const asleep = session.captureAsleep(this.#nextSnapshot());
    const captured =
      asleep ??
      (await (flush
        ? captureFlushed(engine, session, this.#nextSnapshot(), mode, signal)
        : session.captureAndFreeze(this.#nextSnapshot(), mode, signal)));
    const setParent = (): void => this.#setParent(captured.checkpoint.metadata);
    const resumeSource = (): Resumption => {
      const done = Promise.resolve();
      const { handedOver, resumed } = asleep
        ? { handedOver: done, resumed: done }
        : session.resumeAfter(captured);
      return { handedOver, resumed: isSnapshot ? resumed.then(setParent) : resumed };
    };
    return { ...captured, resumeSource };
  }

  rollback(snapshotId: string, signal?: AbortSignal): Promise<void> {
    const details = { sandboxId: this.id, snapshotId };
    return this.engine.lifecycle.track("rollback", details, () =>
      this.#operations.runAbortable(signal, (operationSignal) =>
        this.#transfers.track(this.#rollback(snapshotId, operationSignal)),
      ),
    );
  }

  async #rollback(snapshotId: string, signal: AbortSignal): Promise<void> {
    if (this.#transitions.state === "killed") throw this.#transitions.wrongState();
    await using to = await openRestorable(this.engine, snapshotId, signal);
    await using undo = new Cleanup();
    if (this.#transitions.state === "paused") await this.#claimPaused(undo, signal);
    const permit =
      this.#transitions.permit ?? undo.use(await this.engine.admission.admitOne({ signal }));
    const context = withEnv(to.metadata.context, this.#context.env);
    const started = await this.#launch(to, context, { signal }, undo);
    await this.#replaceGuest(started, context, permit, undo, "rolled back");
  }

  /** A guest that ran stays frozen until the new one is ready, and runs on if that fails. */
  reboot(size: Resize, signal?: AbortSignal): Promise<void> {
    return this.#track("reboot", () =>
      this.#operations.runAbortable(signal, (operationSignal) => {
        this.#isRebooting = true;
        const rebooting = this.#transfers.trackSlow(this.#reboot(size, operationSignal));
        return rebooting.finally(() => (this.#isRebooting = false));
      }),
    );
  }

  async #reboot(reboot: Resize, signal: AbortSignal): Promise<void> {
    const { engine, state } = this;
    if (state === "killed") throw this.#transitions.wrongState();
    await using undo = new Cleanup();
    const { permit } = this.#transitions;
    if (!permit) {
      const { manifest } = await this.#claimPaused(undo, signal);
      const admitted = undo.use(await engine.admission.admitOne({ signal }));
      await this.#restorePaused(manifest, admitted, { reboot, signal });
      return void undo.move();
    }
    checkResize(this.#parent.shape, reboot);
    const session = state === "running" ? this.session : null;
    await using disks = await (session
      ? captureDisks(engine, session, this.#nextSnapshot(), signal)
      : this.#openCrashed());
    if (session) undo.defer(() => session.resume());
    const started = await this.#launch(disks, this.#context, { reboot, signal }, undo);
    // Its parent stays the same, as no snapshot was made.
    started.metadata = { ...started.metadata, id: this.#parent.id };
    await this.#replaceGuest(started, this.#context, permit, undo, "rebooted");
  }

  /** Cancels `undo` at the point from which nothing can fail. */
  async #replaceGuest(
    { session, metadata }: StartedGuest,
    context: GuestContext,
    permit: Permit,
    undo: Cleanup,
    how: string,
  ): Promise<void> {
    if (this.#transitions.state === "crashed") await this.engine.records.claim(this.identity);
    if (this.#transitions.session) await this.#meter.read(this.#transitions.session);
    undo.move();
    const ending = this.#transitions.endSession(how);
    this.#enterRunning(session, metadata, context, permit);
    await this.engine.host.inBackground("stop a VMM", ending);
  }

  /** The disks as its guest left them, which need a repair unless it was asleep. */
  async #openCrashed(): Promise<Checkpoint> {
    const network = this.#policy === "off" ? undefined : { policy: this.#policy, known: [] };
    const metadata = { ...this.#nextSnapshot(), network };
    const disks = await this.#transitions.crashedDisks();
    const { crashedSleeper } = this.#transitions;
    const left =
      crashedSleeper?.withMetadata(metadata) ??
      (await Checkpoint.ofDisks(this.engine.home, metadata, disks, { clean: false }));
    left.setBaseline(this.#transitions.crashedBaseline);
    return left;
  }

  pause({ keepMemory, signal }: PauseRequest = {}): Promise<void> {
    return this.#operations.runAbortable(signal, (operationSignal) => {
      // Also if it is paused already: a resume that is waiting must not undo this later call.
      if (this.#transitions.state === "paused") this.#transitions.failWaiting("paused");
      return this.#pause(this.#ttl.record, { keepMemory, signal: operationSignal });
    });
  }

  /** If only the push fails it stays paused in the home, and a new call pushes it. */
  pauseAndPush({ keepMemory, ...o }: PushOptions & PauseRequest): Promise<void> {
    const push = this.engine.records.pusher(this.id);
    return this.#operations.runAbortable(o.signal, async (signal) => {
      using _ = registerPush(this.engine, this.id, this);
      if (this.#transitions.state === "paused") {
        if (keepMemory === false) await checkPausedWithoutMemory(this.engine, this.id, signal);
        this.#transitions.failWaiting("pushed");
      } else await this.#pause(this.#ttl.record, { keepMemory, signal });
      await this.#transfers.track(push({ ...o, signal }));
    });
  }

  resume({ signal, waitForCapacity, reboot }: ResumeRequest): Promise<void> {
    return this.#track("resume", async () => {
      const { admission } = this.engine;
      await using undo = new Cleanup();
      let early: Permit | undefined;
      const admit = async (wait: WaitHooks): Promise<void> => {
        if (this.#transitions.state !== "paused") throw this.#transitions.wrongState();
        if (!waitForCapacity) return;
        early = undo.use(await admission.admitOne({ ...wait, signal, waitForCapacity }));
      };
      const wake = async (operationSignal: AbortSignal): Promise<void> => {
        await using claim = new Cleanup();
        const { manifest } = await this.#claimPaused(claim, operationSignal);
        const permit = early ?? claim.use(await admission.admitOne({ signal: operationSignal }));
        await this.#restorePaused(manifest, permit, { reboot, signal: operationSignal });
        claim.move();
      };
      await this.#operations.runAfter(signal, admit, (operationSignal) =>
        this.#transfers.track(wake(operationSignal)),
      );
      undo.move();
    });
  }

  setNetwork(policy: NetworkPolicy, signal?: AbortSignal): Promise<void> {
    return this.#operations.runAbortable(signal, async (operationSignal) => {
      await this.session.wake(operationSignal);
      await this.session.setNetwork(policy);
      this.#policy = policy;
      this.#setParent(this.#parent);
      this.#transitions.failWaiting("given another network policy");
    });
  }

  setTtl(ttlMs: number | null, o: Pick<StartRequest, "onExpire" | "signal">): Promise<void> {
    return this.#operations.runAbortable(o.signal, () => {
      this.#transitions.running();
      this.#ttl.record = { leftMs: ttlMs, onExpire: o.onExpire ?? this.#ttl.onExpire };
    });
  }

  setMetadata(changes: LabelChanges, signal?: AbortSignal): Promise<void> {
    const { identity, engine } = this;
    const change = async (operationSignal: AbortSignal): Promise<void> => {
      const { state } = this;
      if (state === "killed") throw this.#transitions.wrongState();
      if (state === "paused") {
        identity.metadata = await engine.records.labelPaused(this.id, changes, operationSignal);
        return;
      }
      const metadata = changeLabels(identity.metadata, changes);
      await engine.records.update({ ...identity, metadata }, state);
      identity.metadata = metadata;
    };
    return this.#operations.runAbortable(signal, (operationSignal) =>
      this.#transfers.track(change(operationSignal)),
    );
  }

  async metrics(signal?: AbortSignal): Promise<SandboxMetrics> {
    const askGuest = await this.#operations.runAbortable(signal, () =>
      this.#meter.measure(this.session),
    );
    return abortable(askGuest(), signal);
  }

  kill(): Promise<void> {
    return this.#transfers.enqueueKill(this.#transitions.interruption("killed"), async () => {
      if (this.#transitions.state !== "paused") return this.#killOwn();
      await killById(this.engine, this.id).catch((error: unknown) => {
        if (!hasCode(error, "not_found")) throw error;
      });
      this.#transitions.set("killed");
    });
  }

  /** A paused sandbox stays. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.#transfers.enqueueDisposal(this.#transitions.interruption("killed"), async () => {
      if (this.#transitions.state !== "paused") await this.#killOwn();
    });
  }

  /** A guest with its drives mounted and its services ready. `undo` gets to dispose of it. */
  async #launch(
    checkpoint: Checkpoint,
    context: GuestContext,
    { reboot, runAfter, signal }: LaunchOptions,
    undo: Cleanup,
  ): Promise<StartedGuest> {
    const { engine, id, identity } = this;
    const [defaults, network] = [commandDefaults(context, identity), this.#policy];
    const options = { id, defaults, network, limits: identity.limits, runAfter, signal };
    if (reboot || checkpoint.metadata.diskOnly) {
      const booting = bootSandbox(engine, checkpoint, { ...options, reboot }, context);
      const booted = await this.#transfers.trackSlow(booting);
      undo.use(booted.session);
      return booted;
    }
    const session = undo.use(await GuestSession.restore(engine, checkpoint, options));
    this.#checkAgent(session);
    await this.#transfers.trackSlow(finishRestore(session.guest, checkpoint, context, signal));
    return { session, metadata: checkpoint.metadata };
  }

  #checkAgent({ guest }: GuestSession): void {
    if (this.identity.sleepAfterMs !== undefined) guest.requireAgent("sleepAfterMs");
  }

  async #adopt(
    session: GuestSession,
    checkpoint: Checkpoint,
    context: GuestContext,
    signal?: AbortSignal,
  ): Promise<StartedGuest> {
    session.guest.defaults = commandDefaults(context, this.identity);
    this.#checkAgent(session);
    await session.setLimits(this.identity.limits);
    await session.setNetwork(this.#policy);
    await finishRestore(session.guest, checkpoint, context, signal);
    return { session, metadata: checkpoint.metadata };
  }

  /** The snapshot that a capture would make now. */
  #nextSnapshot(): SnapshotMetadata {
    const [parent, createdAt] = [this.#parent, new Date().toISOString()];
    const ancestry = ancestryBelow(parent, this.engine.snapshots.wasRemoved);
    const crash = this.state === "crashed" ? this.identity.lastCrash : undefined;
    return { ...parent, ...ancestry, id: newId("snp"), createdAt, crash, context: this.#context };
  }

  #summaryBelow(parent: SnapshotMetadata): MachineSummary {
    const ancestry = ancestryBelow(parent, this.engine.snapshots.wasRemoved);
    const policy = this.#policy === "off" ? undefined : this.#policy;
    return { ...summaryOf({ ...parent, ...ancestry }), policy };
  }

  /** Also brings what listings say about the sandbox up to date. */
  #setParent(parent: SnapshotMetadata): void {
    this.#parent = parent;
    this.engine.records.describe(this.id, this.#summaryBelow(parent));
  }

  #track<T>(type: LifecycleKind, work: () => Promise<T>): Promise<T> {
    return this.engine.lifecycle.track(type, { sandboxId: this.id }, work);
  }

  #pause(ttl: TtlRecord, request: PauseRequest = {}): Promise<void> {
    return this.#track("pause", async () => {
      const { engine, identity, session } = this;
      await savePaused(engine, session, this.#nextSnapshot(), { facts: identity, ttl }, request);
      await this.#meter.read(session);
      await this.#transitions.stop("paused", () => engine.records.release(identity.id));
    });
  }

  #expire(): void {
    // What a guest left on its disk can keep a service from ever becoming ready.
    const interruptReboot = (): void => {
      if (!this.#isRebooting || !this.#transitions.permit || this.#ttl.leftMs !== 0) return;
      this.#operations.interrupt(this.#transitions.interruption("stopped by its TTL"));
    };
    const expiring = this.#operations.runWhileChecking(interruptReboot, async () => {
      const { leftMs, onExpire } = this.#ttl;
      if (!this.#transitions.permit || leftMs !== 0) return;
      this.engine.lifecycle.emit("expire", { sandboxId: this.id });
      // A guest that has crashed cannot be paused.
      if (onExpire === "kill" || this.#transitions.state === "crashed") return this.#killOwn();
      this.#ttl.set(EXPIRE_RETRY_MS);
      await this.#pause({ leftMs: null, onExpire });
    });
    void this.engine.host.inBackground(`end sandbox ${this.id} after its TTL`, expiring);
  }

  /** Another process may have run it, and changed these, since this handle did. */
  #loadPausedSettings({ facts, manifest, ttl }: PausedRecord): void {
    Object.assign(this.identity, facts);
    this.#policy = policyOf(manifest);
    this.#ttl.record = ttl;
  }

  async #claimPaused(undo: Cleanup, signal?: AbortSignal): Promise<PausedRecord> {
    const record = await this.engine.records.claimPaused(this.id, { signal });
    undo.defer(() => this.engine.records.release(this.id));
    this.#loadPausedSettings(record);
    return record;
  }

  async #restorePaused(manifest: Manifest, permit: Permit, o: LaunchOptions): Promise<void> {
    const { engine } = this;
    await using checkpoint = await (o.reboot
      ? openForBoot(engine, manifest, o.signal)
      : Checkpoint.open(engine.layers, manifest, o.signal));
    const { context, parentId, id } = checkpoint.metadata;
    await using undo = new Cleanup();
    const { session, metadata } = await this.#launch(checkpoint, context, o, undo);
    // The point of a pause is no snapshot that a caller could know as a parent.
    this.#enterRunning(session, { ...metadata, id: parentId ?? id }, context, permit);
    undo.move();
  }

  #enterRunning(
    session: GuestSession,
    metadata: SnapshotMetadata,
    context: GuestContext,
    permit: Permit,
  ): void {
    this.#context = context;
    this.#setParent(metadata);
    this.#transitions.run(session, permit);
    const { engine, identity } = this;
    const [operations, meter] = [this.#operations, this.#meter];
    const nextSnapshot = (): SnapshotMetadata => this.#nextSnapshot();
    const isHeldAwake = (): boolean => this.awakeHolds > 0;
    IdleWatcher.start({ engine, identity, session, operations, meter, nextSnapshot, isHeldAwake });
    CacheReclaimer.start(session);
  }

  async #killOwn(): Promise<void> {
    if (this.#transitions.state === "killed") return;
    const { records, layers } = this.engine;
    const unclaim = async (): Promise<void> => {
      if (await records.removeClaimed(this.id)) await layers.sweeper.afterRelease();
    };
    await this.#track("kill", () => this.#transitions.stop("killed", unclaim));
  }
}
