/** `create` from a warm pool, against a restore. */
import { unwrap } from "../../src/index.js";
import { sh } from "../../test/support/guest-tools.js";
import { openRig } from "../../test/support/rig.js";
import type { Suite } from "../report.js";
import { interleaved } from "../statistics.js";

const suite: Suite = async (report, { quick }) => {
  await using rig = await openRig();
  report.on(rig.runtime.info);
  // Keeps the template's RAM open and cached, so that the cold side is at its best.
  await using _ = await rig.create();
  const create = async (): Promise<number> => {
    const since = performance.now();
    await using sandbox = await rig.create();
    const ms = performance.now() - since;
    await sh(sandbox, "true");
    return ms;
  };
  const { cold, warm } = await interleaved(quick ? 5 : 15, {
    cold: create,
    warm: async () => {
      await using _ = await unwrap(rig.template.warm(1));
      return await create();
    },
  });
  report.figure("create, cold", cold, "ms");
  report.figure("create, from a warm pool", warm, "ms");
  report.target("create from a warm pool, against a cold one", warm / cold, { atMost: 1 / 20 });
};

export default suite;
