/** Checkpoints that have a machine's disks, and none of its memory. */
import { awaitAll } from "../../common/async.js";
import { Cleanup } from "../../common/cleanup.js";
import { asCacheMiss } from "../../store/build-cache.js";
import { Checkpoint, metadataOf, type SnapshotMetadata } from "../../store/checkpoint.js";
import type { Manifest } from "../../store/format/manifest.js";
import { whyIncompatible } from "../../vmm/compatibility.js";
import type { LayerStack } from "../../volume/layer-stack.js";
import type { GuestSession } from "../guest-session.js";
import { cleanDisks, wasRepaired } from "./clean-disks.js";
import type { DiskEngine } from "./clean-guest.js";

/** The same machine with clean disks, and without its memory. The caller disposes of the result. */
export async function withoutMemory(
  engine: DiskEngine,
  checkpoint: Checkpoint,
  signal?: AbortSignal,
): Promise<Checkpoint> {
  const disks = await cleanDisks(engine, checkpoint, signal);
  const metadata = { ...checkpoint.metadata };
  if (wasRepaired(checkpoint)) metadata.repaired = true;
  const diskOnly = await Checkpoint.ofDisks(engine.home, metadata, disks, { clean: true });
  diskOnly.setBaseline(checkpoint.baseline);
  return diskOnly;
}

/**
 * Captures a guest's disks, and leaves it frozen. After a failure it is running again. A copy of the
 * guest is shut down to flush them, so that this one can still go on as it was.
 */
export async function captureDisks(
  engine: DiskEngine,
  session: GuestSession,
  metadata: SnapshotMetadata,
  signal?: AbortSignal,
): Promise<Checkpoint> {
  await using undo = new Cleanup();
  await using captured = await session.captureAndFreeze(metadata, "live", signal);
  undo.defer(() => session.resume());
  const checkpoint = await withoutMemory(engine, captured.checkpoint, signal);
  undo.move();
  return checkpoint;
}

/** What the disks of a guest that has crashed hold. They need a repair. `owner` disposes of them. */
export async function salvageDisks(session: GuestSession, owner: Cleanup): Promise<LayerStack[]> {
  const volumes = session.presentVmm?.resources.disks;
  if (!volumes) {
    return session.sleeping?.checkpoint?.disks.map((stack) => owner.use(stack.retain())) ?? [];
  }
  return awaitAll(
    volumes.map(async (volume) => {
      await volume.flushAndClose();
      return owner.use(await volume.seal());
    }),
  );
}

/** Opens what is to be booted. Its memory is opened only if it is needed, and of use, for a flush. */
export async function openForBoot(
  engine: DiskEngine,
  manifest: Manifest,
  signal?: AbortSignal,
): Promise<Checkpoint> {
  const { home, layers, driver } = engine;
  const { disks, cleanDisks: clean, vmm } = manifest;
  if (!clean && !whyIncompatible(vmm, driver.identity)) {
    // If only its memory is damaged, the disks can still be repaired.
    const whole = await Checkpoint.open(layers, manifest, signal).catch(asCacheMiss);
    if (whole) return whole;
  }
  await using resources = new Cleanup();
  const opening = awaitAll(
    (clean ?? disks).map(async (ref) => resources.use(await layers.openStack(ref, signal))),
  );
  const stacks = await (clean
    ? opening.catch(layers.warnIfLost(`flushed disks of ${manifest.id}`))
    : opening);
  if (!stacks) return openForBoot(engine, { ...manifest, cleanDisks: undefined }, signal);
  // Only a clean grade needs the baseline, so a damaged one does not stop the boot.
  await using baseline =
    manifest.baseline &&
    (await Checkpoint.open(layers, manifest.baseline, signal).catch(asCacheMiss));
  const diskOnly = await Checkpoint.ofDisks(home, metadataOf(manifest), stacks, { clean: !!clean });
  diskOnly.setBaseline(baseline);
  return diskOnly;
}
