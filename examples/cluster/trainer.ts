/** Sets the task up once, and has the workers roll it out. It needs REDIS_URL and AGENTENV_STORE. */
import { Sandbox, Template, unwrap } from "agentenv";
import { RolloutQueue } from "agentenv/bullmq";
import { setUp } from "../task/task.js";

await using sandbox = await unwrap(Sandbox.create(await unwrap(Template.base())));
await setUp(sandbox);
const task = await unwrap(sandbox.snapshot());

await using queue = await unwrap(
  RolloutQueue.open<{ firstSeed: number }, { reward: number; worker: number }>({
    connection: process.env.REDIS_URL!,
  }),
);

// Adding a group pushes its snapshot, of which each worker fetches only what it touches.
const groups = [0, 4].map((firstSeed) => queue.run({ from: task, count: 4, input: { firstSeed } }));

for (const [group, running] of groups.entries()) {
  const results = await unwrap(running);
  const rewards = results.map((result) =>
    result.match(
      ({ reward }) => reward,
      ({ code }) => code,
    ),
  );
  console.log(`group ${group}: ${rewards.join(" ")}`);
}
await unwrap(task.delete());
