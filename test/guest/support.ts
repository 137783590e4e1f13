import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import type { Readable } from "node:stream";
import { beforeAll } from "vitest";
import type { Guest } from "../../src/guest/guest.js";
import { unwrap, type Sandbox } from "../../src/index.js";
import type { SandboxStateMachine } from "../../src/machine/state-machine.js";
import { guestProgram } from "../support/guest-tools.js";
import type { Rig } from "../support/rig.js";
import { useRig } from "../support/use-rig.js";

export interface Shared {
  rig: Rig;
  sandbox: Sandbox;
}

/** One sandbox for all the tests of a file, with `helper` (see helper.c) installed. */
export function useSandbox(): Shared {
  const shared = { rig: useRig() } as Shared;
  beforeAll(async () => {
    shared.sandbox = await shared.rig.create();
    const helper = guestProgram("test/guest/helper.c");
    await unwrap(shared.sandbox.files.write("/bin/helper", helper, { mode: 0o755 }));
  });
  return shared;
}

export async function installHostBash(sandbox: Sandbox): Promise<void> {
  const libraries = execFileSync("ldd", ["/bin/bash"], { encoding: "utf8" }).match(/\/\S+/g) ?? [];
  for (const path of ["/bin/bash", ...libraries]) {
    await unwrap(sandbox.files.upload(path, path));
  }
}

export function guestOf({ rig, sandbox }: Shared): Guest {
  return (rig.runtime.engine.claimed.get(sandbox.id) as SandboxStateMachine).guest();
}

export function md5(data: Uint8Array | string): string {
  return createHash("md5").update(data).digest("hex");
}

/** What `seq 1 last` prints. */
export function counted(last: number): string {
  return Array.from({ length: last }, (_, index) => `${index + 1}\n`).join("");
}

/** Reads until the text so far contains `wanted`, and leaves the stream paused. */
export async function readUntil(stream: Readable, wanted: string): Promise<string> {
  let text = "";
  for await (const chunk of stream.iterator({ destroyOnReturn: false })) {
    if ((text += String(chunk)).includes(wanted)) return text;
  }
  throw new Error(`The stream ended without "${wanted}", after "${text}"`);
}

/** How many living processes have `pattern` in their command line. */
/** In some builds of BusyBox `sleep` is part of the shell. `env sleep` is always a process. */
export async function countProcesses(sandbox: Sandbox, pattern: string): Promise<number> {
  const { stdout } = await unwrap(sandbox.exec(["ps", "-o", "stat,args"]));
  return stdout.split("\n").filter((line) => line.includes(pattern) && line[0] !== "Z").length;
}

/** A shell command that returns once `test` succeeds. */
export function until(test: string): string {
  return `until ${test}; do usleep 20000; done`;
}
