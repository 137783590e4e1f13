import { homedir } from "node:os";
import { join } from "node:path";

/** Where tests keep what is slow to make. It is safe to delete. */
export const testCache = join(
  process.env.XDG_CACHE_HOME || join(homedir(), ".cache"),
  "agentenv-test",
);
