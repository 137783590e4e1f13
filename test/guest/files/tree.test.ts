import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { expect, test } from "vitest";
import { applyTree, readTree, type TreeEntry } from "../../../src/guest/tree.js";
import { sh } from "../../support/guest-tools.js";
import { guestOf, useSandbox } from "../support.js";

const shared = useSandbox();
const bytes = (text: string) => Buffer.from(text, "latin1");
const base = { uid: 0, gid: 0, mtimeNs: 1_000_000_000_123_456_789n, xattrs: [] };
const entry = (type: string, path: string, more = {}) =>
  ({ ...base, mode: 0o755, type, path: bytes(path), ...more }) as TreeEntry;
const file = (path: string, data: string | Buffer = "", more = {}) =>
  entry("file", path, { size: data.length, body: Readable.from([Buffer.from(data)]), ...more });
const folder = (path: string, more = {}) => entry("directory", path, more);
const symlink = (path: string, to: string) => entry("symlink", path, { target: bytes(to) });
const hardlink = (path: string, to: string) => entry("hardlink", path, { target: bytes(to) });

/** Applies each list as one layer, then runs `script` there. */
async function layered(at: string, layers: TreeEntry[][], script: string): Promise<string> {
  for (const layer of layers) await applyTree(guestOf(shared), at, layer);
  return sh(shared.sandbox, `cd ${at}; ${script}`);
}

const LIST = "echo $(find . -mindepth 1 | cut -c3- | sort)";

test("keeps owners, setuid bits, capabilities, devices, holes, times and odd names", async () => {
  const capability = Buffer.from("0100000200200000000000000000000000000000", "hex");
  const xattrs = [
    [bytes("security.capability"), capability],
    [bytes("user.binary"), Buffer.of(0, 255, 128)],
  ];
  const sparse = Buffer.concat([Buffer.alloc(1 << 20), Buffer.of(1), Buffer.alloc(1 << 20)]);
  const entries = () => [
    folder("", { mode: 0o711 }),
    entry("block", "block", { major: 259, minor: 70_000 }),
    folder("d", { mode: 0o3775, gid: 9, mtimeNs: -1_500_000_000n }),
    file(`d/${"n".repeat(255)}`),
    file("d/\xff\xfe", "odd"),
    entry("fifo", "fifo"),
    entry("symlink", "link", { target: bytes("\xff"), uid: 5, mode: 0o777 }),
    file("ping", "x", { mode: 0o6755, uid: 3_000_000, gid: 3_000_001, xattrs }),
    file("sparse", sparse),
  ];
  const script =
    "stat -c '%a %u %g %Y' ping; stat -c '%t %T' block; stat -c '%s %b' sparse; " +
    "helper xattr ping security.capability";
  expect(await layered("/faithful", [entries()], script)).toBe(
    `6755 3000000 3000001 1000000000\n103 11170\n2097153 8\n${capability.toString("hex")}`,
  );

  const flatten = async (tree: AsyncIterable<TreeEntry> | TreeEntry[]) => {
    const all = [];
    for await (const each of tree) {
      const body = each.type === "file" && (await buffer(each.body)).toString("base64");
      if ("xattrs" in each) each.xattrs = each.xattrs.toSorted((a, b) => a[0].compare(b[0]));
      all.push({ ...each, body });
    }
    return all.sort((a, b) => a.path.compare(b.path));
  };
  expect(await flatten(readTree(guestOf(shared), "/faithful"))).toEqual(await flatten(entries()));
});

test("whiteouts and opaque folders remove what is below, and spare their own layer", async () => {
  const lower = ["gone/a", "both/old", "o/old", "o/sub/old", "o/other/old", "stays"];
  const upper = [
    entry("whiteout", "gone"),
    entry("whiteout", "never/there"),
    file("both/new"),
    entry("whiteout", "both"),
    file("o/sub/early"),
    entry("opaque", "o"),
    file("o/late"),
  ];
  expect(await layered("/white", [lower.map((path) => file(path)), upper], LIST)).toBe(
    "both both/new o o/late o/sub o/sub/early stays",
  );
});

test("files and folders replace each other, and a replaced file's other names stay", async () => {
  const lower = [
    file("a/inner"),
    file("b"),
    file("c", "old"),
    hardlink("c2", "c"),
    symlink("d", "a"),
  ];
  const upper = [file("a"), folder("b"), file("c", "new"), hardlink("c3", "./c2"), folder("d")];
  const script = "stat -c '%F %h' a b c c3 d; cat c c2";
  expect(await layered("/swap", [lower, upper], script)).toBe(
    "regular empty file 1\ndirectory 2\nregular file 1\nregular file 2\ndirectory 2\nnewold",
  );
});

test("writes through linked folders, also dangling ones, and keeps folders' times", async () => {
  const lower = [folder("usr"), file("usr/old"), symlink("lib", "usr"), symlink("run", "var/run")];
  const upper = [file("lib/new"), file("run/pid"), entry("opaque", "usr")];
  expect(await layered("/through", [lower, upper], `${LIST}; stat -c %Y usr`)).toBe(
    "lib run usr usr/new var var/run var/run/pid\n1000000000",
  );
});

test("a folder that is there takes its new attributes, except in a merge", async () => {
  const old = [folder("d", { mode: 0o700, xattrs: [[bytes("user.old"), bytes("1")]] })];
  const script = "stat -c %a d; helper xattr d user.old; :";
  expect(await layered("/again", [old, [folder("d"), symlink("l", "d")]], script)).toBe("755");
  const merge = (entries: TreeEntry[]) =>
    applyTree(guestOf(shared), "/again", entries, { merge: true });
  await merge([folder("d", { mode: 0o500 }), folder("l"), file("l/f")]);
  expect(await layered("/again", [], `stat -c %a d; ${LIST}`)).toBe("755\nd d/f l");
  await expect(merge([file("d")])).rejects.toThrow(/"d".*it is a folder/);
});

test("takes a path that is longer than PATH_MAX", async () => {
  const path = `${`${"p".repeat(200)}/`.repeat(25)}end`;
  await applyTree(guestOf(shared), "/long", [file(path, "deep")]);
  let last;
  for await (const each of readTree(guestOf(shared), "/long")) last = each.path.toString();
  expect(last).toBe(path);
});

test.each([
  ["leads out of the root", () => file("a/../../x")],
  ["leads out of the root", () => hardlink("h", "../x")],
  ["would replace the root", () => file("./")],
  ["shorter than its size", () => file("f", "x", { size: 2 })],
  ["out of range", () => file("f", "", { uid: 2 ** 32 })],
  ['at "h": no such file', () => hardlink("h", "missing")],
])("refuses an entry (%s)", async (words, make) => {
  await expect(applyTree(guestOf(shared), "/bad", [make()])).rejects.toThrow(words);
});

test("stops pulling from an endless source when the guest fails", async () => {
  const endless = (function* () {
    yield hardlink("h", "missing");
    for (;;) yield file("f", "data");
  })();
  await expect(applyTree(guestOf(shared), "/bad", endless)).rejects.toThrow("no such file");
});
