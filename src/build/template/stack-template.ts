import { AgentEnvError } from "../../common/errors.js";
import { MiB } from "../../common/units.js";
import { diskKey } from "../../machine/disk/clean-disks.js";
import { rebuildTemplate } from "../../machine/disk/rebuild-template.js";
import type { SnapshotMetadata } from "../../store/checkpoint.js";
import type { GuestContext } from "../../store/format/manifest.js";
import type { SnapshotRecord } from "../../store/home/catalog.js";
import type { Build } from "../disk/build.js";
import { cachedTemplate } from "./cached-template.js";
import { startupNetwork, type FinishOptions } from "./finish.js";

/** An entry point that is an init also runs as a stack, but of one image that can be built on. */
export function isComposeStack({ startup, build }: GuestContext): boolean {
  return startup?.stack !== undefined && !build;
}

/** A template of all the disks of a Compose stack's snapshot, with its services started again. */
export async function stackTemplate(
  build: Build,
  { id, context: was, shape: { diskMiB } }: SnapshotMetadata,
  o: FinishOptions & { diskMiB?: number | undefined },
): Promise<SnapshotRecord> {
  const { engine, builtFrom, signal } = build;
  if (o.entrypoint !== undefined) {
    const message = `Cannot set entrypoint: ${id} is a Compose stack, whose services have their own`;
    throw new AgentEnvError("invalid_argument", message);
  }
  const startup = was.startup && { ...was.startup, when: o.startServices ?? was.startup.when };
  const context = { ...was, startup };
  const network = startupNetwork(context, o);
  const shape = build.shapeFor({ size: (o.diskMiB ?? diskMiB) * MiB });
  const inputs = ["stack", await diskKey(engine, id), startup?.when, network];
  return cachedTemplate(engine, inputs, { shape, name: o.name, builtFrom, signal }, async () => {
    await using from = await engine.snapshots.open(id, signal);
    const request = { size: shape, context, network, onOutput: o.onOutput, signal };
    return await rebuildTemplate(engine, from, request);
  });
}
