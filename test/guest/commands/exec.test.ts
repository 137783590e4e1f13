import { randomBytes } from "node:crypto";
import { expect, test } from "vitest";
import { unwrap, type ExecOptions } from "../../../src/index.js";
import { sh } from "../../support/guest-tools.js";
import { failureOf } from "../../support/rig.js";
import { counted, countProcesses, md5, until, useSandbox } from "../support.js";

const shared = useSandbox();
const run = (command: string | string[], o?: ExecOptions) =>
  unwrap(shared.sandbox.exec(command, o));
const fail = (command: unknown, o?: unknown) =>
  failureOf(shared.sandbox.exec(command as string, o as ExecOptions));

test("gives both streams and the exit code", async () => {
  expect(await run("echo out; echo err >&2; exit 3")).toMatchObject({
    exitCode: 3,
    signal: null,
    stdout: "out\n",
    stderr: "err\n",
    timedOut: false,
    oomKilled: false,
    truncated: false,
  });
  expect(await run("kill -TERM $$")).toMatchObject({ exitCode: 143, signal: "SIGTERM" });
});

test("passes an argv, variables and a folder as they are", async () => {
  const odd = `$(id) 'a" \\ \n é \u0016\u0016agentenv:hello`;
  expect((await run(["printf", "%s", odd])).stdout).toBe(odd);
  const o = { env: { ODD: odd, GONE: undefined }, cwd: "etc" };
  const { stdout } = await run('printf "%s|$PWD|${GONE-unset}|$AGENTENV_SANDBOX_ID" "$ODD"', o);
  expect(stdout).toBe(`${odd}|/etc|unset|${shared.sandbox.id}`);
});

test("runs a script that is longer than one argument may be", async () => {
  const text = "é😀 $x\n".repeat(30_000);
  const { stdout } = await run(`md5sum <<'END'\n${text}END\necho $#`);
  expect(stdout).toBe(`${md5(text)}  -\n0\n`);
  expect(await fail("#".repeat(3 << 20))).toMatchObject({ code: "too_large", fault: "caller" });
});

test("runs as a user, with its groups and home", async () => {
  await sh(shared.sandbox, "echo extra:x:77:other,user >> /etc/group");
  const who = async (user: string) =>
    (await run("echo $(id -u) $(id -G) $HOME > /dev/stdout", { user })).stdout;
  expect(await who("user")).toBe("1000 1000 77 /home/user\n");
  expect(await who("1000:extra")).toBe("1000 77 /home/user\n");
  expect(await who("3000000")).toBe("3000000 0 /\n");
});

test("a command inherits no descriptor and no blocked or ignored signal", async () => {
  expect((await run(["ls", "/proc/self/fd"])).stdout).toBe("0\n1\n2\n3\n");
  const { stdout } = await run(["grep", "-E", "SigBlk|SigIgn", "/proc/self/status"]);
  expect(stdout).toMatch(/^SigBlk:\s0+\nSigIgn:\s0+\n$/);
});

test("names what is missing", async () => {
  for (const [error, word] of [
    [await fail(["no-such-program"]), "no-such-program"],
    [await fail("true", { cwd: "/no/folder" }), "/no/folder"],
    [await fail("true", { user: "stranger" }), "stranger"],
  ] as const) {
    expect(error).toMatchObject({ code: "not_found", fault: "guest" });
    expect(error.message).toContain(word);
  }
  expect((await fail(["/etc/passwd"])).code).toBe("permission_denied");
  expect((await run("no-such-program")).exitCode).toBe(127);
});

test.each([
  [[], undefined, "command"],
  [42, undefined, "42"],
  ["a\0b", undefined, "NUL"],
  ["true", { timeout: 5 }, "timeout"],
  ["true", { timeoutMs: -1 }, "-1"],
  ["true", { env: { "A=B": "c" } }, "A=B"],
  ["true", { stdin: 5 }, "stdin"],
])("refuses %j with %j", async (command, options, word) => {
  const error = await fail(command, options);
  expect(error).toMatchObject({ code: "invalid_argument", fault: "caller" });
  expect(error.message).toContain(word);
});

test("check turns a failure into an error that holds the result", async () => {
  const error = await fail("echo why >&2; exit 4", { check: true });
  expect(error).toMatchObject({ code: "command_failed", result: { exitCode: 4 } });
  expect(error.message).toContain("why");
});

test("standard input is empty unless given, and need not be read", async () => {
  const stdin = randomBytes(3 << 20);
  expect((await run("cat")).stdout).toBe("");
  expect((await run("cat", { stdin: "" })).stdout).toBe("");
  expect((await run("md5sum", { stdin })).stdout).toContain(md5(stdin));
  expect((await run("exec <&-; echo closed", { stdin })).stdout).toBe("closed\n");
});

test("no output of many fast commands is lost or mixed up", async () => {
  const numbers = Array.from({ length: 100 }, (_, index) => String(index));
  const results = await Promise.all(numbers.map((n) => run(`printf ${n}; printf ${n} >&2`)));
  expect(results.map((each) => each.stdout + each.stderr)).toEqual(numbers.map((n) => n + n));
});

test("returns while a background child holds the pipes, and the child lives on", async () => {
  const child = `${until("[ -e /tmp/go ]")}; seq 1 50000; echo alive > /tmp/alive`;
  expect((await run(`(${child}) & echo started`)).stdout).toBe("started\n");
  await sh(shared.sandbox, `touch /tmp/go; ${until("[ -s /tmp/alive ]")}`);
});

test("a time-out kills the whole tree and keeps the output so far", async () => {
  const tree = "echo before; (setsid sleep 771 &); trap '' TERM; env sleep 771 | env sleep 771";
  const result = await run(tree, { timeoutMs: 2500 });
  expect(result).toMatchObject({ timedOut: true, exitCode: 137, stdout: "before\n" });
  expect(await countProcesses(shared.sandbox, "sleep 771")).toBe(0);
  expect(await run("true", { timeoutMs: 2 ** 40 })).toMatchObject({ exitCode: 0, timedOut: false });
});

test("an abort kills the whole tree and leaves nothing", async () => {
  const abort = new AbortController();
  const o = { signal: abort.signal, onStdout: () => abort.abort() };
  expect((await fail("(setsid sleep 772 &); echo up; env sleep 772", o)).code).toBe("aborted");
  await sh(shared.sandbox, until("! ps | grep -q 'sleep [7]72'"));
  expect(await unwrap(shared.sandbox.processes.list())).toEqual([]);
  expect((await fail("true", o)).code).toBe("aborted");
});

test("keeps the head and the tail, while a listener hears it all", async () => {
  let heard = "";
  const onStdout = (text: string) => {
    heard += text;
    throw new Error("A listener's own trouble");
  };
  const all = counted(110_000);
  const result = await run("seq 1 110000", { maxOutputBytes: 40, onStdout });
  expect(result).toMatchObject({ exitCode: 0, truncated: true });
  expect(result.stdout).toBe(all.slice(0, 20) + all.slice(-20));
  expect(md5(heard)).toBe(md5(all));
});

test("text is never split inside a character", async () => {
  const pieces: string[] = [];
  await run("printf '\\342\\202'; usleep 50000; printf '\\254\\377'", {
    onStdout: (text) => pieces.push(text),
  });
  expect(pieces.join("")).toBe("€\ufffd");
  expect((await run(["printf", "€€€€€€"], { maxOutputBytes: 10 })).stdout).toBe("€€");
  expect(await run(["printf", "€€€"], { maxOutputBytes: 9 })).toMatchObject({
    stdout: "€€€",
    truncated: false,
  });
});

test("the guest has what programs expect of a machine", async () => {
  const checks = [
    "[ -c /dev/null -a -c /dev/pts/ptmx -a -k /dev/shm -a -d /sys/class -a -k /tmp ]",
    "ping -c1 localhost",
    "ping -c1 $(hostname)",
    "unshare -U true",
  ];
  expect(await run(checks.join(" && "))).toMatchObject({ exitCode: 0, stderr: "" });
});

test("an idle agent does not wake", async () => {
  const switches = "$(grep ^voluntary_ctxt /proc/1/status | cut -f2)";
  // The first sleep outlasts the one timer that the end of a command leaves.
  const script = `sleep 1; a=${switches}; sleep 1; echo $((${switches} - a))`;
  expect(await sh(shared.sandbox, script)).toBe("0");
});
