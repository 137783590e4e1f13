import { AgentEnvError } from "../../common/errors.js";
import { applyTree, type TreeEntry } from "../../guest/tree.js";
import type { Build } from "../disk/build.js";
import { cacheKey } from "../../store/build-cache.js";
import {
  growTo,
  blankRecipe,
  grownRecipe,
  NO_LOST_AND_FOUND,
  diskSizeFor,
  type LayerRecipe,
  type DiskRecipe,
} from "../disk/recipe.js";
import { smallestBlankRecipe } from "../disk/smallest-disk.js";
import { decompress } from "../../image/tar/decompress.js";
import { tarEntries } from "../../image/tar/entries.js";
import { verifyDigest } from "../../image/oci/digest.js";
import { chainIdOf, type ImageConfig, type ImageLayer } from "../../image/oci/image.js";
import { overlaybdRecipe, splitLayers } from "./overlaybd.js";
import { OverlaybdTools } from "../../image/overlaybd/toolchain.js";
import { withProgress } from "../../image/transfer.js";
import { BlobFetcher } from "./blobs.js";
import { openImage, placeOf, type PullOptions } from "./source.js";

export interface ImageOptions extends PullOptions {
  /** Chosen by the image's size unless given. */
  diskBytes?: number | undefined;
  converter?: "builtin" | "overlaybd" | undefined;
}

/** A disk, and how commands run on it. */
export interface PlannedImage {
  recipe: DiskRecipe;
  config: ImageConfig;
}

/** How much larger than its compressed layers an image's files are taken to be. */
const ASSUMED_COMPRESSION_RATIO = 4;

/** Resolves an image, and describes its disk: one layer for each of the image's. */
export async function planImage(
  build: Build,
  reference: string,
  o: ImageOptions,
): Promise<PlannedImage> {
  const toolchain =
    o.converter === "overlaybd" ? await OverlaybdTools.find(build.engine) : undefined;
  const source = await openImage(build, reference, o);
  const { native, ordinary } = splitLayers(source.image);
  const blobs = new BlobFetcher(build, source);
  const stored = ordinary.reduce((sum, layer) => sum + layer.size, 0);
  const { home } = build.engine;
  const { config } = source.image;
  const foreign = native.length > 0 ? await overlaybdRecipe(build, source, native) : null;
  const sized = foreign
    ? growTo(foreign, o.diskBytes)
    : blankRecipe(home, o.diskBytes ?? diskSizeFor(ASSUMED_COMPRESSION_RATIO * stored));
  if (ordinary.length === 0) return { recipe: sized, config };

  const { size } = sized;
  // A chain id is only the image's claim, and a cache hit checks nothing. So an untrusted image
  // shares layers only within its repository, which has let it in.
  const place = placeOf(source);
  const scope = place?.untrusted ? [place] : [];
  const keyOf = (bottom: DiskRecipe, chainId: string): string =>
    cacheKey(bottom.key, chainId, toolchain ? "overlaybd" : "builtin", ...scope);
  // The OverlayBD tools cannot grow a file system, and an image's own may be unable to grow.
  const growsAsNeeded = !toolchain && sized !== foreign;
  const bottom = growsAsNeeded ? (foreign ?? smallestBlankRecipe(home)) : sized;
  let recipe = bottom;
  // Only of the layers whose diff ids a conversion checks. Another's could be any image's chain id.
  let chainId = "";
  for (const layer of ordinary) {
    chainId = chainIdOf(chainId, layer);
    const disk = { key: keyOf(bottom, chainId), size, below: recipe, growsAsNeeded };
    const isFirst = !foreign && recipe === bottom;
    recipe = layerRecipe(build, disk, { blobs, layer, isFirst, toolchain });
  }
  if (!growsAsNeeded) return { recipe, config };
  // Under the key of a conversion at this very size, which holds the same files.
  return { recipe: grownRecipe(recipe, size, keyOf(sized, chainId)), config };
}

interface LayerInputs {
  blobs: BlobFetcher;
  layer: ImageLayer;
  /** Whether it lies on a blank disk. */
  isFirst: boolean;
  toolchain: OverlaybdTools | undefined;
}

function layerRecipe(
  build: Build,
  disk: Pick<LayerRecipe, "key" | "size" | "below" | "growsAsNeeded">,
  { blobs, layer, isFirst, toolchain }: LayerInputs,
): LayerRecipe {
  const what = blobs.describe(layer);
  async function* entries(): AsyncGenerator<TreeEntry> {
    if (isFirst) yield NO_LOST_AND_FOUND;
    const progressInfo = {
      phase: "convert",
      item: layer.digest ?? layer.diffId,
      totalBytes: layer.size,
    };
    const tar = decompress(withProgress(blobs.read(layer), progressInfo, build), what);
    const checked = verifyDigest(tar, { digest: layer.diffId }, `${what}, uncompressed,`);
    yield* tarEntries(checked, { what, maxBytes: disk.size, whiteouts: true });
  }
  return {
    ...disk,
    prepare: () => blobs.fetch(layer),
    withoutGuest:
      toolchain &&
      (async (below) => {
        const made = await toolchain.apply(below, entries(), what, build.signal);
        if (made) await blobs.release(layer);
        return made;
      }),
    async apply({ guest, session }, below) {
      const options = { signal: build.signal, layer: { size: below.size, limit: disk.size } };
      await applyTree(guest, "/", entries(), options).catch((cause: unknown) => {
        if (!(cause instanceof AgentEnvError) || cause.fault !== "guest" || session.failure.error)
          throw cause;
        const full = cause.code === "no_space";
        const message = `${what} cannot be applied: ${cause.message}${full ? "; raise diskMiB" : ""}`;
        throw new AgentEnvError(full ? "no_space" : "corrupt", message, { cause, fault: "caller" });
      });
      await blobs.release(layer);
    },
  };
}
