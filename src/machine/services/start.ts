/** Starts what a template runs: at the end of its build, or in each sandbox that comes from it. */
import { setTimeout } from "node:timers/promises";
import { abortable, LinkedAbortController } from "../../common/abort.js";
import { awaitAll, deferred, ignore } from "../../common/async.js";
import { AgentEnvError } from "../../common/errors.js";
import { outputTail, serviceError } from "../../common/step-errors.js";
import { markServices } from "../../guest/commands/all-processes.js";
import type { Guest } from "../../guest/guest.js";
import { logNameOf } from "../../guest/logs.js";
import {
  awaitContainer,
  awaitRestarts,
  setContainerEnv,
  supervisorCommand,
} from "../../guest/stack.js";
import type { SnapshotMetadata } from "../../store/checkpoint.js";
import type { GuestContext } from "../../store/format/manifest.js";
import type { ServiceSpec, ServiceStack, StackService } from "../../store/format/startup.js";
import { StartingProcess, type StartupOptions } from "./process.js";
import { awaitIdle, awaitReady } from "./readiness.js";

/** Starts a process, and has its failure at any time before the end stop the whole start-up. */
type Launch = (
  guest: Guest,
  what: Parameters<typeof StartingProcess.start>[1],
) => Promise<StartingProcess>;

/** How often in a row a service with a restart policy may fail before start-up gives up on it. */
const MAX_FAILURES = 5;
const RESTART_POLL_MS = 500;
const TERMINAL = { cols: 80, rows: 24 };

/** Resolves when all of it is ready. `guest` has the defaults of the sandbox's own calls. */
export async function startServices(
  guest: Guest,
  { startup, build, env }: GuestContext,
  o: StartupOptions,
): Promise<void> {
  using stop = new LinkedAbortController(o.signal);
  const { signal } = stop;
  const failure = deferred<never>();
  const started: StartingProcess[] = [];
  const launch: Launch = async (where, what) => {
    o.onStart?.(what.label);
    const process = await StartingProcess.start(where, what, o).catch((thrown: unknown) => {
      throw serviceError(what.label, thrown);
    });
    started.push(process);
    process.ended.catch(failure.reject);
    return process;
  };
  // One that exits well has gone into the background, and may still become ready.
  const startPlain = async (given: ServiceSpec): Promise<void> => {
    const service = { ...given, env: { ...given.env, ...env } };
    const { label, argv, user, cwd } = service;
    const log = logNameOf(guest);
    const process = await launch(guest, { label, argv, user, cwd, env: service.env, log });
    await awaitReady(guest, service, process, signal).catch((thrown: unknown) => {
      throw serviceError(label, thrown);
    });
  };
  const startAll = async (): Promise<void> => {
    const { stack, entrypoint, idleWaitMs = 0 } = startup ?? {};
    if (stack) await startStack(guest, stack, { env, launch, idleWaitMs, signal });
    if (entrypoint) {
      await startPlain(entrypoint);
      await awaitIdle(guest, idleWaitMs, signal);
    }
    for (const service of build?.services ?? []) await startPlain(service);
    await awaitAll(started.map((process) => process.detach()));
    if (started.length > 0) await markServices(guest);
  };
  const starting = startAll();
  starting.catch(ignore);
  try {
    await abortable(Promise.race([starting, failure.promise]), o.signal);
  } finally {
    stop.abort();
  }
}

/** For a guest that was just restored from `metadata`. Only a template can have services yet to start. */
export async function startPendingServices(
  guest: Guest,
  metadata: SnapshotMetadata,
  env: GuestContext["env"],
  signal?: AbortSignal,
): Promise<void> {
  if (metadata.parentId !== null || metadata.context.startup?.when !== "create") return;
  await startServices(guest, { ...metadata.context, env }, { signal });
}

function mainExited({ label, output }: StartingProcess): AgentEnvError {
  const advice =
    "The sandbox's commands run in it, so give it a command that keeps running, such as `sleep infinity`";
  return new AgentEnvError(
    "build_failed",
    `${label} exited with code 0. ${advice}${outputTail(output)}`,
  );
}

/** Each service starts as soon as those that it depends on allow. */
async function startStack(
  guest: Guest,
  { main, services }: ServiceStack,
  {
    env,
    launch,
    idleWaitMs,
    signal,
  }: { env: GuestContext["env"]; launch: Launch; idleWaitMs: number; signal: AbortSignal },
): Promise<void> {
  const outside = guest.outsideServices();
  const states = new Map<
    string,
    { started: Promise<StartingProcess>; healthy: Promise<boolean> }
  >();

  const failures = new Map<string, number>();

  /** Whether a service has failed since the last look. It throws if one keeps failing. */
  async function anyRestarted(only?: string): Promise<boolean> {
    if (services.every(({ restart }) => restart.policy === "no")) return false;
    const failed = await awaitRestarts(outside, only, signal);
    for (const [name, code] of failed) {
      failures.set(name, (failures.get(name) ?? 0) + 1);
      const process = await states.get(name)?.started;
      if (!process || (failures.get(name) ?? 0) < MAX_FAILURES) continue;
      const message = `${process.label} keeps exiting with code ${code}${outputTail(process.output)}`;
      throw new AgentEnvError("build_failed", message);
    }
    return failed.size > 0;
  }

  async function awaitCompletion(name: string, process: StartingProcess): Promise<void> {
    if (services.find((each) => each.name === name)?.restart.policy === "always") {
      const message = `${process.label} is to complete before another starts, but it always restarts`;
      throw new AgentEnvError("invalid_argument", message);
    }
    const poll = (): Promise<boolean> => setTimeout(RESTART_POLL_MS, true, { signal });
    while (await Promise.race([process.ended, poll()])) await anyRestarted(name);
  }

  async function start(service: StackService): Promise<StartingProcess> {
    const { name, label, dependsOn, tty, stdinOpen } = service;
    for (const { service: other, condition, required } of dependsOn) {
      const state = states.get(other);
      const process = await state?.started;
      if (condition === "completed" && process) await awaitCompletion(other, process);
      if (condition === "healthy" && !(await state?.healthy) && required) {
        const why = `it has exited or has no health check${process ? outputTail(process.output) : ""}`;
        throw new AgentEnvError(
          "build_failed",
          `${label} waits for "${other}" to be healthy, but ${why}`,
        );
      }
    }
    if (name === main && Object.keys(env).length > 0) await setContainerEnv(outside, name, env);
    const process = await launch(outside, {
      label,
      argv: supervisorCommand(service),
      log: name,
      keepStdin: stdinOpen,
      pty: tty ? TERMINAL : undefined,
    });
    await awaitContainer(outside, name, signal);
    return process;
  }

  async function isHealthy(service: StackService, process: StartingProcess): Promise<boolean> {
    const { name, ready } = service;
    if (ready === null) return false;
    const inside = guest.withDefaults({ ...outside.defaults, service: name });
    const check = name === main ? { ...service, env: { ...service.env, ...env } } : service;
    using exited = new LinkedAbortController(signal);
    void process.ended.then(() => exited.abort(), ignore);
    return await awaitReady(inside, check, process, exited.signal).then(
      () => true,
      (thrown: unknown) => {
        if (process.exit?.exitCode === 0) return false;
        throw serviceError(service.label, thrown);
      },
    );
  }

  for (const service of services) {
    const started = start(service);
    states.set(service.name, {
      started,
      healthy: started.then((process) => isHealthy(service, process)),
    });
  }
  await Promise.all([...states.values()].map(({ healthy }) => healthy));
  do await awaitIdle(guest, idleWaitMs, signal);
  while (await anyRestarted());
  const first = await states.get(main)?.started;
  if (first?.exit?.exitCode === 0) throw mainExited(first);
}
