import { randomUUID } from "node:crypto";
import { Queue } from "bullmq";
import { afterAll, beforeAll, describe, expect, onTestFinished, test, vi } from "vitest";
import { RolloutQueue, RolloutWorker, type WorkerOptions } from "../../src/bullmq/index.js";
import { deferred } from "../../src/common/async.js";
import { Runtime, Sandbox, unwrap, type RuntimeOptions } from "../../src/index.js";
import { freePort, startRedis, whyNoRedis } from "../support/redis.js";
import { exitOf, failureOf, vmmPid } from "../support/rig.js";
import { useRig } from "../support/use-rig.js";

describe.skipIf(whyNoRedis)(`rollouts on one host ${whyNoRedis ?? ""}`, () => {
  const rig = useRig();
  let redis: Awaited<ReturnType<typeof startRedis>>;
  beforeAll(async () => void (redis = await startRedis()));
  afterAll(() => redis[Symbol.asyncDispose]());

  async function openQueue() {
    const where = { connection: redis.url, name: randomUUID() };
    const queue = await unwrap(RolloutQueue.open(where));
    const bull = new Queue(where.name, { connection: { url: redis.url } });
    onTestFinished(async () => {
      await Promise.all([queue.close(), bull.close()]);
      expect(await unwrap(Sandbox.list({ runtime: rig.runtime }))).toEqual([]);
    });
    const serve = async (o: Partial<WorkerOptions<unknown, unknown>>) => {
      const options = { ...where, runtime: rig.runtime, rollout: () => "done", ...o };
      const worker = await unwrap(RolloutWorker.start(options));
      onTestFinished(() => worker[Symbol.asyncDispose]());
      return worker;
    };
    const values = async (id: string) =>
      (await unwrap(queue.results(id))).map((it) => (it.isOk() ? it.value : it.error.code));
    const add = (group = {}) => unwrap(queue.add({ from: rig.template.id, ...group }));
    return { queue, bull, serve, add, values };
  }

  const openRuntime = (o?: RuntimeOptions) => unwrap(Runtime.open({ home: rig.home, ...o }));

  test("a group is prepared once, and one larger than the worker runs in turns", async () => {
    const { serve, add, values } = await openQueue();
    let [prepares, running, most] = [0, 0, 0];
    await serve({
      concurrency: 2,
      prepare: (sandbox, { input }) => (prepares++, sandbox.files.write("/log", `${input} `)),
      async rollout(sandbox, { index }) {
        most = Math.max(most, ++running);
        const result = await sandbox.exec(`printf "$WORD"${index} >> /log; cat /log`);
        running--;
        return result.map(({ stdout }) => stdout);
      },
    });
    const group = { id: "wait", count: 3, input: "task", env: { WORD: "r" } };
    expect(await values(await add(group))).toEqual(["task r0", "task r1", "task r2"]);
    expect(await values(await add({ ...group, input: "the same id" }))).toContain("task r0");
    expect(prepares).toBe(1);
    expect(most).toBeLessThanOrEqual(2);
  });

  test("only a rollout that met a host fault runs again, even if it hid that", async () => {
    const { queue, serve, add, values } = await openQueue();
    const calls: number[] = [];
    const worker = await serve({
      async rollout(sandbox, { index, attempt }) {
        calls.push(index);
        if (index === 1) return sandbox.exec("reboot -f");
        if (index === 2) throw new Error("a bug in the harness");
        if (index === 3) return 1n;
        if (index === 4 && attempt === 1) {
          process.kill(vmmPid(rig.runtime, sandbox), "SIGKILL");
          await exitOf(sandbox);
          await unwrap(sandbox.reboot());
        }
        return attempt;
      },
    });
    const warnings: string[] = [];
    worker.on("warning", ({ code }) => warnings.push(code));
    const id = await add({ count: 5 });
    expect(await values(id)).toEqual([
      1,
      "guest_crashed",
      "callback_failed",
      "invalid_argument",
      2,
    ]);
    expect([calls.sort(), warnings]).toEqual([[0, 1, 2, 3, 4, 4], ["vmm_lost"]]);
    expect((await unwrap(queue.results(id)))[1]!._unsafeUnwrapErr().fault).toBe("guest");
  });

  test("a sandbox that its TTL paused goes with its rollout, and one that a callback paused stays", async () => {
    const { queue, serve, add, values } = await openQueue();
    const expire = async (sandbox: Sandbox): Promise<void> => {
      const paused = new Promise((resolve) => sandbox.once("state", resolve));
      await unwrap(sandbox.setTtl(1));
      await paused;
    };
    await serve({
      async prepare(sandbox, { input }) {
        if (input === "early") await expire(sandbox);
        if (input === "crash") await sandbox.exec("reboot -f");
      },
      async rollout(sandbox, { index }) {
        await expire(sandbox);
        if (index === 1) await unwrap(sandbox.reboot().andThen(() => sandbox.pause()));
        return sandbox.id;
      },
    });
    const group = { onExpire: "pause", ttlMs: 600_000 };
    const [, kept] = await values(await add({ ...group, count: 2 }));
    await failureOf(queue.results(await add({ ...group, input: "early" })));
    const crashed = await failureOf(queue.results(await add({ ...group, input: "crash" })));
    expect(crashed.message).toContain("crashed during prepare");
    const left = await unwrap(Sandbox.list({ runtime: rig.runtime }));
    for (const { id } of left) await unwrap(Sandbox.kill(id, { runtime: rig.runtime }));
    expect(left.map(({ id }) => id)).toEqual([kept]);
    expect((await failureOf(queue.add({ from: "" }))).code).toBe("invalid_argument");
  });

  test("a host fault on the last attempt is that rollout's result", async () => {
    const { serve, add, values } = await openQueue();
    await serve({
      rollout: (sandbox) => (
        process.kill(vmmPid(rig.runtime, sandbox), "SIGKILL"),
        exitOf(sandbox)
      ),
    });
    expect(await values(await add({ attempts: 1 }))).toEqual(["vmm_lost"]);
  });

  test("a group that cannot start fails once, with the reason", async () => {
    const { queue, bull, serve, add } = await openQueue();
    await serve({ prepare: (sandbox) => sandbox.exec("echo why >&2; exit 4", { check: true }) });
    expect(await failureOf(queue.run({ from: "absent" }))).toMatchObject({ code: "not_found" });
    const error = await failureOf(queue.results(await add()));
    expect(error).toMatchObject({ fault: "guest", result: { exitCode: 4, stderr: "why\n" } });
    await bull.add("foreign", { hello: 1 }, { jobId: "group-foreign" });
    expect((await failureOf(queue.results("foreign"))).code).toBe("invalid_argument");
    expect((await bull.getFailed()).map((job) => job.attemptsMade)).toEqual([1, 1, 1]);
  });

  test.for([
    ["its concurrency", { concurrency: 3 }, {}],
    ["its runtime's capacity", { concurrency: 8 }, { maxSandboxes: 2 }],
  ] as const)("a worker leaves to others what exceeds %s", async ([, limit, capacity]) => {
    const { serve, add, values } = await openQueue();
    await using runtime = await openRuntime(capacity);
    const [bothBegan, release] = [deferred(), deferred<string>()];
    let begun = 0;
    const rollout = () => (++begun === 2 && bothBegan.resolve(), release.promise);
    const busy = await serve({ ...limit, runtime, rollout });
    const first = await add({ count: 2 });
    await bothBegan.promise;
    const second = await add({ count: 2 });
    await serve({ rollout: () => "other" });
    expect(await values(second)).toEqual(["other", "other"]);
    const closing = busy.close();
    release.resolve("busy");
    await unwrap(closing);
    expect(await values(first)).toEqual(["busy", "busy"]);
  });

  test.for(["worker", "runtime"])(
    "a group goes back unharmed when its %s is disposed",
    async (which) => {
      const { serve, add, values } = await openQueue();
      await using runtime = await openRuntime();
      const began = deferred();
      const rollout = (sandbox: Sandbox) => (began.resolve(), sandbox.exec("sleep 999"));
      const worker = await serve({ runtime, rollout });
      const id = await add({ attempts: 1 });
      await began.promise;
      await (which === "worker" ? worker : runtime)[Symbol.asyncDispose]();
      await serve({ rollout: (_, { attempt }) => attempt });
      expect(await values(id)).toEqual([1]);
    },
  );

  test("a worker that has lost its lease stops, and its result does not count", async () => {
    const { bull, serve, add, values } = await openQueue();
    const client = new (await import("ioredis")).Redis(redis.url);
    onTestFinished(() => client.disconnect());
    await serve({
      leaseMs: 2000,
      async rollout(_, { groupId, attempt, signal }) {
        if (attempt > 1) return "second";
        await client.del(bull.toKey(`group-${groupId}:lock`));
        await new Promise((resolve) => (signal.aborted ? resolve(0) : (signal.onabort = resolve)));
        return "first";
      },
    });
    expect(await values(await add())).toEqual(["second"]);
  });

  test("each group's results are kept for its own keepMs", async () => {
    const { queue, serve, add } = await openQueue();
    await serve({});
    const outcome = async (id: string) =>
      (await queue.results(id)).match(
        () => "kept",
        ({ message }) => (message.includes("no group") ? "gone" : "kept"),
      );
    const finish = async (keepMs: number) => {
      const ids = [await add({ keepMs }), await add({ keepMs, from: "absent" })];
      await Promise.all(ids.map(outcome));
      return ids;
    };
    const earlier = [...(await finish(3_600_000)), ...(await finish(60_000))];
    vi.useFakeTimers({ toFake: ["Date"], now: Date.now() + 120_000, shouldAdvanceTime: true });
    onTestFinished(() => void vi.useRealTimers());
    await finish(60_000);
    expect(await Promise.all(earlier.map(outcome))).toEqual(["kept", "kept", "gone", "gone"]);
  });

  test("waits end on an abort, on close, and for an unknown group", async () => {
    const { queue, add } = await openQueue();
    const id = await add();
    expect((await failureOf(queue.results("other"))).code).toBe("not_found");
    expect((await failureOf(queue.results(id, { signal: AbortSignal.timeout(20) }))).code).toBe(
      "aborted",
    );
    const waiting = queue.results(id);
    await queue.close();
    expect((await failureOf(waiting)).code).toBe("interrupted");
  });

  test("bad input, a wrong password and an absent Redis are named", async () => {
    const { queue } = await openQueue();
    const from = rig.template.id;
    expect((await failureOf(queue.add({ from, count: 0 }))).message).toMatch(/"count"/);
    expect((await failureOf(queue.add({ from, id: "a:b" }))).message).toMatch(/"id".*colon/);
    expect((await failureOf(queue.add({ from, input: "x".repeat(17 << 20) }))).code).toBe(
      "too_large",
    );
    const notUrl = await failureOf(RolloutQueue.open({ connection: "http://user:secret@host" }));
    expect(notUrl.message).toMatch(/redis:\/\//);
    expect(notUrl.message).not.toMatch(/secret/);

    await using locked = await startRedis("--requirepass", "right");
    const wrong = await failureOf(
      RolloutQueue.open({ connection: `redis://:wrong@127.0.0.1:${locked.port}` }),
    );
    expect(wrong.code).toBe("permission_denied");
    const connection = `redis://127.0.0.1:${await freePort()}`;
    const absent = await failureOf(
      RolloutWorker.start({ connection, runtime: rig.runtime, rollout: () => 0 }),
    );
    expect(absent).toMatchObject({
      code: "unavailable",
      message: expect.stringContaining("ECONNREFUSED"),
    });
  });
});
