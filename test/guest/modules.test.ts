import { expect, test } from "vitest";
import { unwrap, type Sandbox } from "../../src/index.js";
import { useRig } from "../support/use-rig.js";

const rig = useRig();

const run = async (sandbox: Sandbox, line: string) =>
  (await unwrap(sandbox.exec(line, { check: true }))).stdout;
const loaded = async (sandbox: Sandbox) =>
  (await run(sandbox, "cat /proc/modules")).match(/^\S+/gm);

test("the kernel loads modules on demand, in an image that has none", async () => {
  await using sandbox = await rig.create();
  expect(await loaded(sandbox)).not.toContain("overlay");
  // Until then nothing of the system disk is mounted, or takes memory.
  expect(await run(sandbox, "ls /sys/fs/ext4")).toBe("features\nvda\n");
  await run(
    sandbox,
    `set -e; mkdir -p /o/l /o/u /o/w /o/m; echo hi > /o/l/f
     mount -t overlay -o lowerdir=/o/l,upperdir=/o/u,workdir=/o/w none /o/m; cat /o/m/f
     ip link add br0 type bridge; ip link add type veth
     tunctl -t tap7; : < /dev/loop-control; : <> /dev/fuse`,
  );
  // Some kernels have tun and loop built in.
  expect(await loaded(sandbox)).toEqual(expect.arrayContaining(["overlay", "bridge", "veth"]));
  await run(sandbox, "ls /sys/class/net/tap7 /sys/module/loop");
  expect(await run(sandbox, "find / -xdev -name '*.ko*'")).toBe("");
});

test("modules still load in a child after rm -rf /", async () => {
  await using sandbox = await rig.create();
  await run(sandbox, "mkdir /dev/shm/bin && cp /bin/busybox /dev/shm/bin/ip");
  await sandbox.exec("rm -rf /dev/vd* /bin /etc /lib /usr");
  await using fork = await unwrap(sandbox.fork());
  const added = fork.children[0]!.exec(["/dev/shm/bin/ip", "link", "add", "br0", "type", "bridge"]);
  expect(await unwrap(added)).toMatchObject({ exitCode: 0, stderr: "" });
});

test("keepStdin leaves a process's input open through a fork, a pause and a rollback", async () => {
  await using sandbox = await rig.create();
  const repl = 'while read line; do echo "got $line"; done';
  const kept = await unwrap(sandbox.spawn(repl, { keepStdin: true }));
  const closed = await unwrap(sandbox.spawn(repl));
  await using snapshot = await unwrap(sandbox.snapshot());
  const ask = async (each: Sandbox, line: string) => {
    await using process = await unwrap(each.processes.attach(kept.pid));
    process.stdin.write(`${line}\n`);
    const answer = await new Promise((resolve) => process.stdout.once("data", resolve));
    expect(`${answer}`).toBe(`got ${line}\n`);
  };

  await using fork = await unwrap(sandbox.fork());
  await ask(fork.children[0]!, "child");
  const other = await unwrap(fork.children[0]!.processes.attach(closed.pid));
  expect(await unwrap(other.wait())).toMatchObject({ exitCode: 0 });
  await unwrap(sandbox.pause());
  await unwrap(sandbox.resume());
  await ask(sandbox, "resumed");
  await unwrap(sandbox.rollback(snapshot));
  await ask(sandbox, "rolled back");
});
