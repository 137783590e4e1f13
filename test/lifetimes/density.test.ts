import { execFileSync } from "node:child_process";
import { describe, expect, it } from "vitest";
import { Cleanup } from "../../src/common/cleanup.js";
import { MiB } from "../../src/common/units.js";
import { Sandbox, unwrap } from "../../src/index.js";
import { installPages, sh } from "../support/guest-tools.js";
import { Model } from "../support/model.js";
import { SMALL } from "../support/rig.js";
import { seeded } from "../support/seeded.js";
import { useRig } from "../support/use-rig.js";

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
    await expect.poll(returned, { timeout: 150_000, interval: 250 }).toBeGreaterThan(FREED_MIB / 2);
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

  it("takes no more of the host's than its size, and gives deleted files back", async (test) => {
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
    const discards = (await sh(sandbox, "cat /sys/block/vda/queue/discard_max_bytes")) !== "0";
    test.skip(!discards, `${rig.runtime.info.vmm}'s disks have no discard`);
    await expect.poll(() => hostMiB() - before, { timeout: 60_000 }).toBeLessThan(8);
  }, 900_000);
});
