import { readdir, readFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { ignoreErrno } from "../common/errors.js";
import { decompress } from "./tools.js";

/** The drivers of a guest's devices, and what lets the agent reset connections. */
const BOOT_MODULES = [
  "virtio_mmio",
  "virtio_blk",
  "virtio_console",
  "virtio_rng",
  "virtio_net",
  "vmw_vsock_virtio_transport",
  "ext4",
  "tcp_diag",
  // Last, because the agent then sets the commands' memory limit from what is free. Two seconds
  // after it loads, the balloon begins to hold up to 128 MiB while it reports them.
  "virtio_balloon",
];

export interface KernelModule {
  name: string;
  data: Buffer;
}

/** From the module itself: modules.dep is only made when a package is installed. */
function dependenciesOf(data: Buffer): string[] {
  const key = "\0depends=";
  const at = data.indexOf(key);
  if (at < 0) return [];
  const list = data.toString("latin1", at + key.length, data.indexOf(0, at + key.length));
  return list.split(",").filter(Boolean);
}

/** The wanted modules under `folder`, each after those it needs. One that is absent is built in. */
export async function collectModules(
  folder: string,
  signal?: AbortSignal,
): Promise<KernelModule[]> {
  const tree = join(folder, "kernel");
  const unvisited = new Map<string, string>();
  for (const path of (await readdir(tree, { recursive: true }).catch(ignoreErrno("ENOENT"))) ??
    []) {
    const name = /^(.+)\.ko(\.\w+)?$/.exec(basename(path))?.[1];
    if (name) unvisited.set(name.replaceAll("-", "_"), join(tree, path));
  }
  const modules: KernelModule[] = [];
  const visit = async (name: string): Promise<void> => {
    const path = unvisited.get(name);
    if (!path) return;
    unvisited.delete(name);
    const data = await decompress(await readFile(path), signal);
    for (const needed of dependenciesOf(data)) await visit(needed.replaceAll("-", "_"));
    modules.push({ name, data });
  };
  for (const name of BOOT_MODULES) await visit(name);
  return modules;
}
