import { readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { Cleanup } from "../common/cleanup.js";
import { AgentEnvError, ignoring } from "../common/errors.js";
import { isId } from "../common/ids.js";
import type { Home } from "./home.js";
import { manifestSchema } from "./manifest.js";
import { encodeRecord, readOrWarn, readRecord } from "./record.js";

/** What a sandbox keeps for life, whatever it is rolled back to. */
export const sandboxFactsSchema = z.object({
  id: z.string(),
  createdAt: z.iso.datetime(),
  metadata: z.record(z.string(), z.string()),
  /** Its place among the children of the fork that made it. */
  forkIndex: z.number().int().nullable(),
});
export type SandboxFacts = z.infer<typeof sandboxFactsSchema>;

const ttlSchema = z.object({
  /** Of running time. Null if it has no TTL. */
  leftMs: z.number().nonnegative().nullable(),
  onExpire: z.enum(["pause", "kill"]),
});
export type TtlRecord = z.infer<typeof ttlSchema>;

export const pausedRecordSchema = z.object({
  ttl: ttlSchema,
  facts: sandboxFactsSchema,
  manifest: manifestSchema,
});
export type PausedRecord = z.infer<typeof pausedRecordSchema>;

const claimSchema = z.object({ facts: sandboxFactsSchema, state: z.enum(["running", "crashed"]) });

export interface ListedSandbox {
  facts: SandboxFacts;
  state: "running" | "paused" | "crashed";
}

export function noSuchSandbox(id: string): AgentEnvError {
  return new AgentEnvError("not_found", `There is no sandbox ${JSON.stringify(id)}`);
}

/**
 * Which sandboxes a home has. A runtime claims one with a file in its own folder, which counts for
 * as long as that runtime lives. A pause leaves a durable record, which stays through a resume: so
 * a sandbox whose owner dies is simply paused again, at that point.
 */
export class SandboxRecords {
  readonly #home: Home;

  constructor(home: Home) {
    this.#home = home;
  }

  /** For a sandbox that is new, or ours already. */
  async claim(facts: SandboxFacts, state: "running" | "crashed" = "running"): Promise<void> {
    const path = join(this.#home.own.path, facts.id);
    await this.#home.write(path, encodeRecord({ facts, state }), { durable: false });
  }

  async release(id: string): Promise<void> {
    await rm(join(this.#home.own.path, id), { force: true });
  }

  /** Claims a paused sandbox. Of any number of callers, one succeeds. */
  async claimPaused(id: string, signal?: AbortSignal): Promise<PausedRecord> {
    await using _ = await this.#lockUnclaimed(id, signal);
    const record = await readRecord(this.#home.path("paused", id), pausedRecordSchema);
    if (!record) throw noSuchSandbox(id);
    await this.claim(record.facts);
    return record;
  }

  /** The caller has the claim, and holds the manifest's layers. */
  async writePaused(record: PausedRecord): Promise<void> {
    await this.#home.write(this.#home.path("paused", record.facts.id), encodeRecord(record));
  }

  /** Forgets a sandbox that is ours. True if it had been paused. */
  async removeClaimed(id: string): Promise<boolean> {
    const wasPaused = await this.#home.remove(this.#home.path("paused", id));
    await this.release(id);
    return wasPaused;
  }

  async removePaused(id: string): Promise<void> {
    await using _ = await this.#lockUnclaimed(id);
    if (!(await this.#home.remove(this.#home.path("paused", id)))) throw noSuchSandbox(id);
  }

  /** Oldest first. */
  async list(): Promise<ListedSandbox[]> {
    const listed = new Map<string, ListedSandbox>();
    // Claims first: a pause writes its record before it gives up its claim.
    for (const path of await this.#claims()) {
      const claim = await readOrWarn(this.#home.host, path, claimSchema);
      if (claim) listed.set(claim.facts.id, claim);
    }
    for (const id of await this.#home.list("paused")) {
      if (listed.has(id)) continue;
      const record = await readOrWarn(
        this.#home.host,
        this.#home.path("paused", id),
        pausedRecordSchema,
      );
      if (record) listed.set(id, { facts: record.facts, state: "paused" });
    }
    return [...listed.values()].sort((a, b) => a.facts.createdAt.localeCompare(b.facts.createdAt));
  }

  /** The paths of the claims of live runtimes. */
  async #claims(): Promise<string[]> {
    const paths: string[] = [];
    for (const runtime of await this.#home.list("runtimes")) {
      if (!(await this.#home.isAlive(runtime))) continue;
      const folder = this.#home.path("runtimes", runtime);
      const names = (await readdir(folder).catch(ignoring("ENOENT"))) ?? [];
      paths.push(...names.filter((name) => isId("sbx", name)).map((name) => join(folder, name)));
    }
    return paths;
  }

  async #lockUnclaimed(id: string, signal?: AbortSignal): Promise<AsyncDisposable> {
    if (!isId("sbx", id)) throw noSuchSandbox(id);
    await using undo = new Cleanup();
    undo.use(await this.#home.lock(id, signal));
    const claim = (await this.#claims()).find((path) => path.endsWith(id));
    if (!claim) return undo.move();
    const where = claim.startsWith(this.#home.own.path) ? "this" : "another";
    throw new AgentEnvError(
      "invalid_state",
      `Sandbox ${id} is not paused: ${where} runtime has it`,
    );
  }
}
