import { fileURLToPath } from "node:url";
import { z } from "zod";
import { callback, durationSchema, text } from "../../common/validate.js";

/** Keys for S3. */
export interface StoreCredentials {
  accessKeyId: string;
  secretAccessKey: string;
  sessionToken?: string;
  /** When a function gave them: when to ask it again. */
  expiration?: Date;
}

/** A store, with more than its address. All but `url` and the two times are for S3 alone. */
export interface StoreOptions {
  /** `s3://bucket/prefix`, or the path of a folder that the hosts share. */
  url: string;
  /** For a service other than Amazon's, such as `http://minio.internal:9000`. */
  endpoint?: string;
  region?: string;
  /** Without them, the AWS SDK's standard chain is asked. */
  credentials?: StoreCredentials | (() => Promise<StoreCredentials>);
  /** Puts the bucket in the path and not in the host's name. With an endpoint it is the default. */
  forcePathStyle?: boolean;
  /** How long the store may stay silent in one request: 20 s unless given. */
  requestTimeoutMs?: number;
  /** How long a guest waits for a block before it crashes as `unavailable`: 60 s unless given. */
  readDeadlineMs?: number;
}

export const DEFAULT_REQUEST_TIMEOUT_MS = 20_000;
const LONGEST_TIMER_MS = 2 ** 31 - 1;
const S3_ONLY = ["endpoint", "region", "credentials", "forcePathStyle"] as const;

type Address = { bucket: string; prefix: string } | { folder: string };

/** Null if it is neither a bucket nor a folder. A prefix is empty or ends in a slash. */
export function addressOf(url: string): Address | null {
  if (url.startsWith("file:///")) return URL.canParse(url) ? { folder: fileURLToPath(url) } : null;
  if (!/^[a-z][a-z0-9+.-]*:\//i.test(url)) return url === "" ? null : { folder: url };
  const [, bucket, path = ""] = /^s3:\/\/([A-Za-z0-9][\w.-]{1,254})(\/.{0,800})?$/.exec(url) ?? [];
  const parts = path.split("/").filter(Boolean);
  if (!bucket || parts.some((part) => part === "." || part === "..")) return null;
  return { bucket, prefix: parts.map((part) => `${part}/`).join("") };
}

const urlSchema = text.refine(
  (url) => addressOf(url) !== null,
  'expected "s3://bucket/prefix" or the path of a folder',
);

/** Loose, since an error about an unknown field would show its value. */
const keysSchema = z.looseObject({
  accessKeyId: z.string(),
  secretAccessKey: z.string(),
  sessionToken: z.string().optional(),
  expiration: z.date().optional(),
});

const optionsSchema = z
  .strictObject({
    url: urlSchema,
    endpoint: z.url({ protocol: /^https?$/ }).optional(),
    region: z
      .string()
      .regex(/^[\w-]+$/)
      .optional(),
    credentials: z.union([keysSchema, callback<() => Promise<StoreCredentials>>()]).optional(),
    forcePathStyle: z.boolean().optional(),
    requestTimeoutMs: durationSchema.transform((ms) => Math.min(ms, LONGEST_TIMER_MS)).optional(),
    readDeadlineMs: durationSchema.optional(),
  })
  .check(({ value, issues }) => {
    const misplaced = S3_ONLY.find((name) => value[name] !== undefined);
    if (!misplaced || value.url.startsWith("s3:")) return;
    const message = `a folder takes no "${misplaced}"`;
    issues.push({ code: "custom", path: ["url"], input: value.url, message });
  });

export const storeSchema: z.ZodType<StoreOptions> = z.union([
  urlSchema.transform((url) => ({ url })),
  optionsSchema,
]);
