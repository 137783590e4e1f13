import { expect, onTestFinished, test, vi } from "vitest";
import { Runtime, Snapshot, unwrap } from "../../src/index.js";
import { failureOf } from "../support/rig.js";
import { openBareHome } from "./support/bare-home.js";
import { newHost } from "./support/hosts.js";
import { usePaths } from "./support/stores.js";

const newPath = usePaths();

test.for([
  [{ store: "gs://bucket" }, /"store".*gs:\/\/bucket/],
  [{ store: { url: "/shared", readDeadlineMs: 0 } }, /"store.readDeadlineMs"/],
  [{ cacheMiB: 1 }, /"cacheMiB".*16/],
] as const)("Runtime.open refuses %j", async ([options, message]) => {
  const error = await failureOf(Runtime.open({ ...options, home: newPath() }));
  expect(error.code).toBe("invalid_argument");
  expect(error.message).toMatch(message);
});

test("AGENTENV_STORE names the store, and calls that need one say so", async () => {
  const [url, home] = [newPath(), newPath()];
  await using source = await openBareHome(newPath(), { url });
  await source.take("a", null, 1);
  await source.push("a");
  onTestFinished(() => void vi.unstubAllEnvs());
  vi.stubEnv("AGENTENV_STORE", url);
  await using host = await newHost({});
  expect(await unwrap(Snapshot.get("a", { runtime: host.runtime }))).toMatchObject({ name: "a" });
  expect(await unwrap(host.runtime.gc({ store: true, dryRun: true }))).toEqual({
    dryRun: true,
    freedBytes: 0,
    home: { layers: 0, bytes: 0 },
    store: { layers: 0, bytes: 0, heldBytes: 0 },
  });
  const lonely = await failureOf(host.runtime.gc({ abandonedAfterMs: 2 ** 32 }));
  expect(lonely.message).toMatch(/"abandonedAfterMs".*needs "store"/);

  vi.stubEnv("AGENTENV_STORE", "");
  {
    await using at = await openBareHome(home);
    await at.take("local", null, 1);
  }
  await using alone = await newHost({ home });
  const { runtime } = alone;
  const snapshot = await unwrap(Snapshot.get("local", { runtime }));
  for (const call of [snapshot.push(), runtime.gc({ store: true })]) {
    const error = await failureOf(call);
    expect([error.code, error.message]).toEqual([
      "invalid_state",
      expect.stringMatching(/AGENTENV_STORE/),
    ]);
  }
});
