/** Turns a step into a change to a disk, whose key covers all that the step reads. */
import { once } from "../../common/async.js";
import { AgentEnvError, toAgentEnvError } from "../../common/errors.js";
import type { NetworkPolicy } from "../../network/policy.js";
import type { Build } from "../disk/build.js";
import { keyOf, type Change, type Recipe } from "../disk/recipe.js";
import type { Workshop } from "../disk/workshop.js";
import { changed } from "./context.js";
import { copyItems, makeFolders } from "./copy.js";
import { download, type Download } from "./download.js";
import type { FileSource } from "./file-source.js";
import { guestFiles, statOrNone } from "./guest-files.js";
import { Fingerprint, itemsOf } from "./items.js";
import { resolveOwner } from "./owner.js";
import { runCommand } from "./run.js";
import type { CopyStep, Origin, RunStep, Step, StepMount } from "./step.js";

export interface StepOptions {
  network: NetworkPolicy;
  proxies?: Record<string, string>;
  onOutput?: ((text: string) => void) | undefined;
  /** What a step reads: files of the host, or another disk. */
  resolve(origin: Origin): Promise<FileSource | { name: string; recipe: Recipe }>;
}

interface Work {
  /** Stands for what it reads. */
  inputs: unknown;
  needs: Recipe[];
  apply(this: void, workshop: Workshop): Promise<void>;
}

/** What is the build's own doing becomes `build_failed`. Faults of the host keep their code. */
export function failedAt(label: string, thrown: unknown): AgentEnvError {
  const error = toAgentEnvError(thrown);
  const keeps =
    error.code === "aborted" ||
    (error.fault === "host" && error.code !== "corrupt" && error.code !== "permission_denied");
  if (error.message.startsWith(label)) return error;
  const hint = error.code === "no_space" && error.fault === "guest" ? "; raise diskMiB" : "";
  const message = `${label}: ${error.message}${hint}`;
  const { code, fault, retryable } = error;
  if (keeps) return new AgentEnvError(code, message, { cause: error, fault, retryable });
  return new AgentEnvError("build_failed", message, { cause: error });
}

export async function changeFor(
  build: Build,
  below: Recipe,
  step: Step,
  o: StepOptions,
): Promise<Change> {
  const { label, ...what } = step;
  const fail = (thrown: unknown): never => {
    throw failedAt(label, thrown);
  };
  const { inputs, needs, apply } = await workFor(build, below.size, step, o).catch(fail);
  const report = (phase: string): void =>
    build.progress({ phase, item: label, doneBytes: 0, totalBytes: null });
  // A stage is named by its content, so that adding another before it changes no key.
  const settings = JSON.stringify(what, (name, value: unknown) =>
    name === "from" && typeof value === "object" ? undefined : value,
  );
  return {
    key: keyOf(below.key, settings, inputs),
    size: below.size,
    below,
    needs,
    apply(workshop) {
      report("step");
      return apply(workshop).catch(fail);
    },
  };
}

async function workFor(build: Build, size: number, step: Step, o: StepOptions): Promise<Work> {
  if (step.kind === "copy") return copyWork(build, size, step, o);
  if (step.kind === "run") return runWork(build, size, step, o);
  const apply: Work["apply"] = async ({ guest }) => {
    if ((await statOrNone(guest, step.path))?.type === "directory") return;
    await makeFolders(guest, step.path, await resolveOwner(guest, step.user));
  };
  return { inputs: null, needs: [], apply };
}

async function copyWork(
  build: Build,
  maxBytes: number,
  step: CopyStep,
  o: StepOptions,
): Promise<Work> {
  const { signal } = build;
  const origin = await o.resolve(step.from);
  const downloads = new Map<object, Promise<Download>>();
  const fetch = (source: { url: string; checksum?: string }): Promise<Download> => {
    if (o.network === "off" || o.network.allowOut || o.network.denyOut) {
      const why = "the host fetches it, past the network policy; download it in a RUN step";
      throw new AgentEnvError("invalid_argument", `ADD of a URL is not supported here: ${why}`);
    }
    downloads.set(source, downloads.get(source) ?? download(build, source, maxBytes));
    return downloads.get(source) as Promise<Download>;
  };
  const disk = "recipe" in origin ? origin.recipe : undefined;
  const files =
    "recipe" in origin
      ? guestFiles(origin.name, async () => (await build.reader(origin.recipe)).guest, signal)
      : origin;
  const items = once(() => itemsOf(step, { files, fetch }));
  // A disk's key, or a checksum, stands for the content without a look at it.
  const pinned = disk ?? step.sources.every((source) => "url" in source && source.checksum);
  const expected = pinned ? undefined : await Fingerprint.of(await items(), signal);
  return {
    inputs: disk?.key ?? expected,
    needs: disk ? [disk] : [],
    async apply({ guest }) {
      const copied = await copyItems(guest, step, await items(), { maxBytes, signal });
      if (expected && copied !== expected) throw changed("A file");
    },
  };
}

async function runWork(
  build: Build,
  size: number,
  step: RunStep & Step,
  o: StepOptions,
): Promise<Work> {
  const binds = new Map<StepMount, Work>();
  for (const mount of step.mounts) {
    if (!mount.bind) continue;
    const sources = [{ pattern: mount.bind.source, unpack: false }];
    const fixed = { kind: "copy", intoFolder: false, parents: false } as const;
    const copy = { ...fixed, from: mount.bind.from, sources, target: mount.target, exclude: [] };
    binds.set(mount, await copyWork(build, size, copy, o));
  }
  const network = step.network ? o.network : "off";
  return {
    inputs: [network, [...binds.values()].map(({ inputs }) => inputs)],
    needs: [...binds.values()].flatMap(({ needs }) => needs),
    async apply(workshop) {
      await workshop.furnish();
      await workshop.setNetwork(network);
      await runCommand(workshop.guest, step, {
        label: step.label,
        proxies: o.proxies ?? {},
        onOutput: o.onOutput,
        bind: async (mount) => binds.get(mount)?.apply(workshop),
        signal: build.signal,
      });
    },
  };
}
