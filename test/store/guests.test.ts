import { expect, test } from "vitest";
import { Sandbox, Snapshot, Template, unwrap, type Progress } from "../../src/index.js";
import { sh } from "../support/guest-tools.js";
import { failureOf, openRig } from "../support/rig.js";
import { diskBytes, keysIn, newHost } from "./support/hosts.js";
import { onBothStores } from "./support/stores.js";

/** A process that keeps a secret only in its memory, and tells it when asked. */
const KEEPER = `mkfifo /tmp/ask; secret=$(head -c 16 /dev/urandom | md5sum)
  (while read -r _ </tmp/ask; do echo "$secret" >/tmp/told; done) >/dev/null 2>&1 & echo "$secret"`;
const ASK =
  "rm -f /tmp/told; echo >/tmp/ask; until [ -s /tmp/told ]; do sleep 0.05; done; cat /tmp/told";
const SUM = "sync; echo 3 >/proc/sys/vm/drop_caches; md5sum /data";

onBothStores((newStore) => {
  test("a pushed sandbox outlives its home, and of two hosts one resumes it", async () => {
    const store = newStore();
    let id: string, secret: string, sum: string;
    {
      await using rig = await openRig({ store });
      const sandbox = await rig.create({ metadata: { job: "7" } });
      secret = await sh(sandbox, KEEPER);
      sum = await sh(sandbox, `head -c 3000000 /dev/urandom >/data; ${SUM}`);
      await unwrap(sandbox.pause({ push: true }));
      ({ id } = sandbox);
    }
    await using one = await newHost({ store });
    await using two = await newHost({ store });
    const listed = await unwrap(Sandbox.list({ runtime: one.runtime }));
    expect(listed).toMatchObject([{ id, state: "paused", metadata: { job: "7" } }]);

    const tries = await Promise.all(
      [one, two].map(({ runtime }) => Sandbox.resume(id, { runtime })),
    );
    expect(tries.map((each) => (each.isOk() ? "won" : each.error.code)).sort()).toEqual([
      "invalid_state",
      "won",
    ]);
    const winner = await unwrap(tries.find((each) => each.isOk())!);
    expect([await sh(winner, ASK), await sh(winner, SUM)]).toEqual([secret, sum]);

    await sh(winner, "echo more >/more");
    await unwrap(winner.pause({ push: true }));
    const { runtime } = tries[0].isOk() ? two : one;
    const moved = await unwrap(Sandbox.resume(id, { runtime }));
    expect([await sh(moved, ASK), await sh(moved, "cat /more")]).toEqual([secret, "more"]);
    expect(await failureOf(winner.resume())).toMatchObject({ code: "invalid_state" });
    await unwrap(moved.kill());
    expect(await keysIn(store, "sandboxes/")).toEqual([]);
  });

  test("templates and snapshots start on an empty home, from a part of their bytes", async () => {
    const store = newStore();
    await using rig = await openRig({ store });
    await using source = await rig.create();
    const sum = await sh(source, `head -c 8000000 /dev/urandom >/data; ${SUM}`);
    const snapshot = await unwrap(source.snapshot({ name: "ready" }));
    const [first, second]: Progress[][] = [[], []];
    await unwrap(rig.template.push({ onProgress: (progress) => first.push(progress) }));
    await unwrap(snapshot.push({ onProgress: (progress) => second.push(progress) }));
    const [templateBytes, ownBytes] = [first, second].map((each) => each.at(-1)!.doneBytes);
    expect(second.at(-1)).toMatchObject({ phase: "push", totalBytes: ownBytes });
    expect(ownBytes).toBeLessThan(templateBytes);

    await using host = await newHost({ store, cacheMiB: 16 });
    const { runtime } = host;
    expect(await unwrap(Template.list({ runtime }))).toMatchObject([{ id: rig.template.id }]);
    expect(await unwrap(Snapshot.list({ runtime }))).toMatchObject([{ name: "ready" }]);
    await using plain = await unwrap(
      Sandbox.create(await unwrap(Template.get(rig.template.id, { runtime }))),
    );
    expect(await sh(plain, "echo hello")).toBe("hello");
    expect(runtime.engine.home.cache.fetchedBytes).toBeLessThan(templateBytes);

    await using lazy = await unwrap(Sandbox.create("ready", { runtime }));
    // Nothing that is built on a snapshot minds its deletion, even on another host.
    await unwrap(snapshot.delete());
    await unwrap(rig.template.delete());
    await unwrap(rig.runtime.gc({ store: true }));
    expect(await failureOf(Snapshot.get("ready", { runtime }))).toMatchObject({
      code: "not_found",
    });
    await using fork = await unwrap(lazy.fork());
    expect(await sh(fork.children[0], SUM)).toBe(sum);
    expect(await diskBytes(`${host.home}/cache`)).toBeLessThanOrEqual(16 * 2 ** 20);
  });

  test("a running guest does not notice that its pushed layers leave the home", async () => {
    await using rig = await openRig({ store: newStore(), cacheMiB: 16 });
    await using sandbox = await rig.create();
    const sum = await sh(sandbox, `head -c 12000000 /dev/urandom >/data; ${SUM}`);
    const snapshot = await unwrap(sandbox.snapshot());
    await unwrap(snapshot.push());
    expect(await sh(sandbox, SUM)).toBe(sum);
    await using other = await unwrap(Sandbox.create(snapshot));
    expect(await sh(other, SUM)).toBe(sum);
    const used = (await diskBytes(`${rig.home}/layers`)) + (await diskBytes(`${rig.home}/cache`));
    expect(used).toBeLessThanOrEqual(16 * 2 ** 20);
  });
});
