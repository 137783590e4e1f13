import { abortable, LinkedAbortController } from "../common/abort.js";
import { ignore, startTimer } from "../common/async.js";
import { Cleanup } from "../common/cleanup.js";
import { mapValues } from "../common/collections.js";
import { MiB } from "../common/units.js";
import { AgentEnvError, Sandbox, Template, unwrap, type CreateOptions } from "../index.js";
import { ignoreGuestFault, ROOT } from "./commands.js";
import type { Environment } from "./definition.js";
import { waitUntilHealthy } from "./healthcheck.js";
import type { TaskBuildOptions, TaskSettings } from "./options.js";
import { resolveEnv } from "./variables.js";

/** For a task that states no size. Docker would give it the whole host. */
const DEFAULT_SIZE = { vcpus: 1, memoryMiB: 2048, diskMiB: 10_240 };
/** The least that a guest with a service in it starts with. */
const MIN_SIZE = { memoryMiB: 256, diskMiB: 64 };

/** One environment of a task: it is checked, built once, and started afresh any number of times. */
export class TaskStack {
  #limits = { cpus: 0, memoryBytes: 0 };
  #template: Template | undefined;
  #building: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly environment: Environment,
    private readonly settings: TaskSettings,
  ) {}

  /** Reads its Compose files and Dockerfiles, and gives the names of its services. */
  async check(): Promise<string[]> {
    const { composeFiles, projectDir, main, variables } = this.environment;
    const { allowPaths } = this.settings;
    const options = { projectDir, main, variables, allowPaths };
    const { services, ...limits } = await unwrap(Template.checkCompose(composeFiles, options));
    this.#limits = limits;
    return services;
  }

  /** Callers take turns, so that each builds under its own signal and the later ones find it done. */
  template(o: TaskBuildOptions): Promise<Template> {
    const earlier = this.#building;
    const building = abortable(earlier, o.signal).then(
      async () => (this.#template = (await this.#cached(o.signal)) ?? (await this.#build(o))),
    );
    this.#building = earlier.then(() => building).catch(ignore);
    return building;
  }

  /** A sandbox whose services have just started for the first time, and are healthy. */
  async start(o: CreateOptions): Promise<Sandbox> {
    const { network, logFolders, files, healthcheck } = this.environment;
    const { signal } = o;
    const template = await this.template({ signal });
    await using undo = new Cleanup();
    const sandbox = await unwrap(Sandbox.create(template, { network, ...o }));
    // Disposal would spare it if its TTL had paused it.
    undo.defer(() => unwrap(sandbox.kill()));
    if (logFolders.length > 0) {
      const opening = sandbox.exec(["chmod", "777", ...logFolders], { user: ROOT, signal });
      await unwrap(opening).catch(ignoreGuestFault);
    }
    if (files) await unwrap(sandbox.files.upload(files, ".", { signal }));
    if (healthcheck) await waitUntilHealthy(sandbox, healthcheck, { signal });
    undo.move();
    return sandbox;
  }

  /** The template of an earlier call, unless it was deleted or its runtime has closed. */
  async #cached(signal: AbortSignal | undefined): Promise<Template | undefined> {
    const template = this.#template;
    const runtime = template?.snapshot.runtime;
    if (!template || runtime?.closed) return undefined;
    const found = await Template.get(template.id, { runtime, signal });
    if (found.isOk()) return template;
    if (found.error.code === "not_found") return undefined;
    throw found.error;
  }

  async #build(o: TaskBuildOptions): Promise<Template> {
    const { composeFiles, projectDir, main, variables, env, workdir, buildTimeoutMs } =
      this.environment;
    const { runtime, images, allowPaths, buildNetwork, timeoutScale } = this.settings;
    const resolved = resolveEnv(env, this.settings.variables);
    const environment = mapValues(resolved, (value) => value.split("$").join("$$"));
    using stop = new LinkedAbortController(o.signal);
    using _late = buildTimeoutMs === null ? null : startTimer(buildTimeoutMs, () => stop.abort());
    const files = [...composeFiles, { services: { [main]: { environment } } }];
    const project = { projectDir, main, variables, allowPaths, images, workdir };
    const built = await Template.fromCompose(files, {
      ...o,
      ...this.#size(),
      ...project,
      runtime,
      timeoutScale,
      network: buildNetwork,
      startServices: "create",
      signal: stop.signal,
    });
    if (built.isOk()) return built.value;
    if (built.error.code !== "aborted" || o.signal?.aborted) throw built.error;
    const limit = `${(buildTimeoutMs ?? 0) / 1000} s`;
    const message = `The build of ${projectDir} took more than the ${limit} that the task allows. Raise timeoutScale.`;
    throw new AgentEnvError("build_failed", message);
  }

  #size(): typeof DEFAULT_SIZE {
    const [given, stated] = [this.settings, this.environment.size];
    const limitMiB = Math.ceil(this.#limits.memoryBytes / MiB);
    const memoryMiB = stated.memoryMiB ?? Math.max(limitMiB, DEFAULT_SIZE.memoryMiB);
    const vcpus = stated.vcpus ?? Math.max(Math.ceil(this.#limits.cpus), DEFAULT_SIZE.vcpus);
    return {
      vcpus: given.vcpus ?? vcpus,
      memoryMiB: given.memoryMiB ?? Math.max(memoryMiB, MIN_SIZE.memoryMiB),
      diskMiB: given.diskMiB ?? Math.max(stated.diskMiB ?? DEFAULT_SIZE.diskMiB, MIN_SIZE.diskMiB),
    };
  }
}
