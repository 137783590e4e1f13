import { afterEach, beforeAll, expect, test } from "vitest";
import { unwrap, type Sandbox, type Snapshot } from "../../src/index.js";
import { sh } from "../support/guest-tools.js";
import { exitOf, failureOf } from "../support/rig.js";
import { countProcesses, readUntil, useSandbox } from "./support.js";

const shared = useSandbox();
let healthy: Snapshot;
let sibling: Sandbox;

beforeAll(async () => {
  await sh(shared.sandbox, "echo intact > /marker");
  healthy = await unwrap(shared.sandbox.snapshot());
  sibling = await shared.rig.create();
});

afterEach(async () => {
  expect(await sh(sibling, "echo fine")).toBe("fine");
  await unwrap(shared.sandbox.rollback(healthy));
  expect(await sh(shared.sandbox, "cat /marker")).toBe("intact");
});

test("a fork bomb leaves room for other calls, and a kill ends it", async () => {
  const { sandbox } = shared;
  const bomb = await unwrap(sandbox.spawn(["helper", "bomb"]));
  await readUntil(bomb.stdout, "full");
  expect(await sh(sandbox, "echo room")).toBe("room");
  expect(await unwrap(sandbox.files.readText("/marker"))).toBe("intact\n");
  await unwrap(bomb.kill());
  expect((await unwrap(bomb.wait())).signal).toBe("SIGKILL");
  expect(await countProcesses(sandbox, "helper")).toBe(0);
});

test("a memory hog is killed, and only its own command says so", async () => {
  const { sandbox } = shared;
  const bystander = await unwrap(sandbox.spawn(["cat"]));
  const result = await unwrap(sandbox.exec(["helper", "hog"]));
  expect(result).toMatchObject({ oomKilled: true, exitCode: 137, timedOut: false });
  expect((await unwrap(sandbox.exec("true"))).oomKilled).toBe(false);
  bystander.stdin.end();
  expect(await unwrap(bystander.wait())).toMatchObject({ exitCode: 0, oomKilled: false });
});

test("endless output is cut to size, and does not starve other calls", async () => {
  const { sandbox } = shared;
  const endless = sandbox.exec("cat /dev/zero & cat /dev/zero >&2", {
    timeoutMs: 3000,
    maxOutputBytes: 1000,
  });
  expect(await sh(sandbox, "echo heard")).toBe("heard");
  const result = await unwrap(endless);
  expect(result).toMatchObject({ timedOut: true, truncated: true });
  expect([result.stdout.length, result.stderr.length]).toEqual([1000, 1000]);
});

test("a full disk is the guest's fault, and spoils no file", async () => {
  const { sandbox } = shared;
  await sandbox.exec("fallocate -l 1G /full; cat /dev/zero > /rest");
  for (const [path, size] of [
    ["/new", 5000],
    ["/new", 2 << 20],
    ["/marker", 100_000],
  ] as const) {
    const error = await failureOf(sandbox.files.write(path, Buffer.alloc(size, 1)));
    expect(error).toMatchObject({ code: "no_space", fault: "guest", retryable: false });
  }
  const shell = await unwrap(sandbox.shell());
  expect((await unwrap(shell.exec("cat /marker /new"))).stdout).toBe("intact\n");
  await unwrap(sandbox.files.remove("/full"));
  await unwrap(sandbox.files.write("/new", Buffer.alloc(2 << 20, 1)));
});

test("rm -rf / leaves the agent, which can still put a program back", async () => {
  const { sandbox } = shared;
  const helper = await unwrap(sandbox.files.read("/bin/busybox"));
  await Promise.all([sh(sandbox, "usleep 50000"), sh(sandbox, "true"), sh(sandbox, "true")]);
  await unwrap(sandbox.exec("rm -rf /sys/fs/cgroup /[!ps]* /sbin /srv 2>&-"));
  expect(await failureOf(sandbox.exec("true"))).toMatchObject({
    code: "not_found",
    fault: "guest",
  });
  await unwrap(sandbox.files.write("/echo", helper, { mode: 0o755 }));
  const calls = [1, 2, 3].map(() => unwrap(sandbox.exec(["/echo", "back"])));
  for (const call of calls) expect((await call).stdout).toBe("back\n");
  await using fork = await unwrap(sandbox.fork());
  expect((await unwrap(fork.children[0]!.exec(["/echo", "child"]))).stdout).toBe("child\n");
});

test("kill -9 -1 and signals to PID 1 leave the agent and its jobs", async () => {
  const { sandbox } = shared;
  const victim = await unwrap(sandbox.spawn(["sleep", "999"]));
  const shell = await unwrap(sandbox.shell());
  await using watcher = await unwrap(sandbox.files.watch("/tmp"));
  await sh(
    sandbox,
    "for s in KILL STOP SEGV TERM INT PIPE CHLD 32 33 34; do kill -$s 1; done; kill -9 -1",
  );
  expect((await unwrap(victim.wait())).signal).toBe("SIGKILL");
  await unwrap(shell.exec("touch /tmp/after", { check: true }));
  expect(await unwrap(watcher.next())).toMatchObject({ name: "after" });
});

test.each([
  ["a kernel panic", "echo c > /proc/sysrq-trigger", /panic/i],
  ["garbage on the channel", "helper garble; sleep 999", /protocol/],
])("%s crashes the sandbox as the guest's fault", async (_, command, words) => {
  const { sandbox } = shared;
  const error = await failureOf(sandbox.exec(command));
  expect(error).toMatchObject({ code: "guest_crashed", fault: "guest" });
  expect(error.message).toMatch(words);
  expect(await exitOf(sandbox)).toMatchObject({ code: "guest_crashed" });
});
