import { execFile } from "node:child_process";
import { promisify } from "node:util";

/** The largest capture and the new VMMs of its fork. Every sample gets the same. */
const WARM_MIB = 2560;

/**
 * Touches and frees the host memory that a capture is about to take. A host that is itself a
 * virtual machine may give its free pages back, and their next touch then costs far more than the
 * copy. Without this, a sample's time would follow what the one before it happened to free.
 */
export async function warmHostMemory(): Promise<void> {
  const block = [`bs=${WARM_MIB}M`, "count=1", "iflag=fullblock"];
  await promisify(execFile)("dd", ["if=/dev/zero", "of=/dev/null", ...block]);
}
