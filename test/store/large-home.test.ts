import { readdirSync, writeFileSync } from "node:fs";
import { expect, test, vi } from "vitest";
import { newId, sha256 } from "../../src/common/ids.js";
import { encodeRecord } from "../../src/store/format/record.js";
import { openBareHome, type BareHome } from "./support/bare-home.js";
import { usePaths } from "./support/stores.js";

const newPath = usePaths();

function addLayer({ home }: BareHome) {
  const id = sha256(newId("snp"));
  writeFileSync(home.path("layers", id), "");
  return id;
}

/** Copies of one snapshot's record, each with an empty layer of its own. */
async function addSnapshots(at: BareHome, count: number) {
  await at.take("first", null, 1);
  const { manifest } = await at.snapshots.record("first");
  const added = Array.from({ length: count }, () => ({ id: newId("snp"), layer: addLayer(at) }));
  for (const { id, layer } of added) {
    const memory = { ...manifest.memory, layers: [{ id: layer, bytes: 1 }] };
    const record = { manifest: { ...manifest, id, memory }, name: null, templateKey: null };
    writeFileSync(at.home.path("snapshots", id), encodeRecord({ ...record, owner: null }));
  }
  await at.layers.sweeper.sweep();
  return added;
}

function countScans({ home }: BareHome) {
  const list = vi.spyOn(home, "list");
  return () => list.mock.calls.filter(([folder]) => folder === "snapshots").length;
}

test("deletions in a large home share sweeps, and the last one's layers go too", async () => {
  const path = newPath();
  const layers = () => readdirSync(`${path}/layers`);
  let last;
  {
    await using at = await openBareHome(path);
    const added = await addSnapshots(at, 4800);
    const [scans, before] = [countScans(at), layers().length];
    for (const { id } of added.slice(0, 101)) await at.snapshots.delete(id);
    // A sweep for each deletion would scan 202 times.
    expect(scans()).toBeLessThan(70);
    await expect.poll(() => layers().length, { timeout: 30_000 }).toBe(before - 101);
    last = added.at(-1)!;
    await at.snapshots.delete(last.id);
    // A process that exits now must leave its folder, so that the next runtime sweeps.
    expect(at.layers.sweeper.hasUnfinishedSweep).toBe(true);
  }
  expect(layers()).not.toContain(last.layer);
});

test("a sweep's batches grow with the home", async () => {
  await using at = await openBareHome(newPath());
  await addSnapshots(at, 6400);
  const before = readdirSync(at.home.path("layers")).length;
  for (let count = 0; count < 1000; count++) addLayer(at);
  const scans = countScans(at);
  const sweeping = at.layers.sweeper.sweep();
  expect(at.layers.sweeper.hasUnfinishedSweep).toBe(true);
  await sweeping;
  // One to find the candidates, and one for every 201 of them.
  expect(scans()).toBe(6);
  expect(readdirSync(at.home.path("layers"))).toHaveLength(before);
});
