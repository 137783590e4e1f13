import { readFile, rm, stat } from "node:fs/promises";
import pLimit from "p-limit";
import { Cleanup } from "../common/cleanup.js";
import { ignoring } from "../common/errors.js";
import { Lock } from "../host/lock.js";
import type { Folder, Home } from "./home.js";

/** The folders whose files keep layers alive. */
const ROOTS: readonly Folder[] = ["snapshots", "paused", "builds"];
/** Each candidate holds a descriptor while the records are read again. */
const BATCH = 128;

/** Removes the layers that no record names and no process has pinned. */
export class Sweeper {
  readonly #home: Home;
  readonly #inTurn = pLimit(1);
  #next: Promise<void> | null = null;
  /** By path: the layers that a record named when it was last read. */
  #known = new Map<string, { version: string; ids: string[] }>();

  constructor(home: Home) {
    this.#home = home;
  }

  /** Resolves after a whole sweep that began after this call. Calls that wait share one. */
  sweep(): Promise<void> {
    return (this.#next ??= this.#home.inBackground(
      "free unused layers",
      this.#inTurn(() => {
        this.#next = null;
        // A home that someone has deleted has nothing to free.
        return this.#sweep().catch(ignoring("ENOENT"));
      }),
    ));
  }

  async #sweep(): Promise<void> {
    const stored = new Set((await this.#home.list("layers")).map((name) => name.slice(0, 64)));
    const named = await this.#mark();
    const candidates = [...stored].filter((id) => !named.has(id));
    for (let at = 0; at < candidates.length; at += BATCH) {
      await this.#remove(candidates.slice(at, at + BATCH));
    }
  }

  /** A writer pins a layer until its record is in place, so locking and then reading misses none. */
  async #remove(candidates: string[]): Promise<void> {
    await using locks = new Cleanup();
    const unpinned: string[] = [];
    for (const id of candidates) {
      const lock = await Lock.existing(this.#home.path("layers", id), "exclusive");
      if (lock instanceof Lock) locks.use(lock);
      if (lock !== "busy") unpinned.push(id);
    }
    if (unpinned.length === 0) return;
    const named = await this.#mark();
    for (const id of unpinned.filter((each) => !named.has(each))) {
      await rm(this.#home.path("layers", `${id}.sums`), { force: true });
      await rm(this.#home.path("layers", id), { force: true });
    }
  }

  /** Takes every id that stands in a record's text, so a damaged or newer record keeps its layers. */
  async #mark(): Promise<Set<string>> {
    const known = new Map<string, { version: string; ids: string[] }>();
    for (const folder of ROOTS) {
      for (const name of await this.#home.list(folder)) {
        const path = this.#home.path(folder, name);
        // A snapshot's layers never change; other records are replaced under the same name.
        const status = folder === "snapshots" ? null : await stat(path).catch(ignoring("ENOENT"));
        const version = status ? `${status.ino}:${status.ctimeMs}` : "";
        const before = this.#known.get(path);
        if (before?.version === version) {
          known.set(path, before);
          continue;
        }
        const text = await readFile(path, "latin1").catch(ignoring("ENOENT"));
        // Copied, since a slice of the text would keep the whole of it in memory.
        const ids = text?.match(/\b[0-9a-f]{64}\b/g)?.map((id) => Buffer.from(id).toString());
        if (ids) known.set(path, { version, ids });
      }
    }
    this.#known = known;
    return new Set([...known.values()].flatMap(({ ids }) => ids));
  }
}
