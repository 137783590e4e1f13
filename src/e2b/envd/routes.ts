/** What E2B's guest daemon would answer. The caller has shown the sandbox's token or a signature. */
import type { E2bSandbox } from "../e2b-sandbox.js";
import { header, notRunning, send, toHttpError, unsupported, type HttpExchange } from "../http.js";
import { download } from "./download.js";
import { filesystemRoutes } from "./filesystem-service.js";
import type { EnvdRequest } from "./state.js";
import { processRoutes } from "./process-service.js";
import { upload } from "./upload.js";

type Route = (exchange: HttpExchange, envdRequest: EnvdRequest) => Promise<void> | void;

const FILE_ROUTES = new Map<string, Route>([
  ["GET /health", ({ response }) => send(response, { status: 204 })],
  ["GET /files", download],
  ["POST /files", async (exchange, call) => send(exchange.response, await upload(exchange, call))],
]);

/** RPCs carry it as the name in Basic authentication, and transfers in the query. */
function usernameOf({ request, url }: HttpExchange): string | undefined {
  if (url.pathname === "/files") return url.searchParams.get("username") || undefined;
  const [, encoded = ""] = /^Basic (.*)$/i.exec(header(request, "authorization") ?? "") ?? [];
  return Buffer.from(encoded, "base64").toString().split(":")[0] || undefined;
}

export async function handleEnvd(exchange: HttpExchange, e2bSandbox: E2bSandbox): Promise<void> {
  const { pathname } = exchange.url;
  const name = `${exchange.request.method} ${pathname}`;
  const fileRoute = FILE_ROUTES.get(name);
  const rpcRoute = processRoutes.get(pathname) ?? filesystemRoutes.get(pathname);
  if (!fileRoute && !rpcRoute) throw unsupported(name);
  // For `isRunning`, which is to give false and not raise an error.
  if (name === "GET /health" && e2bSandbox.crash) throw notRunning(e2bSandbox.id);
  const entering = e2bSandbox
    .ensureRunning(exchange.signal)
    .then((envd) => ({ envd, username: usernameOf(exchange) }));
  if (fileRoute) return fileRoute(exchange, await entering);
  // A Connect client does not read the body of an HTTP error, so only "not running" is sent as one.
  await entering.catch((error: unknown) => {
    if (toHttpError(error).status === 502) throw error;
  });
  await rpcRoute?.(exchange, entering);
}
