import { execFileSync } from "node:child_process";
import { beforeAll, describe, expect, test } from "vitest";
import { unwrap, type OutputOptions, type ShellOptions } from "../../../src/index.js";
import { sh } from "../../support/guest-tools.js";
import { failureOf } from "../../support/rig.js";
import { countProcesses, until, useSandbox } from "../support.js";

const shared = useSandbox();

async function open(o?: ShellOptions, sandbox = shared.sandbox) {
  const shell = await unwrap(sandbox.shell(o));
  const run = (command: string, o?: OutputOptions) => unwrap(shell.exec(command, o));
  return { shell, run, out: async (command: string) => (await run(command)).stdout };
}

async function installHostBash(): Promise<void> {
  const libraries = execFileSync("ldd", ["/bin/bash"], { encoding: "utf8" }).match(/\/\S+/g) ?? [];
  for (const path of ["/bin/bash", ...libraries]) {
    await unwrap(shared.sandbox.files.upload(path, path));
  }
}

describe.each(["sh", "bash"])("%s", (kind) => {
  if (kind === "bash") beforeAll(installHostBash);

  test("keeps its folder, variables and functions, also through errors", async () => {
    const { run, out } = await open({ env: { A: "1" }, user: "user", cwd: "/etc" });
    expect(await out("echo $PWD ${BASH_VERSION:+ba}sh $(id -u)")).toBe(`/etc ${kind} 1000\n`);
    await run('cd /tmp; B=2; f() { echo "f $1"; }');
    for (const broken of ["echo 'open", "if then", "no-such-program", "cat <<END\nx\nEND\nfalse"]) {
      expect((await run(broken)).exitCode).not.toBe(0);
    }
    expect(await run("f $A$B$PWD!x; read x; printf e >&2; (exit 5)")).toMatchObject({
      stdout: "f 12/tmp!x\n",
      stderr: "e",
      exitCode: 5,
    });
  });

  test("queues its calls, and starts afresh after exit", async () => {
    const { run, out } = await open();
    const calls = ["usleep 100000; N=1", "N=${N}2", "echo $N", "exit 9", "echo [$N]"];
    const results = await Promise.all(calls.map((call) => run(call)));
    expect(results.map((each) => each.stdout).join("")).toBe("12\n[]\n");
    expect(results[3]?.exitCode).toBe(9);
    expect(await out("echo again")).toBe("again\n");
  });

  test("a time-out or an abort kills that command alone, and close kills the rest", async () => {
    const { shell, run, out } = await open();
    await run("KEPT=yes; nap() { sleep 776; echo late; }; sleep 777 &");
    for (const slow of ["nap; echo late", "while :; do :; done", "x=$(nap); echo late", "wait"]) {
      const result = await run(slow, { timeoutMs: 300 });
      expect(result).toMatchObject({ timedOut: true, exitCode: 137, stdout: "" });
    }
    const abort = new AbortController();
    const o = { signal: abort.signal, onStdout: () => abort.abort() };
    const aborted = [shell.exec("echo up; nap", o), shell.exec("KEPT=no", o)].map(failureOf);
    expect((await Promise.all(aborted)).map((error) => error.code)).toEqual(["aborted", "aborted"]);
    expect(await out("echo $KEPT")).toBe("yes\n");
    expect(await countProcesses(shared.sandbox, "sleep 776")).toBe(0);
    expect(await countProcesses(shared.sandbox, "sleep 777")).toBe(1);

    const pending = failureOf(shell.exec("nap"));
    await unwrap(shell.close());
    expect((await pending).code).toBe("interrupted");
    expect((await failureOf(shell.exec("true"))).code).toBe("invalid_state");
    await sh(shared.sandbox, until("! ps | grep -q 'sleep [7]7[67]'"));
  });
});

test("a shell that will not be interrupted is replaced", async () => {
  const { run, out } = await open();
  const result = await run("trap '' INT 16; while :; do :; done", { timeoutMs: 300 });
  expect(result.timedOut).toBe(true);
  expect(await out("echo fresh")).toBe("fresh\n");
});

test("a bad folder or user fails at once", async () => {
  expect((await failureOf(shared.sandbox.shell({ cwd: "/no/folder" }))).code).toBe("not_found");
  expect((await failureOf(shared.sandbox.shell({ user: "stranger" }))).code).toBe("not_found");
});

test("its name finds it again after a dispose, a fork, a rollback and a resume", async () => {
  const { sandbox } = shared;
  const first = await open({ name: "main" });
  await first.run("STATE=early");
  await first.shell[Symbol.asyncDispose]();
  const { run, out } = await open({ name: "main" });
  const busy = run(`echo up; ${until("[ -e /tmp/go ]")}; STATE=$STATE+busy`);
  await open({ name: "main" });

  await using fork = await unwrap(sandbox.fork());
  const child = fork.children[0]!;
  const inChild = await open({ name: "main" }, child);
  await Promise.all([sh(child, "touch /tmp/go"), sh(sandbox, "touch /tmp/go")]);
  expect((await busy).stdout).toBe("up\n");
  const identity = "echo $STATE $AGENTENV_SANDBOX_ID $AGENTENV_FORK_INDEX";
  expect(await inChild.out(identity)).toBe(`early+busy ${child.id} 0\n`);

  await run("STATE=late");
  await unwrap(sandbox.rollback(fork.snapshot));
  await sh(sandbox, "touch /tmp/go");
  await unwrap(sandbox.pause());
  await unwrap(sandbox.resume());
  expect(await out(identity)).toBe(`early+busy ${sandbox.id}\n`);
});
