/** The index from a template's blocks to its files. A guest makes it once, and the home caches it. */
import { AgentEnvError, excuseGuest } from "../../common/errors.js";
import { GiB } from "../../common/units.js";
import { writeIndex } from "../../guest/disk-changes.js";
import { cacheDisk, cacheKey, openCachedDisk } from "../../store/build-cache.js";
import type { MachineShape } from "../../store/format/manifest.js";
import { LayerStack } from "../../volume/layer-stack.js";
import type { DiskEngine } from "../disk/clean-guest.js";
import type { DiskLayers } from "./changed-ranges.js";
import { startReader, withReadTimeout } from "./disk-reader.js";

/** Raise it when `struct index_disk` in native/guest/changes/index.c changes, or what goes in it. */
const INDEX_VERSION = 1;
/** Room for that struct. Only the pages that are written are stored. */
const INDEX_BYTES = 18 * GiB;

function indexTimeout(why: string): AgentEnvError {
  return new AgentEnvError("unavailable", `Cannot index the template's disk: ${why}`);
}

/** The caller disposes of the result. */
export async function openIndex(
  engine: DiskEngine,
  template: DiskLayers,
  shape: MachineShape,
  signal: AbortSignal,
): Promise<LayerStack> {
  const { home } = engine;
  const key = cacheKey("disk index", INDEX_VERSION, template.templateIds);
  await using _ = await home.lock(`build ${key}`, signal);
  const known = await openCachedDisk(engine, key, signal);
  if (known) return known;

  // This guest never sees a disk that an agent wrote, so no agent can spoil the index for others.
  await using root = await LayerStack.of(home, [], { size: 0 });
  await using disk = await LayerStack.of(home, template.layers);
  await using empty = await LayerStack.of(home, [], { size: INDEX_BYTES });
  const drives = [
    { stack: disk, writable: false },
    { stack: empty, writable: true },
  ];
  await using reader = await startReader(engine, shape, { root, drives }, signal).catch(
    excuseGuest,
  );
  await withReadTimeout(reader, writeIndex(reader.guest, signal), indexTimeout).catch(excuseGuest);
  const written = reader.vmm.resources.disks.at(-1);
  if (!written) throw new Error("A guest has no disks");
  await using index = await written.seal();
  await cacheDisk(engine, key, index);
  return index.retain();
}
