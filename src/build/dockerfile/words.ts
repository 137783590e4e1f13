import { AgentEnvError } from "../../common/errors.js";
import { MiB } from "../../common/units.js";
import { Glob } from "../glob.js";

export type Variables = ReadonlyMap<string, string>;

const MAX_NESTING = 64;
const MAX_WORD_LENGTH = 8 * MiB;

export function invalid(why: string): AgentEnvError {
  return new AgentEnvError("invalid_argument", why);
}

/** Cuts at the blanks that are neither quoted nor escaped, and leaves each word as written. */
export function splitWords(text: string, escape = "\\"): string[] {
  const words: string[] = [];
  let word = "";
  let quote = "";
  for (let at = 0; at < text.length; at++) {
    const character = text.charAt(at);
    if (quote === "" && /\s/.test(character)) {
      if (word !== "") words.push(word);
      word = "";
      continue;
    }
    word += character;
    if (character === escape && quote !== "'") word += text.charAt(++at);
    else if (character === quote) quote = "";
    else if (quote === "" && `"'`.includes(character)) quote = character;
  }
  return word === "" ? words : [...words, word];
}

/** Resolves quotes, escapes and variables as Docker does. A heredoc's quotes are plain text. */
export function expand(
  word: string,
  variables: Variables,
  { escape = "\\", quotes = true } = {},
): string {
  return new Expansion(word, variables, escape, quotes).until("");
}

class Expansion {
  #at = 0;
  #depth = 0;

  constructor(
    private readonly text: string,
    private readonly variables: Variables,
    private readonly escape: string,
    private readonly quotes: boolean,
  ) {}

  /** Reads up to `stop`, or to the end if that is empty. A pattern keeps its escapes. */
  until(stop: string, pattern = false): string {
    const quoted = stop === '"';
    let result = "";
    for (let character; (character = this.#next()) !== stop;) {
      if (character === "") throw invalid(`a closing ${stop} is missing`);
      if (character === "$") result += this.#variable();
      else if (character === this.escape) {
        const literal = quoted && !['"', "$", this.escape].includes(this.text.charAt(this.#at));
        result += literal ? character : (pattern ? "\\" : "") + this.#next();
      } else if (!this.quotes || quoted || !`"'`.includes(character)) result += character;
      else result += character === '"' ? this.until('"') : this.#singleQuoted();
      if (result.length > MAX_WORD_LENGTH) throw tooLong();
    }
    return result;
  }

  #next(): string {
    return this.text.charAt(this.#at++);
  }

  #take(syntax: RegExp): string {
    syntax.lastIndex = this.#at;
    const taken = syntax.exec(this.text)?.[0] ?? "";
    this.#at += taken.length;
    return taken;
  }

  #singleQuoted(): string {
    const inside = this.#take(/[^']*/y);
    if (this.#next() === "") throw invalid("a closing ' is missing");
    return inside;
  }

  #variable(): string {
    const braced = this.#take(/\{/y) !== "";
    const name = this.#take(/\d+|[@*#?$!-]|[\p{L}\p{N}_]+/uy);
    const value = this.variables.get(name);
    if (!braced) return name === "" ? "$" : (value ?? "");
    const operator = this.#take(/\}|:?[-+?]|##?|%%?|\/\/?/y);
    if (name === "" || operator === "") {
      const closed = this.text.includes("}", this.#at);
      throw invalid(
        closed ? `this form of \${${name}…} is not supported` : "a closing } is missing",
      );
    }
    if (++this.#depth > MAX_NESTING) throw invalid(`variables nest over ${MAX_NESTING} deep`);
    const result = operator === "}" ? (value ?? "") : this.#modified(name, operator, value);
    this.#depth--;
    return result;
  }

  #modified(name: string, operator: string, value: string | undefined): string {
    if (/^[#%/]/.test(operator)) {
      const glob = new Glob(this.until(operator.startsWith("/") ? "/" : "}", true), "word");
      if (!operator.startsWith("/")) return trim(value ?? "", glob, operator);
      return replace(value ?? "", glob, this.until("}"), operator === "//");
    }
    const word = this.until("}");
    const unset = value === undefined || (value === "" && operator.startsWith(":"));
    if (operator.endsWith("+")) return unset ? "" : word;
    if (!unset) return value;
    if (operator.endsWith("-")) return word;
    throw invalid(`${name}: ${word || "must be set"}`);
  }
}

function tooLong(): AgentEnvError {
  return new AgentEnvError("too_large", `a value grows past ${MAX_WORD_LENGTH / MiB} MiB`);
}

/** `#` and `%` cut the shortest match from the start and the end; `##` and `%%` the longest. */
function trim(value: string, glob: Glob, operator: string): string {
  const longest = operator.length === 2;
  if (operator.startsWith("#")) return value.slice(glob.prefixLengths(value).at(longest ? -1 : 0));
  for (let tried = 0; tried <= value.length; tried++) {
    const start = longest ? tried : value.length - tried;
    if (glob.matches(value.slice(start))) return value.slice(0, start);
  }
  return value;
}

function replace(value: string, glob: Glob, replacement: string, all: boolean): string {
  let result = "";
  for (let at = 0; at < value.length;) {
    const length = glob.prefixLengths(value.slice(at)).at(-1);
    result += length ? replacement : value.charAt(at);
    at += length || 1;
    if (length && !all) return result + value.slice(at);
    if (result.length > MAX_WORD_LENGTH) throw tooLong();
  }
  return result;
}
