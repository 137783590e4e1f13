import { sleep } from "../common/abort.js";
import { unwrap, type CommandOptions, type Sandbox } from "../index.js";
import { commandFailure, describeExit, inBash } from "./commands.js";
import type { Healthcheck } from "./definition.js";

/** Runs a check until it passes. Failures in its start period do not count toward `retries`. */
export async function waitUntilHealthy(
  sandbox: Sandbox,
  check: Healthcheck,
  o: CommandOptions,
): Promise<void> {
  // The timers of a service that is starting would stop while the guest slept between two tries.
  using _ = sandbox.holdAwake();
  const startPeriodEnd = performance.now() + check.startPeriodMs;
  for (let failures = 0; ;) {
    const starting = performance.now() < startPeriodEnd;
    const { command, timeoutMs } = check;
    const result = await unwrap(sandbox.exec(inBash(command), { ...o, timeoutMs }));
    if (result.exitCode === 0) return;
    if (!starting && ++failures >= check.retries) {
      const what = `The health check ${JSON.stringify(command)} never passed`;
      throw commandFailure(`${what}. Its last try ${describeExit(result)}`, result);
    }
    await sleep(starting ? check.startIntervalMs : check.intervalMs, o.signal);
  }
}
