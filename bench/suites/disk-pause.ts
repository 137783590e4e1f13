/** A capture seals a disk in place, so its pause must not follow how much was written. */
import { unwrap } from "../../src/index.js";
import { sh } from "../../test/support/guest-tools.js";
import { openPrepared } from "../prepared.js";
import type { Suite } from "../report.js";
import { interleaved } from "../statistics.js";

const suite: Suite = async (report, { quick }) => {
  await using prepared = await openPrepared(report);
  const pauseAfter = async (writtenMiB: number): Promise<number> => {
    await using source = await prepared.source(0);
    await sh(source, `pages disk /data ${writtenMiB} 1`);
    await using fork = await unwrap(source.fork());
    return fork.timings.pausedMs;
  };
  const { none, written } = await interleaved(quick ? 3 : 5, {
    none: () => pauseAfter(0),
    written: () => pauseAfter(1024),
  });
  report.figure("source paused, no disk writes", none, "ms");
  report.figure("source paused, after 1 GiB of direct disk writes", written, "ms");
  report.target("pause after 1 GiB of disk writes, against none", written / none, {
    atMost: 2,
  });
};

export default suite;
