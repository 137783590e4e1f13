import { constants } from "node:os";
import { AgentEnvError } from "../../common/errors.js";
import type { ExecResult } from "../../common/exec-result.js";
import { shellWord } from "../../common/shell-word.js";
import { Writer } from "../channel/fields.js";
import { Op } from "../channel/protocol.js";
import { guestError, quoted } from "../failure.js";
import type { Guest } from "../guest.js";
import { collect, type CollectOptions } from "./exec.js";
import { launchError, planLaunch, putLaunch, type LaunchOptions } from "./launch.js";

/** The agent falls back on /bin/sh. native/guest/process/interpreter.h says why it is interactive. */
const BASH = ["bash", "--noprofile", "--norc", "--noediting", "+m", "-i"];
const IDENTITY = ["AGENTENV_SANDBOX_ID", "AGENTENV_FORK_INDEX"];

export interface ShellSpec extends LaunchOptions {
  name: string;
}

/** Brings a shell that came through a fork up to date. One line, so line numbers stay right. */
function identityScript(env: Record<string, string>): string {
  return IDENTITY.map((name) => {
    const value = env[name];
    return value === undefined ? `unset ${name}; ` : `export ${name}=${shellWord(value)}; `;
  }).join("");
}

/** Queues `script` on the named shell, which starts as `spec` says if it is not running. */
export function runInShell(
  guest: Guest,
  spec: ShellSpec,
  script: string,
  o: CollectOptions & { timeoutMs?: number | undefined },
): Promise<ExecResult> {
  return collect(script, o, (data) => {
    const launch = planLaunch(guest, BASH, spec);
    const request = new Writer().bytes(spec.name).u64(Math.ceil(o.timeoutMs ?? 0));
    request.bytes(script).bytes(identityScript(launch.env));
    return guest.channel.open(Op.shellRun, putLaunch(request, launch), {
      data,
      explain: (failure) =>
        failure.errno === constants.errno.ECANCELED
          ? new AgentEnvError("interrupted", `The shell ${quoted(spec.name)} was closed`)
          : launchError({ ...launch, argv: ["/bin/sh"] }, failure),
    });
  });
}

/** Starts the shell, so that a bad folder or user shows at once. A running one is left alone. */
export async function openShell(
  guest: Guest,
  spec: ShellSpec,
  signal?: AbortSignal,
): Promise<void> {
  await runInShell(guest, spec, "", { signal });
}

/** Kills the shell and everything that it started. */
export async function closeShell(guest: Guest, name: string): Promise<void> {
  await guest.channel.open(Op.shellClose, new Writer().bytes(name), {
    explain: ({ errno }) => guestError(errno, `close the shell ${quoted(name)}`),
  }).closed;
}
