/** Run one on each host, with REDIS_URL and AGENTENV_STORE set. SIGTERM lets it finish and stop. */
import { once } from "node:events";
import { unwrap } from "agentenv";
import { RolloutWorker } from "agentenv/bullmq";
import { apply, sampleEdits, score } from "../task/task.js";

const stopped = once(process, "SIGTERM");

const worker = await unwrap(
  RolloutWorker.start<{ firstSeed: number }, { reward: number; worker: number }>({
    connection: process.env.REDIS_URL!,
    concurrency: 4,
    async rollout(sandbox, { input, index }) {
      for (const edit of sampleEdits(input.firstSeed + index)) await apply(sandbox, edit);
      return { reward: await score(sandbox), worker: process.pid };
    },
  }),
);
worker.on("warning", (warning) => console.error(warning.message));

await stopped;
await unwrap(worker.close());
