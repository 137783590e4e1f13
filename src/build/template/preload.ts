import { AgentEnvError } from "../../common/errors.js";
import { exec } from "../../guest/commands/exec.js";
import type { Guest } from "../../guest/guest.js";

/** What a login shell reads and runs on the usual distributions. The scripts are only read. */
const SCRIPT = `id -u; dircolors; /bin/sh -c :
cat /etc/{profile,profile.d/*,bash.bashrc,inputrc} {/root,/home/*}/.{profile,bashrc}`;
/** With `-p`, bash does not run the file that the image's BASH_ENV names. */
const COMMAND = ["/bin/bash", "-p", "-c", `{ ${SCRIPT}; } >/dev/null 2>&1`];
const TIMEOUT_MS = 30_000;

/**
 * Brings bash and its libraries into a template's page cache, which all of its sandboxes share.
 * Each would otherwise read them from the disk for its first command. The image may have no bash.
 */
export async function preloadShell(guest: Guest, signal: AbortSignal): Promise<void> {
  const options = { user: "0", cwd: "/", timeoutMs: TIMEOUT_MS, signal };
  await exec(guest, COMMAND, options).catch((error: unknown) => {
    if (!(error instanceof AgentEnvError) || error.fault === "host" || signal.aborted) throw error;
  });
}
