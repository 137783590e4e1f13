import { expect, test } from "vitest";
import { AgentEnvError } from "../../src/common/errors.js";
import { MiB } from "../../src/common/units.js";
import { chooseTransport, overflowing } from "../../src/volume/choose-transport.js";
import { FuseTransport } from "../../src/volume/fuse.js";
import { ublkObstacle } from "../../src/volume/ublk-probe.js";
import { openWorkspace } from "../support/workspace.js";
import { attachBytes, read } from "./ublk-rig.js";

test("auto takes ublk where it works, and a transport that is named never falls back", async () => {
  await using space = await openWorkspace();
  const fuse = await FuseTransport.mount(space.host);
  const obstacle = await ublkObstacle();
  expect(await chooseTransport(space.host, fuse, "fuse")).toBe(fuse);
  expect((await chooseTransport(space.host, fuse, "auto")).name).toBe(obstacle ? "fuse" : "ublk");
  const named = chooseTransport(space.host, fuse, "ublk");
  if (obstacle) {
    const message = `Cannot use ublk: ${obstacle.found}. ${obstacle.fix}`;
    await expect(named).rejects.toMatchObject({ code: "host_unsupported", message });
  } else expect((await named).name).toBe("ublk");
  expect(space.warnings).toEqual([]);
});

test("auto goes on through FUSE, with one warning, when the devices run out", async () => {
  await using space = await openWorkspace();
  const exhausted = {
    name: "ublk" as const,
    attach: () => Promise.reject(new AgentEnvError("capacity", "No more devices")),
    [Symbol.asyncDispose]: async () => {},
  };
  const transport = overflowing(space.host, exhausted, await FuseTransport.mount(space.host));
  await using first = await attachBytes(space, transport);
  await using _ = await attachBytes(space, transport);
  expect((await read(first.path, 0, MiB)).equals(first.content)).toBe(true);
  expect(space.warnings).toMatchObject([{ code: "capacity" }]);
});
