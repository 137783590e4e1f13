/** npm run soak -- [--seed N] [--lifetimes N] [--processes N] */
import assert from "node:assert/strict";
import { fork } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, readdir, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { Runtime, Sandbox, Snapshot, unwrap } from "../../src/index.js";
import { leftovers, seedHome } from "../../test/support/rig.js";
import { bundleScript } from "../../test/support/scripts.js";
import { seeded } from "../../test/support/seeded.js";
import { Ledger } from "./ledger.js";
import type { News } from "./resources.js";

const option = (fallback: string) => ({ type: "string", default: fallback }) as const;
const { values } = parseArgs({
  options: { seed: option("1"), lifetimes: option("2000"), processes: option("3") },
});
const HANG_MS = process.env.AGENTENV_TEST_LAB ? 900_000 : 180_000;
/** V8 keeps the heap that it has grown, and the C allocator its arenas. */
const RSS_SLACK_MIB = 64;

const root = await mkdtemp(join(tmpdir(), "agentenv-soak-"));
const [home, store, ledger] = ["home", "store", "ledger"].map((name) => join(root, name)) as [
  string,
  string,
  string,
];
const templateId = await seedHome(home);
const layersAtStart = await readdir(join(home, "layers"));
const script = await bundleScript("bench/soak/worker.ts");
const random = seeded(Number(values.seed));
const folders: string[] = [];
const tally = new Map<string, number>();
const count = (what: string): unknown => tally.set(what, (tally.get(what) ?? 0) + 1);
let lifetimes = 0;
const done = (): boolean => lifetimes >= Number(values.lifetimes);

/** Runs one worker to its end. One that is `doomed` is killed, at a random moment of a random move. */
async function runWorker(doomed: boolean): Promise<void> {
  const worker = fork(script, [home, store, ledger, templateId, `${random(2 ** 31)}`], {
    execArgv: ["--expose-gc"],
  });
  const hang = setTimeout(() => assert.fail(`Worker ${worker.pid} hangs`), HANG_MS);
  let movesLeft = doomed ? 5 + random(60) : Infinity;
  worker.on("message", (news: News) => {
    hang.refresh();
    if ("folder" in news) return void folders.push(news.folder);
    if ("before" in news) {
      console.log("a worker at rest, early and at the end:", news.before, news.after);
      assert.ok(news.after.descriptors <= news.before.descriptors, "descriptors leak");
      assert.ok(news.after.threads <= news.before.threads, "threads leak");
      return assert.ok(news.after.rssMiB <= news.before.rssMiB + RSS_SLACK_MIB, "memory leaks");
    }
    count(`${news.move}: ${news.outcome}`);
    if (
      Math.floor((lifetimes += news.lifetimes) / 200) >
      Math.floor((lifetimes - news.lifetimes) / 200)
    ) {
      console.log(`${lifetimes} lifetimes`);
    }
    if (--movesLeft === 0) setTimeout(() => worker.kill("SIGKILL"), random(500));
    else if (done() && movesLeft > 0) worker.send("stop", () => undefined);
  });
  const [code] = await once(worker, "exit");
  clearTimeout(hang);
  if (worker.killed) count("host process killed");
  else assert.equal(code, 0, "a worker failed");
}

// The first worker is never killed, so that a slow leak has the whole run to show.
await Promise.all(
  Array.from({ length: Number(values.processes) }, async (_, index) => {
    while (!done()) await runWorker(index > 0);
  }),
);

{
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
for (const folder of folders) assert.deepEqual(await leftovers(folder, home), []);
assert.deepEqual(await readdir(join(home, "layers")), layersAtStart, "the home has grown");
await rm(root, { recursive: true });
console.table(Object.fromEntries([...tally].sort()));
console.log(`Seed ${values.seed}: ${lifetimes} lifetimes, with no wrong byte, hang or leak`);
