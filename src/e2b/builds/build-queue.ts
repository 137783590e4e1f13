/** Runs the builds that clients ask for, a few at a time. */
import { availableParallelism } from "node:os";
import pLimit from "p-limit";
import { abortable, acquireSlot } from "../../common/abort.js";
import { Cleanup } from "../../common/cleanup.js";
import { Template, unwrap, type BuildOptions, type Runtime } from "../../index.js";
import { HttpError } from "../http.js";
import type { TemplateRegistry } from "../template-registry.js";
import { CacheKeys } from "./cache-keys.js";
import { nameInHome, type BuildCatalog } from "./catalog.js";
import { ClientBuild, type BuildRequest } from "./client-build.js";
import { planBuild } from "./plan.js";
import { loginFor } from "./registry-login.js";
import type { BuildDefinition } from "./requests.js";
import type { Uploads } from "./uploads.js";

const MAX_UNFINISHED = 1000;
/** Beyond these, a build that succeeded has no log, and one that failed is unknown. */
const MAX_FINISHED = 200;
/** For a client to upload its files and start the build. */
const MAX_WAIT_MS = 2 * 3600_000;

export interface BuildContext {
  runtime: Runtime;
  templates: TemplateRegistry;
  catalog: BuildCatalog;
  uploads: Uploads;
  images: BuildOptions["images"];
  buildDiskMiB: number | undefined;
  offline: boolean;
  onBuildEnd(this: void, status: string): void;
}

/** What a client's word may reach: nothing of the host's, and no network if the server is offline. */
export function clientBuildOptions({
  runtime,
  images,
  offline,
}: Pick<BuildContext, "runtime" | "images" | "offline">): BuildOptions & { runtime: Runtime } {
  const allowImages = offline ? "replaced" : "registries";
  return { runtime, images, allowImages, network: offline ? "off" : undefined, entrypoint: false };
}

export class BuildQueue implements AsyncDisposable {
  /** In the order in which they were asked for, or finished. */
  readonly #builds = new Map<string, ClientBuild>();
  readonly #running = new Map<ClientBuild, Promise<void>>();
  readonly #limit = pLimit(Math.max(availableParallelism(), 2));

  constructor(private readonly context: BuildContext) {}

  get(buildId: string): ClientBuild | undefined {
    return this.#builds.get(buildId);
  }

  list(templateId?: string): ClientBuild[] {
    return [...this.#builds.values()].filter(
      (each) => !templateId || each.templateId === templateId,
    );
  }

  add(request: BuildRequest): ClientBuild {
    for (const build of this.list()) {
      const abandoned =
        build.status === "waiting" && Date.now() - build.createdAt.getTime() > MAX_WAIT_MS;
      if (abandoned) this.#builds.delete(build.buildId);
    }
    if (this.list().filter((each) => !each.isOver).length >= MAX_UNFINISHED) {
      // Harbor looks for these words, and then waits.
      throw new HttpError(
        429,
        `This is the maximum number of concurrent builds: ${MAX_UNFINISHED}`,
      );
    }
    const build = new ClientBuild(request);
    this.#builds.set(build.buildId, build);
    return build;
  }

  start(build: ClientBuild, definition: BuildDefinition): void {
    if (build.status !== "waiting") throw new HttpError(400, "This build has been started already");
    build.status = "building";
    const ending = this.#run(build, definition)
      .then(
        () => build.succeed(),
        (error: unknown) => build.fail(error),
      )
      .finally(() => this.#finish(build));
    this.#running.set(build, ending);
  }

  /** Stops and forgets a template's builds, or all. True if there were any. */
  async cancel(templateId?: string): Promise<boolean> {
    const builds = this.list(templateId);
    for (const build of builds) build.stop.abort();
    for (const build of builds) {
      await this.#running.get(build);
      this.#builds.delete(build.buildId);
    }
    return builds.length > 0;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.cancel();
  }

  #finish(build: ClientBuild): void {
    this.#running.delete(build);
    this.#builds.delete(build.buildId);
    this.#builds.set(build.buildId, build);
    const finished = this.list().filter((each) => each.isOver);
    for (const { buildId } of finished.slice(0, -MAX_FINISHED)) this.#builds.delete(buildId);
    this.context.onBuildEnd(build.status);
  }

  async #run(build: ClientBuild, definition: BuildDefinition): Promise<void> {
    const { runtime, templates, catalog, uploads, offline } = this.context;
    const { fromImage = "", fromTemplate, fromImageRegistry, force } = definition;
    const { buildId, templateId, createdAt, onOutput, onProgress } = build;
    const { name, tags, vcpus, memoryMiB, minFreeDiskMiB } = build.request;
    const { signal } = build.stop;
    using _ = await acquireSlot(this.#limit, signal);

    const origin = fromTemplate ? await abortable(templates.get(fromTemplate), signal) : undefined;
    const plan = await planBuild(definition, {
      base: Template.from(origin?.snapshot ?? fromImage),
      inherited: origin?.defaults,
      cacheKeys: new CacheKeys(runtime.home),
      uploads,
      offline,
    });
    build.phases = plan.phases;

    const auth =
      fromImageRegistry && !offline ? await loginFor(fromImageRegistry, signal) : undefined;
    const shared = { ...clientBuildOptions(this.context), auth, signal, onOutput, onProgress };
    const diskMiB = origin ? undefined : this.context.buildDiskMiB;
    const options = { ...shared, vcpus, memoryMiB, diskMiB, pull: force };
    const named = nameInHome({ name, buildId });
    if (minFreeDiskMiB === 0) await unwrap(plan.builder.build({ ...options, name: named }));
    else {
      // With a name it is this build's own, so no other build is using it when it is deleted.
      const built = await unwrap(plan.builder.build({ ...options, name: `${named}/ungrown` }));
      await using cleanup = new Cleanup();
      cleanup.defer(() => runtime.warnOnFailure(`delete ${built.id}`, unwrap(built.delete())));
      // Each size needs a boot of its own, so sizes are few. Free space costs the host nothing.
      const grownMiB = 2 ** Math.ceil(Math.log2(built.diskMiB + minFreeDiskMiB));
      await unwrap(Template.from(built).build({ ...shared, diskMiB: grownMiB, name: named }));
    }
    const times = { createdAt, finishedAt: new Date() };
    await catalog.add({ name, templateId, buildId, ...times, defaults: plan.defaults }, tags);
  }
}
