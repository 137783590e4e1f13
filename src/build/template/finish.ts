/** The last part of a build: a guest on the finished disk, its services, and its capture. */
import { abortable } from "../../common/abort.js";
import { checkEnvironment } from "../../common/command-limits.js";
import type { NetworkPolicy } from "../../network/policy.js";
import type { Checkpoint } from "../../store/checkpoint.js";
import { servicesRunInTemplate, type GuestContext } from "../../store/format/manifest.js";
import type { EntrypointOption, ServiceSpec, Startup } from "../../store/format/startup.js";
import { finishTemplate } from "../../machine/disk/template-guest.js";
import type { Build } from "../disk/build.js";
import type { DiskRecipe } from "../disk/recipe.js";
import type { BuildVm } from "../disk/build-vm.js";
import type { ImageConfig } from "../../image/oci/image.js";
import { planEntrypoint } from "../services/entrypoint.js";
import { IDLE_WAIT_MS } from "../../machine/services/readiness.js";
import { makeFolders } from "../steps/folders.js";
import { preloadShell } from "./preload.js";

export interface FinishOptions {
  name?: string | undefined;
  entrypoint?: EntrypointOption | undefined;
  /** Started in order, after the entry point, and left running. */
  services?: ServiceSpec[];
  startServices?: Startup["when"] | undefined;
  /** What the services have while they start in the build. */
  network: NetworkPolicy;
  onOutput?: ((text: string) => void) | undefined;
}

/** What the template of one image records. */
export function templateContext(config: ImageConfig, finish: FinishOptions): GuestContext {
  const { entrypoint: option, services = [], startServices: when = "build" } = finish;
  checkEnvironment(config.env, "make a template in which no command could start");
  const image = { env: config.env, user: config.user || "root", cwd: config.workdir };
  const build = { shell: config.shell, services, container: config.container, entrypoint: option };
  if (!option && when === "build") return { image, env: {}, build };
  const entrypoint = option ? planEntrypoint(config, option) : undefined;
  const longestMs = (typeof option === "object" && option.timeoutMs) || IDLE_WAIT_MS;
  const idleWaitMs = entrypoint?.ready === null ? longestMs : 0;
  return { image, env: {}, build, startup: { when, entrypoint, idleWaitMs } };
}

/** The network that matters to a template's content: none, unless services start in the build. */
export function startupNetwork(
  context: GuestContext,
  { network }: Pick<FinishOptions, "network">,
): NetworkPolicy {
  return servicesRunInTemplate(context) ? network : "off";
}

/** For a template that is no stack. The caller disposes of the result. */
export async function captureImage(
  build: Build,
  recipe: DiskRecipe,
  context: GuestContext,
  finish: FinishOptions,
): Promise<Checkpoint> {
  await using buildVm = await build.openBuildVm(await build.make(recipe));
  await buildVm.mountSystemFolders();
  await abortable(buildVm.guest.mountModules(), build.signal);
  await abortable(makeFolders(buildVm.guest, context.image.cwd), build.signal);
  await preloadShell(buildVm.guest, build.signal);
  return await startAndCapture(build, buildVm, { recipe, context }, finish);
}

/** The caller disposes of the result. */
export function startAndCapture(
  build: Build,
  buildVm: BuildVm,
  { recipe, context }: { recipe: DiskRecipe; context: GuestContext },
  finish: FinishOptions,
): Promise<Checkpoint> {
  return finishTemplate(build.engine, buildVm.session, {
    shape: build.shapeFor(recipe),
    context,
    stackLayout: buildVm.stackLayout,
    network: finish.network,
    onOutput: finish.onOutput,
    onStart: (item) => build.progress({ phase: "step", item, doneBytes: 0, totalBytes: null }),
    signal: build.signal,
  }).catch((thrown: unknown) => build.failIn(buildVm, { recipe, context }, thrown));
}
