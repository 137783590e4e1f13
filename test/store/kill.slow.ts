import { spawn } from "node:child_process";
import { once } from "node:events";
import { cp } from "node:fs/promises";
import { text } from "node:stream/consumers";
import { beforeAll, describe, expect, test } from "vitest";
import type { StoreOptions } from "../../src/store/objects/options.js";
import { bundleScript } from "../support/scripts.js";
import { startProxy } from "./support/s3-proxy.js";
import { checkAftermath, prepare, scenarios, type ScenarioName } from "./support/scenarios.js";
import { usePaths, useS3 } from "./support/stores.js";

const LONG = { timeout: 900_000 };
const newPath = usePaths();
let script: string;
beforeAll(async () => void (script = await bundleScript("test/store/support/victim.ts")));

function startVictim(name: ScenarioName, home: string, store: StoreOptions, fatalStep = 0) {
  const args = [script, name, home, JSON.stringify(store), `${fatalStep}`];
  const child = spawn(process.execPath, args, { stdio: ["ignore", "ignore", "pipe"] });
  const ended = Promise.all([text(child.stderr), once(child, "exit")]);
  const finished = ended.then(([complaint, [code]]) => {
    expect(complaint).toBe("");
    return code === 0;
  });
  return { child, finished };
}

test.for(Object.keys(scenarios) as ScenarioName[])(
  "kill -9 before each change on disk, with a shared folder: %s",
  LONG,
  async (name) => {
    const start = newPath();
    await prepare(name, `${start}/home`, { url: `${start}/store` });
    let step = 0;
    for (let finished = false; !finished;) {
      const copy = newPath();
      await cp(start, copy, { recursive: true, verbatimSymlinks: true });
      const [home, store] = [`${copy}/home`, { url: `${copy}/store` }];
      finished = await startVictim(name, home, store, ++step).finished;
      await checkAftermath(name, home, store, { finished });
    }
    expect(step).toBeGreaterThan(5);
  },
);

describe("kill -9 at each request that changes S3", () => {
  const server = useS3();

  test.for(["push", "pause with push", "delete, evict and collect"] as const)(
    "%s",
    LONG,
    async (name) => {
      let step = 0;
      for (let finished = false; !finished;) {
        const [home, store] = [newPath(), server().newStore()];
        await prepare(name, home, store);
        await using proxy = await startProxy(server().endpoint);
        const victim = startVictim(name, home, { ...store, endpoint: proxy.endpoint });
        let left = ++step;
        proxy.decide = ({ method, url }) => {
          if (left > 0 && (method === "GET" || url!.includes("/probe") || --left > 0)) return;
          victim.child.kill("SIGKILL");
          return "reset";
        };
        finished = await victim.finished;
        await checkAftermath(name, home, store, { finished });
      }
      expect(step).toBeGreaterThan(5);
    },
  );
});
