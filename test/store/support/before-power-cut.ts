/** before-power-cut FOLDER SCENARIO…: does each in a home of its own, says so, and waits for the cut. */
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { openBareHome } from "./bare-home.js";
import { scenarios, type ScenarioName } from "./scenarios.js";

const [folder, ...names] = process.argv.slice(2);
execFileSync("sync");
writeFileSync(`${folder}/never-synced`, "lost");
for (const name of names as ScenarioName[]) {
  const at = await openBareHome(`${folder}/${name}/home`, { url: `${folder}/${name}/store` });
  await scenarios[name].act(at);
}
console.log("durable");
setInterval(() => undefined, 60_000);
