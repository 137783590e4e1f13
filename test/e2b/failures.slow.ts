/** What becomes of clients' sandboxes when the host fails, or the server stops at a bad moment. */
import { spawn } from "node:child_process";
import { once } from "node:events";
import { text } from "node:stream/consumers";
import { setImmediate } from "node:timers/promises";
import { Sandbox } from "e2b";
import { errAsync } from "neverthrow";
import { afterEach, expect, onTestFinished, test, vi } from "vitest";
import { ignore } from "../../src/common/async.js";
import { AgentEnvError, Sandbox as Native, unwrap } from "../../src/index.js";
import type { SandboxStateMachine } from "../../src/machine/state-machine.js";
import { eventually, useServer } from "./server.js";

const server = useServer();

const FULL = new AgentEnvError("no_space", "The disk is full");
const stateOf = async (sandbox: Sandbox) => (await sandbox.getInfo()).state;
const warnings = () => server.rig.warnings.map(({ message }) => message).join("\n");
const spyOnPauses = () => vi.spyOn(server.rig.runtime.engine.records, "writePaused");

afterEach(async () => {
  vi.restoreAllMocks();
  const { runtime, warnings } = server.rig;
  for (const { id } of await unwrap(Native.list({ runtime }))) {
    await unwrap(Native.kill(id, { runtime }));
  }
  await server.restart();
  warnings.length = 0;
});

test.for([true, false])(
  "a failed pause at the timeout is tried again (keepMemory: %s)",
  async (keepMemory) => {
    const onTimeout = { action: "pause", keepMemory } as const;
    const sandbox = await Sandbox.create({ lifecycle: { onTimeout } });
    await sandbox.files.write("/kept", "yes");
    const pauses = spyOnPauses().mockRejectedValue(FULL);
    await sandbox.setTimeout(0);
    await sandbox.connect({ timeoutMs: 3600_000 });
    expect(+(await sandbox.getInfo()).endAt).toBeGreaterThan(Date.now() + 3000_000);
    expect(warnings()).toMatch(new RegExp(`${sandbox.sandboxId}.*disk is full`));

    await sandbox.setTimeout(0);
    await sandbox.connect({ timeoutMs: 1000 });
    pauses.mockRestore();
    await eventually(async () => expect(await stateOf(sandbox)).toBe("paused"));
    expect(await (await sandbox.connect()).files.read("/kept")).toBe("yes");
  },
);

test.for([[[]], [["--pause-on-exit"]]])(
  "a failed pause at SIGTERM is reported, and the earlier pause stays (%j)",
  async ([extraFlags]) => {
    const sandbox = await Sandbox.create({ lifecycle: { onTimeout: "pause" } });
    await sandbox.files.write("/kept", "earlier");
    await sandbox.pause();

    const source = (path: string) => new URL(`../../src/${path}`, import.meta.url);
    const failPauses = `
      import { SandboxRecords } from "${source("store/sandbox-records.ts").href}";
      SandboxRecords.prototype.writePaused = () => Promise.reject(new Error("${FULL.message}"));`;
    const imports = ["tsx", `data:text/javascript,${encodeURIComponent(failPauses)}`];
    const flags = ["--home", server.rig.home, "--port", "0", "--offline", ...extraFlags!];
    const cli = [source("cli/bin.ts").pathname, "e2b", ...flags];
    const other = spawn(process.execPath, [...imports.map((it) => `--import=${it}`), ...cli]);
    onTestFinished(() => void other.kill("SIGKILL"));
    const { E2B_API_URL: url } = JSON.parse(String(await once(other.stdout, "data")));
    const there = await Sandbox.connect(sandbox.sandboxId, { apiUrl: url, sandboxUrl: url });
    await there.files.write("/kept", "later");

    other.kill("SIGTERM");
    const [printed, [exitCode]] = await Promise.all([text(other.stderr), once(other, "exit")]);
    expect(printed).toMatch(new RegExp(`${sandbox.sandboxId}.*disk is full`));
    expect(exitCode).not.toBe(0);
    await server.restart();
    await eventually(async () => expect(await stateOf(sandbox)).toBe("paused"));
    expect(await (await sandbox.connect()).files.read("/kept")).toBe("earlier");
    await unwrap(server.rig.runtime.gc());
  },
);

test("onClose: pause keeps a sandbox whose resume or pause is under way", async () => {
  await server.restart({ onClose: "pause" });
  const sandbox = await Sandbox.create();
  await sandbox.pause();
  let restarting: Promise<void> | undefined;
  const startRestart = async () => {
    restarting = server.restart({ onClose: "pause" });
    await setImmediate();
  };

  const resume = Native.resume.bind(Native);
  vi.spyOn(Native, "resume").mockImplementationOnce((...args) =>
    resume(...args).map((resumed) => startRestart().then(() => resumed)),
  );
  await server
    .rest("POST", `/sandboxes/${sandbox.sandboxId}/connect`, { timeout: 600 })
    .catch(ignore);
  await restarting;
  expect(await stateOf(sandbox)).toBe("running");

  const { records } = server.rig.runtime.engine;
  const writePaused = records.writePaused.bind(records);
  spyOnPauses().mockImplementationOnce((record) => startRestart().then(() => writePaused(record)));
  await server.rest("POST", `/sandboxes/${sandbox.sandboxId}/pause`, {}).catch(ignore);
  await restarting;
  expect(await stateOf(sandbox)).toBe("paused");
});

test("a sandbox that does not resume after a restart is still served, and still times out", async () => {
  await server.restart({ onClose: "pause" });
  const create = () => Sandbox.create({ timeoutMs: 3600_000 });
  const [used, forked, paused] = [await create(), await create(), await create()];
  const [brief, { endAt }] = [await create(), await used.getInfo()];
  await brief.setTimeout(20_000);
  const resumes = vi.spyOn(Native, "resume").mockImplementation(() => errAsync(FULL));
  await server.restart();
  expect(await used.getInfo()).toMatchObject({ state: "paused", endAt });
  expect(warnings()).toMatch(new RegExp(`${used.sandboxId}.*disk is full`));
  await expect(used.commands.run("true")).rejects.toThrow(/disk is full/);
  expect(await paused.pause()).toBe(true);

  resumes.mockRestore();
  expect((await used.commands.run("echo back")).stdout).toBe("back\n");
  expect(Math.abs(+(await used.getInfo()).endAt - +endAt)).toBeLessThan(60_000);
  expect(await forked.fork()).toHaveLength(1);
  await eventually(async () => {
    const all = await unwrap(Native.list({ runtime: server.rig.runtime }));
    expect(all.map(({ id }) => id)).not.toContain(brief.sandboxId);
  });
  await server.restart();
  expect(await stateOf(paused)).toBe("paused");
});

test("sampling a sandbox's metrics lets it fall asleep", async () => {
  // Longer than the time between two readings.
  await server.restart({ sleepAfterMs: 7000 });
  const sandbox = await Sandbox.create();
  await sandbox.getMetrics();
  const machine = server.rig.runtime.engine.claimed.get(sandbox.sandboxId) as SandboxStateMachine;
  await vi.waitFor(() => expect(machine.asleep).toBe(true), { timeout: 60_000 });
  const samples = await sandbox.getMetrics();
  expect(samples.length).toBeGreaterThan(1);
  expect(samples.every(({ memCache }) => memCache > 0)).toBe(true);
  expect(machine.asleep).toBe(true);
});

test("an offline server turns off the network of a sandbox that was paused online", async () => {
  await server.restart({ offline: false });
  const sandbox = await Sandbox.create();
  await sandbox.pause();
  await server.restart({ offline: true });
  await (await sandbox.connect()).fork();
  const all = await unwrap(Native.list({ runtime: server.rig.runtime }));
  expect(all.map(({ network }) => network)).toEqual(["off", "off"]);
  expect((await sandbox.commands.run("ip route")).stdout).not.toContain("default");
});
