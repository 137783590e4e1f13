/** A checkpoint's disks as file systems that stand alone, without the page cache in its memory. */
import { Cleanup } from "../../common/cleanup.js";
import { AgentEnvError, hasCode, toAgentEnvError } from "../../common/errors.js";
import type { Checkpoint } from "../../store/checkpoint.js";
import { servicesRunInTemplate } from "../../store/format/manifest.js";
import { whyIncompatible } from "../../vmm/compatibility.js";
import type { LayerStack } from "../../volume/layer-stack.js";
import type { Engine } from "../engine.js";
import { OperationQueue } from "../operation-queue.js";
import type { DiskEngine } from "./clean-guest.js";
import { flushInCopy } from "./flush.js";
import { repairDisks } from "./repair.js";

/** What has been done for one open checkpoint. Its callers take turns, and so all see one result. */
interface Cleaning {
  queue: OperationQueue;
  /** Not its `cleanDisks`, which are stored: a host that can restore it would lose nothing. */
  repaired?: readonly LayerStack[];
}

const cleanings = new WeakMap<Checkpoint, Cleaning>();

function cleaningOf(checkpoint: Checkpoint): Cleaning {
  const cleaning = cleanings.get(checkpoint) ?? { queue: new OperationQueue() };
  cleanings.set(checkpoint, cleaning);
  return cleaning;
}

function knownClean({ cleanDisks, disks, metadata }: Checkpoint): readonly LayerStack[] | null {
  // A template is flushed before its capture, and only a service could have written since.
  const isIdleTemplate = metadata.parentId === null && !servicesRunInTemplate(metadata.context);
  return cleanDisks ?? (isIdleTemplate ? disks : null);
}

/** Gives null once the checkpoint is known to be clean, and otherwise why it cannot be flushed. */
async function tryFlush(
  engine: DiskEngine,
  checkpoint: Checkpoint,
  signal: AbortSignal,
): Promise<string | null> {
  if (knownClean(checkpoint)) return null;
  const why = whyIncompatible(checkpoint.metadata.vmm, engine.driver.identity);
  if (why) return why;
  if (checkpoint.metadata.diskOnly) return "its memory is gone";
  try {
    await flushInCopy(engine, checkpoint, signal);
    return null;
  } catch (thrown) {
    const { fault, message } = toAgentEnvError(thrown);
    if (fault === "guest" || hasCode(thrown, "incompatible", "corrupt")) return message;
    // Of a sleeper that crashed as it woke, this memory may be what ends each VMM.
    if (checkpoint.metadata.crash && hasCode(thrown, "vmm_lost")) return message;
    throw thrown;
  }
}

/**
 * For a checkpoint that is to last: sees that what its guest had written is on disks that are stored
 * with it. If that cannot be done here, it warns, and the memory still holds it all.
 */
export async function ensureFlushed(
  engine: DiskEngine,
  checkpoint: Checkpoint,
  signal?: AbortSignal,
): Promise<void> {
  const why = await cleaningOf(checkpoint).queue.runAbortable(signal, (turn) =>
    tryFlush(engine, checkpoint, turn),
  );
  if (why === null) return;
  const message =
    `Cannot flush the disks of ${checkpoint.metadata.id}: ${why}. ` +
    "A start from its disks alone may lack what the guest wrote in its last 35 seconds";
  engine.host.warn(new AgentEnvError("unavailable", message, { retryable: false }));
}

/**
 * In the order of `checkpoint.disks`: as they are if they were captured clean, or else flushed in a
 * copy of the guest, or else repaired. They are valid while the checkpoint is held.
 */
export function cleanDisks(
  engine: DiskEngine,
  checkpoint: Checkpoint,
  signal?: AbortSignal,
): Promise<readonly LayerStack[]> {
  const cleaning = cleaningOf(checkpoint);
  return cleaning.queue.runAbortable(signal, async (turn) => {
    if (cleaning.repaired) return cleaning.repaired;
    const why = await tryFlush(engine, checkpoint, turn);
    const clean = knownClean(checkpoint);
    if (clean) return clean;
    await using made = new Cleanup();
    cleaning.repaired = await repairDisks(engine, checkpoint, made, turn);
    checkpoint.extras.use(made.move());
    const message =
      `The disks of ${checkpoint.metadata.id} were repaired, because they could not be flushed: ${why}. ` +
      "Files that the guest changed in its last 35 seconds, and did not sync, may be missing, " +
      "outdated or damaged. Files whose folder was lost are in /lost+found";
    engine.host.warn(new AgentEnvError("corrupt", message));
    return cleaning.repaired;
  });
}

/**
 * For the cache key of what is built from a snapshot's disks. Another host may flush them later,
 * and a build from the repaired ones must not be found then.
 */
export async function diskKey(
  { snapshots, driver }: Pick<Engine, "snapshots" | "driver">,
  id: string,
): Promise<string> {
  const { metadata, isTemplate } = await snapshots.info(id);
  if (isTemplate || !whyIncompatible(metadata.vmm, driver.identity)) return id;
  return (await snapshots.record(id)).manifest.cleanDisks ? id : `${id} repaired`;
}

/** After `cleanDisks`: whether its result comes from a repair, be it one before this was stored. */
export function wasRepaired(checkpoint: Checkpoint): boolean {
  return Boolean(checkpoint.metadata.repaired ?? cleaningOf(checkpoint).repaired);
}

/** For `.catch`, on what reads a checkpoint's clean disks. A crash of the host's may have damaged them. */
export function blameHostCrash(checkpoint: Checkpoint): (cause: unknown) => never {
  return (cause) => {
    const { crash } = checkpoint.metadata;
    const isGuests = cause instanceof AgentEnvError && cause.fault === "guest";
    if (!isGuests || crash?.fault !== "host" || !wasRepaired(checkpoint)) throw cause;
    const { code, result } = cause;
    const message = `${cause.message}. The disk was repaired after a crash: ${crash.message}`;
    throw new AgentEnvError(code, message, { cause, result, fault: "host", retryable: false });
  };
}

/** The root of `cleanDisks`. The caller disposes of it. */
export async function cleanRootDisk(
  engine: DiskEngine,
  checkpoint: Checkpoint,
  signal?: AbortSignal,
): Promise<LayerStack> {
  const [root] = await cleanDisks(engine, checkpoint, signal);
  if (!root) throw new Error("A checkpoint has no root disk");
  return root.retain();
}
