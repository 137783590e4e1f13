/**
 * At another size than its own, a snapshot's disk boots afresh. The result is an unnamed template,
 * which later sandboxes of that size share. It holds its source's layers, so it goes with its source.
 */
import { hasCode, ignoreNotFound } from "../common/errors.js";
import { Snapshot, Template, unwrap, type BuildOptions, type TemplateOptions } from "../index.js";

export async function resize(
  source: Snapshot,
  options: TemplateOptions & BuildOptions,
): Promise<Snapshot> {
  const { snapshot } = await unwrap(Template.from(source).build(options));
  // A deletion of the source during the build could not have found this template.
  const found = await Snapshot.get(source.id, { runtime: source.runtime });
  if (found.isOk() || !hasCode(found.error, "not_found")) return snapshot;
  await unwrap(snapshot.delete()).catch(ignoreNotFound);
  throw found.error;
}

export async function deleteWithResized(source: Snapshot): Promise<void> {
  await unwrap(source.delete()).catch(ignoreNotFound);
  for (const { snapshot } of await unwrap(Template.list({ runtime: source.runtime }))) {
    if (snapshot.name !== null || snapshot.builtFrom !== (source.name ?? source.id)) continue;
    await unwrap(snapshot.delete()).catch(ignoreNotFound);
  }
}
