import { beforeAll, describe, expect, test } from "vitest";
import { deferred } from "../../../src/common/async.js";
import { unwrap, type ShellExecOptions, type ShellOptions } from "../../../src/index.js";
import { sh } from "../../support/guest-tools.js";
import { failureOf } from "../../support/rig.js";
import { counted, countProcesses, installHostBash, md5, until, useSandbox } from "../support.js";

const shared = useSandbox();

async function open(o?: ShellOptions, sandbox = shared.sandbox) {
  const shell = await unwrap(sandbox.shell(o));
  const run = (command: string, o?: ShellExecOptions) => unwrap(shell.exec(command, o));
  return { shell, run, out: async (command: string) => (await run(command)).stdout };
}

describe.each(["sh", "bash"])("%s", (kind) => {
  if (kind === "bash") beforeAll(() => installHostBash(shared.sandbox));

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

  test("says where it is, and once that it has restarted", async () => {
    const { run } = await open({ cwd: "/etc" });
    const after = async (command: string) => {
      const { cwd, shellRestarted } = await run(command);
      return [cwd, shellRestarted];
    };
    expect(await after("mkdir -p '/tmp/a b\nc'; cd /tmp/a?b?c; PWD=/x")).toEqual([
      "/tmp/a b\nc",
      false,
    ]);
    expect(await after("exit 3")).toEqual(["/etc", true]);
    expect(await after("cd /tmp")).toEqual(["/tmp", false]);
    const pid = (await run("echo $$")).stdout.trim();
    await sh(shared.sandbox, `kill -9 ${pid}; ${until(`[ ! -e /proc/${pid} ]`)}`);
    expect(await after("true")).toEqual(["/etc", true]);
    expect(await after("true")).toEqual(["/etc", false]);
  });

  test("takes input, merges output in order, and keeps what its jobs print later", async () => {
    const { shell, run, out } = await open({ user: "user" });
    const big = counted(200_000);
    const [first, second] = await Promise.all([
      run("read WORD; cat /dev/stdin | wc -l", { stdin: "kept\nx\n" }),
      run("md5sum", { stdin: Buffer.from(big) }),
    ]);
    expect([first.exitCode, second.stdout]).toEqual([0, `${md5(big)}  -\n`]);
    expect(await out("cat; echo $WORD")).toBe("kept\n");
    const merged = await run("for i in 1 2 3; do echo o$i; echo e$i >&2; done", {
      mergeOutput: true,
    });
    expect(merged).toMatchObject({ stdout: "o1\ne1\no2\ne2\no3\ne3\n", stderr: "" });

    const gate = (name: string) => until(`[ -e /tmp/${kind}-${name} ]`);
    await run(`(${gate("a")}; printf 'late \\303'; ${gate("b")}; printf '\\251') &`);
    const read = () => unwrap(shell.read());
    expect(await read()).toBe("");
    expect(await out(`touch /tmp/${kind}-a`)).toBe("");
    await expect.poll(read, { timeout: 30_000 }).toBe("late ");
    await run(`touch /tmp/${kind}-b; wait`);
    expect([await read(), await read()]).toEqual(["é", ""]);
  });

  test("under set -e it ends only where a script would, and $? is the last call's", async () => {
    const { run, out } = await open();
    await run("set -e; KEPT=yes");
    expect((await run("test -f missing && echo y")).exitCode).toBe(1);
    expect(await out("echo $? $KEPT")).toBe("1 yes\n");
    expect((await run("sleep 775", { timeoutMs: 300 })).timedOut).toBe(true);
    expect(await out("echo $? $KEPT")).toBe("137 yes\n");
    expect(await run("(exit 3); echo late")).toMatchObject({ exitCode: 3, stdout: "" });
    expect(await out("echo $? $KEPT")).toBe("0\n");
  });

  test("takes the variables that a fork changes, and keeps its own", async () => {
    const odd = "it's\n$two \\";
    await using parent = await shared.rig.create({ env: { SAME: "1", SEED: "1", SEED2: odd } });
    if (kind === "bash") await installHostBash(parent);
    const { run } = await open({ name: "env", env: { SEED2: "own", MINE: "own" } }, parent);
    await run("set -eu; SAME=own; PATH=/own:$PATH; readonly FIXED=own");
    const env = { SEED: "7", ODD: odd, FIXED: "x", "not.a-name": "x" };
    await using fork = await unwrap(parent.fork({ env }));
    // The shell is not used in between.
    await using next = await unwrap(fork.children[0]!.fork({ env: { MORE: "8" } }));
    const { out } = await open({ name: "env" }, next.children[0]);
    expect(await out(`sh -c 'echo "$SEED $MORE $ODD $SAME \${PATH%%:*}"'; SEED=own`)).toBe(
      `7 8 ${odd} own /own\n`,
    );
    expect(await out("echo $SEED $FIXED $SEED2 $MINE")).toBe("own own own own\n");
  });

  test("a time-out or an abort kills that command alone, and close kills the rest", async () => {
    const { shell, run, out } = await open();
    await run("KEPT=yes; nap() { env sleep 776; echo late; }; env sleep 777 &");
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

test("a shell takes an environment of over half the size of a request", async () => {
  const env = Object.fromEntries(Array.from({ length: 12 }, (_, i) => [`V${i}`, "x".repeat(1e5)]));
  await using sandbox = await shared.rig.create({ env });
  expect(await (await open({}, sandbox)).out("echo ${#V11}")).toBe("100000\n");
});

test("input that is too large or aborted runs nothing, and holds up no later call", async () => {
  const { shell, out } = await open();
  const stdin = Buffer.alloc(16 << 20);
  const tooLarge = await failureOf(shell.exec("RAN=1", { stdin: `${stdin}x` }));
  expect(tooLarge).toMatchObject({ code: "too_large", fault: "caller" });
  const abort = new AbortController();
  const aborted = failureOf(shell.exec("RAN=1", { stdin, signal: abort.signal }));
  const later = out("echo [$RAN]");
  setImmediate(() => abort.abort());
  expect([(await aborted).code, await later]).toEqual(["aborted", "[]\n"]);
  const unheard = await failureOf(shell.exec("true", { mergeOutput: true, onStderr() {} }));
  expect(unheard.message).toContain("onStdout");
});

test("a bad folder or user fails at once", async () => {
  expect((await failureOf(shared.sandbox.shell({ cwd: "/no/folder" }))).code).toBe("not_found");
  expect((await failureOf(shared.sandbox.shell({ user: "stranger" }))).code).toBe("not_found");
});

test("a name never gives the shell of another user", async () => {
  const { sandbox } = shared;
  const roots = await open({ name: "root's" });
  const refused = { code: "already_exists", fault: "caller" };
  const error = await failureOf(sandbox.shell({ name: "root's", user: "user" }));
  expect(error).toMatchObject(refused);
  expect(error.message).toContain('runs as "root", and not as "user"');
  expect(await (await open({ name: "root's", user: "0:root" })).out("id -u")).toBe("0\n");
  const busy = failureOf(roots.shell.exec("sleep 774"));
  expect(await failureOf(sandbox.shell({ name: "root's", user: "1000" }))).toMatchObject(refused);
  await unwrap(roots.shell.close());
  await busy;

  const byName = await open({ name: "user's", user: "user" });
  const byNumber = await open({ name: "user's", user: "1000" });
  const anyone = await open({ name: "user's" });
  await byNumber.run("exit");
  expect(await anyone.out("id -u")).toBe("1000\n");
  await unwrap(anyone.shell.close());
  await open({ name: "user's", user: "root" });
  expect(await failureOf(byName.shell.exec("id -u"))).toMatchObject(refused);
});

test("a command from before a fork is listed, and waiting for it can time out", async () => {
  const parent = await open({ name: "busy" });
  await parent.run("KEPT=yes");
  const up = deferred();
  const busy = failureOf(
    parent.shell.exec("echo up; env sleep 9999", { onStdout: () => up.resolve() }),
  );
  await up.promise;
  await using fork = await unwrap(shared.sandbox.fork());
  await unwrap(parent.shell.close());
  await busy;

  const child = fork.children[0]!;
  const { run, out } = await open({ name: "busy" }, child);
  const result = await run("KEPT=no", { timeoutMs: 300 });
  const listed = (await unwrap(child.processes.list())).filter(({ tag }) => tag === "busy");
  expect(listed).toMatchObject([{ argv: ["echo up; env sleep 9999"], running: true }]);
  const { pid } = listed[0]!;
  expect(result).toMatchObject({ timedOut: true, exitCode: 137 });
  expect(result.stderr).toContain(`as process ${pid}: echo up; env sleep 9999`);

  const waiting = out("echo $KEPT");
  await unwrap((await unwrap(child.processes.attach(pid))).detach());
  const attached = await unwrap(child.processes.attach(pid));
  await unwrap(child.processes.kill(pid));
  expect((await unwrap(attached.wait())).exitCode).toBe(137);
  expect(await waiting).toBe("yes\n");
  expect(await countProcesses(child, "sleep 9999")).toBe(0);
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
