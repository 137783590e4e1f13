import { randomBytes } from "node:crypto";
import { Readable } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { expect, test } from "vitest";
import { unwrap, type SpawnOptions } from "../../../src/index.js";
import { sh } from "../../support/guest-tools.js";
import { failureOf } from "../../support/rig.js";
import { counted, countProcesses, md5, readUntil, until, useSandbox } from "../support.js";

const shared = useSandbox();
const start = (command: string | string[], o?: SpawnOptions) =>
  unwrap(shared.sandbox.spawn(command, o));

test("carries bytes both ways at once", async () => {
  const data = randomBytes(4 << 20);
  const cat = await start(["cat"]);
  cat.stdin.end(data);
  expect(md5(await buffer(cat.stdout))).toBe(md5(data));
  expect(await unwrap(cat.wait())).toMatchObject({ exitCode: 0, signal: null });
});

test("input stops being taken when the process ends", async () => {
  const head = await start(["head", "-c", "1"]);
  const endless = new Readable({ read: () => endless.push(Buffer.alloc(65_536)) });
  await expect(pipeline(endless, head.stdin)).rejects.toThrow();
  expect((await unwrap(head.wait())).exitCode).toBe(0);
});

test("a program that cannot start fails the spawn", async () => {
  expect((await failureOf(shared.sandbox.spawn(["no-such-program"]))).code).toBe("not_found");
});

test("output that is not read holds back its process and no other", async () => {
  const writer = await start("head -c 8000000 /dev/zero; touch /tmp/written");
  const blocked = "grep -qs pipe_write /proc/[0-9]*/wchan";
  await sh(shared.sandbox, `${until(blocked)}; usleep 300000; [ ! -e /tmp/written ]`);
  expect((await buffer(writer.stdout)).length).toBe(8_000_000);
});

test("wait does not need a reader, and the output is still there", async () => {
  const writer = await start("seq 1 110000");
  expect((await unwrap(writer.wait())).exitCode).toBe(0);
  expect(md5(await text(writer.stdout))).toBe(md5(counted(110_000)));
});

test("delivers signals, and a kill takes the grandchildren", async () => {
  const script = "trap 'echo got' USR1; (setsid sleep 773 &); echo up; while :; do read x; done";
  const process = await start(script);
  await readUntil(process.stdout, "up");
  await sh(shared.sandbox, until("ps | grep -q '[0-9] .* [s]leep 773$'"));
  await unwrap(process.kill("SIGUSR1"));
  await readUntil(process.stdout, "got");
  await unwrap(process.kill());
  expect(await unwrap(process.wait())).toMatchObject({ exitCode: 137, signal: "SIGKILL" });
  expect(await countProcesses(shared.sandbox, "sleep 773")).toBe(0);
  expect((await failureOf(process.kill("SIGNOPE" as "SIGINT"))).code).toBe("invalid_argument");
});

test("disposing, an abort and a time-out each kill it", async () => {
  await (await start(["sleep", "774"]))[Symbol.asyncDispose]();
  const abort = new AbortController();
  const aborted = await start(["sleep", "774"], { signal: abort.signal });
  abort.abort();
  expect((await failureOf(aborted.wait())).code).toBe("aborted");
  const late = await start(["sleep", "774"], { timeoutMs: 100 });
  expect((await unwrap(late.wait())).timedOut).toBe(true);
  await sh(shared.sandbox, until("! ps | grep -q 'sleep [7]74'"));
});

test("a terminal has a size, echoes, and turns Ctrl-C into a signal", async () => {
  const script = "stty size; read x; stty size; echo $TERM $(tty) >&2; exec /bin/cat";
  const terminal = await start(script, { pty: { cols: 100, rows: 30 }, user: "user" });
  await readUntil(terminal.stdout, "30 100\r\n");
  await unwrap(terminal.resize({ cols: 50, rows: 10 }));
  terminal.stdin.write("typed\n");
  const shown = await readUntil(terminal.stdout, "/dev/pts/");
  expect(shown).toContain("typed\r\n10 50\r\nxterm-256color /dev/pts/");
  await sh(shared.sandbox, until(`grep -qx cat /proc/${terminal.pid}/comm`));
  terminal.stdin.write("\x03");
  expect((await unwrap(terminal.wait())).signal).toBe("SIGINT");
});

test("a terminal gives all that a fast command wrote", async () => {
  const terminal = await start(["seq", "1", "5000"], { pty: true });
  expect((await text(terminal.stdout)).replaceAll("\r", "")).toBe(counted(5000));
  await using plain = await start(["cat"]);
  expect((await failureOf(plain.resize({ cols: 1, rows: 1 }))).code).toBe("invalid_state");
});

test("lists, detaches and attaches again, with input and no output lost", async () => {
  const { processes } = shared.sandbox;
  const first = await start(["cat"], { tag: "echo", env: { A: "1" }, cwd: "/tmp" });
  first.stdin.write("one\n");
  await unwrap(first.detach());
  expect((await failureOf(first.wait())).code).toBe("interrupted");
  const { pid } = first;
  expect(await unwrap(processes.list())).toEqual([
    {
      ...{ pid, argv: ["cat"], cwd: "/tmp", user: "root", env: { A: "1" }, tag: "echo" },
      ...{ pty: false, running: true, attached: false },
    },
  ]);
  const [second, third] = [
    await unwrap(processes.attach(pid)),
    await unwrap(processes.attach(pid)),
  ];
  second.stdin.end("two\n");
  expect((await text(first.stdout)) + (await text(second.stdout))).toBe("one\ntwo\n");
  expect(await text(third.stdout)).toMatch(/two\n$/);
  expect((await unwrap(third.wait())).exitCode).toBe(0);
  expect((await failureOf(processes.attach(pid))).code).toBe("not_found");
});

test("with nobody attached it runs on, and a bounded tail and its exit wait", async () => {
  const { processes } = shared.sandbox;
  const process = await start(`${until("[ -e /tmp/go ]")}; seq 1 100000; exit 7`);
  await unwrap(process.detach());
  await sh(shared.sandbox, `touch /tmp/go; ${until(`[ ! -e /proc/${process.pid} ]`)}`);
  expect(await unwrap(processes.list())).toMatchObject([{ running: false }]);
  const again = await unwrap(processes.attach(process.pid));
  expect(await text(again.stdout)).toBe(counted(100_000).slice(-128 * 1024));
  expect((await unwrap(again.wait())).exitCode).toBe(7);
  expect(await unwrap(processes.list())).toEqual([]);
});

test("signals a process by its pid", async () => {
  const sleeper = await start(["sleep", "775"]);
  await unwrap(shared.sandbox.processes.kill(sleeper.pid, "SIGTERM"));
  expect((await unwrap(sleeper.wait())).signal).toBe("SIGTERM");
  expect((await failureOf(shared.sandbox.processes.kill(1))).code).toBe("not_found");
});

test("commands leave no descriptor, zombie or cgroup behind in the agent", async () => {
  const census = () =>
    sh(
      shared.sandbox,
      "sleep 1; ls /proc/1/fd /sys/fs/cgroup/agentenv | wc -l; ps -o stat | grep -c Z; :",
    );
  const round = async () => {
    for (let i = 0; i < 10; i++) {
      await sh(shared.sandbox, "true & true &");
      await (await start(["cat"], { pty: i % 2 === 0 }))[Symbol.asyncDispose]();
      await shared.sandbox.exec(["no-such-program"]);
      await shared.sandbox.files.read("/no/file");
    }
    return (await census()).split("\n").map(Number);
  };
  const [[before], [after, zombies]] = [await round(), await round()];
  // A few spare cgroups come and go, each with a folder and three descriptors.
  expect(after).toBeLessThanOrEqual(before! + 8);
  expect(zombies).toBe(0);
});
