import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { findProgram } from "../../src/host/probes.js";
import { fixtureCache } from "../support/debian-image.js";

/** The name carries a version, so that a change to fetch-kernel.sh fetches again. */
const FOLDER = join(fixtureCache, "lab-kernel-1");
const FETCH = fileURLToPath(new URL("fetch-kernel.sh", import.meta.url));

const PACKAGE_OF = {
  "qemu-system-x86_64": "qemu-system-x86",
  busybox: "busybox-static",
  "mkfs.ext4": "e2fsprogs",
  depmod: "kmod",
  setpriv: "util-linux",
};

/** Why this machine cannot boot the lab, or null if it can. */
export async function whyNoLab(): Promise<string | null> {
  for (const [program, name] of Object.entries(PACKAGE_OF)) {
    if (!(await findProgram(program))) return `the lab needs the package "${name}"`;
  }
  if (existsSync(FOLDER) || process.env.AGENTENV_LAB_KERNEL_DEB) return null;
  const offered = await promisify(execFile)("sh", [FETCH, "--name"]).catch(() => null);
  return offered?.stdout.trim()
    ? null
    : "the lab needs Debian's linux-image-6.12 from apt, or its file in AGENTENV_LAB_KERNEL_DEB";
}

/** A folder with `vmlinuz`, `lib/modules` and `base.cpio`. The first call downloads 100 MiB. */
export async function labKernel(): Promise<string> {
  if (!existsSync(FOLDER)) {
    await mkdir(fixtureCache, { recursive: true });
    await promisify(execFile)("flock", [`${FOLDER}.lock`, "sh", FETCH, FOLDER]);
  }
  return FOLDER;
}
