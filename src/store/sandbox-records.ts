import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { ignore } from "../common/async.js";
import { Cleanup } from "../common/cleanup.js";
import { AgentEnvError, hasCode, ignoreCodes, ignoreErrno } from "../common/errors.js";
import { isId } from "../common/ids.js";
import { changeLabels, type LabelChanges, type Labels } from "../common/labels.js";
import type { Home } from "./home/home.js";
import type { LayerStore } from "./home/layers.js";
import { OwnClaims } from "./home/own-claims.js";
import {
  claimSchema,
  listedAs,
  noSuchSandbox,
  pausedRecordSchema,
  summaryOf,
} from "./format/paused-record.js";
import type {
  ListedSandbox,
  MachineSummary,
  PausedRecord,
  Pushed,
  SandboxIdentity,
} from "./format/paused-record.js";
import { encodeRecord, readRecord, warnOfUnreadable } from "./format/record.js";
import { takeWithoutStore, type TakeOptions } from "./remote/pushed-sandboxes.js";
import type { PushOptions } from "./remote/remote-layers.js";
import type { RemoteStore } from "./remote/remote-store.js";
import { noStore } from "./remote/store-client.js";
import type { Sweeper } from "./home/sweeper.js";

/**
 * Which sandboxes a home has. A runtime claims one with a file in its own folder, which counts for
 * as long as that runtime lives. A pause leaves a durable record, which stays through a resume: so
 * a sandbox whose owner dies is simply paused again, at that point.
 */
export class SandboxRecords {
  readonly #home: Home;
  readonly #remote: RemoteStore | null;
  readonly #sweeper: Sweeper;
  readonly #own: OwnClaims;

  constructor(home: Home, { remote, sweeper }: LayerStore) {
    this.#home = home;
    this.#remote = remote;
    this.#sweeper = sweeper;
    this.#own = new OwnClaims(home);
  }

  /** For a sandbox that is new, or ours already. */
  claim(identity: SandboxIdentity, machine?: MachineSummary): Promise<void> {
    return this.#own.write({ facts: identity, state: "running", machine });
  }

  /** For a sandbox that is ours: what listings are to say about it from now on. */
  describe(id: string, machine: MachineSummary): void {
    this.#own.describe(id, machine);
  }

  /** For a sandbox that is ours. Its last pause gets the facts too, since it may come back to that. */
  async update(facts: SandboxIdentity, state: "running" | "crashed"): Promise<void> {
    const paused = await this.#readIfValid(facts.id);
    if (paused) await this.#write({ ...paused, facts });
    await this.#own.write({ facts, state });
  }

  /** Gives all of its labels. */
  async labelPaused(id: string, changes: LabelChanges, signal?: AbortSignal): Promise<Labels> {
    await using _ = await this.#lockUnclaimed(id, signal);
    const local = await this.#read(id);
    if (local && !this.#remote) takeWithoutStore(local, {});
    const stored = await this.#remote?.sandboxes.changeLabels(id, local, changes, signal);
    const metadata = stored ?? (local && changeLabels(local.facts.metadata, changes));
    if (!metadata) throw noSuchSandbox(id);
    if (local) await this.#write({ ...local, facts: { ...local.facts, metadata } });
    return metadata;
  }

  async release(id: string): Promise<void> {
    if (this.#remote) await this.#home.inBackground(`offer ${id} again`, this.#offerAgain(id));
    await this.#own.remove(id);
  }

  /** Claims a paused sandbox. Of any number of callers, on any hosts, one succeeds. */
  async claimPaused(id: string, o: TakeOptions): Promise<PausedRecord> {
    await using _ = await this.#lockUnclaimed(id, o.signal);
    const local = await this.#read(id).catch(async (error: unknown) => {
      // While it is on offer, the store has the same pause.
      const stored = hasCode(error, "corrupt") && this.#remote?.sandboxes.log.latest(id, o.signal);
      if (stored && (await stored.catch(ignore))?.claim === null) return null;
      throw error;
    });
    const record = await this.#take(id, local, o);
    await this.claim(record.facts, summaryOf(record.manifest));
    return record;
  }

  /**
   * Runs `work` on the latest pause of a sandbox, which nobody here can claim meanwhile. Other hosts
   * can, if it is on offer. `confirm` then throws.
   */
  async whilePaused<T>(
    id: string,
    signal: AbortSignal | undefined,
    work: (
      record: PausedRecord,
      o: { isOnOffer: boolean; confirm(): Promise<void> },
    ) => T | Promise<T>,
  ): Promise<T> {
    await using _ = await this.#lockUnclaimed(id, signal);
    const local = await this.#read(id);
    const readOffer = async (): Promise<PausedRecord | undefined> =>
      (await this.#remote?.sandboxes.offerOf(id, local, signal))?.record;
    const offered = await readOffer();
    const record = offered ?? local;
    if (!record) throw noSuchSandbox(id);
    const confirm = async (): Promise<void> => {
      if (!offered || (await readOffer())?.manifest.id === offered.manifest.id) return;
      throw new AgentEnvError("invalid_state", `Another host has just resumed sandbox ${id}`);
    };
    return await work(record, { isOnOffer: offered !== undefined, confirm });
  }

  /** The caller has the claim, and holds the manifest's layers. */
  async writePaused(record: PausedRecord): Promise<void> {
    const { id } = record.facts;
    const before = (await this.#readIfValid(id))?.pushed;
    // One that is still on offer was taken by force without its store, and is now only ours.
    const isOurs = before && before.state !== "offered";
    await this.#write({ ...record, pushed: isOurs ? { ...before, state: "ahead" } : undefined });
  }

  /** Throws at once if there is no store. The result sends the sandbox there once it is paused. */
  pusher(id: string): (o: PushOptions) => Promise<void> {
    const remote = this.#remote;
    if (!remote) throw noStore(`push ${id}`);
    return (o) =>
      this.whilePaused(id, o.signal, async (record, { isOnOffer }) => {
        if (!isOnOffer) await remote.sandboxes.offer(record, o);
      });
  }

  /** Forgets a sandbox that is ours. True if it had been paused. */
  async removeClaimed(id: string): Promise<boolean> {
    const record = this.#remote && (await this.#readIfValid(id));
    if (this.#remote && record?.pushed) {
      const ending = this.#remote.sandboxes.end(record);
      await this.#home.inBackground(`remove ${id} from the store`, ending);
    }
    const wasPaused = await this.#home.remove(this.#home.path("paused", id));
    await this.release(id);
    return wasPaused;
  }

  async removePaused(id: string, o: TakeOptions = {}): Promise<void> {
    await using _ = await this.#lockUnclaimed(id, o.signal);
    const [path, sandboxes] = [this.#home.path("paused", id), this.#remote?.sandboxes];
    const local = await this.#readIfValid(id);
    if (o.force && (await sandboxes?.log.latestBytes(id, o.signal))) {
      await sandboxes?.log.remove(id);
    } else if (!local && (await this.#home.remove(path))) {
      return;
    } else {
      const record = await this.#take(id, local, o);
      if (record.pushed) await sandboxes?.end(record);
    }
    await this.#home.remove(path);
  }

  /** The paused sandboxes that other hosts have taken on from the store. */
  async stale(signal?: AbortSignal): Promise<string[]> {
    const stale: string[] = [];
    for (const id of this.#remote ? await this.#home.list("paused") : []) {
      if (await this.#isStale(id, signal)) stale.push(id);
    }
    return stale;
  }

  /** Offers again the sandboxes that this home has won in the store, and that no runtime has. */
  async offerOrphansAgain(signal?: AbortSignal): Promise<void> {
    for (const id of this.#remote ? await this.#home.list("paused") : []) {
      const record = await this.#readIfValid(id);
      // If the store does not answer, a later runtime or collection asks again.
      const isOwed =
        record && (await this.#remote?.sandboxes.needsOffer(record, signal).catch(ignore));
      if (!isOwed) continue;
      await using lock = await this.#lockUnclaimed(id, signal).catch(ignore);
      if (lock) await this.#offerAgain(id);
    }
  }

  /** Does that, and forgets the stale ones. */
  async tidy(signal?: AbortSignal): Promise<void> {
    await this.offerOrphansAgain(signal);
    for (const id of await this.stale(signal)) {
      await using lock = await this.#lockUnclaimed(id, signal).catch(ignore);
      const isStale = lock && (await this.#isStale(id, signal));
      if (isStale) await this.#home.remove(this.#home.path("paused", id));
    }
  }

  /** Those of the home and the store, oldest first. */
  async list(signal?: AbortSignal): Promise<ListedSandbox[]> {
    const onOffer = new Map<string, Pushed>();
    const listed = new Map<string, ListedSandbox>();
    const warn = warnOfUnreadable(this.#home.host);
    // Claims first: a pause writes its record before it gives up its claim.
    for (const path of await this.#claims()) {
      const claim = await readRecord(path, claimSchema).catch(warn);
      if (claim) listed.set(claim.facts.id, this.#own.get(claim.facts.id) ?? claim);
    }
    for (const id of await this.#home.list("paused")) {
      if (listed.has(id)) continue;
      const record = await this.#read(id).catch(warn);
      if (record) listed.set(id, listedAs("paused", record));
      if (record?.pushed?.state === "offered") onOffer.set(id, record.pushed);
    }
    await this.#remote?.sandboxes
      .addTo(listed, onOffer, signal)
      .catch(this.#remote.warnIfUnavailable);
    return [...listed.values()].sort((a, b) => a.facts.createdAt.localeCompare(b.facts.createdAt));
  }

  #read(id: string): Promise<PausedRecord | null> {
    return readRecord(this.#home.path("paused", id), pausedRecordSchema);
  }

  #write(record: PausedRecord): Promise<void> {
    return this.#home.write(this.#home.path("paused", record.facts.id), encodeRecord(record));
  }

  async #readIfValid(id: string): Promise<PausedRecord | null> {
    return (await this.#read(id).catch(ignoreCodes("corrupt", "incompatible"))) ?? null;
  }

  async #take(id: string, local: PausedRecord | null, o: TakeOptions): Promise<PausedRecord> {
    if (local && !local.pushed) return local;
    // Taking may replace or remove a record that the store has outdated.
    const sweep = (): void => void (local && this.#sweeper.afterRelease());
    if (this.#remote) return this.#remote.sandboxes.take(id, local, o).finally(sweep);
    if (local) return takeWithoutStore(local, o);
    throw noSuchSandbox(id);
  }

  async #offerAgain(id: string): Promise<void> {
    const record = await this.#readIfValid(id);
    if (record) await this.#remote?.sandboxes.offerAgain(record);
  }

  async #isStale(id: string, signal?: AbortSignal): Promise<boolean> {
    const record = await this.#readIfValid(id);
    return !!record && !!(await this.#remote?.sandboxes.isStale(record, signal));
  }

  /** The paths of the claims of live runtimes. */
  async #claims(): Promise<string[]> {
    const paths: string[] = [];
    for (const runtime of await this.#home.list("runtimes")) {
      if (!(await this.#home.isAlive(runtime))) continue;
      const folder = this.#home.path("runtimes", runtime);
      const names = (await readdir(folder).catch(ignoreErrno("ENOENT"))) ?? [];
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
