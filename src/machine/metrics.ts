import { readFile } from "node:fs/promises";
import { ignore } from "../common/async.js";
import { AgentEnvError, messageOf } from "../common/errors.js";
import { KiB } from "../common/units.js";
import type { Guest } from "../guest/guest.js";
import { cpuMsOf } from "../host/process-usage.js";
import type { NetworkMetrics } from "../network/relay.js";
import type { Vmm } from "../vmm/driver.js";
import type { GuestSession } from "./guest-session.js";

/**
 * A sandbox's memory use. The guest reports the last two fields, and the host measures the rest.
 * While the sandbox sleeps, the host's fields are 0 and the guest's are its last report.
 */
export interface MemoryMetrics {
  /** Memory that only this sandbox uses, in RAM or swap. Killing the sandbox frees this much. */
  privateBytes: number;
  /** File pages that its VMM maps, mainly the snapshot's RAM. Other sandboxes may share them. */
  sharedBytes: number;
  /** The VMM's PSS: its private memory in RAM, plus its share of the shared pages. */
  proportionalBytes: number;
  /** Guest RAM that has changed since the VMM started. A snapshot or fork must preserve it. */
  dirtyBytes: number;
  /** The RAM in use, as the guest reports it. Page cache and pipe and socket buffers do not count. */
  usedBytes: number;
  /** The total RAM, as the guest reports it. */
  totalBytes: number;
}

/** A sandbox's disk use. */
export interface DiskMetrics {
  /** Host disk used by writes to all of its disks since the last snapshot, fork, resume or sleep. */
  writtenBytes: number;
  /** The space used on the root file system, as the guest reports it. */
  usedBytes: number;
  /** The size of the root file system, as the guest reports it. */
  totalBytes: number;
}

/**
 * The resources that a sandbox uses. CPU time and network totals never decrease: they continue
 * through forks, rollbacks and pauses. They start at 0 in a child and after `Sandbox.resume(id)`.
 */
export interface SandboxMetrics {
  /** When the measurement was taken. */
  at: Date;
  /** The host CPU time of its VMMs, in steps of 10 ms. */
  cpuMs: number;
  memory: MemoryMetrics;
  disk: DiskMetrics;
  network: NetworkMetrics;
}

type GuestUsage = Awaited<ReturnType<Guest["usage"]>>;

const NO_MEMORY = { privateBytes: 0, sharedBytes: 0, proportionalBytes: 0, dirtyBytes: 0 };

async function hostMemoryOf(vmm: Vmm): Promise<Omit<MemoryMetrics, "usedBytes" | "totalBytes">> {
  const rollup = await readFile(`/proc/${vmm.process.pid}/smaps_rollup`, "utf8");
  const bytes = (field: string): number =>
    KiB * Number(new RegExp(`^${field}: +(\\d+)`, "m").exec(rollup)?.[1] ?? 0);
  await using changed = await vmm.changedMemory();
  return {
    privateBytes: bytes("Anonymous") + bytes("Swap"),
    sharedBytes: bytes("Rss") - bytes("Anonymous"),
    proportionalBytes: bytes("Pss"),
    dirtyBytes: changed.dataBytes,
  };
}

/** The sum of a counter whose source is replaced now and then. */
class RunningTotal {
  readonly #seen = new WeakMap<object, number>();
  value = 0;

  update(source: object, count: number): number {
    this.value += count - (this.#seen.get(source) ?? 0);
    this.#seen.set(source, count);
    return this.value;
  }
}

/** A sandbox's totals over all its VMMs and relays. Read it before any of them goes. */
export class UsageMeter {
  /** What the guest reported before it last fell asleep. */
  lastGuestUsage: GuestUsage | undefined;
  readonly #cpu = new RunningTotal();
  readonly #sent = new RunningTotal();
  readonly #received = new RunningTotal();
  readonly #denied = new RunningTotal();

  async read({
    presentVmm: vmm,
    network,
  }: GuestSession): Promise<Pick<SandboxMetrics, "cpuMs" | "network">> {
    const [cpuMs, traffic] = await Promise.all([
      vmm ? cpuMsOf(vmm.process.pid).catch(ignore) : undefined,
      network.metrics(),
    ]);
    return {
      cpuMs: !vmm || cpuMs === undefined ? this.#cpu.value : this.#cpu.update(vmm, cpuMs),
      network: {
        sentBytes: this.#sent.update(network, traffic.sentBytes),
        receivedBytes: this.#received.update(network, traffic.receivedBytes),
        denied: this.#denied.update(network, traffic.denied),
        connections: traffic.connections,
      },
    };
  }

  /** Not during a capture. The guest's part is apart, since the guest may take its time. */
  async measure(session: GuestSession): Promise<() => Promise<SandboxMetrics>> {
    const { awakeVmm: vmm, failure } = session;
    const writtenBytes =
      vmm?.resources.disks.reduce((sum, disk) => sum + disk.writtenBytes, 0) ?? 0;
    const totals = await this.read(session);
    const memory = !vmm
      ? NO_MEMORY
      : await hostMemoryOf(vmm).catch((error: unknown) => {
          const message = `Cannot read the VMM's memory use: ${messageOf(error)}`;
          throw failure.error ?? new AgentEnvError("unavailable", message, { cause: error });
        });
    const withGuest = (guest: GuestUsage): SandboxMetrics => ({
      at: new Date(),
      ...totals,
      memory: { ...memory, usedBytes: guest.memoryUsedBytes, totalBytes: guest.memoryTotalBytes },
      disk: { writtenBytes, usedBytes: guest.diskUsedBytes, totalBytes: guest.diskTotalBytes },
    });
    return async () =>
      withGuest((session.sleeping && this.lastGuestUsage) ?? (await session.guest.usage()));
  }
}
