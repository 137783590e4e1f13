/** What a clean copy needs to know of the main service as it was at the start. */
import { AgentEnvError } from "../../common/errors.js";
import { exec } from "../../guest/commands/exec.js";
import { quoted } from "../../guest/errors.js";
import { realPath } from "../../guest/files/links.js";
import type { Guest } from "../../guest/guest.js";
import type { ServiceStack } from "../../store/format/startup.js";
import { cgroupOf } from "../stack/tools.js";
import { isWithin, mainMounts, type MainMount } from "./main-mounts.js";

const SYSTEM_FOLDERS = ["/proc", "/sys", "/dev"];

/** Prints each process of a cgroup on a line, with a NUL after each of its arguments. */
const LIST = 'for pid in $(cat "$0/cgroup.procs"); do cat "/proc/$pid/cmdline"; echo; done';

/** The usual commands whose only job is to keep a container running. */
const KEEP_ALIVE = /^(\/usr)?(\/bin\/)?(sleep (inf|infinity|\d{5,}|\d+d)|tail -[fF] \/dev\/null)$/;
const SHELL_OR_INIT = /(^|\/)(sh|ash|bash|dash|init|tini|dumb-init)$/;

export interface StartState {
  /** The folders to take from the agent. */
  folders: string[];
  mounts: MainMount[];
  /** Set if the service must start again, and its entry point had left nothing else running. */
  keepAlive: string[] | undefined;
}

export const cgroupFolder = (name: string): string => `/sys/fs/cgroup${cgroupOf(name)}`;

/**
 * All paths are resolved as they were at the start, and none lies in another. So no link that the
 * agent made, even in a shared volume, can lead a copy out of its folder.
 */
async function outermostFolders(
  start: Guest,
  given: readonly string[],
  signal: AbortSignal,
): Promise<string[]> {
  const folders = new Set<string>();
  for (const path of given) {
    const real = await realPath(start, path, signal);
    if (real === "/" || SYSTEM_FOLDERS.some((each) => isWithin(real, each))) {
      const why = `${quoted(path)} must not be /, or in /proc, /sys or /dev`;
      throw new AgentEnvError("invalid_argument", `Invalid "clean": ${why}`);
    }
    folders.add(real);
  }
  const all = [...folders];
  return all.filter((path) => !all.some((other) => other !== path && isWithin(path, other)));
}

/** If nothing but keep-alive commands are among a service's processes, this gives one of them. */
export function keepAliveAmong(processes: readonly string[][]): string[] | undefined {
  const commands = processes.filter(([program = ""]) => !SHELL_OR_INIT.test(program));
  if (commands.length > 0) {
    return commands.every((argv) => KEEP_ALIVE.test(argv.join(" "))) ? commands[0] : undefined;
  }
  // Some builds of BusyBox sleep in the shell's own process.
  const [only, ...others] = processes.filter(([program = ""]) => program.endsWith("sh"));
  const isKeepAlive = only?.[1] === "-c" && KEEP_ALIVE.test(only[2] ?? "");
  return isKeepAlive && others.length === 0 ? only : undefined;
}

async function processesOf(outside: Guest, name: string, signal: AbortSignal): Promise<string[][]> {
  const listing = ["/bin/sh", "-c", LIST, `${cgroupFolder(name)}/init`];
  const { stdout } = await exec(outside, listing, { signal });
  return stdout
    .split("\0\n")
    .filter(Boolean)
    .map((line) => line.split("\0"));
}

export async function readStartState(
  start: Guest,
  stack: ServiceStack,
  { folders, signal }: { folders: readonly string[]; signal: AbortSignal },
): Promise<StartState> {
  const restarts = stack.services.length > 1;
  const processes = restarts ? await processesOf(start.outsideServices(), stack.main, signal) : [];
  return {
    folders: await outermostFolders(start, folders, signal),
    mounts: await mainMounts(start, stack, signal),
    keepAlive: keepAliveAmong(processes),
  };
}
