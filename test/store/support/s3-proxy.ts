import { once } from "node:events";
import { createServer, request, type IncomingMessage } from "node:http";
import type { AddressInfo } from "node:net";
import { setTimeout } from "node:timers/promises";

/** What happens to one request. With "lose answer" the server does the work, and no one hears. */
export type Mishap = "503" | "reset" | "hang" | "cut body" | "lose answer" | "slow" | undefined;

export type S3Proxy = Awaited<ReturnType<typeof startProxy>>;

/** Stands between a client and the tests' S3 server, counts the bytes, and misbehaves on demand. */
export async function startProxy(target: string) {
  const proxy = {
    endpoint: "",
    sentBytes: 0,
    fetchedBytes: 0,
    requests: 0,
    decide: (_: IncomingMessage): Mishap | Promise<Mishap> => undefined,
    async [Symbol.asyncDispose]() {
      server.close().closeAllConnections();
      await once(server, "close");
    },
  };
  const server = createServer(async (asked, answer) => {
    proxy.requests++;
    const mishap = await proxy.decide(asked);
    if (mishap === "reset") return void asked.socket.destroy();
    if (mishap === "hang") return void asked.resume();
    if (mishap === "503") {
      const body = "<Error><Code>SlowDown</Code><Message>Reduce your rate</Message></Error>";
      return void asked.resume().on("end", () => answer.writeHead(503).end(body));
    }
    if (mishap === "slow") await setTimeout(100);
    const { method, headers } = asked;
    const onward = request(target + asked.url, { method, headers }, (reply) => {
      reply.on("error", () => answer.destroy());
      if (mishap === "lose answer") return void reply.resume().on("end", () => answer.destroy());
      answer.writeHead(reply.statusCode!, reply.headers);
      if (
        mishap === "cut body" &&
        method !== "HEAD" &&
        Number(reply.headers["content-length"]) > 1
      ) {
        reply.once("data", (chunk) => answer.write(chunk.subarray(0, 1), () => answer.destroy()));
      } else {
        reply.on("data", (chunk) => (proxy.fetchedBytes += chunk.length)).pipe(answer);
      }
    });
    onward.on("error", () => answer.destroy());
    answer.on("close", () => answer.writableFinished || onward.destroy());
    asked.on("data", (chunk) => (proxy.sentBytes += chunk.length)).pipe(onward);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  proxy.endpoint = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  return proxy;
}

/** Makes every second request go wrong, counted by what it asks for. */
export function everyOther(mishap: Mishap): (asked: IncomingMessage) => Mishap {
  const failed = new Set<string>();
  return ({ method, url, headers }) => {
    const what = `${method} ${url} ${headers.range}`;
    return failed.delete(what) ? undefined : (failed.add(what), mishap);
  };
}
