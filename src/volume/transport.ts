import type { Volume } from "./volume.js";

/** A volume as a file or device. Only other processes may open it: see docs/architecture.md. */
export interface Attachment extends AsyncDisposable {
  readonly path: string;
}

/** How volumes reach VMMs. An attachment is disposed after its VMMs exit and its volume closes. */
export interface Transport extends AsyncDisposable {
  readonly name: "fuse" | "ublk";
  attach(volume: Volume): Promise<Attachment>;
}
