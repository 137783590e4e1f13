import { resolve } from "node:path";
import { z } from "zod";
import { planImage } from "../../build/image/convert.js";
import { planBuilderSteps, planTemplate, type BuilderStep } from "../../build/builder-steps.js";
import { parseChmod } from "../../build/steps/chmod.js";
import { isComposeStack, stackTemplate } from "../../build/template/stack-template.js";
import type { AgentEnvError } from "../../common/errors.js";
import { pathSchema } from "../../common/option-schemas.js";
import { guardListener } from "../../common/progress.js";
import {
  durationSchema,
  envSchema,
  parseArgument,
  parseOptions,
  type Env,
} from "../../common/validate.js";
import { imageTemplate } from "../../compose/image-template.js";
import { checkResize } from "../../machine/disk/boot.js";
import type { SnapshotMetadata } from "../../store/checkpoint.js";
import { imageOptions, runBuild, machineSchema, type BuiltTemplate } from "./build.js";
import { commandSchema, nameSchema, portSchema } from "../guest/schemas.js";
import { buildShape, type BuildOptions } from "../options/image.js";
import type { TemplateOptions } from "../options/machine.js";
import type { Runtime } from "../runtime.js";

/** Options for {@link TemplateBuilder.run}. They apply to that step only. */
export interface RunStepOptions {
  /** Environment variables to add for this command. */
  env?: Env;
  /** The user to run as. Defaults to the builder's current user. */
  user?: string;
  /** The working directory. Defaults to the builder's current one. */
  cwd?: string;
  /** Fails the build if the command runs longer than this. There is no limit by default. */
  timeoutMs?: number;
}

/** Options for {@link TemplateBuilder.start}. */
export interface StartStepOptions extends RunStepOptions {
  /**
   * The readiness check: a command that is repeated until it exits with 0, or a port that must
   * accept a connection.
   */
  ready?: string | readonly string[] | { port: number };
  /** How long the service may take to become ready. Defaults to two minutes. */
  timeoutMs?: number;
  /** Drops the services of earlier `start` steps, and those of the base template. */
  replace?: boolean;
}

/** Options for {@link TemplateBuilder.env} and {@link TemplateBuilder.workdir}. */
export interface EnvStepOptions {
  /** Replaces `$NAME` and `${NAME:-default}`, using the variables set before this step. */
  expand?: boolean;
}

/** Options for {@link TemplateBuilder.copy}. */
export interface CopyStepOptions {
  /** The owner of the copied files: `user` or `user:group`, by name or number. Defaults to root. */
  chown?: string;
  /**
   * The mode of the copied files, such as `0o755` or `"u+x"`. Defaults to their mode on the host.
   */
  chmod?: number | string;
  /**
   * Reads the host file as a tar archive, plain or compressed, and copies this file or folder out of
   * it. `"."` is the whole archive. Nothing is unpacked on the host, so it may be untrusted.
   */
  member?: string;
  /** Where a relative guest path starts. Defaults to the builder's working directory. */
  cwd?: string;
  /** Replaces `$NAME` and `${NAME:-default}` in the guest path and in `chown`. */
  expand?: boolean;
  /** Folders that exist already keep their owner and mode. By default only the destination does. */
  keepFolders?: boolean;
}

/** @internal An image reference, or a template or snapshot with the runtime that knows it. */
export type BuilderBase = string | { id: string; runtime: Runtime };

/** @internal */
export const runStepSchema = z.strictObject({
  env: envSchema.optional(),
  user: nameSchema.optional(),
  cwd: pathSchema.optional(),
  timeoutMs: durationSchema.optional(),
});
/** @internal */
export const startStepSchema = runStepSchema.extend({
  ready: z.union([commandSchema, z.strictObject({ port: portSchema })]).optional(),
  timeoutMs: durationSchema.default(120_000),
  replace: z.boolean().optional(),
});
/** @internal */
export const envStepSchema = z.strictObject({ expand: z.boolean().optional() });
const copySchema = envStepSchema.extend({
  cwd: pathSchema.optional(),
  keepFolders: z.boolean().optional(),
  member: pathSchema.optional(),
  chown: nameSchema.optional(),
  chmod: z
    .union([
      z.string(),
      z
        .int()
        .min(0)
        .max(0o7777)
        .transform((mode) => mode.toString(8)),
    ])
    .optional(),
});
const buildSchema = machineSchema.extend(buildShape);

/** @internal */
export function copyStep(hostPath: string, guestPath: string, options: unknown): BuilderStep {
  const from = resolve(parseArgument(pathSchema, hostPath, "the host path of copy"));
  const to = parseArgument(pathSchema, guestPath, "the guest path of copy");
  const o = parseOptions(copySchema, options, "copy");
  if (o.chmod !== undefined) parseChmod(o.chmod);
  return { kind: "copy", from, to, ...o };
}

/** @internal Runs a builder's steps. An error among them stands for a step with a bad argument. */
export async function buildSteps(
  base: BuilderBase,
  given: readonly (BuilderStep | AgentEnvError)[],
  options?: TemplateOptions & BuildOptions,
): Promise<BuiltTemplate> {
  const actions = given.map((action) => {
    if (action instanceof Error) throw action;
    return action;
  });
  const o = parseOptions(buildSchema, options, "build");
  let stack: SnapshotMetadata | undefined;
  let builtFrom = typeof base === "string" ? base : base.id;
  if (typeof base !== "string") {
    o.runtime ??= base.runtime;
    const { metadata, name, isTemplate } = await o.runtime.engine.snapshots.info(base.id, o.signal);
    builtFrom = name ?? builtFrom;
    const { shape, context } = metadata;
    if (!isTemplate) checkResize(shape, o);
    if (isComposeStack(context) && actions.length === 0) stack = metadata;
    for (const key of ["vcpus", "memoryMiB", "driveSlots"] as const)
      o[key] = options?.[key] ?? shape[key];
  }
  const image = imageOptions(o);
  const steps = { network: o.network, onOutput: guardListener(o.onOutput) };
  return runBuild(o, builtFrom, async (build) => {
    if (stack) return stackTemplate(build, stack, { ...o, ...steps });
    const start: Awaited<ReturnType<typeof planTemplate>> =
      typeof base === "string"
        ? { ...(await planImage(build, base, image)), services: [] }
        : await planTemplate(build, base.id, image.diskBytes);
    const root = await planBuilderSteps(build, start, actions, steps);
    return imageTemplate(build, root, {
      ...steps,
      name: o.name,
      services: root.services,
      entrypoint: o.entrypoint ?? start.entrypoint,
      startServices: o.startServices ?? start.startServices,
    });
  });
}
