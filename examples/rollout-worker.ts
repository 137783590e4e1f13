/** One RL group: set a task up once, fork it, score each rollout by the task's tests. */
import { Sandbox, Template, unwrap } from "agentenv";
import { apply, sampleEdits, score, setUp } from "./task/task.js";

const SEEDS = [0, 1, 3, 7, 9, 16];
/** This rollout wrecks its machine, as real ones do. */
const RECKLESS = SEEDS.length;

async function rollout(sandbox: Sandbox, index: number): Promise<number> {
  if (index === RECKLESS) await unwrap(sandbox.exec("reboot -f"));
  for (const edit of sampleEdits(SEEDS[index] ?? 0)) await apply(sandbox, edit);
  return score(sandbox);
}

const template = await unwrap(Template.base());
await using source = await unwrap(Sandbox.create(template));
await setUp(source);

await using group = await unwrap(source.fork({ count: SEEDS.length + 1 }));
console.log(`forked ${group.children.length} ways in ${Math.round(group.timings.readyMs)} ms`);

const rewards = (await group.map(rollout)).map((outcome) => {
  if (outcome.isOk()) return outcome.value;
  // What the policy did to its machine counts against it. Any other failure says nothing about it.
  if (outcome.error.fault === "guest") return 0;
  throw outcome.error;
});

const mean = rewards.reduce((sum, reward) => sum + reward) / rewards.length;
rewards.forEach((reward, index) => {
  console.log(
    `rollout ${index}: reward ${reward.toFixed(1)}, advantage ${(reward - mean).toFixed(2)}`,
  );
});
