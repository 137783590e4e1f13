/** Reading requests and writing replies, as both of E2B's services do it. */
import type { IncomingMessage, OutgoingHttpHeaders, ServerResponse } from "node:http";
import type { ZodType } from "zod";
import { AgentEnvError, messageOf, type ErrorCode } from "../common/errors.js";
import { limitBytes } from "../common/streams.js";
import { MiB } from "../common/units.js";
import { parseArgument } from "../common/validate.js";

export interface HttpExchange {
  request: IncomingMessage;
  response: ServerResponse;
  url: URL;
  /** Aborted when the reply has ended, or the client has gone. */
  signal: AbortSignal;
  /** Called with what the request fails with, so that the operator learns of the host's failures. */
  onError(this: void, thrown: unknown): void;
}

/** A failure whose HTTP status the SDKs act on. */
export class HttpError extends Error {
  constructor(
    readonly status: number,
    message: string,
    readonly details: object = {},
  ) {
    super(message);
  }
}

export function unsupported(feature: string): HttpError {
  return new HttpError(501, `agentenv does not support ${feature}`);
}

/** The SDKs read a 502 from inside a sandbox as "it is not running". */
export function notRunning(sandboxId: string): HttpError {
  return new HttpError(502, "The sandbox was not found", { sandboxId });
}

const STATUS: Partial<Record<ErrorCode, number>> = {
  invalid_argument: 400,
  permission_denied: 403,
  not_found: 404,
  already_exists: 409,
  invalid_state: 409,
  too_large: 413,
  capacity: 429,
  interrupted: 502,
  guest_crashed: 502,
  unavailable: 503,
  no_space: 507,
};

/** A lack of capacity is no failure: the client has only to wait. */
export function isHostFailure(thrown: unknown): thrown is AgentEnvError {
  return thrown instanceof AgentEnvError && thrown.fault === "host" && thrown.code !== "capacity";
}

function statusOf(error: AgentEnvError): number | undefined {
  const { code, fault } = error;
  // The SDKs read 429 and 503 as the service's trouble, to be waited out.
  if (fault === "guest" && (code === "capacity" || code === "unavailable")) return 409;
  if (fault === "host" && code === "unavailable") return 503;
  // They raise a timeout for a 502, and blame the client or its sandbox for a 403 or a 507.
  return isHostFailure(error) ? 500 : STATUS[code];
}

export function toHttpError(thrown: unknown): HttpError {
  if (thrown instanceof HttpError) return thrown;
  const status = thrown instanceof AgentEnvError ? statusOf(thrown) : undefined;
  // Harbor looks for these words, and then waits for a free place.
  const prefix = status === 429 ? "This is the maximum number of concurrent sandboxes. " : "";
  return new HttpError(status ?? 500, prefix + messageOf(thrown));
}

export interface Reply {
  status: number;
  body?: unknown;
  headers?: OutgoingHttpHeaders;
}

export function send(response: ServerResponse, { status, body, headers }: Reply): void {
  // Older JavaScript SDKs parse any body as JSON, unless the status or the length says it is empty.
  const empty = status === 204 ? {} : { "content-length": 0 };
  if (body === undefined) return void response.writeHead(status, { ...empty, ...headers }).end();
  const json = JSON.stringify(body);
  const contentHeaders = {
    "content-type": "application/json",
    "content-length": Buffer.byteLength(json),
  };
  response.writeHead(status, { ...contentHeaders, ...headers }).end(json);
}

/** Ends a reply in mid-stream, after what was written, so that the client knows it is incomplete. */
export function abortResponse(response: ServerResponse): void {
  response.socket?.destroySoon();
}

export function sendError(response: ServerResponse, thrown: unknown): void {
  if (response.headersSent) return abortResponse(response);
  const { status, message, details } = toHttpError(thrown);
  send(response, { status, body: { code: status, message, ...details } });
}

export function header(request: IncomingMessage, name: string): string | undefined {
  const value = request.headers[name];
  return Array.isArray(value) ? value[0] : value;
}

/** Leaving it early spares the connection, on which the refusal has yet to go out. */
export function bodyOf(request: IncomingMessage): AsyncIterable<Buffer> {
  return request.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>;
}

/** A client may not read the reply until it has sent all of its body. */
export function discardBody(request: IncomingMessage): void {
  // An iterator that was abandoned still listens, which keeps a stream from flowing.
  // One that ends later stops the flow again, unless there is a listener for data.
  request
    .removeAllListeners("readable")
    .on("data", () => undefined)
    .resume();
}

export async function* limitBody(
  maxBytes: number,
  request: IncomingMessage,
  chunks = bodyOf(request),
): AsyncGenerator<Buffer> {
  const tooLarge = (): HttpError => new HttpError(413, `The body is larger than ${maxBytes} bytes`);
  if (Number(request.headers["content-length"]) > maxBytes) throw tooLarge();
  yield* limitBytes(chunks, maxBytes, tooLarge);
}

const MAX_JSON_BYTES = 4 * MiB;

/** An empty body is `{}`, and a null is absent. */
export async function readJson<T>(request: IncomingMessage, schema: ZodType<T>): Promise<T> {
  const chunks: Buffer[] = [];
  for await (const chunk of limitBody(MAX_JSON_BYTES, request)) chunks.push(chunk);
  let json: unknown;
  try {
    const text = Buffer.concat(chunks).toString() || "{}";
    json = JSON.parse(text, (_, value: unknown) => value ?? undefined);
  } catch (error) {
    throw new HttpError(400, `The body is not usable JSON: ${messageOf(error)}`);
  }
  return parseArgument(schema, json, "the body");
}

export function readQuery<T>({ searchParams }: URL, schema: ZodType<T>): T {
  const values = [...searchParams.keys()].map((key) => [key, searchParams.getAll(key).join(",")]);
  return parseArgument(schema, Object.fromEntries(values), "the query");
}

/** Twice as long as the Python SDK keeps an idle connection. */
const KEEP_ALIVE_MS = 600_000;

/**
 * Node closes an idle connection after about 5 s, and a request that a client sends on it just then
 * fails. So the client must be the one that closes.
 */
export function extendKeepAlive({ socket }: IncomingMessage, response: ServerResponse): void {
  // Node's own listener has just set the time-out, and clears it at the next request.
  response.once("finish", () => {
    if (socket.timeout && socket.timeout < KEEP_ALIVE_MS) socket.setTimeout(KEEP_ALIVE_MS);
  });
}
