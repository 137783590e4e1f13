import type { Socket } from "node:dgram";
import { isIPv4, isIPv6, type Server } from "node:net";
import dnsPacket, { type Answer } from "dns-packet";

/** The world's name server. */
export class WorldDns {
  /** Each name's addresses. Any other value is the name that it is an alias of. */
  readonly records = new Map<string, string[]>();
  /** Every name that was asked for, in order. */
  readonly asked: string[] = [];
  /** Names whose questions get no answer. */
  readonly silent = new Set<string>();

  serve(udp: Socket, tcp: Server): void {
    udp.on("message", (query, from) => {
      const reply = this.#reply(query, 512);
      if (reply) udp.send(reply, from.port, from.address);
    });
    tcp.on("connection", (socket) => {
      let held = Buffer.alloc(0);
      socket.on("error", () => undefined);
      socket.on("data", (data: Buffer) => {
        held = Buffer.concat([held, data]);
        if (held.length < 2 || held.length < 2 + held.readUInt16BE(0)) return;
        const reply = this.#reply(held.subarray(2), 65535);
        if (reply) socket.end(Buffer.concat([Buffer.of(reply.length >> 8, reply.length), reply]));
      });
    });
  }

  #reply(query: Buffer, room: number): Buffer | null {
    const { id, questions = [] } = dnsPacket.decode(query);
    const name = questions[0]?.name.toLowerCase() ?? "";
    this.asked.push(name);
    if (this.silent.has(name)) return null;
    const NXDOMAIN = 3;
    const flags = dnsPacket.RECURSION_AVAILABLE | (this.records.has(name) ? 0 : NXDOMAIN);
    const head = { type: "response" as const, id, flags, questions };
    const whole = dnsPacket.encode({ ...head, answers: this.#answers(name, questions[0]?.type) });
    if (whole.length <= room) return whole;
    return dnsPacket.encode({ ...head, flags: flags | dnsPacket.TRUNCATED_RESPONSE });
  }

  #answers(name: string, type: string | undefined): Answer[] {
    return (this.records.get(name) ?? []).flatMap((data): Answer[] => {
      if (isIPv4(data)) return type === "A" ? [{ type, name, ttl: 60, data }] : [];
      if (isIPv6(data)) return type === "AAAA" ? [{ type, name, ttl: 60, data }] : [];
      return [{ type: "CNAME", name, ttl: 60, data }, ...this.#answers(data, type)];
    });
  }
}
