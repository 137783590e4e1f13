/** Frees what nothing refers to in a home. Most of that goes by itself; this finds the rest. */
import { lstat, readdir, readFile, rm } from "node:fs/promises";
import { join } from "node:path";
import { throwIfAborted } from "../common/abort.js";
import { ignoring } from "../common/errors.js";
import { layerIdsIn } from "./layer-id.js";
import type { Home } from "./home.js";
import type { Layers } from "./layers.js";
import { reap } from "./reap.js";
import type { SandboxRecords } from "./sandbox-records.js";
import type { Snapshots } from "./snapshots.js";

export interface HomeParts {
  home: Home;
  layers: Layers;
  snapshots: Snapshots;
  records: SandboxRecords;
}

const sum = (numbers: number[]): number => numbers.reduce((total, each) => total + each, 0);

async function diskBytes(path: string): Promise<number> {
  const status = await lstat(path).catch(ignoring("ENOENT"));
  const names = status?.isDirectory() ? await readdir(path).catch(ignoring("ENOENT")) : [];
  const below = await Promise.all((names ?? []).map((name) => diskBytes(join(path, name))));
  return (status?.isFile() ? 512 * status.blocks : 0) + sum(below);
}

/** The paths of the records that will not keep their layers. */
async function spentRecords(parts: HomeParts, signal?: AbortSignal): Promise<Set<string>> {
  const { home, layers, snapshots, records } = parts;
  const spent = new Set<string>();
  for (const { owner, manifest } of await snapshots.catalog.list()) {
    if (owner && !(await home.isAlive(owner))) spent.add(home.path("snapshots", manifest.id));
  }
  for (const id of await records.stale(signal)) spent.add(home.path("paused", id));

  // A cached build step stays for as long as it costs no layer of its own.
  const builds = (await home.list("builds")).map((name) => home.path("builds", name));
  const needed = await layers.sweeper.named(new Set([...spent, ...builds]));
  const stored = new Set(
    [...(await home.list("layers")), ...(await home.list("holds"))].map((name) =>
      name.slice(0, 64),
    ),
  );
  for (const path of builds) {
    const ids = layerIdsIn((await readFile(path, "latin1").catch(ignoring("ENOENT"))) ?? "");
    if (ids.some((id) => stored.has(id) && !needed.has(id))) spent.add(path);
  }
  return spent;
}

export async function collectHome(
  parts: HomeParts,
  o: { dryRun: boolean; cache: boolean; signal?: AbortSignal },
): Promise<{ layers: number; bytes: number }> {
  const { home, layers, snapshots, records } = parts;
  const { sweeper, spares, remote } = layers;
  await sweeper.idle();
  const spent = await spentRecords(parts, o.signal);
  const unused = await sweeper.unused(spent);
  const paths = unused.flatMap((id) => [id, `${id}.sums`].map((name) => home.path("layers", name)));
  for (const id of await home.list("runtimes")) {
    if (!(await home.isAlive(id))) paths.push(home.path("runtimes", id));
  }
  let bytes = 0;
  for (const path of paths) bytes += await diskBytes(path);
  if (o.dryRun)
    return { layers: unused.length, bytes: bytes + (o.cache ? await home.cache.usedBytes() : 0) };

  throwIfAborted(o.signal);
  await reap(home, snapshots.catalog, sweeper);
  await records.tidy(o.signal);
  for (const path of spent)
    if (path.startsWith(home.path("builds"))) await rm(path, { force: true });
  await sweeper.sweep();
  const cached = await home.cache.usedBytes();
  if (remote) await spares.trim(remote.layers, o.cache ? 0 : undefined, o.signal);
  bytes += Math.max(0, cached - (await home.cache.trim(o.cache ? 0 : undefined)));
  return { layers: unused.length, bytes };
}
