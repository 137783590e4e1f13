import { execFile } from "node:child_process";
import { promisify } from "node:util";

/** For the new VMMs of a fork. */
const MARGIN_MIB = 512;

/**
 * Touches and frees the host memory that a copy of `mib` is about to take. A host that is itself a
 * virtual machine may give its free pages back, and their next touch then costs far more than the
 * copy. Without this, a sample's time would follow what the one before it happened to free.
 */
export async function warmHostMemory(mib: number): Promise<void> {
  const block = [`bs=${mib + MARGIN_MIB}M`, "count=1", "iflag=fullblock"];
  await promisify(execFile)("dd", ["if=/dev/zero", "of=/dev/null", ...block]);
}
