import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test, vi } from "vitest";
import { Sandbox, unwrap, type LifecycleEvent } from "../../src/index.js";
import { Task, type TaskOptions } from "../../src/tasks/index.js";
import { busyboxLayer, output } from "../image/support/images.js";
import { Layout } from "../image/support/layout.js";
import { tar } from "../image/support/tar.js";
import { failureOf, SMALL } from "../support/rig.js";
import { useRig } from "../support/use-rig.js";
import { summary, useTaskFolders, type Files } from "./support.js";

const MAX_SANDBOXES = 4;
const rig = useRig({ maxSandboxes: MAX_SANDBOXES });
const { scratch, harbor, terminalBench } = useTaskFolders();
const layout = new Layout(scratch.folder());
const config = { Env: ["PATH=/bin"] };
const images = { busybox: layout.image("base", [busyboxLayer()], config) };

const load = (folder: string, o?: TaskOptions) =>
  unwrap(Task.load(folder, { ...SMALL, runtime: rig.runtime, images, network: "off", ...o }));
const rewardOf = async (task: Task, sandbox: Sandbox, step?: string) =>
  (await unwrap(task.grade(sandbox, { step }))).reward;
const script = (lines: string) => `#!/bin/sh\n${lines}\n`;

/** A child of `source`. Disposing kills it. */
async function childOf(source: Sandbox): Promise<Sandbox> {
  await using fork = await unwrap(source.fork());
  return fork.keep(fork.children[0]!);
}

describe("a Harbor task", () => {
  // Every task here has this environment, so all share one template and most share one start.
  const ENVIRONMENT = '[environment]\nworkdir = "/home/app"\nenv = { GIVEN = "${GIVEN}" }\n';
  const variables = { GIVEN: "a $b", TOKEN: "t" };
  const stack = (toml: string, files?: Files, o?: TaskOptions) =>
    load(
      harbor({
        "task.toml": `${toml}\n${ENVIRONMENT}`,
        "environment/Dockerfile": `FROM busybox
ENTRYPOINT ["sh", "-c", "pwd > /entry-folder; cat /proc/sys/kernel/random/uuid > /secret; exec \\"$@\\"", "sh"]`,
        "environment/docker-compose.yaml":
          "services:\n  db: { image: busybox, command: [sh, -c, 'echo row > /rows; sleep infinity'] }",
        ...files,
      }),
      { variables, ...o },
    );
  const testing = (lines: string, toml = "") => stack(toml, { "tests/test.sh": script(lines) });
  let task: Task;
  let start: Sandbox;

  beforeAll(async () => {
    task = await stack(
      '[environment.healthcheck]\ncommand = "test -s /secret"\ninterval_sec = 0.2\nretries = 100',
    );
    start = await unwrap(task.start());
    return () => start.kill();
  });

  test("each start runs the entry point afresh, and its forks share the draw", async () => {
    await using other = await unwrap(task.start());
    await using child = await childOf(start);
    const [first, second, forked] = await Promise.all(
      [start, other, child].map((each) => output(each, "cat /secret")),
    );
    expect(second).not.toBe(first);
    expect(forked).toBe(first);
    expect(await output(start, 'pwd; cat /entry-folder; echo "$GIVEN"')).toBe("/home/app\n/\na $b");
    expect(await unwrap(task.template())).toBe(await unwrap(task.template()));
  });

  test("is graded at any step, and the sandbox never holds its tests or solution", async () => {
    await using sandbox = await childOf(start);
    await output(
      sandbox,
      `cd /logs/verifier; echo 1 > reward.txt; echo '{"reward":1}' > reward.json`,
    );
    expect(await rewardOf(task, sandbox)).toBe(0);
    expect((await unwrap(task.solve(sandbox))).exitCode).toBe(0);
    expect(await unwrap(task.grade(sandbox))).toMatchObject({
      rewards: { reward: 1 },
      timedOut: false,
    });
    const left = await output(sandbox, "ls / /logs/verifier");
    expect(left).not.toMatch(/tests|solution|stdout/);
    expect(left).toContain("reward.json");
  });

  test("tests get their own user, variables and files, and can give several rewards", async () => {
    const graded = await stack(
      '[verifier]\nuser = "app"\nenv = { A = "${TOKEN}", B = "${NO:-b}" }',
      {
        "tests/test.sh": `\ufeff#!/bin/sh\r\necho $(id -un) $A $B $(ls -A /tests); echo last >&2\r\necho '{"a": 1, "b": 0.5}' > /logs/verifier/reward.json\r\n`,
        "tests/.harborignore": "*.md\n!kept.md\n",
        "tests/kept.md": "",
        "tests/notes.md": "",
      },
    );
    expect(await unwrap(graded.grade(start))).toMatchObject({
      reward: null,
      rewards: { a: 1, b: 0.5 },
      output: "app t b kept.md test.sh\nlast\n",
    });
  });

  test("tests that leave no reward are the guest's fault, and those that time out give 0", async () => {
    await using sandbox = await childOf(start);
    await output(sandbox, "echo 1 > /logs/verifier/reward.txt; ln -sf /bin/true /bin/rm");
    const none = await failureOf((await testing("echo gave up; exit 3")).grade(sandbox));
    expect(none).toMatchObject({ code: "command_failed", fault: "guest", result: { exitCode: 3 } });
    expect(none.message).toMatch(/neither reward.txt nor reward.json.*code 3:\ngave up/s);
    const empty = await failureOf((await testing(": > /logs/verifier/reward.txt")).grade(sandbox));
    expect(empty.message).toContain('holds "", which is not a number');
    const slow = await testing(
      "echo 1 > /logs/verifier/reward.txt; sleep 99",
      "verifier.timeout_sec = 1",
    );
    expect(await unwrap(slow.grade(sandbox))).toMatchObject({ reward: 0, timedOut: true });
  });

  test("steps have their own files, set-up, tests and solutions", async () => {
    const steps = await stack(
      '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\nagent.user = "app"\nhealthcheck = { command = "test -e ready", retries = 1 }',
      {
        "steps/a/instruction.md": "A",
        "steps/b/instruction.md": "B",
        "steps/b/workdir/setup.sh": "cp given ready",
        "steps/b/workdir/given": "7",
        "steps/b/solution/solve.sh": script("echo $(cat ready) $(id -un) > b"),
        "steps/b/tests/test.sh": script(". /tests/shared.sh; grep -x '7 app' b; reward"),
        "tests/shared.sh": "reward() { echo $((!$?)) > /logs/verifier/reward.txt; }",
      },
    );
    await using sandbox = await childOf(start);
    expect((await failureOf(steps.grade(sandbox))).message).toContain('Pass "step"');
    expect((await failureOf(steps.beginStep(sandbox, "c"))).message).toContain('It has "a", "b"');
    await unwrap(steps.solve(sandbox, { step: "a" }));
    await unwrap(steps.beginStep(sandbox, "b"));
    expect([await rewardOf(steps, sandbox, "a"), await rewardOf(steps, sandbox)]).toEqual([1, 0]);
    await unwrap(steps.solve(sandbox));
    expect(await rewardOf(steps, sandbox)).toBe(1);
    await output(sandbox, "rm ready; mkdir -m 0 given-away; ln -s given-away/x ready");
    expect((await failureOf(steps.beginStep(sandbox, "b"))).message).toContain("setup.sh of step");
  });

  test("a separate verifier sees the artifacts and nothing else of the agent's", async () => {
    const check = `echo $(cat /out/* /dump) $(ls /out /home/app); echo 1 > /logs/verifier/reward.txt`;
    const tests = tar([
      { name: "tests", type: "5" },
      { name: "tests/test.sh", data: script(check) },
    ]);
    const grader = layout.image("grader", [busyboxLayer(), tests], config);
    const toml = `artifacts = [{ source = "/out", exclude = ["*.tmp"] }, "/missing",
  { source = "/dump", service = "db", destination = "db/dump" }]
verifier.environment.docker_image = "grader"
verifier.collect = [{ service = "db", command = "cp /rows /dump" }]`;
    const separate = await stack(
      toml,
      { "tests/test.sh": undefined },
      { images: { ...images, grader } },
    );
    await using sandbox = await childOf(start);
    await output(
      sandbox,
      "mkdir /out; echo work > /out/a; touch /out/b.tmp private; ln -s /etc/passwd /out/c",
    );
    const artifactsTo = join(scratch.folder(), "new");
    const grade = await unwrap(separate.grade(sandbox, { artifactsTo }));
    expect(grade).toMatchObject({ reward: 1, output: "work row /home/app: /out: a\n" });
    expect(readdirSync(join(artifactsTo, "out"))).toEqual(["a"]);
    expect(readFileSync(join(artifactsTo, "db/dump"), "utf8")).toBe("row\n");
    expect(existsSync(join(artifactsTo, "logs/verifier/reward.txt"))).toBe(true);
    expect((await failureOf(sandbox.service("db").files.stat("/dump"))).code).toBe("not_found");
  });

  test("a separate verifier with no image of its own is a new start of the task's", async () => {
    const toml = 'artifacts = ["answer"]\nverifier.environment_mode = "separate"';
    const separate = await testing("ls; echo 0.5 > /logs/verifier/reward.txt", toml);
    await using sandbox = await childOf(start);
    await output(sandbox, "touch answer private");
    expect(await unwrap(separate.grade(sandbox))).toMatchObject({
      reward: 0.5,
      output: "answer\n",
    });
  });

  test("a health check that never passes, and a build that takes too long, say so", async () => {
    const check = '{ command = "echo down; false", retries = 2, interval_sec = 0 }';
    const sick = await stack(`steps = [{ name = "a", healthcheck = ${check} }]`, {
      "steps/a/instruction.md": "",
    });
    await using sandbox = await childOf(start);
    expect((await failureOf(sick.beginStep(sandbox, "a"))).message).toMatch(/never passed.*down$/s);
    const hurried = await stack(
      "",
      { "environment/Dockerfile": "FROM busybox\nRUN sleep 99" },
      { timeoutScale: 1 / 6000 },
    );
    const error = await failureOf(hurried.template());
    expect(error).toMatchObject({
      code: "build_failed",
      message: expect.stringContaining("timeoutScale"),
    });
  });

  test("a sandbox does not sleep while it waits for its health check", async () => {
    const check = '{ command = "test -e /ready", retries = 2, interval_sec = 3 }';
    const slow = await stack(`steps = [{ name = "a", healthcheck = ${check} }]`, {
      "steps/a/instruction.md": "",
    });
    await using fork = await unwrap(start.fork({ sleepAfterMs: 50 }));
    const sandbox = fork.children[0]!;
    const beginning = slow.beginStep(sandbox, "a");
    await expect(vi.waitUntil(() => sandbox.asleep, 2500)).rejects.toThrow("Timed out");
    await output(sandbox, "touch /ready");
    await unwrap(beginning);
  });

  test("a start that fails is not the guest's fault, and leaves no sandbox that its TTL paused", async () => {
    const sick = await stack('[environment.healthcheck]\ncommand = "sleep 1; false"\nretries = 1');
    expect(await failureOf(sick.start())).toMatchObject({
      code: "command_failed",
      fault: "caller",
    });
    await failureOf(sick.start({ ttlMs: 1, onExpire: "pause" }));
    expect(await unwrap(Sandbox.list({ runtime: rig.runtime }))).toMatchObject([{ id: start.id }]);
  });

  test("artifactsTo gets what the tests add, over whatever an earlier grade left", async () => {
    const artifactsTo = scratch.folder({ "logs/artifacts/made/old": "", kept: "" });
    const failing = await testing("cd /logs/artifacts; echo new > made; ln -s made link; echo why");
    await failureOf(failing.grade(start, { artifactsTo }));
    const read = (name: string) => readFileSync(join(artifactsTo, name), "utf8");
    const names = ["logs/artifacts/link", "logs/verifier/test-stdout.txt", "kept"];
    expect(names.map(read)).toEqual(["new\n", "why\n", ""]);
  });

  test("grades take turns in the last place, and fail at once if their own group holds it", async () => {
    await using group = await unwrap(start.fork({ count: MAX_SANDBOXES - 2 }));
    const grades = await group.map((child) => task.grade(child));
    expect(grades.map((grade) => grade._unsafeUnwrap().reward)).toEqual([0, 0]);
    await using last = await childOf(start);
    expect(await failureOf(task.grade(last))).toMatchObject({ code: "capacity", retryable: false });
  });

  test("an aborted grade leaves no fork behind", async () => {
    const stop = new AbortController();
    const onLifecycle = ({ type }: LifecycleEvent) => type === "fork" && stop.abort();
    rig.runtime.on("lifecycle", onLifecycle);
    const error = await failureOf(
      (await testing("sleep 99")).grade(start, { signal: stop.signal }),
    );
    rig.runtime.off("lifecycle", onLifecycle);
    expect(error.code).toBe("aborted");
    expect([...rig.runtime.engine.claimed.keys()]).toEqual([start.id]);
  });
});

describe("a Terminal-Bench task", () => {
  const SAME_SHELL = { "task.yaml": "instruction: a\nrun_tests_in_same_shell: true" };
  let task: Task;
  let start: Sandbox;

  beforeAll(async () => {
    const check = summary('grep -qx 42 answer && [ "$(id -u)" = 0 ]');
    task = await load(terminalBench({ "tests/check.sh": check }));
    start = await unwrap(task.start());
    return () => start.kill();
  });

  test("its parser's verdict on tests that run as root is the reward", async () => {
    await using sandbox = await childOf(start);
    expect(await rewardOf(task, sandbox)).toBe(0);
    await unwrap(task.solve(sandbox));
    expect(await rewardOf(task, sandbox)).toBe(1);
    expect(
      await output(sandbox, "stat -c %U answer; ls -d /logs /tests /oracle* 2>/dev/null || :"),
    ).toBe("app\n/logs");
    const silent = await load(terminalBench({ "run-tests.sh": "echo no pytest >&2" }));
    const error = await failureOf(silent.grade(sandbox));
    expect(error).toMatchObject({ fault: "guest", message: expect.stringContaining("no pytest") });
  });

  test("solution.yaml is typed into a terminal, where same-shell tests then run", async () => {
    const files = {
      "solution.sh": undefined,
      "solution.yaml": `- { command: "cat > typed", min_timeout_sec: 0.5 }
- { command: a line }
- { command: C-d, append_enter: false, min_timeout_sec: 0.5 }
- { command: "export SET=yes; cd /tmp; (exit 5)", block: true }`,
      "tests/check.sh": summary('[ "$SET $PWD $(cat /home/app/typed)" = "yes /tmp a line" ]'),
    };
    const same = await load(terminalBench({ ...files, ...SAME_SHELL }));
    await using sandbox = await childOf(start);
    expect(await unwrap(same.solve(sandbox))).toMatchObject({ exitCode: 5, timedOut: false });
    expect(await rewardOf(same, sandbox)).toBe(1);
    expect(await rewardOf(await load(terminalBench(files)), sandbox)).toBe(0);
  });

  test('without a terminal, same-shell tests run in the shell called "agent"', async () => {
    const same = await load(
      terminalBench({ ...SAME_SHELL, "tests/check.sh": summary('[ "$SET" ]') }),
    );
    await using sandbox = await childOf(start);
    expect(await rewardOf(same, sandbox)).toBe(0);
    await unwrap((await unwrap(sandbox.shell({ name: "agent" }))).exec("export SET=yes"));
    expect(await rewardOf(same, sandbox)).toBe(1);
  });
});
