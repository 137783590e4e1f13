/** What is mounted in a stack's main service, read from the bundles, which lie outside every service. */
import { realPath } from "../../guest/files/links.js";
import type { Guest } from "../../guest/guest.js";
import { readRuntimeConfig } from "../../guest/stack.js";
import type { ServiceStack } from "../../store/format/startup.js";

export interface MainMount {
  /** In the main service. */
  target: string;
  /** In the agent's root. Null for a file system in memory, and for the root. */
  source: string | null;
  isTmpfs: boolean;
  /** Whether the main service can write to it, and no other service has any part of it. */
  isOwn: boolean;
}

/** Whether `path` is `folder` or lies below it. Both are absolute and normal. */
export function isWithin(path: string, folder: string): boolean {
  return folder === "/" || `${path}/`.startsWith(`${folder}/`);
}

async function configuredMounts(
  outside: Guest,
  { main, services }: ServiceStack,
): Promise<MainMount[]> {
  const shared: string[] = [];
  for (const { name } of services.filter((each) => each.name !== main)) {
    const { mounts } = await readRuntimeConfig(outside, name);
    shared.push(...mounts.flatMap(({ type, source }) => (type === "bind" ? [source] : [])));
  }
  const { root, mounts } = await readRuntimeConfig(outside, main);
  return [
    { target: "/", source: null, isTmpfs: false, isOwn: !root.readonly },
    ...mounts.map(({ destination: target, type, source, options }) => {
      const isWritable = !options.includes("ro");
      const isTmpfs = type === "tmpfs";
      if (type !== "bind") return { target, source: null, isTmpfs, isOwn: isWritable };
      const isShared = shared.some((other) => isWithin(other, source) || isWithin(source, other));
      return { target, source, isTmpfs, isOwn: isWritable && !isShared };
    }),
  ];
}

/**
 * The root first, and each mount after those that it lies in. The targets are real paths, since the
 * image may have links on the way.
 */
export async function mainMounts(
  main: Guest,
  stack: ServiceStack,
  signal: AbortSignal,
): Promise<MainMount[]> {
  const mounts = await configuredMounts(main.outsideServices(), stack);
  return Promise.all(
    mounts.map(async (each) => ({ ...each, target: await realPath(main, each.target, signal) })),
  );
}

export function mountsBelow(path: string, mounts: readonly MainMount[]): string[] {
  return mounts.map(({ target }) => target).filter((each) => each !== path && isWithin(each, path));
}
