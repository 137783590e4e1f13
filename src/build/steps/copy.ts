import { posix } from "node:path";
import { joinBytes } from "../../guest/files/host-paths.js";
import type { Guest } from "../../guest/guest.js";
import { applyTree, type TreeEntry } from "../../guest/tree.js";
import { tarEntries } from "../layer/entries.js";
import { asBuffers } from "../oci/digest.js";
import { inflate, isArchive } from "./archive.js";
import { parseChmod } from "./chmod.js";
import { statOrNone } from "./guest-files.js";
import { Fingerprint, type Item } from "./items.js";
import { resolveOwner, type Owner } from "./owner.js";
import type { CopyStep } from "./step.js";

const ROOT: Owner = { uid: 0, gid: 0 };
const NOTHING = Buffer.alloc(0);

/** Entries for `path` and each folder above it. In a merge, those that exist stay as they are. */
function foldersTo(path: string, owner: Owner, mode = 0o755): TreeEntry[] {
  const parts = path.split("/").filter(Boolean);
  const mtimeNs = BigInt(Date.now()) * 1_000_000n;
  return parts.map((_, index) => ({
    type: "directory",
    path: Buffer.from(parts.slice(0, index + 1).join("/")),
    mode: index === parts.length - 1 ? mode : 0o755,
    ...owner,
    mtimeNs,
    xattrs: [],
  }));
}

export function makeFolders(
  guest: Guest,
  path: string,
  owner = ROOT,
  mode?: number,
): Promise<void> {
  return applyTree(guest, "/", foldersTo(path, owner, mode), { merge: true });
}

async function holdsArchive(item: Item): Promise<boolean> {
  for await (const entry of item.unpack ? item.entries() : []) {
    return entry.type === "file" && (await isArchive(asBuffers(entry.body), item.name));
  }
  return false;
}

/** Writes `items` by Docker's rules, and gives the fingerprint of what it read. */
export async function copyItems(
  guest: Guest,
  step: CopyStep,
  items: Item[],
  { maxBytes, signal }: { maxBytes: number; signal: AbortSignal },
): Promise<string> {
  const owner = step.chown === undefined ? undefined : await resolveOwner(guest, step.chown);
  const chmod = step.chmod === undefined ? undefined : parseChmod(step.chmod);
  const existed = (await statOrNone(guest, step.target))?.type === "directory";
  const intoFolder = step.intoFolder || step.parents || existed || items.length > 1;
  const fingerprint = new Fingerprint();
  const restyled: TreeEntry[] = [];

  function placed(entry: TreeEntry, top: Buffer): TreeEntry {
    const path = joinBytes(top, entry.path);
    if (entry.type === "hardlink") return { ...entry, path, target: joinBytes(top, entry.target) };
    if (!("mode" in entry)) return entry;
    const mode = chmod?.(entry.mode, entry.type === "directory") ?? entry.mode;
    const result = { ...entry, ...owner, path, mode };
    const inside = entry.type === "directory" && entry.path.length > 0;
    if (existed && inside && (owner ?? chmod)) restyled.push(result);
    return result;
  }

  async function* entries(): AsyncGenerator<TreeEntry> {
    for (const item of items) {
      const archive = await holdsArchive(item);
      let top: Buffer | undefined;
      for await (const entry of fingerprint.watch(item)) {
        if (!top) {
          // A folder gives its content, and an archive its members, with no name of their own.
          const named = step.parents || (intoFolder && !archive && entry.type !== "directory");
          const path = posix.join(step.target, named ? item.name : "");
          yield* foldersTo(archive ? path : posix.dirname(path), owner ?? ROOT);
          top = Buffer.from(path);
        }
        if (!archive || entry.type !== "file") {
          yield placed(entry, top);
          continue;
        }
        const options = { what: item.name, maxBytes, whiteouts: false };
        for await (const member of tarEntries(inflate(asBuffers(entry.body), item.name), options)) {
          yield placed(member, top);
        }
      }
    }
  }

  await applyTree(guest, "/", entries(), { merge: true, signal });
  // A merge spares the folders that were there, and --chown and --chmod are meant for them too.
  for (const folder of restyled) {
    const at = folder.path.toString();
    if (!folder.path.equals(Buffer.from(at))) continue;
    await applyTree(guest, at, [{ ...folder, path: NOTHING }], { signal });
  }
  return fingerprint.digest();
}
