/** A link that a sandbox made could lead a copy to files that `changes` does not list under its path. */
import { once } from "../../common/async.js";
import { Cleanup } from "../../common/cleanup.js";
import { AgentEnvError } from "../../common/errors.js";
import { resolveLinks } from "../../common/symlinks.js";
import { quoted } from "../../guest/errors.js";
import { linkTarget } from "../../guest/files/links.js";
import type { Guest } from "../../guest/guest.js";
import type { Checkpoint } from "../../store/checkpoint.js";
import { blameHostCrash } from "../disk/clean-disks.js";
import type { DiskEngine } from "../disk/clean-guest.js";
import { openDiskReader, openTemplateReader } from "./disk-reader.js";

/** Throws if `path` is, or leads through, a link that the checkpoint's template does not have. */
async function refuseNewLinks(
  engine: DiskEngine,
  checkpoint: Checkpoint,
  { reader, path, signal }: { reader: Guest; path: string; signal: AbortSignal },
): Promise<void> {
  await using resources = new Cleanup();
  const template = once(
    async () => resources.use(await openTemplateReader(engine, checkpoint, signal)).guest,
  );
  await resolveLinks(reader.resolve(path), async (each) => {
    const target = await linkTarget(reader, each, signal);
    if (target === null || target === (await linkTarget(await template(), each, signal))) {
      return target;
    }
    const why = `${quoted(each)} is a symbolic link to ${quoted(target)}, which the template does not have`;
    const message = `Cannot copy ${quoted(path)}: ${why}. Give the real path`;
    throw new AgentEnvError("invalid_argument", message, { fault: "guest" });
  });
}

/** Runs `read` with a guest that shows the checkpoint's root disk, unless `path` has a new link. */
export async function readRootDisk(
  engine: DiskEngine,
  checkpoint: Checkpoint,
  { path, signal }: { path: string | undefined; signal: AbortSignal },
  read: (guest: Guest, signal: AbortSignal) => Promise<void>,
): Promise<void> {
  await using reader = await openDiskReader(engine, checkpoint, signal);
  if (path) await refuseNewLinks(engine, checkpoint, { reader: reader.guest, path, signal });
  await read(reader.guest, signal).catch(blameHostCrash(checkpoint));
}
