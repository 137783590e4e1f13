import { EventEmitter } from "eventemitter3";
import { z } from "zod";
import { registryLayers } from "../build/overlaybd/remote-layer.js";
import { AgentEnvError, toAgentEnvError } from "../common/errors.js";
import type { Progress } from "../common/progress.js";
import { parseArgument, parseOptions, signalSchema, text } from "../common/validate.js";
import { Engine } from "../machine/engine.js";
import type { LifecycleEvent } from "../machine/lifecycle.js";
import { defaultHome } from "../store/home.js";
import { storeSchema, type StoreOptions } from "../store/objects/options.js";
import { announce } from "./announce.js";
import { collect, gcSchema, type GcOptions, type GcReport } from "./gc.js";
import { examine } from "./host/doctor.js";
import type { HostReport } from "./host/report.js";
import {
  doctorSchema,
  setUp,
  setupSchema,
  type DoctorOptions,
  type SetupOptions,
} from "./host/setup.js";
import { attempt, type R } from "./result.js";

/** What {@link Runtime.open} takes. What is left out comes from `AGENTENV_` variables. */
export interface RuntimeOptions {
  /** Where templates, snapshots and paused sandboxes are kept. Many processes may share it. */
  home?: string;
  vmm?: "auto" | "firecracker" | "qemu";
  transport?: "auto" | "ublk" | "fuse";
  /** `hardware` refuses software emulation, which is no security boundary. */
  isolation?: "any" | "hardware";
  /** How many of its sandboxes may be running or crashed at once. No limit unless given. */
  maxSandboxes?: number;
  /** Where pushed things outlive the host: `s3://bucket/prefix`, or a folder that hosts share. */
  store?: string | StoreOptions;
  /** The most that the home spends on data which it can fetch again. A quarter of its disk unless given. */
  cacheMiB?: number;
}

/** For every static call. */
export interface InRuntime {
  /** Without it, a default runtime opens on first use. */
  runtime?: Runtime;
}

/** What a runtime runs on. */
export interface RuntimeInfo {
  vmm: string;
  accelerator: "kvm" | "tcg";
  transport: string;
}

/** The events of a {@link Runtime}. */
export interface RuntimeEvents {
  /** Trouble that no call could return. */
  warning: [warning: AgentEnvError];
  progress: [progress: Progress];
  lifecycle: [event: LifecycleEvent];
}

/** Below this, the reads that guests have under way would evict each other. */
const LEAST_CACHE_MIB = 16;

const vmmSchema = z.enum(["auto", "firecracker", "qemu"]);
const transportSchema = z.enum(["auto", "ublk", "fuse"]);

const optionsSchema = z.strictObject({
  home: text.pipe(z.string().min(1)).optional(),
  vmm: vmmSchema.optional(),
  transport: transportSchema.optional(),
  isolation: z.enum(["any", "hardware"]).default("any"),
  maxSandboxes: z.number().int().min(1).optional(),
  store: storeSchema.optional(),
  cacheMiB: z
    .number()
    .int()
    .min(LEAST_CACHE_MIB)
    .max(2 ** 32)
    .optional(),
});

function fromEnvironment<T>(schema: z.ZodType<T>, variable: string): T {
  return parseArgument(schema, process.env[variable] || "auto", variable);
}

/** A home, a VMM and a transport, and the owner of the sandboxes that are started on them. */
export class Runtime extends EventEmitter<RuntimeEvents> implements AsyncDisposable {
  static #default: Promise<Runtime> | undefined;
  readonly info: Readonly<RuntimeInfo>;
  readonly #engine: Engine;

  private constructor(engine: Engine) {
    super();
    const { name, accelerator } = engine.driver.identity;
    this.#engine = engine;
    engine.lifecycle.listener = (event) => announce(this, "lifecycle", [event], engine.host.warn);
    this.info = Object.freeze({ vmm: name, accelerator, transport: engine.transports.disks.name });
  }

  static open(options?: RuntimeOptions): R<Runtime> {
    return attempt(() => Runtime.#open(options));
  }

  /** Checks what this host can do, and says how to mend what it cannot. */
  static doctor(options?: DoctorOptions): R<HostReport> {
    return attempt(() => examine(parseOptions(doctorSchema, options, "Runtime.doctor").home));
  }

  /**
   * Builds the native parts, and fetches the guest's kernel and Firecracker, each unless it is there
   * already. It installs no system package, and names those that are missing.
   */
  static setup(options?: SetupOptions): R<HostReport> {
    return attempt(() => setUp(parseOptions(setupSchema, options, "Runtime.setup")));
  }

  /** The runtime that calls use when they are given none. After a `close`, a new one opens. */
  static default(): R<Runtime> {
    return attempt(() => Runtime.resolve(undefined));
  }

  /** @internal */
  static async resolve(given: Runtime | undefined): Promise<Runtime> {
    if (given) return given;
    const opening = (Runtime.#default ??= Runtime.#open());
    const forget = (): void => {
      if (Runtime.#default === opening) Runtime.#default = undefined;
    };
    opening.catch(forget);
    const runtime = await opening;
    if (runtime.#engine.isOpen) return runtime;
    forget();
    return Runtime.resolve(undefined);
  }

  static async #open(options?: RuntimeOptions): Promise<Runtime> {
    const given = parseOptions(optionsSchema, options, "Runtime.open");
    const early: AgentEnvError[] = [];
    let warn = (warning: AgentEnvError): void => void early.push(warning);
    const engine = await Engine.open({
      ...given,
      home: given.home ?? defaultHome(),
      vmm: given.vmm ?? fromEnvironment(vmmSchema, "AGENTENV_VMM"),
      transport: given.transport ?? fromEnvironment(transportSchema, "AGENTENV_TRANSPORT"),
      store:
        given.store ??
        parseArgument(
          storeSchema.optional(),
          process.env.AGENTENV_STORE || undefined,
          "AGENTENV_STORE",
        ),
      warn: (warning) => warn(warning),
    });
    engine.layers.providers.push(registryLayers(engine));
    const runtime = new Runtime(engine);
    if (runtime.info.accelerator === "tcg") {
      const message =
        "No KVM here can run Linux, so guests are emulated: slow, and no security boundary";
      early.push(new AgentEnvError("host_unsupported", message));
    }
    // Once the caller has had a turn to add its listener.
    warn = (warning) => announce(runtime, "warning", [warning]);
    setImmediate(() => early.forEach(warn));
    return runtime;
  }

  /** @internal */
  get engine(): Engine {
    return this.#engine;
  }

  /** The folder that holds its templates, snapshots and paused sandboxes. */
  get home(): string {
    return this.#engine.home.root;
  }

  /** Whether `close` has been called. Every call on it is then `invalid_state`. */
  get closed(): boolean {
    return !this.#engine.isOpen;
  }

  /** Frees what nothing refers to. It is safe beside any other work, on this host or others. */
  gc(options?: GcOptions): R<GcReport> {
    return attempt(() => {
      const o = parseOptions(gcSchema, options, "gc");
      return this.#engine.call(o.signal, (signal) => collect(this.#engine, { ...o, signal }));
    });
  }

  /** Kills its running sandboxes and drops its unnamed snapshots, once the named ones are durable. */
  close(): R<void> {
    return attempt(() => this.#engine.close());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.quietly("close the runtime", this.#engine.close());
  }

  /** @internal For disposers, which never reject. */
  quietly(doing: string, work: Promise<unknown>): Promise<void> {
    return work.then(
      () => undefined,
      (error: unknown) => this.#engine.host.warn(toAgentEnvError(error, doing)),
    );
  }
}

/** @internal */
export const runtimeSchema = z
  .custom<Runtime>((value) => value instanceof Runtime, "expected a Runtime")
  .optional();

/** @internal Runs a static call on the runtime that it names, or on the default one. */
export async function inRuntime<T>(
  o: InRuntime & { signal?: AbortSignal },
  work: (runtime: Runtime, signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const runtime = await Runtime.resolve(o.runtime);
  return runtime.engine.call(o.signal, (signal) => work(runtime, signal));
}

/** @internal */
export const staticSchema = z.strictObject({ runtime: runtimeSchema, signal: signalSchema });
