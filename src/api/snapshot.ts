import { z } from "zod";
import { exportImage } from "../build/overlaybd/export.js";
import { hasCode } from "../common/errors.js";
import { callback, parseArgument, parseOptions } from "../common/validate.js";
import type { SnapshotInfo } from "../store/snapshots.js";
import { progressTo } from "./building.js";
import { exportSchema, pullOptions, type ExportOptions } from "./image-options.js";
import {
  abortableSchema,
  nameSchema,
  referenceSchema,
  watchableSchema,
  type Abortable,
  type Watchable,
} from "./options.js";
import { outcomeOf } from "./outcome.js";
import { attempt, unwrap, type R } from "./result.js";
import { inRuntime, staticSchema, type InRuntime, type Runtime } from "./runtime.js";

/** A sandbox's memory and disks at one instant. An unnamed one is dropped when it is disposed. */
export class Snapshot implements AsyncDisposable {
  readonly id: string;
  /** The snapshot or template that its sandbox last came from, or last took. */
  readonly parentId: string | null;
  readonly createdAt: Date;
  readonly vcpus: number;
  readonly memoryMiB: number;
  readonly diskMiB: number;
  /** Whom commands run as unless they say otherwise, as the image names them. */
  readonly user: string;
  /** Where commands run unless they say otherwise. */
  readonly workdir: string;
  readonly #runtime: Runtime;
  readonly #owned: boolean;
  #name: string | null;

  /** @internal Only the handle that was `owned` from the start drops the snapshot. */
  constructor(runtime: Runtime, { about, name }: SnapshotInfo, { owned = false } = {}) {
    this.id = about.id;
    this.parentId = about.parentId;
    this.createdAt = new Date(about.createdAt);
    ({ vcpus: this.vcpus, memoryMiB: this.memoryMiB, diskMiB: this.diskMiB } = about.shape);
    this.user = about.context.image.user || "root";
    this.workdir = about.context.image.cwd || "/";
    this.#runtime = runtime;
    this.#owned = owned;
    this.#name = name;
  }

  /** From the home, or else from the store, which then sends blocks only as they are read. */
  static get(nameOrId: string, options?: InRuntime & Abortable): R<Snapshot> {
    return attempt(() => {
      const wanted = parseArgument(referenceSchema, nameOrId, "the name or id");
      return inRuntime(
        parseOptions(staticSchema, options, "Snapshot.get"),
        async (runtime, signal) => {
          return new Snapshot(runtime, await runtime.engine.snapshots.info(wanted, signal));
        },
      );
    });
  }

  /**
   * The snapshot of this name. If there is none, `make` takes an unnamed one, which is saved under
   * it. Of all the processes on a home that ask at the same time, one makes it and the others wait.
   */
  static once(
    name: string,
    make: () => R<Snapshot> | PromiseLike<Snapshot>,
    options?: InRuntime & Abortable,
  ): R<Snapshot> {
    return attempt(async () => {
      const wanted = parseArgument(nameSchema, name, "the name");
      parseArgument(callback(), make, "the callback of Snapshot.once");
      const o = parseOptions(staticSchema, options, "Snapshot.once");
      await using _ = await inRuntime(o, ({ engine }, signal) =>
        engine.home.lock(`once ${wanted}`, signal),
      );
      const found = await Snapshot.get(wanted, o);
      if (found.isOk() || !hasCode(found.error, "not_found")) return await unwrap(found);
      const given = await unwrap(outcomeOf(make, JSON.stringify(wanted)));
      const isSnapshot = z.custom<Snapshot>((it) => it instanceof Snapshot, "expected a Snapshot");
      await using made = parseArgument(
        isSnapshot,
        given,
        "what the callback of Snapshot.once gave",
      );
      await unwrap(made.save(wanted, { signal: o.signal }));
      return await unwrap(Snapshot.get(wanted, o));
    });
  }

  /** Those of the home and the store, less templates, oldest first. */
  static list(options?: InRuntime & Abortable): R<Snapshot[]> {
    return attempt(() =>
      inRuntime(parseOptions(staticSchema, options, "Snapshot.list"), async (runtime, signal) => {
        const infos = await runtime.engine.snapshots.list(signal);
        return infos.filter((info) => !info.isTemplate).map((info) => new Snapshot(runtime, info));
      }),
    );
  }

  get name(): string | null {
    return this.#name;
  }

  /** @internal */
  get runtime(): Runtime {
    return this.#runtime;
  }

  /** Resolves once it would survive a power cut. */
  durable(options?: Abortable): R<void> {
    return attempt(() => {
      const { engine } = this.#runtime;
      const o = parseOptions(abortableSchema, options, "durable");
      return engine.call(o.signal, (signal) => engine.snapshots.durable(this.id, signal));
    });
  }

  /** Names it, which keeps it until it is deleted. */
  save(name: string, options?: Abortable): R<void> {
    return attempt(async () => {
      const { engine } = this.#runtime;
      const valid = parseArgument(nameSchema, name, "the name");
      const o = parseOptions(abortableSchema, options, "save");
      await engine.call(o.signal, (signal) => engine.snapshots.save(this.id, valid, signal));
      this.#name = valid;
    });
  }

  /**
   * Publishes its root disk as an OverlayBD-native image, to a registry or to `oci:DIR[:TAG]`.
   * Gives a reference to the image, which for a registry holds its digest.
   */
  exportImage(reference: string, options?: ExportOptions): R<string> {
    return attempt(() => {
      const { engine } = this.#runtime;
      const target = parseArgument(z.string(), reference, "the image reference");
      const o = parseOptions(exportSchema, options, "exportImage");
      const request = {
        ...o,
        ...pullOptions(o),
        progress: progressTo(this.#runtime, o.onProgress),
      };
      return engine.call(o.signal, async (signal) => {
        await using checkpoint = await engine.snapshots.open(this.id, signal);
        return await exportImage(engine, checkpoint, target, { ...request, signal });
      });
    });
  }

  /** Sends the store what it lacks of it. It then stays until it is deleted. */
  push(options?: Watchable): R<void> {
    return attempt(() => {
      const { engine } = this.#runtime;
      const o = parseOptions(watchableSchema, options, "push");
      const onProgress = progressTo(this.#runtime, o.onProgress);
      return engine.call(o.signal, (signal) =>
        engine.snapshots.push(this.id, { signal, onProgress }),
      );
    });
  }

  /** Also from the store, if it is there. Sandboxes and snapshots that were built on it carry on. */
  delete(): R<void> {
    const { engine } = this.#runtime;
    return attempt(() => engine.call(undefined, () => engine.snapshots.delete(this.id)));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    const { engine } = this.#runtime;
    if (!this.#owned || !engine.isOpen) return;
    const dropping = engine.call(undefined, () => engine.snapshots.drop(this.id));
    await this.#runtime.quietly("drop a snapshot", dropping);
  }
}
