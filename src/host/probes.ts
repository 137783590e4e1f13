import { constants } from "node:fs";
import { access, readFile, stat } from "node:fs/promises";
import { delimiter, join, resolve } from "node:path";
import { ignore } from "../common/async.js";

/** Ordinary users often have no sbin folder on their PATH. */
const SYSTEM_FOLDERS = ["/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"];

export async function canAccess(path: string, mode: number): Promise<boolean> {
  return access(path, mode).then(
    () => true,
    () => false,
  );
}

/** The absolute path of a program on PATH, or null. */
export async function findProgram(name: string): Promise<string | null> {
  const folders = [...(process.env.PATH ?? "").split(delimiter), ...SYSTEM_FOLDERS];
  for (const folder of folders.filter(Boolean)) {
    const path = resolve(join(folder, name));
    const isFile = (await stat(path).catch(ignore))?.isFile();
    if (isFile && (await canAccess(path, constants.X_OK))) return path;
  }
  return null;
}

export interface Cpu {
  /** Vendor, family and model: what a guest that ran on the real CPU has come to rely on. */
  model: string;
  flags: ReadonlySet<string>;
  tscKhz: number;
}

export async function hostCpu(): Promise<Cpu> {
  const info = await readFile("/proc/cpuinfo", "utf8");
  const field = (name: string): string =>
    new RegExp(`^${name}\\s*: (.*)$`, "m").exec(info)?.[1] ?? "";
  return {
    model: [field("vendor_id"), field("cpu family"), field("model")].join("-"),
    flags: new Set(field("flags").split(" ")),
    // On x86 the kernel derives BogoMIPS from the TSC: it is twice its rate in MHz.
    tscKhz: Math.round(Number(field("bogomips")) * 500),
  };
}

/** What can still be allocated without swapping, within this process's cgroup if it has a limit. */
export async function availableMemoryBytes(): Promise<number> {
  const number = async (path: string, pattern = /^(\d+)/): Promise<number> =>
    Number(pattern.exec((await readFile(path, "utf8").catch(ignore)) ?? "")?.[1]);
  const onHost = 1024 * (await number("/proc/meminfo", /^MemAvailable: +(\d+)/m));
  const own = /^0::(.*)$/m.exec(await readFile("/proc/self/cgroup", "utf8"))?.[1] ?? "/";
  const group = join("/sys/fs/cgroup", own);
  const limit = await number(join(group, "memory.max"));
  if (Number.isNaN(limit)) return onHost;
  const used = await number(join(group, "memory.current"));
  const cache = await number(join(group, "memory.stat"), /^inactive_file (\d+)/m);
  return Math.min(onHost, limit - used + cache);
}
