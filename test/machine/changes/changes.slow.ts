import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { readTree } from "../../../src/guest/tree.js";
import { Sandbox, Template, unwrap } from "../../../src/index.js";
import { sh } from "../../support/guest-tools.js";
import { failureOf, SMALL } from "../../support/rig.js";
import { useRig } from "../../support/use-rig.js";
import { shortenReadTimeout, SILENT_READER } from "./read-timeout.js";
import { checkSeeded, linesOf } from "./support.js";
import { treeTemplate } from "./template.js";

const rig = useRig({ build: treeTemplate });
const seeds = (process.env.AGENTENV_TEST_SEEDS ?? "2,3,4").split(",").map(Number);
const SUPERBLOCK = 1024;

test.for(seeds)("seed %i matches a full comparison in every round", (seed) =>
  checkSeeded(rig, seed, [10, 40, 400, 10]),
);

test("the template stays the point of comparison through a pause and a larger disk", async () => {
  await using sandbox = await rig.create();
  await sh(sandbox, "echo new > /app/src/b");
  await unwrap(sandbox.pause());
  expect(linesOf(await unwrap(sandbox.changes()))).toEqual(["added file /app/src/b"]);
  expect(sandbox.state).toBe("paused");
  await unwrap(sandbox.resume());
  await unwrap(sandbox.reboot({ diskMiB: 2 * SMALL.diskMiB }));
  expect(linesOf(await unwrap(sandbox.changes()))).toEqual(["added file /app/src/b"]);
});

test("a superblock with another meaning makes it compare everything", async () => {
  await using sandbox = await rig.create();
  await sh(sandbox, `echo new > /app/src/b; tamper poke ${SUPERBLOCK + 0x68} 1`);
  expect(linesOf(await unwrap(sandbox.changes()))).toEqual(["added file /app/src/b"]);
});

test.for([
  ["another seed for the hashes of names", `tamper poke ${SUPERBLOCK + 0xec} 1`, "corrupt"],
  ["no magic number", `tamper poke ${SUPERBLOCK + 0x38} 0`, "corrupt"],
  ["inline data", `tamper poke ${SUPERBLOCK + 0x61} 0x82`, "incompatible"],
  ["folders 1,100 deep", "mkdir -p $(printf 'd/%.0s' $(seq 1100))", "too_large"],
] as const)("a disk with %s is the guest's fault", async ([, command, code]) => {
  await using sandbox = await rig.create();
  await sh(sandbox, command);
  expect(await failureOf(sandbox.changes())).toMatchObject({ code, fault: "guest" });
});

async function sandboxOfTemplateAfter(command: string): Promise<Sandbox> {
  const options = { ...SMALL, runtime: rig.runtime, network: "off" } as const;
  const template = await unwrap(Template.from(rig.template).run(command).build(options));
  return await unwrap(Sandbox.create(template));
}

test("a template with inline data is the caller's fault", async () => {
  await using sandbox = await sandboxOfTemplateAfter(`tamper poke ${SUPERBLOCK + 0x61} 0x82`);
  const error = await failureOf(sandbox.changes());
  expect(error).toMatchObject({ code: "incompatible", fault: "caller" });
  expect(error.message).toContain("the template's disk");
});

test("a slow index is the host's fault, and a slow list the guest's", async () => {
  await using sandbox = await sandboxOfTemplateAfter("touch /not-indexed");
  const failureWithNoTime = async () => {
    using _ = shortenReadTimeout(0);
    return await failureOf(sandbox.changes());
  };
  const slowIndex = { code: "unavailable", fault: "host", retryable: true };
  expect(await failureWithNoTime()).toMatchObject(slowIndex);
  expect(await unwrap(sandbox.changes())).toEqual([]);
  expect(await failureWithNoTime()).toMatchObject({ code: "too_large", fault: "guest" });
});

test("a silent reader ends a copy and a download, and a slow destination does not", async () => {
  await using sandbox = await rig.create();
  await using snapshot = await unwrap(sandbox.snapshot());
  {
    using _ = shortenReadTimeout(0);
    const copy = sandbox.files.copyFrom(snapshot, "/tree", "/copy");
    expect(await failureOf(copy)).toMatchObject(SILENT_READER);
    const download = snapshot.download("/tree", `${rig.home}/download`);
    expect(await failureOf(download)).toMatchObject(SILENT_READER);
  }
  using _ = shortenReadTimeout(5000);
  let size = 0;
  await snapshot.withFiles(undefined, async (reader) => {
    for await (const entry of readTree(reader, "/app/large")) {
      await setTimeout(8000);
      if (entry.type === "file") for await (const data of entry.body) size += data.length;
    }
  });
  expect(size).toBe(Number(await sh(sandbox, "wc -c < /app/large")));
});

test("a copy from a disk follows its template's links, and refuses those that the sandbox made", async () => {
  await using sandbox = await rig.create();
  await using grader = await rig.create();
  await sh(sandbox, "rm -r /app/tests; ln -s src /app/tests");
  await using snapshot = await unwrap(sandbox.snapshot());
  await unwrap(grader.files.copyFrom(snapshot, "/app/link", "/copy"));
  expect(await sh(grader, "cat /copy/a")).toBe("code");
  await unwrap(sandbox.pause());
  for (const [source, path] of [
    [snapshot, "/app/tests"],
    [sandbox, "/app/tests/a"],
  ] as const) {
    const error = await failureOf(grader.files.copyFrom(source, path, "/other"));
    expect(error).toMatchObject({ code: "invalid_argument", fault: "guest" });
    expect(error.message).toContain('"/app/tests" is a symbolic link to "src"');
  }
});

test("a link on the way to under is the fault of whoever made it", async () => {
  await using sandbox = await rig.create();
  await sh(sandbox, "rm -r /app/tests; ln -s src /app/tests");
  await using since = await unwrap(sandbox.snapshot());
  for (const [under, fault] of [
    ["/app/tests/a", "guest"],
    ["/app/link/a", "caller"],
  ]) {
    const error = await failureOf(sandbox.changes({ since, under }));
    expect(error).toMatchObject({ code: "invalid_argument", fault });
  }
  const linked = await unwrap(Template.from(since).build());
  const error = await failureOf(sandbox.changes({ since: linked.snapshot, under: "/app/tests/a" }));
  expect(error).toMatchObject({ code: "invalid_argument", fault: "caller" });
});

test("an abort ends the call, and leaves the sandbox running", async () => {
  await using sandbox = await rig.create();
  for (const ms of [1, 100, 400]) {
    const ended = await sandbox.changes({ signal: AbortSignal.timeout(ms) });
    expect(ended.isOk() ? ended.value : ended.error.code).toEqual(ended.isOk() ? [] : "aborted");
  }
  expect(await sh(sandbox, "echo on")).toBe("on");
});
