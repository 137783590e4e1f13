/** What layers and their transport cost, against the same VMM on flat files. */
import { Sandbox, unwrap } from "../../src/index.js";
import { sh } from "../../test/support/guest-tools.js";
import { openBare } from "../bare.js";
import { openPrepared } from "../prepared.js";
import type { Suite } from "../report.js";
import { interleaved, time } from "../statistics.js";

const FILE_MIB = 256;
const PATTERNS = [
  { name: "sequential", bytes: 2 ** 20, count: 2 * FILE_MIB },
  { name: "4 KiB random", bytes: 4096, count: 4000 },
];

const suite: Suite = async (report, { quick }) => {
  await using prepared = await openPrepared(report);
  await using source = await prepared.source(0);
  await sh(source, `pages disk /data ${FILE_MIB} 1; sync`);
  await using snapshot = await unwrap(source.snapshot());
  const bare = await openBare(prepared.runtime.engine, snapshot.id);

  const start = await interleaved(quick ? 5 : 61, {
    async ours() {
      const since = performance.now();
      await using sandbox = await unwrap(Sandbox.create(snapshot));
      await sh(sandbox, "true");
      return performance.now() - since;
    },
    async flat() {
      const since = performance.now();
      await using vm = await bare.start();
      await vm.run("true");
      return performance.now() - since;
    },
  });
  report.figure("create to first command", start.ours, "ms");
  report.figure("restore of a flat file to first command", start.flat, "ms");
  report.target("create, against a restore of a flat file", start.ours / start.flat, {
    atMost: 1.1,
  });

  await using sandbox = await unwrap(Sandbox.create(snapshot));
  await using vm = await bare.start();
  for (const direction of ["read", "write"]) {
    for (const { name, bytes, count } of PATTERNS) {
      const command = `pages io /data ${FILE_MIB} ${direction} ${bytes} ${count}`;
      const rate = (ms: number): number => (bytes * count) / 2 ** 20 / (ms / 1000);
      const { ours, flat } = await interleaved(quick ? 3 : 5, {
        ours: async () => rate(await time(() => sh(sandbox, command))),
        flat: async () => rate(await time(() => vm.run(command))),
      });
      report.figure(`disk, ${name} ${direction}`, ours, "MiB/s");
      report.figure(`raw file, ${name} ${direction}`, flat, "MiB/s");
      report.target(`disk, ${name} ${direction}, against a raw file`, ours / flat, {
        atLeast: 0.8,
      });
    }
  }
};

export default suite;
