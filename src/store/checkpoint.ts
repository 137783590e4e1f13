import { isDeepStrictEqual, promisify } from "node:util";
import { gunzip, gzip } from "node:zlib";
import { awaitAll, onceWithRetry } from "../common/async.js";
import { Cleanup, RefCounted } from "../common/cleanup.js";
import { LayerStack } from "../volume/layer-stack.js";
import type { ScratchSpace } from "../volume/scratch-file.js";
import type { LayerStore } from "./home/layers.js";
import { firstDriveIndex, type Manifest, type StackRef } from "./format/manifest.js";

/** All that a manifest says, except where the data is. */
export type SnapshotMetadata = Omit<
  Manifest,
  "deviceState" | "memory" | "disks" | "cleanDisks" | "baseline"
>;

/** A disk for a drive slot. Without `mountAt`, nothing mounts it. */
export interface AttachedDrive {
  stack: LayerStack;
  writable: boolean;
  mountAt?: string;
}

export function metadataOf(manifest: Manifest): SnapshotMetadata {
  const { deviceState, memory, disks, cleanDisks, baseline, ...metadata } = manifest;
  return metadata;
}

export interface ByteRange {
  start: number;
  end: number;
}

/** A whole machine at one instant, open in this process: what every sandbox starts from. */
export class Checkpoint extends RefCounted {
  /** Disposed with the checkpoint, before its stacks. */
  readonly extras = new Cleanup();
  /** The checkpoint whose RAM image, and so whose page cache, this one uses. */
  ramOwner: Checkpoint = this;
  /** How many of its drives the guest in its memory has seen. The others were attached since. */
  mountedDriveCount: number;
  #cleanDisks: readonly LayerStack[] | null = null;
  #baseline: Checkpoint | null = null;
  /** After a capture: the ranges of RAM that a guest restored from it is likely to touch first. */
  workingSet?: Promise<readonly ByteRange[]>;
  #commit?: () => Promise<Manifest>;

  /** Retains the stacks. */
  constructor(
    readonly metadata: SnapshotMetadata,
    readonly deviceState: Buffer,
    readonly memory: LayerStack,
    readonly disks: readonly LayerStack[],
  ) {
    super();
    this.mountedDriveCount = this.driveCount;
    for (const stack of [memory, ...disks]) this.extras.use(stack.retain());
  }

  static async open(
    layers: LayerStore,
    manifest: Manifest,
    signal?: AbortSignal,
  ): Promise<Checkpoint> {
    const { deviceState, memory, disks, cleanDisks } = manifest;
    await using resources = new Cleanup();
    const open = async (ref: StackRef): Promise<LayerStack> =>
      resources.use(await layers.openStack(ref, signal));
    const [ram, ...drives] = await awaitAll([memory, ...disks].map(open));
    const openClean = async (ref: StackRef, index: number): Promise<LayerStack> =>
      (isDeepStrictEqual(ref, disks[index]) && drives[index]) || open(ref);
    const { id } = manifest;
    const clean =
      cleanDisks &&
      (await awaitAll(cleanDisks.map(openClean)).catch(
        layers.warnIfLost(`flushed disks of ${id}`),
      ));
    await using baseline =
      manifest.baseline &&
      (await Checkpoint.open(layers, manifest.baseline, signal).catch(
        layers.warnIfLost(`state of ${id} at the start of its task`),
      ));
    const state = await promisify(gunzip)(Buffer.from(deviceState, "base64"));
    const checkpoint = new Checkpoint(metadataOf(manifest), state, ram as LayerStack, drives);
    if (clean) checkpoint.setCleanDisks(clean);
    checkpoint.setBaseline(baseline);
    const opened = { ...manifest };
    if (!clean) delete opened.cleanDisks;
    if (!baseline) delete opened.baseline;
    checkpoint.#commit = () => Promise.resolve(opened);
    return checkpoint;
  }

  /** A machine with no memory, which has to boot. It retains the disks. */
  static async ofDisks(
    space: ScratchSpace,
    metadata: SnapshotMetadata,
    disks: readonly LayerStack[],
    { clean }: { clean: boolean },
  ): Promise<Checkpoint> {
    await using nothing = await LayerStack.of(space, []);
    const diskOnly = { ...metadata, diskOnly: true as const };
    const checkpoint = new Checkpoint(diskOnly, Buffer.alloc(0), nothing, disks);
    if (clean) checkpoint.setCleanDisks(disks);
    return checkpoint;
  }

  /** Its disks with all that the guest had written to them, if those have been made. */
  get cleanDisks(): readonly LayerStack[] | null {
    return this.#cleanDisks;
  }

  /** Retains them. */
  setCleanDisks(disks: readonly LayerStack[]): void {
    this.#cleanDisks = disks.map((stack) => this.extras.use(stack.retain()));
  }

  /** The same sandbox at the start of its episode, if that was marked. It is stored with this one. */
  get baseline(): Checkpoint | null {
    return this.#baseline;
  }

  /** Before the first commit. Retains it. */
  setBaseline(baseline: Checkpoint | null | undefined): void {
    if (baseline) this.#baseline = this.extras.use(baseline.retain());
  }

  get driveCount(): number {
    return this.disks.length - firstDriveIndex(this.metadata.shape);
  }

  /** The same machine with these clean disks in its next free slots. It retains them. */
  withDisks(more: readonly AttachedDrive[]): Checkpoint {
    const { readOnlyDisks = [], driveMounts = [] } = this.metadata;
    const readOnly = more.flatMap(({ writable }, at) => (writable ? [] : this.disks.length + at));
    const known = Array.from({ length: this.driveCount }, (_, slot) => driveMounts[slot] ?? null);
    const metadata = {
      ...this.metadata,
      readOnlyDisks: [...readOnlyDisks, ...readOnly],
      driveMounts: [...known, ...more.map(({ mountAt }) => mountAt ?? null)],
    };
    return this.#derive(
      metadata,
      more.map(({ stack }) => stack),
    );
  }

  /** The same machine as another snapshot. */
  withMetadata(metadata: SnapshotMetadata): Checkpoint {
    return this.#derive(metadata, []);
  }

  /** Makes its layers durable. The caller holds it until the manifest is in a record. */
  async commit(layers: LayerStore): Promise<Manifest> {
    await using _ = this.retain();
    this.#commit ??= onceWithRetry(async () => {
      const stacks = [this.memory, ...this.disks];
      const [memory, ...disks] = await awaitAll(stacks.map((each) => layers.commitStack(each)));
      const deviceState = (await promisify(gzip)(this.deviceState)).toString("base64");
      const baseline = this.#baseline && { baseline: await this.#baseline.commit(layers) };
      return { ...this.metadata, deviceState, memory: memory as StackRef, disks, ...baseline };
    });
    const manifest = await this.#commit();
    if (manifest.cleanDisks || !this.#cleanDisks) return manifest;
    const commitClean = async (stack: LayerStack, index: number): Promise<StackRef> =>
      (stack === this.disks[index] && manifest.disks[index]) || layers.commitStack(stack);
    const cleanDisks = await awaitAll(this.#cleanDisks.map(commitClean));
    // A flush may also have found where the drives of the first release are mounted.
    return { ...manifest, driveMounts: this.metadata.driveMounts, cleanDisks };
  }

  #derive(metadata: SnapshotMetadata, more: readonly LayerStack[]): Checkpoint {
    const next = new Checkpoint(metadata, this.deviceState, this.memory, [...this.disks, ...more]);
    next.ramOwner = next.extras.use(this.ramOwner.retain());
    next.mountedDriveCount = this.mountedDriveCount;
    next.setBaseline(this.#baseline);
    if (this.#cleanDisks) next.setCleanDisks([...this.#cleanDisks, ...more]);
    return next;
  }

  protected free(): Promise<void> {
    return this.extras[Symbol.asyncDispose]();
  }
}
