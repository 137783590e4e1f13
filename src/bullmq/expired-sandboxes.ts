import { dispose } from "../common/cleanup.js";
import { unwrap, type LifecycleEvent, type Runtime, type Sandbox } from "../index.js";

/**
 * Remembers which sandboxes reached their TTL and were not resumed. With `onExpire: "pause"` such a
 * sandbox outlives its disposal, and no one would ever resume it once its rollout has ended.
 */
export class ExpiredSandboxes implements Disposable {
  /** Their TTL has ended. An earlier call may still report its end before the pause does. */
  readonly #pausing = new Set<string | null>();
  readonly #ids = new Set<string | null>();

  constructor(private readonly runtime: Runtime) {
    runtime.on("lifecycle", this.#note);
  }

  /** Disposes of the sandbox, and kills it if its TTL paused it. One that a callback paused stays. */
  disposerOf(sandbox: Sandbox): AsyncDisposable {
    const end = async (): Promise<void> => {
      // This also waits for a pause that is under way.
      await dispose(sandbox);
      if (!this.#ids.delete(sandbox.id)) return;
      await this.runtime.warnOnFailure("kill an expired sandbox", unwrap(sandbox.kill()));
    };
    return { [Symbol.asyncDispose]: end };
  }

  [Symbol.dispose](): void {
    this.runtime.off("lifecycle", this.#note);
  }

  readonly #note = ({ type, sandboxId, error }: LifecycleEvent): void => {
    if (type === "expire") this.#pausing.add(sandboxId);
    if (type === "kill") this.#pausing.delete(sandboxId);
    if (type === "pause" && !error && this.#pausing.delete(sandboxId)) this.#ids.add(sandboxId);
    if (["resume", "rollback", "reboot"].includes(type) && !error) this.#ids.delete(sandboxId);
  };
}
