/**
 * Serves Connect on a request that has already been let in. The library's own adapter for Node is
 * not used: it prints to the console, and its current releases need Node 22.
 */
import { pipeline } from "node:stream/promises";
import {
  Code,
  ConnectError,
  createConnectRouter,
  createContextKey,
  createContextValues,
  type HandlerContext,
  type Interceptor,
} from "@connectrpc/connect";
import { MAX_TIMER_MS } from "../../common/async.js";
import { hasCode } from "../../common/errors.js";
import { MiB } from "../../common/units.js";
import { bodyOf, header, isHostFailure, toHttpError, type HttpExchange } from "../http.js";
import { describe, type Decoded, type Init, type Method, type Service } from "./describe.js";
import { ChunkedList } from "./long-list.js";

/** What a method gets beside its input. */
export type Call<Context> = Context & {
  /** Aborted at the client's deadline, when the client has gone, and when the call has ended. */
  signal: AbortSignal;
  timeoutMs: number | undefined;
  /** How long the client would have a stream stay silent. */
  keepaliveMs: number;
};

type UnaryReply<T> =
  T | (NonNullable<T[keyof T]> extends (infer Item)[] ? ChunkedList<Item> : never);

export type Implementation<S extends Service, Context> = {
  [K in keyof S["methods"]]: S["methods"][K] extends infer M extends Method
    ? (
        input: M["streams"] extends "input"
          ? AsyncIterable<Decoded<M["input"]>>
          : Decoded<M["input"]>,
        call: Call<Context>,
      ) => M["streams"] extends "output"
        ? AsyncIterable<Init<Decoded<M["output"]>>>
        : Promise<UnaryReply<Init<Decoded<M["output"]>>>>
    : never;
};

/** One request, as it passes through the library's router. */
interface RpcContext<Context> {
  exchange: HttpExchange;
  /** The client gets a rejection as the error of its call. */
  context: Promise<Context>;
  /** Goes out in place of the empty reply that the router was given. */
  list?: ChunkedList;
}

const MAX_MESSAGE_BYTES = 16 * MiB;
const DEFAULT_KEEPALIVE_S = 50;

/** The SDKs raise a rate limit error for `ResourceExhausted`, so only a 429 becomes that. */
const CODES: Partial<Record<number, Code>> = {
  400: Code.InvalidArgument,
  401: Code.Unauthenticated,
  403: Code.PermissionDenied,
  404: Code.NotFound,
  409: Code.FailedPrecondition,
  413: Code.InvalidArgument,
  429: Code.ResourceExhausted,
  501: Code.Unimplemented,
  502: Code.Unavailable,
  503: Code.Unavailable,
  504: Code.DeadlineExceeded,
  507: Code.FailedPrecondition,
};

function toConnectError(thrown: unknown, signal: AbortSignal): ConnectError {
  if (thrown instanceof ConnectError) return thrown;
  if (signal.aborted) return ConnectError.from(signal.reason, Code.Canceled);
  const { status, message } = toHttpError(thrown);
  if (hasCode(thrown, "already_exists")) return new ConnectError(message, Code.AlreadyExists);
  // The SDKs raise a timeout for `Unavailable`, as if the command had been too slow.
  const code = isHostFailure(thrown) ? undefined : CODES[status];
  return new ConnectError(message, code ?? Code.Internal);
}

/** Until a server stream begins, only the library's limit on a request gives `ResourceExhausted`. */
const oversizedRequestAsInvalid: Interceptor = (next) => (request) =>
  next(request).catch((thrown: unknown) => {
    const { code, rawMessage } = ConnectError.from(thrown);
    const oversized =
      request.method.methodKind === "server_streaming" && code === Code.ResourceExhausted;
    throw oversized ? new ConnectError(rawMessage, Code.InvalidArgument) : thrown;
  });

function timeoutOf({ request }: HttpExchange): number | undefined {
  return Number(header(request, "connect-timeout-ms")) || undefined;
}

/** The routes of one service, by path. */
export function serve<S extends Service, Context extends object>(
  service: S,
  implementation: Implementation<S, Context>,
): Map<string, (exchange: HttpExchange, context: Promise<Context>) => Promise<void>> {
  const key = createContextKey<RpcContext<Context>>(undefined as never);
  const callOf = async ({ values, signal }: HandlerContext): Promise<Call<Context>> => {
    const { exchange, context } = values.get(key);
    const seconds = Number(header(exchange.request, "keepalive-ping-interval"));
    const keepaliveS = seconds >= 1 ? Math.min(seconds, DEFAULT_KEEPALIVE_S) : DEFAULT_KEEPALIVE_S;
    const times = { timeoutMs: timeoutOf(exchange), keepaliveMs: keepaliveS * 1000 };
    return { ...(await context), signal, ...times };
  };
  const failureOf = (thrown: unknown, { values, signal }: HandlerContext): ConnectError => {
    if (!signal.aborted) values.get(key).exchange.onError(thrown);
    return toConnectError(thrown, signal);
  };

  const router = createConnectRouter({
    grpc: false,
    grpcWeb: false,
    readMaxBytes: MAX_MESSAGE_BYTES,
    interceptors: [oversizedRequestAsInvalid],
  });
  for (const method of describe(service).methods) {
    const run = implementation[method.name] as (input: unknown, call: Call<Context>) => unknown;
    async function answer(input: unknown, handling: HandlerContext): Promise<unknown> {
      try {
        const reply = await run(input, await callOf(handling));
        if (!(reply instanceof ChunkedList)) return reply;
        handling.values.get(key).list = reply;
        return {};
      } catch (error) {
        throw failureOf(error, handling);
      }
    }
    async function* stream(input: unknown, handling: HandlerContext): AsyncGenerator<unknown> {
      try {
        yield* run(input, await callOf(handling)) as AsyncIterable<unknown>;
      } catch (error) {
        if (!hasCode(error, "interrupted")) throw failureOf(error, handling);
        // Older SDKs use these words for a reset HTTP/2 stream, and clients match them.
        const message = "The sandbox was killed or reached its end of life, or it was paused";
        throw new ConnectError(message, Code.Unavailable);
      }
    }
    router.rpc(method, (method.methodKind === "server_streaming" ? stream : answer) as never);
  }

  return new Map(
    router.handlers.map((handler) => [
      handler.requestPath,
      async (exchange, context) => {
        const { request, response, url, signal } = exchange;
        const names = Object.keys(request.headers);
        const headers = new Headers(names.map((name) => [name, header(request, name) ?? ""]));
        // The library's timer would overflow, and fire at once.
        if ((timeoutOf(exchange) ?? 0) > MAX_TIMER_MS) headers.delete("connect-timeout-ms");
        const rpcContext: RpcContext<Context> = { exchange, context };
        const reply = await handler({
          httpVersion: request.httpVersion,
          method: request.method ?? "",
          url: url.href,
          header: headers,
          body: bodyOf(request),
          signal,
          contextValues: createContextValues().set(key, rpcContext),
        });
        reply.header?.forEach((value, name) => response.setHeader(name, value));
        response.statusCode = reply.status;
        if (!rpcContext.list) return pipeline(reply.body ?? [], response);
        response.removeHeader("content-length");
        const binary = response.getHeader("content-type") === "application/proto";
        await pipeline(rpcContext.list.encode(handler.method.output, binary), response);
      },
    ]),
  );
}
