/** Puts some of an agent's folders into a clean main service. */
import type { Guest } from "../../guest/guest.js";
import { isWithin, mountsBelow } from "./main-mounts.js";
import { replaceTree } from "./replace-tree.js";
import type { StartState } from "./start-state.js";

export interface AgentFiles {
  /** A clean guest on the agent's root disk, which sees what `changes` sees. */
  disk(): Promise<Guest>;
  /** A copy of the agent's main service, for what is mounted in it. */
  mounted(): Promise<Guest>;
}

/** A mount that is read-only, or shared with another service, is already as the agent left it. */
export async function takeFolders(
  clean: Guest,
  agent: AgentFiles,
  { folders, mounts }: StartState,
  signal: AbortSignal,
): Promise<void> {
  for (const path of folders.flatMap((folder) => [folder, ...mountsBelow(folder, mounts)])) {
    const mount = mounts.findLast(({ target }) => isWithin(path, target));
    if (!mount?.isOwn) continue;
    const from = await (mount.target === "/" ? agent.disk() : agent.mounted());
    await replaceTree({ from, to: clean, path, spared: mountsBelow(path, mounts), signal });
  }
}
