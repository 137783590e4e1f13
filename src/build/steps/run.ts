import { AgentEnvError } from "../../common/errors.js";
import type { ExecResult } from "../../common/exec-result.js";
import { MiB } from "../../common/units.js";
import { exec } from "../../guest/commands/exec.js";
import { writeFile } from "../../guest/files/contents.js";
import { remove, rename } from "../../guest/files/entries.js";
import type { Guest } from "../../guest/guest.js";
import { makeFolders } from "./copy.js";
import { statOrNone } from "./guest-files.js";
import type { RunStep, StepMount } from "./step.js";

/** /dev is in memory, so nothing of the script gets into the layer. */
const SCRIPT = "/dev/build-script";
const SHOWN_OUTPUT = 4000;

export interface RunContext {
  label: string;
  /** Variables that are no part of the cache key. */
  proxies: Record<string, string>;
  onOutput: ((text: string) => void) | undefined;
  /** Writes what a bind mount shows. */
  bind(mount: StepMount): Promise<void>;
  signal: AbortSignal;
}

/** The end of what a command printed, for an error's message. */
export function tailOf({ stdout, stderr }: Pick<ExecResult, "stdout" | "stderr">): string {
  const tails = [stdout, stderr].map((text) => text.slice(-SHOWN_OUTPUT).trim()).filter(Boolean);
  return tails.length > 0 ? `:\n${tails.join("\n")}` : "";
}

export function commandFailed(label: string, result: ExecResult): AgentEnvError {
  let how = `exited with code ${result.exitCode}`;
  if (result.signal) how = `was killed by ${result.signal}`;
  if (result.oomKilled) how += " after the guest ran out of memory (raise memoryMiB)";
  if (result.timedOut) how = "timed out";
  return new AgentEnvError("build_failed", `${label} ${how}${tailOf(result)}`, { result });
}

export async function runCommand(guest: Guest, step: RunStep, context: RunContext): Promise<void> {
  const { label, proxies, onOutput, signal } = context;
  const { cwd, user, timeoutMs, script } = step;
  await makeFolders(guest, cwd);
  // A mount is a stand-in: the real path steps aside until the command has ended.
  const mounts: { target: string; aside: string | undefined }[] = [];
  for (const mount of step.mounts.toSorted((a, b) => a.target.length - b.target.length)) {
    const found = await statOrNone(guest, mount.target, false);
    const aside = found && `${mount.target}.under-mount`;
    if (aside) await rename(guest, mount.target, aside);
    mounts.unshift({ target: mount.target, aside });
    if (mount.bind) await context.bind(mount);
    else await makeFolders(guest, mount.target, { uid: mount.uid, gid: mount.gid }, mount.mode);
  }
  if (step.mounts.length > 0) await makeFolders(guest, cwd);
  if (script !== undefined) await writeFile(guest, SCRIPT, script, { mode: 0o755 });
  const result = await exec(guest, script === undefined ? step.argv : [SCRIPT], {
    cwd,
    user,
    timeoutMs,
    signal,
    env: { ...proxies, ...step.env },
    maxOutputBytes: MiB,
    onStdout: onOutput,
    onStderr: onOutput,
  });
  if (result.exitCode !== 0) throw commandFailed(label, result);
  for (const { target, aside } of mounts) {
    await remove(guest, target, { force: true });
    if (aside) await rename(guest, aside, target);
  }
}
