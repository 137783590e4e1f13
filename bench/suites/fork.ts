/** Fork to first command, against dirty memory: the experiment that Gensee ran on AgentENV. */
import { readFileSync } from "node:fs";
import { unwrap, type Sandbox } from "../../src/index.js";
import { sh } from "../../test/support/guest-tools.js";
import { warmHostMemory } from "../host-memory.js";
import { openPrepared, type Prepared } from "../prepared.js";
import type { Report, Suite } from "../report.js";
import { median, slope } from "../statistics.js";

const MODES = ["live", "sealed"] as const;
type Mode = (typeof MODES)[number];

interface Sample {
  firstCommandMs: number;
  pausedMs: number;
  durableMs: number;
  peakMiB: number;
  peakWithCacheMiB: number;
}

/** How far the host's available and free memory fall from now on. Cache counts as available. */
function watchMemory() {
  const read = (): number[] => {
    const info = readFileSync("/proc/meminfo", "utf8");
    return [/MemAvailable: +(\d+)/, /MemFree: +(\d+)/].map(
      (field) => Number(field.exec(info)?.[1]) / 1024,
    );
  };
  const start = read();
  let least = start;
  const timer = setInterval(
    () => (least = read().map((now, at) => Math.min(now, least[at] ?? now))),
    50,
  );
  return {
    falls: () => start.map((before, at) => before - (least[at] ?? before)),
    [Symbol.dispose]: () => clearInterval(timer),
  };
}

async function forkOnce(source: Sandbox, capture: Mode): Promise<Sample> {
  using memory = watchMemory();
  const since = performance.now();
  await using fork = await unwrap(source.fork({ capture }));
  await sh(fork.children[0] as Sandbox, "true");
  const firstCommandMs = performance.now() - since;
  await unwrap(fork.snapshot.durable());
  const durableMs = performance.now() - since;
  const [peakMiB = 0, peakWithCacheMiB = 0] = memory.falls();
  return { firstCommandMs, pausedMs: fork.timings.pausedMs, durableMs, peakMiB, peakWithCacheMiB };
}

/** Every second page of twice the size, over memory that a snapshot already holds. */
async function scatteredSource(prepared: Prepared, dirtyMiB: number): Promise<Sandbox> {
  const source = await prepared.source(2 * dirtyMiB);
  await using _ = await unwrap(source.snapshot());
  await sh(source, `pages fill /ram/data ${2 * dirtyMiB} 2 2`);
  await warmHostMemory();
  return source;
}

function reportPoint(report: Report, name: string, samples: Sample[]): number {
  const of = (field: keyof Sample): number => median(samples.map((sample) => sample[field]));
  report.figure(`${name}: fork to first command`, of("firstCommandMs"), "ms");
  report.figure(`${name}: source paused`, of("pausedMs"), "ms");
  report.figure(`${name}: until durable`, of("durableMs"), "ms");
  report.figure(`${name}: peak host memory added`, of("peakMiB"), "MiB");
  report.figure(`${name}: peak host memory added, with page cache`, of("peakWithCacheMiB"), "MiB");
  return of("firstCommandMs");
}

const suite: Suite = async (report, { quick }) => {
  const points = quick ? [0, 256, 2048] : [0, 256, 512, 1024, 2048];
  const rounds = quick ? 1 : 7;
  await using prepared = await openPrepared(report);
  const samples = new Map<string, Sample[]>();
  const measure = async (name: string, mode: Mode, making: Promise<Sandbox>): Promise<void> => {
    await using source = await making;
    samples.set(name, [...(samples.get(name) ?? []), await forkOnce(source, mode)]);
  };

  await measure("warm-up", "sealed", prepared.source(256));
  for (let round = 0; round < rounds; round++) {
    for (const mib of points) {
      for (const mode of MODES) await measure(`${mode}, ${mib} MiB`, mode, prepared.source(mib));
    }
    for (const mode of MODES)
      await measure(`${mode}, 512 MiB scattered`, mode, scatteredSource(prepared, 512));
  }

  const latency = (name: string): number => reportPoint(report, name, samples.get(name) ?? []);
  const [live, sealed] = MODES.map((mode) => {
    const line = new Map(points.map((mib) => [mib, latency(`${mode}, ${mib} MiB`)]));
    latency(`${mode}, 512 MiB scattered`);
    report.figure(`${mode}: fitted slope`, slope([...line]), "ms/MiB");
    return { at: (mib: number) => line.get(mib) ?? NaN, slope: slope([...line]) };
  });
  if (!live || !sealed) return;
  report.target("live at 2,048 MiB, against live at 256 MiB", live.at(2048) / live.at(256), {
    atMost: 1.2,
  });
  report.target("live at 2,048 MiB, against live with nothing dirty", live.at(2048) / live.at(0), {
    atMost: 1.5,
  });
  report.target("sealed at 2,048 MiB, against live", sealed.at(2048) / live.at(2048), {
    atLeast: 6,
  });
  report.target("live slope, against sealed slope", live.slope / sealed.slope, { atMost: 1 / 30 });
};

export default suite;
