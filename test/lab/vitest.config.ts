// npm run test:lab. See docs/testing.md.
import { fileURLToPath } from "node:url";
import { defineConfig } from "vitest/config";
import { labKernel, whyNoLab } from "./kernel.js";
import { labPool } from "./pool.js";

const CONFORMANCE = ["test/core/**/*.test.ts", "test/guest/**/*.test.ts"];
const NETWORKED = "test/**/*.net.test.ts";
const SLOW_MS = 900_000;

const root = fileURLToPath(new URL("../..", import.meta.url));
let order = 0;

/** One boot of the lab runs all of a project's files. */
const project = (name: string, test: object) => ({
  root,
  oxc: { target: "es2022" },
  test: {
    name,
    pool: labPool(),
    isolate: false,
    maxWorkers: 1,
    sequence: { groupOrder: ++order },
    testTimeout: SLOW_MS,
    hookTimeout: SLOW_MS,
    exclude: [NETWORKED],
    ...test,
  },
});

function pairing(vmm: string, transport: string) {
  const name = `${vmm}+${transport}`;
  if (vmm === "firecracker" && !process.env.AGENTENV_FIRECRACKER) {
    console.warn(`Skipping ${name}: AGENTENV_FIRECRACKER names no binary.`);
    return [];
  }
  const env = { AGENTENV_VMM: vmm, AGENTENV_TRANSPORT: transport };
  return [project(name, { include: CONFORMANCE, env })];
}

const standard = () => [
  project("ublk", { include: ["test/volume/ublk*.test.ts"] }),
  ...pairing("firecracker", "ublk"),
  ...pairing("firecracker", "fuse"),
  ...pairing("qemu", "ublk"),
];

/** Whatever files the command line names, on the pairing that the environment names. */
const chosen = () => [
  project("plain", { include: ["test/**/*.test.ts"] }),
  project("networked", {
    include: [NETWORKED],
    exclude: [],
    isolate: true,
    pool: labPool(["unshare", "--net", "--mount"]),
    env: { AGENTENV_TEST_ISOLATED: "1" },
  }),
];

export default defineConfig(async () => {
  const why = await whyNoLab();
  if (why) {
    console.warn(`Skipping the lab's tests: ${why}.`);
    return { root, test: { include: [], passWithNoTests: true } };
  }
  await labKernel();
  const projects =
    process.env.AGENTENV_VMM || process.env.AGENTENV_TRANSPORT ? chosen() : standard();
  return { root, test: { projects, globalSetup: "test/lab/prepare.ts", teardownTimeout: 120_000 } };
});
