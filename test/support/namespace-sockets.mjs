// Lives in another network namespace, and hands the sockets that it opens there to its parent.
import { createSocket } from "node:dgram";
import { connect, createServer, isIPv6 } from "node:net";

const udp = (host) => createSocket(isIPv6(host) ? "udp6" : "udp4");

const OPENERS = {
  listen: (host, port) => createServer().listen({ host, port }),
  connect: (host, port) => connect({ host, port }).pause(),
  bind: (host, port) => udp(host).bind(port, host),
};

/** On a connected socket, which hears of ICMP errors, but which Node cannot hand over. */
function exchange(host, port, hex) {
  const socket = udp(host);
  const finish = (outcome) => socket.close(() => process.send(outcome));
  socket.on("error", (error) => finish({ error: error.code }));
  socket.on("message", (data) => finish({ hex: data.toString("hex") }));
  socket.connect(port, host, () => socket.send(Buffer.from(hex, "hex")));
}

process.on("message", ({ how, host, port, hex }) => {
  if (how === "exchange") return exchange(host, port, hex);
  const socket = OPENERS[how](host, port);
  socket.on("error", (error) => process.send({ error: error.code }));
  socket.on(how === "connect" ? "connect" : "listening", () =>
    process.send({}, socket, () => {
      // Until it is closed here, this process could take what arrives for the parent.
      socket.close?.();
      process.send({ done: true });
    }),
  );
});
process.send({});
