import { expect, test, vi } from "vitest";
import { MiB } from "../../src/common/units.js";
import { unwrap } from "../../src/index.js";
import { installPages, sh } from "../support/guest-tools.js";
import { useRig } from "../support/use-rig.js";

const rig = useRig();

test("cold page cache goes back to the host, and what is in use stays", async () => {
  // The timer of the reclaimer's checks runs ten times as fast.
  const [now, timeout] = [performance.now.bind(performance), setTimeout];
  using _timer = vi
    .spyOn(globalThis, "setTimeout")
    .mockImplementation((fire, ms) => timeout(fire, ms === 5000 ? 500 : ms));
  await using sandbox = await rig.create();
  await installPages(sandbox);
  const dirtyMiB = async () => (await unwrap(sandbox.metrics())).memory.dirtyBytes / MiB;
  await sh(sandbox, "pages disk /hot 8 1; pages disk /cold 192 2; cat /hot >/dev/null");
  await using _reader = await unwrap(
    sandbox.spawn("while sleep 0.1; do cat /hot; done >/dev/null"),
  );
  const before = await dirtyMiB();
  await sh(sandbox, "cat /cold >/dev/null");
  expect(await dirtyMiB()).toBeGreaterThan(before + 160);
  const sectorsRead = async () => Number(await sh(sandbox, "awk '{print $3}' /sys/block/vda/stat"));
  const read = await sectorsRead();

  // So does its clock, but only from here, or a slow read's first pages would count as cold.
  const since = now();
  using _clock = vi.spyOn(performance, "now").mockImplementation(() => 10 * now() - 9 * since);
  // Up to 64 MiB of cache is left alone, and memory goes back only in whole blocks of 2 MiB.
  await vi.waitUntil(async () => (await dirtyMiB()) < before + 96, {
    timeout: 120_000,
    interval: 250,
  });
  await sh(sandbox, "cat /hot >/dev/null");
  expect(((await sectorsRead()) - read) * 512).toBeLessThan(4 * MiB);
});
