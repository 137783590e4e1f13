/** One attempt at a group, on this host. */
import { runCallback } from "../common/run-callback.js";
import { abortable, throwIfAborted } from "../common/abort.js";
import { Cleanup } from "../common/cleanup.js";
import { AgentEnvError, hasCode, toAgentEnvError } from "../common/errors.js";
import { Sandbox, unwrap, type LifecycleEvent, type Runtime, type Snapshot } from "../index.js";
import { ExpiredSandboxes } from "./expired-sandboxes.js";
import { asJson, errorRecord, MAX_RESULT_BYTES, type Group, type Outcome } from "./records.js";
import type { Capacity } from "./capacity.js";

/** The group that a worker's callback is running. */
export interface RolloutTask<Input> {
  /** The id that `add` returned. */
  groupId: string;
  /** The `input` that the trainer passed to `add`. */
  input: Input;
  /**
   * Starts at 1, and rises each time a host fault or a worker's death makes the group run again.
   */
  attempt: number;
  /** Aborts when this worker gives up the group. The callback's result is then ignored. */
  signal: AbortSignal;
}

/** One rollout of a group. */
export interface Rollout<Input> extends RolloutTask<Input> {
  /** The rollout's position in its group, from 0. */
  index: number;
}

export interface Callbacks {
  prepare?: (sandbox: Sandbox, task: RolloutTask<unknown>) => unknown;
  rollout: (sandbox: Sandbox, rollout: Rollout<unknown>) => unknown;
}

export interface Attempt extends Callbacks {
  runtime: Runtime;
  capacity: Capacity;
  group: Group;
  task: RolloutTask<unknown>;
  /** The indexes to run. */
  pending: number[];
  /** How many run at once. That much of the room is taken, and each lane gives its part back. */
  slots: number;
  /** Called once the host has shown that it has space for the group. */
  onStarted(this: void): void;
}

type Running = Attempt & { expired: ExpiredSandboxes };

/** A callback may score its sandbox's loss as a failure, which would teach the model a lie. */
async function callOn(
  sandbox: Sandbox,
  a: Attempt,
  call: () => unknown,
  whom: string,
): Promise<unknown> {
  // A reboot clears `sandbox.error`, but the crash may have lost files. A rollback loses none.
  let crash: AgentEnvError | undefined;
  const note = ({ type, sandboxId, error }: LifecycleEvent): void => {
    if (sandboxId !== sandbox.id) return;
    if (type === "crash" && error?.fault === "host") crash = error;
    if (type === "rollback" && !error) crash = undefined;
  };
  await using watch = new Cleanup();
  a.runtime.on("lifecycle", note);
  watch.defer(() => a.runtime.off("lifecycle", note));
  const outcome = await abortable(runCallback(call, whom), a.task.signal);
  if (sandbox.error?.fault === "host") throw sandbox.error;
  if (crash) throw crash;
  return unwrap(outcome);
}

/** Only a group's first sandbox is refused for capacity, so that another host can take the group. */
async function start(a: Attempt, from: Snapshot | string, { first = false }): Promise<Sandbox> {
  const options = { ...a.group.start, runtime: a.runtime, signal: a.task.signal };
  const sandbox = await Sandbox.create(from, options);
  if (first || sandbox.isOk() || !hasCode(sandbox.error, "capacity")) return unwrap(sandbox);
  using _ = a.capacity.markHostFull();
  return await unwrap(Sandbox.create(from, { ...options, waitForCapacity: true }));
}

/** Prepares the source and captures it. It is killed then, so it takes no rollout's place. */
async function prepareSnapshot(a: Running, source: Sandbox): Promise<Snapshot> {
  await using _ = a.expired.disposerOf(source);
  await callOn(source, a, () => a.prepare?.(source, a.task), "the group");
  // Its TTL may have cut `prepare` short, and a paused sandbox would still give a snapshot.
  if (source.state === "paused") {
    throw new AgentEnvError("invalid_state", `Sandbox ${source.id} was paused during prepare`);
  }
  await using undo = new Cleanup();
  const snapshot = undo.use(
    await unwrap(source.snapshot({ wait: "usable", signal: a.task.signal })),
  );
  // So would a crashed one, without the processes and the last writes of `prepare`.
  if (snapshot.crash) {
    const { code, message, fault } = snapshot.crash;
    throw new AgentEnvError(code, `Sandbox ${source.id} crashed during prepare: ${message}`, {
      fault,
    });
  }
  undo.move();
  return snapshot;
}

async function runOne(a: Running, index: number, starting: Promise<Sandbox>): Promise<Outcome> {
  try {
    const sandbox = await starting;
    await using _ = a.expired.disposerOf(sandbox);
    const call = (): unknown => a.rollout(sandbox, { ...a.task, index });
    const value = await callOn(sandbox, a, call, `rollout ${index}`);
    const maxBytes = Math.floor(MAX_RESULT_BYTES / a.group.count);
    return { value: asJson(value, maxBytes, `the result of rollout ${index}`) };
  } catch (error) {
    return { error: errorRecord(toAgentEnvError(error)) };
  }
}

/** Gives an outcome for each pending index, or throws if the group as a whole cannot run. */
export async function runGroup(attempt: Attempt): Promise<Map<number, Outcome>> {
  await using resources = new Cleanup();
  let slotsLeft = attempt.slots;
  resources.defer(() => attempt.capacity.release(slotsLeft));
  const a = { ...attempt, expired: resources.use(new ExpiredSandboxes(attempt.runtime)) };

  const first = await start(a, a.group.from, { first: true });
  a.onStarted();
  const from = a.prepare ? resources.use(await prepareSnapshot(a, first)) : a.group.from;
  const ready = a.prepare ? [] : [first];

  const outcomes = new Map<number, Outcome>();
  const indexes = a.pending.values();
  const runSlot = async (): Promise<void> => {
    for (const index of indexes) {
      const sandbox = ready.pop();
      const starting = sandbox ? Promise.resolve(sandbox) : start(a, from, {});
      outcomes.set(index, await runOne(a, index, starting));
      if (a.task.signal.aborted) break;
    }
    slotsLeft--;
    a.capacity.release(1);
  };
  await Promise.all(Array.from({ length: a.slots }, runSlot));
  throwIfAborted(a.task.signal);
  return outcomes;
}
