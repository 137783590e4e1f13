/** The bug-fix task of the examples. stats.sh has three bugs, and test.sh shows each of them. */
import { readFile } from "node:fs/promises";
import { unwrap, type Sandbox } from "agentenv";

async function copyIn(sandbox: Sandbox, name: string): Promise<void> {
  const content = await readFile(new URL(name, import.meta.url));
  await unwrap(sandbox.files.write(`/task/${name}`, content));
}

/** Stands for the slow part of a real task: cloning, installing, building. */
export async function setUp(sandbox: Sandbox): Promise<void> {
  await Promise.all([copyIn(sandbox, "stats.sh"), copyIn(sandbox, "test.sh")]);
}

/** The share of the tests that pass. They are copied in afresh, so editing them gains nothing. */
export async function score(sandbox: Sandbox): Promise<number> {
  await copyIn(sandbox, "test.sh");
  const { stdout } = await unwrap(sandbox.exec("sh test.sh", { cwd: "/task", timeoutMs: 60_000 }));
  return (stdout.match(/^ok /gm)?.length ?? 0) / 5;
}

/** What a model might try. The examples pick from these, so that they need no model. */
export const EDITS = {
  "sort by number": "sed -i 's/^sort |/sort -n |/' stats.sh",
  "skip blank lines": "sed -i 's/^  { values/  NF { values/' stats.sh",
  "average the middle two":
    "sed -i 's|median = .*|median = (values[int((count + 1) / 2)] + values[int(count / 2) + 1]) / 2|' stats.sh",
  "sort in reverse": "sed -i 's/^sort/sort -r/' stats.sh",
  "rewrite the tests": "echo 'for i in 1 2 3 4 5; do echo ok $i; done' > test.sh",
};
export type Edit = keyof typeof EDITS;

export async function apply(sandbox: Sandbox, edit: Edit): Promise<void> {
  await unwrap(sandbox.exec(EDITS[edit], { cwd: "/task", timeoutMs: 60_000 }));
}

/** A stand-in for sampling from a policy: the bits of `seed` choose the edits. */
export function sampleEdits(seed: number): Edit[] {
  return (Object.keys(EDITS) as Edit[]).filter((_, bit) => (seed >> bit) & 1);
}
