import type { ExecResult } from "./exec-result.js";

/**
 * Who caused a failure. A `guest` fault came from code in the sandbox, so score it. A `host` fault
 * came from the machine or a service, so retry it. A `caller` fault is a mistake in your call.
 */
export type Fault = "caller" | "guest" | "host";

/** The fault that a code carries unless the place that raises it knows better. */
const DEFAULT_FAULT = {
  invalid_argument: "caller",
  not_found: "caller",
  already_exists: "caller",
  permission_denied: "host",
  invalid_state: "caller",
  aborted: "caller",
  interrupted: "caller",
  capacity: "host",
  no_space: "host",
  too_large: "caller",
  corrupt: "host",
  incompatible: "host",
  unavailable: "host",
  host_unsupported: "host",
  command_failed: "guest",
  callback_failed: "caller",
  build_failed: "caller",
  guest_crashed: "guest",
  vmm_lost: "host",
  snapshot_lost: "host",
  internal: "host",
} as const;

/**
 * What went wrong. Later releases may add codes.
 * @useDeclaredType
 */
export type ErrorCode = keyof typeof DEFAULT_FAULT;

const RETRYABLE_CODES: readonly ErrorCode[] = [
  "capacity",
  "no_space",
  "unavailable",
  "vmm_lost",
  "snapshot_lost",
];

/** What an {@link AgentEnvError} may carry beside its code and message. */
export interface ErrorDetails {
  fault?: Fault;
  cause?: unknown;
  retryable?: boolean;
  result?: ExecResult;
  snapshotId?: string;
}

/** An {@link AgentEnvError} as plain data. */
export interface ErrorJson {
  name: string;
  code: ErrorCode;
  message: string;
  fault: Fault;
  retryable: boolean;
  /** The cause's message. */
  cause?: string;
  result?: ExecResult;
  snapshotId?: string;
}

/** The one error type of the library. */
export class AgentEnvError extends Error {
  override readonly name = "AgentEnvError";
  readonly code: ErrorCode;
  readonly fault: Fault;
  /** Whether the same work may succeed if it is tried again. */
  readonly retryable: boolean;
  /** The command's result, for `command_failed` and for a `build_failed` that ran one. */
  declare readonly result?: ExecResult;
  /** For a build with `keepFailed`: a temporary snapshot of the guest in which a step failed. */
  declare readonly snapshotId?: string;

  constructor(code: ErrorCode, message: string, details: ErrorDetails = {}) {
    super(message, "cause" in details ? { cause: details.cause } : undefined);
    this.code = code;
    this.fault = details.fault ?? DEFAULT_FAULT[code];
    this.retryable = details.retryable ?? (this.fault === "host" && RETRYABLE_CODES.includes(code));
    if (details.result) this.result = details.result;
    if (details.snapshotId) this.snapshotId = details.snapshotId;
  }

  toJSON(): ErrorJson {
    const { name, code, message, fault, retryable, cause, result, snapshotId } = this;
    return {
      name,
      code,
      message,
      fault,
      retryable,
      ...(cause === undefined ? {} : { cause: messageOf(cause) }),
      ...(result ? { result } : {}),
      ...(snapshotId ? { snapshotId } : {}),
    };
  }
}

/** Words for anything that can be thrown, even a value whose `toString` throws. */
export function messageOf(thrown: unknown): string {
  try {
    return thrown instanceof Error ? thrown.message : String(thrown);
  } catch {
    return "a value that cannot be printed";
  }
}

/** The `code` of a Node system error, such as `ENOENT`. */
export function errnoOf(thrown: unknown): string | undefined {
  const code = (thrown as { code?: unknown } | null | undefined)?.code;
  return typeof code === "string" && /^E[A-Z0-9]+$/.test(code) ? code : undefined;
}

const HOST_ERRNO: Partial<Record<string, ErrorCode>> = {
  ENOSPC: "no_space",
  EDQUOT: "no_space",
  EFBIG: "no_space",
  EACCES: "permission_denied",
  EPERM: "permission_denied",
  EROFS: "permission_denied",
  EMFILE: "capacity",
  ENFILE: "capacity",
  ENOMEM: "capacity",
  EAGAIN: "capacity",
  EIO: "unavailable",
  ECANCELED: "aborted",
};

/** Types whatever was thrown on the host. `action` completes "Cannot …". */
export function toAgentEnvError(thrown: unknown, action?: string): AgentEnvError {
  if (thrown instanceof AgentEnvError) return thrown;
  if (thrown instanceof Error && thrown.name === "SuppressedError" && "suppressed" in thrown) {
    // A disposer failed while unwinding; the first failure is the one that names the cause.
    return toAgentEnvError(thrown.suppressed, action);
  }
  const aborted = thrown instanceof Error && thrown.name === "AbortError";
  const code = aborted ? "aborted" : (HOST_ERRNO[errnoOf(thrown) ?? ""] ?? "internal");
  const message = action ? `Cannot ${action}: ${messageOf(thrown)}` : messageOf(thrown);
  return new AgentEnvError(code, message, { cause: thrown });
}

/** For `.catch`: gives `undefined` on these system errors and throws the rest again. */
export function ignoreErrno(...codes: string[]): (thrown: unknown) => undefined {
  return (thrown) => {
    if (codes.includes(errnoOf(thrown) ?? "")) return undefined;
    throw thrown;
  };
}

/** Whether `thrown` is an {@link AgentEnvError} with one of these codes. */
export function hasCode(thrown: unknown, ...codes: ErrorCode[]): thrown is AgentEnvError {
  return thrown instanceof AgentEnvError && codes.includes(thrown.code);
}

/** For `.catch`: gives `undefined` on errors with these codes and throws the rest again. */
export function ignoreCodes(...codes: ErrorCode[]): (thrown: unknown) => undefined {
  return (thrown) => {
    if (!hasCode(thrown, ...codes)) throw thrown;
  };
}

export const ignoreNotFound = ignoreCodes("not_found");

/** What the caller's own image, task or argument can cause in a guest. */
const CALLERS_CODES: readonly ErrorCode[] = [
  "incompatible",
  "corrupt",
  "too_large",
  "invalid_argument",
  "command_failed",
  "not_found",
  "no_space",
  "permission_denied",
];

/** For `.catch`, in a guest that no agent has touched. No failure there may be scored as an agent's. */
export function excuseGuest(cause: unknown): never {
  if (!(cause instanceof AgentEnvError) || cause.fault !== "guest") throw cause;
  const { code, message, result } = cause;
  const fault = CALLERS_CODES.includes(code) ? "caller" : "host";
  throw new AgentEnvError(code, message, { cause, fault, result });
}

/** The same error, with what it is about at the start of its message. */
export function withSubject(subject: string, thrown: unknown): AgentEnvError {
  const cause = toAgentEnvError(thrown);
  const { code, message, fault, retryable, result } = cause;
  return new AgentEnvError(code, `${subject}: ${message}`, { cause, fault, retryable, result });
}
