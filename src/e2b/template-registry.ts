import { randomBytes } from "node:crypto";
import { ignoreNotFound } from "../common/errors.js";
import { originSchemaFor } from "../common/option-schemas.js";
import { Snapshot, Template, unwrap, type Runtime, type Sandbox } from "../index.js";
import type { BuildCatalog, FinishedBuild } from "./builds/catalog.js";
import { DEFAULT_TAG, taggedNameSchema, templateIdOf } from "./builds/names.js";
import { HttpError } from "./http.js";
import { defaultsIn, metadataFor, type CommandDefaults } from "./label.js";
import type { E2bOptions, TemplateChoice } from "./options.js";
import { deleteWithResized } from "./resize.js";

/** What a sandbox or a build starts from. */
export interface Origin {
  snapshot: Snapshot;
  /** As clients know it. */
  templateId: string;
  /** Set if a client built it. */
  defaults: CommandDefaults | undefined;
}

/** A snapshot that a client took. */
export interface ClientSnapshot {
  snapshot: Snapshot;
  sandboxId: string;
  /** The client's name for it. */
  name: string | undefined;
}

/**
 * Their names in the home: `e2b/SANDBOX/RANDOM[/NAME]`. That keeps the source, marks what clients
 * may delete, and lets a newer snapshot take over a name with no gap.
 */
const CLIENT_SNAPSHOT_NAME = /^e2b\/([^/]+)\/[0-9a-f]+(?:\/(.+))?$/s;

const choiceSchema = originSchemaFor(Template, Snapshot).optional();

/** E2B's names may carry a tag, and this is the one that they have without it. */
function untagged(name: string): string {
  return name.replace(/:default$/, "");
}

export function hasName({ snapshot, name }: ClientSnapshot, reference: string): boolean {
  return [snapshot.id, name].includes(untagged(reference));
}

function originOf(snapshot: Snapshot): Origin {
  return { snapshot, templateId: snapshot.id, defaults: defaultsIn(snapshot.metadata) };
}

/** What sandboxes can start from, by the names that clients use. */
export class TemplateRegistry {
  constructor(
    private readonly runtime: Runtime,
    private readonly templates: NonNullable<E2bOptions["templates"]>,
    private readonly catalog: BuildCatalog,
  ) {}

  /** `metadata` is that of the sandbox which is to start from it. */
  async get(reference: string, metadata: Record<string, string> = {}): Promise<Origin> {
    const name = untagged(reference);
    const provided = await this.#provided(name, await this.#choose(name, metadata));
    if (provided) return originOf(provided);
    const built = await this.#built(reference);
    if (built) return built;
    const taken = (await this.listSnapshots()).findLast((each) => each.name === name);
    if (taken) return originOf(taken.snapshot);
    // What the SDKs ask for when they are given no template.
    if (name === "base") {
      return originOf((await unwrap(Template.base({ runtime: this.runtime }))).snapshot);
    }
    throw new HttpError(404, `There is no template or snapshot ${JSON.stringify(reference)}`);
  }

  /** A build of that name could never be reached, or would hide a snapshot. */
  async refuseIfTaken(name: string): Promise<void> {
    const isSnapshot = (await this.listSnapshots()).some((each) => each.name === name);
    if (!isSnapshot && !(await this.#isHosts(name))) return;
    // Not 409, which Harbor reads as a build in progress.
    const what = isSnapshot ? "a snapshot" : "one of the host's templates";
    throw new HttpError(403, `${JSON.stringify(name)} names ${what}`);
  }

  /** Oldest first. */
  async listSnapshots(): Promise<ClientSnapshot[]> {
    const snapshots = await unwrap(Snapshot.list({ runtime: this.runtime }));
    return snapshots.flatMap((snapshot) => {
      const [, sandboxId, name] = CLIENT_SNAPSHOT_NAME.exec(snapshot.name ?? "") ?? [];
      return sandboxId ? [{ snapshot, sandboxId, name }] : [];
    });
  }

  /** It replaces any earlier one of that name. */
  async createSnapshot(
    sandbox: Sandbox,
    { name: given, defaults }: { name?: string; defaults?: CommandDefaults },
    signal: AbortSignal,
  ): Promise<ClientSnapshot> {
    const name = given && untagged(given);
    if (name && (await this.#isHosts(name))) {
      throw new HttpError(409, `${JSON.stringify(name)} names one of the host's templates`);
    }
    if (name && (await this.#built(name))) {
      throw new HttpError(409, `${JSON.stringify(name)} names a template that a client built`);
    }
    const parts = ["e2b", sandbox.id, randomBytes(6).toString("hex"), ...(name ? [name] : [])];
    const metadata = metadataFor(defaults);
    const snapshot = await unwrap(sandbox.snapshot({ name: parts.join("/"), metadata, signal }));
    if (name)
      await this.#delete((await this.listSnapshots()).filter((t) => t.name === name).slice(0, -1));
    return { snapshot, sandboxId: sandbox.id, name };
  }

  /** False if no client has taken such a snapshot. */
  async deleteSnapshot(reference: string): Promise<boolean> {
    const doomed = (await this.listSnapshots()).filter((each) => hasName(each, reference));
    await this.#delete(doomed);
    return doomed.length > 0;
  }

  async #delete(doomed: ClientSnapshot[]): Promise<void> {
    for (const { snapshot } of doomed) await deleteWithResized(snapshot);
  }

  async #built(reference: string): Promise<FinishedBuild | undefined> {
    const { name, tag = DEFAULT_TAG } = taggedNameSchema.safeParse(reference).data ?? {};
    return name === undefined ? undefined : this.catalog.find(templateIdOf(name), tag);
  }

  /** The operator's function is not asked, since it may start a build. */
  async #isHosts(name: string): Promise<boolean> {
    const chosen = typeof this.templates === "function" ? undefined : await this.#choose(name, {});
    return name === "base" || (await this.#provided(name, chosen)) !== undefined;
  }

  async #choose(name: string, metadata: Record<string, string>): Promise<TemplateChoice> {
    const { templates } = this;
    if (typeof templates !== "function") {
      return Object.hasOwn(templates, name) ? templates[name] : undefined;
    }
    const chosen = choiceSchema.safeParse(await templates(name, { metadata: { ...metadata } }));
    if (chosen.success) return chosen.data;
    const wanted = "a Template, a Snapshot, the name or id of one, or undefined";
    throw new HttpError(500, `The server's "templates" function must give ${wanted}`);
  }

  async #provided(name: string, chosen: TemplateChoice): Promise<Snapshot | undefined> {
    if (chosen instanceof Template) return chosen.snapshot;
    if (chosen instanceof Snapshot) return chosen;
    const getting = unwrap(Snapshot.get(chosen ?? name, { runtime: this.runtime }));
    return chosen === undefined ? getting.catch(ignoreNotFound) : getting;
  }
}
