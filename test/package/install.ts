import { cp, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { checkout, succeed } from "../support/built-package.js";

const NOT_SOURCE = [".git", "node_modules", "dist", "native/out", "docs/reference"];

/** The checkout as it is now, with nothing built, as a repository of its own. */
export async function copyOfCheckout(folder: string): Promise<string> {
  const skipped = NOT_SOURCE.map((path) => join(checkout, path));
  await cp(checkout, folder, { recursive: true, filter: (path) => !skipped.includes(path) });
  const git = (...args: string[]) => succeed("git", args, { cwd: folder });
  await git("init", "--quiet");
  await git("add", ".");
  const author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"];
  await git(...author, "-c", "commit.gpgsign=false", "commit", "--quiet", "--message=Copy");
  return folder;
}

/** npm asks its usual registry only for what its cache lacks. */
export function npm(cwd: string, ...args: string[]): Promise<string> {
  const env = { npm_config_prefer_offline: "true", npm_config_audit: "false" };
  return succeed("npm", args, { cwd, env });
}

/** A project that has a few scripts and no dependency yet. */
export async function newProject(folder: string): Promise<string> {
  await cp(new URL("project", import.meta.url), folder, { recursive: true });
  await writeFile(join(folder, "package.json"), JSON.stringify({ private: true, type: "module" }));
  return folder;
}
