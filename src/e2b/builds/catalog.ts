/**
 * The builds that succeeded, and their tags, in the home's `e2b/templates`. Each fact is a file of
 * its own, so handlers that share a home need no lock. A build's content is a named template.
 */
import { mkdir, readdir, readFile, rm } from "node:fs/promises";
import { dirname, join } from "node:path";
import { z } from "zod";
import { ignoreErrno, ignoreNotFound } from "../../common/errors.js";
import { syncPath, writeFileAtomically } from "../../common/files.js";
import { Snapshot, unwrap, type Runtime } from "../../index.js";
import { defaultsSchema } from "../label.js";
import { deleteWithResized } from "../resize.js";
import { buildIdSchema } from "./names.js";

const buildSchema = z.object({
  name: z.string(),
  templateId: z.string(),
  buildId: buildIdSchema,
  createdAt: z.coerce.date(),
  finishedAt: z.coerce.date(),
  defaults: defaultsSchema,
});
const tagSchema = z.object({ tag: z.string(), buildId: buildIdSchema, createdAt: z.coerce.date() });

export type BuildRecord = z.infer<typeof buildSchema>;
export type FinishedBuild = BuildRecord & { snapshot: Snapshot };
export type Tag = z.infer<typeof tagSchema>;

/** A client may still start a build by its id after its tags have moved on. */
const MAX_UNTAGGED_BUILDS = 10;

export function nameInHome({ name, buildId }: Pick<BuildRecord, "name" | "buildId">): string {
  return `e2b-build/${name}/${buildId}`;
}

async function read<T>(path: string, schema: z.ZodType<T>): Promise<T | undefined> {
  const text = await readFile(path, "utf8").catch(ignoreErrno("ENOENT"));
  return text === undefined ? undefined : schema.parse(JSON.parse(text));
}

async function write(path: string, record: object): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  await writeFileAtomically(path, JSON.stringify(record), { sync: true });
  await syncPath(dirname(path));
}

/** The names of a folder's records, which leaves out unfinished files. */
async function namesIn(folder: string): Promise<string[]> {
  const names = (await readdir(folder).catch(ignoreErrno("ENOENT"))) ?? [];
  return names.filter((name) => name.endsWith(".json")).map((name) => name.slice(0, -5));
}

/** Ids and tags must have passed the schemas in names.ts. */
export class BuildCatalog {
  readonly #folder: string;

  constructor(private readonly runtime: Runtime) {
    this.#folder = join(runtime.home, "e2b", "templates");
  }

  async templateIds(): Promise<string[]> {
    return (await readdir(this.#folder).catch(ignoreErrno("ENOENT"))) ?? [];
  }

  /** Undefined also if the operator has deleted its template from the home. */
  async find(templateId: string, tagOrBuildId: string): Promise<FinishedBuild | undefined> {
    const buildId = buildIdSchema.safeParse(tagOrBuildId).success
      ? tagOrBuildId
      : (await this.#tag(templateId, tagOrBuildId))?.buildId;
    const record = buildId && (await read(this.#path(templateId, "builds", buildId), buildSchema));
    if (!record) return undefined;
    const getting = unwrap(Snapshot.get(nameInHome(record), { runtime: this.runtime }));
    const snapshot = await getting.catch(ignoreNotFound);
    return snapshot && { ...record, snapshot };
  }

  /** Newest first. */
  async builds(templateId: string): Promise<FinishedBuild[]> {
    const builds: FinishedBuild[] = [];
    for (const id of await namesIn(join(this.#folder, templateId, "builds"))) {
      const build = await this.find(templateId, id);
      if (build) builds.push(build);
    }
    return builds.sort((a, b) => b.createdAt.getTime() - a.createdAt.getTime());
  }

  async tags(templateId: string): Promise<Tag[]> {
    const tags: Tag[] = [];
    for (const name of await namesIn(join(this.#folder, templateId, "tags"))) {
      const tag = await this.#tag(templateId, name);
      if (tag && (await this.find(templateId, tag.buildId))) tags.push(tag);
    }
    return tags;
  }

  async add(record: BuildRecord, tags: readonly string[]): Promise<void> {
    const { templateId, buildId, createdAt } = record;
    await write(this.#path(templateId, "builds", buildId), record);
    for (const tag of tags) {
      // A tag goes to the build that asked for it last, whichever finishes first.
      const newer = ((await this.#tag(templateId, tag))?.createdAt ?? 0) > createdAt;
      if (!newer) await this.setTag(templateId, { tag, buildId, createdAt });
    }
    const tagged = new Set((await this.tags(templateId)).map((tag) => tag.buildId));
    const untagged = (await this.builds(templateId)).filter((each) => !tagged.has(each.buildId));
    for (const build of untagged.slice(MAX_UNTAGGED_BUILDS)) await this.#deleteBuild(build);
  }

  setTag(templateId: string, tag: Tag): Promise<void> {
    return write(this.#path(templateId, "tags", tag.tag), tag);
  }

  removeTag(templateId: string, tag: string): Promise<void> {
    return rm(this.#path(templateId, "tags", tag), { force: true });
  }

  /** False if there was no such template. */
  async delete(templateId: string): Promise<boolean> {
    const builds = await this.builds(templateId);
    for (const build of builds) await this.#deleteBuild(build);
    await rm(join(this.#folder, templateId), { recursive: true, force: true });
    return builds.length > 0;
  }

  async #deleteBuild({ templateId, buildId, snapshot }: FinishedBuild): Promise<void> {
    await deleteWithResized(snapshot);
    await rm(this.#path(templateId, "builds", buildId), { force: true });
  }

  #tag(templateId: string, tag: string): Promise<Tag | undefined> {
    return read(this.#path(templateId, "tags", tag), tagSchema);
  }

  #path(templateId: string, kind: "builds" | "tags", name: string): string {
    return join(this.#folder, templateId, kind, `${name}.json`);
  }
}
