/** Frees the layers in a store that no manifest names and no home has leased. It takes no lock. */
import { z } from "zod";
import { AgentEnvError, hasCode } from "../../common/errors.js";
import { sumBytes } from "../../common/units.js";
import { layerIdsIn } from "../format/layer-id.js";
import { nonce, type UnfinishedUpload } from "../objects/object-store.js";
import { HOMES } from "./leases.js";
import {
  layerIdOf,
  layerKeys,
  listLayers,
  type LayerCopy,
  type StoredLayer,
} from "./layer-keys.js";
import { SNAPSHOTS } from "./remote-catalog.js";
import type { RemoteStore } from "./remote-store.js";
import { mapConcurrently } from "./store-client.js";

/** A record is written in moments, so a draft of one that is this old has lost its writer. */
const MAX_DRAFT_AGE_MS = 3_600_000;

export interface CollectOptions {
  dryRun: boolean;
  abandonedAfterMs?: number;
  signal?: AbortSignal;
}

export interface StoreCollected {
  layers: number;
  bytes: number;
  heldBytes: number;
}

class StoreCollector {
  readonly #id = nonce();
  /** Keys: of the leases and heartbeats of homes that count as lost. */
  readonly #abandoned = new Set<string>();
  readonly #named = new Set<string>();
  readonly #leased = new Set<string>();
  /** By key: the size of each snapshot's record when it was read. It grows if it gains layers. */
  readonly #sizes = new Map<string, number>();

  constructor(
    private readonly remote: RemoteStore,
    private readonly o: CollectOptions,
  ) {}

  async run(): Promise<StoreCollected> {
    const { objects } = this.remote.store;
    const { dryRun, signal } = this.o;
    // Before the leases, as a writer has its lease before it begins.
    const unfinished = await objects.unfinished(signal);
    const layers = await listLayers(objects, signal);
    if (!dryRun) await this.#releaseOwn(layers);
    await this.#findAbandoned(layers);
    await this.#readLeases();
    await this.#readManifests();
    const leftOver = unfinished.filter((each) => this.#isLeftOver(each));
    let unused = layers.filter(({ id }) => !this.#isUsed(id));
    const superseded = layers.filter(({ id }) => this.#isUsed(id)).flatMap(supersededCopies);

    if (!dryRun) {
      await mapConcurrently(this.#abandoned, (key) => objects.remove(key, signal));
      this.#abandoned.clear();
      await mapConcurrently(leftOver, (each) => each.discard());
      await mapConcurrently(superseded, (copy) => this.#removeInOrder([copy.key, ...copy.marks]));
      unused = await this.#remove(unused);
    }
    const freed = unused.filter(({ copies }) => copies.length > 0);
    const onlyHeld = layers.filter(({ id }) => this.#leased.has(id) && !this.#named.has(id));
    return {
      layers: freed.length,
      bytes: sumBytes([...freed.flatMap(({ copies }) => copies), ...superseded, ...leftOver]),
      heldBytes: sumBytes(onlyHeld.flatMap(({ copies }) => copies)),
    };
  }

  /**
   * Marks the copies, and only then looks again for users: one who comes later sees the mark, and
   * sends a copy of its own. A push goes from a lease to a manifest, and a reader from a manifest to
   * a lease, so leases are read both before and after the manifests.
   */
  async #remove(candidates: StoredLayer[]): Promise<StoredLayer[]> {
    if (candidates.length === 0) return [];
    const { objects } = this.remote.store;
    const marksOf = ({ copies }: StoredLayer): string[] =>
      copies.map(({ key }) => layerKeys.deletionMark(key, this.#id));
    const mark = (key: string): Promise<void> => objects.put(key, Buffer.alloc(0), this.o.signal);
    await mapConcurrently(candidates.flatMap(marksOf), mark);
    await this.#readLeases();
    await this.#readManifests();
    await this.#readLeases();
    await mapConcurrently(candidates, (layer) => {
      if (this.#isUsed(layer.id)) return this.#removeInOrder(marksOf(layer));
      const start = layer.hasStart ? [layerKeys.start(layer.id)] : [];
      const copies = layer.copies.map(({ key }) => key);
      return this.#removeInOrder([...copies, ...start, ...layer.marks, ...marksOf(layer)]);
    });
    return candidates.filter(({ id }) => !this.#isUsed(id));
  }

  #isUsed(id: string): boolean {
    return this.#named.has(id) || this.#leased.has(id);
  }

  #isLeftOver({ key, modifiedAt }: UnfinishedUpload): boolean {
    const id = key.endsWith(".zst") ? layerIdOf(key) : undefined;
    if (id) return !this.#leased.has(id);
    const isOurs = /^(layers|snapshots|labels|sandboxes|names|holders|homes)\/|^store$/.test(key);
    return isOurs && Date.now() - modifiedAt.getTime() > MAX_DRAFT_AGE_MS;
  }

  async #releaseOwn(layers: StoredLayer[]): Promise<void> {
    const { leases } = this.remote;
    const own = await leases.homeIdIfAny();
    for (const { id, leases: all } of layers) {
      if (all.some(({ home }) => home === own)) await leases.adopt(id, this.o.signal);
    }
    await leases.release(this.o.signal);
  }

  async #findAbandoned(layers: StoredLayer[]): Promise<void> {
    const { abandonedAfterMs, signal } = this.o;
    if (abandonedAfterMs === undefined) return;
    const leases = layers.flatMap((layer) => layer.leases);
    const heartbeats = (await this.remote.store.objects.list(HOMES, signal)).map((heartbeat) => ({
      ...heartbeat,
      home: heartbeat.key.slice(HOMES.length),
    }));
    const alive = new Set([await this.remote.leases.homeIdIfAny()]);
    for (const { home, modifiedAt } of [...leases, ...heartbeats]) {
      if (Date.now() - modifiedAt.getTime() < abandonedAfterMs) alive.add(home);
    }
    for (const { home, key } of [...leases, ...heartbeats])
      if (!alive.has(home)) this.#abandoned.add(key);
  }

  async #readLeases(): Promise<void> {
    for (const { id, leases } of await listLayers(this.remote.store.objects, this.o.signal)) {
      if (leases.some(({ key }) => !this.#abandoned.has(key))) this.#leased.add(id);
    }
  }

  async #readManifests(): Promise<void> {
    const [{ store, sandboxes }, { signal }] = [this.remote, this.o];
    await mapConcurrently(await store.objects.list(SNAPSHOTS, signal), async (listed) => {
      const { key } = listed;
      if (this.#sizes.get(key) === listed.bytes) return;
      const bytes = await store.objects.get(key, signal);
      if (!bytes) return;
      this.#note(key, bytes);
      this.#sizes.set(key, bytes.length);
    });
    await mapConcurrently(await sandboxes.log.ids(signal), async (id) => {
      const entry = await sandboxes.log.latestBytes(id, signal);
      if (entry) this.#note(entry.key, entry.bytes);
    });
  }

  /** A record that cannot be read may need any layer, so nothing is freed until it is dealt with. */
  #note(key: string, bytes: Buffer): void {
    try {
      this.remote.store.decode(key, bytes, z.unknown());
    } catch (cause) {
      if (!hasCode(cause, "corrupt", "incompatible")) throw cause;
      throw new AgentEnvError(cause.code, `Nothing was collected. ${cause.message}`, { cause });
    }
    for (const id of layerIdsIn(bytes.toString("latin1"))) this.#named.add(id);
  }

  async #removeInOrder(keys: string[]): Promise<void> {
    for (const key of keys) await this.remote.store.objects.remove(key, this.o.signal);
  }
}

/** The damaged copies of a layer that has a sound one too. */
function supersededCopies({ copies }: StoredLayer): LayerCopy[] {
  if (!copies.some(({ marks }) => marks.length === 0)) return [];
  return copies.filter(({ key, marks }) => marks.includes(layerKeys.damaged(key)));
}

export async function collectStore(
  remote: RemoteStore,
  o: CollectOptions,
): Promise<StoreCollected> {
  if (!(await remote.store.id(o.signal))) return { layers: 0, bytes: 0, heldBytes: 0 };
  return new StoreCollector(remote, o).run();
}
