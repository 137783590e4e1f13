import { expect, test, vi } from "vitest";
import { AgentEnvError } from "../../src/common/errors.js";
import { deferred } from "../../src/common/async.js";
import { openPaused } from "../../src/machine/pause.js";
import { openBareHome, type BareHome } from "./support/bare-home.js";
import { keysIn } from "./support/hosts.js";
import { SANDBOX } from "./support/scenarios.js";
import { onBothStores, usePaths } from "./support/stores.js";

const newPath = usePaths();
const push = (at: BareHome) => at.records.pusher(SANDBOX)({});
const outcome = (at: BareHome, o = {}) => at.resume(SANDBOX, o).catch((error) => error.code);
const states = async (at: BareHome) => (await at.records.list()).map(({ state }) => state);

onBothStores((newStore) => {
  async function twoHosts() {
    const store = newStore();
    const [one, two] = [await openBareHome(newPath(), store), await openBareHome(newPath(), store)];
    await one.pause(SANDBOX, null, 1);
    await push(one);
    const close = async () =>
      void (await Promise.all([one, two].map((at) => at[Symbol.asyncDispose]())));
    return { store, one, two, [Symbol.asyncDispose]: close };
  }

  test("of hosts that resume at once, one wins, round after round", async () => {
    await using hosts = await twoHosts();
    await using three = await openBareHome(newPath(), hosts.store);
    const all = [hosts.one, hosts.two, three];
    for (let seed = 1; seed < 5; seed++) {
      const outcomes = await Promise.all(all.map((at) => outcome(at)));
      expect(outcomes.toSorted()).toEqual([seed, "invalid_state", "invalid_state"]);
      const winner = all[outcomes.indexOf(seed)];
      for (const at of all) expect(await states(at)).toEqual(["running"]);
      await winner.pause(SANDBOX, null, seed + 1);
      await push(winner);
    }
    expect(await keysIn(hosts.store, "sandboxes/")).toHaveLength(1);
  });

  test.for(["moved on", "killed"])("a slow host loses to a sandbox that has %s", async (fate) => {
    await using hosts = await twoHosts();
    const { one, two } = hosts;
    const { objects } = two.layers.remote!.store;
    const [create, stalled, go] = [objects.create.bind(objects), deferred(), deferred()];
    vi.spyOn(objects, "create").mockImplementationOnce(async (...args) => {
      stalled.resolve();
      return go.promise.then(() => create(...args));
    });
    const slow = outcome(two);
    await stalled.promise;
    await one.resume(SANDBOX);
    if (fate === "killed") await one.records.removeClaimed(SANDBOX);
    else await one.pause(SANDBOX, null, 2).then(() => push(one));
    go.resolve();
    expect(await slow).toBe("invalid_state");
    expect(await outcome(two)).toBe(fate === "killed" ? "not_found" : 2);
  });

  test("a pause without push stays with its home, also while the store is away", async () => {
    await using hosts = await twoHosts();
    const { one, two } = hosts;
    await two.resume(SANDBOX);
    await two.pause(SANDBOX, null, 2);
    expect(await outcome(one)).toBe("invalid_state");
    const away = new AgentEnvError("unavailable", "away");
    vi.spyOn(two.layers.remote!.store.objects, "list").mockRejectedValueOnce(away);
    expect(await outcome(two)).toBe(2);
  });

  test("a resume that fails, or whose runtime dies, offers the sandbox again", async () => {
    await using hosts = await twoHosts();
    const { one, two, store } = hosts;
    await two.resume(SANDBOX);
    await two.records.release(SANDBOX);
    const home = newPath();
    {
      await using dying = await openBareHome(home, store);
      expect(await outcome(dying)).toBe(1);
    }
    expect(await outcome(one)).toBe("invalid_state");
    await using _ = await openBareHome(home, store);
    expect(await outcome(one)).toBe(1);
  });

  test("force takes it from a lost host, which cannot push over that when it comes back", async () => {
    await using hosts = await twoHosts();
    const { one, two } = hosts;
    await one.resume(SANDBOX);
    await expect(two.records.removePaused(SANDBOX)).rejects.toMatchObject({
      code: "invalid_state",
    });
    expect(await outcome(two, { force: true })).toBe(1);
    await one.pause(SANDBOX, null, 2);
    await expect(push(one)).rejects.toMatchObject({ code: "invalid_state" });
    await one.records.removePaused(SANDBOX, { force: true });
    expect(await keysIn(hosts.store, "sandboxes/")).toEqual([]);
  });

  test("a kill on one host reaches the others", async () => {
    await using hosts = await twoHosts();
    const { one, two } = hosts;
    await two.records.removePaused(SANDBOX);
    expect([await states(one), await outcome(one)]).toEqual([[], "not_found"]);
    await one.settle();
    expect(await one.home.list("layers")).toEqual([]);
  });

  test("a push that is repeated during a kill does not bring the sandbox back", async () => {
    await using hosts = await twoHosts();
    const { one, two } = hosts;
    const { log } = one.layers.remote!.sandboxes;
    const latest = log.latest.bind(log);
    vi.spyOn(log, "latest").mockImplementationOnce(async (...args) => {
      const entry = await latest(...args);
      await two.records.removePaused(SANDBOX);
      return entry;
    });
    await push(one);
    expect(await outcome(two)).toBe("not_found");
  });

  test("a snapshot of it fails if it is killed before its layers are held", async () => {
    await using hosts = await twoHosts();
    const { one, two } = hosts;
    const { leases } = two.layers.remote!;
    const acquire = leases.acquireIfAllowed.bind(leases);
    vi.spyOn(leases, "acquireIfAllowed").mockImplementationOnce(async (...args) => {
      await one.records.removePaused(SANDBOX);
      return acquire(...args);
    });
    await expect(openPaused(two, SANDBOX)).rejects.toMatchObject({ code: "not_found" });
  });

  test("a runtime with no store, or another, neither resumes nor forgets it", async () => {
    await using hosts = await twoHosts();
    for (const store of [undefined, newStore()]) {
      await using astray = await openBareHome(hosts.one.home.root, store);
      await astray.gc();
      expect([await states(astray), await outcome(astray)]).toEqual([["paused"], "invalid_state"]);
    }
    await using alone = await openBareHome(hosts.one.home.root);
    expect(await outcome(alone, { force: true })).toBe(1);
  });
});
