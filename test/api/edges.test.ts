import { createReadStream } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { Template, unwrap } from "../../src/index.js";
import { failureOf } from "../support/rig.js";
import { useRig } from "../support/use-rig.js";

const rig = useRig();

test("a listener gets the context that it was added with", async () => {
  await using sandbox = await rig.create();
  const heard: string[] = [];
  function hear(this: { name: string }, state: string): void {
    heard.push(`${this.name} ${state}`);
  }
  sandbox.once("state", hear, { name: "first" }).on("state", hear, { name: "second" });
  await unwrap(sandbox.pause());
  await unwrap(sandbox.kill());
  expect(heard).toEqual(["first paused", "second paused", "second killed"]);
});

test("files.write takes charge of a stream, also when it refuses the call", async () => {
  await using sandbox = await rig.create();
  for (const [path, options, code] of [
    ["/file", {}, "callback_failed"],
    ["", {}, "invalid_argument"],
    ["/file", { mode: -1 }, "invalid_argument"],
  ] as const) {
    for (const name of code === "callback_failed"
      ? ["absent"]
      : [`snapshots/${rig.template.id}`, "absent"]) {
      const stream = createReadStream(join(rig.home, name));
      expect((await failureOf(sandbox.files.write(path, stream, options))).code).toBe(code);
      expect(stream.destroyed).toBe(true);
    }
  }
});

test("a host path that cannot be used is the caller's fault, and is named", async () => {
  const { runtime, template, home } = rig;
  const [file, long] = [join(home, "snapshots", template.id), join(home, "x".repeat(300))];
  for (const [call, path] of [
    [() => template.snapshot.exportImage(`oci:${file}:tag`), file],
    [() => Template.fromImage(`oci:${long}`, { runtime }), long],
    [() => Template.fromImage(`docker-archive:${long}`, { runtime }), long],
    [() => Template.fromDockerfile(long, { runtime }), long],
  ] as const) {
    const error = await failureOf(call());
    expect.soft(error).toMatchObject({ fault: "caller", message: expect.stringContaining(path) });
  }
});
