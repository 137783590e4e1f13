/**
 * A copy of a stack in which the main service is as it was at an earlier instant, the baseline, but
 * for some folders. Nothing else that ran or was written in that service since then is in it.
 */
import { once } from "../../common/async.js";
import { Cleanup } from "../../common/cleanup.js";
import { AgentEnvError, excuseGuest, type ErrorCode } from "../../common/errors.js";
import { mainServiceOf } from "../../guest/stack.js";
import type { Permit, PermitRequest } from "../../machine/admission.js";
import { captureNow } from "../../machine/changes/capture-now.js";
import { limitSilence, openDiskReader } from "../../machine/changes/disk-reader.js";
import { cleanRootDisk } from "../../machine/disk/clean-disks.js";
import { GuestSession } from "../../machine/guest-session.js";
import type { WaitHooks } from "../../machine/operation-queue.js";
import { policyOf, type SetUp } from "../../machine/settings.js";
import { SandboxStateMachine } from "../../machine/state-machine.js";
import type { NetworkPolicy } from "../../network/policy.js";
import type { Checkpoint } from "../../store/checkpoint.js";
import { whyIncompatible } from "../../vmm/compatibility.js";
import { restartMain, stopService } from "./restart-main.js";
import { readStartState } from "./start-state.js";
import { takeFolders } from "./take-folders.js";

export interface CleanCopyRequest extends PermitRequest {
  folders: readonly string[];
  /** The source's unless given. */
  network?: NetworkPolicy | undefined;
  signal: AbortSignal;
}

/** Makes the present instant the baseline of this sandbox, and of all that come from it. */
export async function markBaseline(
  machine: SandboxStateMachine,
  signal: AbortSignal,
): Promise<void> {
  await using checkpoint = await captureNow(machine, signal, { crashed: false });
  machine.session.setBaseline(checkpoint);
}

/** It takes one permit. The guests that it only reads from are gone when this resolves. */
export async function startCleanCopy(
  source: SandboxStateMachine,
  request: CleanCopyRequest,
): Promise<SandboxStateMachine> {
  const { engine } = source;
  const { folders, signal } = request;
  await using undo = new Cleanup();
  await using resources = new Cleanup();
  // In the source's turn, as for a fork, so that no later call can change what is graded.
  let permit: Permit | undefined;
  const admit = async (wait: WaitHooks): Promise<void> => {
    permit = undo.use(await engine.admission.admitOne({ ...request, ...wait }));
  };
  const now = resources.use(await captureNow(source, signal, { crashed: false, admit }));
  const { baseline, metadata } = now;
  const stack = metadata.context.startup?.stack;
  const refusal = (why: string, code: ErrorCode = "invalid_state"): AgentEnvError =>
    new AgentEnvError(code, `Cannot grade ${source.id} cleanly: ${why}`);
  if (!baseline || !stack) {
    throw refusal("it does not come from task.start(), or the state at its start was lost");
  }
  if (metadata.diskOnly) throw refusal("it is paused without its memory. Resume it first");
  const why = whyIncompatible(baseline.metadata.vmm, engine.driver.identity);
  if (why) {
    const wayOut = 'Grade it on the kind of host that started it, or without "clean"';
    throw refusal(
      `the state at its start cannot be restored here: ${why}. ${wayOut}`,
      "incompatible",
    );
  }
  const restore = async (checkpoint: Checkpoint): Promise<GuestSession> => {
    const { id, context } = checkpoint.metadata;
    const defaults = { ...context.image, ...mainServiceOf(stack) };
    return resources.use(await GuestSession.restore(engine, checkpoint, { id, defaults, signal }));
  };

  // A lone service comes back with its memory and its kernel. Others must stay as they are now.
  let from = baseline;
  const hasOthers = stack.services.length > 1;
  if (hasOthers) {
    if (now.driveCount >= metadata.shape.driveSlots) throw refusal("it has no free drive slot");
    const root = resources.use(await cleanRootDisk(engine, baseline, signal).catch(excuseGuest));
    from = resources.use(now.withDisks([{ stack: root, writable: true }]));
  }
  const agent = {
    disk: once(async () => resources.use(await openDiskReader(engine, now, signal)).guest),
    mounted: once(async () => limitSilence(await restore(now)).guest),
  };
  const network = request.network ?? policyOf(metadata);
  let hasAgentsWork = hasOthers;
  const setUp: SetUp = async (guest, setNetwork) => {
    const start = hasOthers ? await restore(baseline).catch(excuseGuest) : undefined;
    const reading = readStartState(start?.guest ?? guest, stack, { folders, signal });
    const state = await reading.catch(excuseGuest);
    if (start) {
      await stopService(guest.outsideServices(), stack.main, signal);
      await setNetwork(network);
      const request = { ...state, stack, context: metadata.context, slot: now.driveCount, signal };
      await restartMain(guest, { ...request, start: start.guest }).catch((error: unknown) => {
        if (start.failure.error) excuseGuest(start.failure.error);
        throw error;
      });
    }
    hasAgentsWork = true;
    await takeFolders(guest, agent, state, signal);
  };
  const copy = await SandboxStateMachine.start(engine, from, {
    env: metadata.context.env,
    // The agent's processes must not get the tests' network, and run until they are stopped.
    network: hasOthers ? policyOf(metadata) : network,
    limits: source.identity.limits,
    permit,
    setUp,
    signal,
  }).catch((error: unknown) => {
    if (!hasAgentsWork) excuseGuest(error);
    throw error;
  });
  undo.move();
  return copy;
}
