import type { OnProgress } from "../../common/progress.js";
import type { Guest } from "../guest.js";
import type { JobOptions } from "../job.js";

export interface Access {
  user?: string | undefined;
  signal?: AbortSignal | undefined;
}

export interface Transfer extends Access {
  onProgress?: OnProgress | undefined;
}

/** With no user a call has root's rights, and what it makes belongs to whoever runs commands. */
export function accessOf(guest: Guest, doing: string, { user, signal }: Access): JobOptions {
  return { doing, signal, user: user ?? guest.defaults.user, privileged: user === undefined };
}
