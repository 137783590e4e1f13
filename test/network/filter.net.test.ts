import { once } from "node:events";
import { describe, expect, it } from "vitest";
import { GUEST_LINK } from "../../src/network/link.js";
import { ip } from "../support/namespace.js";
import * as world from "../support/world.js";
import { closing, ECHO, echoed, WiredHost } from "./wired-host.js";

const { HOST, HOST6, LINK_LOCAL, noWorld, PRIVATE, PRIVATE6, PUBLIC, PUBLIC6 } = world;
const [A, B, , FAR] = PUBLIC;
const [A6, B6] = PUBLIC6;
const ALL = [A, B, FAR, A6, B6, PRIVATE, PRIVATE6, LINK_LOCAL, HOST, HOST6, GUEST_LINK.gateway4];

describe.skipIf(noWorld)(`the relay's filter ${noWorld}`, () => {
  const rig = new WiredHost();

  it.each([
    [{}, [A, B, FAR, A6, B6]],
    [{ allowOut: [] }, []],
    [{ denyOut: ["0.0.0.0/0"] }, []],
    [{ denyOut: ["::/0"] }, [A, B, FAR]],
    [{ denyOut: [A, B6] }, [B, FAR, A6]],
    [{ allowOut: [A, A6] }, [A, A6]],
    [{ allowOut: ["203.0.113.0/25"] }, [A, B]],
    [{ allowOut: [B], denyOut: ["203.0.113.10/31", "2001:db8::/32"] }, [B, FAR]],
    [{ allowOut: ["*"], denyOut: [A] }, [A, B, FAR, A6, B6]],
    [{ allowOut: ["10.0.0.0/8", "fd77::/16"] }, [PRIVATE, PRIVATE6]],
    [{ allowOut: ["10.0.0.0/7", "169.254.0.0/15"] }, []],
    [{ allowOut: [LINK_LOCAL], denyOut: [] }, [A, B, FAR, A6, B6, LINK_LOCAL]],
    [{ allowOut: ["198.51.100.0/24", "2001:db8::/64", GUEST_LINK.gateway4] }, []],
    [{ allowOut: [HOST, HOST6] }, [HOST, HOST6]],
    [{ allowOut: ["host.agentenv.internal"] }, [GUEST_LINK.gateway4]],
  ])("%j opens %j and refuses the rest", async (policy, open: string[]) => {
    await rig.network.set(policy);
    for (const address of ALL) {
      const allowed = open.includes(address);
      expect(await rig.tcp(address), address).toBe(allowed ? "open" : "ECONNREFUSED");
      if (allowed && ALL.indexOf(address) >= ALL.indexOf(HOST)) continue;
      const refusal = address.includes(":") ? "EACCES" : "EHOSTUNREACH";
      expect(await rig.udp(address), address).toBe(allowed ? "open" : refusal);
    }
    expect(rig.accepted).toHaveLength(open.length);
  });

  it("closes an address as soon as the host takes it", async () => {
    await rig.network.set({});
    expect(await rig.tcp(FAR)).toBe("open");
    ip([`address add ${FAR} dev lo`]);
    try {
      expect(await rig.tcp(FAR)).toBe("ECONNREFUSED");
    } finally {
      ip([`address del ${FAR}/32 dev lo`]);
    }
  });

  it("never takes the guest's own IPv6 link for the host's loopback", async () => {
    await rig.network.set({ allowOut: [GUEST_LINK.gateway6, "host.agentenv.internal"] });
    expect(await rig.tcp(GUEST_LINK.gateway6)).toBe("ECONNREFUSED");
  });

  it("passes on a server's own refusal", async () => {
    await rig.network.set({});
    expect(await rig.tcp(A, ECHO + 1)).toBe("ECONNREFUSED");
    expect((await rig.network.metrics()).denied).toBe(0);
  });

  it.each([A, A6])("resets both ends of an idle connection to %s when denied", async (address) => {
    await rig.network.set({});
    const [cut, kept] = [await rig.connect(address), await rig.connect(B)];
    await Promise.all([echoed(cut), echoed(kept)]);
    const ends = Promise.all([closing(cut), closing(rig.accepted[0]!)]);
    await rig.network.set({ denyOut: [address] });
    expect(await ends).toEqual(["ECONNRESET", "ECONNRESET"]);
    expect(await echoed(kept, "still")).toBe("still");
  });

  it("resets a connection whose buffers are all full", async () => {
    await rig.network.set({});
    const socket = await rig.connect(A);
    const chunk = Buffer.alloc(1 << 20);
    for (let i = 0; i < 64; i++) socket.write(chunk);
    let before = -1;
    const stalled = async () => before === (before = (await rig.network.metrics()).sentBytes);
    await expect.poll(stalled, { timeout: 60_000 }).toBe(true);
    const ends = Promise.all([once(socket, "error"), once(rig.accepted[0]!, "error")]);
    await rig.network.set({ denyOut: [A] });
    expect((await ends).flat()).toMatchObject([{ code: "ECONNRESET" }, { code: "ECONNRESET" }]);
  });

  it("lets datagrams in only from an address that the guest may and did write to", async () => {
    await rig.network.set({});
    const [peer, stranger, other] = await Promise.all(
      [A, FAR, B].map((address) => rig.world().udp(address, 9000)),
    );
    const socket = await rig.guest.open("bind", "0.0.0.0", 0);
    socket.send("hi", 9000, A);
    const [, from] = await once(peer!, "message");
    socket.send("hi", 9000, B);
    await once(other!, "message");
    await rig.network.set({ denyOut: [A] });
    for (const [name, sender] of Object.entries({ peer, stranger, other })) {
      await new Promise((sent) => sender!.send(name, from.port, from.address, sent));
    }
    expect(String((await once(socket, "message"))[0])).toBe("other");
    socket.close();
  });

  it("takes the longest lists", async () => {
    const allowOut = Array.from({ length: 9999 }, (_, i) => `${"n".repeat(60)}.${i}x.test`);
    await rig.network.set({ allowOut: [...allowOut, A] });
    expect([await rig.tcp(A), await rig.tcp(B)]).toEqual(["open", "ECONNREFUSED"]);
  });
});
