// Lives in the world's network namespace, and hands sockets that it binds there to its parent.
import { createSocket } from "node:dgram";
import { createServer, isIPv6 } from "node:net";

process.on("message", ({ protocol, host, port }) => {
  const socket =
    protocol === "tcp"
      ? createServer().listen({ host, port })
      : createSocket(isIPv6(host) ? "udp6" : "udp4").bind(port, host);
  socket.on("error", (error) => process.send({ error: error.message }));
  socket.on("listening", () => process.send({}, socket, () => socket.close()));
});
process.send({});
