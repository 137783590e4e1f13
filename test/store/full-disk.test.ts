import { execFileSync, spawnSync } from "node:child_process";
import { mkdir, rm, statfs, truncate, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, onTestFinished, test, type TestContext } from "vitest";
import { toAgentEnvError } from "../../src/common/errors.js";
import { KiB } from "../../src/common/units.js";
import { withSbin } from "../support/namespace.js";
import { openBareHome } from "./support/bare-home.js";
import { checkAftermath, prepare, scenarios, type ScenarioName } from "./support/scenarios.js";
import { usePaths } from "./support/stores.js";

const newPath = usePaths();

/** Mounts something at a new path until the test ends, or skips the test. */
async function mount(t: TestContext, what: string, args: string[]): Promise<string> {
  const path = newPath();
  await mkdir(path);
  t.skip(spawnSync("mount", [...args, path]).status !== 0, `this user cannot mount ${what}`);
  onTestFinished(() => void execFileSync("umount", ["-l", path]));
  return path;
}

function makeExt4(image: string, size: string): void {
  const format = ["-q", "-O", "^has_journal", "-b", "4096", "-N", "256"];
  execFileSync("mkfs.ext4", [...format, image, size], { env: withSbin });
}

/** A small file system, and a way to leave only so many bytes of it free. */
async function smallDisk(t: TestContext) {
  const path = await mount(t, "a small file system", ["-t", "tmpfs", "-o", "size=6m", "small"]);
  const filler = join(path, "filler");
  return {
    path,
    async leave(bytes: number) {
      await writeFile(filler, "");
      const { bavail, bsize } = await statfs(path);
      await writeFile(filler, Buffer.alloc(bavail * bsize));
      await truncate(filler, bavail * bsize - bytes);
    },
    free: () => rm(filler),
  };
}

test.for(Object.keys(scenarios) as ScenarioName[])(
  "a disk that fills at each step, under the home and the store: %s",
  async (name, t) => {
    const disk = await smallDisk(t);
    const [home, store] = [`${disk.path}/home`, { url: `${disk.path}/store` }];
    await prepare(name, home, store);
    let failures = 0;
    {
      await using at = await openBareHome(home, store);
      for (let finished = false; !finished;) {
        await disk.leave(failures * 4 * KiB);
        const error = await scenarios[name].act(at).catch(toAgentEnvError);
        if (error) expect(error).toMatchObject({ code: "no_space", retryable: true });
        await disk.free();
        await at.check("a");
        finished = !error;
        if (error) failures++;
      }
      for (const warning of at.warnings) expect(warning.code).toBe("no_space");
    }
    // Deleting needs no space. A compaction that finds none is left out, and the next one makes up.
    expect(failures > 0).toBe(name !== "delete, evict and collect");
    await checkAftermath(name === "compaction" ? "snapshot" : name, home, store, {
      finished: true,
    });
  },
);

test("a cache on a disk that is nearly full makes room by evicting", async (t) => {
  const [disk, store] = [await smallDisk(t), { url: newPath() }];
  await using source = await openBareHome(newPath(), store);
  await source.take("a", null, 1, 12 * KiB);
  await source.push("a");
  await using small = await openBareHome(`${disk.path}/home`, store, 1024);
  await small.check("a");

  await small.gc({ cache: true });
  await disk.leave(0);
  await expect(small.check("a")).rejects.toMatchObject({ code: "no_space" });
  await disk.free();
  await small.check("a");
});

test("closing fails if a named snapshot is lost, and keeps those that were durable", async (t) => {
  const disk = await smallDisk(t);
  await using at = await openBareHome(`${disk.path}/home`);
  await at.take("kept", null, 1);
  await disk.leave(0);
  for (const name of ["lost", "gone"]) {
    await using checkpoint = await at.grow("kept", { seed: 2, kib: 16 });
    at.snapshots.adopt(checkpoint, { name, lock: await at.snapshots.reserve(name) });
  }
  await expect(at.snapshots.close()).rejects.toMatchObject({
    code: "no_space",
    message: expect.stringMatching(/lost the snapshots.*(?=.*"lost")(?=.*"gone")/),
  });
  expect((await at.snapshots.list()).map(({ name }) => name)).toEqual(["kept"]);
  expect(await at.home.list("locks")).toEqual([]);
  await at.check("kept");
});

test("closing saves a named snapshot in the space that the unnamed ones give up", async (t) => {
  const disk = await smallDisk(t);
  await using at = await openBareHome(`${disk.path}/home`);
  {
    await using unnamed = await at.grow(null, { seed: 1, kib: 512 });
    await at.snapshots.durable(at.snapshots.adopt(unnamed).metadata.id);
    await disk.leave(0);
    await using named = await at.grow(null, { seed: 2, kib: 16 });
    at.snapshots.adopt(named, { name: "a", lock: await at.snapshots.reserve("a") });
  }
  await at.snapshots.close();
  await at.check("a");
});

test("a home's first collection works on a full disk, in the store too", async (t) => {
  const [disk, store] = [await smallDisk(t), { url: newPath() }];
  await using other = await openBareHome(newPath(), store);
  await other.take("a", null, 1);
  await other.push("a");
  await other.delete("a");
  await using at = await openBareHome(`${disk.path}/home`, store);
  await disk.leave(0);
  expect(await at.gc({ dryRun: true, cache: true })).toMatchObject({ store: { layers: 1 } });
  expect(await at.gc({ abandonedAfterMs: 3_600_000 })).toMatchObject({ store: { layers: 1 } });

  await writeFile(at.home.path("layers", "0".repeat(64)), "");
  expect(await at.gc({ cache: true })).toMatchObject({ home: { layers: 1 } });
  expect(await at.home.list("layers")).toEqual([]);
});

test("a home on a full ext4 disk still opens, so that it can be cleared", async (t) => {
  const image = newPath();
  makeExt4(image, "4m");
  const disk = await mount(t, "a loop device", ["-o", "loop", image]);
  const home = join(disk, "home");
  {
    await using at = await openBareHome(home);
    await at.take("a", null, 1);
  }
  // Unlike a file's data, a folder can take the very last block.
  const fill =
    "dd if=/dev/zero of=filler bs=4k; sync -f .; n=0; while mkdir $((n += 1)); do :; done";
  expect(`${spawnSync("sh", ["-c", fill], { cwd: disk }).stderr}`).toMatch(/mkdir.*No space/);
  {
    await using at = await openBareHome(home);
    await at.gc();
  }
  await using at = await openBareHome(home);
  await at.delete("a");
  expect(await at.home.list("layers")).toEqual([]);
});

test("a layer whose write-back failed is never called durable", async (t) => {
  // A thin disk: the file system on it learns that it is full only when it writes back.
  const disk = await smallDisk(t);
  const image = join(disk.path, "image");
  makeExt4(image, "64m");
  const path = await mount(t, "a loop device", ["-o", "loop,errors=continue", image]);
  await using at = await openBareHome(join(path, "home"));
  await at.take("before", null, 1);
  execFileSync("sync", ["-f", path]);

  await disk.leave(0);
  await using checkpoint = await at.grow("before", { seed: 2, kib: 512 });
  await expect(checkpoint.commit(at.layers)).rejects.toThrow(/Cannot sync a layer/);
  await disk.free();
  await expect(checkpoint.commit(at.layers)).rejects.toMatchObject({ code: "snapshot_lost" });
  await at.take("after", "before", 3);
  await at.check("after");
});
