import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import * as http from "node:http";
import * as https from "node:https";
import { isIPv6, type AddressInfo } from "node:net";
import { hostname } from "node:os";
import type { Command } from "commander";
import { onAbort } from "../../common/abort.js";
import { deferred } from "../../common/async.js";
import { Cleanup } from "../../common/cleanup.js";
import { errnoOf, messageOf } from "../../common/errors.js";
import { shellQuote } from "../../common/shell-quote.js";
import { AgentEnvError } from "../../index.js";
import { inSession, type CliSession } from "../session.js";
import { mebibytes, milliseconds, pair, repeated, wholeNumber } from "../values.js";

interface E2bFlags {
  host: string;
  port: number;
  tlsCert?: string;
  tlsKey?: string;
  domain?: string;
  template?: Record<string, string>;
  image?: Record<string, string>;
  imageKey?: string;
  imagePrefix?: string;
  vcpus?: number;
  memory?: number;
  disk?: number;
  maxSandboxes?: number;
  sleepAfter?: number;
  pauseOnExit?: boolean;
  offline?: boolean;
  allow?: string[];
}

function badFlags(message: string, cause?: unknown): AgentEnvError {
  return new AgentEnvError("invalid_argument", message, { cause });
}

async function createServer({ tlsCert, tlsKey }: E2bFlags): Promise<http.Server> {
  // An upload may take any time.
  const options = { requestTimeout: 0 };
  if (tlsCert === undefined && tlsKey === undefined) return http.createServer(options);
  if (!tlsCert || !tlsKey) throw badFlags("TLS needs both --tls-cert and --tls-key");
  try {
    const [cert, key] = await Promise.all([readFile(tlsCert), readFile(tlsKey)]);
    return https.createServer({ ...options, cert, key });
  } catch (cause) {
    throw badFlags(`Cannot use ${tlsCert} and ${tlsKey} for TLS: ${messageOf(cause)}`, cause);
  }
}

/** Gives the server's URL. */
async function listen(server: http.Server, { host, port, tlsCert }: E2bFlags): Promise<URL> {
  await once(server.listen(port, host), "listening").catch((cause: unknown) => {
    if (errnoOf(cause) !== "EADDRINUSE") {
      throw badFlags(`Cannot listen on ${host}, port ${port}: ${messageOf(cause)}`, cause);
    }
    throw badFlags(
      `Cannot listen on port ${port}: it is in use. Choose another with --port.`,
      cause,
    );
  });
  const name = ["0.0.0.0", "::"].includes(host) ? hostname() : isIPv6(host) ? `[${host}]` : host;
  return new URL(
    `${tlsCert ? "https" : "http"}://${name}:${(server.address() as AddressInfo).port}`,
  );
}

async function serve(session: CliSession, flags: E2bFlags): Promise<void> {
  const { image: images, imageKey, imagePrefix, template: named = {}, offline = false } = flags;
  const size = { vcpus: flags.vcpus, memoryMiB: flags.memory, diskMiB: flags.disk };
  const buildsImages = imageKey !== undefined || imagePrefix !== undefined;
  if (!buildsImages && (flags.vcpus ?? flags.memory)) {
    throw badFlags("--vcpus and --memory apply only with --image-key or --image-prefix");
  }
  if (offline && flags.allow) throw badFlags("--offline cannot go with --allow");
  const server = await createServer(flags);

  // Loaded here, so that no other command pays for their libraries.
  const { createE2bHandler } = await import("../../e2b/index.js");
  const { imageTemplates } = await import("../../e2b/image-templates.js");
  const givenKey = process.env.E2B_API_KEY;
  const apiKey = givenKey || `e2b_${randomBytes(20).toString("hex")}`;
  if (flags.pauseOnExit && !givenKey) {
    throw badFlags("--pause-on-exit needs E2B_API_KEY, since clients must keep their key");
  }
  const runtime = await session.runtime({ maxSandboxes: flags.maxSandboxes });
  const rules = { runtime, named, imageKey, imagePrefix, images, offline, size };
  const handler = createE2bHandler({
    apiKey,
    runtime,
    templates: buildsImages ? imageTemplates(rules) : named,
    images,
    offline,
    allowOut: flags.allow,
    domain: flags.domain,
    buildDiskMiB: flags.disk,
    sleepAfterMs: flags.sleepAfter,
    onClose: flags.pauseOnExit ? "pause" : "expire",
  });
  await using cleanup = new Cleanup();
  cleanup.defer(async () => {
    // Closing the runtime would delete the last pause of a sandbox that the handler could not save.
    session.mustNotClose = true;
    await handler[Symbol.asyncDispose]();
    session.mustNotClose = false;
  });
  server.on("request", handler).on("upgrade", handler.upgrade);
  const { origin: url } = await listen(server, flags);

  const env = {
    E2B_API_URL: url,
    E2B_SANDBOX_URL: url,
    E2B_VOLUME_API_URL: url,
    ...(givenKey ? {} : { E2B_API_KEY: apiKey }),
  };
  const lines = Object.entries(env).map(([name, value]) => `export ${name}=${shellQuote(value)}\n`);
  session.print({ json: env, text: lines.join("") });
  session.printNote("Give the E2B SDK these variables. Ctrl-C stops the server.");
  if (!flags.tlsCert && !/^(127\.|::1$)/.test((server.address() as AddressInfo).address)) {
    session.printNote(
      "Without --tls-cert and --tls-key, the API key crosses the network as plain text.",
    );
  }

  const stopped = deferred();
  using _ = onAbort(session.signal, () => stopped.resolve());
  await stopped.promise;
  server.close().closeAllConnections();
}

export function addE2bCommand(program: Command): void {
  program
    .command("e2b")
    .description("serve the E2B API")
    .option("--host <address>", "where to listen", "127.0.0.1")
    .option("-p, --port <port>", "0 picks a free one", wholeNumber(0, 65_535), 3000)
    .option("--tls-cert <file>", "serve HTTPS with this PEM certificate chain")
    .option("--tls-key <file>", "the certificate's PEM key")
    .option("--domain <name>", "what the host names of sandboxes' ports end in")
    .option("--template <name=template>", "what a client's template name stands for", pair)
    .option("--image <name=ref>", "use another image in place of this one; * is any name", pair)
    .option("--image-key <key>", "start a sandbox from the image that this metadata key names")
    .option("--image-prefix <text>", "read a template name that starts like this as an image")
    .option("--vcpus <count>", "virtual CPUs for those images (default: 1)", wholeNumber(1))
    .option("-m, --memory <size>", "memory for those images (default: 1G)", mebibytes)
    .option("--disk <size>", "the root disk for those images and for clients' builds", mebibytes)
    .option("--max-sandboxes <count>", "the most that may run at once", wholeNumber(1))
    .option("--sleep-after <time>", "put sandboxes to sleep when idle this long", milliseconds)
    .option("--pause-on-exit", "pause every sandbox on exit, for the next server to resume")
    .option("--allow <host>", "let sandboxes reach this private address or name", repeated(String))
    .option("--offline", "keep the network of every sandbox and build off")
    .addHelpText("after", "\nThe API key is E2B_API_KEY, or else a new one, which is printed.")
    .action((flags: E2bFlags, command: Command) =>
      inSession(command, (session) => serve(session, flags)),
    );
}
