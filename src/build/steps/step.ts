import { posix } from "node:path";

/** Where a step reads files: the build context, an earlier stage by its index, or an image. */
export type Origin = { context: true } | { stage: number } | { image: string };

/** A path that shows something else while one command runs. */
export interface StepMount {
  target: string;
  /** What it shows. Without this it is an empty folder. */
  bind?: { from: Origin; source: string };
  mode: number;
  uid: number;
  gid: number;
  readOnly?: true;
}

export interface RunStep {
  kind: "run";
  argv: string[];
  /** A program, with its `#!` line, that runs in place of `argv`. */
  script?: string;
  env: Record<string, string>;
  user: string;
  cwd: string;
  /** False for `RUN --network=none`. */
  network: boolean;
  mounts: StepMount[];
  timeoutMs?: number;
}

export interface CopyStep {
  kind: "copy";
  from: Origin;
  sources: CopySource[];
  /** Absolute. */
  target: string;
  /** Whether `target` is a folder even if there is none yet. */
  intoFolder: boolean;
  /** `user[:group]`, by name or number. */
  chown?: string;
  /** Octal, or symbolic as chmod takes it. */
  chmod?: string;
  exclude: string[];
  /** Whether each source keeps the folders above it. */
  parents: boolean;
  /** Whether folders that exist below `target` keep their owner and mode. */
  keepFolders?: true;
}

export type CopySource =
  /** `unpack`: a tar archive gives its members, as with ADD. */
  | { pattern: string; unpack: boolean }
  /** All of the origin, which may be a single file. */
  | { wholeAs: string }
  /** One file or folder, whose name is no pattern. */
  | { path: string }
  | { url: string; checksum?: string; unpack: boolean }
  | { name: string; text: string };

export interface FolderStep {
  kind: "folder";
  path: string;
  /** Who owns the folders that have to be made. */
  user: string;
}

/** One change to a disk. All but its label is part of its cache key. */
export type Step = (RunStep | CopyStep | FolderStep) & {
  /** Names it in errors and progress, as in "Dockerfile line 7 (RUN make)". */
  label: string;
  /** The caller's own text for the cache key. */
  cacheKey?: string | undefined;
};

const MAX_SUMMARY_LENGTH = 80;

/** A step's text on one short line, for its label. */
export function summaryOf(text: string): string {
  const line = text.replace(/\s+/g, " ");
  return line.length > MAX_SUMMARY_LENGTH ? `${line.slice(0, MAX_SUMMARY_LENGTH - 1)}…` : line;
}

/** Where a copy goes. A destination that ends in `/`, `.` or `..` is a folder. */
export function destinationOf(
  workdir: string,
  written: string,
): Pick<CopyStep, "target" | "intoFolder"> {
  return { target: posix.resolve(workdir, written), intoFolder: /(?:^|\/)\.{0,2}$/.test(written) };
}
