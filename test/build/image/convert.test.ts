import { cpSync, readdirSync, readFileSync } from "node:fs";
import { afterAll, beforeAll, beforeEach, expect, test, vi } from "vitest";
import { Sandbox, Template, unwrap } from "../../../src/index.js";
import { debianImage } from "../../support/debian-image.js";
import { SMALL } from "../../support/rig.js";
import { useRig } from "../../support/use-rig.js";
import {
  AWKWARD_LAYER,
  ORDINARY_LAYERS,
  output,
  recorder,
  treeByUmoci,
  treeInGuest,
} from "../../image/support/images.js";
import { Layout, type Layer } from "../../image/support/layout.js";
import {
  basicAuth,
  LOGIN,
  startFront,
  startRegistry,
  upload,
} from "../../image/support/registry.js";
import type { Front, Server } from "../../image/support/registry.js";
import { tar } from "../../image/support/tar.js";
import { lacking, Scratch } from "../../image/support/tools.js";

const missing =
  lacking("docker-registry", "skopeo", "umoci", "mmdebstrap", "python3") ??
  (process.geteuid!() === 0 ? undefined : "umoci needs root to unpack owners and devices");
// An emulated guest converts, and then reads, some 6,000 files.
vi.setConfig({ testTimeout: 900_000 });
const rig = useRig();
const scratch = new Scratch();
const CONFIG = {
  Env: ["PATH=/usr/bin:/bin", "GREETING=a b=c"],
  User: "nobody",
  WorkingDir: "/srv/new",
};
let debian: string, awkward: string, base: Layer;
let open: Server, guarded: Server, front: Front;

beforeAll(async () => {
  if (missing) return;
  debian = await debianImage();
  const folder = scratch.folder();
  cpSync(debian.split(":")[1]!, folder, { recursive: true });
  const layout = new Layout(folder);
  const json = (path: string) => JSON.parse(readFileSync(path, "utf8"));
  const manifest = json(layout.file(json(`${folder}/index.json`).manifests[0].digest));
  base = {
    descriptor: manifest.layers[0],
    diffId: json(layout.file(manifest.config.digest)).rootfs.diff_ids[0],
  };
  const own = [...ORDINARY_LAYERS, AWKWARD_LAYER].map((members, index) =>
    layout.layer(tar(members), index === 1 ? "plain" : "gzip"),
  );
  awkward = layout.tag("awkward", layout.manifest([base, ...own], CONFIG));

  const storage = scratch.folder();
  open = await startRegistry(storage);
  guarded = await startRegistry(storage, { auth: basicAuth(scratch.folder()) });
  front = await startFront(open.host);
  await upload(debian, `${open.host}/debian:12`);
  await upload(awkward, `${open.host}/awkward:1`);
});
beforeEach(({ skip }) => skip(!!missing, missing));
afterAll(async () => {
  await Promise.all([open, guarded, front].map((server) => server?.stop()));
  await scratch.remove();
});

test("a real Debian image from a registry is the tree that umoci unpacks", async () => {
  const { onProgress, events } = recorder();
  const options = { ...SMALL, runtime: rig.runtime };
  const template = await unwrap(
    Template.fromImage(`${front.host}/debian:12`, { ...options, onProgress }),
  );
  await using sandbox = await unwrap(Sandbox.create(template));
  // The template's page cache has bash and its libraries, which take over 2 MiB.
  const sectorsRead = async () =>
    Number((await unwrap(sandbox.files.readText("/sys/block/vda/stat"))).trim().split(/ +/)[2]);
  const before = await sectorsRead();
  await unwrap(sandbox.exec(["bash", "-lc", "true"], { check: true }));
  expect(((await sectorsRead()) - before) * 512).toBeLessThan(512 * 1024);
  const expected = await treeByUmoci(debian, scratch.folder());
  expect(expected.length).toBeGreaterThan(2000);
  expect(await treeInGuest(sandbox)).toEqual(expected);

  const { digest: item, size } = base.descriptor;
  for (const phase of ["download", "convert"]) {
    expect(events).toContainEqual({ phase, item, doneBytes: size, totalBytes: size });
  }
  front.reset();
  expect((await unwrap(Template.fromImage(`${front.host}/debian:12`, options))).id).toBe(
    template.id,
  );
  expect((await unwrap(Template.fromImage(debian, options))).id).toBe(template.id);
  expect(front.requests).toEqual([]);
});

test("so is an awkward one behind a login, which shares Debian's layer", async () => {
  const options = { ...SMALL, runtime: rig.runtime };
  await unwrap(Template.fromImage(debian, options));
  const { onProgress, begun } = recorder();
  const reference = `${guarded.host}/awkward:1`;
  const template = await unwrap(
    Template.fromImage(reference, { ...options, auth: LOGIN, onProgress }),
  );
  expect([begun("download").length, begun("convert").length]).toEqual([3, 3]);
  expect(begun("download")).not.toContain(base.descriptor.digest);
  const { manifest } = await rig.runtime.engine.snapshots.record(template.id);
  // The empty file system, one for each of the image's four, its growth, and what the boot wrote.
  expect(manifest.disks[0]!.layers).toHaveLength(7);
  // No download is left. This comes first, since a sandbox keeps its writable top there too.
  const { host, home } = rig.runtime.engine;
  await host.idle();
  expect(readdirSync(home.own.path).filter((name) => name.startsWith("scratch"))).toEqual([]);

  await using sandbox = await unwrap(Sandbox.create(template));
  expect(await output(sandbox, 'echo "$(id -un) $PWD $GREETING"')).toBe("nobody /srv/new a b=c");
  await unwrap(sandbox.files.remove("/srv/new"));
  // These are the shared layer's alone, and the test above has compared them.
  const skipped = ["/usr", "/var"];
  const tree = await treeInGuest(sandbox, skipped);
  expect(tree).toEqual(await treeByUmoci(awkward, scratch.folder(), skipped));
  expect(tree.filter((line) => line.includes("/odd/real/by-"))).toHaveLength(3);
  const blocks = await unwrap(sandbox.exec("stat -c %b /odd/sparse /odd/holes", { cwd: "/" }));
  expect(blocks.stdout).toBe("16\n16\n");
});
