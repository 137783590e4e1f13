/** What `/metrics` tells Prometheus. */
import type { ServerResponse } from "node:http";
import { Counter, Gauge, Histogram, Registry } from "prom-client";
import type { Fault } from "../index.js";
import type { E2bSandbox } from "./e2b-sandbox.js";

function stateOf({ envd }: E2bSandbox): string {
  if (!envd) return "paused";
  return envd.sandbox.asleep ? "asleep" : "running";
}

export class ServerMetrics {
  readonly #registry = new Registry();
  readonly #requests = new Histogram({
    name: "agentenv_e2b_request_duration_seconds",
    help: "Requests to the E2B handler, from their arrival to the end of the reply",
    labelNames: ["route", "status"],
    buckets: [0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60],
    registers: [this.#registry],
  });
  readonly #builds = new Counter({
    name: "agentenv_e2b_builds_total",
    help: "Template builds that have ended",
    labelNames: ["status"],
    registers: [this.#registry],
  });
  readonly #crashes = new Counter({
    name: "agentenv_e2b_crashes_total",
    help: "Clients' sandboxes that have crashed",
    labelNames: ["fault"],
    registers: [this.#registry],
  });
  readonly #sandboxes = new Gauge({
    name: "agentenv_e2b_sandboxes",
    help: "Clients' sandboxes",
    labelNames: ["state"],
    registers: [this.#registry],
  });

  constructor() {
    // Prometheus sees no increase in a series that first appears at 1.
    for (const fault of ["guest", "host"]) this.#crashes.inc({ fault }, 0);
  }

  /** The caller names the route once it is known, and never with text from the request. */
  timeRequest(response: ServerResponse): (route: string) => void {
    const end = this.#requests.startTimer();
    let route = "other";
    // 499 is the usual code for a client that left before the reply.
    response.once("close", () =>
      end({ route, status: response.headersSent ? response.statusCode : 499 }),
    );
    return (name) => void (route = name);
  }

  readonly countBuild = (status: string): void => this.#builds.inc({ status });

  readonly countCrash = (fault: Fault): void => this.#crashes.inc({ fault });

  async send(response: ServerResponse, sandboxes: Iterable<E2bSandbox>): Promise<void> {
    for (const state of ["running", "asleep", "paused"]) this.#sandboxes.set({ state }, 0);
    for (const each of sandboxes) this.#sandboxes.inc({ state: stateOf(each) });
    const text = await this.#registry.metrics();
    response.writeHead(200, { "content-type": this.#registry.contentType }).end(text);
  }
}
