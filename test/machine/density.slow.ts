import { execFileSync } from "node:child_process";
import { describe, expect, it } from "vitest";
import { Cleanup } from "../../src/common/cleanup.js";
import { MiB } from "../../src/common/units.js";
import { freeSpaceOf } from "../../src/guest/free-space.js";
import { Sandbox, unwrap } from "../../src/index.js";
import type { SandboxStateMachine } from "../../src/machine/state-machine.js";
import { installPages, sh } from "../support/guest-tools.js";
import { Model } from "../support/model.js";
import { SMALL } from "../support/rig.js";
import { seeded } from "../support/seeded.js";
import { useRig } from "../support/use-rig.js";

const PATIENT = { timeout: 150_000, interval: 250 };
const rig = useRig();

const privateMiB = async (sandbox: Sandbox) =>
  (await unwrap(sandbox.metrics())).memory.privateBytes / MiB;

describe("the balloon", () => {
  const FREED_MIB = 64;

  /** Touches memory and frees it with `inherited`, and waits until the host has most of it back. */
  async function touchAndFree(sandbox: Sandbox, seed: number, inherited: string): Promise<void> {
    await sh(sandbox, `pages fill /ram/scratch ${FREED_MIB} ${seed}`);
    const peak = await privateMiB(sandbox);
    await sh(sandbox, `rm -f /ram/scratch ${inherited}`);
    const returned = async () => peak - (await privateMiB(sandbox));
    await expect.poll(returned, PATIENT).toBeGreaterThan(FREED_MIB / 2);
  }

  it("gives memory back in every generation, and leaves memory and disk exact", async () => {
    await using all = new Cleanup();
    const random = seeded(4);
    let sandbox = all.use(await rig.create());
    await installPages(sandbox);
    let model = await Model.start(sandbox);
    const ancestors: (() => Promise<void>)[] = [];
    const ways: ((source: Sandbox) => Promise<Sandbox>)[] = [
      async (source) => all.use(await unwrap(source.fork({ capture: "live" }))).children[0]!,
      async (source) => all.use(await unwrap(source.fork({ capture: "sealed" }))).children[0]!,
      async (source) => {
        // Twice from one VMM, with pages given back in between.
        all.use(await unwrap(source.fork({ capture: "sealed" })));
        await touchAndFree(source, 9, "");
        return all.use(await unwrap(Sandbox.create(all.use(await unwrap(source.snapshot())))));
      },
      async (source) => {
        const child = all.use(await unwrap(source.fork())).children[0]!;
        await unwrap(child.pause().andThen(() => child.resume()));
        return child;
      },
    ];
    for (const [age, descend] of ways.entries()) {
      // What it frees was its parent's too, who must keep it. What it writes lands on freed pages.
      await touchAndFree(sandbox, age, `/ram/kept-${age - 1}`);
      const sum = await sh(
        sandbox,
        `pages fill /ram/kept-${age} 40 ${age} 2; pages sum /ram/kept-${age}`,
      );
      const expected = (model = await model.write(sandbox, random));
      const check = async (each: Sandbox) => {
        expect(await sh(each, `pages sum /ram/kept-${age}`)).toBe(sum);
        await expected.check(each);
      };
      const source = sandbox;
      sandbox = await descend(source);
      await check(sandbox);
      ancestors.push(() => check(source));
    }
    await touchAndFree(sandbox, 8, "/ram/kept-*");
    await model.check(sandbox);
    for (const check of ancestors) await check();
  }, 900_000);
});

describe("a guest's disk", () => {
  const hostMiB = () =>
    parseInt(execFileSync("du", ["-sk", rig.home], { encoding: "utf8" })) / 1024;

  it("takes no more of the host's than its size, and gives deleted files back", async () => {
    await using sandbox = await rig.create();
    await installPages(sandbox);
    await rig.runtime.engine.host.idle();
    const before = hostMiB();
    for (const seed of [1, 2]) {
      const { exitCode } = await unwrap(
        sandbox.exec(`pages disk /big ${SMALL.diskMiB + 64} ${seed}`),
      );
      expect(exitCode).not.toBe(0);
      expect(hostMiB() - before).toBeGreaterThan(0.8 * SMALL.diskMiB);
      expect(hostMiB() - before).toBeLessThanOrEqual(SMALL.diskMiB);
      await sh(sandbox, "rm /big; sync");
    }
    await expect.poll(() => hostMiB() - before, PATIENT).toBeLessThan(8);
  }, 900_000);

  it("gives deleted files back without discard too, and spares those that stay", async () => {
    await using sandbox = await rig.create();
    await installPages(sandbox);
    // Firecracker's disks never have it.
    await sh(sandbox, "mount -o remount,nodiscard /");
    const sums =
      "sync; echo 3 >/proc/sys/vm/drop_caches; for f in /[0-9]*[13579]; do pages sum $f; done";
    await sh(sandbox, "for n in $(seq 24); do pages disk /$n 2 $n; done");
    const expected = await sh(sandbox, sums);
    const writtenMiB = async () => (await unwrap(sandbox.metrics())).disk.writtenBytes / MiB;
    const full = await writtenMiB();
    await sh(sandbox, "rm /[0-9]*[02468] /[2468]; sync");
    await expect.poll(writtenMiB, PATIENT).toBeLessThan(full - 23);
    expect(await sh(sandbox, sums)).toBe(expected);
    await using fork = await unwrap(sandbox.fork());
    expect(await sh(fork.children[0]!, sums)).toBe(expected);
  }, 900_000);

  it("keeps what is written, or sealed, while the guest lists its free space", async () => {
    await using sandbox = await rig.create();
    await installPages(sandbox);
    const { session } = rig.runtime.engine.claimed.get(sandbox.id) as SandboxStateMachine;
    const sum = "echo 3 >/proc/sys/vm/drop_caches; pages sum /late";
    for (const [seed, seals] of [false, true].entries()) {
      await sh(sandbox, "rm -f /late; sync");
      let expected = "";
      await session.vmm.resources.disks[0]!.trim(async () => {
        const stale = await freeSpaceOf(session.guest);
        if (seals) await unwrap(sandbox.fork({ capture: "sealed" }).andThen((fork) => fork.kill()));
        expected = await sh(sandbox, `pages disk /late 4 ${seed}; sync; ${sum}`);
        return [...stale, 0, 2 ** 60, NaN, -1];
      });
      expect(await sh(sandbox, sum)).toBe(expected);
    }
  }, 900_000);
});
