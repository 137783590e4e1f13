/** A home and its store without a VMM: real layers and records, whose content follows from seeds. */
import assert from "node:assert/strict";
import { createCipheriv } from "node:crypto";
import { open, rm } from "node:fs/promises";
import { Cleanup } from "../../../src/common/cleanup.js";
import type { AgentEnvError } from "../../../src/common/errors.js";
import { newId } from "../../../src/common/ids.js";
import { KiB, MiB } from "../../../src/common/units.js";
import { Host } from "../../../src/host/host.js";
import { Checkpoint } from "../../../src/store/checkpoint.js";
import { collectHome } from "../../../src/store/home/gc.js";
import { Home } from "../../../src/store/home/home.js";
import { LayerStore } from "../../../src/store/home/layers.js";
import { layersOf, type Manifest } from "../../../src/store/format/manifest.js";
import { openObjectStore } from "../../../src/store/objects/open.js";
import type { StoreOptions } from "../../../src/store/objects/options.js";
import { reap } from "../../../src/store/home/reap.js";
import { collectStore } from "../../../src/store/remote/gc.js";
import { SandboxRecords } from "../../../src/store/sandbox-records.js";
import { SnapshotStore } from "../../../src/store/snapshots.js";
import { Layer } from "../../../src/volume/layer.js";
import { LayerStack } from "../../../src/volume/layer-stack.js";
import { ExtentTable } from "../../../src/volume/extent-table.js";
import { SourceView } from "../../../src/volume/view.js";

/** One write to the machine's memory. */
export type Change = { seed: number; kib: number };

/** The first change decides how much memory the machine has. */
const sizeAfter = ([first]: Change[]): number => Math.max(MiB, (first.kib + 256) * KiB);

/** Half noise, half text. */
function written({ seed, kib }: Change, size: number): { offset: number; bytes: Buffer } {
  const key = Buffer.alloc(16, `${seed} `);
  const noise = createCipheriv("aes-128-ctr", key, key).update(Buffer.alloc((kib * KiB) / 2));
  const offset = ((seed * 24 * KiB) % (size - kib * KiB)) & -4096;
  return { offset, bytes: Buffer.concat([noise, Buffer.alloc(noise.length, `page ${seed} `)]) };
}

const changesOf = ({ context }: Pick<Manifest, "context">): Change[] =>
  JSON.parse(context.env.CHANGES);

/** Fails unless every byte is what the checkpoint's changes make. */
export async function checkContent({ metadata, memory, deviceState }: Checkpoint): Promise<void> {
  const wanted = Buffer.alloc(memory.size);
  for (const change of changesOf(metadata)) {
    const { offset, bytes } = written(change, memory.size);
    bytes.copy(wanted, offset);
  }
  assert.ok(
    (await memory.view.read(0, memory.size)).equals(wanted),
    `${metadata.id} has wrong bytes`,
  );
  assert.equal(`${deviceState}`, `the devices of ${metadata.id}`);
}

export type BareHome = Awaited<ReturnType<typeof openBareHome>>;

export async function openBareHome(path: string, store?: StoreOptions, cacheMiB?: number) {
  await using parts = new Cleanup();
  const warnings: AgentEnvError[] = [];
  const host = parts.use(await Host.open((warning) => warnings.push(warning)));
  const home = parts.use(await Home.open(host, path, cacheMiB && cacheMiB * MiB));
  const layers = new LayerStore(home, store && (await openObjectStore(store)));
  const snapshots = new SnapshotStore(home, layers);
  const records = new SandboxRecords(home, layers);
  if (layers.remote) parts.use(layers.remote);
  parts.defer(() => host.idle());
  parts.defer(() => layers.sweeper.flush());
  parts.defer(() => snapshots.close());
  await reap(home, snapshots.catalog, layers.sweeper);
  await records.offerOrphansAgain();
  const closing = new AbortController();
  parts.defer(() => closing.abort());
  if (layers.remote) layers.evictable.trimOnRequest(layers.remote.layers, closing.signal);

  async function changed(below: Checkpoint | null, change: Change): Promise<Checkpoint> {
    const changes = [...(below ? changesOf(below.metadata) : []), change];
    const size = sizeAfter(changes);
    const [{ offset, bytes }, raw] = [written(change, size), host.folder.newPath("raw")];
    const file = await open(raw, "w");
    await file.write(bytes, 0, bytes.length, offset).finally(() => file.close());
    const inputs = new Cleanup();
    const table = inputs.use(await ExtentTable.ofFile(host.native, raw));
    await rm(raw);
    await using empty = await LayerStack.of(home, [], { size });
    const base = below?.memory ?? empty;
    const makeTop = () => Layer.copy(home, table, size);
    const view = new SourceView(host.native, table, base.view);
    await using memory = LayerStack.withPendingLayer(home, view, { below: base, makeTop, inputs });
    const env = { CHANGES: JSON.stringify(changes) };
    const metadata = {
      id: newId("snp"),
      parentId: below?.metadata.id ?? null,
      createdAt: new Date().toISOString(),
      shape: {
        vcpus: 1,
        memoryMiB: Math.ceil(size / MiB),
        diskMiB: Math.ceil(size / MiB),
        driveSlots: 0,
        devices: [],
      },
      vmm: { name: "none", version: "0", accelerator: "tcg" as const, cpu: "none" },
      context: { image: { env: {}, user: "root", cwd: "/" }, env },
    };
    return new Checkpoint(metadata, Buffer.from(`the devices of ${metadata.id}`), memory, [empty]);
  }

  async function grow(parent: string | null, change: Change): Promise<Checkpoint> {
    await using below = parent === null ? null : await snapshots.open(parent);
    return await changed(below, change);
  }

  const idOf = async (name: string) => (await snapshots.info(name)).metadata.id;
  const held = parts.move();
  return {
    ...{ home, layers, snapshots, records, warnings, idOf, grow },
    /** Takes a durable, named snapshot. */
    async take(name: string, parent: string | null, seed: number, kib = 16): Promise<void> {
      await using checkpoint = await grow(parent, { seed, kib });
      await using undo = new Cleanup();
      snapshots.adopt(checkpoint, { name, lock: await snapshots.reserve(name) });
      undo.defer(() => snapshots.delete(checkpoint.metadata.id));
      await snapshots.durable(checkpoint.metadata.id);
      undo.move();
    },
    /** Pauses a sandbox that is new, or claimed. */
    async pause(id: string, parent: string | null, seed: number): Promise<void> {
      await using checkpoint = await grow(parent, { seed, kib: 16 });
      const identity = {
        id,
        createdAt: checkpoint.metadata.createdAt,
        metadata: {},
        forkIndex: null,
      };
      const ttl = { leftMs: null, onExpire: "kill" as const };
      await records.writePaused({
        facts: identity,
        ttl,
        manifest: await checkpoint.commit(layers),
      });
      await records.release(id);
    },
    /** Claims a paused sandbox and checks it. Gives the seed of its last change. */
    async resume(id: string, o = {}): Promise<number> {
      const { manifest } = await records.claimPaused(id, o);
      await using checkpoint = await Checkpoint.open(layers, manifest);
      await checkContent(checkpoint);
      return changesOf(manifest).at(-1)!.seed;
    },
    push: async (name: string, o = {}) => snapshots.push(await idOf(name), o),
    delete: async (name: string) => snapshots.delete(await idOf(name)),
    layersOf: async (name: string) => layersOf((await snapshots.record(name)).manifest),
    async check(name: string): Promise<void> {
      await using checkpoint = await snapshots.open(name);
      await checkContent(checkpoint);
    },
    async gc(o: { dryRun?: boolean; cache?: boolean; abandonedAfterMs?: number } = {}) {
      const options = { dryRun: false, cache: false, ...o };
      const inHome = await collectHome({ home, layers, snapshots, records }, options);
      return { home: inHome, store: layers.remote && (await collectStore(layers.remote, options)) };
    },
    /** Closes the snapshots that nothing reads, and waits for what follows from that. */
    async settle(): Promise<void> {
      await snapshots.checkpoints.clear();
      await host.idle();
    },
    [Symbol.asyncDispose]: () => held[Symbol.asyncDispose](),
  };
}
