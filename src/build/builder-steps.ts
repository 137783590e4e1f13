/** What a `TemplateBuilder` has recorded, as a disk and the services to start on it. */
import { realpath } from "node:fs/promises";
import { basename, posix } from "node:path";
import { refuseDownloadedLinks } from "../common/downloaded-links.js";
import { AgentEnvError } from "../common/errors.js";
import { stepError } from "../common/step-errors.js";
import { MiB } from "../common/units.js";
import { hostPathError } from "../common/host-paths.js";
import type { EntrypointOption, ServiceSpec, Startup } from "../store/format/startup.js";
import type { Build } from "./disk/build.js";
import { cacheKey } from "../store/build-cache.js";
import { growTo } from "./disk/recipe.js";
import { cleanRootDisk, diskKey } from "../machine/disk/clean-disks.js";
import { expand } from "./dockerfile/words.js";
import type { PlannedImage } from "./image/convert.js";
import { DEFAULT_PATH, EMPTY_CONFIG } from "../image/oci/image.js";
import { archiveMember } from "./steps/archive-member.js";
import { recipeForStep, type StepOptions } from "./steps/change.js";
import { BuildContext } from "./steps/context.js";
import type { FileSource } from "./steps/file-source.js";
import { destinationOf, summaryOf, type Step } from "./steps/step.js";
import { isComposeStack } from "./template/stack-template.js";

type Command = string | readonly string[];

interface Launch {
  command: Command;
  env?: Record<string, string> | undefined;
  user?: string | undefined;
  cwd?: string | undefined;
}

export type BuilderStep =
  | ({ kind: "run"; timeoutMs?: number | undefined } & Launch)
  | ({
      kind: "start";
      ready?: Command | { port: number } | undefined;
      timeoutMs: number;
      replace?: boolean | undefined;
    } & Launch)
  | {
      kind: "copy";
      from: string;
      to: string;
      chown?: string | undefined;
      chmod?: string | undefined;
      member?: string | undefined;
      cwd?: string | undefined;
      expand?: boolean | undefined;
      keepFolders?: boolean | undefined;
    }
  | { kind: "env"; env: Record<string, string>; expand?: boolean | undefined }
  | { kind: "label" | "cacheKey"; text: string }
  | { kind: "workdir"; path: string; expand?: boolean | undefined }
  | { kind: "user"; user: string };

export interface BuilderPlan extends PlannedImage {
  services: ServiceSpec[];
}

/** A template or a snapshot as something to build on. Its disk carries over, and its services start again. */
export async function planTemplate(
  { engine, signal }: Build,
  id: string,
  diskBytes?: number,
): Promise<BuilderPlan & { entrypoint?: EntrypointOption; startServices?: Startup["when"] }> {
  const { shape, context } = (await engine.snapshots.info(id)).metadata;
  if (isComposeStack(context)) {
    const message = `Cannot add steps to ${id}: it is a Compose stack. Add the steps to a service's Dockerfile`;
    throw new AgentEnvError("invalid_argument", message);
  }
  const { env, user, cwd } = context.image;
  const open = async (): ReturnType<typeof cleanRootDisk> => {
    await using checkpoint = await engine.snapshots.open(id, signal);
    return await cleanRootDisk(engine, checkpoint, signal);
  };
  const key = cacheKey("template", await diskKey(engine, id));
  const own = { key, size: shape.diskMiB * MiB, below: null, open };
  const {
    shell = EMPTY_CONFIG.shell,
    services = [],
    container = EMPTY_CONFIG.container,
    entrypoint,
  } = context.build ?? {};
  return {
    recipe: growTo(own, diskBytes),
    config: { env, user, workdir: cwd, shell, onBuild: [], container },
    services,
    entrypoint,
    startServices: context.startup?.when,
  };
}

function detailOf(action: BuilderStep): string {
  if ("command" in action) return [action.command].flat().join(" ");
  if ("from" in action) return action.from;
  return "path" in action ? action.path : "";
}

/** The step with the variables in its text replaced, if it asks for that. */
function expanded(action: BuilderStep, env: Record<string, string>, label: string): BuilderStep {
  if (!("expand" in action) || !action.expand) return action;
  const known = new Map([["PATH", DEFAULT_PATH], ...Object.entries(env)]);
  const replace = (text: string): string => expand(text, known, { escape: "", quotes: false });
  try {
    if (action.kind === "workdir") return { ...action, path: replace(action.path) };
    if (action.kind === "copy") {
      const chown = action.chown && replace(action.chown);
      return { ...action, to: replace(action.to), chown };
    }
    const values = Object.entries(action.env).map(([name, text]) => [name, replace(text)] as const);
    return { ...action, env: Object.fromEntries(values) };
  } catch (thrown) {
    throw stepError(label, thrown);
  }
}

export async function planBuilderSteps(
  build: Build,
  base: BuilderPlan,
  actions: readonly BuilderStep[],
  o: Omit<StepOptions, "resolve">,
): Promise<BuilderPlan> {
  let { recipe } = base;
  const config = { ...base.config };
  const services = [...base.services];
  const argvOf = (command: Command): string[] =>
    typeof command === "string" ? [...config.shell, command] : [...command];
  const launch = ({
    command,
    env,
    user = config.user,
    cwd = "",
  }: Launch): Pick<ServiceSpec, "argv" | "env" | "user" | "cwd"> => ({
    argv: argvOf(command),
    env: { ...config.env, ...env },
    user,
    cwd: posix.resolve(config.workdir, cwd),
  });
  let [givenLabel, extraKey]: (string | undefined)[] = [];
  const add = async (step: Step, hostPath = "", member?: string): Promise<void> => {
    const resolve = async (): Promise<FileSource> => {
      const fail = (thrown: unknown): never => {
        throw hostPathError(thrown, `read ${hostPath}`);
      };
      await refuseDownloadedLinks(hostPath).catch(fail);
      const root = await realpath(hostPath).catch(fail);
      if (member !== undefined) return archiveMember(root, member, recipe.size);
      return new BuildContext(root, root);
    };
    recipe = await recipeForStep(build, recipe, { ...step, cacheKey: extraKey }, { ...o, resolve });
  };

  for (const [index, written] of actions.entries()) {
    const label =
      givenLabel ?? `Step ${index + 1} (${summaryOf(`${written.kind} ${detailOf(written)}`)})`;
    const action = expanded(written, config.env, label);
    if ("text" in action) {
      if (action.kind === "label") givenLabel = action.text;
      else extraKey = cacheKey(extraKey, action.text);
    } else if (action.kind === "env") config.env = { ...config.env, ...action.env };
    else if (action.kind === "user") config.user = action.user;
    else if (action.kind === "workdir") {
      config.workdir = posix.resolve(config.workdir, action.path);
      await add({ label, kind: "folder", path: config.workdir, user: config.user });
    } else if (action.kind === "run") {
      await add({
        label,
        kind: "run",
        ...launch(action),
        network: true,
        mounts: [],
        timeoutMs: action.timeoutMs,
      });
    } else if (action.kind === "start") {
      const { ready: given, timeoutMs } = action;
      const ready =
        given === undefined
          ? null
          : typeof given === "object" && "port" in given
            ? given.port
            : argvOf(given);
      if (action.replace) services.length = 0;
      services.push({ label, ...launch(action), ready, timeoutMs });
    } else {
      const { from, to, chown, chmod, member, cwd = "" } = action;
      const place = destinationOf(posix.resolve(config.workdir, cwd), to);
      const what = {
        from: { context: true as const },
        sources: [{ wholeAs: basename(member ?? from) }],
        exclude: [],
        parents: false,
        ...(action.keepFolders && { keepFolders: true as const }),
      };
      await add({ label, kind: "copy", ...what, ...place, chown, chmod }, from, member);
    }
  }
  return { recipe, config, services };
}
