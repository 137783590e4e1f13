import { z } from "zod";
import { runtimeSchema } from "../api/runtime.js";
import { originSchema } from "../api/sandbox-options.js";
import type { InRuntime, Snapshot, Template } from "../index.js";

/** What {@link createE2bHandler} takes. */
export interface E2bOptions extends InRuntime {
  /** What clients must send. Some versions of the SDKs accept only `e2b_` followed by hex digits. */
  apiKey: string;
  /** What a client's template name stands for. Other names are looked up in the home. */
  templates?: Readonly<Record<string, Template | Snapshot | string>>;
  /** What `getHost` ends in, with the port. Unless given, the host that the client called. */
  domain?: string;
  /** Keeps every sandbox's network off. Otherwise, as on E2B, it is on unless the client says no. */
  offline?: boolean;
}

/** @internal The key's form is checked apart from this, so that no message shows it. */
export const optionsSchema = z.strictObject({
  apiKey: z.string(),
  runtime: runtimeSchema,
  templates: z.record(z.string(), originSchema).default({}),
  domain: z
    .string()
    .regex(/^[\w.-]+(:\d+)?$/, "expected a host name, perhaps with a port, and no scheme")
    .optional(),
  offline: z.boolean().default(false),
});
