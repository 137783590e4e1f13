import { open } from "node:fs/promises";
import { afterAll, expect, test } from "vitest";
import { KiB, MiB } from "../../../src/common/units.js";
import { Sandbox, Template, unwrap } from "../../../src/index.js";
import { ZEROS } from "../../../src/volume/extent-table.js";
import { mergeLayers } from "../../../src/volume/layer.js";
import { busyboxLayer, output, recorder } from "../../image/support/images.js";
import { Layout, sha256 } from "../../image/support/layout.js";
import { tar, type Member } from "../../image/support/tar.js";
import { failure, run, Scratch } from "../../image/support/tools.js";
import { withSbin } from "../../support/namespace.js";
import { failureOf, SMALL } from "../../support/rig.js";
import { useRig } from "../../support/use-rig.js";

const rig = useRig();
const scratch = new Scratch();
afterAll(scratch.remove);
const layout = new Layout(scratch.folder());
const busybox = layout.layer(busyboxLayer());
const over = (tag: string, ...layers: Member[][]) =>
  layout.tag(tag, layout.manifest([busybox, ...layers.map((each) => layout.layer(tar(each)))]));

/** More than the smallest file system holds. It makes that grow to 32 MiB. */
const BIG = { name: "big", data: Buffer.alloc(17 * MiB, "seven b") };
const TIGHT_MIB = 28;

async function build(reference: string, diskMiB: number) {
  const { onProgress, begun } = recorder();
  const options = { ...SMALL, diskMiB, runtime: rig.runtime, onProgress };
  const template = await unwrap(Template.fromImage(reference, options));
  const { manifest } = await rig.runtime.engine.snapshots.record(template.id);
  return { template, disk: manifest.disks[0]!, converted: begun("convert").length };
}

type Built = Awaited<ReturnType<typeof build>>;

/** What e2fsck counts, which it does only for a sound file system. */
async function capacityOf({ disk }: Built): Promise<{ inodes: number; mib: number }> {
  const { home, layers } = rig.runtime.engine;
  await using stack = await layers.openStack(disk);
  await using table = await mergeLayers(home, await stack.layers());
  const path = `${scratch.folder({ disk: "" })}/disk`;
  await using file = await open(path, "r+");
  await file.truncate(disk.size);
  const extents = await table.extents();
  for (let at = 0; at < extents.length; at += 3) {
    const [start, length, offset] = extents.subarray(at, at + 3);
    if (offset !== ZEROS) await file.write(await table.read(start!, length!), 0, length, start);
  }
  const { stdout } = await run("e2fsck", ["-fn", path], { env: withSbin });
  expect(stdout).not.toContain("? no");
  const [, inodes, blocks] = /\/(\d+) files .*\/(\d+) blocks/.exec(stdout)!;
  return { inodes: Number(inodes), mib: (Number(blocks) * 4096) / MiB };
}

async function expectBigFile({ template }: Built): Promise<void> {
  await using sandbox = await unwrap(Sandbox.create(template));
  expect(sha256(Buffer.from(await unwrap(sandbox.files.read("/big"))))).toBe(sha256(BIG.data));
}

test("a disk that is smaller than the cached layers gets its own, which then serve all sizes", async () => {
  const image = over("big", [BIG]);
  expect((await build(image, SMALL.diskMiB)).converted).toBe(2);
  const tight = await build(image, TIGHT_MIB);
  expect(tight.converted).toBe(1);
  expect((await capacityOf(tight)).mib).toBe(TIGHT_MIB);
  await expectBigFile(tight);

  const above = await build(over("above", [BIG], [{ name: "above" }]), SMALL.diskMiB);
  expect(above.converted).toBe(1);
  expect(above.disk.layers.slice(0, 3)).toEqual(tight.disk.layers.slice(0, 3));
  await expectBigFile(above);

  const tooMuch = over("too-much", [BIG], [{ ...BIG, name: "again" }]);
  const options = { ...SMALL, diskMiB: TIGHT_MIB, runtime: rig.runtime };
  expect(await failureOf(Template.fromImage(tooMuch, options))).toMatchObject(
    failure("no_space", "raise diskMiB"),
  );
});

test("templates of different sizes share an image's layers, and each has its whole disk", async () => {
  // More files than one block group has inodes for.
  const files = Array.from({ length: 8200 }, (_, n) => ({ name: `many/${n % 50}/${n}` }));
  const image = over("many", files);
  const [large, small] = [await build(image, 102_400), await build(image, SMALL.diskMiB)];
  expect(small.converted).toBe(0);
  // The empty file system, and one for each of the image's two.
  expect(small.disk.layers.slice(0, 3)).toEqual(large.disk.layers.slice(0, 3));
  expect(await capacityOf(small)).toEqual({ mib: 512, inodes: 512 * 64 });
  expect(await capacityOf(large)).toEqual({ mib: 102_400, inodes: 102_400 * 64 });
  const own = large.disk.layers.slice(3).reduce((sum, layer) => sum + layer.bytes, 0);
  expect(own).toBeLessThan(4 * MiB);

  await using sandbox = await unwrap(Sandbox.create(large.template));
  expect(await output(sandbox, "find /many -type f | wc -l")).toBe("8200");
  // Growing must not leave the kernel to write over the new inode tables, in every sandbox.
  expect(await output(sandbox, "grep init_itable /proc/fs/ext4/vda/options")).toBe("noinit_itable");
});

test("large files, which go past the guest's cache, keep their bytes, holes and modes", async () => {
  /** Data and zeros by turns. */
  const shapes = [
    [32 * KiB],
    [32 * KiB + 1],
    [0, 64 * KiB],
    [0, 40_000, 1],
    [5000, 100_000],
    [MiB + 7, 2 * 4096, MiB, 3 * MiB, 4095],
    Array.from({ length: 200 }, (_, n) => 1 + ((n * 2741) % 14_000)),
  ];
  const files = shapes.map((lengths, n) => ({
    name: `files/${n}`,
    mode: [0o644, 0o666, 0o4755, 0o400][n % 4]!,
    data: Buffer.concat(
      lengths.map((length, at) => Buffer.alloc(length, at % 2 ? 0 : `part ${at}`)),
    ),
  }));
  const { template } = await build(over("large-files", files), SMALL.diskMiB);
  await using sandbox = await unwrap(Sandbox.create(template));
  const describe = "for f in /files/*; do echo $(stat -c '%a %b' $f) sha256:$(sha256sum <$f); done";
  const expected = files.map(({ mode, data }) => {
    const blocks = Array.from({ length: Math.ceil(data.length / 4096) }, (_, n) =>
      data.subarray(n * 4096, (n + 1) * 4096),
    );
    const sectors = 8 * blocks.filter((block) => block.some(Boolean)).length;
    return { mode: mode.toString(8), sectors, sum: sha256(data) };
  });
  const found = (await output(sandbox, describe)).split("\n").map((line) => line.split(" "));
  expect(found.map(([mode, , sum]) => [mode, sum])).toEqual(
    expected.map(({ mode, sum }) => [mode, sum]),
  );
  // A file of many extents takes one more block for their index.
  found.forEach(([, sectors], n) =>
    expect([0, 8]).toContain(Number(sectors) - expected[n]!.sectors),
  );
});
