import type { FuseTransport } from "./fuse.js";
import type { Transport } from "./transport.js";

export type TransportChoice = "auto" | "fuse";

/** The transport for disks. FUSE is there in any case, for RAM. */
export function chooseTransport(fuse: FuseTransport): Promise<Transport> {
  return Promise.resolve(fuse);
}
