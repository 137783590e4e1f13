import { z } from "zod";
import { DEVICES, type TemplateRequest } from "../build/bake.js";
import { progressSchema, signalSchema } from "../common/validate.js";
import { nameSchema, type Watchable } from "./options.js";
import { runtimeSchema, type InRuntime } from "./runtime.js";

/** The machine that a template, and every sandbox from it, has. */
export interface Machine {
  /** To find the template by. Snapshots and templates share their names. */
  name?: string;
  /** 1 unless given. */
  vcpus?: number;
  /** 1024 unless given. The host spends only what the guest touches. */
  memoryMiB?: number;
  /** 8192 unless given. The host spends only what the guest writes. */
  diskMiB?: number;
  /** How many drives a sandbox can have: 4 unless given. */
  driveSlots?: number;
}

/** What every call that builds a template takes. */
export type TemplateOptions = Machine & InRuntime & Watchable;

/** @internal */
export const templateOptionsSchema = z.strictObject({
  name: nameSchema.optional(),
  vcpus: z.number().int().min(1).max(32).default(1),
  memoryMiB: z.number().int().min(128).max(262_144).default(1024),
  diskMiB: z.number().int().min(16).max(1_048_576).default(8192),
  driveSlots: z.number().int().min(0).max(12).default(4),
  runtime: runtimeSchema,
  signal: signalSchema,
  onProgress: progressSchema,
});

/** @internal */
export function templateRequest(
  { name, vcpus, memoryMiB, diskMiB, driveSlots }: z.infer<typeof templateOptionsSchema>,
  signal: AbortSignal,
): TemplateRequest {
  return { name, signal, shape: { vcpus, memoryMiB, diskMiB, driveSlots, devices: DEVICES } };
}
