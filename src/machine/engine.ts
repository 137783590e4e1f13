import { rmSync } from "node:fs";
import { availableParallelism } from "node:os";
import pLimit from "p-limit";
import { onAbort, throwIfAborted } from "../common/abort.js";
import { awaitAll, ignore } from "../common/async.js";
import { Cleanup, dispose } from "../common/cleanup.js";
import { AgentEnvError, hasCode } from "../common/errors.js";
import { MiB } from "../common/units.js";
import { atExit } from "../host/at-exit.js";
import { Host } from "../host/host.js";
import { Home } from "../store/home/home.js";
import { LayerStore } from "../store/home/layers.js";
import type { ObjectStore } from "../store/objects/object-store.js";
import { openObjectStore } from "../store/objects/open.js";
import type { StoreOptions } from "../store/objects/options.js";
import { reap } from "../store/home/reap.js";
import { SandboxRecords } from "../store/sandbox-records.js";
import { SnapshotStore } from "../store/snapshots.js";
import { chooseDriver, type VmmChoice } from "../vmm/choose.js";
import type { VmmDriver } from "../vmm/driver.js";
import { chooseTransport, type TransportChoice } from "../volume/choose-transport.js";
import { FuseTransport } from "../volume/fuse.js";
import { LayerStack } from "../volume/layer-stack.js";
import type { Transport } from "../volume/transport.js";
import { Volume } from "../volume/volume.js";
import { customKernel } from "../guest-image/custom-kernel.js";
import { Admission } from "./admission.js";
import { LifecycleReporter } from "./lifecycle.js";
import { DEFAULT_SPARE_VMMS, SpareVmms } from "./spare-vmms.js";
import { SLOT_BYTES } from "./vmm-layout.js";

export interface EngineOptions extends VmmChoice {
  home: string;
  transport: TransportChoice;
  maxSandboxes?: number;
  spareVmms?: number;
  store?: StoreOptions;
  cacheMiB?: number;
  /** In place of the choice, for a guest that is not Linux and so can run where Linux cannot. */
  openDriver?: (host: Host) => Promise<VmmDriver>;
  warn(this: void, error: AgentEnvError): void;
}

/** Where a sandbox is in its life. Only `killed` is final. */
export type State = "running" | "paused" | "killed" | "crashed";

/** A sandbox that this runtime has claimed. Disposing kills it unless it is paused. */
export interface ClaimedSandbox extends AsyncDisposable {
  readonly state: State;
  kill(): Promise<void>;
}

interface Transports {
  disks: Transport;
  ram: Transport;
  fuse: Transport;
  /** What every empty drive slot is bound to. */
  emptySlotPath: string;
}

async function openTransports(
  home: Home,
  driver: VmmDriver,
  choice: TransportChoice,
  parts: Cleanup,
): Promise<Transports> {
  const fuse = parts.use(await FuseTransport.mount(home.host));
  const disks = await chooseTransport(home.host, fuse, choice);
  if (disks !== fuse) parts.use(disks);
  await using nothing = await LayerStack.of(home, [], { size: SLOT_BYTES });
  const emptySlot = await fuse.attach(parts.use(new Volume(home, nothing, "read-only disk")));
  return { disks, fuse, ram: driver.acceptsBlockRam ? disks : fuse, emptySlotPath: emptySlot.path };
}

/** Everything that one runtime's sandboxes share. */
export class Engine {
  readonly host: Host;
  readonly layers: LayerStore;
  readonly snapshots: SnapshotStore;
  readonly records: SandboxRecords;
  readonly admission: Admission;
  readonly spares: SpareVmms;
  readonly lifecycle = new LifecycleReporter();
  /** By sandbox id. */
  readonly claimed = new Map<string, ClaimedSandbox>();
  /** VMMs that start all at once only slow each other down. */
  readonly limitStarts = pLimit(2 * availableParallelism());
  /** Disposed at the close, after the sandboxes and before the snapshots. */
  readonly extras = new Cleanup();
  readonly #parts: Cleanup;
  readonly #closing = new AbortController();
  readonly #calls = new Set<Promise<unknown>>();
  #closed?: Promise<void>;

  private constructor(
    readonly home: Home,
    readonly driver: VmmDriver,
    readonly transports: Transports,
    parts: Cleanup,
    { maxSandboxes, spareVmms = DEFAULT_SPARE_VMMS }: EngineOptions,
    store?: ObjectStore,
  ) {
    this.host = home.host;
    this.admission = this.extras.use(new Admission(home.root, maxSandboxes));
    this.spares = this.extras.use(new SpareVmms(this, spareVmms));
    this.layers = new LayerStore(home, store);
    if (this.layers.remote) parts.use(this.layers.remote);
    this.snapshots = new SnapshotStore(home, this.layers);
    this.records = new SandboxRecords(home, this.layers);
    this.#parts = parts;
    parts.use(atExit(() => this.#closeNow()));
  }

  static async open(options: EngineOptions): Promise<Engine> {
    const { store, cacheMiB } = options;
    await using parts = new Cleanup();
    const host = parts.use(await Host.open(options.warn));
    const home = parts.use(await Home.open(host, options.home, cacheMiB && cacheMiB * MiB));
    const objects = store && (await openObjectStore(store));
    if (store?.readDeadlineMs) host.native.stalls.deadlineMs = store.readDeadlineMs;
    const driver = await (options.openDriver?.(host) ??
      chooseDriver(host, { ...options, customKernel: customKernel(home.root) }));
    const transports = await openTransports(home, driver, options.transport, parts);
    const engine = new Engine(home, driver, transports, parts.move(), options, objects);
    const reaping = reap(home, engine.snapshots.catalog, engine.layers.sweeper);
    await host.inBackground("clear what a dead runtime left", reaping);
    void host.inBackground("catch up with the store", engine.#catchUp());
    return engine;
  }

  async #catchUp(): Promise<void> {
    const { signal } = this.#closing;
    await using steps = new Cleanup();
    steps.defer(() => this.layers.remote?.catchUp(signal));
    await this.records.offerOrphansAgain(signal);
  }

  get isOpen(): boolean {
    return !this.#closing.signal.aborted;
  }

  /** Runs a caller's call. Its signal also fires when the runtime closes, which then waits for it. */
  async call<T>(
    signal: AbortSignal | undefined,
    work: (signal: AbortSignal) => Promise<T>,
  ): Promise<T> {
    if (!this.isOpen) throw new AgentEnvError("invalid_state", "The runtime is closed");
    const either = new AbortController();
    using _caller = onAbort(signal, () => either.abort(signal?.reason));
    using _closing = onAbort(this.#closing.signal, () => either.abort());
    throwIfAborted(either.signal);
    const running = work(either.signal);
    this.#calls.add(running);
    try {
      return await running;
    } catch (error) {
      if (this.isOpen || signal?.aborted || !hasCode(error, "aborted")) throw error;
      throw new AgentEnvError("interrupted", "The runtime was closed during the call");
    } finally {
      this.#calls.delete(running);
    }
  }

  close(): Promise<void> {
    return (this.#closed ??= this.#close());
  }

  async #close(): Promise<void> {
    this.#closing.abort();
    await using steps = this.#parts;
    steps.defer(() => this.host.idle());
    steps.defer(() => this.layers.sweeper.flush());
    steps.defer(() => this.snapshots.close());
    steps.use(this.extras);
    while (this.#calls.size + this.claimed.size > 0) {
      const claimed = [...this.claimed.values()];
      const calls = [...this.#calls].map((call) => call.catch(ignore));
      await awaitAll<unknown>([...claimed.map(dispose), ...calls]);
    }
  }

  /** The process is exiting. What cannot be undone at once is left for the next runtime to reap. */
  #closeNow(): void {
    this.host.closeNow();
    const busy = this.#calls.size + this.claimed.size + this.snapshots.ownCount > 0;
    if (busy || this.layers.sweeper.hasUnfinishedSweep) return;
    rmSync(this.home.own.path, { recursive: true, force: true });
  }
}
