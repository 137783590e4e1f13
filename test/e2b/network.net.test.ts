import { Sandbox } from "e2b";
import { describe, expect, it } from "vitest";
import { noWorld, PUBLIC, useWorld } from "../support/world.js";
import { useServer } from "./server.js";

describe.skipIf(noWorld)(`a sandbox's network ${noWorld}`, () => {
  const world = useWorld();
  useServer({ offline: false });
  const hosts = PUBLIC.slice(0, 2);

  /** Which of the two hosts answer. */
  async function reached(box: Sandbox): Promise<string[]> {
    const line = `for host in ${hosts.join(" ")}; do wget -qO- $host && echo $host; done; true`;
    return (await box.commands.run(line)).stdout.split("\n").filter(Boolean);
  }

  it("is on unless the client says otherwise, and follows E2B's rules", async () => {
    await world().http("site.test", hosts, (_, response) => response.end());
    const box = await Sandbox.create();
    expect(await reached(box)).toEqual(hosts);

    await box.updateNetwork({ allowOut: [hosts[0]!], denyOut: ({ allTraffic }) => [allTraffic] });
    expect(await reached(box)).toEqual([hosts[0]]);
    expect((await box.getInfo()).network).toMatchObject({ allowOut: [hosts[0]] });
    await box.updateNetwork({ allowOut: [hosts[0]!] });
    expect(await reached(box)).toEqual(hosts);
    await expect(box.updateNetwork({ denyOut: ["not a host"] })).rejects.toThrow(/400.*denyOut/);

    expect(await reached(await Sandbox.create({ allowInternetAccess: false }))).toEqual([]);
  });
});
