/** A snapshot's record gains layers when `save` or `push` flushes its disks. */
import { rm } from "node:fs/promises";
import { expect, test } from "vitest";
import { diskKey } from "../../src/machine/disk/clean-disks.js";
import type { Checkpoint } from "../../src/store/checkpoint.js";
import { openBareHome, type BareHome } from "./support/bare-home.js";
import { usePaths } from "./support/stores.js";

const newPath = usePaths();

async function takeUnnamed(at: BareHome): Promise<string> {
  await using checkpoint = await at.grow(null, { seed: 1, kib: 16 });
  const { id } = at.snapshots.adopt(checkpoint).metadata;
  await at.snapshots.durable(id);
  return id;
}

const flushTo = (clean: Checkpoint) => async (checkpoint: Checkpoint) =>
  checkpoint.setCleanDisks([clean.memory]);

test("a runtime that has read a record before it was saved keeps its new layers", async () => {
  const path = newPath();
  await using other = await openBareHome(path);
  {
    await using at = await openBareHome(path);
    const id = await takeUnnamed(at);
    for (const each of [at, other]) await each.layers.sweeper.sweep();
    await using clean = await at.grow(null, { seed: 7, kib: 16 });
    await at.snapshots.save(id, "saved", undefined, flushTo(clean));
  }
  await other.layers.sweeper.sweep();
  expect(await other.layersOf("saved")).toHaveLength(2);
  await other.check("saved");
});

test("a store's collector keeps an unused layer that a record gains while it runs", async () => {
  const store = { url: newPath() };
  await using at = await openBareHome(newPath(), store);
  const id = await takeUnnamed(at);
  await at.snapshots.push(id, {});
  await at.take("unused", null, 7);
  await at.push("unused");
  await using clean = await at.snapshots.open("unused");
  await at.delete("unused");
  await at.settle();

  await using collector = await openBareHome(newPath(), store);
  const { objects } = collector.layers.remote!.store;
  const put = objects.put.bind(objects);
  // Its first write is a deletion mark.
  objects.put = async (...args) => {
    objects.put = put;
    await at.snapshots.push(id, {}, flushTo(clean));
    await at.settle();
    await at.layers.remote!.leases.release();
    return put(...args);
  };
  await collector.gc();
  expect(await collector.layersOf(id)).toHaveLength(2);
  await collector.check(id);
});

test("saving a pushed snapshot under its own name gives the store its clean disks", async () => {
  const store = { url: newPath() };
  await using at = await openBareHome(newPath(), store);
  await using other = await openBareHome(newPath(), store);
  await at.take("old", null, 1);
  await at.push("old");
  const id = await at.idOf("old");
  const foreign = { ...other, driver: { identity: { name: "another" } } };
  const keyOfRepair = await diskKey(foreign, id);

  await using clean = await at.grow(null, { seed: 7, kib: 16 });
  await at.snapshots.save(id, "old", undefined, flushTo(clean));
  expect(await other.layersOf("old")).toHaveLength(2);
  expect(await diskKey(foreign, id)).not.toBe(keyOfRepair);
});

test("a save on another host keeps the clean disks that the store gains meanwhile", async () => {
  const store = { url: newPath() };
  await using at = await openBareHome(newPath(), store);
  await using other = await openBareHome(newPath(), store);
  const id = await takeUnnamed(at);
  await at.snapshots.push(id, {});
  await using clean = await at.grow(null, { seed: 7, kib: 16 });
  other.layers.remote!.catalog.checkName = () => at.snapshots.push(id, {}, flushTo(clean));
  await other.snapshots.save(id, "named");
  expect(await other.layersOf("named")).toHaveLength(2);
});

test("a snapshot that has lost its clean disks opens with a warning, and a save flushes it again", async () => {
  const path = newPath();
  {
    await using at = await openBareHome(path);
    await using clean = await at.grow(null, { seed: 7, kib: 16 });
    await at.snapshots.save(await takeUnnamed(at), "saved", undefined, flushTo(clean));
    await rm(at.home.path("layers", (await at.layersOf("saved"))[1]!.id));
  }
  {
    await using at = await openBareHome(path);
    await at.check("saved");
    expect(at.warnings.map(String)).toEqual([expect.stringContaining("without the flushed disks")]);
    await using clean = await at.grow(null, { seed: 8, kib: 16 });
    await at.snapshots.save(await at.idOf("saved"), "saved", undefined, flushTo(clean));
  }
  await using at = await openBareHome(path);
  await using checkpoint = await at.snapshots.open("saved");
  expect([checkpoint.cleanDisks?.length, at.warnings]).toEqual([1, []]);
});
