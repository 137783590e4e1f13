/** The calls to a clean guest that reads other guests' disks. See native/guest/changes. */
import { isUtf8 } from "node:buffer";
import { AgentEnvError, errnoOf, hasCode } from "../common/errors.js";
import { MiB } from "../common/units.js";
import { FieldWriter } from "./channel/fields.js";
import { Op } from "./channel/protocol.js";
import { quoted } from "./errors.js";
import { fileTypeOf, type FileInfo } from "./files/entries.js";
import type { Guest } from "./guest.js";
import { GuestJob, runJob } from "./job.js";

/** A path that differs between two disks. */
export interface Change {
  /** Absolute. A byte that is not valid UTF-8 is given as the lone surrogate U+DC00 plus the byte. */
  path: string;
  kind: "added" | "changed" | "deleted";
  /** What the path is now, or what it was if it is deleted. */
  type: FileInfo["type"];
}

export interface Comparison {
  /** Where the two disks may differ: the start and end of each range of bytes, ascending. */
  changed: BigUint64Array;
  /** The same, for where either disk may differ from the one that was indexed. */
  sinceIndex: BigUint64Array;
  /** An absolute path with no `.` or `..` in it. */
  under: string;
}

/** In the order of the agent's numbers. */
const KINDS = ["added", "changed", "deleted"] as const;
/** About a million changes. */
const MAX_LIST_BYTES = 64 * MiB;
const CHANGE_COST = 32;
const ACTION = "list the changes";

/** As Python's surrogateescape, so that two names never become one string. */
function decodePath(bytes: Buffer): string {
  if (isUtf8(bytes)) return bytes.toString();
  let text = "";
  for (let at = 0; at < bytes.length;) {
    const size = [1, 2, 3, 4].find((each) => isUtf8(bytes.subarray(at, at + each)));
    text += size
      ? bytes.toString("utf8", at, at + size)
      : String.fromCharCode(0xdc00 + bytes.readUInt8(at));
    at += size ?? 1;
  }
  return text;
}

export function tooManyChanges(why: string): AgentEnvError {
  const message = `Cannot ${ACTION}: ${why}. Pass "under" to compare one folder`;
  return new AgentEnvError("too_large", message, { fault: "guest" });
}

function unsupportedFeature(action: string): AgentEnvError {
  const message = `Cannot ${action}: a disk uses an ext4 feature that cannot be compared, such as inline_data, ea_inode, casefold, encrypt, verity or bigalloc. Read the files with files.copyFrom instead`;
  return new AgentEnvError("incompatible", message, { fault: "guest" });
}

/** Words for the errnos to which the agent gives a meaning of its own. */
function explain(thrown: unknown, under: string): never {
  switch (
    hasCode(thrown, "invalid_argument", "invalid_state", "too_large") &&
    errnoOf(thrown.cause)
  ) {
    case "EXDEV": {
      const why = `${quoted(under)} is or leads through a symbolic link. Give the real path`;
      throw new AgentEnvError("invalid_argument", `Invalid "under": ${why}`, { cause: thrown });
    }
    case "ENOTSUP":
      throw unsupportedFeature(ACTION);
    case "EFBIG":
      throw tooManyChanges("a folder has over a million entries, or lies over 1,024 levels deep");
    default:
      throw thrown;
  }
}

/** Whether `readChanges` failed because `under` is, or leads through, a link on the older disk. */
export function isLinkOnTheWay(thrown: unknown): thrown is AgentEnvError {
  if (!hasCode(thrown, "invalid_argument") || !(thrown.cause instanceof Error)) return false;
  return errnoOf(thrown.cause.cause) === "EXDEV";
}

/** Indexes the disk in slot 0 onto the empty one in slot 1. */
export function writeIndex(guest: Guest, signal: AbortSignal): Promise<void> {
  const action = "index the template's disk";
  return runJob(guest.channel, Op.writeIndex, new FieldWriter(), { action, signal }).catch(
    (thrown: unknown) => {
      const isUnsupported = hasCode(thrown, "invalid_state") && errnoOf(thrown.cause) === "ENOTSUP";
      throw isUnsupported ? unsupportedFeature(action) : thrown;
    },
  );
}

/** How the root disk differs from the one in slot 0. Slot 1 has an index. None is mounted yet. */
export async function readChanges(
  guest: Guest,
  { changed, sinceIndex, under }: Comparison,
  signal: AbortSignal,
): Promise<Change[]> {
  const request = new FieldWriter();
  for (const { buffer, byteOffset, byteLength } of [changed, sinceIndex]) {
    request.bytes(new Uint8Array(buffer, byteOffset, byteLength));
  }
  for (const name of under.split("/").filter(Boolean)) request.bytes(name);
  using job = new GuestJob(guest.channel, Op.listChanges, request, { action: ACTION, signal });
  const changes: Change[] = [];
  try {
    for (let record, size = 0; (record = await job.next());) {
      const { fields } = record;
      if ((size += CHANGE_COST + fields.left) > MAX_LIST_BYTES) {
        throw tooManyChanges(`the list is over ${MAX_LIST_BYTES / MiB} MiB`);
      }
      const [kind, type] = [fields.oneOf(KINDS), fileTypeOf(fields.u32())];
      changes.push({ path: `/${decodePath(fields.bytes())}`, kind, type });
    }
  } catch (thrown) {
    explain(thrown, under);
  }
  return changes;
}

/** Mounts the root disk as `readChanges` does, for the calls that read files. */
export function mountRootReadOnly(guest: Guest, signal: AbortSignal): Promise<void> {
  const options = { action: "mount the disk", signal };
  return runJob(guest.channel, Op.mountRootReadOnly, new FieldWriter(), options);
}
