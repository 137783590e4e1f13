import type { OnProgress } from "../../common/progress.js";
import type { Guest } from "../guest.js";
import type { JobOptions } from "../job.js";

export interface Access {
  user?: string | undefined;
  privileged?: boolean | undefined;
  signal?: AbortSignal | undefined;
}

export interface Transfer extends Access {
  onProgress?: OnProgress | undefined;
}

/** With no user a call has root's rights, and what it makes belongs to whoever runs commands. */
export function accessOf(guest: Guest, doing: string, o: Access): JobOptions {
  const { user, signal, privileged = user === undefined } = o;
  return {
    doing,
    signal,
    user: user ?? guest.defaults.user,
    privileged,
    userOptional: privileged && user === undefined,
  };
}
