/** A greedy search: fork to try every edit at once, and roll the trunk to the best outcome. */
import { Sandbox, Template, unwrap } from "agentenv";
import { apply, EDITS, score, setUp, type Edit } from "./task/task.js";

const template = await unwrap(Template.base());
await using trunk = await unwrap(Sandbox.create(template));
await setUp(trunk);
await using root = await unwrap(trunk.snapshot());

let untried = Object.keys(EDITS) as Edit[];
let reached = await score(trunk);
console.log(`start: ${reached}`);

while (reached < 1 && untried.length > 0) {
  await using branches = await unwrap(trunk.fork({ count: untried.length }));
  const outcomes = await branches.map(async (child, index) => {
    const edit = untried[index]!;
    await apply(child, edit);
    return { child, edit, value: await score(child) };
  });
  const leaves = await Promise.all(outcomes.map(unwrap));
  const best = leaves.reduce((a, b) => (b.value > a.value ? b : a));
  if (best.value <= reached) break;

  // The trunk keeps its id and its handle, and takes on the winner's memory and disk.
  await using winner = await unwrap(best.child.snapshot({ wait: "usable" }));
  await unwrap(trunk.rollback(winner));
  untried = leaves.filter((leaf) => leaf !== best && leaf.value > reached).map((leaf) => leaf.edit);
  reached = best.value;
  console.log(`${best.edit}: ${reached}`);
}

console.log(`the trunk scores ${await score(trunk)}`);
await unwrap(trunk.rollback(root));
console.log(`back at the root it scores ${await score(trunk)}`);
