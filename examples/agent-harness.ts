/** An agent's two tools: a shell that keeps its state, and an undo for the whole machine. */
import { Sandbox, Template, unwrap, type Snapshot } from "agentenv";
import { EDITS, setUp } from "./task/task.js";

type ToolCall = { tool: "shell"; command: string; timeoutMs?: number } | { tool: "undo" };

/** Stands for the model. Each `yield` is a tool call, and gives back the tool's reply. */
function* model(): Generator<ToolCall, string, string> {
  yield { tool: "shell", command: "cd /task && failing() { sh test.sh | grep '^not ok'; }" };
  yield { tool: "shell", command: "failing" };
  yield { tool: "shell", command: "tail -f stats.sh > /dev/null", timeoutMs: 500 };
  yield { tool: "shell", command: "rm -rf /task /bin" };
  yield { tool: "undo" };
  const fixes = [
    EDITS["sort by number"],
    EDITS["skip blank lines"],
    EDITS["average the middle two"],
  ];
  yield { tool: "shell", command: fixes.join("\n") };
  const reply = yield { tool: "shell", command: "failing || echo all pass in $PWD" };
  return reply.includes("all pass") ? "Fixed." : "I give up.";
}

const template = await unwrap(Template.base());
await using sandbox = await unwrap(Sandbox.create(template));
await setUp(sandbox);

let beforeLastCommand: Snapshot | undefined;

async function callTool(call: ToolCall): Promise<string> {
  if (call.tool === "undo") {
    if (!beforeLastCommand) return "There is nothing to undo.";
    await unwrap(sandbox.rollback(beforeLastCommand));
    return "The machine is as it was before the last command.";
  }
  await beforeLastCommand?.[Symbol.asyncDispose]();
  beforeLastCommand = await unwrap(sandbox.snapshot({ wait: "usable" }));

  // The name finds the same shell again, with its folder and functions, also after a rollback.
  const { command, timeoutMs = 60_000 } = call;
  const outcome = await sandbox
    .shell({ name: "agent" })
    .andThen((shell) => shell.exec(command, { timeoutMs, maxOutputBytes: 8192 }));
  if (outcome.isErr()) {
    if (outcome.error.fault !== "guest") throw outcome.error;
    return `The machine is broken: ${outcome.error.message}`;
  }
  const { stdout, stderr, exitCode, timedOut } = outcome.value;
  return `${stdout}${stderr}[${timedOut ? "timed out" : `exit code ${exitCode}`}]`;
}

const turns = model();
let turn = turns.next();
while (!turn.done) {
  console.log(turn.value.tool === "shell" ? `$ ${turn.value.command}` : "(undo)");
  const reply = await callTool(turn.value);
  console.log(`${reply}\n`);
  turn = turns.next(reply);
}
console.log(turn.value);
await beforeLastCommand?.[Symbol.asyncDispose]();
