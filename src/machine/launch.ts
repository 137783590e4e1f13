/** Makes a guest ready for its sandbox, after a restore of its memory or by a boot of its disks. */
import { abortable } from "../common/abort.js";
import { Cleanup } from "../common/cleanup.js";
import { ROOT_DEFAULTS, type Guest } from "../guest/guest.js";
import { mainServiceOf } from "../guest/stack.js";
import type { Checkpoint } from "../store/checkpoint.js";
import type { GuestContext } from "../store/format/manifest.js";
import { bootError, bootFromDisks, type Resize, type StartedGuest } from "./disk/boot.js";
import { blameHostCrash } from "./disk/clean-disks.js";
import type { DiskEngine } from "./disk/clean-guest.js";
import { mountDrives } from "./disk/drives.js";
import type { GuestSessionOptions } from "./guest-session.js";
import { startPendingServices, startServices } from "./services/start.js";

export interface LaunchOptions {
  /** Boots at this size, even if the checkpoint has memory. */
  reboot?: Resize;
  /** The guest runs only when this resolves. */
  runAfter?: Promise<void>;
  signal?: AbortSignal;
}

/** What a restored guest still lacks: drives that are new, and services that start with each sandbox. */
export async function finishRestore(
  guest: Guest,
  { metadata, mountedDriveCount }: Checkpoint,
  { env }: GuestContext,
  signal?: AbortSignal,
): Promise<void> {
  await mountDrives(guest, metadata, mountedDriveCount, signal);
  await startPendingServices(guest, metadata, env, signal);
}

/** As they first started: those of the template's build saw nothing of the sandbox's variables. */
function restartServices(guest: Guest, context: GuestContext, signal?: AbortSignal): Promise<void> {
  if (context.startup?.when === "create") return startServices(guest, context, { signal });
  const plain = guest.withDefaults({ ...ROOT_DEFAULTS, ...mainServiceOf(context.startup?.stack) });
  return startServices(plain, { ...context, env: {} }, { signal });
}

/** Its drives are mounted and its services are ready. The caller disposes of the guest. */
export async function bootSandbox(
  engine: DiskEngine,
  checkpoint: Checkpoint,
  {
    id,
    defaults,
    network,
    limits,
    reboot: size,
    runAfter,
    signal,
  }: GuestSessionOptions & LaunchOptions,
  context: GuestContext,
): Promise<StartedGuest> {
  if (runAfter) await abortable(runAfter, signal);
  await using undo = new Cleanup();
  const booted = await bootFromDisks(engine, checkpoint, { id, network, limits, size, signal });
  const { guest } = undo.use(booted.session);
  guest.defaults = defaults;
  booted.session.setBaseline(checkpoint.baseline);
  await restartServices(guest, context, signal).catch((thrown: unknown) => {
    blameHostCrash(checkpoint)(bootError(id, thrown));
  });
  undo.move();
  return booted;
}
