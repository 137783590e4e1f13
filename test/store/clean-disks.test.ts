/** A snapshot's record gains layers when `save` or `push` flushes its disks. Collectors must see them. */
import { expect, test } from "vitest";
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
