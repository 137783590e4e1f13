/** The errors of a build's steps, and of services that fail to start. */
import { AgentEnvError, toAgentEnvError, withSubject } from "./errors.js";
import { describeEnding, type ExecResult } from "./exec-result.js";

const OUTPUT_TAIL_LENGTH = 4000;

/** The end of what a command printed, for an error's message. */
export function outputTail({ stdout, stderr }: Pick<ExecResult, "stdout" | "stderr">): string {
  const tails = [stdout, stderr]
    .map((text) => text.slice(-OUTPUT_TAIL_LENGTH).trim())
    .filter(Boolean);
  return tails.length > 0 ? `:\n${tails.join("\n")}` : "";
}

export function commandFailed(label: string, result: ExecResult): AgentEnvError {
  const how = describeEnding(result, " (raise memoryMiB)");
  return new AgentEnvError("build_failed", `${label} ${how}${outputTail(result)}`, { result });
}

/** What is the build's own doing becomes `build_failed`. Faults of the host keep their code. */
export function stepError(label: string, thrown: unknown): AgentEnvError {
  const error = toAgentEnvError(thrown);
  const keeps =
    error.code === "aborted" ||
    (error.fault === "host" && error.code !== "corrupt" && error.code !== "permission_denied");
  if (error.message.startsWith(label)) return error;
  const hint = error.code === "no_space" && error.fault === "guest" ? "; raise diskMiB" : "";
  const message = `${label}: ${error.message}${hint}`;
  const { code, fault, retryable } = error;
  if (keeps) return new AgentEnvError(code, message, { cause: error, fault, retryable });
  return new AgentEnvError("build_failed", message, { cause: error });
}

/** A service reads none of the caller's files, so here every fault of the host's stays one. */
export function serviceError(label: string, thrown: unknown): AgentEnvError {
  const error = toAgentEnvError(thrown);
  return error.fault === "host" ? withSubject(label, error) : stepError(label, error);
}
