import { mkdir, readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { ignoring } from "../common/errors.js";
import { isId, newId } from "../common/ids.js";
import { Lock } from "./lock.js";

/** A folder that a runtime keeps locked while it lives, and that anyone may reap afterwards. */
export class OwnedFolder implements AsyncDisposable {
  readonly path: string;
  readonly #lock: Lock;
  #count = 0;

  private constructor(
    readonly id: string,
    parent: string,
    lock: Lock,
  ) {
    this.path = join(parent, id);
    this.#lock = lock;
  }

  static async create(parent: string): Promise<OwnedFolder> {
    for (;;) {
      const id = newId("run");
      await mkdir(join(parent, id), { mode: 0o700 });
      const lock = await Lock.existing(join(parent, id), "exclusive");
      // Otherwise a reaper came between the two steps, and removes this one.
      if (lock instanceof Lock) return new OwnedFolder(id, parent, lock);
    }
  }

  /** Askers and reapers take shared locks, so they never look like owners to each other. */
  static async isOwned(path: string): Promise<boolean> {
    const lock = await Lock.existing(path, "shared");
    if (lock instanceof Lock) await lock[Symbol.asyncDispose]();
    return lock === "busy";
  }

  /** Removes each folder whose owner is dead, after `before`, which must be safe to repeat. */
  static async reap(
    parent: string,
    before: (path: string, id: string) => Promise<void>,
  ): Promise<void> {
    for (const id of (await readdir(parent).catch(ignoring("ENOENT"))) ?? []) {
      const path = join(parent, id);
      const lock = isId("run", id) ? await Lock.existing(path, "shared") : "gone";
      if (!(lock instanceof Lock)) continue;
      await using _ = lock;
      await before(path, id);
      await rm(path, { recursive: true, force: true });
    }
  }

  /** A path in the folder that has not been given out before. */
  newPath(kind: string): string {
    return join(this.path, `${kind}-${++this.#count}`);
  }

  /** Gives the folder up as a dead owner would. */
  async abandon(): Promise<void> {
    await this.#lock[Symbol.asyncDispose]();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await using _ = this.#lock;
    await rm(this.path, { recursive: true, force: true });
  }
}
