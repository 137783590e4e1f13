import { z } from "zod";
import type { BuilderStep } from "../../build/builder-steps.js";
import { baseTemplate } from "../../build/template/base.js";
import { AgentEnvError, toAgentEnvError } from "../../common/errors.js";
import { pathSchema } from "../../common/option-schemas.js";
import { envSchema, parseArgument, parseOptions, type Env } from "../../common/validate.js";
import { openRestorable } from "../../machine/disk/rebuild-template.js";
import { WarmGuestPool } from "../../machine/warm-pool.js";
import { infoOf, type SnapshotInfo } from "../../store/snapshots.js";
import { commandSchema, nameSchema } from "../guest/schemas.js";
import { buildSteps, copyStep, envStepSchema, runStepSchema, startStepSchema } from "./builder.js";
import type {
  BuilderBase,
  CopyStepOptions,
  EnvStepOptions,
  RunStepOptions,
  StartStepOptions,
} from "./builder.js";
import { buildDockerfile, buildImage } from "./build.js";
import {
  buildCompose,
  checkCompose,
  type ComposeFiles,
  type ComposeOptions,
  type ComposeSummary,
} from "./compose.js";
import type { BuildOptions, DockerfileOptions, ImageOptions } from "../options/image.js";
import {
  templateOptionsSchema,
  templateRequest,
  type TemplateOptions,
} from "../options/machine.js";
import {
  abortableSchema,
  referenceSchema,
  type Abortable,
  type Watchable,
} from "../options/shared.js";
import { attempt, type R } from "../../common/result.js";
import { withRuntime, staticCallSchema, type InRuntime, type Runtime } from "../runtime.js";
import { Snapshot } from "../snapshot.js";
import { WarmPool } from "./warm-pool.js";

const MAX_WARM = 1024;

/**
 * A snapshot of a booted machine, from which sandboxes start. Templates are cached, so building one
 * again with the same inputs returns the existing template.
 */
export class Template {
  readonly id: string;
  /** The template as a snapshot, for example to roll back to or to export. */
  readonly snapshot: Snapshot;
  readonly vcpus: number;
  readonly memoryMiB: number;
  readonly diskMiB: number;

  /** @internal */
  constructor(runtime: Runtime, info: SnapshotInfo) {
    this.id = info.metadata.id;
    this.snapshot = new Snapshot(runtime, info);
    ({ vcpus: this.vcpus, memoryMiB: this.memoryMiB, diskMiB: this.diskMiB } = info.metadata.shape);
  }

  /** Builds a minimal BusyBox template. It needs no network. */
  static base(options?: TemplateOptions): R<Template> {
    return attempt(() => {
      const o = parseOptions(templateOptionsSchema, options, "Template.base");
      return withRuntime(o, async (runtime, signal) => {
        const record = await baseTemplate(runtime.engine, templateRequest(o, signal));
        return new Template(runtime, infoOf(record));
      });
    });
  }

  /**
   * Builds a template from a container image, either in a registry (`ubuntu:24.04`,
   * `host:5000/a/b@sha256:…`) or on this host (`oci:DIR[:TAG]`, `oci-archive:FILE`,
   * `docker-archive:FILE`). An OverlayBD image in a registry is loaded on demand.
   */
  static fromImage(reference: string, options?: TemplateOptions & ImageOptions): R<Template> {
    return attempt(async () => new Template(...(await buildImage(reference, options))));
  }

  /** Builds a template from a Dockerfile. `path` is the file or its folder. Steps are cached. */
  static fromDockerfile(path: string, options?: TemplateOptions & DockerfileOptions): R<Template> {
    return attempt(async () => new Template(...(await buildDockerfile(path, options))));
  }

  /** Builds a template that runs every service of a Compose project in one microVM. */
  static fromCompose(files: ComposeFiles, options?: TemplateOptions & ComposeOptions): R<Template> {
    return attempt(async () => new Template(...(await buildCompose(files, options))));
  }

  /** @internal Reads and checks what `fromCompose` would, and builds nothing. */
  static checkCompose(
    files: ComposeFiles,
    options?: TemplateOptions & ComposeOptions,
  ): R<ComposeSummary> {
    return attempt(() => checkCompose(files, options));
  }

  /**
   * Starts a builder whose base is an image reference, another template or a snapshot. A snapshot
   * gives its disk, without its memory or drives, so the result can have another size and run under
   * another VMM. Its services start again.
   */
  static from(base: string | Template | Snapshot): TemplateBuilder {
    const reference = z.string("expected an image reference, a Template or a Snapshot");
    const snapshot = base instanceof Template ? base.snapshot : base;
    return new TemplateBuilder(() =>
      snapshot instanceof Snapshot
        ? { id: snapshot.id, runtime: snapshot.runtime }
        : parseArgument(reference, base, "the base of Template.from"),
    );
  }

  /** Finds a template by name or id, first in the home and then in the store. */
  static get(nameOrId: string, options?: InRuntime & Abortable): R<Template> {
    return attempt(() => {
      const wanted = parseArgument(referenceSchema, nameOrId, "the name or id");
      return withRuntime(
        parseOptions(staticCallSchema, options, "Template.get"),
        async (runtime, signal) => {
          const info = await runtime.engine.snapshots.info(wanted, signal);
          if (info.isTemplate) return new Template(runtime, info);
          throw new AgentEnvError(
            "not_found",
            `${JSON.stringify(wanted)} is a snapshot, not a template. Use Snapshot.get.`,
          );
        },
      );
    });
  }

  /** Lists the templates in the home and the store, oldest first. */
  static list(options?: InRuntime & Abortable): R<Template[]> {
    return attempt(() =>
      withRuntime(
        parseOptions(staticCallSchema, options, "Template.list"),
        async (runtime, signal) => {
          const infos = await runtime.engine.snapshots.list(signal);
          return infos.filter((info) => info.isTemplate).map((info) => new Template(runtime, info));
        },
      ),
    );
  }

  /** The template's name, or null if it has none. */
  get name(): string | null {
    return this.snapshot.name;
  }

  /** Keeps `count` sandboxes started for `Sandbox.create` to take. Resolves when all are ready. */
  warm(count: number, options?: Abortable): R<WarmPool> {
    return attempt(() => {
      const size = parseArgument(z.number().int().min(1).max(MAX_WARM), count, "count");
      const o = parseOptions(abortableSchema, options, "warm");
      const { runtime } = this.snapshot;
      return runtime.engine.call(o.signal, async (signal) => {
        await using checkpoint = await openRestorable(runtime.engine, this.id, signal);
        return new WarmPool(
          runtime,
          await WarmGuestPool.open(runtime.engine, checkpoint, size, signal),
        );
      });
    });
  }

  /** Uploads the template to the store, so that other hosts can use it. */
  push(options?: Watchable): R<void> {
    return this.snapshot.push(options);
  }

  /**
   * Deletes the template from the home and the store. Sandboxes and snapshots that were made from
   * it keep working.
   */
  delete(): R<void> {
    return this.snapshot.delete();
  }
}

/**
 * A list of steps that builds a template. Start one with {@link Template.from}.
 *
 * Each method returns a new builder and leaves this one unchanged. Steps run, and invalid arguments
 * are reported, only when you call `build`. Each step's result is cached.
 */
export class TemplateBuilder {
  readonly #base: () => BuilderBase;
  readonly #steps: readonly (BuilderStep | AgentEnvError)[];

  /** @internal */
  constructor(base: () => BuilderBase, steps: readonly (BuilderStep | AgentEnvError)[] = []) {
    this.#base = base;
    this.#steps = steps;
  }

  /**
   * Adds a step that runs a command. A string runs in the image's shell, and an array runs
   * directly. The step keeps its changes to the disk, and processes that it leaves are killed.
   */
  run(command: string | readonly string[], options?: RunStepOptions): TemplateBuilder {
    return this.#with(() => ({
      kind: "run",
      command: parseArgument(commandSchema, command, "the command of run"),
      ...parseOptions(runStepSchema, options, "run"),
    }));
  }

  /**
   * Adds a step that copies a host file, or the contents of a host folder. If `guestPath` is a
   * folder, a file is copied into it.
   */
  copy(hostPath: string, guestPath: string, options?: CopyStepOptions): TemplateBuilder {
    return this.#with(() => copyStep(hostPath, guestPath, options));
  }

  /** Sets environment variables for later steps and for sandboxes. */
  env(variables: Env, options?: EnvStepOptions): TemplateBuilder {
    return this.#with(() => ({
      kind: "env",
      env: parseArgument(envSchema, variables, "the variables of env"),
      ...parseOptions(envStepSchema, options, "env"),
    }));
  }

  /** Sets the working directory for later steps and for sandboxes, and creates it if needed. */
  workdir(path: string, options?: EnvStepOptions): TemplateBuilder {
    return this.#with(() => ({
      kind: "workdir",
      path: parseArgument(pathSchema, path, "the path of workdir"),
      ...parseOptions(envStepSchema, options, "workdir"),
    }));
  }

  /** Sets the user for later steps and for sandboxes: `user` or `user:group`, by name or number. */
  user(user: string): TemplateBuilder {
    return this.#with(() => ({ kind: "user", user: parseArgument(nameSchema, user, "the user") }));
  }

  /** Adds a service, which starts after all other steps. Sandboxes begin with it ready. */
  start(command: string | readonly string[], options?: StartStepOptions): TemplateBuilder {
    return this.#with(() => ({
      kind: "start",
      command: parseArgument(commandSchema, command, "the command of start"),
      ...parseOptions(startStepSchema, options, "start"),
    }));
  }

  /** Names the steps after it, up to the next label, in errors and in progress events. */
  label(text: string): TemplateBuilder {
    return this.#with(() => ({
      kind: "label",
      text: parseArgument(nameSchema, text, "the label"),
    }));
  }

  /**
   * Adds text to the cache key of every later step. Change the text to run those steps again, for
   * example to pick up newer packages.
   */
  cacheKey(text: string): TemplateBuilder {
    return this.#with(() => ({
      kind: "cacheKey",
      text: parseArgument(nameSchema, text, "the cache key"),
    }));
  }

  /**
   * Runs the steps and returns the template. If the base is a template or a snapshot, its machine size, runtime,
   * `entrypoint` and `startServices` are the defaults.
   */
  build(options?: TemplateOptions & BuildOptions): R<Template> {
    return attempt(
      async () => new Template(...(await buildSteps(this.#base(), this.#steps, options))),
    );
  }

  #with(read: () => BuilderStep): TemplateBuilder {
    let step: BuilderStep | AgentEnvError;
    try {
      step = read();
    } catch (thrown) {
      step = toAgentEnvError(thrown);
    }
    return new TemplateBuilder(this.#base, [...this.#steps, step]);
  }
}
