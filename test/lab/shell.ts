// npm run lab -- COMMAND [ARGUMENT...]: runs one command in the lab. One word runs in `sh -c`.
import { startLab } from "./lab.js";

const words = process.argv.slice(2);
const lab = await startLab(
  words.length === 1 ? words[0] : words.length > 0 ? words : ["sh", "-i"],
  {
    cpus: Number(process.env.AGENTENV_LAB_CPUS ?? 1),
    disk: process.env.AGENTENV_LAB_DISK,
  },
);
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => void lab.cutPower());
process.stdin.pipe(lab.stdin, { end: false });
lab.stdout.pipe(process.stdout);
lab.stderr.pipe(process.stderr);
process.exitCode = (await lab.exited) ?? 1;
process.stdin.destroy();
