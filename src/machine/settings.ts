import type { Limits } from "../common/limits.js";
import type { CommandDefaults, Guest } from "../guest/guest.js";
import { mainServiceOf } from "../guest/stack.js";
import type { NetworkPolicy } from "../network/policy.js";
import type { SnapshotMetadata } from "../store/checkpoint.js";
import type { GuestContext } from "../store/format/manifest.js";
import type { SandboxIdentity, TtlRecord } from "../store/format/paused-record.js";
import type { Permit } from "./admission.js";

/** What a caller may set for a sandbox that starts from a snapshot. */
export interface StartSettings {
  env?: Record<string, string>;
  metadata?: Record<string, string>;
  network?: NetworkPolicy;
  ttlMs?: number;
  onExpire?: TtlRecord["onExpire"];
  sleepAfterMs?: number;
  limits?: Limits;
  waitForCapacity?: boolean;
}

/** What a child gets of its source's settings, where the fork does not say otherwise. */
export function inheritedSettings(
  source: SandboxIdentity,
  { sleepAfterMs = source.sleepAfterMs, limits = {} }: StartSettings,
): Pick<StartSettings, "sleepAfterMs" | "limits"> {
  const given = Object.entries(limits).filter(([, value]) => value !== undefined);
  return { sleepAfterMs, limits: { ...source.limits, ...Object.fromEntries<number>(given) } };
}

/** Runs in a guest whose drives and services are ready, before anyone else can use it. */
export type SetUp = (
  guest: Guest,
  setNetwork: (policy: NetworkPolicy) => Promise<void>,
) => Promise<void>;

export interface StartRequest extends StartSettings {
  setUp?: SetUp;
  forkIndex?: number;
  /** Taken over. Without it, one is asked for. */
  permit?: Permit;
  /** The guest is loaded at once, but runs only when this resolves. */
  runAfter?: Promise<void>;
  signal?: AbortSignal;
}

/** `env` wins over the variables that the context has. */
export function withEnv(context: GuestContext, env?: GuestContext["env"]): GuestContext {
  return { ...context, env: { ...context.env, ...env } };
}

export function commandDefaults(
  { image, env, startup }: GuestContext,
  { id, forkIndex }: SandboxIdentity,
): CommandDefaults {
  const index: Record<string, string> =
    forkIndex === null ? {} : { AGENTENV_FORK_INDEX: `${forkIndex}` };
  return {
    ...image,
    ...mainServiceOf(startup?.stack),
    env: { ...image.env, ...env, AGENTENV_SANDBOX_ID: id, ...index },
  };
}

export function policyOf({ network }: SnapshotMetadata): NetworkPolicy {
  return network?.policy ?? "off";
}
