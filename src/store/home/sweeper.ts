import { statSync } from "node:fs";
import { readFile, rm } from "node:fs/promises";
import { setImmediate } from "node:timers/promises";
import pLimit from "p-limit";
import { startTimer } from "../../common/async.js";
import { Cleanup, dispose } from "../../common/cleanup.js";
import { ignoreErrno } from "../../common/errors.js";
import { Lock } from "../../host/lock.js";
import type { Folder, Home } from "./home.js";
import { layerIdsIn } from "../format/layer-id.js";

/** The folders whose files keep layers alive. */
const ROOTS: readonly Folder[] = ["snapshots", "paused", "builds"];
/**
 * Each candidate in a batch holds a descriptor while the records are read again. So that a sweep's
 * time stays linear, a batch grows with the number of records.
 */
const [MIN_BATCH, RECORDS_PER_CANDIDATE] = [128, 32];
/** A sweep looks at every record. In a home with more than these, several releases share one. */
const RECORDS_PER_RELEASE = 500;
const DEFERRED_SWEEP_MS = 1000;
const STATS_PER_TURN = 256;

/** By path: the layers that a record named when it was last read. */
type Records = ReadonlyMap<string, { version: string; ids: string[] }>;

/** Removes the layers that no record names and no process has pinned. */
export class Sweeper {
  /** Told of each layer that goes. */
  onRemoved?: (id: string) => Promise<void>;
  onSwept?: () => void;
  readonly #mutex = pLimit(1);
  #next: Promise<void> | null = null;
  #known: Records = new Map();
  /** The releases since the latest call of `sweep`, and the timer of the sweep that they wait for. */
  #releases = 0;
  #timer: Disposable | null = null;
  #mayDefer = true;

  constructor(private readonly home: Home) {}

  /** Resolves after a whole sweep that began after this call. Calls that wait share one. */
  sweep(): Promise<void> {
    this.#timer?.[Symbol.dispose]();
    [this.#releases, this.#timer] = [0, null];
    const run = (): Promise<void> => {
      this.#next = null;
      // A home that someone has deleted has nothing to free.
      return this.#sweep().catch(ignoreErrno("ENOENT"));
    };
    return (this.#next ??= this.home.inBackground("free unused layers", this.#mutex(run)));
  }

  /** For a caller that has let go of layers. In a large home the sweep may come up to a second later. */
  async afterRelease(): Promise<void> {
    const isDue = ++this.#releases * RECORDS_PER_RELEASE >= this.#known.size;
    if (isDue || !this.#mayDefer) return this.sweep();
    this.#timer ??= startTimer(DEFERRED_SWEEP_MS, () => void this.sweep(), { unref: true });
  }

  /** Whether a sweep is running, waiting or put off. */
  get hasUnfinishedSweep(): boolean {
    return this.#timer !== null || this.#mutex.activeCount + this.#mutex.pendingCount > 0;
  }

  /** For a runtime that closes. Runs the sweep that has been put off, and puts off no more. */
  async flush(): Promise<void> {
    this.#mayDefer = false;
    if (this.#timer) await this.sweep();
  }

  /** Runs `work` after the sweeps that have been asked for, and before any others. */
  betweenSweeps<T>(work: () => Promise<T>): Promise<T> {
    return this.#mutex(work);
  }

  /** The layers that a sweep would remove if the records at the paths `except` were gone. */
  async unused(except: ReadonlySet<string>): Promise<string[]> {
    const unused: string[] = [];
    for (const id of await this.#candidates(except)) {
      const lock = await Lock.existing(this.home.path("layers", id), "exclusive");
      if (lock instanceof Lock) await dispose(lock);
      if (lock !== "busy") unused.push(id);
    }
    return unused;
  }

  async #candidates(except?: ReadonlySet<string>): Promise<string[]> {
    const stored = (await this.home.list("layers")).map((name) => name.slice(0, 64));
    return this.#unnamed(stored, except);
  }

  /** Those of `layers` that no record names now. */
  async #unnamed(layers: string[], except?: ReadonlySet<string>): Promise<string[]> {
    const left = new Set(layers);
    for (const [path, { ids }] of await this.#readRecords()) {
      if (!except?.has(path)) for (const id of ids) left.delete(id);
    }
    return [...left];
  }

  async #sweep(): Promise<void> {
    const candidates = await this.#candidates();
    const batch = Math.max(MIN_BATCH, Math.ceil(this.#known.size / RECORDS_PER_CANDIDATE));
    for (let at = 0; at < candidates.length; at += batch) {
      await this.#remove(candidates.slice(at, at + batch));
    }
    this.onSwept?.();
  }

  /** A writer pins a layer until its record is in place, so locking and then reading misses none. */
  async #remove(candidates: string[]): Promise<void> {
    await using locks = new Cleanup();
    const unpinned: string[] = [];
    for (const id of candidates) {
      const lock = await Lock.existing(this.home.path("layers", id), "exclusive");
      if (lock instanceof Lock) locks.use(lock);
      if (lock !== "busy") unpinned.push(id);
    }
    if (unpinned.length === 0) return;
    for (const id of await this.#unnamed(unpinned)) {
      await this.onRemoved?.(id);
      await rm(this.home.path("layers", `${id}.sums`), { force: true });
      await rm(this.home.path("layers", id), { force: true });
    }
  }

  /** The layers that records name, leaving out the records at the paths `except`. */
  async referencedLayers(except?: ReadonlySet<string>): Promise<Set<string>> {
    const records = [...(await this.#readRecords())];
    return new Set(records.flatMap(([path, { ids }]) => (except?.has(path) ? [] : ids)));
  }

  /** Every sweep and every batch calls this, so a record that it knows costs only a synchronous stat. */
  async #readRecords(): Promise<Records> {
    const known = new Map<string, { version: string; ids: string[] }>();
    let count = 0;
    for (const folder of ROOTS) {
      const parent = this.home.path(folder);
      for (const name of await this.home.list(folder)) {
        const path = `${parent}/${name}`;
        // Any record can be replaced, as a snapshot's is when it gains clean disks.
        const status = statSync(path, { throwIfNoEntry: false });
        if (++count % STATS_PER_TURN === 0) await setImmediate();
        if (!status) continue;
        const version = `${status.ino}:${status.size}:${status.ctimeMs}`;
        const before = this.#known.get(path);
        if (before?.version === version) {
          known.set(path, before);
          continue;
        }
        const text = await readFile(path, "latin1").catch(ignoreErrno("ENOENT"));
        if (text) known.set(path, { version, ids: layerIdsIn(text) });
      }
    }
    return (this.#known = known);
  }
}
