import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import * as paths from "../../src/host/paths.js";
import { Runtime, Sandbox, Template, unwrap } from "../../src/index.js";
import { sh } from "../support/guest-tools.js";
import { failureOf, SMALL } from "../support/rig.js";

test("a named template of a release with another agent is still found by its inputs", async () => {
  const home = await mkdtemp(join(tmpdir(), "agentenv-home-"));
  onTestFinished(() => rm(home, { recursive: true }));
  await using runtime = await unwrap(Runtime.open({ home }));
  const options = { ...SMALL, name: "kept", runtime };

  const { nativePath } = paths;
  const agent = join(home, "earlier-agent");
  await writeFile(agent, Buffer.concat([await readFile(nativePath("agent")), Buffer.of(0)]));
  const earlierRelease = vi
    .spyOn(paths, "nativePath")
    .mockImplementation((name) => (name === "agent" ? agent : nativePath(name)));
  const made = await unwrap(Template.base(options));
  expect(earlierRelease).toHaveBeenCalledWith("agent");
  earlierRelease.mockRestore();

  const found = await unwrap(Template.base(options));
  expect(found.id).toBe(made.id);
  await using sandbox = await unwrap(Sandbox.create(found));
  expect(await sh(sandbox, "echo works")).toBe("works");
  expect((await failureOf(Template.base({ ...options, vcpus: 2 }))).code).toBe("already_exists");
});
