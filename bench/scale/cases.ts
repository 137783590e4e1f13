/** Each case makes an input of a given size, and passes the calls that take it to `measure`. */
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { newId, sha256 } from "../../src/common/ids.js";
import { Runtime, Sandbox, Snapshot, Template, unwrap } from "../../src/index.js";
import { encodeRecord } from "../../src/store/format/record.js";
import { Task } from "../../src/tasks/index.js";
import { composer, run } from "../../test/compose/stack/support.js";
import type { Scratch } from "../../test/image/support/tools.js";
import type { Rig } from "../../test/support/rig.js";
import { untilAsleep } from "../../test/support/sleep.js";

export interface Trial {
  rig: Rig;
  scratch: Scratch;
  size: number;
  measure<T>(this: void, name: string, work: () => PromiseLike<T>): Promise<T>;
}

const upTo = (count: number): number[] => [...Array(count).keys()];

/** Small files, a hundred to a folder. */
function tree(size: number): Record<string, string> {
  return Object.fromEntries(upTo(size).map((i) => [`tree/${Math.floor(i / 100)}/${i}`, `${i}\n`]));
}

async function checkTree(sandbox: Sandbox, size: number): Promise<void> {
  assert.equal(await run(sandbox, "find /tree -type f | wc -l"), `${size}`);
}

/** The records are copies of the template's, each with one more layer, which is empty and never read. */
async function snapshots({ rig, size, measure }: Trial): Promise<void> {
  const { home } = rig;
  const { manifest } = await rig.runtime.engine.snapshots.record(rig.template.id);
  await unwrap(rig.runtime.gc());
  await unwrap(rig.runtime.close());
  const newLayer = (): string => {
    const id = sha256(newId("snp"));
    for (const name of [id, `${id}.sums`]) writeFileSync(join(home, "layers", name), "");
    return id;
  };
  for (const _ of upTo(size)) {
    const [id, layers] = [newId("snp"), [...manifest.memory.layers, { id: newLayer(), bytes: 1 }]];
    const own = { ...manifest, id, parentId: manifest.id, memory: { ...manifest.memory, layers } };
    const record = { manifest: own, name: null, templateKey: null, owner: null };
    writeFileSync(join(home, "snapshots", id), encodeRecord(record));
  }

  await using runtime = await measure("open", () => unwrap(Runtime.open({ home })));
  const listed = await measure("list", () => unwrap(Snapshot.list({ runtime })));
  assert.equal(listed.length, size);
  upTo(size).forEach(newLayer);
  const freed = await measure("gc, which frees as many layers", () => unwrap(runtime.gc()));
  assert.equal(freed.home.layers, size);
  await measure("delete all, one by one", async () => {
    for (const snapshot of listed) await unwrap(snapshot.delete());
  });
}

async function upload({ rig, scratch, size, measure }: Trial): Promise<void> {
  const folder = join(scratch.folder(tree(size)), "tree");
  await using sandbox = await rig.create();
  await measure("upload", () => unwrap(sandbox.files.upload(folder, "/tree")));
  await checkTree(sandbox, size);
}

async function context({ rig, scratch, size, measure }: Trial): Promise<void> {
  const folder = scratch.folder(tree(size));
  const build = () =>
    unwrap(Template.from(rig.template).copy(join(folder, "tree"), "/tree").build());
  const template = await measure("build", build);
  await measure("build again, from the cache", build);
  await using sandbox = await unwrap(Sandbox.create(template));
  await checkTree(sandbox, size);
}

async function tasks({ scratch, size, measure }: Trial): Promise<void> {
  const task = Object.entries({
    "task.toml": "[agent]\ntimeout_sec = 60\n",
    "instruction.md": "Do it.\n",
    "environment/Dockerfile": "FROM busybox\nRUN true\n",
    "tests/test.sh": "true\n",
  });
  const files = upTo(size).flatMap((i) => task.map(([name, text]) => [`${i}/${name}`, text]));
  const folder = scratch.folder(Object.fromEntries(files));
  const listed = await measure("list", () => unwrap(Task.list(folder)));
  assert.equal(listed.filter(({ unsupported }) => unsupported === null).length, size);
}

async function services({ rig, scratch, size, measure }: Trial): Promise<void> {
  const service = { image: "busybox", command: "sleep infinity" };
  const stack = (count: number) => {
    const all = Object.fromEntries(upTo(count).map((i) => [`service${i}`, service]));
    const files = { "compose.yaml": JSON.stringify({ services: all }) };
    return unwrap(composer(rig, scratch).build(files));
  };
  const template = await measure("build and start", () => stack(size));
  await using sandbox = await measure("create", () => unwrap(Sandbox.create(template)));
  const running = (await unwrap(sandbox.services())).filter(({ state }) => state === "running");
  assert.equal(running.length, size);
}

async function sleepers({ rig, size, measure }: Trial): Promise<void> {
  const all: Sandbox[] = [];
  await measure("create and fall asleep", async () => {
    for (const _ of upTo(size)) all.push(await rig.create({ sleepAfterMs: 1 }));
    for (const sandbox of all) await untilAsleep(sandbox);
  });
  await measure("wake one", () => run(all[0]!, "true"));
  await measure("kill", () => Promise.all(all.map((sandbox) => unwrap(sandbox.kill()))));
}

/** By what they count, each with its usual size. */
export const CASES: Record<string, [size: number, run: (trial: Trial) => Promise<void>]> = {
  "snapshots in a home": [1000, snapshots],
  "files in an upload": [1000, upload],
  "files in a build context": [1000, context],
  "tasks in a set": [100, tasks],
  "services in a stack": [3, services],
  "sleeping sandboxes": [10, sleepers],
};
