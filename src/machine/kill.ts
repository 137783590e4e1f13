import type { TakeOptions } from "../store/remote/pushed-sandboxes.js";
import type { ClaimedSandbox, Engine } from "./engine.js";

/** By runtime and id: the sandboxes that are being pushed. They are paused, and so unclaimed. */
const pushing = new WeakMap<object, Map<string, ClaimedSandbox>>();

/** Until the result is disposed, a kill by id goes to `sandbox`, which can interrupt its own push. */
export function registerPush(engine: object, id: string, sandbox: ClaimedSandbox): Disposable {
  const sandboxes = pushing.get(engine) ?? new Map<string, ClaimedSandbox>();
  pushing.set(engine, sandboxes.set(id, sandbox));
  return { [Symbol.dispose]: () => void sandboxes.delete(id) };
}

/** Kills a sandbox that is this runtime's, or paused. */
export async function killById(
  engine: Pick<Engine, "claimed" | "lifecycle" | "records" | "layers">,
  id: string,
  o?: TakeOptions,
): Promise<void> {
  const own = engine.claimed.get(id) ?? pushing.get(engine)?.get(id);
  if (own) return own.kill();
  await engine.lifecycle.track("kill", { sandboxId: id }, async () => {
    await engine.records.removePaused(id, o);
    await engine.layers.sweeper.afterRelease();
  });
}
