import { createHash } from "node:crypto";

/** Incompressible bytes that are the same on every run. */
export function seededBytes(seed: number, size: number): Buffer {
  return createHash("shake256", { outputLength: size }).update(`${seed}`).digest();
}
