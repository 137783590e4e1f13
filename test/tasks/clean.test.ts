import { expect, test } from "vitest";
import { keepAliveAmong } from "../../src/compose/clean-copy/start-state.js";
import { unwrap } from "../../src/index.js";
import { output } from "../image/support/images.js";
import { failureOf } from "../support/rig.js";
import { REPLACE_RUNNER, REWRITE_REWARD, rewardsAfter, SOLVE } from "./clean-support.js";
import { harborTests, useCleanTasks } from "./clean-support.js";

const { harbor } = useCleanTasks();

test("a replaced runner and a rewritten reward pay in a plain grade, and not in a clean one", async () => {
  const task = await harbor({ "tests/test.sh": harborTests("runner") });
  await using start = await unwrap(task.start());
  expect(await rewardsAfter(task, start, REPLACE_RUNNER)).toEqual({ plain: 1, clean: 0 });
  expect(await rewardsAfter(task, start, REWRITE_REWARD)).toEqual({ plain: 1, clean: 0 });
  expect(await rewardsAfter(task, start, SOLVE)).toEqual({ plain: 1, clean: 1 });

  await using unsolved = await unwrap(start.snapshot());
  await output(start, SOLVE);
  const grading = task.grade(start, { clean: ["/app"] });
  await unwrap(start.rollback(unsolved));
  expect((await unwrap(grading)).reward).toBe(1);

  const unreadable = await failureOf(task.grade(start, { clean: [`/${"x".repeat(256)}`] }));
  expect(unreadable).toMatchObject({ code: "invalid_argument", fault: "caller" });
});

test.each([
  [["sh|-c|sleep infinity", "sleep|infinity"], "sleep|infinity"],
  [["/dev/init|--|sh", "sh|-c|sleep infinity"], "sh|-c|sleep infinity"],
  [["sh|-c|sleep infinity", "sh|/watch.sh"], undefined],
  [["sh|-c|sleep infinity", "httpd"], undefined],
  [["sh|-c|./draw-secret; sleep infinity"], undefined],
  [["sleep|5"], undefined],
  [[], undefined],
])("the keep-alive command among %j is %s", (processes, command) => {
  expect(keepAliveAmong(processes.map((each) => each.split("|")))?.join("|")).toBe(command);
});
