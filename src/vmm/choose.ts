import { constants } from "node:fs";
import { AgentEnvError } from "../common/errors.js";
import type { Host } from "../host/host.js";
import { canAccess, hostCpu } from "../host/probes.js";
import type { VmmDriver } from "./driver.js";
import { QemuDriver } from "./qemu/driver.js";

export interface VmmChoice {
  vmm: "auto" | "qemu";
  isolation: "any" | "hardware";
}

/** Without either flag, /dev/kvm is a paravirtual one on which a stock kernel cannot run. */
async function hasKvm(): Promise<boolean> {
  const { flags } = await hostCpu();
  const inHardware = flags.has("vmx") || flags.has("svm");
  return inHardware && canAccess("/dev/kvm", constants.R_OK | constants.W_OK);
}

export async function chooseDriver(host: Host, choice: VmmChoice): Promise<VmmDriver> {
  if (await hasKvm()) return QemuDriver.open(host, "kvm");
  if (choice.isolation === "hardware") {
    const message = 'Cannot give isolation "hardware": this host has no KVM that can run Linux';
    throw new AgentEnvError("host_unsupported", message);
  }
  return QemuDriver.open(host, "tcg");
}
