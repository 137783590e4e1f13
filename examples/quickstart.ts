// Prepares a sandbox once, forks it, and scores a rollout in each child.
import { Runtime, Sandbox, Template, unwrap } from "agentenv";

const CANDIDATES = ["a - b", "a * b", "a + b", "b + a + 1"];

const TESTS = `. ./add.sh
for case in "1 2 3" "2 2 4" "0 0 0" "5 0 5"; do
  set -- $case
  [ "$(add $1 $2)" = $3 ] && echo pass || echo fail
done`;

async function rollout(child: Sandbox, index: number): Promise<number> {
  const patch = `add() { a=$1 b=$2; echo $((${CANDIDATES[index] ?? "0"})); }`;
  await unwrap(child.files.write("/task/add.sh", patch));
  const { stdout } = await unwrap(child.exec("sh tests.sh", { cwd: "/task", check: true }));
  const verdicts = stdout.trim().split("\n");
  return verdicts.filter((verdict) => verdict === "pass").length / verdicts.length;
}

async function timed<T>(label: string, work: Promise<T>): Promise<T> {
  const since = performance.now();
  const value = await work;
  console.log(`${label}: ${(performance.now() - since).toFixed(0)} ms`);
  return value;
}

await using runtime = await unwrap(Runtime.open());
runtime.on("warning", (warning) => console.warn(`warning: ${warning.message}`));
const { vmm, accelerator, transport } = runtime.info;
console.log(`${vmm} on ${accelerator}, disks over ${transport}`);

const template = await timed("template", unwrap(Template.base({ runtime })));
await using sandbox = await timed("create", unwrap(Sandbox.create(template)));
await unwrap(sandbox.files.write("/task/tests.sh", TESTS));
await unwrap(sandbox.exec("dd if=/dev/urandom of=/dev/shm/state bs=1M count=100", { check: true }));

await using fork = await unwrap(sandbox.fork({ count: CANDIDATES.length }));
const { pausedMs, readyMs, dirtyMiB } = fork.timings;
console.log(
  `fork: ${fork.children.length} children ready in ${readyMs.toFixed(0)} ms, ` +
    `source paused for ${pausedMs.toFixed(0)} ms, ${dirtyMiB.toFixed(0)} MiB dirty`,
);

const rewards = await timed("rollouts", fork.map(rollout));
for (const [index, reward] of rewards.entries()) {
  console.log(`  ${CANDIDATES[index]?.padEnd(10)} reward ${(await unwrap(reward)).toFixed(2)}`);
}
