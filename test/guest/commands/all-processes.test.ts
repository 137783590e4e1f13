import { expect, test } from "vitest";
import { Template, unwrap, type Sandbox } from "../../../src/index.js";
import { sh } from "../../support/guest-tools.js";
import { failureOf } from "../../support/rig.js";
import { useRig } from "../../support/use-rig.js";
import { until } from "../support.js";

const SERVER = `cut -c4- /proc/self/cgroup > /tmp/cgroup; mkfifo /tmp/requests; (setsid sleep 710 &)
  while read line < /tmp/requests; do env sleep $line & done`;

const rig = useRig();
const served = useRig({
  build: (o) =>
    Template.base(o).andThen((base) =>
      Template.from(base).start(SERVER, { ready: "ps | grep -q 'sleep [7]10$'" }).build(o),
    ),
});

const listAll = (sandbox: Sandbox) => unwrap(sandbox.processes.list({ all: true }));
const linesOf = async (sandbox: Sandbox) =>
  (await listAll(sandbox)).map(({ argv }) => argv.join(" "));

/** Each process starts the next and exits, outside every command's cgroup. */
const RUNNER = `echo 'echo >> /tmp/steps; sh /tmp/runner &' > /tmp/runner
  sh -c 'echo $$ > /sys/fs/cgroup/cgroup.procs; sh /tmp/runner' >/dev/null 2>&1
  ${until("[ $(wc -l < /tmp/steps) -gt 3 ]")}`;

async function expectRunnerGone(sandbox: Sandbox): Promise<void> {
  expect(await sh(sandbox, "rm /tmp/steps; usleep 300000; ls /tmp")).not.toContain("steps");
}

test("lists processes that no call started, and can signal them", async () => {
  await using sandbox = await rig.create();
  const shell = await unwrap(sandbox.shell({ name: "agent", user: "user", cwd: "/tmp" }));
  const job = Number((await unwrap(shell.exec("env sleep 701 & echo $!"))).stdout);
  await using command = await unwrap(sandbox.spawn(["sleep", "702"], { tag: "mine" }));
  await sh(sandbox, `setsid sleep 703 & ${until("[ $(ps | grep -c 'sleep [7]0[13]$') = 2 ]")}`);

  const all = await listAll(sandbox);
  expect(all).toMatchObject([
    { shell: "agent", user: "user", parentPid: null, service: false },
    { pid: job, argv: ["sleep", "701"], cwd: "/tmp", parentPid: all[0]!.pid, shell: null },
    { pid: command.pid, tag: "mine", attached: true, user: "root" },
    { argv: ["sleep", "703"], parentPid: null, tag: null },
  ]);
  expect(await unwrap(sandbox.processes.list())).toHaveLength(1);

  await unwrap(sandbox.processes.kill(job, "SIGTERM"));
  await unwrap(shell.exec("wait"));
  expect((await failureOf(sandbox.processes.kill(job))).code).toBe("not_found");
});

test("killAll ends commands, shells, and what left its cgroup and keeps forking", async () => {
  await using sandbox = await rig.create();
  const shell = await unwrap(sandbox.shell());
  await unwrap(shell.exec("cd /tmp; KEPT=yes; sleep 704 &"));
  const command = await unwrap(sandbox.spawn(["sleep", "705"]));
  await sh(sandbox, RUNNER);

  await unwrap(sandbox.processes.killAll());
  expect(await listAll(sandbox)).toEqual([]);
  await expectRunnerGone(sandbox);
  expect((await unwrap(command.wait())).signal).toBe("SIGKILL");
  expect(await unwrap(shell.exec("echo [$KEPT]"))).toMatchObject({
    stdout: "[]\n",
    cwd: "/",
    shellRestarted: true,
  });
});

test("killAll spares the template's services, and nothing that joins their cgroup", async () => {
  await using sandbox = await served.create();
  const join = "echo $$ > /sys/fs/cgroup$(cat /tmp/cgroup)/cgroup.procs && exec sleep 712";
  await sh(sandbox, `echo 711 > /tmp/requests; sh -c '${join}' &`);
  await sh(sandbox, until("[ $(ps | grep -c 'sleep [7]1[12]$') = 2 ]"));
  const before = await listAll(sandbox);
  expect(before.filter(({ service }) => !service)).toMatchObject([{ argv: ["sleep", "712"] }]);
  await sh(sandbox, RUNNER);

  await unwrap(sandbox.processes.killAll());
  expect(await listAll(sandbox)).toEqual(before.filter(({ service }) => service));
  expect(await linesOf(sandbox)).toEqual(expect.arrayContaining(["sleep 710", "sleep 711"]));
  await expectRunnerGone(sandbox);
  await sh(sandbox, `echo 713 > /tmp/requests; ${until("ps | grep -q 'sleep [7]13$'")}`);
});
