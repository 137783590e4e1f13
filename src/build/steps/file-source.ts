import { posix } from "node:path";
import type { TreeEntry } from "../../guest/tree.js";
import { Glob } from "../glob.js";

/** What a copy reads: the build context, or the root of another stage. Paths start at its root. */
export interface FileSource {
  /** Such as "the build context /src". */
  readonly name: string;
  /** The names in a folder, sorted. Empty if it is no folder. */
  list(folder: string): Promise<string[]>;
  /**
   * A file or tree, parents first, or undefined if there is none. A symlink at `path` itself is
   * followed. The first entry has the empty path.
   */
  read(path: string): Promise<AsyncIterable<TreeEntry> | undefined>;
}

const MAX_DEPTH = 256;

/** The paths that `pattern` may stand for. Not all of them need exist. */
export async function candidates(
  source: FileSource,
  pattern: string,
  deep = false,
): Promise<string[]> {
  let paths = ["/"];
  for (const part of posix.resolve("/", pattern).split("/").slice(1)) {
    const glob = Glob.isPattern(part) ? new Glob(part) : undefined;
    const next: string[] = [];
    for (const folder of paths) {
      if (deep && part === "**") await addBelow(source, folder, next, 0);
      else {
        const names = glob ? await source.list(folder) : [part];
        // A name such as `[id].tsx` also stands for itself.
        const fits = (name: string): boolean => name === part || !!glob?.matches(name);
        for (const name of names.filter(fits)) next.push(posix.join(folder, name));
      }
    }
    paths = [...new Set(next)];
  }
  return paths;
}

async function addBelow(
  source: FileSource,
  folder: string,
  paths: string[],
  depth: number,
): Promise<void> {
  paths.push(folder);
  if (depth === MAX_DEPTH) return;
  for (const name of await source.list(folder)) {
    await addBelow(source, posix.join(folder, name), paths, depth + 1);
  }
}
