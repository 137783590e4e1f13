import { access, constants } from "node:fs/promises";
import { STATUS_CODES, type IncomingMessage, type ServerResponse } from "node:http";
import type { Duplex } from "node:stream";
import { pipeline } from "node:stream/promises";
import { onAbort } from "../common/abort.js";
import { awaitAll, ignore, once } from "../common/async.js";
import { dispose } from "../common/cleanup.js";
import { AgentEnvError, toAgentEnvError, withSubject } from "../common/errors.js";
import { safeEmit } from "../common/safe-emit.js";
import { parseOptions } from "../common/validate.js";
import { handleEnvd } from "./envd/routes.js";
import { SandboxRegistry } from "./sandbox-registry.js";
import type { E2bSandbox } from "./e2b-sandbox.js";
import {
  discardBody,
  extendKeepAlive,
  header,
  isHostFailure,
  notRunning,
  HttpError,
  sendError,
  send,
  toHttpError,
  type HttpExchange,
} from "./http.js";
import { optionsSchema, type E2bOptions } from "./options.js";
import { forward, tunnel } from "./ports.js";
import { IdempotentReplies } from "./rest/idempotency.js";
import { findRoute } from "./rest/router.js";
import { checkUpload, matchesSecret, signerOf } from "./secrets.js";
import { ServerMetrics } from "./server-metrics.js";
import { openTemplateServices, type TemplateServices } from "./services.js";
import { domainOf, ENVD_PORT, targetOf } from "./target.js";
import { findContentRoute } from "./volumes/content-routes.js";
import type { VolumeMounts } from "./volumes/mounts.js";

/**
 * A request listener for `node:http` or `node:https`. Disposing of it ends its requests and
 * builds, and does to each running sandbox what `onClose` says. If a sandbox cannot be saved, the
 * disposal rejects and leaves that sandbox running.
 */
export interface E2bHandler extends AsyncDisposable {
  (request: IncomingMessage, response: ServerResponse): void;
  /** A listener for the server's `upgrade` event, which lets WebSockets reach sandboxes' ports. */
  readonly upgrade: (request: IncomingMessage, socket: Duplex, head: Buffer) => void;
}

/**
 * Serves E2B's SDKs from this process. Point `E2B_API_URL` and `E2B_SANDBOX_URL` at the server.
 *
 * @throws An `AgentEnvError` with the code `invalid_argument`, if an option is wrong.
 */
export function createE2bHandler(options: E2bOptions): E2bHandler {
  const o = parseOptions(optionsSchema, options, "createE2bHandler");
  if (!/^[\x21-\x7e]+$/.test(o.apiKey)) {
    const why = "it must be printable ASCII with no spaces, and not empty";
    throw new AgentEnvError("invalid_argument", `Invalid "apiKey" of createE2bHandler: ${why}`);
  }
  if (o.offline && o.allowOut?.length) {
    const why = "an offline server cannot let sandboxes reach anything";
    throw new AgentEnvError("invalid_argument", `Invalid "allowOut" of createE2bHandler: ${why}`);
  }
  const closing = new AbortController();
  const metrics = new ServerMetrics();
  const replies = new IdempotentReplies();
  let opened: TemplateServices | undefined;
  const services = once(async () => (opened = await openTemplateServices(o, metrics.countBuild)));
  const mounts = async (): Promise<VolumeMounts> => (await services()).volumes.mounts;
  const warn = (warning: AgentEnvError): void =>
    void services().then(({ runtime }) => safeEmit(runtime, "warning", [warning]), ignore);
  const sandboxes = new SandboxRegistry(o, closing.signal, mounts, {
    warn,
    countCrash: metrics.countCrash,
  });

  function onError(thrown: unknown): void {
    if (isHostFailure(thrown)) warn(withSubject("A client's request failed", thrown));
  }

  function signalFor(connection: ServerResponse | Duplex): AbortSignal {
    if (closing.signal.aborted) throw new HttpError(503, "The server is closing");
    const ending = new AbortController();
    const watch = onAbort(closing.signal, () => {
      ending.abort();
      connection.destroy();
    });
    connection.once("close", () => {
      watch[Symbol.dispose]();
      ending.abort();
    });
    return ending.signal;
  }

  async function find(id: string): Promise<E2bSandbox> {
    const e2bSandbox = await sandboxes.target(id);
    if (!e2bSandbox) throw notRunning(id);
    return e2bSandbox;
  }

  /** Older SDKs name the sandbox of some calls by nothing but its access token. */
  async function findByToken(request: IncomingMessage): Promise<E2bSandbox | undefined> {
    const token = header(request, "x-access-token");
    if (token === undefined || header(request, "x-api-key") !== undefined) return undefined;
    const all = await sandboxes.targets();
    const found = all.find(({ tokens }) => matchesSecret(token, tokens.access));
    if (!found) throw notRunning("");
    return found;
  }

  async function answer(request: IncomingMessage, response: ServerResponse): Promise<void> {
    const nameRoute = metrics.timeRequest(response);
    if (!request.url?.startsWith("/")) throw new HttpError(400, "The path must start with /");
    const url = new URL(`http://server${request.url}`);
    const exchange: HttpExchange = { request, response, url, signal: signalFor(response), onError };
    const target = targetOf(request);
    const e2bSandbox = target ? await find(target.id) : await findByToken(request);
    if (e2bSandbox && target && target.port !== ENVD_PORT) {
      nameRoute("port");
      return forward(exchange, e2bSandbox, target.port);
    }
    const isSigned = url.pathname === "/files" && url.searchParams.has("signature");
    if (!e2bSandbox && !isSigned) return answerForServer(exchange, nameRoute);

    nameRoute("envd");
    if (isSigned) {
      const candidates = e2bSandbox ? [e2bSandbox] : await sandboxes.targets();
      const operation = request.method === "POST" ? "write" : "read";
      return handleEnvd(exchange, signerOf(url, operation, candidates));
    }
    if (e2bSandbox && matchesSecret(header(request, "x-access-token"), e2bSandbox.tokens.access)) {
      return handleEnvd(exchange, e2bSandbox);
    }
    throw new HttpError(401, "The sandbox's access token is missing or wrong");
  }

  async function checkHealth(): Promise<void> {
    try {
      await sandboxes.known();
      await access((await services()).runtime.home, constants.W_OK);
    } catch (error) {
      // Anyone may ask, so the cause is given by its code alone.
      throw new HttpError(503, `The runtime cannot be used: ${toAgentEnvError(error).code}`);
    }
  }

  /** For a request that is not addressed to a sandbox. */
  async function answerForServer(
    exchange: HttpExchange,
    nameRoute: (name: string) => void,
  ): Promise<void> {
    const { request, response, url } = exchange;
    const { apiKey, offline, allowOut } = o;
    const asked = `${request.method} ${url.pathname}`;
    if (asked === "GET /health") {
      nameRoute(asked);
      await checkHealth();
      return send(response, { status: 200, body: { status: "ok" } });
    }
    const [, hash] = /^PUT \/uploads\/([0-9a-f]+)$/.exec(asked) ?? [];
    if (hash) {
      nameRoute("PUT /uploads/*");
      checkUpload(apiKey, hash, url);
      await (await services()).uploads.receive(hash, request);
      return send(response, { status: 200 });
    }
    const contentRoute = findContentRoute(exchange);
    if (contentRoute) {
      nameRoute(contentRoute.name);
      return contentRoute.handle((await services()).volumes, apiKey);
    }

    // Prometheus sends the key as a bearer token.
    const bearer = asked === "GET /metrics" ? header(request, "authorization") : undefined;
    if (!matchesSecret(header(request, "x-api-key") ?? bearer?.replace(/^Bearer /i, ""), apiKey)) {
      throw new HttpError(401, "The API key is missing or wrong");
    }
    const known = await sandboxes.known();
    if (asked === "GET /metrics") {
      nameRoute(asked);
      return metrics.send(response, known.values());
    }
    const route = findRoute(exchange);
    nameRoute(route.name);
    const settings = { apiKey, offline, allowOut, domain: o.domain ?? domainOf(request) };
    const context = { ...exchange, ...(await services()), sandboxes, ...settings };
    send(response, await replies.once(exchange, () => route.handle(context)));
  }

  async function upgrade(request: IncomingMessage, socket: Duplex, head: Buffer): Promise<void> {
    const signal = signalFor(socket);
    const target = targetOf(request);
    if (!target) throw new HttpError(400, "Only a connection to a sandbox's port can be upgraded");
    const guest = await tunnel({ request, signal }, await find(target.id), target.port);
    guest.write(head);
    await Promise.all([pipeline(socket, guest), pipeline(guest, socket)]).catch(ignore);
  }

  const listener = (request: IncomingMessage, response: ServerResponse): void => {
    extendKeepAlive(request, response);
    void answer(request, response)
      .catch((error: unknown) => {
        if (!response.destroyed) onError(error);
        sendError(response, error);
      })
      .finally(() => discardBody(request));
  };
  return Object.assign(listener, {
    upgrade(request: IncomingMessage, socket: Duplex, head: Buffer): void {
      socket.on("error", ignore);
      upgrade(request, socket, head).catch((error: unknown) => {
        onError(error);
        const { status, message } = toHttpError(error);
        const reply = `HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\nconnection: close\r\n\r\n`;
        socket.end(reply + JSON.stringify({ code: status, message }), () => socket.destroy());
      });
    },
    [Symbol.asyncDispose]: once(async () => {
      closing.abort();
      await awaitAll([opened?.builds, sandboxes].map(dispose));
    }),
  });
}
