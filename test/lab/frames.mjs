import { deserialize, serialize } from "node:v8";

/** A message between Vitest and its worker in the lab: a length, then a structured clone. */
export function encode(message) {
  const body = serialize(message);
  const length = Buffer.alloc(4);
  length.writeUInt32LE(body.length);
  return Buffer.concat([length, body]);
}

export function onMessages(stream, receive) {
  let pending = Buffer.alloc(0);
  stream.on("data", (chunk) => {
    pending = Buffer.concat([pending, chunk]);
    while (pending.length >= 4 && pending.length >= 4 + pending.readUInt32LE()) {
      const body = pending.subarray(4, 4 + pending.readUInt32LE());
      pending = pending.subarray(4 + body.length);
      receive(deserialize(body));
    }
  });
}
