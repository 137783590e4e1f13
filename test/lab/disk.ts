import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { open } from "node:fs/promises";
import { promisify } from "node:util";
import { findProgram } from "../../src/host/probes.js";

const run = promisify(execFile);
const SECTOR = 512;

/** QEMU's arguments for a disk, and what to do once QEMU has gone. */
export interface Disk {
  args: string[];
  settle(): Promise<void>;
}

/** Makes a sparse ext4 image, unless there is one. */
export async function ensureImage(path: string, sizeMiB: number): Promise<void> {
  if (existsSync(path)) return;
  const options = "lazy_itable_init=1,lazy_journal_init=1,nodiscard";
  const mkfs = (await findProgram("mkfs.ext4"))!;
  await run(mkfs, ["-q", "-m0", "-b4096", "-E", options, path, `${sizeMiB}M`]);
}

/** The lab's flushes need not reach this machine's own disk. */
const file = (filename: string) => ({ driver: "file", filename, cache: { "no-flush": true } });

const attach = (node: object) => [
  ...["-blockdev", JSON.stringify({ "node-name": "scratch", ...node })],
  ...["-device", "virtio-blk-pci,drive=scratch,write-cache=on"],
];

export function plainDisk(image: string): Disk {
  return { args: attach({ ...file(image), discard: "unmap" }), settle: async () => {} };
}

/**
 * A disk whose write cache never drains by itself. The lab works on a copy, QEMU logs each write
 * and flush, and afterwards the image gets only the writes that a flush followed.
 */
export async function volatileDisk(image: string, folder: string): Promise<Disk> {
  const [copy, log] = [`${folder}/copy`, `${folder}/log`];
  await run("cp", ["--sparse=always", image, copy]);
  await (await open(log, "wx")).close();
  const node = {
    driver: "blklogwrites",
    file: file(copy),
    log: file(log),
    "log-sector-size": SECTOR,
    // So the count of entries in the log's header moves only at a flush.
    "log-super-update-interval": 2 ** 40,
  };
  return { args: attach(node), settle: () => replayFlushed(log, image) };
}

/** The log has the format of Linux's dm-log-writes: a header, then each entry and its data. */
async function replayFlushed(logPath: string, imagePath: string): Promise<void> {
  const DISCARD = 4n;
  const [log, image] = [await open(logPath, "r"), await open(imagePath, "r+")];
  let position = 0;
  const next = async (length: number) => {
    const { buffer } = await log.read(Buffer.alloc(length), 0, length, position);
    position += length;
    return buffer;
  };
  for (let left = (await next(SECTOR)).readBigUInt64LE(16); left > 0; left--) {
    const entry = await next(SECTOR);
    const [offset, length] = [0, 8].map((at) => Number(entry.readBigUInt64LE(at)) * SECTOR);
    if (length === 0 || entry.readBigUInt64LE(16) & DISCARD) continue;
    await image.write(await next(length), 0, length, offset);
  }
  await Promise.all([log.close(), image.close()]);
}
