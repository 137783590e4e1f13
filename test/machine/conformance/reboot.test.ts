import { expect, test, vi } from "vitest";
import { AgentEnvError, Sandbox, unwrap } from "../../../src/index.js";
import { StartingProcess } from "../../../src/machine/services/process.js";
import type { SandboxStateMachine } from "../../../src/machine/state-machine.js";
import { NAP, sh } from "../../support/guest-tools.js";
import { exitOf, failureOf, vmmOf, vmmPid } from "../../support/rig.js";
import { useRig } from "../../support/use-rig.js";
import { examine, SERVED, serviceTemplate } from "../disk/support.js";

const rig = useRig({ build: serviceTemplate });

async function crash(sandbox: Sandbox): Promise<void> {
  process.kill(vmmPid(rig.runtime, sandbox), "SIGKILL");
  await exitOf(sandbox);
}

test("a reboot keeps the id, settings and files, ends processes and starts services again", async () => {
  await using sandbox = await rig.create({ env: { GIVEN: "given" } });
  const freeKiB = async () => Number(await sh(sandbox, "df -k / | awk 'END {print $4}'"));
  const free = await freeKiB();
  await sh(sandbox, "echo unsynced >/note; touch /dev/shm/mark");
  await sh(sandbox, "exec 3>/held; head -c 8m /dev/zero >&3; rm /held; sleep 999 >&3 2>&3 &");
  const pending = sandbox.exec("env sleep 999");
  const events: string[] = [];
  rig.runtime.once("lifecycle", ({ type }) => events.push(type));
  sandbox.on("state", (state) => events.push(state));
  await unwrap(sandbox.reboot());

  expect(events).toEqual(["reboot"]);
  expect(await failureOf(pending)).toMatchObject({ code: "interrupted", fault: "caller" });
  const facts = `echo $(hostname) $GIVEN $(cat /note /starts) $(${SERVED}; ls /dev/shm; pidof sleep)`;
  const expected = `given unsynced started started served`;
  expect(await sh(sandbox, facts)).toBe(`${sandbox.id} ${expected}`);
  expect(await freeKiB()).toBeGreaterThan(free - 1024);

  await using fork = await unwrap(sandbox.fork());
  expect(fork.snapshot).toMatchObject({ parentId: rig.template.id, hasMemory: true });
  expect(await sh(fork.children[0]!, facts)).toBe(`${fork.children[0]!.id} ${expected}`);
});

test("a reboot that fails changes nothing, and says whose fault that is", async () => {
  await using sandbox = await rig.create();
  await sh(sandbox, "mv /srv /moved");
  const pending = sandbox.exec(`until [ -e /go ]; do ${NAP}; done; echo done`);
  for (const [options, message] of [
    [{ diskMiB: 256 }, /diskMiB 256.* 512 MiB/],
    [{ memoryMiB: 1 }, /memoryMiB/],
    [{ driveSlots: 1 }, /driveSlots/],
  ] as const) {
    expect(await failureOf(sandbox.reboot(options as object))).toMatchObject({
      code: "invalid_argument",
      message: expect.stringMatching(message),
    });
  }
  for (const ms of [20, 300]) {
    const signal = AbortSignal.timeout(ms);
    expect(["aborted", "build_failed"]).toContain(
      (await failureOf(sandbox.reboot({ signal }))).code,
    );
  }
  expect(await failureOf(sandbox.reboot())).toMatchObject({
    code: "build_failed",
    fault: "guest",
    message: expect.stringMatching(/Cannot boot.*can't cd to \/srv/s),
  });
  expect(await sh(sandbox, "touch /go; cat /starts")).toBe("started");
  expect((await unwrap(pending)).stdout).toBe("done\n");

  const unreadable = new AgentEnvError("corrupt", "A block of the store is damaged");
  vi.spyOn(StartingProcess, "start").mockRejectedValueOnce(unreadable);
  expect(await failureOf(sandbox.reboot())).toMatchObject({ code: "corrupt", fault: "host" });

  await sh(sandbox, "sync");
  await crash(sandbox);
  expect(await failureOf(sandbox.reboot())).toMatchObject({ code: "build_failed", fault: "host" });
  await using grader = await rig.create();
  const copying = grader.files.copyFrom(sandbox, "/srv", "/copy");
  expect(await failureOf(copying)).toMatchObject({ code: "not_found", fault: "host" });
});

test("a TTL ends a reboot whose service never becomes ready", async () => {
  await using sandbox = await rig.create();
  await sh(sandbox, "rm /starts; mkfifo /starts");
  await unwrap(sandbox.setTtl(500));
  expect(await failureOf(sandbox.reboot())).toMatchObject({ code: "interrupted" });
  await vi.waitUntil(() => sandbox.state === "killed", 60_000);
});

test("a VMM that is killed under heavy metadata writes leaves a disk that is repaired", async () => {
  await using sandbox = await rig.create();
  await sh(sandbox, "mkdir /kept /churn; seq 5000 >/kept/numbers; sync");
  const sum = await sh(sandbox, "md5sum /kept/numbers");
  // An fsync writes the file's inode and its folder, but not the bitmaps that say they are in use.
  const churn = `cd /churn; n=0; while :; do n=$((n + 1))
    mkdir -p $n/a/b $n/c; for f in $(seq 40); do echo $n >$n/a/b/$f; done
    ln $n/a/b/1 $n/c/link; mv $n/a $n/c/; rm -rf $((n - 2)); dd if=/dev/zero of=$n/c/new count=1 conv=fsync 2>/dev/null
    [ $n = 5 ] && echo busy; done`;
  const writer = await unwrap(sandbox.spawn(churn));
  await new Promise((resolve) => writer.stdout.on("error", () => {}).once("data", resolve));
  const { disks } = vmmOf(rig.runtime, sandbox).resources;
  const machine = rig.runtime.engine.claimed.get(sandbox.id) as SandboxStateMachine;
  await crash(sandbox);
  await machine.exclusively({ crashed: true }, async () => {
    expect((await examine(rig.runtime, disks[0]!.stack, "/")).errors).toMatch(/bitmap|unused/);
  });

  await using snapshot = await unwrap(sandbox.snapshot());
  expect([snapshot.hasMemory, sandbox.state]).toEqual([false, "crashed"]);
  expect(rig.warnings.at(-1)?.message).toMatch(/were repaired.*may be missing/);
  await using repaired = await rig.runtime.engine.snapshots.open(snapshot.id);
  expect((await examine(rig.runtime, repaired.disks[0]!, "/")).errors).toBeNull();

  await unwrap(sandbox.reboot());
  expect([sandbox.state, sandbox.error]).toEqual(["running", null]);
  await using copy = await unwrap(Sandbox.create(snapshot));
  const use = "cp -a /churn /copy && rm -r /churn && sync && ! dmesg | grep 'EXT4-fs error'";
  for (const each of [sandbox, copy]) {
    expect(await sh(each, `${use} && md5sum /kept/numbers && ${SERVED}`)).toBe(`${sum}\nserved`);
  }
});

test("a guest that destroyed its own file system is to blame, and can still be rolled back", async () => {
  await using sandbox = await rig.create();
  const superblocks = "0 32768 98304";
  const wipe = "dd if=/dev/zero of=/dev/vda bs=4096 count=2 seek=$at oflag=direct conv=notrunc";
  await sh(sandbox, `sync; for at in ${superblocks}; do ${wipe}; done`);
  await crash(sandbox);
  expect(await failureOf(sandbox.reboot())).toMatchObject({ code: "corrupt", fault: "guest" });
  expect(sandbox.state).toBe("crashed");
  await unwrap(sandbox.rollback(rig.template.snapshot));
  expect(await sh(sandbox, SERVED)).toBe("served");
});
