// Vitest's configuration imports this uncompiled for Node 20, so it has no `await using`.
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { copyFile, chmod, mkdtemp, rm, writeFile } from "node:fs/promises";
import { homedir, tmpdir } from "node:os";
import { join } from "node:path";
import type { Duplex, Readable, Writable } from "node:stream";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { hostCpu } from "../../src/host/probes.js";
import { ensureImage, plainDisk, volatileDisk } from "./disk.js";
import { labKernel } from "./kernel.js";

export { whyNoLab } from "./kernel.js";

export interface LabOptions {
  /** Added to PATH, HOME, TMPDIR and this process's AGENTENV_ variables. */
  env?: Record<string, string | undefined>;
  cwd?: string;
  cpus?: number;
  memoryMiB?: number;
  /** An image for /scratch that outlives the lab, made if missing. One lab may use it at a time. */
  disk?: string;
  diskMiB?: number;
  /** The disk keeps only the writes that were flushed, as one with a write cache may. */
  volatileCache?: boolean;
}

/** A running lab host: an emulated machine with KVM and ublk, no network, and one command. */
export interface Lab extends AsyncDisposable {
  stdin: Writable;
  /** Both must be read, or the command blocks. */
  stdout: Readable;
  stderr: Readable;
  /** The other end of /dev/lab-channel. */
  channel: Duplex;
  /** The command's exit code, or null after `cutPower`. Rejects if the lab itself fails. */
  exited: Promise<number | null>;
  /** Resolves once the disk's image holds what survived. */
  cutPower(): Promise<void>;
}

const here = (name: string) => fileURLToPath(new URL(name, import.meta.url));
const quote = (word: string) => `'${word.replaceAll("'", `'\\''`)}'`;

/** The kernel unpacks archives that follow one another, so the job is one more. */
async function writeInitramfs(folder: string, kernel: string, argv: string[], o: LabOptions) {
  const inherited = Object.entries(process.env).filter(([name]) => name.startsWith("AGENTENV_"));
  const env = {
    PATH: `${process.env.PATH}:/usr/sbin:/sbin`,
    HOME: homedir(),
    TMPDIR: "/scratch/tmp",
    ...Object.fromEntries(inherited),
    AGENTENV_TEST_LAB: "1",
    ...o.env,
  };
  const variables = Object.entries(env).flatMap(([k, v]) => (v === undefined ? [] : `${k}=${v}`));
  const job = [
    `cwd=${quote(o.cwd ?? process.cwd())}`,
    `modules=${quote(join(kernel, "lib/modules"))}`,
    `set -- ${[...variables, ...argv].map(quote).join(" ")}\n`,
  ];
  await writeFile(join(folder, "job"), job.join("\n"));
  await copyFile(here("run.sh"), join(folder, "run.sh"));
  await copyFile(here("init.sh"), join(folder, "init"));
  await chmod(join(folder, "init"), 0o755);
  const pack = `(cat "$0" && printf 'init\\nrun.sh\\njob\\n' | busybox cpio -o -H newc) >initramfs`;
  await promisify(execFile)("sh", ["-c", pack, join(kernel, "base.cpio")], { cwd: folder });
}

async function machineArguments(kernel: string, o: LabOptions): Promise<string[]> {
  const commandLine = [
    "console=ttyS0 loglevel=5 panic=-1 mitigations=off init_on_alloc=0 cryptomgr.notests",
    // Calibration fails on a busy machine, and the watchdogs mistake one for a hang.
    `tsc_early_khz=${(await hostCpu()).tscKhz} tsc=reliable no_timer_check nowatchdog`,
  ];
  const ports = [1, 2, 3, 4].flatMap((port) => [
    ...["-chardev", `socket,id=port${port},fd=${port + 2}`],
    ...["-device", `virtserialport,chardev=port${port},nr=${port}`],
  ]);
  return [
    ...["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"],
    ...["-machine", "q35,sata=off,smbus=off,i8042=off", "-accel", "tcg,tb-size=512"],
    // Emulated, `rep movsb` moves a byte at a time, and a fifth level slows each page walk.
    // `cmpxchg16b` would crash the lab and its guests now and then: see EMULATED_KERNEL_ARGUMENTS.
    ...["-cpu", "max,erms=off,fsrm=off,la57=off,cx16=off"],
    ...["-smp", `${o.cpus ?? 1}`, "-m", `${o.memoryMiB ?? 3072}`],
    ...["-kernel", join(kernel, "vmlinuz"), "-initrd", "initramfs"],
    ...["-append", commandLine.join(" ")],
    ...["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"],
    ...["-device", "virtio-rng-pci", "-device", "virtio-serial-pci,max_ports=5", ...ports],
  ];
}

/**
 * Boots a lab that runs `command` (a string runs in `sh -c`) as root. It sees this machine's files
 * at their own paths; what it writes to them stays in its RAM. /scratch, with TMPDIR, is a disk.
 */
export async function startLab(command: string | string[], o: LabOptions = {}): Promise<Lab> {
  const kernel = await labKernel();
  const folder = await mkdtemp(join(tmpdir(), "agentenv-lab-"));
  const argv = typeof command === "string" ? ["sh", "-c", command] : command;
  await writeInitramfs(folder, kernel, argv, o);
  const image = o.disk ?? join(folder, "disk");
  await ensureImage(image, o.diskMiB ?? 32768);
  const disk = o.volatileCache ? await volatileDisk(image, folder) : plainDisk(image);

  const args = [...(await machineArguments(kernel, o)), ...disk.args];
  const qemu = spawn("setpriv", ["--pdeathsig", "KILL", "qemu-system-x86_64", ...args], {
    cwd: folder,
    stdio: ["ignore", "pipe", "pipe", "pipe", "pipe", "pipe", "pipe"],
  });
  const [, serial, complaints, stdio, stderr, status, channel] = qemu.stdio as unknown as Duplex[];
  for (const port of [stdio, stderr, status, channel]) port.on("error", () => {});

  let log = "";
  for (const stream of [serial, complaints]) {
    stream.on("data", (chunk) => {
      log = (log + chunk).slice(-20_000);
      if (process.env.AGENTENV_LAB_CONSOLE) process.stderr.write(chunk);
    });
  }
  let outcome: string | null | undefined;
  const end = (how: string | null) => {
    if (outcome === undefined) outcome = how;
    qemu.kill("SIGKILL");
  };
  status.once("data", (line) => end(`${line}`.trim()));

  // With a nested guest running, QEMU can fail to deliver the lab's one-shot timer, and the lab then
  // stands still until its next interrupt. So it is sent one now and then.
  const heartbeat = setInterval(() => status.write("."), 250);

  const exited = (async () => {
    await once(qemu, "exit");
    clearInterval(heartbeat);
    await disk.settle();
    await rm(folder, { recursive: true });
    if (outcome === null) return null;
    if (outcome === "stuck") throw new Error(`A process in the lab cannot be killed:\n${log}`);
    if (outcome === undefined) throw new Error(`The lab stopped before its command did:\n${log}`);
    return Number(outcome);
  })();
  const gone = exited.catch(() => null);
  const cutPower = async () => {
    end(null);
    await gone;
  };
  return {
    stdin: stdio,
    stdout: stdio,
    stderr,
    channel,
    exited,
    cutPower,
    [Symbol.asyncDispose]: cutPower,
  };
}

/** Boots a lab, runs one command in it, and gives its output. */
export async function runInLab(command: string | string[], o?: LabOptions) {
  const closed = typeof command === "string" ? ["sh", "-c", command] : command;
  const lab = await startLab(["sh", "-c", 'exec "$@" </dev/null', "sh", ...closed], o);
  const [stdout, stderr, exitCode] = await Promise.all([
    text(lab.stdout),
    text(lab.stderr),
    lab.exited,
  ]);
  return { stdout, stderr, exitCode };
}
