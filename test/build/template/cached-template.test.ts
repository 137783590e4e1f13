// test/upgrade has the templates of the released library.
import { release } from "node:os";
import { expect, test, vi } from "vitest";
import { cachedTemplate } from "../../../src/build/template/cached-template.js";
import { hostCpu } from "../../../src/host/probes.js";
import { Sandbox, Template, unwrap } from "../../../src/index.js";
import { sh } from "../../support/guest-tools.js";
import { failureOf, SMALL } from "../../support/rig.js";
import { openBareHome } from "../../store/support/bare-home.js";
import { usePaths } from "../../store/support/stores.js";
import { newHost } from "../../store/support/hosts.js";

const newPath = usePaths();

test("a build that was interrupted while it moved a name finishes the move when it is repeated", async () => {
  await using at = await openBareHome(newPath());
  const { catalog } = at.snapshots;
  await using old = await at.grow(null, { seed: 1, kib: 16 });
  const manifest = await old.commit(at.layers);
  await catalog.write({ manifest, name: "t", templateKey: "of an earlier release", owner: null });
  const engine = { ...at, driver: { identity: manifest.vmm } };
  const make = () => at.grow(null, { seed: 1, kib: 16 });
  const build = () => cachedTemplate(engine, "inputs", { shape: manifest.shape, name: "t" }, make);

  const link = catalog.link.bind(catalog);
  vi.spyOn(catalog, "link").mockImplementationOnce(link).mockRejectedValueOnce(new Error("cut"));
  await expect(build()).rejects.toThrow("cut");
  const { id } = (await build()).manifest;
  expect([await at.idOf("t"), id === manifest.id]).toEqual([id, false]);
});

test("a template outlasts a change of host, and is built anew if that would break it", async () => {
  await using home = await newHost({});
  const { runtime } = home;
  const { engine } = runtime;
  const { host } = engine.driver.identity;
  const options = { ...SMALL, name: "kept", runtime };

  Object.assign(host, { xss: 0x1800 });
  const made = await unwrap(Template.base(options));
  const { manifest } = await engine.snapshots.record(made.id);
  expect(manifest.vmm.host).toMatchObject({
    kernel: release(),
    stepping: (await hostCpu()).stepping,
  });

  // Within one release the key tells inputs apart, even where the record does not.
  const request = { shape: manifest.shape, name: "kept" };
  const other = cachedTemplate(engine, "other inputs", request, () => expect.unreachable());
  await expect(other).rejects.toMatchObject({ code: "already_exists" });

  Object.assign(host, { kernel: "8.0.0", stepping: 15 });
  expect((await unwrap(Template.base(options))).id).toBe(made.id);
  await using before = await unwrap(Sandbox.create(made));
  expect(await sh(before, "echo works")).toBe("works");
  await using snapshot = await unwrap(before.snapshot());

  Object.assign(host, { xss: 0 });
  const refusal = await failureOf(Sandbox.create(snapshot));
  expect(refusal).toMatchObject({ code: "incompatible", message: expect.stringContaining("CET") });
  await using after = await unwrap(Sandbox.create(await unwrap(Template.base(options))));
  expect(await sh(after, "echo works")).toBe("works");
});
