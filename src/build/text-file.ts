import { stat } from "node:fs/promises";
import { AgentEnvError, ignoring } from "../common/errors.js";
import { MiB } from "../common/units.js";
import { collect } from "./oci/digest.js";
import { readFileBytes } from "./oci/folder.js";

const MAX_TEXT_BYTES = 8 * MiB;

/** Text as any editor saves it: UTF-8, UTF-16 or Windows-1252, with any kind of line end. */
export function decodeText(bytes: Buffer): string {
  const [first, second] = bytes;
  let encoding = "utf-8";
  if ((first === 0xff && second === 0xfe) || (first && second === 0)) encoding = "utf-16le";
  if ((first === 0xfe && second === 0xff) || (first === 0 && second)) encoding = "utf-16be";
  let text: string;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    text = new TextDecoder(encoding === "utf-8" ? "windows-1252" : encoding).decode(bytes);
  }
  // A lone CR ends lines only in a file that has no other line ends.
  return text.replace(text.includes("\n") ? /\r+\n/g : /\r/g, "\n");
}

/** A file that people write by hand, or undefined if there is none. */
export async function readTextFile(path: string): Promise<string | undefined> {
  const found = await stat(path).catch(ignoring("ENOENT", "ENOTDIR"));
  if (!found) return undefined;
  if (!found.isFile()) throw new AgentEnvError("invalid_argument", `${path} is not a file`);
  return decodeText(await collect(readFileBytes(path), MAX_TEXT_BYTES, path));
}
