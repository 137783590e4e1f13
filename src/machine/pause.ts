import { abortable } from "../common/abort.js";
import { AgentEnvError } from "../common/errors.js";
import { newId } from "../common/ids.js";
import { Checkpoint, type SnapshotMetadata } from "../store/checkpoint.js";
import type { PausedRecord } from "../store/format/paused-record.js";
import { ensureFlushed } from "./disk/clean-disks.js";
import type { DiskEngine } from "./disk/clean-guest.js";
import { captureDisks } from "./disk/disk-only.js";
import { captureFlushed } from "./disk/flush.js";
import type { Engine } from "./engine.js";
import type { GuestSession } from "./guest-session.js";

export interface PauseRequest {
  /** True unless given. */
  keepMemory?: boolean;
  signal?: AbortSignal;
}

/** Records a guest durably as paused, and leaves it frozen. After a failure it is running again. */
export async function savePaused(
  engine: DiskEngine & Pick<Engine, "records">,
  session: GuestSession,
  metadata: SnapshotMetadata,
  { facts, ttl }: Pick<PausedRecord, "facts" | "ttl">,
  { keepMemory = true, signal }: PauseRequest,
): Promise<void> {
  await using checkpoint = keepMemory
    ? (await captureFlushed(engine, session, metadata, "sealed", signal)).checkpoint
    : await captureDisks(engine, session, metadata, signal);
  try {
    await ensureFlushed(engine, checkpoint, signal);
    const manifest = await abortable(checkpoint.commit(engine.layers), signal);
    await engine.records.writePaused({ facts, manifest, ttl });
  } catch (error) {
    await session.resume();
    throw error;
  }
}

/** A paused sandbox as a new snapshot. Nothing is started, and the sandbox stays as it is. */
export function openPaused(
  { records, layers }: Pick<Engine, "records" | "layers">,
  id: string,
  signal?: AbortSignal,
): Promise<Checkpoint> {
  return records.whilePaused(id, signal, async ({ manifest }, pause) => {
    await using paused = await Checkpoint.open(layers, manifest, signal);
    // If the store still names its layers once they are held, no collector can have missed both.
    await pause.confirm();
    const createdAt = new Date().toISOString();
    return paused.withMetadata({ ...paused.metadata, id: newId("snp"), createdAt });
  });
}

/** For a call that wants no memory kept, and finds the sandbox paused already. */
export function checkPausedWithoutMemory(
  { records }: Pick<Engine, "records">,
  id: string,
  signal?: AbortSignal,
): Promise<void> {
  return records.whilePaused(id, signal, ({ manifest }) => {
    if (manifest.diskOnly) return;
    const message = `Cannot use keepMemory: false, since sandbox ${id} is already paused with its memory`;
    throw new AgentEnvError("invalid_state", message);
  });
}
