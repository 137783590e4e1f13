import { readdirSync, readFileSync } from "node:fs";

/** What this process holds. */
export function ownResources() {
  return {
    descriptors: readdirSync("/proc/self/fd").length,
    threads: readdirSync("/proc/self/task").length,
    rssMiB: Math.round(
      Number(/RssAnon:\s+(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))?.[1]) / 1024,
    ),
  };
}

export type Resources = ReturnType<typeof ownResources>;

/** What a worker tells the soak's main process. */
export type News =
  | { folder: string }
  | { lifetimes: number; move: string; outcome: string }
  | { before: Resources; after: Resources };
