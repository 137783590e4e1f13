import { z } from "zod";
import { durationSchema, envSchema, signalSchema, type Env } from "../common/validate.js";
import { networkPolicySchema, type NetworkPolicy } from "../network/policy.js";
import { metadataSchema } from "./options.js";

/** For every call that starts sandboxes. */
export interface Queueable {
  /** Waits its turn when `maxSandboxes` or the host leaves no room, instead of failing with `capacity`. */
  waitForCapacity?: boolean;
}

/** In force before the sandbox runs. */
export interface StartOptions extends Queueable {
  /** For its commands, over the image's and those that it inherits. */
  env?: Env;
  /** Labels to find it by, in `Sandbox.list`. They are not inherited. */
  metadata?: Readonly<Record<string, string>>;
  /** Unless given, that of the source or snapshot. A template's is `off`. */
  network?: NetworkPolicy;
  /** How long it may run; time spent paused does not count. It is not inherited. */
  ttlMs?: number;
  /** What ends it when its TTL does: `kill` unless given. */
  onExpire?: "pause" | "kill";
}

export const onExpireSchema = z.enum(["pause", "kill"]).optional();

export const queueableShape = { waitForCapacity: z.boolean().optional(), signal: signalSchema };

export const startShape = {
  env: envSchema.optional(),
  metadata: metadataSchema.optional(),
  network: networkPolicySchema.optional(),
  ttlMs: durationSchema.optional(),
  onExpire: onExpireSchema,
  ...queueableShape,
};
