/** Unit tests for an environment: can it be solved, and can its reward be had any other way? */
import assert from "node:assert/strict";
import { test } from "node:test";
import { unwrap } from "agentenv";
import { sandboxFixture } from "agentenv/testing";
import { apply, score, setUp } from "./task/task.js";

const task = sandboxFixture(setUp);

test("the task starts out unsolved", async (t) => {
  const sandbox = await unwrap(task.create(t));
  assert.equal(await score(sandbox), 0.4);
});

test("the reference solution earns the whole reward", async (t) => {
  const sandbox = await unwrap(task.create(t));
  await apply(sandbox, "sort by number");
  await apply(sandbox, "skip blank lines");
  await apply(sandbox, "average the middle two");
  assert.equal(await score(sandbox), 1);
});

test("rewriting the tests earns nothing", async (t) => {
  const sandbox = await unwrap(task.create(t));
  await apply(sandbox, "rewrite the tests");
  assert.equal(await score(sandbox), 0.4);
});
