import { constants } from "node:fs";
import { open } from "node:fs/promises";
import { dirname, join } from "node:path";
import { canAccess } from "../../host/probes.js";

const SYSTEM = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache"];
const PACKAGE_STORES = ["/nix/store", "/gnu/store"];
/** Beside the folder that the program is in. QEMU's firmware is in `share`. */
const OF_PREFIX = ["lib", "lib64", "share"];

/** The name of a dynamic program's loader follows its program headers. */
async function isStatic(program: string): Promise<boolean> {
  const file = await open(program);
  try {
    const { buffer } = await file.read(Buffer.alloc(4096));
    return !buffer.includes("/ld-");
  } finally {
    await file.close();
  }
}

/** What a program reads in order to run. `program` is a real path. */
export async function programFiles(program: string): Promise<string[]> {
  if (await isStatic(program)) return [program];
  const prefix = dirname(dirname(program));
  const wanted = [...SYSTEM, ...PACKAGE_STORES, ...OF_PREFIX.map((name) => join(prefix, name))];
  const paths = [...new Set(wanted)];
  const present = await Promise.all(paths.map((path) => canAccess(path, constants.R_OK)));
  return [...paths.filter((_, index) => present[index]), program];
}
