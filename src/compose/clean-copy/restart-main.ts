/** In a copy of a stack, puts the main service back to its start. The other services keep running. */
import { constants } from "node:os";
import { abortable } from "../../common/abort.js";
import { AgentEnvError, excuseGuest, hasCode, ignoreNotFound } from "../../common/errors.js";
import { exec } from "../../guest/commands/exec.js";
import { listProcesses, signalProcess } from "../../guest/commands/process.js";
import type { Guest } from "../../guest/guest.js";
import { bundleFolder, changeRuntimeConfig, STATE_FOLDER, SUPERVISOR } from "../../guest/stack.js";
import { startServices } from "../../machine/services/start.js";
import type { GuestContext } from "../../store/format/manifest.js";
import type { ServiceStack } from "../../store/format/startup.js";
import { mountsBelow } from "./main-mounts.js";
import { copySparing, replaceTree } from "./replace-tree.js";
import { cgroupFolder, type StartState } from "./start-state.js";

const STOP_TIMEOUT_MS = 120_000;

/** Arguments: the service, its cgroup's folder, and its supervisor's pid or nothing. */
const STOP = `while [ -n "$2" ] && [ -e "/proc/$2" ]; do usleep 10000; done
[ ! -d "$1" ] || echo 1 >"$1/cgroup.kill"
while grep -qs "populated 1" "$1/cgroup.events"; do usleep 10000; done
[ ! -d "/run/crun/$0" ] || /bin/crun --root /run/crun delete --force "$0"
cd ${STATE_FOLDER} && rm -f "./$0.pid" "./$0.ran" "./$0.exit" "./$0.failed"`;

/** The supervisor goes first, or it would apply the restart policy. */
export async function stopService(
  outside: Guest,
  name: string,
  signal: AbortSignal,
): Promise<void> {
  const supervisor = (await listProcesses(outside, signal)).find(
    ({ argv, running }) => running && argv[0] === SUPERVISOR && argv[1] === name,
  );
  if (supervisor) {
    await signalProcess(outside, supervisor.pid, constants.signals.SIGKILL).catch(ignoreNotFound);
  }
  const command = ["/bin/sh", "-c", STOP, name, cgroupFolder(name), `${supervisor?.pid ?? ""}`];
  await exec(outside, command, { check: true, timeoutMs: STOP_TIMEOUT_MS, signal });
}

/** A copy from the start can fail for what the agent left at its destination, but not for its size. */
function excuseSize(error: unknown): never {
  if (hasCode(error, "too_large")) excuseGuest(error);
  throw error;
}

export interface RestartRequest extends StartState {
  stack: ServiceStack;
  context: GuestContext;
  /** A copy of the stack as it was at the start. */
  start: Guest;
  /** The drive slot that has the main service's root disk of that time. */
  slot: number;
  signal: AbortSignal;
}

/** After `stopService`. */
export async function restartMain(guest: Guest, request: RestartRequest): Promise<void> {
  const { stack, context, mounts, keepAlive, slot, signal } = request;
  const { main } = stack;
  const [outside, start] = [guest.outsideServices(), request.start.outsideServices()];
  const root = `${bundleFolder(main)}/start-root`;
  await abortable(outside.mountDrive(slot, { mountAt: root, writable: true }), signal);
  for (const { source, isOwn } of mounts) {
    if (source === null || !isOwn) continue;
    await replaceTree({ from: start, to: outside, path: source, spared: [], signal }).catch(
      excuseSize,
    );
  }

  // An entry point that ran again could draw a new secret, or reset another service.
  await changeRuntimeConfig(outside, main, (config) => {
    config.root.path = root;
    if (keepAlive) config.process.args = keepAlive;
  });
  const services = stack.services
    .filter(({ name }) => name === main)
    .map((service) => ({ ...service, dependsOn: [], ...(keepAlive && { ready: null }) }));
  const idleWaitMs = keepAlive ? 0 : (context.startup?.idleWaitMs ?? 0);
  const startup = { when: "create" as const, stack: { main, services }, idleWaitMs };
  await startServices(guest, { image: context.image, env: {}, startup }, { signal }).catch(
    (cause: unknown) => {
      // It started once on these files, so the cause is what the agent did to the other services.
      if (!hasCode(cause, "build_failed")) throw cause;
      const message = `Cannot start the main service again: ${cause.message}`;
      throw new AgentEnvError("command_failed", message, { cause, result: cause.result });
    },
  );
  if (!keepAlive) return;

  // Each tmpfs is new, and no entry point has filled it again.
  for (const { target: path } of mounts.filter(({ isTmpfs, isOwn }) => isTmpfs && isOwn)) {
    const spared = mountsBelow(path, mounts);
    await copySparing({ from: request.start, to: guest, path, spared, signal }).catch(excuseSize);
  }
}
