import { Sandbox, SandboxNotFoundError, Template } from "e2b";
import { afterEach, describe, expect, it } from "vitest";
import { Sandbox as Native, unwrap } from "../../src/index.js";
import { vmmPid } from "../support/rig.js";
import { API_KEY, eventually, transcript, useServer } from "./server.js";

const server = useServer();

const listed = async (options = {}) =>
  (await Sandbox.list(options).nextItems()).map((each) => each.sandboxId);
const becomes = (box: Sandbox, state: string) =>
  eventually(async () => expect((await box.getInfo()).state).toBe(state));

afterEach(async () => {
  for (const id of await listed()) await Sandbox.kill(id);
  expect(await unwrap(Native.list({ runtime: server.rig.runtime }))).toEqual([]);
});

describe("a sandbox", () => {
  it("is described, measured and killed", async () => {
    const box = await Sandbox.create({ metadata: { task: "1" }, timeoutMs: 600_000 });
    const info = await box.getInfo();
    expect(info).toMatchObject({ name: "base", state: "running", memoryMB: 512 });
    expect(info.metadata).toEqual({ task: "1" });
    expect(Math.round((+info.endAt - +info.startedAt) / 10_000)).toBe(60);

    const [sample] = await box.getMetrics();
    expect(sample!.memUsed).toBeGreaterThan(0);
    expect(sample!.memCache).toBeGreaterThan(0);
    expect(sample!.memTotal).toBeLessThanOrEqual(512 << 20);
    expect(await box.getMetrics({ end: new Date(+info.startedAt - 5000) })).toEqual([]);

    const sleeper = await box.commands.run("sleep 600", { background: true });
    expect(await box.kill()).toBe(true);
    await expect(sleeper.wait()).rejects.toThrow(/sandbox was killed/);
    expect([await box.isRunning(), await box.kill()]).toEqual([false, false]);
    await expect(box.connect()).rejects.toBeInstanceOf(SandboxNotFoundError);
  });

  it("has a time-out that connecting only lengthens", async () => {
    const box = await Sandbox.create({ timeoutMs: 200_000 });
    const { endAt } = await box.getInfo();
    await box.connect({ timeoutMs: 1000 });
    expect((await box.getInfo()).endAt).toEqual(endAt);
    await box.connect({ timeoutMs: 90 * 86_400_000 });
    expect(+(await box.getInfo()).endAt).toBeGreaterThan(Date.now() + 89 * 86_400_000);
    await box.setTimeout(0);
    await expect(box.connect()).rejects.toBeInstanceOf(SandboxNotFoundError);
  });

  it("keeps its processes through a pause, and is resumed once by many", async () => {
    const box = await Sandbox.create();
    const { pid } = await box.pty.create({ cols: 80, rows: 24, onData() {} });
    await box.pty.sendInput(pid, Buffer.from("kept=yes\n"));
    expect([await box.pause(), await box.pause(), await box.isRunning()]).toEqual([
      true,
      false,
      false,
    ]);
    await expect(box.commands.run("true")).rejects.toBeInstanceOf(SandboxNotFoundError);

    await Promise.all([1, 2, 3].map(() => Sandbox.connect(box.sandboxId)));
    const screen = transcript();
    await box.pty.connect(pid, { onData: screen.add });
    await box.pty.sendInput(pid, Buffer.from("echo got-$kept\n"));
    expect(await screen.until("got-yes")).toContain("echo");
  });

  it("pauses at its time-out if asked to, and wakes for traffic if asked to", async () => {
    const [still, light] = await Promise.all(
      [false, true].map((autoResume) =>
        Sandbox.create({ timeoutMs: 1000, lifecycle: { onTimeout: "pause", autoResume } }),
      ),
    );
    await Promise.all([becomes(still!, "paused"), becomes(light!, "paused")]);
    expect(await still!.isRunning()).toBe(false);
    expect((await light!.commands.run("echo up")).stdout).toBe("up\n");

    // The second connect comes while the TTL's own pause is under way.
    for (const waitsForTtl of [false, true]) {
      const expired = new Promise<void>((resolve) =>
        server.rig.runtime.on("lifecycle", ({ type }) => type === "expire" && resolve()),
      );
      await light!.setTimeout(0);
      if (waitsForTtl) await expired;
      await light!.connect();
      expect((await light!.commands.run("echo again")).stdout).toBe("again\n");
    }
  });

  it("is gone once its guest has crashed", async () => {
    const box = await Sandbox.create();
    await expect(box.commands.run("reboot -f; sleep 600", { user: "root" })).rejects.toThrow();
    await expect(box.connect()).rejects.toBeInstanceOf(SandboxNotFoundError);
    await eventually(async () =>
      expect(await unwrap(Native.list({ runtime: server.rig.runtime }))).toEqual([]),
    );
  });

  it("reports a failure of the host as that, and not as a timeout", async () => {
    const { runtime, warnings } = server.rig;
    const box = await Sandbox.create();
    const sleeper = await box.commands.run("sleep 600", { background: true });
    process.kill(vmmPid(runtime, { id: box.sandboxId } as Native), "SIGKILL");
    const hostFailure = { name: "SandboxError", message: expect.stringContaining("SIGKILL") };
    await expect(sleeper.wait()).rejects.toMatchObject(hostFailure);
    await expect(box.commands.run("true")).rejects.toMatchObject(hostFailure);
    await expect(box.files.read("/etc/passwd")).rejects.toMatchObject(hostFailure);
    expect(await box.isRunning()).toBe(false);

    expect(warnings.find(({ code }) => code === "vmm_lost")?.message).toContain(box.sandboxId);
    const metrics = await server.send("/metrics", { headers: { "x-api-key": API_KEY } });
    expect(metrics.text).toContain('agentenv_e2b_crashes_total{fault="host"} 1');
    await eventually(async () => expect(await unwrap(Native.list({ runtime }))).toEqual([]));
  });

  it("forks, without disturbing its commands", async () => {
    const box = await Sandbox.create({ metadata: { group: "g" }, envs: { KEPT: "1" } });
    const cat = await box.commands.run("cat", { background: true, stdin: true });
    await box.files.write("state", "parent");
    const [first, second] = (await box.fork({ count: 2 })) as Sandbox[];
    await first!.files.write("state", "first");
    expect((await second!.commands.run("cat state; echo $KEPT")).stdout).toBe("parent1\n");
    expect(await listed({ query: { metadata: { group: "g" } } })).toHaveLength(3);
    await cat.sendStdin("still here");
    await cat.closeStdin();
    expect((await cat.wait()).stdout).toBe("still here");
  });

  it("outlives the handler if it was paused or pauses, with the same token", async () => {
    const [paused, pausing, plain] = await Promise.all([
      Sandbox.create({ metadata: { n: "1" } }),
      Sandbox.create({ timeoutMs: 3600_000, lifecycle: { onTimeout: "pause", autoResume: true } }),
      Sandbox.create(),
    ]);
    await pausing.files.write("note", "kept");
    await paused.pause();
    await server.restart();
    // Each auto-resume gives it the timeout that it was created with.
    const hoursLeft = async () => (+(await pausing.getInfo()).endAt - Date.now()) / 3600_000;
    expect(await pausing.files.read("note")).toBe("kept");
    expect(await hoursLeft()).toBeCloseTo(1, 1);
    await pausing.setTimeout(7200_000);
    await pausing.pause();
    expect(await pausing.isRunning()).toBe(true);
    expect(await hoursLeft()).toBeCloseTo(1, 1);
    expect(await plain.isRunning()).toBe(false);
    expect(await paused.getInfo()).toMatchObject({ state: "paused", metadata: { n: "1" } });

    await unwrap(Native.kill(paused.sandboxId, { runtime: server.rig.runtime }));
    await expect(paused.getInfo()).rejects.toBeInstanceOf(SandboxNotFoundError);
  });
});

describe("listing", () => {
  it("filters, orders and pages, and hides the host's own sandboxes", async () => {
    await using own = await server.rig.create();
    const odd = { "a&b=c": "100% +ü" };
    const { sandboxId: first } = await Sandbox.create({ metadata: odd });
    const { sandboxId: second } = await Sandbox.create("other");
    await Sandbox.pause(first);
    expect(await listed()).toEqual([second, first]);
    expect(await listed({ query: { metadata: odd } })).toEqual([first]);
    expect(await listed({ query: { state: ["running"] } })).toEqual([second]);
    expect(await listed({ query: { template: "base" } })).toEqual([first]);
    expect(await listed({ query: { startedAfter: new Date(Date.now() + 1000) } })).toEqual([]);

    const pages = Sandbox.list({ limit: 1, order: "asc" });
    expect((await pages.nextItems())[0]!.sandboxId).toBe(first);
    await Sandbox.kill(first);
    expect((await pages.nextItems())[0]!.sandboxId).toBe(second);
    expect(pages.hasNext).toBe(false);
    expect([await Sandbox.kill(own.id), own.state]).toEqual([false, "running"]);
  });
});

describe("snapshots", () => {
  it("are kept, renewed under a name, listed and deleted", async () => {
    const box = await Sandbox.create();
    const take = async (text: string, name?: string) => {
      await box.files.write("state", text);
      return (await box.createSnapshot({ name })).snapshotId;
    };
    const [unnamed, named] = [await take("1"), await take("2", "team/env")];
    expect(await take("3", "team/env")).toBe(named);
    await using own = await server.rig.create();
    await unwrap(own.snapshot({ name: "hosts-own" }));
    await expect(take("4", "hosts-own")).rejects.toThrow(/host's templates/);
    await server.restart();

    const states = [unnamed, named].map(async (id) =>
      (await Sandbox.create(id)).files.read("state"),
    );
    expect(await Promise.all(states)).toEqual(["1", "3"]);
    expect(await box.listSnapshots().nextItems()).toEqual([
      { snapshotId: named, names: ["team/env"] },
      { snapshotId: unnamed, names: [] },
    ]);
    expect(await Sandbox.listSnapshots({ name: "team/env:default" }).nextItems()).toHaveLength(1);

    const deleted = [];
    for (const id of [unnamed, named, named, "hosts-own", server.rig.template.id]) {
      deleted.push(await Sandbox.deleteSnapshot(id));
    }
    expect(deleted).toEqual([true, true, false, false, false]);
    expect([await Template.exists("hosts-own"), await Template.exists(named)]).toEqual([
      true,
      false,
    ]);
  });
});
