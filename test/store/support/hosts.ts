import { mkdtemp, readdir, rm, stat } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Runtime, unwrap, type AgentEnvError, type RuntimeOptions } from "../../../src/index.js";
import { openObjectStore } from "../../../src/store/objects/open.js";
import type { StoreOptions } from "../../../src/store/objects/options.js";
import { leftovers } from "../../support/rig.js";

/** A runtime on an empty home. Disposing it also deletes the home, as if the host were lost. */
export async function newHost(options: RuntimeOptions) {
  const home = options.home ?? (await mkdtemp(join(tmpdir(), "agentenv-home-")));
  const runtime = await unwrap(Runtime.open({ ...options, home }));
  const warnings: AgentEnvError[] = [];
  runtime.on("warning", (warning) => warnings.push(warning));
  return {
    home,
    runtime,
    warnings,
    async [Symbol.asyncDispose]() {
      await unwrap(runtime.close());
      const left = await leftovers(runtime.engine.host.folder.path, home);
      await rm(home, { recursive: true, force: true });
      const bug = warnings.find((warning) => warning.code === "internal");
      if (bug) throw bug;
      if (left.length > 0) throw new Error(`The runtime left behind: ${left.join(", ")}`);
    },
  };
}

export async function keysIn(store: StoreOptions, prefix: string): Promise<string[]> {
  using objects = await openObjectStore(store);
  return (await objects.list(prefix)).map(({ key }) => key);
}

/** What the files below a folder take on disk. */
export async function diskBytes(folder: string): Promise<number> {
  let bytes = 0;
  for (const name of await readdir(folder, { recursive: true }).catch(() => [])) {
    const status = await stat(join(folder, name)).catch(() => null);
    if (status?.isFile()) bytes += 512 * status.blocks;
  }
  return bytes;
}
