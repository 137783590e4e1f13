import type { TakeOptions } from "../store/remote/pushed-sandboxes.js";
import type { Engine } from "./engine.js";

/** Kills a sandbox that is this runtime's, or paused. */
export async function killById(engine: Engine, id: string, o?: TakeOptions): Promise<void> {
  const own = engine.claimed.get(id);
  if (own) return own.kill();
  await engine.lifecycle.track("kill", { sandboxId: id }, async () => {
    await engine.records.removePaused(id, o);
    await engine.layers.sweeper.sweep();
  });
}
