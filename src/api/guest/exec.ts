import { z } from "zod";
import type { ExecResult } from "../../common/exec-result.js";
import { parseOptions, type Env } from "../../common/validate.js";
import { exec } from "../../guest/commands/exec.js";
import { attempt, type R } from "../result.js";
import { collectFields, launchFields, parseCommand, type GuestSource } from "./schemas.js";

/** Where and as whom a command runs. The image's WORKDIR, ENV and USER are the defaults. */
export interface CommandOptions {
  cwd?: string | undefined;
  /** Added to the sandbox's own. */
  env?: Env | undefined;
  /** A name or a uid, then perhaps a colon and a group. */
  user?: string | undefined;
  signal?: AbortSignal | undefined;
}

/** How a command's end and output are awaited. */
export interface OutputOptions {
  /** Kills the command's whole tree after this long, as the guest's clock counts. */
  timeoutMs?: number | undefined;
  /** For each stream, 16 MiB unless given. Beyond it the head and the tail are kept. */
  maxOutputBytes?: number | undefined;
  /** Makes a non-zero exit a `command_failed` error, with the result in `error.result`. */
  check?: boolean | undefined;
  /** Gets all of the output as it comes, whatever `maxOutputBytes` keeps. */
  onStdout?: ((text: string) => void) | undefined;
  onStderr?: ((text: string) => void) | undefined;
  /** Kills the command's whole tree. */
  signal?: AbortSignal | undefined;
}

/** The options of `Sandbox.exec`. */
export interface ExecOptions extends CommandOptions, OutputOptions {
  /** Without it, standard input is empty. */
  stdin?: string | Uint8Array | undefined;
}

const execSchema = z.strictObject({
  ...launchFields,
  ...collectFields,
  stdin: z
    .union([z.string(), z.instanceof(Uint8Array)], { error: "expected a string or bytes" })
    .optional(),
});

export function execIn(
  guest: GuestSource,
  command: string | readonly string[],
  options?: ExecOptions,
): R<ExecResult> {
  return attempt(() => {
    const [line, o] = [parseCommand(command), parseOptions(execSchema, options, "exec")];
    return exec(guest(), line, o);
  });
}
