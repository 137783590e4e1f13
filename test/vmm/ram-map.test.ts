import { truncate, writeFile } from "node:fs/promises";
import { expect, test } from "vitest";
import { findRam, remapRam, scanRam } from "../../src/vmm/ram-map.js";
import { guestProgram } from "../support/guest-tools.js";
import { openWorkspace } from "../support/workspace.js";

const [PAGE, SIZE] = [4096, 2 ** 30];

test.for([false, true])(
  "a scan lists just the changed pages (without the ioctl: %s)",
  async (withoutIoctl) => {
    await using space = await openWorkspace();
    const [program, ram] = [space.scratchPath(), space.scratchPath()];
    await writeFile(program, guestProgram("test/vmm/mapper.c"), { mode: 0o755 });
    await writeFile(ram, "");
    await truncate(ram, SIZE);
    await using child = await space.host.spawn({ program, args: [ram], cwd: "/", fds: ["socket"] });
    await child.logged(/mapped/);
    const regions = await findRam(child, ram, SIZE);
    child.sockets[0].write("!");
    await child.logged(/changed/);
    await child.freeze();

    const now = await remapRam(child, regions);
    await using table = await scanRam(space.native, child, now, { withoutIoctl });
    const extents = await table.extents();
    const runs = Array.from({ length: extents.length / 3 }, (_, index) => {
      const [start, length, offset] = extents.subarray(3 * index);
      return [start / PAGE, length / PAGE, offset < 0 ? "zeros" : "data"].join(" ");
    });
    const scattered = Array.from({ length: 10_000 }, (_, index) => `${1000 + 2 * index} 1 data`);
    expect(runs).toEqual([
      "1 1 data",
      "10 1 zeros",
      "11 1 data",
      "12 2 zeros",
      ...scattered,
      "131071 2 data",
    ]);
    expect([...(await table.read(11 * PAGE, 1)), ...(await table.read(SIZE / 2, 1))]).toEqual([
      4, 3,
    ]);

    child.signal("SIGKILL");
    await child.exited;
    await expect(table.read(PAGE, 1)).rejects.toMatchObject({ code: "snapshot_lost" });
  },
);
