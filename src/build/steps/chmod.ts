import { AgentEnvError } from "../../common/errors.js";

const WHO: Record<string, number> = { u: 0o4700, g: 0o2070, o: 0o1007, a: 0o7777 };
const WHAT: Record<string, number> = { r: 0o444, w: 0o222, x: 0o111, s: 0o6000, t: 0o1000 };
const CLAUSE = /^[ugoa]*(?:[-+=][rwxXst]*)+$/;

/** Reads a mode as chmod does: `755`, or `u=rwX,go-w`. Gives the function that applies it. */
export function parseChmod(text: string): (mode: number, folder: boolean) => number {
  if (/^0*[0-7]{1,4}$/.test(text)) return () => parseInt(text, 8);
  const clauses = text.split(",");
  if (!clauses.every((clause) => CLAUSE.test(clause))) {
    throw new AgentEnvError("invalid_argument", `"${text}" is no mode; write 755 or u+x`);
  }
  const bitsOf = (letters: string, table: Record<string, number>): number =>
    [...letters].reduce((bits, letter) => bits | (table[letter] ?? 0), 0);
  return (before, folder) => {
    let mode = before;
    for (const clause of clauses) {
      const who = bitsOf(/^[ugoa]*/.exec(clause)?.[0] || "a", WHO);
      for (const [, operator, letters = ""] of clause.matchAll(/([-+=])([rwxXst]*)/g)) {
        const runnable = folder || (mode & 0o111) !== 0;
        const bits = who & bitsOf(runnable ? letters.replace("X", "x") : letters, WHAT);
        if (operator === "=") mode &= ~who;
        mode = operator === "-" ? mode & ~bits : mode | bits;
      }
    }
    return mode;
  };
}
