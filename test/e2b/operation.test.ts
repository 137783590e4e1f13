/** What an operator sets up: templates on demand, sleep, restarts, health and metrics. */
import { Sandbox } from "e2b";
import { afterAll, expect, test } from "vitest";
import { imageTemplates } from "../../src/e2b/image-templates.js";
import type { Progress } from "../../src/index.js";
import { busyboxLayer } from "../image/support/images.js";
import { Layout } from "../image/support/layout.js";
import { tar } from "../image/support/tar.js";
import { Scratch } from "../image/support/tools.js";
import { SMALL } from "../support/rig.js";
import { API_KEY, eventually, useServer } from "./server.js";

const scratch = new Scratch();
const server = useServer();
afterAll(scratch.remove);

const run = async (sandbox: Sandbox, command: string) =>
  (await sandbox.commands.run(command)).stdout.trimEnd();
const BOOT_ID = "cat /proc/sys/kernel/random/boot_id";

async function metric(line: string): Promise<number> {
  const { text } = await server.send("/metrics", {
    headers: { authorization: `Bearer ${API_KEY}` },
  });
  return Number(
    text
      .split("\n")
      .find((each) => each.startsWith(line))
      ?.split(" ")
      .at(-1),
  );
}

test("an image that clients name is built once, on demand", async () => {
  const { runtime, template } = server.rig;
  const layers = [busyboxLayer(), tar([{ name: "which", data: "task" }])];
  const image = new Layout(scratch.folder({})).image("1", layers);
  const rules = { imageKey: "image", imagePrefix: "tasks/", images: { "tasks/one": image } };
  const named = { base: template.id };
  await server.restart({
    templates: imageTemplates({ ...rules, runtime, named, offline: true, size: SMALL }),
  });
  const converted: string[] = [];
  runtime.on("progress", ({ phase, item, doneBytes, totalBytes }: Progress) => {
    if (phase === "convert" && doneBytes === totalBytes) converted.push(item);
  });
  const sandboxes = await Promise.all([
    Sandbox.create({ metadata: { image: "tasks/one", n: "1" } }),
    Sandbox.create({ metadata: { image: "tasks/one", n: "2" } }),
    Sandbox.create("tasks/one"),
  ]);
  for (const each of sandboxes) expect(await each.files.read("/which")).toBe("task");
  expect(converted).toHaveLength(2);
  expect(await (await Sandbox.create()).files.exists("/which")).toBe(false);
  await expect(Sandbox.create({ metadata: { image } })).rejects.toThrow(/not in a registry/);
  await expect(Sandbox.create("unknown")).rejects.toThrow(/no template/);

  await server.restart({ templates: () => 7 as never });
  await expect(Sandbox.create()).rejects.toThrow(/"templates" function must give/);
  await server.restart();
});

test("a pause without memory, and a reboot on resume, keep files and end processes", async () => {
  const sandbox = await Sandbox.create();
  const { sandboxId: id } = sandbox;
  const survives = async (stop: () => Promise<unknown>, resume: object) => {
    const { pid } = await sandbox.commands.run("sleep 9999", { background: true });
    await sandbox.files.write("/kept", `${pid}`);
    await stop();
    expect((await server.rest("POST", `/v2/sandboxes/${id}/connect`, resume)).status).toBe(201);
    expect(await sandbox.files.read("/kept")).toBe(`${pid}`);
    return (await sandbox.commands.list()).length > 0;
  };
  expect(await survives(() => sandbox.pause({ keepMemory: false }), {})).toBe(false);
  expect(await survives(() => sandbox.pause(), { memory: false })).toBe(false);
  expect(await survives(() => sandbox.pause(), {})).toBe(true);

  const states = await server.rest("GET", `/v2/sandboxes/${id}/logs?search=sandbox&limit=2`);
  expect(states.json().logs).toMatchObject([
    { message: "The sandbox is running" },
    { message: "The sandbox is paused" },
  ]);
  const newest = await server.rest(
    "GET",
    `/sandboxes/${id}/logs?direction=backward&search=sleep&limit=1`,
  );
  expect(newest.json().logs).toMatchObject([{ line: expect.stringContaining("sleep 9999") }]);
  await sandbox.kill();
});

test("so does a timeout that pauses without memory", async () => {
  const onTimeout = { action: "pause", keepMemory: false } as const;
  const sandbox = await Sandbox.create({ lifecycle: { onTimeout } });
  await sandbox.commands.run("sleep 9999", { background: true });
  await sandbox.files.write("/kept", "yes");
  await sandbox.setTimeout(0);
  await eventually(async () => expect((await sandbox.getInfo()).state).toBe("paused"));
  await sandbox.connect();
  expect([await sandbox.files.read("/kept"), await sandbox.commands.list()]).toEqual(["yes", []]);
  await sandbox.kill();
});

test("traffic does not resume a sandbox that was paused without memory", async () => {
  const sandbox = await Sandbox.create({ lifecycle: { onTimeout: "pause", autoResume: true } });
  await sandbox.pause({ keepMemory: false });
  await server.restart();
  await expect(sandbox.files.read("/etc/hostname")).rejects.toThrow(/only connect resumes it/);
  expect([await sandbox.isRunning(), (await sandbox.getInfo()).state]).toEqual([false, "paused"]);

  await sandbox.connect();
  await sandbox.pause();
  await server.restart();
  expect(await run(sandbox, "echo awake")).toBe("awake");
  await sandbox.kill();
});

test("idle sandboxes sleep, and clients do not notice", async () => {
  await server.restart({ sleepAfterMs: 200 });
  const sandbox = await Sandbox.create();
  const before = await run(sandbox, BOOT_ID);
  await eventually(async () =>
    expect(await metric('agentenv_e2b_sandboxes{state="asleep"}')).toBe(1),
  );
  expect([(await sandbox.getInfo()).state, await sandbox.isRunning()]).toEqual(["running", true]);
  await sandbox.getMetrics();
  expect(await metric('agentenv_e2b_sandboxes{state="asleep"}')).toBe(1);
  expect(await run(sandbox, BOOT_ID)).toBe(before);
  await server.restart();
});

test("with onClose: pause, sandboxes go on under the next handler", async () => {
  await server.restart({ onClose: "pause" });
  const [running, paused] = [await Sandbox.create({ timeoutMs: 3600_000 }), await Sandbox.create()];
  const { pid } = await running.commands.run("sleep 9999", { background: true });
  const { endAt } = await running.getInfo();
  await paused.pause();
  await server.restart();
  expect(await running.commands.list()).toMatchObject([{ pid }]);
  expect((await running.getInfo()).endAt.getTime() - endAt.getTime()).toBeLessThan(180_000);
  expect((await paused.getInfo()).state).toBe("paused");

  // The mark of the first restart must not resume it again.
  await running.pause();
  await server.restart();
  expect((await running.getInfo()).state).toBe("paused");
  await Promise.all([running.kill(), paused.kill()]);
});

test("a repeated request makes one sandbox, and health and metrics answer", async () => {
  const headers = { "x-api-key": API_KEY, "idempotency-key": "same" };
  const create = () =>
    server.send("/v2/sandboxes", { method: "POST", headers, body: '{"templateID":"base"}' });
  const [first, second] = await Promise.all([create(), create()]);
  expect(second.json().sandboxID).toBe(first.json().sandboxID);

  expect(await metric('agentenv_e2b_sandboxes{state="running"}')).toBe(1);
  const created =
    'agentenv_e2b_request_duration_seconds_count{route="POST /sandboxes",status="201"}';
  expect(await metric(created)).toBe(2);
  expect([(await server.send("/health")).status, (await server.send("/metrics")).status]).toEqual([
    200, 401,
  ]);
});
