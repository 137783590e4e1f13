/**
 * Lists the files that differ between two root disks. The host knows which blocks differ, the
 * template's index turns those into files, and a clean guest's kernel compares these files.
 */
import { posix } from "node:path";
import { abortable } from "../../common/abort.js";
import { Cleanup } from "../../common/cleanup.js";
import { AgentEnvError } from "../../common/errors.js";
import {
  isLinkOnTheWay,
  readChanges,
  tooManyChanges,
  type Change,
} from "../../guest/disk-changes.js";
import type { Checkpoint } from "../../store/checkpoint.js";
import { LayerStack } from "../../volume/layer-stack.js";
import { cleanRootDisk } from "../disk/clean-disks.js";
import type { DiskEngine } from "../disk/clean-guest.js";
import type { Engine } from "../engine.js";
import { layersOfDisk, rangesOf, templateOf, unsharedLayers } from "./changed-ranges.js";
import type { DiskLayers } from "./changed-ranges.js";
import { openIndex } from "./disk-index.js";
import { startReader, withReadTimeout } from "./disk-reader.js";

export interface ChangesRequest {
  /** A snapshot's or a template's name or id. Without it, the template under the disk is used. */
  since?: string | undefined;
  under?: string | undefined;
  signal: AbortSignal;
}

type ChangesEngine = DiskEngine & Pick<Engine, "snapshots">;

export async function listChanges(
  engine: ChangesEngine,
  checkpoint: Checkpoint,
  request: ChangesRequest,
): Promise<Change[]> {
  return compareDisks(engine, checkpoint, request).catch(async (cause: unknown) => {
    if (!request.since || !isLinkOnTheWay(cause)) throw cause;
    if ((await engine.snapshots.info(request.since, request.signal)).isTemplate) throw cause;
    // This fails if the template has the link too. Otherwise the guest made it.
    await compareDisks(engine, checkpoint, { ...request, since: undefined });
    throw new AgentEnvError(cause.code, cause.message, { cause, fault: "guest" });
  });
}

async function compareDisks(
  engine: ChangesEngine,
  checkpoint: Checkpoint,
  { since, under = "/", signal }: ChangesRequest,
): Promise<Change[]> {
  const { shape, context } = checkpoint.metadata;
  await using resources = new Cleanup();
  const open = async (from: Checkpoint): Promise<DiskLayers & { stack: LayerStack }> => {
    const stack = resources.use(await cleanRootDisk(engine, from, signal));
    const disk = await abortable(layersOfDisk(engine, stack), signal);
    return { ...disk, stack };
  };
  const earlier = since && resources.use(await engine.snapshots.open(since, signal));
  const newer = await open(checkpoint);
  const older = earlier ? await open(earlier) : templateOf(newer);
  const template = templateOf(older);

  const index = resources.use(await openIndex(engine, template, shape, signal));
  const comparison = {
    changed: await rangesOf(engine, unsharedLayers(older, newer)),
    sinceIndex: await rangesOf(engine, [
      ...unsharedLayers(template, older),
      ...unsharedLayers(template, newer),
    ]),
    under: posix.resolve("/", context.image.cwd, under),
  };
  const olderStack = resources.use(await LayerStack.of(engine.home, older.layers));
  const drives = [olderStack, index].map((stack) => ({ stack, writable: false }));
  await using reader = await startReader(engine, shape, { root: newer.stack, drives }, signal);
  const listing = readChanges(reader.guest, comparison, signal);
  return await withReadTimeout(reader, listing, tooManyChanges);
}
