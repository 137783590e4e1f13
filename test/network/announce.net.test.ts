import { expect, it } from "vitest";
import { Sandbox, unwrap } from "../../src/index.js";
import { sh } from "../support/guest-tools.js";
import { useRig } from "../support/use-rig.js";
import { noWorld } from "../support/world.js";

const ADVERTS = "grep Icmp6OutNeighborAdvertisements /proc/net/snmp6";

const rig = useRig();

// Linux can deadlock if the link goes down during an announcement, as it does for `network: "off"`.
it.skipIf(noWorld)(`a restored card does not announce itself ${noWorld}`, async () => {
  await using source = await rig.create({ network: {} });
  const before = await sh(source, `sleep 2; ${ADVERTS}`);
  await using snapshot = await unwrap(source.snapshot({ wait: "usable" }));
  await using copy = await unwrap(Sandbox.create(snapshot));
  expect(await sh(copy, `sleep 1; ${ADVERTS}`)).toBe(before);
});
