import { mkdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, beforeAll, expect, test } from "vitest";
import { Sandbox, Snapshot, unwrap } from "../../src/index.js";
import { builtPackage, launch } from "../support/built-package.js";
import { useRig } from "../support/use-rig.js";

const rig = useRig();
let built: Awaited<ReturnType<typeof builtPackage>>;
beforeAll(async () => void (built = await builtPackage()));
afterAll(() => built[Symbol.asyncDispose]());

const FIXTURE = `
import { appendFileSync } from "node:fs";
import { sandboxFixture } from "agentenv/testing";
export const fixture = sandboxFixture((sandbox) => {
  appendFileSync("prepares", "x");
  return sandbox.files.write("/state", "prepared");
}, { from: process.env.TEMPLATE });`;

const testFile = (runner: string, name: string) => `
import assert from "node:assert";
import { test } from "${runner}";
import { unwrap } from "agentenv";
import { fixture } from "./fixture.js";
test("Case ${name}", { timeout: 120_000 }, async (t) => {
  const sandbox = await unwrap(fixture.create(t));
  assert.equal(await unwrap(sandbox.files.readText("/state")), "prepared");
  await unwrap(sandbox.files.write("/state", "touched by ${name}"));
  assert.notEqual("${name}", "bad");
});`;

const VITEST = ["../node_modules/vitest/vitest.mjs", "run", "--maxWorkers=2"];

test.for([
  ["Vitest's processes", "vitest", [...VITEST, "--pool=forks"]],
  ["Vitest's threads", "vitest", [...VITEST, "--pool=threads"]],
  ["node:test", "node:test", ["--test", "--test-concurrency=2"]],
] as const)("%s prepare once a run, and keep what failed", async ([, runner, args]) => {
  const cwd = join(built.root, "suite");
  await rm(cwd, { recursive: true, force: true });
  await mkdir(cwd);
  await writeFile(join(cwd, "fixture.js"), FIXTURE);
  // The library is a dependency to its users, which Vitest leaves to Node.
  await writeFile(
    join(cwd, "vitest.config.js"),
    "export default { test: { server: { deps: { external: [/dist/] } } } }",
  );
  for (const name of ["bad", "good", "late"]) {
    await writeFile(join(cwd, `${name}.test.js`), testFile(runner, name));
  }

  const env = { AGENTENV_HOME: rig.home, AGENTENV_KEEP_FAILED: "1", TEMPLATE: rig.template.id };
  const { code, stdout, stderr } = await launch(process.execPath, [...args], { cwd, env }).ended;
  const report = stdout + stderr;
  expect(code, report).toBe(1);
  expect(report).toMatch(/1 failed \| 2 passed|pass 2\n. fail 1/);
  expect(await readFile(join(cwd, "prepares"), "utf8")).toBe("x");

  const { runtime } = rig;
  const name = new RegExp(`agentenv --home ${rig.home} shell (failed-case-bad-\\w+)`).exec(
    report,
  )?.[1];
  expect(name, report).toBeDefined();
  const kept = await unwrap(Snapshot.get(name!, { runtime }));
  await using reopened = await unwrap(Sandbox.create(kept));
  expect(await unwrap(reopened.files.readText("/state"))).toBe("touched by bad");
  await unwrap(kept.delete());

  // The snapshot of the run before this one has gone.
  const names = (await unwrap(Snapshot.list({ runtime }))).map((snapshot) => snapshot.name);
  expect(names).toEqual([expect.stringMatching(/^fixture-/)]);
});
