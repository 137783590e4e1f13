import { readFile, stat } from "node:fs/promises";
import { release } from "node:os";
import { ignore } from "../common/async.js";

/** Why ublk cannot be used here, and what would change that. */
export interface UblkObstacle {
  found: string;
  fix: string;
}

const CAP_SYS_ADMIN = 21n;

const read = async (path: string): Promise<string> =>
  ((await readFile(path, "utf8").catch(ignore)) ?? "").trim();

const kernelBefore = (version: string): boolean =>
  release().localeCompare(version, "en", { numeric: true }) < 0;

/** The driver counts only a capability held in the first user namespace, which maps every id. */
async function isAdmin(): Promise<boolean> {
  const effective = /^CapEff:\s*(\w+)/m.exec(await read("/proc/self/status"))?.[1] ?? "0";
  const ids = await read("/proc/self/uid_map");
  return (BigInt(`0x${effective}`) >> CAP_SYS_ADMIN) % 2n === 1n && /^$|\b4294967295$/.test(ids);
}

/** What can be told without making a device. Null if nothing stands in the way. */
export async function ublkObstacle(): Promise<UblkObstacle | null> {
  if (!(await stat("/dev/ublk-control").catch(ignore))) {
    const fix =
      'Run "modprobe ublk_drv" on Linux 6.5 or later. Ubuntu has it in linux-modules-extra.';
    return { found: "there is no /dev/ublk-control", fix };
  }
  if (kernelBefore("6.5")) {
    return { found: `the kernel is ${release()}`, fix: "Use Linux 6.5 or later." };
  }
  // The driver kills an unprivileged server whose request waits 30 s, as one for a remote may.
  if (!(await isAdmin())) {
    return { found: "this process lacks CAP_SYS_ADMIN", fix: "Run as root, or use FUSE." };
  }
  if ((await read("/proc/sys/kernel/io_uring_disabled")) === "2") {
    return { found: "io_uring is disabled", fix: 'Run "sysctl kernel.io_uring_disabled=1".' };
  }
  return null;
}

/** The module's `ublks_max`. It binds root on some kernels, and only other users on the rest. */
export async function ublkDeviceLimit(): Promise<number | null> {
  return Number(await read("/sys/module/ublk_drv/parameters/ublks_max")) || null;
}
