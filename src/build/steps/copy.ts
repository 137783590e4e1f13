/** The rules of COPY and ADD. They follow BuildKit's, in fsutil/copy and solver/llbsolver/file. */
import { posix } from "node:path";
import { joinBytes } from "../../common/host-paths.js";
import { asBuffers } from "../../common/streams.js";
import type { Guest } from "../../guest/guest.js";
import { applyTree, type TreeEntry } from "../../guest/tree.js";
import { tarEntries } from "../../image/tar/entries.js";
import { inflate, isArchive } from "./archive.js";
import { octalMode, parseChmod } from "./chmod.js";
import type { Fingerprint } from "./fingerprint.js";
import { makeFolders, resolveInGuest } from "./folders.js";
import { statIfExists } from "./guest-files.js";
import { firstOf, type CopyItem } from "./items.js";
import { resolveOwner, type Owner } from "./owner.js";
import type { CopyStep } from "./step.js";

export interface CopyOptions {
  /** Is shown all that the copy reads. */
  fingerprint: Fingerprint;
  /** The most that an archive may unpack to. */
  maxBytes: number;
  signal: AbortSignal;
}

interface Copy extends CopyOptions {
  guest: Guest;
  /** The folder that is written to, with no symlink in its path. */
  folder: string;
  owner: Owner | undefined;
}

async function holdsArchive(item: CopyItem): Promise<boolean> {
  for await (const entry of item.unpack ? item.entries() : []) {
    return entry.type === "file" && (await isArchive(asBuffers(entry.body), item.name));
  }
  return false;
}

export async function copyItems(
  guest: Guest,
  step: CopyStep,
  items: CopyItem[],
  options: CopyOptions,
): Promise<void> {
  const owner = step.chown === undefined ? undefined : await resolveOwner(guest, step.chown);
  const [first] = items;
  if (!first && !step.parents) return;
  const archives = new Set<CopyItem>();
  for (const item of items) if (await holdsArchive(item)) archives.add(item);

  const { path, nearest, missing } = await resolveInGuest(guest, step.target);
  const givesFolder = (await firstOf(first?.entries()))?.type === "directory";
  const intoFolder =
    step.intoFolder ||
    step.parents ||
    items.length > 1 ||
    archives.size > 0 ||
    (missing.length === 0 && nearest.type === "directory") ||
    givesFolder;
  const folder = intoFolder ? path : posix.dirname(path);
  // New folders never get the mode of a source. BuildKit gives them all an octal --chmod, even one
  // that nobody can enter. The builder's chmod is only for what is copied.
  const byBuilder = step.sources.some((source) => "wholeAs" in source);
  const takesChmod = byBuilder ? givesFolder : !(first && archives.has(first));
  const mode = (takesChmod ? octalMode(step.chmod ?? "") : undefined) ?? 0o755;
  if (byBuilder) await makeFolders(guest, posix.dirname(folder), owner);
  await makeFolders(guest, folder, owner, mode & 0o777);

  const copy = { ...options, guest, folder, owner };
  const fileName = intoFolder ? undefined : posix.basename(path);
  let plain: CopyItem[] = [];
  for (const item of items) {
    if (archives.has(item)) {
      await writeItems(copy, step, plain);
      await unpack(copy, item);
      plain = [];
    } else plain.push(item);
  }
  await writeItems(copy, step, plain, fileName);
}

/** `fileName` replaces the name of an item that is a single file. */
async function writeItems(
  { guest, folder, owner, fingerprint, signal }: Copy,
  step: CopyStep,
  items: CopyItem[],
  fileName?: string,
): Promise<void> {
  if (items.length === 0) return;
  const chmod = step.chmod === undefined ? undefined : parseChmod(step.chmod);
  const destination = await statIfExists(guest, folder);

  function placed(entry: TreeEntry, top: Buffer): TreeEntry {
    const path = joinBytes(top, entry.path);
    if (entry.type === "hardlink") return { ...entry, path, target: joinBytes(top, entry.target) };
    if (!("mode" in entry)) return entry;
    // The destination takes the time of a source folder, and nothing else.
    if (path.length === 0 && destination) {
      const { mode, uid, gid } = destination;
      return { ...entry, mode, uid, gid, xattrs: [] };
    }
    const mode = chmod?.(entry.mode, entry.type === "directory") ?? entry.mode;
    return { ...entry, ...owner, path, mode };
  }

  // Of a folder that --parents finds in place, only the mode changes, and not by --chmod.
  const parents = new Map<string, TreeEntry>();
  for (const parent of items.flatMap((item) => item.parents)) {
    const name = parent.path.toString();
    if (parents.has(name)) continue;
    const found = await statIfExists(guest, posix.join(folder, name));
    const kept = found && { ...parent, uid: found.uid, gid: found.gid, xattrs: [] };
    parents.set(name, kept ?? placed(parent, Buffer.alloc(0)));
  }

  /** Gives each folder once. */
  function* parentsOf(item: CopyItem): Generator<TreeEntry> {
    for (const name of item.parents.map(({ path }) => path.toString())) {
      const parent = parents.get(name);
      if (parent) yield parent;
      parents.delete(name);
    }
    parents.delete(item.name);
  }

  async function* entries(): AsyncGenerator<TreeEntry> {
    for (const item of items) {
      let top: Buffer | undefined;
      for await (const entry of fingerprint.watch(item)) {
        if (!top) {
          yield* parentsOf(item);
          // A folder gives its content, with no name of its own.
          const named = step.parents || entry.type !== "directory";
          top = Buffer.from(named ? (fileName ?? item.name) : "");
        }
        yield placed(entry, top);
      }
    }
  }

  await applyTree(guest, folder, entries(), { merge: step.keepFolders ?? "overwrite", signal });
}

/** Members replace whatever is in their place. --chmod does not apply, nor does the member "./". */
async function unpack(copy: Copy, item: CopyItem): Promise<void> {
  const { guest, folder, owner, fingerprint, maxBytes, signal } = copy;
  const options = { what: item.name, maxBytes, whiteouts: false };
  async function* members(): AsyncGenerator<TreeEntry> {
    for await (const entry of fingerprint.watch(item)) {
      if (entry.type !== "file") continue;
      for await (const member of tarEntries(inflate(asBuffers(entry.body), item.name), options)) {
        if (member.path.length > 0) yield { ...member, ...owner };
      }
    }
  }
  await applyTree(guest, folder, members(), { signal });
}
