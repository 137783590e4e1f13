import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { describe, expect, it } from "vitest";
import { MiB } from "../../src/common/units.js";
import { Sandbox, unwrap, type LifecycleEvent } from "../../src/index.js";
import { installPages, sh } from "../support/guest-tools.js";
import { exitOf, failureOf, SMALL, vmmPid } from "../support/rig.js";
import { useRig } from "../support/use-rig.js";

const rig = useRig();

describe("metrics", () => {
  it("count no free memory as used while the balloon reports it", async () => {
    await using sandbox = await rig.create();
    await installPages(sandbox);
    await sh(sandbox, "pages fill /ram/data 256 1 && rm /ram/data");
    // The kernel starts to report freed pages after two seconds.
    for (const end = Date.now() + 3000; Date.now() < end;) {
      expect((await unwrap(sandbox.metrics())).memory.usedBytes / MiB).toBeLessThan(96);
    }
  });

  it("follow what a guest does, and keep their totals from VMM to VMM", async () => {
    await using sandbox = await rig.create();
    await installPages(sandbox);
    const idle = await unwrap(sandbox.metrics());
    expect(idle.network).toEqual({ sentBytes: 0, receivedBytes: 0, denied: 0, connections: 0 });
    expect(idle.memory.totalBytes / MiB).toBeGreaterThan(0.8 * SMALL.memoryMiB);
    expect(idle.disk.totalBytes / MiB).toBeGreaterThan(0.8 * SMALL.diskMiB);

    await sh(sandbox, "pages fill /ram/data 96 1 && pages disk /data 32 1");
    const busy = await unwrap(sandbox.metrics());
    expect(busy.cpuMs).toBeGreaterThan(idle.cpuMs);
    for (const field of ["privateBytes", "proportionalBytes", "usedBytes"] as const) {
      expect((busy.memory[field] - idle.memory[field]) / MiB, field).toBeGreaterThan(80);
    }
    expect(busy.memory.dirtyBytes / MiB).toBeGreaterThan(96);
    for (const field of ["writtenBytes", "usedBytes"] as const) {
      expect((busy.disk[field] - idle.disk[field]) / MiB, field).toBeGreaterThanOrEqual(32);
      expect((busy.disk[field] - idle.disk[field]) / MiB, field).toBeLessThan(36);
    }

    const [fork, during] = await Promise.all([unwrap(sandbox.fork()), unwrap(sandbox.metrics())]);
    await using _ = fork;
    expect(during.cpuMs).toBeGreaterThanOrEqual(busy.cpuMs);
    await sh(fork.children[0]!, "pages sum /ram/data");
    const child = await unwrap(fork.children[0]!.metrics());
    expect(child.memory.sharedBytes / MiB).toBeGreaterThan(96);
    expect(child.memory.privateBytes / MiB).toBeLessThan(96);
    expect(child.disk.writtenBytes / MiB).toBeLessThan(4);

    await unwrap(sandbox.rollback(rig.template.snapshot));
    await unwrap(sandbox.pause());
    expect((await failureOf(sandbox.metrics())).code).toBe("invalid_state");
    await unwrap(sandbox.resume());
    expect((await unwrap(sandbox.metrics())).cpuMs).toBeGreaterThan(during.cpuMs);
  });
});

describe("lifecycle events", () => {
  it("tell of each step, to listeners and to the diagnostics channel alike", async () => {
    const [heard, published]: LifecycleEvent[][] = [[], []];
    const publish = (event: unknown) => void published!.push(event as LifecycleEvent);
    subscribe("agentenv:lifecycle", publish);
    rig.runtime.once("lifecycle", () => Promise.reject(new Error("a careless listener")));
    rig.runtime.on("lifecycle", (event) => heard!.push(event));

    const sandbox = await rig.create();
    await using snapshot = await unwrap(sandbox.snapshot({ wait: "usable" }));
    await using fork = await unwrap(sandbox.fork());
    const child = fork.children[0]!;
    await unwrap(child.pause());
    await unwrap(Sandbox.kill(child.id, { runtime: rig.runtime }));
    await failureOf(sandbox.resume());
    process.kill(vmmPid(rig.runtime, sandbox), "SIGKILL");
    await exitOf(sandbox);
    await unwrap(sandbox.rollback(snapshot));
    await unwrap(sandbox.setTtl(1));
    await exitOf(sandbox);
    await unwrap(sandbox.kill());
    unsubscribe("agentenv:lifecycle", publish);

    const [source, other] = [{ sandboxId: sandbox.id, error: null }, { sandboxId: child.id }];
    expect(heard).toMatchObject([
      { type: "create", ...source, snapshotId: rig.template.id },
      { type: "snapshot", ...source, snapshotId: snapshot.id },
      { type: "create", ...other, snapshotId: fork.snapshot.id },
      { type: "fork", ...source, snapshotId: fork.snapshot.id, childIds: [child.id] },
      { type: "pause", ...other },
      { type: "kill", ...other },
      { type: "resume", ...source, error: { code: "invalid_state" } },
      { type: "crash", ...source, error: { code: "vmm_lost" }, durationMs: 0 },
      { type: "rollback", ...source, snapshotId: snapshot.id },
      { type: "expire", ...source },
      { type: "kill", ...source },
    ]);
    expect(heard![3]!.durationMs).toBeGreaterThanOrEqual(fork.timings.readyMs);
    expect(published).toEqual(heard);
    expect(rig.warnings.map(({ code }) => code)).toContain("callback_failed");
  });
});
