import { z } from "zod";
import { AgentEnvError } from "../../common/errors.js";
import { hostPathError } from "../../common/host-paths.js";
import type { Bytes } from "../../common/streams.js";
import { containerSchema } from "../../store/format/startup.js";
import type { Build } from "../disk/build.js";
import { cacheKey, readCached, writeCached } from "../../store/build-cache.js";
import { DIGEST } from "../../image/oci/digest.js";
import { EMPTY_CONFIG, type Image, type ImageLayer } from "../../image/oci/image.js";
import { openLocal } from "../../image/oci/local.js";
import {
  formatReference,
  parseReference,
  sameName,
  type Reference,
  type RegistryReference,
} from "../../image/oci/reference.js";
import type { Credentials } from "../../image/registry/credentials.js";
import { RegistryClients, type RepositoryName } from "../../image/registry/clients.js";
import { Repository } from "../../image/registry/repository.js";
import type { RegistryAccess } from "../../image/registry/session.js";

export interface PullOptions {
  /** Asks the registry again what a tag stands for. */
  pull?: boolean | undefined;
  authFor?: (registry: string) => Credentials | undefined;
  allowHttp?: boolean | undefined;
  /** References to read in place of registries' images, by name. `*` stands for any other name. */
  images?: Readonly<Record<string, string>> | undefined;
  allowImages?: "all" | "registries" | "replaced" | undefined;
  /** Whether the image's ENTRYPOINT, CMD and HEALTHCHECK will be used. */
  runsContainer?: boolean | undefined;
}

export interface ImageSource {
  image: Image;
  /** A layer's blob, not yet checked. */
  read(layer: ImageLayer): Bytes;
  /** Set for an image in a registry. */
  remote?: { reference: RegistryReference; repository: Repository; access: RegistryAccess };
}

const strings = z.record(z.string(), z.string());
const tagSchema = z.object({
  image: z.object({
    name: z.string(),
    config: z.object({
      env: strings,
      user: z.string(),
      workdir: z.string(),
      shell: z.array(z.string()),
      onBuild: z.array(z.string()),
      /** Format 1 lacks it. */
      container: containerSchema.optional(),
    }),
    layers: z.array(
      z.object({
        mediaType: z.string(),
        digest: z.string().regex(DIGEST),
        size: z.number(),
        annotations: strings,
        diffId: z.string(),
      }),
    ),
  }),
});

/** The reference to read, and whether it may use what the host has: its files and its logins. */
function mapReference(
  text: string,
  { images = {}, allowImages = "all" }: PullOptions,
): { reference: Reference; trusted: boolean } {
  const named = Object.entries(images).find(([name]) => sameName(name, text))?.[1];
  const reference = parseReference(named ?? text);
  const isRemote = reference.transport === "registry";
  if (named !== undefined) return { reference, trusted: true };
  if (isRemote && images["*"]) return { reference: parseReference(images["*"]), trusted: true };
  if (allowImages === "all") return { reference, trusted: true };
  if (isRemote && allowImages === "registries") return { reference, trusted: false };
  const why = isRemote ? 'it has no replacement in "images"' : "it is not in a registry";
  const message = `The image ${JSON.stringify(text)} is not allowed: ${why}`;
  throw new AgentEnvError("permission_denied", message, { fault: "caller" });
}

/** The repository of an image in a registry. It is part of cache keys, so its form must not change. */
export function placeOf({ remote }: ImageSource): RepositoryName | undefined {
  if (!remote) return undefined;
  const { registry, repository } = remote.reference;
  return { registry, repository, ...(remote.access.untrusted && { untrusted: true }) };
}

/** A registry is asked only about a reference that this home has not built from. */
export async function openImage(build: Build, text: string, o: PullOptions): Promise<ImageSource> {
  const { engine, signal } = build;
  const { reference, trusted } = mapReference(text, o);
  if (reference.transport !== "registry") {
    return openLocal(reference, signal).catch((thrown: unknown) => {
      throw hostPathError(thrown, `read the image at ${reference.path}`);
    });
  }

  const auth = o.authFor?.(reference.registry);
  const access = { auth, allowHttp: o.allowHttp, untrusted: !trusted };
  const repository = new Repository(RegistryClients.of(engine).http, reference, access);
  const key = cacheKey(trusted ? "tag" : "public tag", formatReference(reference));
  // What one stranger's login opened must not be served to the next.
  const cacheable = trusted || !auth;
  const recalled =
    o.pull || !cacheable ? undefined : (await readCached(engine, key, tagSchema))?.image;
  const known = recalled?.config.container || !o.runsContainer ? recalled : undefined;
  const image = known
    ? {
        ...known,
        config: { ...known.config, container: known.config.container ?? EMPTY_CONFIG.container },
      }
    : await repository.image(reference, signal);
  if (!known && cacheable) build.onSuccess.push(() => writeCached(engine, key, { image }));
  return {
    image,
    read: ({ digest = "", size }) => repository.read({ digest, size }, { signal }),
    remote: { reference, repository, access },
  };
}
