import { ignore } from "../common/async.js";
import { KiB } from "../common/units.js";
import { unwrap, type Sandbox } from "../index.js";
import type { EnvdState } from "./envd/state.js";

/** One reading, as clients get it. Sizes are in bytes. */
export interface Sample {
  timestamp: string;
  timestampUnix: number;
  cpuCount: number;
  cpuUsedPct: number;
  memUsed: number;
  memTotal: number;
  memCache: number;
  diskUsed: number;
  diskTotal: number;
}

const INTERVAL_MS = 5000;
const MAX_SAMPLES = 720;

async function readCacheBytes(sandbox: Sandbox): Promise<number> {
  const info = await sandbox.files.readText("/proc/meminfo", { maxBytes: 64 * KiB }).unwrapOr("");
  return KiB * Number(/^Cached: +(\d{1,12}) /m.exec(info)?.[1] ?? 0);
}

/**
 * The last hour of a sandbox's metrics. A reading scans its memory, so there are none until a client
 * first asks.
 */
export class MetricsHistory {
  readonly #samples: Sample[] = [];
  #following: { envd: EnvdState; at: number; cpuMs: number; taking?: Promise<void> } | undefined;
  #cacheBytes = 0;

  /** Makes sure of a reading in this second, and takes more for as long as the sandbox runs. */
  async startSampling(envd: EnvdState): Promise<void> {
    // Reading a file wakes the sandbox and counts as activity, so the timer never does it.
    if (!envd.sandbox.asleep) this.#cacheBytes = await readCacheBytes(envd.sandbox);
    await this.#sample(envd);
  }

  between(startS = 0, endS = Infinity): Sample[] {
    return this.#samples.filter(({ timestampUnix: at }) => at >= startS && at <= endS);
  }

  #sample(envd: EnvdState): Promise<void> {
    if (this.#following?.envd !== envd) {
      this.#following = { envd, at: envd.since, cpuMs: 0 };
      const timer = setInterval(() => void this.#sample(envd).catch(ignore), INTERVAL_MS).unref();
      void envd.stopped.then(() => clearInterval(timer));
    }
    const thisSecond = Math.floor(Date.now() / 1000);
    if (this.#samples.at(-1)?.timestampUnix === thisSecond) return Promise.resolve();
    const last = this.#following;
    return (last.taking ??= this.#read(last).finally(() => delete last.taking));
  }

  async #read(last: { envd: EnvdState; at: number; cpuMs: number }): Promise<void> {
    const [{ sandbox, label }, time] = [last.envd, new Date()];
    const { cpuMs, memory, disk } = await unwrap(sandbox.metrics());
    const at = performance.now();
    const share = (cpuMs - last.cpuMs) / (at - last.at) / label.vcpus;
    Object.assign(last, { at, cpuMs });
    this.#samples.push({
      timestamp: time.toISOString(),
      timestampUnix: Math.floor(time.getTime() / 1000),
      cpuCount: label.vcpus,
      // The VMM has work of its own, beside the guest's.
      cpuUsedPct: Math.round(Math.min(share, 1) * 10_000) / 100,
      memUsed: memory.usedBytes,
      memTotal: memory.totalBytes,
      memCache: this.#cacheBytes,
      diskUsed: disk.usedBytes,
      diskTotal: disk.totalBytes,
    });
    if (this.#samples.length > MAX_SAMPLES) this.#samples.shift();
  }
}
