import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Readable } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { expect, onTestFinished, test } from "vitest";
import { unwrap, type FileWatcher, type Progress } from "../../../src/index.js";
import { sh } from "../../support/guest-tools.js";
import { failureOf } from "../../support/rig.js";
import { guestOf, md5, useSandbox } from "../support.js";

const shared = useSandbox();
const codeOf = async (call: Parameters<typeof failureOf>[0]) => (await failureOf(call)).code;

test("writes and reads text, bytes, streams and nothing at all", async () => {
  const { files } = shared.sandbox;
  const big = randomBytes(3_000_001);
  const seen: Progress[] = [];
  await unwrap(files.write("/a/b/big", big, { onProgress: (each) => seen.push(each) }));
  expect(seen.at(-1)).toMatchObject({ doneBytes: big.length, totalBytes: big.length });
  expect(md5(await unwrap(files.read("/a/b/big")))).toBe(md5(big));
  const part = await unwrap(files.stream("/a/b/big", { offset: 70_000, length: 100_000 }));
  expect(md5(await buffer(part))).toBe(md5(big.subarray(70_000, 170_000)));

  for (const [data, wanted] of [
    [Readable.from(["str", Buffer.from("eam")]), "stream"],
    ["é", "é"],
    [Readable.from([]), ""],
    ["", ""],
  ] as const) {
    await unwrap(files.write("a/b/big", data));
    expect(await unwrap(files.readText("/a/b/big"))).toBe(wanted);
  }
  await unwrap(files.write("/a/empty", new Uint8Array()));
  expect(await text(await unwrap(files.stream("/a/empty")))).toBe("");
  expect(await unwrap(files.readText("/proc/version"))).toContain("Linux");
});

test("a write keeps links and the mode, and can append", async () => {
  const { files } = shared.sandbox;
  await sh(shared.sandbox, "cd /tmp; echo old > f; chmod 750 f; ln f hard; ln -s f soft");
  await unwrap(files.write("/tmp/soft", Readable.from(["1"])));
  await unwrap(files.write("/tmp/f", "2", { append: true }));
  await unwrap(files.write("/tmp/f", Readable.from(["3"]), { append: true }));
  expect(await sh(shared.sandbox, "stat -c %a /tmp/hard; cat /tmp/hard")).toBe("750\n123");
});

test.for([false, true])(
  "a file that appears during a write is no new file (append: %s)",
  async (append) => {
    const path = `/tmp/appears-${append}`;
    // More than the channel buffers, so the agent has looked for the file by the end of it.
    const data = Buffer.alloc(2 << 20, "w");
    const source = (async function* () {
      yield data;
      await sh(shared.sandbox, `truncate -s 3M ${path}`);
    })();
    await unwrap(shared.sandbox.files.write(path, source, { append }));
    const wanted = append ? Buffer.concat([Buffer.alloc(3 << 20), data]) : data;
    expect(md5(await unwrap(shared.sandbox.files.read(path)))).toBe(md5(wanted));
  },
);

test("streamed appends to one file lose nothing to each other", async () => {
  const { files } = shared.sandbox;
  await unwrap(files.write("/tmp/log", ""));
  const append = () =>
    unwrap(files.write("/tmp/log", Buffer.alloc(2 << 20, "w"), { append: true }));
  await Promise.all([append(), append(), append(), append()]);
  expect((await unwrap(files.stat("/tmp/log"))).size).toBe(8 << 20);
});

test("a write that is aborted, or whose source fails, changes nothing", async () => {
  const { files } = shared.sandbox;
  await unwrap(files.write("/cut/old", "old"));
  for (const path of ["/cut/old", "/cut/new"]) {
    const abort = new AbortController();
    const o = { signal: abort.signal, onProgress: () => abort.abort() };
    expect(await codeOf(files.write(path, Buffer.alloc(4 << 20), o))).toBe("aborted");
    const broken = (async function* () {
      yield Buffer.alloc(1 << 20);
      throw new Error("The source broke");
    })();
    expect(await codeOf(files.write(path, broken))).toBe("callback_failed");
  }
  expect(await sh(shared.sandbox, "ls -A /cut; cat /cut/old")).toBe("old\nold");
});

test("read refuses what is not a regular file, and what is too large", async () => {
  const { files } = shared.sandbox;
  await sh(shared.sandbox, "mkfifo /tmp/fifo; truncate -s 300M /tmp/huge");
  for (const path of ["/tmp/fifo", "/dev/zero", "/tmp"]) {
    expect(await codeOf(files.read(path))).toBe("invalid_argument");
    expect(await codeOf(files.write(path, "x"))).toBe("invalid_argument");
  }
  expect(await codeOf(files.read("/tmp/huge"))).toBe("too_large");
  expect(await codeOf(files.read("/proc/version", { maxBytes: 5 }))).toBe("too_large");
  const missing = await failureOf(files.stream("/no/file"));
  expect(missing).toMatchObject({ code: "not_found", fault: "guest" });
  expect(missing.message).toContain("/no/file");
  expect(await codeOf(files.read(""))).toBe("invalid_argument");
  expect(await codeOf(files.write("/x", 5 as never))).toBe("invalid_argument");
});

test("describes, lists, makes, renames and removes", async () => {
  const { files } = shared.sandbox;
  await unwrap(files.mkdir("/m/sub/deep/"));
  await unwrap(files.mkdir("/m/sub"));
  expect(await codeOf(files.mkdir("/m/sub", { recursive: false }))).toBe("already_exists");
  await unwrap(files.write("/m/f", "abc", { mode: 0o4640, xattrs: { "user.k": "v" } }));
  await sh(shared.sandbox, "cd /m; ln -s f link; touch -d @1700000000 f; chown -h user:5 link");
  expect(await unwrap(files.stat("/m/f"))).toEqual({
    ...{ name: "f", path: "/m/f", type: "file", size: 3, mode: 0o4640, mtimeMs: 1.7e12 },
    ...{ uid: 0, owner: "root", gid: 0, group: "root", target: null, xattrs: { "user.k": "v" } },
  });
  const link = { type: "symlink", target: "f", owner: "user", group: "5" };
  expect(await unwrap(files.stat("/m/link"))).toMatchObject(link);
  expect((await unwrap(files.stat("/m/link", { followSymlinks: true }))).size).toBe(3);

  await unwrap(files.rename("/m/f", "/m/new/g"));
  const paths = async (depth?: number) =>
    (await unwrap(files.list("/m", { depth }))).map((each) => each.path).join(" ");
  expect(await paths()).toBe("/m/link /m/new /m/sub");
  expect(await paths(Infinity)).toBe("/m/link /m/new /m/new/g /m/sub /m/sub/deep");

  await sh(shared.sandbox, "ln -s /etc /m/sub/etc");
  expect(await codeOf(files.remove("/m", { recursive: false }))).toBe("already_exists");
  await unwrap(files.remove("/m"));
  expect(await codeOf(files.remove("/m"))).toBe("not_found");
  await unwrap(files.remove("/m", { force: true }));
  await unwrap(files.stat("/etc/passwd"));
});

test("acts as a user, or for one", async () => {
  const { files } = shared.sandbox;
  const user = "user";
  await unwrap(files.write("/secret", "s", { mode: 0o600 }));
  expect(await codeOf(files.read("/secret", { user }))).toBe("permission_denied");
  expect(await codeOf(files.write("/etc/new", "", { user }))).toBe("permission_denied");
  expect(await codeOf(files.stat("/", { user: "stranger" }))).toBe("not_found");
  await unwrap(files.write("/tmp/u/own", Readable.from(["x"]), { user }));
  await unwrap(files.write("/etc/u/given", "", { user, privileged: true }));

  const guest = guestOf(shared);
  const { defaults } = guest;
  onTestFinished(() => void (guest.defaults = defaults));
  guest.defaults = { ...defaults, user, cwd: "/srv" };
  await unwrap(files.write("default", ""));
  const made = "/tmp/u /tmp/u/own /etc/u /etc/u/given /srv/default";
  expect(await sh(shared.sandbox, `stat -c %U:%G ${made} | uniq`)).toBe("user:user");
});

test("a tree goes up and comes back the same", async () => {
  const top = await fs.mkdtemp(join(tmpdir(), "agentenv-tree-"));
  onTestFinished(() => void execFileSync("sh", ["-c", 'chmod -R u+w "$0"; rm -r "$0"', top]));
  const inTop = (script: string) => execFileSync("sh", ["-ec", script], { cwd: top }).toString();
  inTop(`mkdir -p in/a/empty in/locked; cd in; head -c 700000 /dev/urandom > a/data; : > zero
    echo x > "$(printf 'odd \\377\\n.')"; ln a/data hard; ln -s ../nowhere a/link; echo y > locked/f
    chmod 755 zero; truncate -s 40M sparse; echo z >> sparse; touch -d @1500000000 a/data a
    chmod 555 locked`);
  const { files } = shared.sandbox;
  await unwrap(files.upload(join(top, "in"), "/tmp/up/tree", { user: "user" }));
  const summary = "cd /tmp/up/tree; stat -c '%a %U' locked; stat -c %b sparse";
  expect(await sh(shared.sandbox, summary)).toBe("555 user\n8");
  await unwrap(files.download("/tmp/up/tree", join(top, "out")));
  const describe = (folder: string) =>
    inTop(`cd ${folder}; find . -type f -printf '%p %m %n %Ts\\n' -o -printf '%p %y %l\\n' | sort`);
  expect(describe("out")).toBe(describe("in"));
  inTop("diff -r --no-dereference in out; [ $(stat -c %Y out/a) = 1500000000 ]");

  await unwrap(files.upload(join(top, "in/zero"), "/tmp/up/"));
  await unwrap(files.download("/tmp/up/zero", join(top, "one/file")));
  expect((await fs.stat(join(top, "one/file"))).mode & 0o100).toBe(0o100);
  const capped = files.download("/tmp/up/tree", join(top, "capped"), { maxBytes: 1 << 20 });
  expect(await codeOf(capped)).toBe("too_large");
  expect(await codeOf(files.download("/no/tree", join(top, "none")))).toBe("not_found");
  expect(await fs.readdir(top)).toEqual(["in", "one", "out"]);
  const missing = await failureOf(files.upload(join(top, "none"), "/x"));
  expect(missing).toMatchObject({ code: "not_found", fault: "caller" });
});

async function eventsUpTo(watcher: FileWatcher, last: string): Promise<string[]> {
  const events: string[] = [];
  while (events.at(-1) !== last) {
    const event = await unwrap(watcher.next());
    events.push(`${event?.type} ${event?.name}`);
  }
  return events;
}

test("watches a folder, and with recursive the folders that appear in it", async () => {
  const { files } = shared.sandbox;
  await unwrap(files.mkdir("/w/old"));
  await using flat = await unwrap(files.watch("/w"));
  await using deep = await unwrap(files.watch("/w", { recursive: true }));
  await sh(shared.sandbox, "cd /w; : > old/x; echo > f; chmod 600 f; mv f g; rm g");
  const own = ["create f", "write f", "chmod f", "rename f", "create g", "remove g"];
  expect(await eventsUpTo(flat, "remove g")).toEqual(own);
  expect(await eventsUpTo(deep, "remove g")).toEqual(["create old/x", ...own]);
  await unwrap(files.write("/w/s", Readable.from(["data"]), { mode: 0o600 }));
  expect(await eventsUpTo(deep, "chmod s")).toEqual(["create s", "write s", "chmod s"]);
  await sh(shared.sandbox, "cd /w; mkdir -p new/deep; : > new/deep/y");
  expect(await eventsUpTo(deep, "create new/deep/y")).toContain("create new/deep");
  await sh(shared.sandbox, "cd /w; mv new moved; : > moved/deep/z");
  await eventsUpTo(deep, "create moved/deep/z");

  await unwrap(files.remove("/w"));
  const rest = [];
  for await (const event of flat) rest.push(event);
  expect(rest.at(-1)).toMatchObject({ type: "remove", name: "", path: "/w" });
  expect(await codeOf(files.watch("/w"))).toBe("not_found");
  const idle = await unwrap(files.watch("/etc"));
  const pending = idle.next();
  await unwrap(idle.close());
  expect(await unwrap(pending)).toBeNull();
});
