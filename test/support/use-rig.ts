import { afterAll, beforeAll } from "vitest";
import { openRig, type Rig, type RigOptions } from "./rig.js";

/** Opens a rig for the tests of a file, and closes it after them. */
export function useRig(o?: RigOptions): Rig {
  const rig = {} as Rig;
  beforeAll(async () => void Object.assign(rig, await openRig(o)));
  afterAll(() => rig[Symbol.asyncDispose]?.());
  return rig;
}
