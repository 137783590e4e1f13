/**
 * What E2B knows about a sandbox and the library does not. It is kept as one entry of the sandbox's
 * metadata, so it is as durable as a pause, and marks the sandboxes that clients may see.
 */
import { z } from "zod";
import { tryParseJson } from "../common/validate.js";

export const LABEL_KEY = "agentenv.e2b";
const DEFAULTS_KEY = "agentenv.e2b.defaults";

/**
 * Whom commands run as in a template that a client built, and its last WORKDIR as the client wrote
 * it. The template has the resolved path. Without a WORKDIR, commands run at home.
 */
export const defaultsSchema = z.object({ user: z.string(), workdir: z.string().optional() });
export type CommandDefaults = z.infer<typeof defaultsSchema>;

const volumeMountSchema = z.object({ id: z.string(), name: z.string(), path: z.string() });
export type VolumeMount = z.infer<typeof volumeMountSchema>;

const labelSchema = z.object({
  version: z.literal(1),
  salt: z.string(),
  templateId: z.string(),
  /** The name by which the client asked for the template. */
  alias: z.string(),
  vcpus: z.number(),
  memoryMiB: z.number(),
  diskMiB: z.number(),
  /** The image's settings for commands. */
  user: z.string(),
  workdir: z.string(),
  defaults: defaultsSchema.optional(),
  onTimeout: z.enum(["kill", "pause"]),
  /** For the pause at its timeout. */
  keepMemory: z.boolean().optional(),
  /** When it would have timed out, if a closing handler paused it. In milliseconds since 1970. */
  suspendedEndAt: z.number().optional(),
  autoResume: z.boolean(),
  /** The timeout that it was created with, which each auto-resume sets again. Older labels lack it. */
  timeoutMs: z.number().optional(),
  /** Set while it is paused without its memory, if it has `autoResume`. */
  needsReboot: z.boolean().optional(),
  allowPublicTraffic: z.boolean(),
  maskRequestHost: z.string().optional(),
  /** Never empty. */
  volumeMounts: z.array(volumeMountSchema).optional(),
});
export type E2bLabel = z.infer<typeof labelSchema>;

export function withLabel(
  metadata: Record<string, string>,
  label: E2bLabel,
): Record<string, string> {
  return { ...metadata, [LABEL_KEY]: JSON.stringify(label) };
}

/** Null for a sandbox that is not ours, or whose label another release wrote. */
export function splitLabel(
  all: Readonly<Record<string, string>>,
): { label: E2bLabel; metadata: Record<string, string> } | null {
  const { [LABEL_KEY]: text = "", ...metadata } = all;
  const label = tryParseJson(labelSchema, text);
  return label ? { label, metadata } : null;
}

/** A client's snapshot keeps its sandbox's defaults in its own metadata. */
export function metadataFor(defaults: CommandDefaults | undefined): Record<string, string> {
  return defaults ? { [DEFAULTS_KEY]: JSON.stringify(defaults) } : {};
}

export function defaultsIn(
  metadata: Readonly<Record<string, string>>,
): CommandDefaults | undefined {
  return tryParseJson(defaultsSchema, metadata[DEFAULTS_KEY] ?? "");
}
