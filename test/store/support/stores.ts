import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, beforeAll, beforeEach, describe } from "vitest";
import type { StoreOptions } from "../../../src/store/objects/options.js";
import { startS3, whyNoS3, type S3Server } from "../../support/s3.js";

const noS3 = await whyNoS3();

/** Gives new paths in a folder that goes when the file's tests end. */
export function usePaths(): () => string {
  let folder: string;
  let count = 0;
  beforeAll(async () => void (folder = await mkdtemp(join(tmpdir(), "agentenv-test-"))));
  afterAll(() => rm(folder, { recursive: true, force: true }));
  return () => join(folder, `${++count}`);
}

/** Runs a server for the tests of the enclosing suite, or skips them. */
export function useS3(): () => S3Server {
  let server: S3Server | undefined;
  beforeAll(async () => void (server = noS3 ? undefined : await startS3()));
  beforeEach(({ skip }) => skip(noS3 !== null, noS3 ?? ""));
  afterAll(() => server?.[Symbol.asyncDispose]());
  return () => server!;
}

/** Declares the same tests for both kinds of store. `newStore` gives an empty one. */
export function onBothStores(declare: (newStore: () => StoreOptions) => void): void {
  describe("a shared folder", () => {
    const newPath = usePaths();
    declare(() => ({ url: newPath() }));
  });
  describe("S3", () => {
    const server = useS3();
    declare(() => server().newStore());
  });
}
