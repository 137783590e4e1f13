import { setTimeout } from "node:timers/promises";
import { onAbort } from "../common/abort.js";
import { ignore } from "../common/async.js";
import { AgentEnvError, hasCode } from "../common/errors.js";
import type { ExecResult } from "../common/exec-result.js";
import { KiB } from "../common/units.js";
import { exec } from "../guest/commands/exec.js";
import type { ProcessExit } from "../guest/commands/launch.js";
import { spawn } from "../guest/commands/process.js";
import type { Guest } from "../guest/guest.js";
import { connect } from "../guest/ports.js";
import type { Service } from "../store/manifest.js";
import { commandFailed, tailOf } from "./steps/run.js";

const KEPT_OUTPUT = 64 * KiB;
const POLL_MS = 100;

/** Starts a service, waits until it is ready, and leaves it running with nobody attached. */
export async function startService(
  guest: Guest,
  service: Service,
  { onOutput, signal }: { onOutput?: ((text: string) => void) | undefined; signal: AbortSignal },
): Promise<void> {
  const { label, argv, env, user, cwd, timeoutMs } = service;
  const process = await spawn(guest, argv, { env, user, cwd });
  process.stdin.end();
  const output = { stdout: "", stderr: "" };
  for (const lane of ["stdout", "stderr"] as const) {
    process[lane].setEncoding("utf8").on("data", (text: string) => {
      output[lane] = (output[lane] + text).slice(-KEPT_OUTPUT);
      onOutput?.(text);
    });
  }
  let exit: ProcessExit | undefined;
  const over = new AbortController();
  using _ = onAbort(signal, () => over.abort());
  // One that exits well has gone into the background, and may still become ready.
  const ended = process.wait().then((how) => (exit = how).exitCode !== 0 && over.abort(), ignore);

  const deadline = performance.now() + timeoutMs;
  for (let last: ExecResult | boolean = false; last !== true;) {
    const leftMs = deadline - performance.now();
    if (exit && exit.exitCode !== 0) {
      throw commandFailed(label, { ...exit, ...output, truncated: false });
    }
    if (leftMs <= 0) {
      const check = last ? `\nIts last check exited with code ${last.exitCode}${tailOf(last)}` : "";
      const message = `${label} was not ready within ${timeoutMs} ms${tailOf(output)}${check}`;
      throw new AgentEnvError("build_failed", message, last ? { result: last } : {});
    }
    last = await check(guest, service, leftMs, over.signal).catch((error: unknown) => {
      if (signal.aborted || !over.signal.aborted) throw error;
      return false;
    });
    if (last !== true) await setTimeout(POLL_MS);
  }
  await process.detach();
  await ended;
  if (exit && exit.exitCode !== 0)
    throw commandFailed(label, { ...exit, ...output, truncated: false });
}

/** True once it is ready. Otherwise the result of the check, if that was a command. */
async function check(
  guest: Guest,
  { ready, env, user, cwd }: Service,
  timeoutMs: number,
  signal: AbortSignal,
): Promise<ExecResult | boolean> {
  if (ready === null) return true;
  if (typeof ready !== "number") {
    const result = await exec(guest, ready, {
      env,
      user,
      cwd,
      timeoutMs,
      signal,
      maxOutputBytes: KEPT_OUTPUT,
    });
    return result.exitCode === 0 || result;
  }
  try {
    (await connect(guest, ready, signal)).destroy();
    return true;
  } catch (error) {
    if (hasCode(error, "unavailable") && error.fault === "guest") return false;
    throw error;
  }
}
