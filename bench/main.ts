/** npm run bench -- [--quick] [--json FILE] [--plot FILE.svg] [SUITE…] */
import { readdir, writeFile } from "node:fs/promises";
import { cpus, release, totalmem } from "node:os";
import { parseArgs } from "node:util";
import { plotFork } from "./plot.js";
import { Report, type Suite } from "./report.js";

const { values, positionals } = parseArgs({
  options: {
    quick: { type: "boolean", default: false },
    json: { type: "string" },
    plot: { type: "string" },
  },
  allowPositionals: true,
});
const known = (await readdir(new URL("suites", import.meta.url))).map((file) =>
  file.replace(/\.ts$/, ""),
);
const unknown = positionals.find((name) => !known.includes(name));
if (unknown) {
  console.error(`There is no suite "${unknown}". There are: ${known.join(", ")}`);
  process.exit(2);
}

const host = `${cpus().length} × ${cpus()[0]?.model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Linux ${release()}`;
console.log(host);
const reports: Report[] = [];
for (const name of positionals.length > 0 ? positionals : known) {
  console.log(`\n${name}`);
  const { default: suite } = (await import(`./suites/${name}.js`)) as { default: Suite };
  const report = new Report(name);
  reports.push(report);
  await suite(report, { quick: values.quick });
  if (values.plot && name === "fork") await writeFile(values.plot, plotFork(report));
  if (values.json) {
    await writeFile(values.json, JSON.stringify({ host, quick: values.quick, reports }, null, 2));
  }
}
if (reports.some((report) => report.rows.some((row) => row.holds === false))) process.exitCode = 1;
