/** The options that several classes share, and their limits. */
import { z } from "zod";
import { isId } from "../common/ids.js";
import type { OnProgress } from "../common/progress.js";
import { progressSchema, signalSchema, text } from "../common/validate.js";

/** For every call that can take long. */
export interface Abortable {
  /** Cancels this call alone, and leaves nothing of it behind. */
  signal?: AbortSignal;
}

/** For every call that moves data. */
export interface Watchable extends Abortable {
  onProgress?: OnProgress;
}

const MOST_METADATA_BYTES = 64 * 1024;

export const abortableSchema = z.strictObject({ signal: signalSchema });

export const watchableSchema = z.strictObject({ signal: signalSchema, onProgress: progressSchema });

export const metadataSchema = z
  .record(z.string(), z.string())
  .refine(
    (labels) => Buffer.byteLength(JSON.stringify(labels)) <= MOST_METADATA_BYTES,
    `must take at most ${MOST_METADATA_BYTES} bytes`,
  );

/** A name or an id to look up. */
export const referenceSchema = text.pipe(z.string().min(1).max(256));

export const nameSchema = referenceSchema.refine(
  (name) => !isId("snp", name),
  "must not look like an id",
);
