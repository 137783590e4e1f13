import { createHash, subtle } from "node:crypto";
import * as fs from "node:fs/promises";
import { homedir } from "node:os";
import { dirname, join, resolve } from "node:path";
import { AgentEnvError, ignoreErrno, toAgentEnvError } from "../common/errors.js";
import { exists } from "../common/files.js";
import { nativePath } from "../native/paths.js";
import { findProgram } from "../host/probes.js";
import { initramfs, modulesArchive } from "./cpio.js";
import { fetchKernel } from "./distribution.js";
import { readKernelImage } from "./kernel-image.js";
import { DEVICE_LIST, MODULES_IMAGE, writeModulesDisk } from "./modules-disk.js";
import { collectModules } from "./modules.js";
import { createFolderAtomically } from "./atomic-folder.js";

/** Goes up when a prepared kernel's folder changes, or the choice or order of modules in it. */
const CACHE_VERSION = 3;

/** In a prepared kernel's folder: why it has no modules disk. */
const NO_MODULES = "no-modules";

export interface BootFiles {
  /** An ELF file. */
  kernel: string;
  initramfs: string;
  /** A file system with all of the kernel's modules, or why there is none. */
  modules: { image: string; digest: string } | { missing: string };
  /** Of the kernel, the modules and the agent. */
  fingerprint: string;
}

function shortHash(...parts: (string | Uint8Array)[]): string {
  const hash = parts.reduce((sum, part) => sum.update(part), createHash("sha256"));
  return hash.digest("hex").slice(0, 32);
}

/** The user's cache, so that a new home needs no download, or else the home itself. */
async function cacheFolder(home: string): Promise<string> {
  try {
    const folder = resolve(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "agentenv");
    await fs.mkdir(folder, { recursive: true });
    await fs.access(folder, fs.constants.W_OK);
    return folder;
  } catch {
    return join(home, "boot");
  }
}

/** Fills `folder` with what a guest needs of the kernel `image`. */
async function prepareKernel(image: string, folder: string, signal?: AbortSignal): Promise<void> {
  const { elf, release } = await readKernelImage(image, signal);
  let modules = modulesArchive([]);
  let missing: string | null =
    `there is no lib/modules/${release} beside ${image}, above it or in /`;
  for (const prefix of [dirname(image), `${dirname(image)}/..`, `${dirname(image)}/../usr`, "/"]) {
    const candidate = join(prefix, "lib/modules", release);
    if (!(await exists(candidate))) continue;
    missing = await writeModulesDisk({ source: candidate, release }, folder, signal);
    const deviceList = missing ? undefined : await fs.readFile(join(folder, DEVICE_LIST));
    modules = modulesArchive(await collectModules(candidate, signal), deviceList);
    break;
  }
  if (missing) await fs.writeFile(join(folder, NO_MODULES), missing);
  const digests = await Promise.all([elf, modules].map((data) => subtle.digest("SHA-256", data)));
  await fs.writeFile(join(folder, "vmlinux"), elf);
  await fs.writeFile(join(folder, "modules.cpio"), modules);
  await fs.writeFile(join(folder, "digest"), shortHash(...digests.map((d) => Buffer.from(d))));
}

async function preparedKernel(cache: string, signal?: AbortSignal): Promise<string> {
  const named = process.env.AGENTENV_KERNEL && resolve(process.env.AGENTENV_KERNEL);
  // So that it is prepared again once kmod has been installed.
  const prefix = `kernel-v${CACHE_VERSION}${(await findProgram("depmod")) ? "" : "-no-kmod"}`;
  if (named) {
    const stats = await fs.stat(named).catch((cause: unknown) => {
      throw new AgentEnvError("not_found", `AGENTENV_KERNEL names no file: ${named}`, { cause });
    });
    const key = shortHash(`${named}\0${stats.size}\0${stats.mtimeMs}`);
    const folder = join(cache, `${prefix}-${key}`);
    await createFolderAtomically(folder, (at) => prepareKernel(named, at, signal));
    return folder;
  }
  const folder = join(cache, prefix);
  await createFolderAtomically(folder, async (at) => {
    const scratch = await fs.mkdtemp(join(at, "download-"));
    await prepareKernel(await fetchKernel(scratch, signal), at, signal);
    await fs.rm(scratch, { recursive: true });
  });
  return folder;
}

/**
 * The kernel and the initramfs that a template boots, in the home. The kernel is the one that
 * AGENTENV_KERNEL names, or else the distribution's, which is downloaded once for each user.
 */
export async function bootFiles(
  home: string,
  o: { signal?: AbortSignal } = {},
): Promise<BootFiles> {
  const agent = await fs.readFile(nativePath("agent")).catch((cause: unknown) => {
    const message = "The guest agent has not been built. Run `npm run build`";
    throw new AgentEnvError("host_unsupported", message, { cause });
  });
  try {
    const source = await preparedKernel(await cacheFolder(home), o.signal);
    const digest = await fs.readFile(join(source, "digest"), "utf8");
    const excuse = fs.readFile(join(source, NO_MODULES), "utf8");
    const missing = await excuse.catch(ignoreErrno("ENOENT"));
    const fingerprint = shortHash(digest, agent);
    const folder = join(home, "boot", fingerprint);
    await createFolderAtomically(folder, async (at) => {
      const [from, to] = [join(source, "vmlinux"), join(at, "vmlinux")];
      await fs.link(from, to).catch(() => fs.copyFile(from, to, fs.constants.COPYFILE_FICLONE));
      const modules = await fs.readFile(join(source, "modules.cpio"));
      await fs.writeFile(join(at, "initramfs"), initramfs(modules, agent));
    });
    return {
      kernel: join(folder, "vmlinux"),
      initramfs: join(folder, "initramfs"),
      modules: missing ? { missing } : { image: join(source, MODULES_IMAGE), digest },
      fingerprint,
    };
  } catch (thrown) {
    throw toAgentEnvError(thrown, "prepare the guest's kernel");
  }
}
