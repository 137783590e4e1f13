import { onAbort, throwIfAborted } from "../common/abort.js";
import { awaitAll, ignore } from "../common/async.js";
import { Cleanup } from "../common/cleanup.js";
import { MiB } from "../common/units.js";
import { exec } from "../guest/commands/exec.js";
import type { SnapshotInfo } from "../store/snapshots.js";
import type { Permit } from "./admission.js";
import type { CaptureMode } from "./capture.js";
import { SandboxStateMachine } from "./state-machine.js";
import { inheritedSettings, type StartSettings } from "./settings.js";
import type { WaitHooks } from "./operation-queue.js";

export interface ForkRequest extends StartSettings {
  count: number;
  capture: CaptureMode;
  /**
   * The id of the sandbox that waits for this fork to end, as for a grade. When it is set, the
   * children do not join the source's `family`.
   */
  onBehalfOf?: string;
  /** By index: what replaces `env` and `metadata` for each child. */
  perChild?: readonly Pick<StartSettings, "env" | "metadata">[];
  /** A shell command that must succeed in each child. */
  onFork?: string;
  signal?: AbortSignal;
}

export interface ForkResult {
  children: SandboxStateMachine[];
  snapshot: SnapshotInfo;
  timings: { pausedMs: number; readyMs: number; dirtyMiB: number };
}

/** Forks, and reports the outcome as a lifecycle event. */
export function forkMachine(
  source: SandboxStateMachine,
  request: ForkRequest,
): Promise<ForkResult> {
  return source.engine.lifecycle.track("fork", { sandboxId: source.id }, async (details) => {
    const forked = await fork(source, request);
    details.snapshotId = forked.snapshot.metadata.id;
    details.childIds = forked.children.map((child) => child.id);
    return forked;
  });
}

/** Starts all of the children or none. A failure runs `undo` from its last entry to its first. */
async function fork(source: SandboxStateMachine, request: ForkRequest): Promise<ForkResult> {
  const { count, capture: mode, onFork, perChild, signal, ...settings } = request;
  const { engine } = source;
  const abortStart = new AbortController();
  using _ = onAbort(signal, () => abortStart.abort(signal?.reason));
  await using resources = new Cleanup();
  await using undo = new Cleanup();

  // 1. Admit: get a permit for each child, while the source still runs. Undo: give them back.
  // A child that fails gives back its own, and a second release does nothing.
  const permits: Permit[] = [];
  undo.defer(() => permits.forEach((permit) => permit[Symbol.dispose]()));
  const admit = async (wait: WaitHooks): Promise<void> => {
    // Unless it is paused, the source holds one permit, and keeps it.
    const holding = source.state === "paused" ? 0 : 1;
    permits.push(
      ...(await engine.admission.admit(count, { ...settings, ...wait, signal }, holding)),
    );
  };
  const forked = await source.exclusively({ signal, admit }, async (operationSignal) => {
    // 2. Capture: freeze the source and make a checkpoint. If that fails, the source runs again.
    const since = performance.now();
    await using captured = await source.capture(mode, operationSignal);
    const checkpoint = resources.use(captured.checkpoint.retain());

    // 3. Hand over: set the source going again, in a new VMM if the checkpoint reads from the old
    // one (`GuestSession.#handOver`). If that cannot load, the old one runs and `handedOver` rejects.
    const { handedOver, resumed } = captured.resumeSource();

    // 4. Start the children. They load beside the source, but run only once `handedOver` resolves.
    // The first to fail aborts the others, and its error is the fork's.
    // Undo: abort those that are starting, and kill the rest.
    const startedChildren: SandboxStateMachine[] = [];
    const startOptions = { ...settings, runAfter: handedOver, signal: abortStart.signal };
    const childStarts = permits.map(async (permit, forkIndex) => {
      const child = await SandboxStateMachine.start(engine, checkpoint, {
        ...startOptions,
        ...inheritedSettings(source.identity, settings),
        ...perChild?.[forkIndex],
        forkIndex,
        permit,
      });
      startedChildren.push(child);
      if (!request.onBehalfOf) child.family = source.family;
      if (onFork) await exec(child.guest(), onFork, { check: true, signal: abortStart.signal });
      return child;
    });
    const allStarted = awaitAll(childStarts);
    allStarted.catch(ignore);
    for (const child of childStarts) child.catch(() => abortStart.abort());
    undo.defer(async () => {
      abortStart.abort();
      await allStarted.catch(ignore);
      // Disposal would spare one that its TTL has paused.
      await awaitAll(startedChildren.map((child) => child.kill()));
    });

    // The source is free for its next operation as soon as it answers, before the children do.
    await resumed;
    return { since, checkpoint, allStarted, dirtyMiB: captured.dirtyBytes / MiB };
  });
  const { since, checkpoint, allStarted, dirtyMiB } = forked;
  const pausedMs = performance.now() - since;
  const children = await allStarted;
  throwIfAborted(signal);

  // 5. Commit: register the checkpoint as the fork's snapshot, and cancel the undo.
  const timings = { pausedMs, readyMs: performance.now() - since, dirtyMiB };
  const snapshot = engine.snapshots.adopt(checkpoint);
  undo.move();
  return { children, snapshot, timings };
}
