import { Cleanup } from "../../common/cleanup.js";
import type { Checkpoint } from "../../store/checkpoint.js";
import type { CaptureHooks, SandboxStateMachine } from "../state-machine.js";

/** A sandbox as it is now, for the library's own use. It is no snapshot. The caller disposes of it. */
export function captureNow(
  machine: SandboxStateMachine,
  signal: AbortSignal,
  { crashed = true, admit }: Pick<CaptureHooks, "crashed" | "admit"> = {},
): Promise<Checkpoint> {
  const how = { flush: true, crashed, isSnapshot: false };
  return machine.exclusively({ signal, crashed, admit }, async (operationSignal) => {
    await using undo = new Cleanup();
    await using captured = await machine.capture("live", operationSignal, how);
    const checkpoint = undo.use(captured.checkpoint.retain());
    await captured.resumeSource().resumed;
    undo.move();
    return checkpoint;
  });
}
