// Reads and writes a served file for volume.test.ts, since the serving process must not open it.
import { execFileSync } from "node:child_process";
import { openSync, readSync, writeSync } from "node:fs";

const [path] = process.argv.slice(2);
const fd = openSync(path, "r+");
process.on("message", ({ offset, length, data, discard }) => {
  if (discard) execFileSync("fallocate", ["-p", "-o", `${offset}`, "-l", `${length}`, path]);
  else if (data) writeSync(fd, data, 0, data.length, offset);
  const read = Buffer.alloc(data || discard ? 0 : length);
  readSync(fd, read, 0, read.length, offset);
  process.send(read);
});
