import { isDeepStrictEqual } from "node:util";
import { LRUCache } from "lru-cache";
import pLimit, { type LimitFunction } from "p-limit";
import { abortable, LinkedAbortController, throwIfAborted } from "../common/abort.js";
import { awaitAll, ignore, startTimer } from "../common/async.js";
import { Cleanup, dispose } from "../common/cleanup.js";
import { AgentEnvError, hasCode, toAgentEnvError } from "../common/errors.js";
import { FailureSignal } from "../common/failure-signal.js";
import { changeLabels, type LabelChanges, type Labels } from "../common/labels.js";
import type { Lock } from "../host/lock.js";
import { Catalog, nameTaken, type SnapshotRecord } from "./home/catalog.js";
import { metadataOf, type Checkpoint, type SnapshotMetadata } from "./checkpoint.js";
import { warnOfUnreadable } from "./format/record.js";
import type { Home } from "./home/home.js";
import type { LayerStore } from "./home/layers.js";
import { SnapshotLookup, notFound } from "./snapshot-lookup.js";
import { CheckpointCache } from "./checkpoint-cache.js";
import type { PushOptions } from "./remote/remote-layers.js";
import { noStore } from "./remote/store-client.js";

/** A loop drops each snapshot within a few steps, so only the latest removals matter to it. */
const MAX_REMEMBERED_REMOVALS = 4096;
/** How long a snapshot that the home has waits for the store's labels, before it uses its own. */
const STORE_LABELS_TIMEOUT_MS = 2000;

export interface SnapshotInfo {
  metadata: SnapshotMetadata;
  name: string | null;
  labels: Labels;
  isTemplate: boolean;
}

/** A snapshot that this runtime took, and that is temporary or not yet durable. */
interface OwnedSnapshot {
  metadata: SnapshotMetadata;
  labels: Labels;
  /** Null once it is durable, when it is opened like any other. */
  checkpoint: Checkpoint | null;
  /** A name that is reserved to it, and held until its record is written. */
  reservedName: { name: string; lock: Lock } | null;
  dropped: FailureSignal;
  mutex: LimitFunction;
}

/** Gives a checkpoint its `cleanDisks`, if it can. Only a layer that can run a guest has one. */
export type Flush = (checkpoint: Checkpoint) => Promise<void>;

export function infoOf({ manifest, name, labels = {}, templateKey }: SnapshotRecord): SnapshotInfo {
  return { metadata: metadataOf(manifest), name, labels, isTemplate: templateKey !== null };
}

function ownInfo({
  metadata,
  reservedName,
  labels,
}: Omit<OwnedSnapshot, "checkpoint">): SnapshotInfo {
  return { metadata, name: reservedName?.name ?? null, labels, isTemplate: false };
}

/** The snapshots that a runtime can see, and the lives of those that it took. */
export class SnapshotStore {
  readonly catalog: Catalog;
  readonly checkpoints: CheckpointCache;
  readonly #lookup: SnapshotLookup;
  readonly #own = new Map<string, OwnedSnapshot>();
  readonly #removed = new LRUCache<string, true>({ max: MAX_REMEMBERED_REMOVALS });

  constructor(
    private readonly home: Home,
    private readonly layers: LayerStore,
  ) {
    this.catalog = new Catalog(home);
    this.#lookup = new SnapshotLookup(home, this.catalog, layers.remote?.catalog);
    this.checkpoints = new CheckpointCache(home, layers);
  }

  get ownCount(): number {
    return this.#own.size;
  }

  /** Whether this runtime has lately dropped or deleted it. */
  readonly wasRemoved = (id: string): boolean => this.#removed.has(id);

  /** Locks a name that is free. One that is reserved here is refused without waiting for it. */
  reserve(name: string, signal?: AbortSignal): Promise<Lock> {
    const own = this.#reservedFor(name);
    return own
      ? Promise.reject(nameTaken(name, own.metadata.id))
      : this.catalog.reserve(name, signal);
  }

  /** Retains a new checkpoint as a snapshot. It takes over the lock of a reserved name. */
  adopt(
    checkpoint: Checkpoint,
    reservedName: OwnedSnapshot["reservedName"] = null,
    labels: Labels = {},
  ): SnapshotInfo {
    const { metadata } = checkpoint;
    const own = { metadata, reservedName, labels, dropped: new FailureSignal(), mutex: pLimit(1) };
    this.#own.set(metadata.id, { ...own, checkpoint: checkpoint.retain() });
    return ownInfo(own);
  }

  async info(nameOrId: string, signal?: AbortSignal): Promise<SnapshotInfo> {
    const own = this.#own.get(nameOrId) ?? this.#reservedFor(nameOrId);
    return own ? ownInfo(own) : infoOf(await this.record(nameOrId, signal));
  }

  /** As `info`, with the labels that other hosts have set since it was pushed. */
  async infoWithLabels(nameOrId: string, signal?: AbortSignal): Promise<SnapshotInfo> {
    const { remote } = this.layers;
    const own = this.#own.get(nameOrId) ?? this.#reservedFor(nameOrId);
    if (own) return ownInfo(own);
    const record = await this.record(nameOrId, signal);
    if (!remote || !record.pushed) return infoOf(record);
    const { id } = record.manifest;
    using reading = new LinkedAbortController(signal);
    const inHome = this.#lookup.fetched(id) !== record;
    using _ = inHome ? startTimer(STORE_LABELS_TIMEOUT_MS, () => reading.abort()) : null;
    const labels = await remote.catalog.labels.read(id, reading.signal).catch((cause: unknown) => {
      if (!inHome || signal?.aborted) throw cause;
      const message = `The store did not give the labels of ${id}, so these may be out of date`;
      this.home.host.warn(new AgentEnvError("unavailable", message, { cause }));
    });
    return infoOf({ ...record, labels: labels ?? record.labels });
  }

  /** Oldest first. */
  async list(signal?: AbortSignal): Promise<SnapshotInfo[]> {
    const infos = new Map(this.#ownInfos().map((info) => [info.metadata.id, info]));
    for (const record of await this.catalog.list()) {
      if (await this.#lookup.isVisible(record)) infos.set(record.manifest.id, infoOf(record));
    }
    await this.#addStored(infos, signal).catch(this.layers.remote?.warnIfUnavailable);
    return [...infos.values()].sort((a, b) =>
      a.metadata.createdAt.localeCompare(b.metadata.createdAt),
    );
  }

  /** The record of a durable snapshot. */
  record(nameOrId: string, signal?: AbortSignal): Promise<SnapshotRecord> {
    return this.#lookup.record(nameOrId, signal);
  }

  /** The caller disposes of the result. */
  async open(nameOrId: string, signal?: AbortSignal): Promise<Checkpoint> {
    const own = this.#own.get(nameOrId) ?? this.#reservedFor(nameOrId);
    if (own?.checkpoint) {
      own.checkpoint.memory.lost.throwIfRaised();
      return own.checkpoint.retain();
    }
    // While it is open its layers are held, so the store need not be asked for each sandbox.
    const fetched = this.checkpoints.isOpen(nameOrId) ? this.#lookup.fetched(nameOrId) : null;
    const { manifest } = fetched ?? (await this.record(nameOrId, signal));
    // If it is still in the store once its layers are held, no collector can have missed both.
    const confirm = (): unknown => this.#lookup.fetched(manifest.id) && this.record(manifest.id);
    return this.checkpoints.open(manifest, confirm, signal).catch(async (error: unknown) => {
      // A layer is also missing when someone has just deleted the snapshot.
      if (hasCode(error, "corrupt")) await this.record(manifest.id, signal);
      throw error;
    });
  }

  /** The ids of those that are kept open here, and that another runtime has deleted. */
  async deletedWhileOpen(signal?: AbortSignal): Promise<string[]> {
    const deleted: string[] = [];
    for (const id of this.checkpoints.keptIds()) {
      await this.record(id, signal).catch((error: unknown) => {
        if (hasCode(error, "not_found")) deleted.push(id);
      });
    }
    return deleted;
  }

  /** An abort ends the wait, and not the work. */
  async durable(id: string, signal?: AbortSignal): Promise<void> {
    const own = this.#own.get(id);
    if (!own) return void (await this.record(id));
    await abortable(
      own.mutex(() => this.#persist(own)),
      signal,
    );
  }

  /** Gives a name to a snapshot that has none, which makes it permanent. */
  async save(id: string, name: string, signal?: AbortSignal, flush?: Flush): Promise<void> {
    await this.#change(id, signal, async (record) => {
      if (record.name === name) {
        const flushed = await this.#flushed(record, flush, signal);
        if (record.pushed && flushed !== record)
          await this.layers.remote?.push(flushed, { signal });
        return;
      }
      if (record.name !== null) {
        const message = `Cannot save ${id}: it is already named ${JSON.stringify(record.name)}`;
        throw new AgentEnvError("invalid_state", message);
      }
      await using _ = await this.reserve(name, signal);
      const named = { ...(await this.#flushed(record, flush, signal)), name, owner: null };
      if (record.pushed) await this.layers.remote?.push(named, { signal });
      await this.#rewrite(named);
    });
  }

  /** Sends it to the store, which also makes it permanent. */
  async push(id: string, o: PushOptions, flush?: Flush): Promise<void> {
    const { remote } = this.layers;
    if (!remote) throw noStore(`push ${id}`);
    await this.#change(id, o.signal, async (stored) => {
      const record = await this.#flushed(stored, flush, o.signal);
      // Noted first, so that a deletion reaches the store even if we never hear that it arrived.
      const pushed = { ...record, pushed: true };
      await remote.push(record, o, () => record.pushed || this.#rewrite(pushed));
      if (record.owner !== null) await this.#rewrite({ ...pushed, owner: null });
    });
  }

  /** Gives all of its labels. It stays as temporary, and as durable, as it was. */
  async changeLabels(id: string, changes: LabelChanges, signal?: AbortSignal): Promise<Labels> {
    const own = this.#own.get(id);
    const run = async (): Promise<Labels> => {
      throwIfAborted(signal);
      own?.dropped.throwIfRaised();
      if (own?.checkpoint) return (own.labels = changeLabels(own.labels, changes));
      await using _ = await this.home.lock(id, signal);
      const record = await this.record(id, signal);
      this.#checkOwner(record);
      const { remote } = this.layers;
      if (record.pushed && !remote) throw noStore(`label ${id}, which was pushed`);
      const stored = record.pushed ? await remote?.catalog.changeLabels(id, changes, signal) : null;
      if (!stored && !(await this.catalog.read(id))) throw notFound(id);
      const labels = stored ?? changeLabels(record.labels ?? {}, changes);
      await this.#rewrite({ ...record, labels });
      if (own) own.labels = labels;
      return labels;
    };
    return await (own ? abortable(own.mutex(run), signal) : run());
  }

  async delete(id: string): Promise<void> {
    const own = this.#own.get(id);
    own?.dropped.raise(notFound(id));
    await (own ? own.mutex(() => this.#remove(id)) : this.#remove(id));
  }

  /** What disposing does: deletes a temporary snapshot of ours, and leaves any other. */
  async drop(id: string): Promise<void> {
    const own = this.#own.get(id);
    if (!own || own.reservedName) return;
    own.dropped.raise(notFound(id));
    await own.mutex(() => (this.#own.has(id) ? this.#remove(id) : undefined));
  }

  /** Makes the named snapshots durable and drops the rest. It fails if a named one is lost. */
  async close(): Promise<void> {
    await using steps = new Cleanup();
    steps.defer(() => this.checkpoints.clear());
    steps.defer(() => awaitAll([...this.#own.keys()].map((id) => this.delete(id))));
    // The unnamed ones go first, since the named ones may need their disk space.
    const dropping = [...this.#own.keys()].map((id) => this.drop(id));
    await Promise.allSettled(dropping);
    await this.#persistNamed();
    await awaitAll(dropping);
  }

  async #persistNamed(): Promise<void> {
    const lost = new Map<string, AgentEnvError>();
    const persist = async ({ metadata, name }: SnapshotInfo): Promise<void> => {
      if (name === null) return;
      await this.durable(metadata.id).catch((error: unknown) => {
        lost.set(JSON.stringify(name), toAgentEnvError(error));
      });
    };
    await Promise.all(this.#ownInfos().map(persist));
    const [cause] = lost.values();
    if (!cause) return;
    const names = [...lost.keys()].join(", ");
    const message = `The runtime closed, and lost the snapshots that it could not save (${names}): ${cause.message}`;
    throw new AgentEnvError(cause.code, message, { cause, fault: cause.fault });
  }

  async #addStored(infos: Map<string, SnapshotInfo>, signal?: AbortSignal): Promise<void> {
    const catalog = this.layers.remote?.catalog;
    if (!catalog) return;
    for (const info of await catalog.list((id) => infos.has(id), infoOf, signal)) {
      infos.set(info.metadata.id, info);
    }
    const changed = await catalog.labels.readAll(warnOfUnreadable(this.home.host), signal);
    for (const [id, info] of infos) info.labels = changed.get(id) ?? info.labels;
  }

  #ownInfos(): SnapshotInfo[] {
    return [...this.#own.values()].map(ownInfo);
  }

  #reservedFor(name: string): OwnedSnapshot | undefined {
    return [...this.#own.values()].find((own) => own.reservedName?.name === name);
  }

  /** A record that only the store has stays there. */
  async #rewrite(record: SnapshotRecord): Promise<void> {
    if (await this.catalog.read(record.manifest.id)) await this.catalog.write(record);
  }

  /** The record with clean disks, which it is given here if it is this home's and lacks or has lost them. */
  async #flushed(
    record: SnapshotRecord,
    flush: Flush | undefined,
    signal?: AbortSignal,
  ): Promise<SnapshotRecord> {
    const { id, cleanDisks } = record.manifest;
    if (!flush || record.templateKey !== null) return record;
    if (!(await this.catalog.read(id))) return record;
    await using checkpoint = await this.open(id, signal);
    if (!checkpoint.cleanDisks) await flush(checkpoint);
    const manifest = await abortable(checkpoint.commit(this.layers), signal);
    if (cleanDisks && isDeepStrictEqual(manifest.cleanDisks, cleanDisks)) return record;
    const flushed = { ...record, manifest };
    await this.catalog.write(flushed);
    return flushed;
  }

  async #persist(own: OwnedSnapshot): Promise<void> {
    own.dropped.throwIfRaised();
    const { checkpoint, reservedName } = own;
    if (!checkpoint) return;
    const committing = checkpoint.commit(this.layers);
    void this.home.inBackground("commit a snapshot", committing.catch(ignore));
    const manifest = await own.dropped.race(committing);
    const [name, owner] = reservedName ? [reservedName.name, null] : [null, this.home.own.id];
    await this.catalog.write({ manifest, name, labels: own.labels, templateKey: null, owner });
    this.checkpoints.keep(checkpoint);
    own.checkpoint = own.reservedName = null;
    if (reservedName) this.#own.delete(manifest.id);
    await awaitAll([checkpoint, reservedName?.lock].map(dispose));
  }

  /** Runs `change` on a durable record that no one else is changing. It ends up permanent. */
  async #change(
    id: string,
    signal: AbortSignal | undefined,
    change: (record: SnapshotRecord) => Promise<void>,
  ): Promise<void> {
    const own = this.#own.get(id);
    const run = async (): Promise<void> => {
      if (own) await this.#persist(own);
      await using _ = await this.home.lock(id, signal);
      const record = await this.record(id, signal);
      this.#checkOwner(record);
      await change(record);
      this.#own.delete(id);
    };
    await (own ? abortable(own.mutex(run), signal) : run());
  }

  #checkOwner({ owner, manifest }: SnapshotRecord): void {
    if (owner === null || owner === this.home.own.id) return;
    throw new AgentEnvError(
      "invalid_state",
      `${manifest.id} is another runtime's temporary snapshot. Only that runtime can change it.`,
    );
  }

  async #remove(id: string): Promise<void> {
    const own = this.#own.get(id);
    this.#own.delete(id);
    if (own) this.#removed.set(id, true);
    await awaitAll([own?.checkpoint, own?.reservedName?.lock].map(dispose));
    if (own?.checkpoint) return;
    {
      await using _ = await this.home.lock(id);
      const record = await this.catalog.read(id).catch(ignore);
      if (record && (await this.#lookup.isVisible(record))) this.#checkOwner(record);
      const inStore = (!record || record.pushed) && (await this.layers.remote?.catalog.remove(id));
      this.#lookup.forget(id);
      if (!(await this.catalog.remove(id)) && !inStore) throw notFound(id);
    }
    this.#removed.set(id, true);
    await this.checkpoints.forget(id);
    await this.layers.sweeper.afterRelease();
  }
}
