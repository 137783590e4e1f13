import { randomBytes } from "node:crypto";
import { PassThrough } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { unwrap, type Sandbox } from "../../src/index.js";
import { dirty, installPages, sh } from "../support/guest-tools.js";
import { failureOf, vmmOf } from "../support/rig.js";
import { md5, readUntil, until, useSandbox } from "./support.js";

const shared = useSandbox();

/** The guest reads its clock between two readings of ours, so load cannot fail this. */
async function expectRightClock(sandbox: Sandbox): Promise<void> {
  const before = Date.now();
  await unwrap(sandbox.files.write("/dev/shm/now", randomBytes(1)));
  const { mtimeMs } = await unwrap(sandbox.files.stat("/dev/shm/now"));
  expect(mtimeMs).toBeGreaterThan(before - 1000);
  expect(mtimeMs).toBeLessThan(Date.now() + 100);
}

test("restored guests have the right time, their own id and their own random numbers", async () => {
  const { sandbox } = shared;
  await sh(sandbox, "echo 10.1.2.3 added >> /etc/hosts; head -c 16 /dev/urandom");
  await using fork = await unwrap(sandbox.fork({ count: 3 }));
  const all = [sandbox, ...fork];
  const draws = await Promise.all(all.map((each) => sh(each, "head -c 16 /dev/urandom | md5sum")));
  expect(new Set(draws).size).toBe(all.length);
  for (const each of all) {
    await expectRightClock(each);
    const names = "hostname; cat /etc/hostname; grep -e 127.0.1.1 -e added /etc/hosts | cut -f2";
    expect(await sh(each, names)).toBe(`${each.id}\n${each.id}\n${each.id}\n10.1.2.3 added`);
  }
  // The guest's clock stands still for longer than the check above forgives.
  await setTimeout(1500);
  await unwrap(sandbox.rollback(fork.snapshot));
  await expectRightClock(sandbox);
  await sh(sandbox, "date -s @1000000000");
  await using _ = await unwrap(sandbox.snapshot({ wait: "usable" }));
  await expectRightClock(sandbox);
});

test("streams in flight lose and repeat nothing across hand-overs and copies", async () => {
  const { sandbox, rig } = shared;
  await installPages(sandbox);
  const cat = await unwrap(sandbox.spawn(["cat"]));
  const echoed = buffer(cat.stdout);
  const upload = new PassThrough();
  const written = sandbox.files.write("/tmp/upload", upload);
  const counting = sandbox.exec("i=0; until [ -e /tmp/stop ]; do echo $((i += 1)); done");
  const sent: Buffer[] = [];
  for (const capture of ["live", "sealed", "live", "live"] as const) {
    if (sent.length === 0) await dirty(rig.runtime, sandbox, 1);
    const piece = randomBytes(1_500_000);
    sent.push(piece);
    cat.stdin.write(piece);
    upload.write(piece);
    await sh(sandbox, "true");
    const [fork, during] = [sandbox.fork({ capture }), sh(sandbox, "echo during")];
    await unwrap((await unwrap(fork)).kill());
    expect(await during).toBe("during");
  }
  cat.stdin.end();
  upload.end();
  await unwrap(written);
  const sum = md5(Buffer.concat(sent));
  expect(md5(await echoed)).toBe(sum);
  expect(await sh(sandbox, "touch /tmp/stop; md5sum < /tmp/upload; rm /ram/bulk")).toContain(sum);
  const lines = (await unwrap(counting)).stdout.trimEnd().split("\n");
  expect(lines.findIndex((line, index) => line !== String(index + 1))).toBe(-1);
});

test("a child finds commands detached, their input closed and transfers dropped", async () => {
  const { sandbox } = shared;
  await using reader = await unwrap(sandbox.spawn("echo up; cat; echo ended", { tag: "reader" }));
  await readUntil(reader.stdout, "up\n");
  const waiting = sandbox.exec(`${until("[ -e /tmp/go ]")}; hostname`);
  const upload = new PassThrough();
  upload.write(Buffer.alloc(300_000));
  const written = sandbox.files.write("/tmp/half", upload);
  await sh(sandbox, "true");

  await using fork = await unwrap(sandbox.fork());
  const child = fork.children[0]!;
  const [first, second] = await unwrap(child.processes.list());
  expect([first, second]).toMatchObject([
    { pid: reader.pid, tag: "reader", attached: false },
    { running: true, attached: false },
  ]);
  expect(await text((await unwrap(child.processes.attach(reader.pid))).stdout)).toBe("ended\n");
  await Promise.all([child, sandbox].map((each) => sh(each, "touch /tmp/go")));
  const inherited = await unwrap(child.processes.attach(second!.pid));
  expect(await text(inherited.stdout)).toBe(`${child.id}\n`);
  expect((await failureOf(child.files.stat("/tmp/half"))).code).toBe("not_found");

  expect((await unwrap(waiting)).stdout).toBe(`${sandbox.id}\n`);
  reader.stdin.write("still open\n");
  await readUntil(reader.stdout, "still open");
  upload.end();
  await unwrap(written);
});

test("a pause interrupts calls, and their time-outs run on in the guest", async () => {
  const { sandbox } = shared;
  const process = await unwrap(sandbox.spawn(["sleep", "999"], { timeoutMs: 2500 }));
  const watcher = await unwrap(sandbox.files.watch("/etc"));
  const calls = [process.wait(), watcher.next()].map(failureOf);
  await unwrap(sandbox.pause());
  for (const call of calls) expect((await call).code).toBe("interrupted");
  expect((await failureOf(sandbox.files.read("/etc/passwd"))).code).toBe("invalid_state");
  await unwrap(sandbox.resume());
  const again = await unwrap(sandbox.processes.attach(process.pid));
  expect(await unwrap(again.wait())).toMatchObject({ timedOut: true, exitCode: 137 });
});

test("a command loses nothing when its connection is cut between captures", async ({ skip }) => {
  await using sandbox = await shared.rig.create();
  const vmm = vmmOf(shared.rig.runtime, sandbox);
  skip(!vmm.redial, "only a capture cuts this VMM's channel");
  const cat = await unwrap(sandbox.spawn(["cat"]));
  const echoed = buffer(cat.stdout);
  const pieces = [randomBytes(1_500_000), randomBytes(1_500_000)];
  for (const piece of pieces) {
    cat.stdin.write(piece);
    await sh(sandbox, "true");
    vmm.redial().destroy();
  }
  cat.stdin.end();
  expect(md5(await echoed)).toBe(md5(Buffer.concat(pieces)));
});
