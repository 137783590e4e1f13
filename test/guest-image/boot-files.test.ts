import { execFileSync } from "node:child_process";
import * as fs from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { gzipSync } from "node:zlib";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { bootFiles } from "../../src/guest-image/boot-files.js";

let top: string;
beforeEach(async () => void (top = await fs.mkdtemp(join(tmpdir(), "agentenv-boot-"))));
afterEach(async () => {
  vi.unstubAllEnvs();
  await fs.rm(top, { recursive: true });
});

const ELF = Buffer.from("\x7fELF Linux version 6.8.0-test (builder)");
const compress = (program: string, input: Buffer | string) =>
  execFileSync(program, ["-c"], { input });

async function put(path: string, data: Buffer | string): Promise<string> {
  await fs.mkdir(dirname(join(top, path)), { recursive: true });
  await fs.writeFile(join(top, path), data);
  return join(top, path);
}

function bzImage(payload: Buffer): Buffer {
  const head = Buffer.alloc(1024 + 16);
  head.writeUInt8(1, 0x1f1);
  head.write("HdrS", 0x202);
  head.writeUInt32LE(16, 0x248);
  head.writeUInt32LE(payload.length, 0x24c);
  return Buffer.concat([head, payload, Buffer.from("the decompressor")]);
}

function bootFilesOf(kernel: string) {
  vi.stubEnv("AGENTENV_KERNEL", kernel);
  vi.stubEnv("XDG_CACHE_HOME", join(top, "cache"));
  return bootFiles(join(top, "home"));
}

test("homes that ask together get the same files", async () => {
  const [a, b, c] = await Promise.all(["a", "a", "b"].map((home) => bootFiles(join(top, home))));
  expect(b).toEqual(a);
  expect(c?.fingerprint).toBe(a?.fingerprint);
  expect(await fs.readdir(join(top, "a/boot"))).toEqual([a?.fingerprint]);
});

test.each([
  ["an ELF file", () => ELF],
  ["a gzip bzImage", () => bzImage(gzipSync(ELF))],
  ["an xz bzImage", () => bzImage(Buffer.concat([compress("xz", ELF), Buffer.alloc(4, 7)]))],
  ["a zstd bzImage", () => bzImage(Buffer.concat([compress("zstd", ELF), Buffer.alloc(4, 7)]))],
])("AGENTENV_KERNEL may name %s", async (_, image) => {
  const { kernel } = await bootFilesOf(await put("vmlinuz", image()));
  expect(await fs.readFile(kernel)).toEqual(ELF);
});

test("takes the modules beside a kernel, unpacked and each after those it needs", async () => {
  const modules = "lib/modules/6.8.0-test/kernel";
  await put(`${modules}/a/virtio_net.ko.zst`, compress("zstd", "\0depends=net-failover,in\0"));
  await put(`${modules}/b/net-failover.ko.xz`, compress("xz", "\0depends=failover\0"));
  await put(`${modules}/failover.ko`, "\0depends=\0");
  await put(`${modules}/unwanted.ko`, "\0depends=\0");
  const { initramfs } = await bootFilesOf(await put("boot/vmlinuz", ELF));
  const input = await fs.readFile(initramfs);
  expect(execFileSync("busybox", ["cpio", "-t"], { input, stdio: "pipe" }).toString()).toContain(
    "init\nmodules\nmodules/00-failover.ko\nmodules/01-net_failover.ko\nmodules/02-virtio_net.ko\n",
  );
  expect(input.includes("depends=net-failover")).toBe(true);
  expect(input.includes("unwanted.ko")).toBe(false);
});

test("loads the balloon last, so that its reports cannot lower the commands' memory limit", async () => {
  for (const name of ["virtio_balloon", "ext4", "tcp_diag", "vmw_vsock_virtio_transport"]) {
    await put(`lib/modules/6.8.0-test/kernel/${name}.ko`, "\0depends=\0");
  }
  const { initramfs } = await bootFilesOf(await put("boot/vmlinuz", ELF));
  expect((await fs.readFile(initramfs)).includes("modules/03-virtio_balloon.ko")).toBe(true);
});

test("says what is wrong with AGENTENV_KERNEL, and keeps nothing of it", async () => {
  await expect(bootFilesOf(join(top, "missing"))).rejects.toMatchObject({ code: "not_found" });
  await expect(bootFilesOf(await put("text", "hello"))).rejects.toThrow("not a Linux kernel");
  expect(await fs.readdir(join(top, "cache/agentenv"))).toEqual([]);
});
