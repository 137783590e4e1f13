/** What becomes of a volume when its sandbox or its server stops. */
import { spawn } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { join } from "node:path";
import { Sandbox, Volume } from "e2b";
import { expect, onTestFinished, test, vi } from "vitest";
import { AgentEnvError } from "../../src/common/errors.js";
import { VolumeStore } from "../../src/e2b/volumes/store.js";
import { Guest } from "../../src/guest/guest.js";
import { unwrap, Sandbox as Native } from "../../src/index.js";
import { DEFAULT_MACHINE, eventually, useServer } from "./server.js";

const server = useServer({ rig: DEFAULT_MACHINE });

const run = async (sandbox: Sandbox, command: string) =>
  (await sandbox.commands.run(command, { user: "root" })).stdout.trimEnd();

test("two volumes go through a pause, a reboot, restarts and a kill", async () => {
  const [a, b] = [await Volume.create("a"), await Volume.create("b")];
  const volumeMounts = { "/a/inner": b, "/a": a };
  await server.restart({ onClose: "pause", sleepAfterMs: 200 });
  const sandbox = await Sandbox.create({ volumeMounts });
  const append = (n: number) => run(sandbox, `printf ${n} | tee -a /a/inner/log >> /a/log`);
  const logs = () => Promise.all([a.readFile("/log"), b.readFile("/log")]);
  await append(1);
  await server.restart();
  await append(2);
  await sandbox.pause({ keepMemory: false });
  expect(await logs()).toEqual(["12", "12"]);
  await expect(Sandbox.create({ volumeMounts })).rejects.toThrow(/has it mounted/);
  await sandbox.connect();
  await append(3);
  await sandbox.kill();

  const next = await Sandbox.create({ volumeMounts });
  await run(next, "printf 4 >> /a/log");
  await server.restart();
  expect(await logs()).toEqual(["1234", "123"]);
});

test("a paused holder frees its volume, whoever kills it", async () => {
  const volume = await Volume.create("paused");
  const { runtime } = server.rig;
  const byHost = (id: string) => unwrap(Native.kill(id, { runtime }));
  for (const kill of [(id: string) => Sandbox.kill(id), byHost]) {
    const sandbox = await Sandbox.create({ volumeMounts: { "/v": volume } });
    await run(sandbox, "printf x >> /v/log");
    await sandbox.pause();
    await kill(sandbox.sandboxId);
  }
  expect(await volume.readFile("/log")).toBe("xx");
});

test("of many that ask at once, one mounts a volume, and every write is kept", async () => {
  const volume = await Volume.create("contended");
  const names = Array.from({ length: 20 }, (_, index) => `file-${index + 10}`);
  await Promise.all(names.map((name) => volume.writeFile(name, name)));
  expect((await volume.list("/")).map(({ name }) => name)).toEqual(names);
  const tries = [1, 2, 3].map(() => Sandbox.create({ volumeMounts: { "/v": volume } }));
  const ends = await Promise.allSettled(tries);
  expect(ends.filter(({ status }) => status === "fulfilled")).toHaveLength(1);
  await (await Promise.any(tries)).kill();
});

test("a large file arrives whole, a broken upload changes nothing, and the size is bounded", async () => {
  const volume = await Volume.create("large");
  const data = randomBytes(30_000_000);
  await volume.writeFile("/big", new Blob([data]).stream());
  const broken = new ReadableStream<Uint8Array>({
    start: (stream) => stream.enqueue(data),
    pull: (stream) => stream.error(new Error("cut")),
  });
  await expect(volume.writeFile("/big", broken, { force: true })).rejects.toThrow();
  expect(data.equals(await volume.readFile("/big", { format: "bytes" }))).toBe(true);

  const sandbox = await Sandbox.create({ volumeMounts: { "/v": volume } });
  const sum = createHash("md5").update(data).digest("hex");
  expect(await run(sandbox, "md5sum < /v/big")).toContain(sum);
  const allocate = (size: string) => run(sandbox, `fallocate -l ${size} /v/fill 2>&1; rm /v/fill`);
  expect(await allocate("7G")).toBe("");
  expect(await allocate("8G")).toContain("No space left");
  await sandbox.kill();
  const headers = { authorization: `Bearer ${volume.token}`, "content-length": `${9 * 2 ** 30}` };
  const path = `/volumecontent/${volume.volumeId}/file?path=huge`;
  expect((await server.send(path, { method: "PUT", headers })).status).toBe(413);
});

test("a crash keeps what was synced, and is reported once", async () => {
  const volume = await Volume.create("crashed");
  const sandbox = await Sandbox.create({ volumeMounts: { "/v": volume } });
  await expect(run(sandbox, "printf kept > /v/log; sync; reboot -f; sleep 600")).rejects.toThrow();
  await server.restart();
  await expect(volume.readFile("/log")).rejects.toThrow(/was repaired.*Repeat the call/);
  expect(await volume.readFile("/log")).toBe("kept");
});

test.for(["kill", "pause"])("a flush that fails in a %s is reported once", async (how) => {
  const volume = await Volume.create(`unflushed-${how}`);
  const sandbox = await Sandbox.create({ volumeMounts: { "/v": volume } });
  await run(sandbox, "printf kept > /v/log; sync");
  const refusal = new AgentEnvError("unavailable", "The guest did not flush", { fault: "guest" });
  const flush = vi.spyOn(Guest.prototype, "flush").mockRejectedValueOnce(refusal);
  onTestFinished(() => flush.mockRestore());
  await (how === "kill" ? sandbox.kill() : sandbox.pause({ keepMemory: false }));
  await expect(volume.readFile("/log")).rejects.toThrow(/was repaired.*could not flush/);
  if (how === "pause") await (await sandbox.connect()).kill();
  expect(await volume.readFile("/log")).toBe("kept");
});

test("after a save has failed, a resume or another kill reports no loss", async () => {
  const volume = await Volume.create("unsaved");
  const sandbox = await Sandbox.create({ volumeMounts: { "/v": volume } });
  const save = vi.spyOn(VolumeStore.prototype, "save");
  onTestFinished(() => save.mockRestore());
  const full = new AgentEnvError("no_space", "The disk is full");
  await run(sandbox, "printf 1 >> /v/log");
  save.mockRejectedValueOnce(full);
  await sandbox.pause();
  await sandbox.connect();

  await run(sandbox, "printf 2 >> /v/log");
  save.mockRejectedValueOnce(full);
  await expect(sandbox.kill()).rejects.toThrow(/disk is full/);
  await server.restart();
  expect(await sandbox.kill()).toBe(true);
  expect(await volume.readFile("/log")).toBe("12");
});

test("a save that fails at the timeout is tried again, and loses no write", async () => {
  const volume = await Volume.create("retried");
  const sandbox = await Sandbox.create({ volumeMounts: { "/v": volume } });
  await run(sandbox, "printf kept > /v/log");
  const pauses = vi.spyOn(server.rig.runtime.engine.records, "writePaused");
  onTestFinished(() => pauses.mockRestore());
  pauses.mockRejectedValueOnce(new AgentEnvError("no_space", "The disk is full"));
  await sandbox.setTimeout(0);
  await eventually(() => expect(sandbox.getInfo()).rejects.toThrow(/not found/));
  expect(server.rig.warnings.at(-1)?.message).toMatch(/disk is full/);
  expect(await volume.readFile("/log")).toBe("kept");
});

test("another server on the home keeps off, and reports once that the first was killed", async () => {
  const volume = await Volume.create("orphaned");
  const { home, template } = server.rig;
  const cli = join(import.meta.dirname, "../../src/cli/bin.ts");
  const flags = ["--home", home, "--port", "0", "--offline", "--template", `base=${template.id}`];
  const other = spawn(process.execPath, ["--import", "tsx", cli, "e2b", ...flags], {
    env: { ...process.env, ...server.env },
  });
  onTestFinished(() => void other.kill("SIGKILL"));
  const { E2B_API_URL: url } = JSON.parse(String(await once(other.stdout, "data")));
  const there = { apiUrl: url, sandboxUrl: url };
  const sandbox = await Sandbox.create({ ...there, volumeMounts: { "/v": volume } });
  await run(sandbox, "printf saved > /v/log");
  await sandbox.pause();
  await sandbox.connect();
  await run(sandbox, "printf lost > /v/log");
  await expect(volume.readFile("/log")).rejects.toThrow(/another process runs/);

  other.kill("SIGKILL");
  await once(other, "exit");
  await eventually(() => expect(volume.readFile("/log")).rejects.toThrow(/may lack what sandbox/));
  expect(await volume.readFile("/log")).toBe("saved");
  expect(await run(await Sandbox.connect(sandbox.sandboxId), "cat /v/log")).toBe("saved");
  await Sandbox.kill(sandbox.sandboxId);
  await unwrap(server.rig.runtime.gc());
});
