/** The lives of sandboxes and snapshots. */
import { unwrap, type NetworkPolicy, type Snapshot } from "../../index.js";
import type { E2bSandbox } from "../e2b-sandbox.js";
import { toPolicy, type Egress } from "../egress.js";
import { readJson, readQuery, HttpError, unsupported } from "../http.js";
import { logQuery, searchLog } from "../log.js";
import { resize } from "../resize.js";
import { hasName } from "../template-registry.js";
import { page } from "./page.js";
import * as given from "./requests.js";
import { DONE, type Request, type Route, type Routes } from "./route.js";
import { credentials, details, snapshotInfo, stateOf, summary } from "./views.js";

function policyFor(
  { offline, allowOut }: Request,
  { rules, egressProxy, ...egress }: Egress & { rules?: unknown; egressProxy?: unknown },
): NetworkPolicy {
  given.refuseIfSet({ "network.rules": rules, "network.egressProxy": egressProxy });
  if (!offline) return toPolicy(egress, allowOut);
  if (!egress.allowOut?.length) return "off";
  throw new HttpError(403, "allowOut cannot be used: this server keeps its sandboxes offline");
}

/** Its services start again, with the network that the sandbox is to have. */
async function resized(
  { runtime, signal }: Request,
  from: Snapshot,
  { cpuCount: vcpus = from.vcpus, memoryMB: memoryMiB = from.memoryMiB }: given.Size,
  network: NetworkPolicy,
): Promise<Snapshot> {
  if (vcpus === from.vcpus && memoryMiB === from.memoryMiB) return from;
  return resize(from, { vcpus, memoryMiB, network, runtime, signal });
}

/** The copy's drive would be a second writer's, and would never be saved. */
function refuseIfMounted({ id, label }: E2bSandbox, action: string): void {
  if (label.volumeMounts) throw unsupported(`${action} of ${id}, which has a volume mounted`);
}

const create: Route = async (r) => {
  const body = await readJson(r.request, given.createBody);
  given.refuseIfSet({
    iam: body.iam,
    pausedRetentionSeconds: body.pausedRetentionSeconds,
  });
  const autoResume = body.autoResume?.enabled ?? false;
  if (autoResume && body.autoPause && !body.autoPauseMemory) {
    throw new HttpError(400, "autoResume cannot be combined with a pause that drops the memory");
  }
  const { allowPublicTraffic, maskRequestHost, ...egress } = body.network;
  const network = policyFor(r, { ...egress, allowInternetAccess: body.allow_internet_access });
  const volumeMounts =
    body.volumeMounts.length > 0 ? await r.volumes.resolve(body.volumeMounts) : undefined;
  const { snapshot, templateId, defaults } = await r.templates.get(body.templateID, body.metadata);
  const from = await resized(r, snapshot, body, network);
  const settings = {
    templateId,
    defaults,
    alias: body.templateID,
    onTimeout: body.autoPause ? ("pause" as const) : ("kill" as const),
    keepMemory: body.autoPauseMemory,
    autoResume,
    allowPublicTraffic,
    maskRequestHost,
    volumeMounts,
  };
  const { timeout: timeoutMs, metadata } = body;
  // A resized snapshot has lost its sandbox's variables.
  const env = { ...(from !== snapshot && snapshot.env), ...body.envVars };
  const wanted = { from, settings, timeoutMs, env, metadata, network };
  return { status: 201, body: credentials(await r.sandboxes.create(wanted, r.signal), r.domain) };
};

const list: Route = async ({ url, sandboxes }) => {
  const query = readQuery(url, given.listQuery);
  // The first version of this route has no pages, and no paused sandboxes.
  if (!url.pathname.startsWith("/v2/"))
    Object.assign(query, { limit: Infinity, state: ["running"] });
  const { metadata, state, template, startedAfter } = query;
  const rows = (await sandboxes.list())
    .filter((each) => state.includes(stateOf(each)))
    .filter((each) => metadata.every(([key, value]) => each.metadata[key] === value))
    .filter(({ label }) => !template || [label.templateId, label.alias].includes(template))
    .filter(({ startedAt }) => !startedAfter || startedAt >= startedAfter)
    .map((each) => ({ at: each.startedAt, id: each.id, body: summary(each) }));
  return page(rows, query);
};

const connect: Route = async ({ request, sandboxes, domain, signal }, id) => {
  const { timeout, memory, cpuCount, memoryMB } = await readJson(request, given.connectBody);
  const e2bSandbox = await sandboxes.get(id);
  const { vcpus, memoryMiB } = e2bSandbox.label;
  given.refuseIfSet({
    "changing a sandbox's size":
      (cpuCount ?? vcpus) !== vcpus || (memoryMB ?? memoryMiB) !== memoryMiB,
  });
  return {
    status: (await e2bSandbox.connect(timeout, { reboot: !memory, signal })) ? 201 : 200,
    body: credentials(e2bSandbox, domain),
  };
};

export const sandboxRoutes: Routes = {
  "POST /sandboxes": create,
  "GET /sandboxes": list,
  "POST /sandboxes/*/connect": connect,
  "POST /sandboxes/*/resume": connect,

  async "GET /sandboxes/*"({ sandboxes, domain }, id) {
    return { status: 200, body: details(await sandboxes.get(id, { fresh: true }), domain) };
  },

  async "DELETE /sandboxes/*"({ sandboxes }, id) {
    await (await sandboxes.get(id)).kill();
    return DONE;
  },

  async "POST /sandboxes/*/pause"({ request, sandboxes }, id) {
    const { memory } = await readJson(request, given.pauseBody);
    await (await sandboxes.get(id)).pause({ keepMemory: memory });
    return DONE;
  },

  async "POST /sandboxes/*/timeout"({ request, sandboxes }, id) {
    const { timeout } = await readJson(request, given.timeoutBody);
    await (await sandboxes.get(id)).setTimeout(timeout);
    return DONE;
  },

  async "POST /sandboxes/*/refreshes"({ request, sandboxes }, id) {
    const { duration } = await readJson(request, given.refreshBody);
    await (await sandboxes.get(id)).setTimeout(duration, { onlyLater: true });
    return DONE;
  },

  async "PUT /sandboxes/*/network"(r, id) {
    const body = await readJson(r.request, given.networkBody);
    const policy = policyFor(r, { ...body, allowInternetAccess: body.allow_internet_access });
    const e2bSandbox = await r.sandboxes.get(id);
    await e2bSandbox.whileRunning((sandbox) => unwrap(sandbox.setNetwork(policy)));
    e2bSandbox.network = policy;
    return DONE;
  },

  async "GET /sandboxes/*/metrics"({ url, sandboxes }, id) {
    const { start, end } = readQuery(url, given.metricsQuery);
    const { samples, envd } = await sandboxes.get(id);
    if (envd) await samples.startSampling(envd);
    return { status: 200, body: samples.between(start, end) };
  },

  async "GET /sandboxes/*/logs"({ url, sandboxes }, id) {
    const query = readQuery(url, logQuery.extend({ start: logQuery.shape.cursor }));
    const all = await (await sandboxes.get(id)).readLog();
    const found = searchLog(all, { ...query, cursor: query.cursor ?? query.start });
    const logEntries = found.map((entry) => ({ ...entry, fields: {} }));
    if (url.pathname.startsWith("/v2/")) return { status: 200, body: { logs: logEntries } };
    const logs = found.map(({ timestamp, message }) => ({ timestamp, line: message }));
    return { status: 200, body: { logs, logEntries } };
  },

  async "POST /sandboxes/*/fork"({ request, sandboxes, domain, signal }, id) {
    const { count, timeout } = await readJson(request, given.forkBody);
    const source = await sandboxes.get(id);
    refuseIfMounted(source, "a fork");
    const children = await sandboxes.fork(source, count, timeout, signal);
    return { status: 201, body: children.map((each) => ({ sandbox: credentials(each, domain) })) };
  },

  async "POST /sandboxes/*/snapshots"({ request, sandboxes, templates, signal }, id) {
    const { name } = await readJson(request, given.snapshotBody);
    const e2bSandbox = await sandboxes.get(id);
    refuseIfMounted(e2bSandbox, "a snapshot");
    const taken = await e2bSandbox.whileRunning((sandbox) =>
      templates.createSnapshot(sandbox, { name, defaults: e2bSandbox.label.defaults }, signal),
    );
    return { status: 201, body: snapshotInfo(taken) };
  },

  async "GET /snapshots"({ url, templates }) {
    const { sandboxID, name, ...paging } = readQuery(url, given.snapshotsQuery);
    const rows = (await templates.listSnapshots())
      .filter((each) => !sandboxID || each.sandboxId === sandboxID)
      .filter((each) => !name || hasName(each, name))
      .map((each) => ({
        at: each.snapshot.createdAt,
        id: each.snapshot.id,
        body: snapshotInfo(each),
      }));
    return page(rows, paging);
  },
};
