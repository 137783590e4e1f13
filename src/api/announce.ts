import type { EventEmitter } from "eventemitter3";
import { AgentEnvError, messageOf } from "../common/errors.js";
import { harmless } from "../common/progress.js";

/** Emits an event so that a listener which throws stops neither the library nor other listeners. */
export function announce<Name extends string>(
  source: { eventNames(): Name[] },
  event: NoInfer<Name>,
  args: unknown[],
  warn?: (error: AgentEnvError) => void,
): void {
  const emitter = source as unknown as EventEmitter;
  const report = (cause: unknown): void => {
    const message = `A listener for "${event}" failed: ${messageOf(cause)}`;
    warn?.(new AgentEnvError("callback_failed", message, { cause }));
  };
  for (const listener of emitter.listeners(event)) {
    // The last argument spares listeners that were not added with `once`.
    emitter.removeListener(event, listener, undefined, true);
    harmless(() => Reflect.apply(listener, emitter, args) as unknown, report)();
  }
}
