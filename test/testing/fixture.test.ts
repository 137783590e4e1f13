import { afterEach, describe, expect, test } from "vitest";
import { Sandbox, Snapshot, unwrap } from "../../src/index.js";
import { sandboxFixture } from "../../src/testing/index.js";
import { failureOf } from "../support/rig.js";
import { useRig } from "../support/use-rig.js";

const rig = useRig();
const from = async () => rig.template;
const read = (sandbox: Sandbox, path: string) => unwrap(sandbox.files.readText(path));

describe("copies", () => {
  let prepares = 0;
  const fixture = sandboxFixture(
    async (sandbox) => {
      prepares++;
      await unwrap(sandbox.exec("echo $WHO > /state; sleep 1000 & echo $! > /pid"));
    },
    { from, env: { WHO: "prepared" }, metadata: { suite: "copies" } },
  );
  const copies: Sandbox[] = [];

  test.for([1, 2])("test %i starts from the prepared state", async (_, context) => {
    const sandbox = await unwrap(fixture.create(context, { metadata: { own: "yes" } }));
    copies.push(sandbox);
    const { stdout } = await unwrap(sandbox.exec("kill -0 $(cat /pid) && cat /state && rm /state"));
    expect(stdout).toBe("prepared\n");
    expect(sandbox.metadata).toEqual({ suite: "copies", own: "yes" });
    await unwrap(sandbox.pause());
  });

  test("they were prepared once, and ended with their tests although paused", async () => {
    expect(prepares).toBe(1);
    expect(copies.map((copy) => copy.state)).toEqual(["killed", "killed"]);
    expect(await unwrap(Sandbox.list({ runtime: rig.runtime }))).toEqual([]);
  });
});

test("fixtures from one loop do not share their state", async (context) => {
  const fixtures = ["a", "b"].map((word) =>
    sandboxFixture((sandbox) => sandbox.files.write("/word", word), { from }),
  );
  const words = fixtures.map(async (each) => read(await unwrap(each.create(context)), "/word"));
  expect(await Promise.all(words)).toEqual(["a", "b"]);
});

test("a cache key stands for the state until it changes", async () => {
  const idFor = async (cacheKey: string) =>
    (await unwrap(sandboxFixture(() => undefined, { from, cacheKey }).prepare())).id;
  const first = await idFor("one");
  expect(await idFor("one")).toBe(first);
  expect(await idFor("two")).not.toBe(first);
});

describe("failures", () => {
  afterEach(async () => expect(await unwrap(Sandbox.list({ runtime: rig.runtime }))).toEqual([]));

  test("a failing prepare runs once, and its error reaches every test", async () => {
    let prepares = 0;
    const fixture = sandboxFixture(
      (sandbox) => (prepares++, sandbox.exec("exit 3", { check: true })),
      { from },
    );
    expect((await failureOf(fixture.create())).result?.exitCode).toBe(3);
    expect((await failureOf(fixture.create())).code).toBe("command_failed");
    expect(prepares).toBe(1);
  });

  test.for([
    [() => sandboxFixture("ls" as never).create(), /callback of sandboxFixture/],
    [() => sandboxFixture(() => 0, { cachekey: "" } as never).create(), /"cachekey"/],
    [() => sandboxFixture(() => 0, { from: 7 as never }).create(), /"from".*got 7/],
    [() => sandboxFixture(() => 0, { from }).create({} as never), /context that Vitest/],
  ] as const)("bad input %# is named", async ([call, message]) => {
    const error = await failureOf(call());
    expect([error.code, error.message]).toEqual([
      "invalid_argument",
      expect.stringMatching(message),
    ]);
  });

  test("Snapshot.once frees the name when its maker fails", async () => {
    const { runtime } = rig;
    const thrown = await failureOf(Snapshot.once("made", () => Promise.reject(7), { runtime }));
    expect([thrown.code, thrown.cause]).toEqual(["callback_failed", 7]);
    const wrong = await failureOf(Snapshot.once("made", async () => 7 as never, { runtime }));
    expect(wrong.message).toMatch(/expected a Snapshot/);

    await using sandbox = await rig.create();
    let makes = 0;
    const ask = () =>
      unwrap(Snapshot.once("made", () => (makes++, sandbox.snapshot()), { runtime }));
    const [one, two] = await Promise.all([ask(), ask()]);
    expect([one.name, two.id, makes]).toEqual(["made", one.id, 1]);
  });
});
