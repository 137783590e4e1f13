import { Cleanup } from "../src/common/cleanup.js";
import { Sandbox, unwrap } from "../src/index.js";
import { installPages, sh } from "../test/support/guest-tools.js";
import { openRig } from "../test/support/rig.js";
import { warmHostMemory } from "./host-memory.js";
import type { Report } from "./report.js";

/** A runtime, and a snapshot of a 4 GiB guest that has the `pages` tool. */
export async function openPrepared(report: Report) {
  await using parts = new Cleanup();
  const rig = parts.use(await openRig({ machine: { memoryMiB: 4096, diskMiB: 4096 } }));
  report.on(rig.runtime.info);
  await using first = await rig.create();
  await installPages(first);
  const snapshot = await unwrap(first.snapshot());
  const kept = parts.move();
  return {
    ...rig,
    snapshot,
    /** A fresh sandbox that has written this much incompressible memory, ready to be captured. */
    async source(dirtyMiB: number): Promise<Sandbox> {
      await rig.runtime.engine.host.idle();
      const sandbox = await unwrap(Sandbox.create(snapshot));
      await sh(sandbox, dirtyMiB > 0 ? `pages fill /ram/data ${dirtyMiB} 1` : "true");
      await warmHostMemory();
      return sandbox;
    },
    [Symbol.asyncDispose]: () => kept[Symbol.asyncDispose](),
  };
}

export type Prepared = Awaited<ReturnType<typeof openPrepared>>;
