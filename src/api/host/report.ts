/** One thing that the library needs of a host, or can use. */
export interface HostCheck {
  /** Such as `kvm`, `firecracker`, `fuse`, `ublk`, `ptrace`, `limits` or `disk`. */
  name: string;
  /** With a `warning` sandboxes run, but not as well as they could. With `failed` they do not. */
  status: "ok" | "warning" | "failed";
  found: string;
  /** What to do about it. Null if the status is `ok`. */
  fix: string | null;
}

/** What {@link Runtime.doctor} found. */
export interface HostReport {
  /** Whether no check failed. */
  ok: boolean;
  /** What `auto` would choose, or null if nothing works. */
  choice: { vmm: string; accelerator: "kvm" | "tcg"; transport: string } | null;
  checks: HostCheck[];
}

/** @internal */
export type Finding = Omit<HostCheck, "name">;

/** @internal */
export const fine = (found: string): Finding => ({ status: "ok", found, fix: null });

/** @internal */
export const warning = (found: string, fix: string): Finding => ({ status: "warning", found, fix });

/** @internal */
export const failed = (found: string, fix: string): Finding => ({ status: "failed", found, fix });
