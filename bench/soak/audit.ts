/** What must be true of a home and its store once the soak's processes have gone. */
import assert from "node:assert/strict";
import { readdir, utimes } from "node:fs/promises";
import { join, relative } from "node:path";
import { Runtime, Sandbox, Snapshot, unwrap } from "../../src/index.js";
import { leftovers } from "../../test/support/rig.js";
import { Ledger } from "./ledger.js";

export interface Places {
  home: string;
  store: string;
  ledger: string;
}

const list = (folder: string): Promise<string[]> => readdir(folder).catch(() => []);

/** What the soak must leave as it found it. */
export async function holdings({ home }: Places): Promise<Record<string, string[]>> {
  return {
    layers: await list(join(home, "layers")),
    snapshots: await list(join(home, "snapshots")),
    paused: await list(join(home, "paused")),
    devices: await list("/sys/class/ublk-char"),
  };
}

/** Checks each paused sandbox and named snapshot against the ledger, and deletes it. */
async function checkAndClear({ home, store, ledger }: Places): Promise<void> {
  await using runtime = await unwrap(Runtime.open({ home, store }));
  const known = new Ledger(ledger);
  for (const { id } of await unwrap(Sandbox.list({ runtime }))) {
    await using sandbox = await unwrap(Sandbox.resume(id, { runtime }));
    await known.recognise(id, sandbox);
  }
  for (const snapshot of await unwrap(Snapshot.list({ runtime }))) {
    await using sandbox = await unwrap(Sandbox.create(snapshot));
    await known.recognise(snapshot.name ?? "", sandbox);
    await unwrap(snapshot.delete());
  }
}

/** The files that a collected store holds, beside its own mark and the list of its homes. */
async function leftInStore({ home, store }: Places): Promise<string[]> {
  await using runtime = await unwrap(Runtime.open({ home, store }));
  // A collector cannot tell a killed writer's draft from a live one's until it is an hour old.
  const anHourAgo = new Date(Date.now() - 3_601_000);
  for (const name of await list(join(store, "drafts"))) {
    await utimes(join(store, "drafts", name), anHourAgo, anHourAgo);
  }
  await unwrap(runtime.gc({ store: true }));
  const entries = await readdir(store, { recursive: true, withFileTypes: true });
  return entries
    .filter((entry) => entry.isFile())
    .map((entry) => relative(store, join(entry.parentPath, entry.name)))
    .filter((key) => key !== "store" && !key.startsWith("homes/"));
}

/** `folders` are those of every runtime that took part. */
export async function audit(places: Places, folders: string[], atStart: object): Promise<void> {
  await checkAndClear(places);
  for (const folder of folders) assert.deepEqual(await leftovers(folder, places.home), []);
  assert.deepEqual(await holdings(places), atStart);
  assert.deepEqual(await leftInStore(places), []);
}
