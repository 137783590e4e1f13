import { cp, mkdir, readFile, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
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

/** npm stays offline: installing the checkout has left all that it needs in its cache. */
export function npm(cwd: string, ...args: string[]): Promise<string> {
  const env = { npm_config_offline: "true", npm_config_audit: "false", npm_config_fund: "false" };
  return succeed("npm", args, { cwd, env });
}

/** An empty project, whose lock file pins the dependencies to the releases that the cache has. */
export async function newProject(folder: string): Promise<string> {
  const lock = JSON.parse(await readFile(join(checkout, "package-lock.json"), "utf8"));
  const project = { name: basename(folder), private: true, type: "module" };
  const pinned = Object.entries<{ dev?: boolean }>(lock.packages).filter(([, it]) => !it.dev);
  const packages = { ...Object.fromEntries(pinned), "": { name: project.name } };
  await mkdir(folder);
  await writeFile(join(folder, "package.json"), JSON.stringify(project));
  await writeFile(
    join(folder, "package-lock.json"),
    JSON.stringify({ lockfileVersion: 3, packages }),
  );
  await cp(new URL("project", import.meta.url), folder, { recursive: true });
  return folder;
}
