import { on, once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { createServer, type Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { VsockStream } from "../../../src/vmm/firecracker/vsock.js";

/** A stream after a snapshot, and the far end of each connection that it makes. */
async function wakingStream() {
  const folder = await mkdtemp(join(tmpdir(), "agentenv-vsock-"));
  const server = createServer().listen(join(folder, "vsock"));
  const connections = on(server, "connection");
  await once(server, "listening");
  const stream = new VsockStream(join(folder, "vsock"), { afterSnapshot: true });
  onTestFinished(async () => {
    stream.destroy();
    server.close();
    await rm(folder, { recursive: true });
  });
  const asked = async (line: string): Promise<Socket> => {
    const [socket] = (await connections.next()).value;
    expect(String(await once(socket, "data"))).toBe(line);
    return socket;
  };
  return { stream, asked };
}

test("a close that comes only with Firecracker's own timeout is not the guest's refusal", async () => {
  let now = 0;
  const clock = vi.spyOn(performance, "now").mockImplementation(() => now);
  onTestFinished(() => clock.mockRestore());
  const { stream, asked } = await wakingStream();
  stream.write("hello");

  const unanswered = await asked("CONNECT 1\n");
  now += 2000;
  unanswered.destroy();
  const refused = await asked("CONNECT 1\n");
  now += 1999;
  refused.destroy();

  const accepted = await asked("CONNECT 1024\n");
  accepted.write("OK 1073741824\nwelcome");
  expect(String(await once(accepted, "data"))).toBe("hello");
  expect(String(await once(stream, "data"))).toBe("welcome");
});
