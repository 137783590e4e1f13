import { readFile } from "node:fs/promises";
import { err, ok } from "neverthrow";
import { afterAll, beforeAll, expect, test } from "vitest";
import { AgentEnvError, Sandbox, unwrap } from "../../../src/index.js";
import { holdDrains } from "../../support/drains.js";
import { dirty, installPages, NAP, sh } from "../../support/guest-tools.js";
import { onLoad } from "../../support/loads.js";
import { exitOf, failureOf, processesIn, vmmPid } from "../../support/rig.js";
import { useRig } from "../../support/use-rig.js";

const rig = useRig();
let prepared;

beforeAll(async () => {
  await using sandbox = await rig.create();
  await installPages(sandbox);
  prepared = await unwrap(sandbox.snapshot());
});
afterAll(() => prepared?.[Symbol.asyncDispose]());

const create = () => unwrap(Sandbox.create(prepared));
const SUMS = "echo 3 > /proc/sys/vm/drop_caches; pages sum /ram/bulk; pages sum /disk";
const scribble = (seed) => `pages fill /ram/bulk 8 ${seed} 3; pages disk /disk 2 ${seed}`;

test.for(["live", "sealed"])(
  "%s: children see the instant of the fork, and diverge",
  async (capture) => {
    await using source = await create();
    await dirty(rig.runtime, source, 1);
    await sh(source, "pages disk /disk 4 1");
    const counter = await sh(
      source,
      `(while :; do echo >> /ram/ticks; ${NAP}; done) >/dev/null 2>&1 & echo $!`,
    );
    const atFork = await sh(source, SUMS);
    const pidBefore = vmmPid(rig.runtime, source);

    using drains = holdDrains();
    await using fork = await unwrap(source.fork({ count: 2, capture, env: { ROLE: "child" } }));
    expect(vmmPid(rig.runtime, source) === pidBefore).toBe(capture === "sealed");
    expect(fork.timings.dirtyMiB * 2 ** 20).toBeGreaterThan(
      rig.runtime.engine.driver.copyLimitBytes,
    );
    const [first, second] = fork;
    await sh(source, scribble(2));
    await sh(first, scribble(3));
    expect(await sh(second, SUMS)).toBe(atFork);
    expect(await sh(second, "echo $ROLE $AGENTENV_FORK_INDEX")).toBe("child 1");
    const sums = [await sh(source, SUMS), await sh(first, SUMS), atFork];
    expect(new Set(sums).size).toBe(3);
    for (const each of [source, first, second]) {
      await sh(each, `kill -0 ${counter}; rm /ram/ticks; until [ -e /ram/ticks ]; do ${NAP}; done`);
    }

    drains.release();
    await unwrap(fork.snapshot.durable());
    expect(await processesIn(rig.folder)).toHaveLength(3);
    await unwrap(source.kill());
    await using late = await unwrap(Sandbox.create(fork.snapshot));
    expect([await sh(late, SUMS), await sh(first, SUMS)]).toEqual([atFork, sums[1]]);
  },
);

test("a child forks again while earlier drains wait, and its ancestors can be killed", async () => {
  using drains = holdDrains();
  let sandbox = await create();
  for (const generation of [1, 2, 3]) {
    await dirty(rig.runtime, sandbox, generation);
    await sh(sandbox, `echo ${generation} >> /ram/line; echo ${generation} >> /line; sync`);
    await using parent = sandbox;
    await using fork = await unwrap(parent.fork());
    sandbox = fork.keep(fork.children[0]);
  }
  await using last = sandbox;
  expect(await processesIn(rig.folder)).toHaveLength(4);
  const oomScore = async (pid) => Number(await readFile(`/proc/${pid}/oom_score_adj`, "utf8"));
  const running = vmmPid(rig.runtime, last);
  for (const frozen of (await processesIn(rig.folder)).filter((pid) => pid !== running)) {
    expect(await oomScore(frozen)).toBeLessThan(await oomScore(running));
  }
  const read = "echo 3 > /proc/sys/vm/drop_caches; cat /ram/line /line | xargs";
  expect(await sh(last, read)).toBe("1 2 3 1 2 3");
  drains.release();
  await unwrap(last.pause());
  expect(await processesIn(rig.folder)).toEqual([]);
  await unwrap(last.resume());
  expect(await sh(last, read)).toBe("1 2 3 1 2 3");
});

test("when a frozen VMM dies, all that depended on it is lost, and nothing else", async () => {
  await using bystander = await create();
  await using source = await create();
  await dirty(rig.runtime, source, 1);
  const frozen = vmmPid(rig.runtime, source);
  using _ = holdDrains();
  await using fork = await unwrap(source.fork());
  await using again = await unwrap(fork.children[0].fork({ capture: "sealed" }));
  const durable = fork.snapshot.durable();
  process.kill(frozen, "SIGKILL");

  const lost = { code: "snapshot_lost", fault: "host" };
  for (const each of [source, ...fork, ...again]) expect(await exitOf(each)).toMatchObject(lost);
  for (const call of [durable, Sandbox.create(again.snapshot), source.exec("true")]) {
    expect(await failureOf(call)).toMatchObject(lost);
  }
  expect(await sh(bystander, "echo fine")).toBe("fine");
  await unwrap(source.rollback(prepared));
  expect(await sh(source, "echo back")).toBe("back");
});

test("a fork that fails leaves the source running, with its commands, and no child", async () => {
  await using source = await create();
  const sum = await dirty(rig.runtime, source, 1);
  const pid = vmmPid(rig.runtime, source);
  const pending = source.exec(`echo before; until [ -e /go ]; do ${NAP}; done; echo after`);

  // The host cannot start another VMM, so the hand-over never commits.
  const full = new AgentEnvError("capacity", "no room for a VMM");
  const restore = onLoad(rig.runtime, () => Promise.reject(full));
  expect(await failureOf(source.fork({ count: 2 }))).toBe(full);
  restore.mockRestore();
  expect(await processesIn(rig.folder)).toEqual([pid]);

  const error = await failureOf(
    source.fork({ count: 2, onFork: "exit $((AGENTENV_FORK_INDEX * 7))" }),
  );
  expect(error).toMatchObject({ code: "command_failed", result: { exitCode: 7 } });
  const expiring = source.fork({ ttlMs: 1, onExpire: "pause", onFork: "sleep 99" });
  expect(await failureOf(expiring)).toMatchObject({ code: "interrupted" });
  expect(await unwrap(Sandbox.list({ runtime: rig.runtime }))).toMatchObject([{ id: source.id }]);
  expect(await sh(source, "touch /go; pages sum /ram/bulk")).toBe(sum);
  expect((await unwrap(pending)).stdout).toBe("before\nafter\n");
});

test("map gives each child's outcome in order, and kills none", async () => {
  await using source = await create();
  await using fork = await unwrap(
    source.fork({ count: 3, onFork: "echo $AGENTENV_FORK_INDEX > /index" }),
  );
  const boom = new Error("boom");
  const plain = await fork.map((child, index) => [7, ok(8), child.files.readText("/index")][index]);
  expect(plain.map((each) => each.value)).toEqual([7, 8, "2\n"]);

  let [now, most] = [0, 0];
  const failing = async (child, index) => {
    most = Math.max(most, ++now);
    const result = await child.exec("false", { check: true });
    now--;
    if (index === 0) throw boom;
    return index === 1 ? err(boom) : result;
  };
  expect((await fork.map(failing, { concurrency: 2 })).map((each) => each.error)).toMatchObject([
    { code: "callback_failed", cause: boom },
    { code: "callback_failed", cause: boom },
    { code: "command_failed", fault: "guest" },
  ]);
  expect(most).toBe(2);
  expect((await fork.map(() => 1, { concurrency: 0 }))[0].error.code).toBe("invalid_argument");

  await using _ = fork.keep(fork.children[1]);
  await unwrap(fork.kill());
  expect(fork.children.map((child) => child.state)).toEqual(["killed", "running", "killed"]);
});
