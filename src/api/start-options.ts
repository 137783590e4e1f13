import { z } from "zod";
import { durationSchema, signalSchema } from "../common/validate.js";
import { networkPolicySchema, type NetworkPolicy } from "../network/policy.js";
import * as basic from "./options.js";

/** For every call that starts sandboxes. */
export interface Queueable {
  /** Waits its turn when `maxSandboxes` or the host leaves no room, instead of failing with `capacity`. */
  waitForCapacity?: boolean;
}

/** In force before the sandbox runs. */
export interface StartOptions extends basic.StartOptions, Queueable {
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
  ...basic.startShape,
  network: networkPolicySchema.optional(),
  ttlMs: durationSchema.optional(),
  onExpire: onExpireSchema,
  ...queueableShape,
};
