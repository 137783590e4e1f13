import { AgentEnvError } from "../common/errors.js";
import { describeExit, type Child, type Exit, type SpawnRequest } from "../host/child.js";
import type { Host } from "../host/host.js";
import type { Launch } from "./driver.js";

/** The OOM killer takes a running VMM before a frozen one, on which many may depend, or us. */
export const OOM_SCORE = { running: 600, frozen: 300 };

const ANSWER_MS = 30_000;

/** The guest writes this text, so it is cut short and stripped of control characters. */
function lastWords(log: string): string {
  const lines = log.split("\n").map((line) => line.replace(/[^\x20-\x7e]/g, "").trim());
  const panic = lines.findLast((line) => line.includes("Kernel panic"));
  const words = (panic ?? lines.filter(Boolean).slice(-3).join(" | ")).slice(-400);
  return words && `: ${words}`;
}

/** Both VMMs exit with code 0 when, and only when, the guest resets or powers off. */
function exitError(name: string, exit: Exit, log: string): AgentEnvError {
  if (exit.code === 0 && !/terminating on signal/.test(log)) {
    return new AgentEnvError("guest_crashed", `The guest's kernel stopped${lastWords(log)}`);
  }
  const words = exit.signal === "SIGKILL" ? "" : lastWords(log);
  return new AgentEnvError("vmm_lost", `The VMM (${name}) ${describeExit(exit)}${words}`);
}

/** Starts a VMM in its folder. Its exit raises the launch's failure. */
export async function spawnVmm(
  host: Host,
  launch: Launch,
  request: Omit<SpawnRequest, "cwd"> & { name: string },
): Promise<Child> {
  const launcher = ["--oom-score", `${OOM_SCORE.running}`, ...(request.launcher ?? [])];
  const child = await host.spawn({ ...request, launcher, cwd: launch.folder });
  void child.exited.then((exit) => launch.failure.raise(exitError(request.name, exit, child.log)));
  return child;
}

/** Waits for a VMM to do something. If it dies, or hangs, that is the error. */
export function awaitVmm<T>(
  host: Host,
  launch: Launch,
  doing: string,
  work: Promise<T>,
): Promise<T> {
  return host.within(ANSWER_MS, launch.failure.race(work), () => {
    const error = new AgentEnvError("vmm_lost", `The VMM did not ${doing} within ${ANSWER_MS} ms`);
    launch.failure.raise(error);
    return error;
  });
}
