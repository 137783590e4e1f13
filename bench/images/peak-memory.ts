/** Converts one image in a process of its own, and prints that process's peak RSS in MiB. */
import { readFileSync } from "node:fs";
import { Runtime, Template, unwrap } from "../../src/index.js";

const [home, reference] = process.argv.slice(2);
await using runtime = await unwrap(Runtime.open({ home }));
await unwrap(Template.fromImage(reference!, { runtime, diskMiB: 8192 }));
// Not getrusage, whose peak includes that of the parent at the time of the fork.
console.log(Number(/VmHWM:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))![1]) / 1024);
