import { afterEach, expect, test, vi } from "vitest";
import { AgentEnvError } from "../../../src/common/errors.js";
import { GiB } from "../../../src/common/units.js";
import * as probes from "../../../src/host/probes.js";
import { Sandbox, unwrap } from "../../../src/index.js";
import { sh } from "../../support/guest-tools.js";
import { failureOf, openRig } from "../../support/rig.js";
import { MAY_SLEEP, sessionOf, untilAsleep } from "../../support/sleep.js";
import { useRig } from "../../support/use-rig.js";

const rig = useRig({ maxSandboxes: 5 });

/** The host's reading is set, since a test cannot use up the machine that it runs on. */
function hostIsFull(isFull: () => boolean): void {
  vi.spyOn(probes, "availableMemoryBytes").mockImplementation(async () => (isFull() ? 0 : 9 * GiB));
}

async function untilBlocked(runtime: typeof rig.runtime, sandbox: Sandbox): Promise<void> {
  await vi.waitUntil(() => sessionOf(runtime, sandbox).sleeping?.blocked, 60_000);
}

afterEach(() => void vi.restoreAllMocks());

test("when memory runs short, the longest idle of those that allow it sleep", async () => {
  await using forbidden = await rig.create();
  await using oldest = await rig.create(MAY_SLEEP);
  await using busy = await rig.create(MAY_SLEEP);
  await sh(busy, "while :; do sleep 0.01; done &>/dev/null &");
  await using newest = await rig.create(MAY_SLEEP);
  const asleep = () => [forbidden, oldest, busy, newest].map((each) => each.asleep);

  hostIsFull(() => !oldest.asleep);
  await untilAsleep(oldest);
  expect(asleep()).toEqual([false, true, false, false]);

  hostIsFull(() => !newest.asleep);
  await using admitted = await rig.create();
  expect(asleep()).toEqual([false, true, false, true]);
  // Sleepers keep their places.
  expect((await failureOf(Sandbox.create(rig.template))).message).toContain("5 are running");
  await unwrap(admitted.kill());
  hostIsFull(() => true);
  expect((await failureOf(Sandbox.create(rig.template))).message).toContain("of memory free");
  expect(asleep()).toEqual([false, true, false, true]);
});

test("a wake waits for memory and outlasts a failed start, and a kill or close ends it", async () => {
  await using own = await openRig();
  const start = () => own.create({ sleepAfterMs: 50 });
  const sandboxes = await Promise.all([start(), start(), start()]);
  const [woken, killed, closed] = sandboxes;
  await Promise.all(sandboxes.map((each) => untilAsleep(each)));
  let full = true;
  hostIsFull(() => full);
  const answer = sh(woken, "echo awake");
  await untilBlocked(own.runtime, woken);

  const pausing = failureOf(killed.pause());
  await untilBlocked(own.runtime, killed);
  await unwrap(killed.kill());
  expect(await pausing).toMatchObject({ code: "interrupted" });

  expect(woken.asleep).toBe(true);
  const noRoom = new AgentEnvError("capacity", "too many open files");
  vi.spyOn(sessionOf(own.runtime, woken).network, "plug").mockRejectedValueOnce(noRoom);
  full = false;
  expect(await answer).toBe("awake");
  expect(own.warnings).toContain(noRoom);

  full = true;
  const waiting = failureOf(closed.exec("true"));
  await unwrap(closed.setTtl(1, { onExpire: "pause" }));
  await untilBlocked(own.runtime, closed);
  await unwrap(own.runtime.close());
  expect(await waiting).toMatchObject({ code: "interrupted" });
  expect([closed.state, closed.error]).toEqual(["killed", null]);
});

test("a reboot after a wake that failed for good keeps what the sleeper had not synced", async () => {
  await using sandbox = await rig.create({ sleepAfterMs: 50 });
  await sh(sandbox, "echo unsynced >/note");
  await untilAsleep(sandbox);
  const broken = new AgentEnvError("internal", "no VMM today");
  vi.spyOn(sessionOf(rig.runtime, sandbox).network, "plug").mockRejectedValueOnce(broken);
  expect((await failureOf(sandbox.exec("true"))).fault).toBe("host");
  await unwrap(sandbox.reboot());
  expect(await sh(sandbox, "cat /note")).toBe("unsynced");
});
