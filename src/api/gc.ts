import { z } from "zod";
import { signalSchema } from "../common/validate.js";
import type { Engine } from "../machine/engine.js";
import { collectHome } from "../store/collect.js";
import { collectStore } from "../store/remote/collect.js";
import { noStore } from "../store/remote/store.js";
import type { Abortable } from "./options.js";

/** What {@link Runtime.gc} takes. */
export interface GcOptions extends Abortable {
  /** Also frees, in the store, the layers that no manifest names and no home needs. */
  store?: boolean;
  /** Also empties the cache. What is in use is fetched again. */
  cache?: boolean;
  /** Only says what would be freed. */
  dryRun?: boolean;
  /**
   * With `store`: a home that no runtime has had open for this long counts as lost, and no longer
   * keeps layers in the store. At least an hour. Without it, no home ever counts as lost.
   */
  abandonedAfterMs?: number;
}

/** What {@link Runtime.gc} freed, or in a dry run would free. */
export interface GcReport {
  dryRun: boolean;
  /** In the home and the store together. */
  freedBytes: number;
  home: { layers: number; bytes: number };
  /** Null unless it was asked for. `heldBytes` stay only because some home reads or needs them. */
  store: { layers: number; bytes: number; heldBytes: number } | null;
}

/** Well above the time between a home's signs of life, and the error of a clock. */
const LEAST_ABANDONED_MS = 3_600_000;

/** @internal */
export const gcSchema = z
  .strictObject({
    store: z.boolean().default(false),
    cache: z.boolean().default(false),
    dryRun: z.boolean().default(false),
    abandonedAfterMs: z.number().min(LEAST_ABANDONED_MS).optional(),
    signal: signalSchema,
  })
  .refine((o) => o.store || o.abandonedAfterMs === undefined, {
    path: ["abandonedAfterMs"],
    message: 'it needs "store"',
  });

/** @internal */
export async function collect(engine: Engine, o: z.infer<typeof gcSchema>): Promise<GcReport> {
  const { remote } = engine.layers;
  if (o.store && !remote) throw noStore("collect in the store");
  const home = await collectHome(engine, o);
  const store = o.store && remote ? await collectStore(remote, o) : null;
  return { dryRun: o.dryRun, freedBytes: home.bytes + (store?.bytes ?? 0), home, store };
}
