import { randomBytes } from "node:crypto";
import { readFileSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { gzipSync } from "node:zlib";
import { afterAll, expect, test } from "vitest";
import { decompress } from "../../../src/image/tar/decompress.js";
import { chainIdOf } from "../../../src/image/oci/image.js";
import { openLocal } from "../../../src/image/oci/local.js";
import { parseReference, type LocalReference } from "../../../src/image/oci/reference.js";
import { Layout, sha256 } from "../support/layout.js";
import { tar } from "../support/tar.js";
import { bytesOf, failure, lacking, run, Scratch } from "../support/tools.js";

const scratch = new Scratch();
afterAll(scratch.remove);

const open = (text: string) => openLocal(parseReference(text) as LocalReference);
const big = tar([{ name: "big", data: randomBytes(600_000) }]);
const small = tar([{ name: "small", data: "x" }]);
const config = { Env: ["A=b=c", "EMPTY=", "bare"], User: "app", WorkingDir: "srv/" };

test("every local form gives the same image", async ({ skip }) => {
  skip(!!lacking("skopeo"), lacking("skopeo"));
  const source = new Layout(scratch.folder()).image("v1", [big, small, big], config);
  const out = scratch.folder();
  const archives = [`oci-archive:${out}/oci.tar`, `docker-archive:${out}/saved.tar`];
  for (const each of archives)
    await run("skopeo", ["--insecure-policy", "copy", source, `${each}:app:1`]);
  writeFileSync(`${out}/saved.tar.gz`, gzipSync(readFileSync(`${out}/saved.tar`)));

  const all = [
    source,
    ...archives,
    `${archives[0]}:app:1`,
    `${archives[1]}.gz:docker.io/library/app:1`,
  ];
  for (const reference of all) {
    const { image, read } = await open(reference);
    expect(image.config).toMatchObject({
      env: { A: "b=c", EMPTY: "" },
      user: "app",
      workdir: "/srv",
    });
    expect(image.layers.slice(0, 2).reduce(chainIdOf, "")).toBe(
      sha256(`${sha256(big)} ${sha256(small)}`),
    );
    const tars = await Promise.all(
      image.layers.map((layer) => bytesOf(decompress(read(layer), ""))),
    );
    expect(tars.map(sha256)).toEqual([big, small, big].map(sha256));
  }
  await expect(open(`oci-archive:${out}/saved.tar`)).rejects.toThrow("try docker-archive:");
  await expect(open(`${archives[1]}:other`)).rejects.toMatchObject(failure("not_found", "app:1"));
  truncateSync(`${out}/saved.tar`, 300_000);
  await expect(open(archives[1]!)).rejects.toMatchObject(failure("corrupt", "cut off"));
});

test("a tag chooses among several images, and an index by platform", async () => {
  const layout = new Layout(scratch.folder());
  const build = (architecture: string, variant?: string) => ({
    ...layout.manifest(
      [layout.layer(small)],
      { User: architecture + (variant ?? "") },
      architecture,
    ),
    platform: { os: "linux", architecture, variant },
  });
  const multi = layout.tag(
    "multi",
    layout.index([build("arm64"), build("amd64", "v3"), build("amd64")]),
  );
  expect((await open(`oci:${layout.path}`)).image.config.user).toBe("amd64");
  const arm = layout.tag("arm", layout.index([build("arm64"), build("s390x")]));
  const bare = layout.tag("bare", layout.manifest([], {}, "arm64"));

  expect((await open(multi)).image.config.user).toBe("amd64");
  await expect(open(arm)).rejects.toMatchObject(
    failure("incompatible", "linux/arm64, linux/s390x"),
  );
  await expect(open(bare)).rejects.toMatchObject(failure("incompatible", "linux/arm64"));
  await expect(open(`oci:${layout.path}`)).rejects.toMatchObject(
    failure("invalid_argument", "multi, arm"),
  );
  await expect(open(`oci:${layout.path}:no`)).rejects.toMatchObject(
    failure("not_found", "multi, arm"),
  );
});

test("a layout that is missing, altered or no image is refused", async () => {
  await expect(open(`oci:${scratch.root}/none`)).rejects.toMatchObject(
    failure("not_found", "none"),
  );
  await expect(open(`oci:${scratch.folder()}`)).rejects.toMatchObject(
    failure("not_found", "index.json"),
  );
  const junk = scratch.folder({ "index.json": "{", text: "words ".repeat(200) });
  await expect(open(`oci:${junk}`)).rejects.toMatchObject(failure("corrupt", "index"));
  await expect(open(`oci-archive:${junk}/text`)).rejects.toMatchObject(
    failure("corrupt", "not a tar"),
  );

  const layout = new Layout(scratch.folder());
  const manifest = layout.manifest([layout.layer(small)]);
  const outside = layout.tag("outside", { ...manifest, digest: "sha256:../../../etc/passwd" });
  await expect(open(outside)).rejects.toMatchObject(failure("corrupt", "digest"));
  const reference = layout.tag("outside", manifest);
  const file = layout.file(manifest.digest);
  writeFileSync(file, readFileSync(file, "utf8").replace(":2", ":3"));
  await expect(open(reference)).rejects.toMatchObject(failure("corrupt", "has the digest"));
  rmSync(file);
  await expect(open(reference)).rejects.toMatchObject(failure("corrupt", "lacks blobs/"));

  const chart = layout.blob("", {
    config: layout.blob("application/vnd.cncf.helm.config.v1+json", {}),
  });
  await expect(open(layout.tag("chart", chart))).rejects.toMatchObject(
    failure("incompatible", "helm"),
  );
  const sealed = layout.layer(small);
  sealed.descriptor.mediaType += "+encrypted";
  const encrypted = layout.tag("sealed", layout.manifest([sealed]));
  await expect(open(encrypted)).rejects.toMatchObject(failure("incompatible", "encrypted"));
});
