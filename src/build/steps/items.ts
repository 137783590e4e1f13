/** What a copy's sources come to: the files and trees that it will write. */
import { createHash, type Hash } from "node:crypto";
import { posix } from "node:path";
import { Readable } from "node:stream";
import { throwIfAborted } from "../../common/abort.js";
import { AgentEnvError } from "../../common/errors.js";
import type { TreeEntry } from "../../guest/tree.js";
import { Glob } from "../glob.js";
import type { Bytes } from "../oci/digest.js";
import { readFileBytes } from "../oci/folder.js";
import type { Download } from "./download.js";
import { candidates, type FileSource } from "./file-source.js";
import { IgnoreRules } from "./ignore.js";
import type { CopySource, CopyStep } from "./step.js";

export interface Item {
  /** Its name in a folder or, for a copy that keeps parents, its path there. */
  name: string;
  unpack: boolean;
  /** Reads it afresh. The first entry is the item itself, with the empty path. */
  entries(): AsyncIterable<TreeEntry>;
}

export interface Inputs {
  files: FileSource;
  fetch(this: void, source: Extract<CopySource, { url: string }>): Promise<Download>;
}

function oneFile(
  name: string,
  mode: number,
  size: number,
  body: () => Bytes,
  unpack = false,
): Item {
  const base = { path: Buffer.alloc(0), mode, uid: 0, gid: 0, xattrs: [] };
  const mtimeNs = BigInt(Date.now()) * 1_000_000n;
  // eslint-disable-next-line @typescript-eslint/require-await -- an item's entries are a stream
  async function* entries(): AsyncGenerator<TreeEntry> {
    yield { ...base, mtimeNs, type: "file", size, body: body() };
  }
  return { name, unpack, entries };
}

async function* entriesLess(
  excluded: IgnoreRules,
  files: FileSource,
  path: string,
  name: string,
): AsyncGenerator<TreeEntry> {
  /** By the name of a file that is left out, the first of its hard links that is not. */
  const heirs = new Map<string, Buffer>();
  for await (const entry of (await files.read(path)) ?? []) {
    const own = entry.path.length === 0 && entry.type !== "directory";
    if (excluded.ignores(own ? posix.basename(name) : entry.path.toString())) continue;
    if (entry.type !== "hardlink" || !excluded.ignores(entry.target.toString())) {
      yield entry;
      continue;
    }
    const original = posix.join(path, entry.target.toString());
    const heir = heirs.get(original);
    if (heir) {
      yield { ...entry, target: heir };
      continue;
    }
    heirs.set(original, entry.path);
    for await (const file of (await files.read(original)) ?? [])
      yield { ...file, path: entry.path };
  }
}

export async function itemsOf(step: CopyStep, { files, fetch }: Inputs): Promise<Item[]> {
  const excluded = new IgnoreRules(step.exclude, "--exclude");
  const items: Item[] = [];
  const add = async (path: string, name: string, unpack: boolean): Promise<boolean> => {
    if (!(await files.read(path))) return false;
    const entries: Item["entries"] = () => entriesLess(excluded, files, path, name);
    return items.push({ name, unpack, entries }) > 0;
  };
  for (const source of step.sources) {
    if ("text" in source) {
      const bytes = Buffer.from(source.text);
      items.push(oneFile(source.name, 0o644, bytes.length, () => Readable.from([bytes])));
    } else if ("url" in source) {
      const { name, path, size } = await fetch(source);
      items.push(oneFile(name, 0o600, size, () => readFileBytes(path), source.unpack));
    } else if ("wholeAs" in source) await add("/", source.wholeAs, false);
    else {
      const { pattern, unpack } = source;
      // With --parents, only what follows a "/./" is kept.
      const pivot = posix.resolve("/", /^(.*?)\/\.\//s.exec(pattern)?.[1] ?? "");
      const dropped = pivot === "/" ? 1 : pivot.split("/").length;
      let found = false;
      for (const path of await candidates(files, pattern, step.parents)) {
        const name = step.parents ? path.split("/").slice(dropped).join("/") : posix.basename(path);
        found = (await add(path, name, unpack)) || found;
      }
      // As in Docker, a wildcard may match nothing.
      if (!found && !Glob.isPattern(pattern)) {
        throw new AgentEnvError("not_found", `${JSON.stringify(pattern)} is not in ${files.name}`);
      }
    }
  }
  return items;
}

/** Hashes all that a copy takes from its items, which leaves out their times. */
export class Fingerprint {
  readonly #hash: Hash = createHash("sha256");

  static async of(items: Item[], signal: AbortSignal): Promise<string> {
    const fingerprint = new Fingerprint();
    for (const item of items) {
      for await (const entry of fingerprint.watch(item)) {
        throwIfAborted(signal);
        for await (const _ of entry.type === "file" ? entry.body : []) throwIfAborted(signal);
      }
    }
    return fingerprint.digest();
  }

  /** Passes the entries on. Each file's body must be read to its end. */
  async *watch(item: Item): AsyncGenerator<TreeEntry> {
    const hash = this.#hash.update(JSON.stringify(item.name));
    for await (const entry of item.entries()) {
      const facts = { mode: 0, size: 0, target: Buffer.alloc(0), ...entry };
      const { type, path, mode, size, target } = facts;
      hash.update(JSON.stringify([type, path.toString("hex"), mode, size, target.toString("hex")]));
      yield entry.type === "file" ? { ...entry, body: this.#hashed(entry.body) } : entry;
    }
  }

  digest(): string {
    return this.#hash.digest("hex");
  }

  async *#hashed(body: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
    for await (const chunk of body) {
      this.#hash.update(chunk);
      yield chunk;
    }
  }
}
