import { resolve } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { z } from "zod";
import { abortableSchema, pathSchema } from "../common/option-schemas.js";
import { attempt } from "../common/result.js";
import { throwIfAborted } from "../common/abort.js";
import { Cleanup } from "../common/cleanup.js";
import { excuseGuest } from "../common/errors.js";
import { parseArgument, parseOptions } from "../common/validate.js";
import { AgentEnvError, Sandbox, unwrap } from "../index.js";
import type { Abortable, ExecResult, R, StartOptions, Template } from "../index.js";
import { HOST_LOGS } from "./compose-file.js";
import type { Environment, McpServer, Step, TaskDefinition } from "./definition.js";
import { findTasks } from "./find.js";
import { runVerifier } from "./grade.js";
import { loadHarborTask } from "./harbor/load.js";
import * as given from "./options.js";
import { TaskStack } from "./stack.js";
import { TaskFolder } from "./task-folder.js";
import { loadTerminalBenchTask } from "./terminal-bench/load.js";

/** One step of a {@link Task}. */
export interface TaskStep {
  readonly name: string;
  readonly instruction: string;
  /** The minimum reward, or the minimum of each named reward, for an episode to continue. */
  readonly minReward: number | Readonly<Record<string, number>> | null;
  readonly agentTimeoutMs: number | null;
  readonly agentUser: string | null;
}

/** The result of running a task's tests on a sandbox. */
export interface Grade {
  /**
   * The main reward. It is 0 if the tests timed out. It is null if the tests wrote several rewards
   * and none is called `reward`.
   */
  reward: number | null;
  /** Every reward that the tests wrote, by name. */
  rewards: Record<string, number>;
  /** What the tests printed. */
  output: string;
  timedOut: boolean;
  /** How long the whole `grade` call took. */
  durationMs: number;
}

const sandboxSchema = z.custom<Sandbox>((value) => value instanceof Sandbox, "expected a Sandbox");

/**
 * A Harbor or Terminal-Bench 1 task: an environment, instructions, tests and an optional solution.
 */
export class Task {
  readonly name: string;
  /** The task's folder, with symbolic links resolved. */
  readonly folder: string;
  /** The instruction for the agent. For a task with several steps, this is the first step's. */
  readonly instruction: string;
  readonly metadata: Record<string, unknown>;
  /** How long the task allows the agent to work, or null. Your harness must enforce it. */
  readonly agentTimeoutMs: number | null;
  /** The user that your harness should run the agent's commands as. Null means the image's user. */
  readonly agentUser: string | null;
  readonly mcpServers: readonly McpServer[];
  /** A folder of the sandbox that holds skills for the agent. */
  readonly skillsDir: string | null;
  /** The task's steps. Most tasks have exactly one. */
  readonly steps: readonly TaskStep[];
  /** Whether an episode's reward is the mean of its steps' rewards, or the last of them. */
  readonly rewardStrategy: "mean" | "final";
  readonly #definition: TaskDefinition;
  readonly #stack: TaskStack;
  readonly #verifierStacks = new Map<Environment, TaskStack>();
  /** If it does not, no call changes the policy that a sandbox has. */
  readonly #changesNetwork: boolean;
  readonly #currentSteps = new WeakMap<Sandbox, Step>();
  #unsupportedError: AgentEnvError | null = null;

  private constructor(folder: string, definition: TaskDefinition, settings: given.TaskSettings) {
    const { environment, steps } = definition;
    this.name = definition.name;
    this.folder = folder;
    this.instruction = steps[0].instruction;
    this.metadata = definition.metadata;
    this.agentTimeoutMs = definition.agentTimeoutMs;
    this.agentUser = definition.agentUser;
    this.mcpServers = definition.mcpServers;
    this.skillsDir = definition.skillsDir;
    this.steps = steps.map(({ name, instruction, minReward, agentTimeoutMs, agentUser }) => {
      return { name, instruction, minReward, agentTimeoutMs, agentUser };
    });
    this.rewardStrategy = definition.rewardStrategy;
    this.#definition = definition;
    this.#stack = new TaskStack(environment, settings);
    for (const own of steps.flatMap(({ verifier }) => verifier.environment ?? [])) {
      this.#verifierStacks.set(own, new TaskStack(own, settings));
    }
    this.#changesNetwork = steps
      .flatMap(({ agentNetwork, verifier }) =>
        verifier.environment ? [agentNetwork] : [agentNetwork, verifier.network],
      )
      .some((policy) => !isDeepStrictEqual(policy, environment.network));
  }

  /** Reads and checks a task's files. It builds nothing, and opens no runtime. */
  static load(folder: string, options?: given.TaskOptions): R<Task> {
    return attempt(() => {
      const path = parseArgument(pathSchema, folder, "the task's folder");
      return Task.#load(path, parseOptions(given.taskOptionsSchema, options, "Task.load"));
    });
  }

  /** Loads every task at or below a folder, in the order of their paths. */
  static list(folder: string, options?: given.TaskOptions): R<Task[]> {
    return attempt(async () => {
      const root = parseArgument(pathSchema, folder, "the folder");
      const o = parseOptions(given.taskOptionsSchema, options, "Task.list");
      const tasks: Task[] = [];
      for (const path of await findTasks(root, o.signal)) tasks.push(await Task.#load(path, o));
      return tasks;
    });
  }

  static async #load(path: string, o: given.TaskSettings): Promise<Task> {
    throwIfAborted(o.signal);
    const folder = await TaskFolder.open(path, o.allowPaths);
    const settings = { ...o, allowPaths: [...folder.allowPaths, HOST_LOGS] };
    const isHarbor = await folder.find("task.toml");
    if (!isHarbor && !(await folder.find("task.yaml"))) {
      const message = `${folder.path} is no task: it has neither task.toml nor task.yaml`;
      throw new AgentEnvError("not_found", message);
    }
    const definition = await (isHarbor ? loadHarborTask : loadTerminalBenchTask)(folder, settings);
    const task = new Task(folder.path, definition, settings);
    await task.#check().catch((error: unknown) => {
      const isRefusal = error instanceof AgentEnvError && error.fault === "caller";
      if (!isRefusal) throw error;
      task.#unsupportedError = error;
    });
    return task;
  }

  /** Why the task cannot run, such as needing a GPU or an unsupported Compose key, or else null. */
  get unsupported(): string | null {
    return this.#unsupportedError?.message ?? null;
  }

  /**
   * Builds the task's template and those of any separate verifiers, or returns the cached one. The
   * template is captured before any service has run.
   */
  template(options?: given.TaskBuildOptions): R<Template> {
    return attempt(() => this.#build(parseOptions(given.buildSchema, options, "task.template")));
  }

  /** Starts a sandbox, starts the task's services in it, and begins the first step. */
  start(options?: StartOptions & Abortable): R<Sandbox> {
    return attempt(async () => {
      const o = parseOptions(given.startSchema, options, "task.start");
      await this.#build({ signal: o.signal });
      return await this.#start(o).catch(excuseGuest);
    });
  }

  /** Copies a step's files into the sandbox, runs its `setup.sh` and waits for its health check. */
  beginStep(sandbox: Sandbox, step: string, options?: Abortable): R<void> {
    return attempt(() => {
      const { signal } = parseOptions(abortableSchema, options, "task.beginStep");
      const next = this.#stepOf(sandbox, parseArgument(z.string(), step, "the step's name"));
      // `start` has begun the first step, so a loop over all steps must not set it up twice.
      if (this.#currentSteps.get(sandbox) === next && next === this.#definition.steps[0]) return;
      return this.#begin(sandbox, next, this.#changesNetwork, signal);
    });
  }

  /** Runs the reference solution in the sandbox itself, and removes its files afterwards. */
  solve(sandbox: Sandbox, options?: given.StepOptions): R<ExecResult> {
    return attempt(() => {
      const o = parseOptions(given.stepSchema, options, "task.solve");
      const { solve, name } = this.#stepOf(sandbox, o.step);
      if (solve) return solve(sandbox, o.signal);
      const what = this.steps.length > 1 ? `Step "${name}" of ${this.name}` : this.name;
      throw new AgentEnvError("not_found", `${what} has no reference solution`);
    });
  }

  /**
   * Runs the tests in a temporary fork, so the sandbox never sees them and keeps running. If the
   * runtime is full, the call waits for capacity. It fails if the tests write no reward.
   */
  grade(sandbox: Sandbox, options?: given.GradeOptions): R<Grade> {
    return attempt(async () => {
      const since = performance.now();
      const o = parseOptions(given.gradeSchema, options, "task.grade");
      const { step, clean, artifactsTo, signal } = o;
      const { verifier } = this.#stepOf(sandbox, step);
      const { rewards, output, timedOut } = await runVerifier(sandbox, {
        verifier,
        stack: verifier.environment ? this.#verifierStacks.get(verifier.environment) : undefined,
        network: this.#changesNetwork && !verifier.environment ? verifier.network : undefined,
        clean,
        artifactsTo: artifactsTo && resolve(artifactsTo),
        signal,
      });
      const durationMs = performance.now() - since;
      if (timedOut) return { reward: 0, rewards: { reward: 0 }, output, timedOut, durationMs };
      const values = Object.values(rewards);
      const reward = rewards.reward ?? (values.length === 1 ? values[0] : null) ?? null;
      return { reward, rewards, output, timedOut, durationMs };
    });
  }

  async #check(): Promise<void> {
    const { needs, steps } = this.#definition;
    if (needs) {
      const message = `${this.name} needs ${needs}, which a sandbox cannot have`;
      throw new AgentEnvError("host_unsupported", message, { fault: "caller" });
    }
    const services = await this.#stack.check();
    for (const stack of this.#verifierStacks.values()) await stack.check();
    const uses = steps.flatMap(({ verifier }) => [...verifier.collect, ...verifier.artifacts]);
    const unknown = uses.find(({ service }) => service !== null && !services.includes(service));
    if (!unknown) return;
    const message = `${this.name} collects from the service "${unknown.service}", which it does not have`;
    throw new AgentEnvError("invalid_argument", message);
  }

  async #build(o: given.TaskBuildOptions): Promise<Template> {
    if (this.#unsupportedError) throw this.#unsupportedError;
    const template = await this.#stack.template(o);
    for (const stack of this.#verifierStacks.values()) await stack.template(o);
    return template;
  }

  async #start(o: StartOptions & Abortable): Promise<Sandbox> {
    await using undo = new Cleanup();
    const sandbox = await this.#stack.start(o);
    undo.defer(() => unwrap(sandbox.kill()));
    const setsNetwork = this.#changesNetwork && !o.network;
    await this.#begin(sandbox, this.#definition.steps[0], setsNetwork, o.signal);
    await unwrap(sandbox.markBaseline({ signal: o.signal }));
    undo.move();
    return sandbox;
  }

  async #begin(
    sandbox: Sandbox,
    step: Step,
    setsNetwork: boolean,
    signal: AbortSignal | undefined,
  ): Promise<void> {
    const { network } = this.#definition.environment;
    if (setsNetwork) await unwrap(sandbox.setNetwork(network, { signal }));
    try {
      await step.setUp?.(sandbox, signal);
    } finally {
      // Also after a failure, or the agent would be left with the wider policy of the set-up.
      if (setsNetwork && sandbox.state === "running") {
        await unwrap(sandbox.setNetwork(step.agentNetwork));
      }
    }
    this.#currentSteps.set(sandbox, step);
  }

  #stepOf(sandbox: Sandbox, name: string | undefined): Step {
    parseArgument(sandboxSchema, sandbox, "the sandbox");
    if (this.#unsupportedError) throw this.#unsupportedError;
    const { steps } = this.#definition;
    const current = steps.length === 1 ? steps[0] : this.#currentSteps.get(sandbox);
    const step = name === undefined ? current : steps.find((each) => each.name === name);
    if (step) return step;
    const names = steps.map((each) => JSON.stringify(each.name)).join(", ");
    const message =
      name === undefined
        ? `Pass "step", since this sandbox has not begun one itself. ${this.name} has ${names}.`
        : `${this.name} has no step ${JSON.stringify(name)}. It has ${names}.`;
    throw new AgentEnvError("invalid_argument", message);
  }
}
