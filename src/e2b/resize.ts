/**
 * At another size than its own, a snapshot's disk boots afresh. The result is a template,
 * which later sandboxes of that size share. It holds its source's layers, so it goes with its source.
 */
import { hasCode, ignoreNotFound } from "../common/errors.js";
import { sha256 } from "../common/ids.js";
import { Snapshot, Template, unwrap, type BuildOptions, type TemplateOptions } from "../index.js";

const prefixOf = (source: Snapshot): string => `e2b-resized/${source.id}/`;

export async function resize(
  source: Snapshot,
  options: TemplateOptions & BuildOptions,
): Promise<Snapshot> {
  const { vcpus, memoryMiB, network } = options;
  const name = prefixOf(source) + sha256(JSON.stringify([vcpus, memoryMiB, network])).slice(0, 16);
  const { snapshot } = await unwrap(Template.from(source).build({ ...options, name }));
  // A deletion of the source during the build could not have found this template.
  const found = await Snapshot.get(source.id, { runtime: source.runtime });
  if (found.isOk() || !hasCode(found.error, "not_found")) return snapshot;
  await unwrap(snapshot.delete()).catch(ignoreNotFound);
  throw found.error;
}

export async function deleteWithResized(source: Snapshot): Promise<void> {
  await unwrap(source.delete()).catch(ignoreNotFound);
  for (const { snapshot } of await unwrap(Template.list({ runtime: source.runtime }))) {
    if (!snapshot.name?.startsWith(prefixOf(source))) continue;
    await unwrap(snapshot.delete()).catch(ignoreNotFound);
  }
}
