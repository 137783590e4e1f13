/** What else a fork might grow with, and what the live fork puts off or costs its host process. */
import { randomFillSync } from "node:crypto";
import { once } from "node:events";
import { open, rm } from "node:fs/promises";
import { monitorEventLoopDelay } from "node:perf_hooks";
import { Worker } from "node:worker_threads";
import { MiB } from "../../src/common/units.js";
import { unwrap, type ForkOptions, type Sandbox } from "../../src/index.js";
import { sh } from "../../test/support/guest-tools.js";
import { openPrepared, type Prepared } from "../prepared.js";
import type { Report, Suite } from "../report.js";
import { interleaved, time } from "../statistics.js";

const LARGE_MIB = 2048;

/** From the call until `command` has finished in every child and, if asked, in the source. */
async function forkAndRun(
  source: Sandbox,
  o: ForkOptions,
  command: string,
  inSource = false,
): Promise<number> {
  const since = performance.now();
  await using fork = await unwrap(source.fork(o));
  await Promise.all([...fork, ...(inSource ? [source] : [])].map((each) => sh(each, command)));
  return performance.now() - since;
}

async function width(report: Report, prepared: Prepared, rounds: number): Promise<void> {
  const measure = (processes: number, count: number) => async (): Promise<number> => {
    await using source = await prepared.source(256);
    await sh(
      source,
      `for i in $(seq ${processes}); do sleep 9999 & done >/dev/null 2>&1; sleep 0.2`,
    );
    return (await forkAndRun(source, { count }, "true")) / count;
  };
  const ms = await interleaved(rounds, {
    one: measure(1, 1),
    crowded: measure(500, 1),
    wide: measure(1, 16),
  });
  report.figure("fork of one, with one process and 256 MiB dirty", ms.one, "ms");
  report.target("fork with 500 processes, against 1", ms.crowded / ms.one, { atMost: 1.2 });
  report.target("16 children, time for each, against a fork of one", ms.wide / ms.one, {
    atMost: 0.6,
  });
}

async function sealedCopy(report: Report, prepared: Prepared, rounds: number): Promise<void> {
  const bytes = randomFillSync(Buffer.allocUnsafe(2 ** 30));
  const ms = await interleaved(rounds, {
    async capture() {
      await using source = await prepared.source(1024);
      await using fork = await unwrap(source.fork({ capture: "sealed" }));
      return (fork.timings.pausedMs * 1024) / fork.timings.dirtyMiB;
    },
    async copy() {
      // Beside a guest as large, so that both sides find the host's free memory in the same state.
      await using _ = await prepared.source(1024);
      const path = prepared.runtime.engine.home.scratchPath();
      const file = await open(path, "w");
      // One write of it all is slower, as it asks for the largest blocks of free memory.
      const taken = await time(async () => {
        for (let at = 0; at < bytes.length; at += MiB) await file.write(bytes, at, MiB);
      });
      await file.close();
      await rm(path);
      return taken;
    },
  });
  report.figure("sealed capture", ms.capture, "ms/GiB");
  report.figure("plain copy into a file", ms.copy, "ms/GiB");
  report.target("sealed capture, against a plain copy", ms.capture / ms.copy, { atMost: 1.3 });
}

async function readAll(report: Report, prepared: Prepared, rounds: number): Promise<void> {
  const measure = (capture: ForkOptions["capture"]) => async (): Promise<number> => {
    await using source = await prepared.source(LARGE_MIB);
    return await forkAndRun(source, { capture }, "pages sum /ram/data", true);
  };
  const { live, sealed } = await interleaved(rounds, {
    live: measure("live"),
    sealed: measure("sealed"),
  });
  report.figure("live fork, then read all 2,048 MiB in source and child", live, "ms");
  report.figure("sealed fork, then the same", sealed, "ms");
  report.target("fork and read all, live against sealed", live / sealed, { atMost: 1.3 });
}

/** A loop with nothing to do, which measures its own delay between pairs of messages. */
const IDLE_LOOP = `
  const { parentPort } = require("node:worker_threads");
  const delay = require("node:perf_hooks").monitorEventLoopDelay({ resolution: 1 });
  parentPort.on("message", (on) => {
    if (on) delay.enable();
    else delay.disable();
    parentPort.postMessage(delay.percentile(99));
  });`;

async function loopDelay(report: Report, prepared: Prepared, rounds: number): Promise<void> {
  const idle = new Worker(IDLE_LOOP, { eval: true, execArgv: [] });
  const tell = async (on: boolean): Promise<number> => (
    idle.postMessage(on),
    (await once(idle, "message"))[0]
  );
  const delay = monitorEventLoopDelay({ resolution: 1 });
  for (let round = 0; round < rounds; round++) {
    await using source = await prepared.source(LARGE_MIB);
    await tell(true);
    delay.enable();
    await using fork = await unwrap(source.fork());
    await sh(fork.children[0] as Sandbox, "true");
    await using checkpoint = await prepared.runtime.engine.snapshots.open(fork.snapshot.id);
    await checkpoint.memory.drained();
    delay.disable();
    await tell(false);
  }
  const [ours, beside] = [delay.percentile(99) / 1e6, (await tell(false)) / 1e6];
  await idle.terminate();
  report.figure("event-loop delay through forks of 2,048 MiB and their drains, p99", ours, "ms");
  report.figure("the same of an idle loop beside it", beside, "ms");
  report.target("event-loop delay added, as a share of 5 ms", (ours - beside) / 5, { atMost: 1 });
}

const suite: Suite = async (report, { quick }) => {
  await using prepared = await openPrepared(report);
  // One fork's time varies by a fifth, and two cores leave the wide fork no more margin than that.
  await width(report, prepared, quick ? 1 : 15);
  for (const measure of [sealedCopy, readAll, loopDelay])
    await measure(report, prepared, quick ? 1 : 3);
};

export default suite;
