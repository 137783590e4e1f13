// Vitest's worker, inside the lab. Messages come on stdin and leave on descriptor 3.
import { EventEmitter } from "node:events";
import { writeSync } from "node:fs";
import { init, runBaseTests, setupEnvironment } from "vitest/worker";
import { encode, onMessages } from "./frames.mjs";

const exit = process.exit.bind(process);
const inbox = new EventEmitter();

function post(message) {
  const frame = encode(message);
  for (let sent = 0; sent < frame.length;) sent += writeSync(3, frame, sent);
}

init({
  post,
  on: (listener) => inbox.on("message", listener),
  off: (listener) => inbox.off("message", listener),
  runTests: (state, traces) => runBaseTests("run", state, traces),
  collectTests: (state, traces) => runBaseTests("collect", state, traces),
  setup: setupEnvironment,
});
onMessages(process.stdin, (message) =>
  message === "exit" ? exit(0) : inbox.emit("message", message),
);
