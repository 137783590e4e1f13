import { posix } from "node:path";
import { AgentEnvError } from "../../common/errors.js";
import { readAll, type Bytes } from "../../common/streams.js";
import type { ContainerConfig } from "../../store/format/startup.js";
import { containerOf } from "./container.js";
import { digestOf, verifyDigest } from "./digest.js";
import {
  checkDocument,
  configSchema,
  indexSchema,
  manifestSchema,
  MAX_DOCUMENT_BYTES,
  MEDIA,
  parseDocument,
  parseJson,
  type Descriptor,
} from "./documents.js";

/** What an image says of the commands that run in it. */
export interface ImageConfig {
  env: Record<string, string>;
  /** Empty for root. */
  user: string;
  workdir: string;
  /** What runs a build step that is given as text. */
  shell: string[];
  onBuild: string[];
  container: ContainerConfig;
}

export interface ImageLayer {
  mediaType: string;
  /** Of the blob as stored. `docker save` records none. */
  digest: string | undefined;
  size: number;
  annotations: Record<string, string>;
  /** The digest of the uncompressed tar. */
  diffId: string;
}

/** OCI's name for a layer together with all below it. `below` is the chain id of those, or empty. */
export function chainIdOf(below: string, { diffId }: ImageLayer): string {
  return below ? digestOf(`${below} ${diffId}`) : diffId;
}

export interface Image {
  name: string;
  config: ImageConfig;
  layers: ImageLayer[];
}

/** Where manifests and blobs are read. Nothing that it gives has been checked. */
export interface ContentSource {
  manifest(digest: string): Bytes;
  blob(blob: { digest: string; size: number }): Bytes;
}

export { DEFAULT_PATH } from "../../common/command-limits.js";

export const EMPTY_CONFIG: ImageConfig = {
  env: {},
  user: "",
  workdir: "/",
  shell: ["/bin/sh", "-c"],
  onBuild: [],
  container: { entrypoint: [], cmd: [], volumes: [] },
};

const MAX_INDEX_DEPTH = 8;
const MAX_LAYERS = 1024;
const LAYER_TYPE = /^$|\.tar(?:[+.](?:gzip|zstd))?$/;

const BUILD_FOR_AMD64 = 'Use another tag, or build it with "--platform linux/amd64"';

function incompatible(message: string): AgentEnvError {
  return new AgentEnvError("incompatible", message, { fault: "caller" });
}

/** Follows `document`, an index or a manifest, to the linux/amd64 image. Checks every digest. */
export async function readImage(
  name: string,
  source: ContentSource,
  document: Buffer,
): Promise<Image> {
  const read = (bytes: Bytes, descriptor: Descriptor, what: string): Promise<Buffer> =>
    readAll(verifyDigest(bytes, descriptor, what), MAX_DOCUMENT_BYTES, what);

  let json = parseJson(document, `manifest of ${name}`);
  for (let depth = 0; hasField(json, "manifests"); depth++) {
    if (depth === MAX_INDEX_DEPTH) {
      throw new AgentEnvError("too_large", `The indexes of ${name} nest over ${depth} deep`);
    }
    const { manifests } = checkDocument(indexSchema, json, `the index of ${name}`);
    const chosen = choosePlatform(name, manifests);
    const bytes = await read(source.manifest(chosen.digest), chosen, `The manifest of ${name}`);
    json = parseJson(bytes, `manifest of ${name}`);
  }
  if (hasField(json, "fsLayers")) {
    throw incompatible(`${name} has a schema 1 manifest, which is obsolete; push it again`);
  }
  const { config, layers } = checkDocument(manifestSchema, json, `the manifest of ${name}`);
  if (!["", MEDIA.config, MEDIA.dockerConfig].includes(config.mediaType)) {
    throw incompatible(
      `${name} is no container image but an artifact of ${config.mediaType}. Name an image`,
    );
  }
  const bytes = await read(source.blob(config), config, `The configuration of ${name}`);
  return describeImage(name, bytes, layers);
}

function hasField(json: unknown, field: string): boolean {
  return typeof json === "object" && json !== null && field in json;
}

function choosePlatform(name: string, manifests: Descriptor[]): Descriptor {
  const ours = manifests
    .filter(({ platform }) => platform?.os === "linux" && platform.architecture === "amd64")
    // The baseline first: a guest's CPU may lack what v2 and above need.
    .sort((a, b) => (a.platform?.variant || "v1").localeCompare(b.platform?.variant || "v1"));
  const chosen = ours[0] ?? manifests.find(({ platform }) => !platform);
  if (chosen) return chosen;
  const offered = manifests
    .map(({ platform }) => `${platform?.os}/${platform?.architecture}`)
    .filter((platform) => platform !== "unknown/unknown");
  const has = [...new Set(offered)].join(", ") || "none";
  throw incompatible(
    `${name} has no image for the platform linux/amd64 (it has ${has}). ${BUILD_FOR_AMD64}`,
  );
}

/** Joins a configuration with the layers that its manifest lists. */
export function describeImage(
  name: string,
  configBytes: Buffer,
  blobs: (Omit<Descriptor, "digest"> & { digest?: string })[],
): Image {
  const parsed = parseDocument(configSchema, configBytes, `the configuration of ${name}`);
  const platform = `${parsed.os || "linux"}/${parsed.architecture || "amd64"}`;
  if (!["linux/amd64", "linux/x86_64"].includes(platform)) {
    throw incompatible(
      `${name} is for the platform ${platform}, not linux/amd64. ${BUILD_FOR_AMD64}`,
    );
  }
  const diffIds = parsed.rootfs.diff_ids;
  if (diffIds.length !== blobs.length) {
    const counts = `${blobs.length} layers in its manifest and ${diffIds.length} in its configuration`;
    throw new AgentEnvError("corrupt", `${name} has ${counts}`);
  }
  if (blobs.length > MAX_LAYERS) {
    throw new AgentEnvError("too_large", `${name} has over ${MAX_LAYERS} layers`);
  }
  const layers = blobs.map(({ mediaType, digest, size, annotations }, index): ImageLayer => {
    if (!LAYER_TYPE.test(mediaType)) {
      throw incompatible(
        `Layer ${index + 1} of ${name} has the unsupported type ${mediaType}. Use an image whose layers are tar archives, and not encrypted`,
      );
    }
    const diffId = diffIds[index] ?? "";
    return { mediaType, digest, size, annotations: annotations ?? {}, diffId };
  });
  const { Env = [], User, WorkingDir, Shell = [], OnBuild = [] } = parsed.config ?? {};
  const pairs = Env.map((pair) => /^([^=]+)=(.*)$/s.exec(pair)?.slice(1) as [string, string]);
  const config: ImageConfig = {
    env: Object.fromEntries(pairs.filter(Boolean)),
    user: User ?? "",
    workdir: posix.resolve("/", WorkingDir ?? ""),
    shell: Shell.length > 0 ? Shell : EMPTY_CONFIG.shell,
    onBuild: OnBuild,
    container: containerOf(parsed.config),
  };
  return { name, config, layers };
}
