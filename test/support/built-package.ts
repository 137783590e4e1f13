import { spawn, type SpawnOptions } from "node:child_process";
import { once } from "node:events";
import { cp, mkdtemp, readdir, rm, symlink } from "node:fs/promises";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

export const checkout = fileURLToPath(new URL("../..", import.meta.url));
export const dependencies = join(
  createRequire(import.meta.url).resolve("zod/package.json"),
  "../..",
);

/**
 * The source as it is now, compiled into a new folder in a fraction of the time that tsc takes.
 * A script in that folder imports "agentenv" as a user's does.
 */
export async function builtPackage() {
  const root = await mkdtemp(join(tmpdir(), "agentenv-built-"));
  const files = await readdir(join(checkout, "src"), { recursive: true });
  await build({
    entryPoints: files
      .filter((file) => file.endsWith(".ts"))
      .map((file) => join(checkout, "src", file)),
    outdir: join(root, "dist"),
    target: "node20",
  });
  await cp(join(checkout, "package.json"), join(root, "package.json"));
  await symlink(join(checkout, "native"), join(root, "native"));
  await symlink(dependencies, join(root, "node_modules"));
  return { root, [Symbol.asyncDispose]: () => rm(root, { recursive: true }) };
}

/** This process's environment, less what the test runner and npm put there. */
export function userEnv(env: NodeJS.ProcessEnv = {}): NodeJS.ProcessEnv {
  const ours =
    /^(VITEST|TEST$|NODE_ENV$|FORCE_|npm_(package|lifecycle|config_local_prefix)|AGENTENV_STORE$|E2B_)/;
  const kept = Object.entries(process.env).filter(([name]) => !ours.test(name));
  return { ...Object.fromEntries(kept), NO_COLOR: "1", AWS_EC2_METADATA_DISABLED: "true", ...env };
}

/** Starts a program as a user would, and collects what it prints. */
export function launch(program: string, args: string[], options: SpawnOptions = {}) {
  const child = spawn(program, args, { ...options, env: userEnv(options.env), stdio: "pipe" });
  const chunks = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
  const text = (name: keyof typeof chunks) => Buffer.concat(chunks[name]).toString();
  child.stdout.on("data", (chunk) => chunks.stdout.push(chunk));
  child.stderr.on("data", (chunk) => chunks.stderr.push(chunk));
  child.stdin.on("error", () => undefined);
  const ended = once(child, "close").then(([code]) => ({
    code: code as number | null,
    stdout: text("stdout"),
    stderr: text("stderr"),
    bytes: Buffer.concat(chunks.stdout),
  }));
  return {
    child,
    ended,
    /** Waits until its stdout matches. */
    async printed(pattern: RegExp): Promise<string> {
      while (!pattern.test(text("stdout"))) {
        const over = await Promise.race([ended, once(child.stdout, "data").then(() => null)]);
        if (over && !pattern.test(over.stdout))
          throw new Error(`No ${pattern} in:\n${over.stdout}${over.stderr}`);
      }
      return text("stdout");
    },
  };
}

/** Runs a program with no input, and gives its stdout. It must succeed. */
export async function succeed(
  program: string,
  args: string[],
  options?: SpawnOptions,
): Promise<string> {
  const { child, ended } = launch(program, args, options);
  child.stdin.end();
  const { code, stdout, stderr } = await ended;
  if (code !== 0)
    throw new Error(`${program} ${args.join(" ")} exited with ${code}:\n${stdout}${stderr}`);
  return stdout;
}
