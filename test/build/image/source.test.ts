import { randomBytes } from "node:crypto";
import { existsSync, readdirSync, readFileSync, truncateSync, writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { afterAll, beforeAll, expect, test } from "vitest";
import {
  Sandbox,
  Template,
  unwrap,
  type ImageOptions,
  type TemplateOptions,
} from "../../../src/index.js";
import { failureOf, SMALL } from "../../support/rig.js";
import { useRig } from "../../support/use-rig.js";
import { busyboxLayer, output, recorder } from "../../image/support/images.js";
import { Layout, sha256, zstd, type Layer } from "../../image/support/layout.js";
import {
  basicAuth,
  LOGIN,
  startFront,
  startRegistry,
  upload,
} from "../../image/support/registry.js";
import { tar, type Member } from "../../image/support/tar.js";
import { failure, lacking, run, Scratch } from "../../image/support/tools.js";

const rig = useRig();
const scratch = new Scratch();
afterAll(scratch.remove);
const layout = new Layout(scratch.folder());
const busybox = layout.layer(busyboxLayer(), "zstd");
const noRegistry = lacking("docker-registry", "skopeo");

const build = (reference: string, options?: TemplateOptions & ImageOptions) =>
  Template.fromImage(reference, { ...SMALL, runtime: rig.runtime, ...options });
const over = (tag: string, ...layers: Member[][]) =>
  layout.tag(
    tag,
    layout.manifest([busybox, ...layers.map((members) => layout.layer(tar(members)))]),
  );

beforeAll(async () => void (await unwrap(build(over("busybox")))));

async function stored(): Promise<string[]> {
  await rig.runtime.engine.host.idle();
  const folders = ["layers", "builds", "snapshots"].map((name) => `${rig.home}/${name}`);
  return [...folders, rig.runtime.engine.home.own.path].flatMap((folder) => readdirSync(folder));
}

test("an image with no shell runs argv, also from an archive", async ({ skip }) => {
  skip(!!lacking("skopeo"), lacking("skopeo"));
  const program = (await run("sh", ["-c", "command -v busybox"])).stdout.trim();
  const bare = layout.image("bare", [
    tar([{ name: "echo", data: readFileSync(program), mode: 0o755 }]),
  ]);
  const archive = `docker-archive:${scratch.folder()}/saved.tar`;
  await run("skopeo", ["--insecure-policy", "copy", bare, archive]);
  const template = await unwrap(build(archive));
  expect((await unwrap(build(bare))).id).toBe(template.id);
  await using sandbox = await unwrap(Sandbox.create(template));
  expect(await output(sandbox, ["/echo", "no shell"])).toBe("no shell");
  expect(await failureOf(sandbox.exec("true"))).toMatchObject(failure("not_found", "/bin/sh"));
});

test("two processes that ask at the same moment convert a shared base once", async () => {
  const shared = [1, 2].map((n) => [{ name: `shared-${n}`, data: randomBytes(3 << 20) }]);
  const script = fileURLToPath(new URL("from-image.ts", import.meta.url));
  const references = ["left", "right"].map((name) => over(name, ...shared, [{ name }]));
  const ask = (reference: string) =>
    run(process.execPath, ["--import", "tsx", script, rig.home, reference]);
  const converted = (await Promise.all(references.map(ask))).flatMap(({ stdout }) =>
    JSON.parse(stdout),
  );
  expect([converted.length, new Set(converted).size]).toEqual([4, 4]);

  const layersOf = async (reference: string) =>
    (await rig.runtime.engine.snapshots.record((await unwrap(build(reference))).id)).manifest
      .disks[0]!.layers;
  const [left, right] = await Promise.all(references.map(layersOf));
  expect(left!.slice(0, 4)).toEqual(right!.slice(0, 4));
});

test("a layer that is never read cannot put its image's files into another image", async () => {
  const [trace, honest, top] = ["trace", "honest", "top"].map((name) =>
    layout.layer(tar([{ name }])),
  );
  const annotations = { "containerd.io/snapshot/overlaybd/acceleration-layer": "yes" };
  const forged = { descriptor: { ...trace.descriptor, annotations }, diffId: honest.diffId };
  await unwrap(build(layout.tag("forged", layout.manifest([busybox, forged, top]))));
  const template = await unwrap(
    build(layout.tag("honest", layout.manifest([busybox, honest, top]))),
  );
  await using sandbox = await unwrap(Sandbox.create(template));
  expect(await output(sandbox, "echo /hones? /to?")).toBe("/honest /top");
});

test("many layers stay one for one, and a link out of the root stays in the guest", async () => {
  const outside = scratch.folder();
  const layers = Array.from({ length: 20 }, (_, n) => [{ name: `layer-${n}` }]);
  const escape = [
    { name: "out", type: "2", link: `../../..${outside}` },
    { name: "out/file", data: "inside" },
  ];
  const template = await unwrap(build(over("deep", ...layers, escape)));
  const { manifest } = await rig.runtime.engine.snapshots.record(template.id);
  expect(manifest.disks[0]!.layers).toHaveLength(25);
  await using sandbox = await unwrap(Sandbox.create(template));
  expect(await output(sandbox, `ls / | grep -c layer-; cat ${outside}/file`)).toBe("20\ninside");
  expect(readdirSync(outside)).toEqual([]);
});

test("bad images are refused, and nothing of them is kept", async () => {
  const fresh = () => layout.layer(tar([{ name: "file", data: randomBytes(300_000) }]));
  const [altered, cut] = [fresh(), fresh()];
  writeFileSync(layout.file(altered.descriptor.digest), "x", { flag: "r+" });
  truncateSync(layout.file(cut.descriptor.digest), 1000);
  const zeros = zstd(Buffer.alloc(64 << 20));
  const header = zstd(tar([{ name: "bomb", size: 2 ** 40 }]).subarray(0, -1024));
  const bomb = {
    descriptor: layout.blob("", Buffer.concat([header, ...Array(1000).fill(zeros)])),
    diffId: sha256("bomb"),
  };
  const entry = (member: Member) => layout.layer(tar([{ name: "harmless" }, member]));
  const before = await stored();

  for (const [layer, code, why] of [
    [altered, "corrupt", "has the digest"],
    [cut, "corrupt", "cut off"],
    [{ ...fresh(), diffId: sha256("other") }, "corrupt", "uncompressed, has the digest"],
    [bomb, "too_large", '"bomb"'],
    [entry({ name: `../../../../../..${scratch.root}/escaped` }), "corrupt", "outside the root"],
    [entry({ name: "link", type: "1", link: "absent" }), "corrupt", "cannot be applied"],
  ] as const) {
    const error = await failureOf(build(layout.tag("bad", layout.manifest([busybox, layer]))));
    expect(error).toMatchObject(failure(code, why));
    expect(error.message).toContain("Layer 2 of oci:");
  }
  expect(await stored()).toEqual(before);
  expect(existsSync(`${scratch.root}/escaped`)).toBe(false);
});

test("an abort in mid-layer leaves nothing, and the next call succeeds", async () => {
  const reference = over("aborted", [{ name: "big", data: randomBytes(8 << 20) }]);
  const before = await stored();
  const abort = new AbortController();
  const onProgress = ({ phase, doneBytes }: { phase: string; doneBytes: number }) => {
    if (phase === "convert" && doneBytes > 0) abort.abort();
  };
  expect(await failureOf(build(reference, { signal: abort.signal, onProgress }))).toMatchObject({
    code: "aborted",
  });
  expect(await stored()).toEqual(before);
  expect((await build(reference)).isOk()).toBe(true);
});

test("a tag stays as it was until pull, and a bad download or login is not kept", async ({
  skip,
  onTestFinished,
}) => {
  skip(!!noRegistry, noRegistry);
  const storage = scratch.folder();
  const [open, guarded] = await Promise.all([
    startRegistry(storage),
    startRegistry(storage, { auth: basicAuth(storage) }),
  ]);
  const front = await startFront(open.host);
  onTestFinished(
    async () => void (await Promise.all([open, guarded, front].map((each) => each.stop()))),
  );
  const reference = `${front.host}/app:1`;
  await upload(over("busybox"), `${open.host}/app:1`);
  const first = await unwrap(build(reference));
  const layer = layout.layer(tar([{ name: "second" }]));
  await upload(layout.tag("second", layout.manifest([busybox, layer])), `${open.host}/app:1`);

  const before = await stored();
  const { digest, size } = layer.descriptor;
  front.intercept = ({ url }, response) =>
    url!.includes(digest) && response.end(Buffer.alloc(size));
  expect(await failureOf(build(reference, { pull: true }))).toMatchObject(
    failure("corrupt", digest),
  );
  const refused = await failureOf(
    build(`${guarded.host}/app:1`, { auth: { ...LOGIN, password: "no" } }),
  );
  expect(refused).toMatchObject({ code: "permission_denied", fault: "caller" });
  expect(await stored()).toEqual(before);

  front.reset();
  expect((await unwrap(build(reference))).id).toBe(first.id);
  const { onProgress, begun } = recorder();
  const second = await unwrap(build(reference, { pull: true, onProgress }));
  expect([second.id === first.id, begun("download")]).toEqual([false, [digest]]);
  expect((await unwrap(build(reference))).id).toBe(second.id);
  expect(
    (await unwrap(build(`${guarded.host}/app:1`, { auth: { [guarded.host]: LOGIN } }))).id,
  ).toBe(second.id);
});

test("an untrusted image neither gets nor replaces the cached layers that it names", async ({
  skip,
  onTestFinished,
}) => {
  skip(!!noRegistry, noRegistry);
  const registry = await startRegistry(scratch.folder());
  onTestFinished(registry.stop);
  const untrusted = async (name: string, layers: Layer[]) => {
    const reference = `${registry.host}/${name}:1`;
    await upload(layout.tag(name, layout.manifest(layers)), reference);
    return build(reference, { allowImages: "registries" });
  };
  const other = layout.layer(tar([{ name: "other" }]));
  const top = layout.layer(tar([{ name: "top" }]));
  // An acceleration layer is skipped unread, and yet counts in the chain ids above it.
  const annotations = { "containerd.io/snapshot/overlaybd/acceleration-layer": "yes" };
  const skipped = { descriptor: { ...other.descriptor, annotations }, diffId: busybox.diffId };
  expect((await untrusted("first", [skipped, top])).isOk()).toBe(true);
  const own = await unwrap(build(layout.tag("own", layout.manifest([busybox, top]))));
  await using sandbox = await unwrap(Sandbox.create(own));
  expect(await output(sandbox, "ls /top")).toBe("/top");

  // The host's layer, and then that of another untrusted image.
  for (const layers of [
    [{ ...other, diffId: busybox.diffId }],
    [skipped, { ...other, diffId: top.diffId }],
  ]) {
    const result = await untrusted("second", layers);
    expect(result.isErr() && result.error).toMatchObject(
      failure("corrupt", "uncompressed, has the digest"),
    );
  }
});

test("wrong arguments are named, and a password is never printed", async () => {
  expect(await failureOf(build(7 as never))).toMatchObject(
    failure("invalid_argument", "image reference"),
  );
  expect(await failureOf(build("oci:x", { pul: true } as never))).toMatchObject(
    failure("invalid_argument", "pul"),
  );
  const error = await failureOf(
    build("oci:x", { auth: { user: "a", password: "hunter2" } as never }),
  );
  expect(error).toMatchObject(failure("invalid_argument", '"auth"'));
  expect(error.message).not.toContain("hunter2");
});
