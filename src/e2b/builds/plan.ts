/** Turns E2B's build steps into the library's, with the meaning that they have on E2B. */
import { posix } from "node:path";
import type { TemplateBuilder } from "../../index.js";
import { HttpError } from "../http.js";
import type { CommandDefaults } from "../label.js";
import type { CacheKeys } from "./cache-keys.js";
import * as commands from "./guest-commands.js";
import type { BuildDefinition, BuildStep } from "./requests.js";
import type { Uploads } from "./uploads.js";

/** E2B's own limits. */
const STEP_TIMEOUT_MS = 3600_000;
const READY_TIMEOUT_MS = 600_000;
const MAX_SUMMARY_LENGTH = 120;
const ENV = { E2B_SANDBOX: "true" };
const AS_ROOT = { user: "root", cwd: "/", timeoutMs: STEP_TIMEOUT_MS };

/** One line of a build, as the client counts them. */
export interface Phase {
  /** `base`, the number of a step, or `finalize`. The SDKs find the caller's source line by it. */
  step: string;
  label: string;
  /** For a command that names its user: what E2B says if there is no such user. Clients match it. */
  unknownUserMessage?: string;
}

export interface BuildPlan {
  builder: TemplateBuilder;
  defaults: CommandDefaults;
  phases: Phase[];
}

export interface PlanInputs {
  base: TemplateBuilder;
  /** Of a base that a client built, which has been prepared already. */
  inherited: CommandDefaults | undefined;
  uploads: Uploads;
  cacheKeys: CacheKeys;
  offline: boolean;
}

/** The SDK has matched the pattern already, so what counts is the folder above its first wildcard. */
function sourceOf(pattern: string): string {
  const parts = pattern.split("/");
  const wildcard = parts.findIndex((part) => /[*?[{]/.test(part));
  return posix.join(".", ...(wildcard < 0 ? parts : parts.slice(0, wildcard)));
}

/** E2B expands variables in a shell of root's. */
function withHome(text = ""): string {
  return text.replace(/\$HOME\b|\$\{HOME\}/g, () => "${HOME:-/root}");
}

function variablesOf(args: string[]): Record<string, string> {
  return Object.fromEntries(
    args.flatMap((name, index) => (index % 2 === 0 ? [[name, withHome(args[index + 1])]] : [])),
  );
}

async function addCopy(
  { builder, defaults }: BuildPlan,
  { args: [source, target, owner, mode], filesHash }: Extract<BuildStep, { type: "COPY" }>,
  uploads: Uploads,
): Promise<TemplateBuilder> {
  const archive = await uploads.use(filesHash);
  if (!archive) throw new HttpError(400, `The files of COPY ${source} have not been uploaded`);
  const options = {
    member: sourceOf(source),
    chown: owner || defaults.user,
    chmod: mode || undefined,
    expand: true,
    keepFolders: true,
  };
  const to = withHome(target);
  if (target.startsWith("/") || defaults.workdir) return builder.copy(archive, to, options);
  // A ".." would start from the link, and not from the home.
  if (target.split("/").includes("..")) {
    throw new HttpError(400, `The destination ${JSON.stringify(target)} needs a WORKDIR before it`);
  }
  return builder
    .run(commands.LINK_HOME)
    .copy(archive, to, { ...options, cwd: commands.HOME_LINK })
    .run(commands.UNLINK_HOME, AS_ROOT);
}

async function addStep(
  plan: BuildPlan,
  step: BuildStep,
  uploads: Uploads,
): Promise<TemplateBuilder> {
  const { builder, defaults } = plan;
  switch (step.type) {
    case "RUN": {
      const [text, user] = step.args;
      const phase = plan.phases.at(-1);
      if (phase && user) {
        phase.unknownUserMessage = `failed to run command '${text}': command failed: unauthenticated: invalid username: '${user}'`;
      }
      const command = commands.inLoginShell(text, { atHome: !defaults.workdir });
      return builder.run(command, {
        user: user || undefined,
        env: ENV,
        timeoutMs: STEP_TIMEOUT_MS,
      });
    }
    case "COPY":
      return addCopy(plan, step, uploads);
    case "ENV":
    case "ARG":
      return builder.env(variablesOf(step.args), { expand: true });
    case "WORKDIR":
      [defaults.workdir] = step.args;
      return builder.workdir(withHome(defaults.workdir), { expand: true });
    case "USER": {
      [defaults.user] = step.args;
      const [name = ""] = defaults.user.split(":");
      const mayBeNew = name !== "root" && !/^\d+$/.test(name);
      return (mayBeNew ? builder.run(commands.addUser(name), AS_ROOT) : builder).user(
        defaults.user,
      );
    }
  }
}

/** As on E2B, an image's own USER and WORKDIR do not count. */
function prepareBase(base: TemplateBuilder, offline: boolean): TemplateBuilder {
  const withTools = offline ? base : base.run(commands.INSTALL_TOOLS, AS_ROOT);
  return withTools.run(commands.PREPARE_SYSTEM, AS_ROOT).user("root").workdir("/").user("user");
}

export async function planBuild(
  definition: BuildDefinition,
  inputs: PlanInputs,
): Promise<BuildPlan> {
  const { steps, startCmd, readyCmd, force } = definition;
  const { base, inherited, uploads, cacheKeys, offline } = inputs;
  const plan: BuildPlan = { builder: base, defaults: { user: "user", ...inherited }, phases: [] };
  const begin = async (
    step: string,
    text: string,
    inputs: unknown,
    skipCache = false,
  ): Promise<void> => {
    const count = /^\d/.test(step) ? `${step}/${steps.length}` : step;
    const label = `[${count}] ${text.replace(/\s+/g, " ").slice(0, MAX_SUMMARY_LENGTH)}`;
    const key = await cacheKeys.next(inputs, skipCache);
    plan.phases.push({ step, label });
    plan.builder = (key ? plan.builder.cacheKey(key) : plan.builder).label(label);
  };

  const from = definition.fromImage
    ? `FROM ${definition.fromImage}`
    : `FROM TEMPLATE ${definition.fromTemplate}`;
  await begin("base", from, from, force);
  if (!inherited) plan.builder = prepareBase(plan.builder, offline);

  for (const [index, step] of steps.entries()) {
    // Variables may be secrets, and logs get passed around.
    const shown =
      step.type === "ENV" || step.type === "ARG" ? Object.keys(variablesOf(step.args)) : step.args;
    await begin(
      `${index + 1}`,
      [step.type, ...shown].join(" ").trim(),
      { ...step, force: false },
      step.force,
    );
    plan.builder = await addStep(plan, step, uploads);
  }

  await begin("finalize", startCmd ? `START ${startCmd}` : "Finish the template", null);
  plan.builder = plan.builder.run(commands.OPEN_FOLDERS, AS_ROOT);
  if (startCmd || readyCmd) {
    const where = { atHome: !plan.defaults.workdir };
    plan.builder = plan.builder.start(commands.inLoginShell(startCmd || "true", where), {
      ready: readyCmd ? commands.inLoginShell(commands.withoutSs(readyCmd), where) : undefined,
      env: ENV,
      timeoutMs: READY_TIMEOUT_MS,
      replace: true,
    });
  }
  return plan;
}
