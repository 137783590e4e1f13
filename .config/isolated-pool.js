import { spawnSync } from "node:child_process";
import { ForksPoolWorker } from "vitest/node";

const flags = ["--net", "--mount", ...(process.getuid() === 0 ? [] : ["--map-root-user"])];

/** A worker in network and mount namespaces of its own, for test/support/world.ts to furnish. */
class IsolatedWorker extends ForksPoolWorker {
  name = "isolated";

  start() {
    if (spawnSync("unshare", [...flags, "true"]).status !== 0) return super.start();
    const node = process.execPath;
    this.execArgv = [...flags, node, ...this.execArgv];
    this.env = { ...this.env, AGENTENV_TEST_ISOLATED: "1" };
    // The base class forks `process.execPath` before its first await, and has no option for it.
    process.execPath = "unshare";
    try {
      return super.start();
    } finally {
      process.execPath = node;
    }
  }
}

export const isolatedPool = {
  name: "isolated",
  createPoolWorker: (options) => new IsolatedWorker(options),
};
