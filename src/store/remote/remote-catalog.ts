import { z } from "zod";
import { AgentEnvError, ignoreCodes } from "../../common/errors.js";
import { isId, sha256 } from "../../common/ids.js";
import type { LabelChanges, Labels } from "../../common/labels.js";
import type { Host } from "../../host/host.js";
import { warnOfUnreadable } from "../format/record.js";
import { nameTaken, snapshotRecordSchema, type SnapshotRecord } from "../home/catalog.js";
import { RemoteLabels } from "./remote-labels.js";
import { mapConcurrently, recordBytes, type StoreClient } from "./store-client.js";

export const SNAPSHOTS = "snapshots/";

const nameKey = (name: string): string => `names/${sha256(name)}`;
const holdersOf = (name: string): string => `holders/${sha256(name)}/`;
const linkSchema = z.object({ id: z.string() });

/**
 * The snapshots and templates in a store. A name is a link that only one writer can create. It is
 * made after its record and removed before it, so a crash leaves no name that leads nowhere.
 *
 * Not every store can remove a key on a condition, so a slow deleter may remove the link that the
 * name's next holder has just made. Each holder therefore also writes a marker under its own id,
 * which no deleter of another snapshot touches. The marker stands in for a link that is missing.
 */
export class RemoteCatalog {
  readonly labels: RemoteLabels;

  constructor(
    private readonly host: Host,
    private readonly store: StoreClient,
  ) {
    this.labels = new RemoteLabels(store);
  }

  async find(nameOrId: string, signal?: AbortSignal): Promise<SnapshotRecord | null> {
    if (!(await this.store.id(signal))) return null;
    if (isId("snp", nameOrId)) return this.#read(nameOrId, signal);
    const link = await this.store.objects.get(nameKey(nameOrId), signal);
    const linked = link && (await this.#follow(nameOrId, link, signal));
    return linked ?? this.#markedHolder(nameOrId, null, signal);
  }

  /** Gives what `keep` makes of each record, as the records themselves are large. */
  async list<T>(
    except: (id: string) => boolean,
    keep: (record: SnapshotRecord) => T,
    signal?: AbortSignal,
  ): Promise<T[]> {
    if (!(await this.store.id(signal))) return [];
    const listing = await this.store.objects.list(SNAPSHOTS, signal);
    const ids = listing.map(({ key }) => key.slice(SNAPSHOTS.length)).filter((id) => !except(id));
    const read = async (id: string): Promise<T[]> => {
      const record = await this.#read(id, signal).catch(warnOfUnreadable(this.host));
      return record ? [keep(record)] : [];
    };
    return (await mapConcurrently(ids, read)).flat();
  }

  /** So that a push that is sure to fail sends nothing. */
  async checkName(record: SnapshotRecord, signal?: AbortSignal): Promise<void> {
    const { manifest, name, replaces = [] } = record;
    const holder = name === null ? null : await this.find(name, signal);
    if (name === null || !holder || [manifest.id, ...replaces].includes(holder.manifest.id)) return;
    throw nameTaken(name, `${holder.manifest.id} in ${this.store.objects.url}`);
  }

  /** The caller holds the record's layers in the store. It takes no signal, so it never stops halfway. */
  async write(record: SnapshotRecord): Promise<void> {
    const [{ objects }, { manifest, name, labels, templateKey }] = [this.store, record];
    const key = SNAPSHOTS + manifest.id;
    const before = await this.#read(manifest.id).catch(ignoreCodes("corrupt"));
    // Apart from its name, a stored record changes only by gaining clean disks.
    if (before && manifest.cleanDisks && !before.manifest.cleanDisks) {
      await objects.put(key, recordBytes({ ...before, manifest }));
    }
    if (before && name === null) return;
    if (before && before.name !== null && before.name !== name) {
      const message = `${manifest.id} is already named ${JSON.stringify(before.name)} in the store`;
      throw new AgentEnvError("invalid_state", message);
    }
    const newest = before?.manifest.cleanDisks ? before.manifest : manifest;
    const body = { manifest: newest, name, labels, templateKey, owner: null, pushed: true };
    if (before?.name !== name) await objects.put(key, recordBytes(body));
    if (name === null) return;
    for (const id of record.replaces ?? []) await this.#takeNameFrom(name, id);
    const rival = await this.#claimName(name, manifest.id);
    if (!rival) return;
    await this.#releaseName(name, manifest.id);
    await (before ? objects.put(key, recordBytes({ ...body, name: null })) : objects.remove(key));
    throw nameTaken(name, `${rival.manifest.id} in ${objects.url}`);
  }

  /** Also removes a record that has become unreadable. False if there was none. */
  async remove(id: string): Promise<boolean> {
    const { objects } = this.store;
    const record = await this.find(id).catch(ignoreCodes("corrupt"));
    if (record === null) return false;
    if (record && record.name !== null) await this.#releaseName(record.name, id);
    await objects.remove(SNAPSHOTS + id);
    await this.labels.remove(id);
    return true;
  }

  /** Gives all of its labels, or null if the store does not have the snapshot. */
  async changeLabels(
    id: string,
    changes: LabelChanges,
    signal?: AbortSignal,
  ): Promise<Labels | null> {
    const record = await this.find(id, signal);
    if (!record) return null;
    const labels = await this.labels.change(id, record.labels ?? {}, changes, signal);
    if (await this.#read(id, signal)) return labels;
    // Whoever deleted it meanwhile may have missed the new entry.
    await this.labels.remove(id);
    return null;
  }

  /** Null if the name now belongs to `id`. Otherwise the record that has it. */
  async #claimName(name: string, id: string): Promise<SnapshotRecord | null> {
    const { objects } = this.store;
    while (!(await objects.create(nameKey(name), recordBytes({ id })))) {
      const link = await objects.get(nameKey(name));
      const holder = link && (await this.#follow(name, link));
      if (holder?.manifest.id === id) break;
      if (holder) return holder;
      // Only a link that outlasts its record is stale: any other has changed hands meanwhile.
      if (link && (await objects.get(nameKey(name)))?.equals(link)) {
        await objects.remove(nameKey(name));
      }
    }
    // Of two writers that each made the link, at least one sees the other's marker.
    await objects.put(holdersOf(name) + id, Buffer.alloc(0));
    return this.#markedHolder(name, id);
  }

  /** The record stays, for whatever refers to it by its id. */
  async #takeNameFrom(name: string, id: string): Promise<void> {
    const record = await this.#read(id);
    if (record?.name !== name) return;
    await this.store.objects.put(SNAPSHOTS + id, recordBytes({ ...record, name: null }));
    await this.#releaseName(name, id);
  }

  async #releaseName(name: string, id: string): Promise<void> {
    const { objects } = this.store;
    await objects.remove(holdersOf(name) + id);
    if ((await objects.get(nameKey(name)))?.includes(id)) await objects.remove(nameKey(name));
  }

  /** The record, other than that of `exceptId`, that has both this name and a marker for it. */
  async #markedHolder(
    name: string,
    exceptId: string | null,
    signal?: AbortSignal,
  ): Promise<SnapshotRecord | null> {
    const prefix = holdersOf(name);
    for (const { key } of await this.store.objects.list(prefix, signal)) {
      const id = key.slice(prefix.length);
      const record = id === exceptId ? null : await this.#read(id, signal);
      if (record?.name === name) return record;
    }
    return null;
  }

  async #follow(name: string, link: Buffer, signal?: AbortSignal): Promise<SnapshotRecord | null> {
    const { id } = this.store.decode(nameKey(name), link, linkSchema);
    const record = await this.#read(id, signal);
    return record?.name === name ? record : null;
  }

  async #read(id: string, signal?: AbortSignal): Promise<SnapshotRecord | null> {
    if (!isId("snp", id)) return null;
    const record = await this.store.read(SNAPSHOTS + id, snapshotRecordSchema, signal);
    if (!record || record.manifest.id === id) return record;
    throw new AgentEnvError(
      "corrupt",
      `The store keeps ${record.manifest.id} in the place of ${id}`,
    );
  }
}
