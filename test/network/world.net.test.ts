import { Resolver } from "node:dns/promises";
import { readFileSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { noWorld, PUBLIC, PUBLIC6, useWorld } from "../support/world.js";

describe.skipIf(noWorld)(`the tests' closed network ${noWorld}`, () => {
  const world = useWorld();

  it("serves names and HTTP over both families", async () => {
    await world().http("a.test", [PUBLIC[0], PUBLIC6[0]], (_, response) => response.end("hello"));
    expect(await new Resolver().resolve6("a.test")).toEqual([PUBLIC6[0]]);
    for (const host of ["a.test", PUBLIC[0], `[${PUBLIC6[0]}]`]) {
      expect(await (await fetch(`http://${host}/`)).text()).toBe("hello");
    }
  });

  it("has no default route", () => {
    expect(readFileSync("/proc/self/net/route", "utf8")).not.toMatch(/^\S+\t00000000\t/m);
    expect(readFileSync("/proc/self/net/ipv6_route", "utf8")).not.toMatch(/^0{32} 00 .*uplink$/m);
  });
});
