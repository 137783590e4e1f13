import { execFile } from "node:child_process";
import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { testCache } from "../support/cache.js";
import { useServer } from "./server.js";

const run = promisify(execFile);
const VERSION = "2.52.0";
const VENV = join(testCache, `e2b-python-${VERSION}`);
const INSTALL = `
[ -e "$1/complete" ] && exit
python3 -m venv --clear "$1" && "$1/bin/pip" install -q --retries 1 "e2b==$2" && touch "$1/complete"`;

const server = useServer();

it("serves the Python SDK, synchronous and asynchronous", async ({ skip }) => {
  await mkdir(testCache, { recursive: true });
  await run("flock", [`${VENV}.lock`, "sh", "-c", INSTALL, "sh", VENV, VERSION]).catch((error) =>
    skip(`The Python SDK cannot be installed: ${error.stderr || error.message}`),
  );
  const script = join(import.meta.dirname, "client.py");
  const { stdout } = await run(join(VENV, "bin/python"), [script], { env: server.env });
  expect(JSON.parse(stdout)).toEqual({
    run: "user 1\n",
    failure: [3, "no\n"],
    stdin: "typed",
    terminal: true,
    read: ["one", "two", "zipped"],
    listing: [
      ["a", "file", { k: "v" }],
      ["b ü", "file", { k: "v" }],
    ],
    missing: "FileNotFoundException",
    watched: ["create", "c"],
    info: ["running", { "a b": "c&d" }],
    metrics: true,
    paused: [false, ["paused"]],
    copies: ["one", "one"],
    streamed: ["create", "d"],
    gone: [true, false, true],
  });
});
