import { readFile, stat } from "node:fs/promises";
import { abortable } from "../../common/abort.js";
import { awaitAll, once, onceWithRetry } from "../../common/async.js";
import { Cleanup } from "../../common/cleanup.js";
import { getOrInsert } from "../../common/collections.js";
import { AgentEnvError, hasCode, ignoreErrno } from "../../common/errors.js";
import { sha256 } from "../../common/ids.js";
import type { Recover } from "../../native/stalls.js";
import { corruptLayerError } from "../../volume/format/lsmt.js";
import { Layer } from "../../volume/layer.js";
import { readLayer } from "../../volume/read-layer.js";
import { ShiftedLayer } from "../../volume/shifted-layer.js";
import { failOnStall, ByteSource } from "../../volume/source.js";
import { LayerStack } from "../../volume/layer-stack.js";
import { EvictableLayers } from "../cache/evictable-layers.js";
import type { Home } from "./home.js";
import { CHUNK_BYTES, nameOfLayer } from "../format/layer-id.js";
import type { LayerRef, StackRef } from "../format/manifest.js";
import type { ObjectStore } from "../objects/object-store.js";
import { repairLayer, repairOnStall } from "../remote/repair.js";
import { RemoteStore } from "../remote/remote-store.js";
import { noStore } from "../remote/store-client.js";
import { Sweeper } from "./sweeper.js";

/** Opens a layer that the home lacks, or gives null if it does not have it either. */
export type LayerProvider = (ref: LayerRef, signal?: AbortSignal) => Promise<Layer | null>;

/** The home's content-addressed layers. Everything that is read from one is checked first. */
export class LayerStore {
  readonly providers: LayerProvider[] = [];
  readonly sweeper: Sweeper;
  readonly evictable: EvictableLayers;
  /** The store, if the runtime has one. */
  readonly remote: RemoteStore | null;
  readonly #home: Home;
  /** The layers in use, by id, with the state of the file when it was opened. */
  readonly #open = new Map<string, { layer: Layer; version: string }>();
  readonly #commits = new WeakMap<Layer, () => Promise<LayerRef>>();

  constructor(home: Home, store?: ObjectStore) {
    this.#home = home;
    this.sweeper = new Sweeper(home);
    this.evictable = new EvictableLayers(home);
    this.sweeper.onRemoved = (id) => this.evictable.forget(id);
    this.remote = store ? new RemoteStore(home, store, this.sweeper, this.evictable) : null;
  }

  /** Whether it is open, and its file has not been touched since. */
  async isIntact({ id }: LayerRef): Promise<boolean> {
    const known = this.#open.get(id);
    if (known) this.evictable.touch(id);
    return (await this.#versionOf(id)) === known?.version;
  }

  async open({ offset, ...ref }: LayerRef, signal?: AbortSignal): Promise<Layer> {
    if (offset) {
      await using original = await this.open(ref, signal);
      return await ShiftedLayer.of(original, offset);
    }
    const version = await this.#versionOf(ref.id);
    const known = this.#open.get(ref.id);
    if (known?.version === version && known.layer.isAlive) return known.layer.retain();

    let layer = ref.origin ? null : await this.#openOwn(ref, signal);
    for (const provider of this.providers) layer ??= await provider(ref, signal);
    if (!layer) throw await this.#missing(ref);
    this.#commits.set(layer, () => Promise.resolve(ref));
    this.#remember(ref.id, layer, version);
    return layer;
  }

  async openStack(ref: StackRef, signal?: AbortSignal): Promise<LayerStack> {
    await using resources = new Cleanup();
    const opening = ref.layers.map(async (each) => resources.use(await this.open(each, signal)));
    return await LayerStack.of(this.#home, await awaitAll(opening), ref);
  }

  /** Hashes and syncs a new layer, and moves it in. It lasts while it is held or a record names it. */
  commit(layer: Layer): Promise<LayerRef> {
    if (layer instanceof ShiftedLayer) {
      return this.commit(layer.original).then((ref) => ({ ...ref, offset: layer.offset }));
    }
    return getOrInsert(this.#commits, layer, () => this.#committer(layer))();
  }

  /** The caller holds the stack until it has written a record with the result. */
  async commitStack(stack: LayerStack): Promise<StackRef> {
    const layers = await awaitAll((await stack.layers()).map((layer) => this.commit(layer)));
    await stack.refresh();
    return { size: stack.size, layers, baseCount: stack.baseCount };
  }

  /** For `.catch`, on a part of a checkpoint that a restore can do without. */
  warnIfLost(what: string): (cause: unknown) => undefined {
    return (cause) => {
      if (!hasCode(cause, "corrupt") || cause.retryable) throw cause;
      const message = `Going on without the ${what}: ${cause.message}`;
      this.#home.host.warn(new AgentEnvError("corrupt", message, { cause }));
    };
  }

  async #versionOf(id: string): Promise<string> {
    const status = await stat(this.#home.path("layers", id)).catch(ignoreErrno("ENOENT"));
    return status ? `${status.ino}:${status.size}:${status.mtimeMs}` : "absent";
  }

  #remember(id: string, layer: Layer, version: string): void {
    this.#open.set(id, { layer, version });
    layer.onFreed = () => {
      if (this.#open.get(id)?.layer === layer) this.#open.delete(id);
      void this.sweeper.afterRelease();
    };
  }

  async #missing({ id }: LayerRef): Promise<AgentEnvError> {
    const [name, { remote }] = [nameOfLayer(id), this];
    const isHeld = (await this.#home.list("holds")).some((marker) => marker.startsWith(id));
    if (isHeld && !remote) return noStore(`read ${name}, which is kept in a store`);
    const where = remote ? ` here and in ${remote.store.objects.url}` : "";
    return corruptLayerError(name, `it is missing${where}`);
  }

  /** From the home, repaired if need be, or else from the store. */
  async #openOwn(ref: LayerRef, signal?: AbortSignal): Promise<Layer | null> {
    const { remote } = this;
    const local = await this.#openFile(ref, signal).catch(async (error: unknown) => {
      if (!remote || !hasCode(error, "corrupt")) throw error;
      await abortable(repairLayer(this.#home, remote.layers, ref, error), signal);
      return this.#openFile(ref, signal);
    });
    if (local || !remote) return local;
    await using source = await remote.layers.open(ref, signal);
    const name = nameOfLayer(ref.id);
    return source && new Layer(await readLayer(source, ref.bytes, { name, signal }));
  }

  #recoverer(ref: LayerRef): Recover {
    if (!this.remote) return failOnStall(nameOfLayer(ref.id));
    return repairOnStall(this.#home, this.remote.layers, ref);
  }

  async #openFile({ id, bytes }: LayerRef, signal?: AbortSignal): Promise<Layer | null> {
    const [path, name] = [this.#home.path("layers", id), nameOfLayer(id)];
    const recover = this.#recoverer({ id, bytes });
    const opening = ByteSource.file(this.#home.native, path, recover);
    await using file = await opening.catch(ignoreErrno("ENOENT"));
    if (!file) return null;
    const { size } = await stat(path);
    if (size !== bytes) {
      const how = size < bytes ? "truncated" : "altered";
      throw corruptLayerError(name, `it is ${how} (${size} of ${bytes} bytes)`);
    }
    const sums = await readFile(`${path}.sums`).catch(ignoreErrno("ENOENT"));
    if (!sums || sha256(sums) !== id) {
      throw corruptLayerError(name, "its checksums are missing or altered");
    }
    this.evictable.opened(id, file);
    await using checked = await file.checked({ size, chunkSize: CHUNK_BYTES, sums, recover });
    return new Layer(await readLayer(checked, size, { name, signal }));
  }

  /** Each step is kept once it is done, so that a commit that met a full disk can go on later. */
  #committer(layer: Layer): () => Promise<LayerRef> {
    const finish = once(() => layer.finish());
    return onceWithRetry(async () => {
      await using _ = layer.retain();
      const { file } = layer;
      if (!file) throw new Error("Cannot commit a layer that is not in a scratch file");
      const bytes = await finish();
      const hashing = file.sums(bytes, CHUNK_BYTES);
      await awaitAll<unknown>([hashing, file.sync(bytes)]);
      const sums = await hashing;
      const id = sha256(sums);
      const path = this.#home.path("layers", id);
      await file.moveTo(path);
      this.#remember(id, layer, await this.#versionOf(id));
      // This also syncs the folder, and with it the move.
      await this.#home.write(`${path}.sums`, sums);
      const recover = this.#recoverer({ id, bytes });
      this.#home.native.stalls.recoverers.set(file.id, recover);
      this.evictable.opened(id, file);
      const chunks = { size: bytes, chunkSize: CHUNK_BYTES, sums };
      await using checked = await file.checked({ ...chunks, recover });
      await layer.readThrough(checked);
      return { id, bytes };
    });
  }
}
