/** A template is the snapshot of a booted guest, and is found again by a hash of its inputs. */
import { abortable } from "../../common/abort.js";
import { Cleanup } from "../../common/cleanup.js";
import { newId, sha256 } from "../../common/ids.js";
import { bootFiles } from "../../guest-image/boot-files.js";
import type { Engine } from "../../machine/engine.js";
import type { Checkpoint } from "../../store/checkpoint.js";
import type { SnapshotRecord } from "../../store/home/catalog.js";
import { asTemplate, type MachineShape, type VmmIdentity } from "../../store/format/manifest.js";
import { isSameVmm, whyIncompatible, withoutHost } from "../../vmm/compatibility.js";
import { cacheKey } from "../../store/build-cache.js";
import { STEP_VERSION } from "../disk/recipe.js";
import { checkSameContext, mayReplace, replaceHolder } from "./named-template.js";

export interface TemplateRequest {
  shape: MachineShape;
  name?: string;
  /** Only recorded. It is not one of the inputs. */
  builtFrom?: string;
  signal?: AbortSignal;
}

/**
 * Gives the template for these inputs, and calls `make` only if the home has none. `inputs` is JSON
 * that stands for the content of its disk. Runtimes that ask at the same moment build it once.
 */
export async function cachedTemplate(
  engine: Pick<Engine, "home" | "snapshots" | "layers" | "driver">,
  inputs: unknown,
  { shape, name, builtFrom, signal }: TemplateRequest,
  make: () => Promise<Checkpoint>,
): Promise<SnapshotRecord> {
  const { home, snapshots, layers, driver } = engine;
  const { catalog } = snapshots;
  const { fingerprint } = await bootFiles(home.root, { signal });
  const keyFor = (vmm: VmmIdentity): string =>
    sha256(JSON.stringify([inputs, shape, withoutHost(vmm), fingerprint]));
  const templateKey = keyFor(driver.identity);
  const builtBy = cacheKey(STEP_VERSION, shape.devices, fingerprint);
  // One that was built before this host's CPU or kernel changed may not start any more.
  const isUsable = (record: SnapshotRecord): boolean =>
    record.templateKey === templateKey && !whyIncompatible(record.manifest.vmm, driver.identity);
  await using resources = new Cleanup();
  resources.use(await home.lock(`template ${templateKey}`, signal));

  const named = name === undefined ? null : await catalog.find({ name });
  if (named && isUsable(named)) return named;
  // The same call made it under another VMM. It is rebuilt from its disk when a sandbox needs it.
  const isOtherVmms = named && !isSameVmm(named.manifest.vmm, driver.identity);
  if (isOtherVmms && named.templateKey === keyFor(named.manifest.vmm)) return named;
  const outdated =
    named && mayReplace(engine, named, { templateKey, builtBy, shape }) ? named : null;
  if (name !== undefined && !outdated) resources.use(await snapshots.reserve(name, signal));
  const found = await catalog.find({ templateKey });
  const cached = found && isUsable(found) ? found : null;
  if (cached && cached.name === (name ?? null)) {
    if (name === undefined || !outdated) return cached;
    // An earlier build wrote this record, and was interrupted before it could move the name.
    return await replaceHolder(engine, { ...cached, name }, outdated.manifest.id, signal);
  }

  // Under another name it is a record of its own, on the same layers.
  const checkpoint = resources.use(
    await (cached ? snapshots.open(cached.manifest.id, signal) : make()),
  );
  if (name !== undefined && outdated) checkSameContext(name, outdated, checkpoint.metadata.context);
  const made = await abortable(checkpoint.commit(layers), signal);
  const manifest = { ...asTemplate(made), id: newId("snp"), builtFrom };
  const record = { manifest, name: name ?? null, templateKey, builtBy, owner: null };
  if (!cached || name === undefined) await catalog.link({ templateKey }, manifest.id);
  if (name !== undefined && outdated) {
    return await replaceHolder(engine, { ...record, name }, outdated.manifest.id, signal);
  }
  await catalog.write(record);
  return record;
}
