// What without-root.test.ts runs as another user, on a copy of a home that has a template.
import { join } from "node:path";
import { Runtime, Sandbox, unwrap } from "../../src/index.js";

await using runtime = await unwrap(Runtime.open({ home: join(process.env.HOME, "home") }));
const { confinement, copyLimitBytes } = runtime.engine.driver;
await using sandbox = await unwrap(Sandbox.create(process.argv[2], { runtime }));
// Enough that the fork reads from the frozen VMM.
const dirty = `dd if=/dev/zero of=/dev/shm/bulk bs=64k count=${copyLimitBytes / 65536}`;
await unwrap(sandbox.exec(`${dirty} && echo kept >/note`, { check: true }));
await using fork = await unwrap(sandbox.fork({ count: 2 }));
await unwrap(sandbox.pause());
await unwrap(sandbox.resume());
const notes = await Promise.all(
  [sandbox, ...fork].map((each) => unwrap(each.files.readText("/note"))),
);
console.log(JSON.stringify({ isRoot: process.geteuid() === 0, notes, gap: confinement.gap }));
