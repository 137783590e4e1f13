import { mkdir, readdir, rm, stat, truncate, utimes, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { ignore } from "../../common/async.js";
import { ignoring } from "../../common/errors.js";
import { Lock } from "../../host/lock.js";
import type { Source } from "../../volume/source.js";
import type { Home } from "../home.js";
import type { LayerRef } from "../manifest.js";
import type { RemoteLayers } from "../remote/remote-layers.js";

/** The rest of the cache is for blocks, which can be evicted without asking the store. */
const MOST_OF_CACHE = 1 / 2;

/**
 * The home's layer files that have been pushed, and so are only a cache. Each has a marker: a hole
 * of the layer's size, which native/host/cache.c counts, and whose time is that of the last use.
 */
export class Spares {
  readonly #home: Home;
  readonly #folder: string;
  /** By layer: the files that this runtime has open. */
  readonly #files = new Map<Source, string>();

  constructor(home: Home) {
    this.#home = home;
    this.#folder = home.path("cache", "spares");
  }

  /** Notes that this runtime reads a layer from `file`. */
  opened(id: string, file: Source): void {
    for (const each of this.#files.keys()) if (!each.held) this.#files.delete(each);
    this.#files.set(file, id);
    this.touch(id);
  }

  touch(id: string): void {
    utimes(join(this.#folder, id), new Date(), new Date()).catch(ignore);
  }

  forget(id: string): Promise<void> {
    return rm(join(this.#folder, id), { force: true });
  }

  /** Takes layers that have just been pushed into the cache. */
  async add(layers: readonly LayerRef[], remote: RemoteLayers): Promise<void> {
    await mkdir(this.#folder, { recursive: true });
    const added = new Set<string>();
    for (const { id, bytes, origin } of layers) {
      const marker = join(this.#folder, id);
      if (origin || !(await stat(this.#home.path("layers", id)).catch(ignoring("ENOENT"))))
        continue;
      if (!(await stat(marker).catch(ignoring("ENOENT")))) added.add(id);
      await writeFile(marker, "", { flag: "a" });
      await truncate(marker, bytes);
    }
    try {
      await this.trim(remote);
    } finally {
      const kept = (await this.#list()).filter(({ id }) => added.has(id));
      const bytes = kept.reduce((sum, each) => sum + each.bytes, 0);
      if (bytes > 0) await this.#home.cache.charge(bytes);
    }
  }

  /** Evicts files, the coldest first, until they take no more than their share of the cache. */
  async trim(remote: RemoteLayers, mostBytes?: number, signal?: AbortSignal): Promise<void> {
    const most = mostBytes ?? (await this.#home.cache.limitBytes()) * MOST_OF_CACHE;
    if ((await this.bytes()) <= most) return;
    await using _ = await this.#home.lock("spares", signal);
    const spares = await this.#list();
    let used = spares.reduce((sum, { bytes }) => sum + bytes, 0);
    // One that could never fit goes first, and does not push the others out.
    const order = [...spares].sort((a, b) => Number(b.bytes > most) - Number(a.bytes > most));
    for (const ref of order) {
      if (used > most && (await this.#evict(ref, remote, signal))) used -= ref.bytes;
    }
  }

  async bytes(): Promise<number> {
    return (await this.#list()).reduce((sum, { bytes }) => sum + bytes, 0);
  }

  /** Coldest first. */
  async #list(): Promise<LayerRef[]> {
    const spares: (LayerRef & { usedAt: number })[] = [];
    for (const id of (await readdir(this.#folder).catch(ignoring("ENOENT"))) ?? []) {
      const status = await stat(join(this.#folder, id)).catch(ignoring("ENOENT"));
      if (status?.size) spares.push({ id, bytes: status.size, usedAt: status.mtimeMs });
    }
    return spares.sort((a, b) => a.usedAt - b.usedAt);
  }

  /** False if another runtime is reading the file. One that the store has lost stays, as no spare. */
  async #evict(ref: LayerRef, remote: RemoteLayers, signal?: AbortSignal): Promise<boolean> {
    const path = this.#home.path("layers", ref.id);
    await using successor = await remote.openInsteadOfFile(ref, signal);
    if (successor) {
      for (const [file, id] of [...this.#files]) {
        if (id !== ref.id || !this.#files.delete(file) || !file.held) continue;
        await using _ = file.retain();
        await file.redirect(successor);
      }
      const lock = await Lock.existing(path, "exclusive");
      if (lock === "busy") return false;
      await using _ = lock === "gone" ? null : lock;
      await rm(path, { force: true });
      await rm(`${path}.sums`, { force: true });
    }
    await this.forget(ref.id);
    return true;
  }
}
