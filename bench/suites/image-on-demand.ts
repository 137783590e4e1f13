/** How much of an OverlayBD-native image is fetched by the end of its first Python command. */
import { randomBytes } from "node:crypto";
import { Readable } from "node:stream";
import { Runtime, Sandbox, Template, unwrap, type Progress } from "../../src/index.js";
import { debianImage } from "../../test/support/debian-image.js";
import { benchRegistry, seconds, warmRuntime } from "../images/bench-registry.js";
import type { Suite } from "../report.js";

const MiB = 2 ** 20;

function* noise(mib: number): Generator<Buffer> {
  for (let count = 0; count < mib; count++) yield randomBytes(MiB);
}

const suite: Suite = async (report, { quick }) => {
  await using bench = await benchRegistry();
  const { scratch, front, host } = bench;
  const sizes = new Map<string, number>();
  const total = () => [...sizes.values()].reduce((sum, size) => sum + size, 0);
  const onProgress = ({ phase, item, totalBytes }: Progress) =>
    phase === "push" && sizes.set(item!, totalBytes!);
  let debianBytes: number;
  {
    await using runtime = await unwrap(Runtime.open({ home: scratch.folder() }));
    const template = await unwrap(Template.fromImage(await debianImage(), { runtime }));
    await unwrap(template.snapshot.exportImage(`${host}/big:base`, { onProgress }));
    debianBytes = total();
    await using sandbox = await unwrap(Sandbox.create(template));
    for (let file = 0; file < (quick ? 4 : 16); file++) {
      await unwrap(sandbox.files.write(`/opt/data/${file}`, Readable.from(noise(64))));
    }
    await unwrap(sandbox.exec("sync; echo 1 > /proc/sys/vm/drop_caches"));
    await using snapshot = await unwrap(sandbox.snapshot({ wait: "usable" }));
    await unwrap(snapshot.exportImage(`${host}/big:1`, { onProgress }));
  }

  await using runtime = await warmRuntime(scratch);
  report.on(runtime.info);
  let sandbox: Sandbox | undefined;
  const took = await seconds(async () => {
    const template = await unwrap(Template.fromImage(`${front.host}/big:1`, { runtime }));
    sandbox = await unwrap(Sandbox.create(template));
    await unwrap(
      sandbox.exec(["python3", "-c", "import json; print(json.dumps(1))"], { check: true }),
    );
  });
  const { bytes, requests } = front;
  await sandbox?.kill();
  report.figure(
    "the image in the registry: Debian with Python, and random data",
    total() / MiB,
    "MiB",
  );
  report.figure("of which Debian with Python", debianBytes / MiB, "MiB");
  report.figure("from fromImage to the end of the first Python command", took, "s");
  report.figure(`fetched by then, in ${requests.length} requests`, bytes / MiB, "MiB");
  report.target("fetched over the image's size", bytes / total(), { atMost: 0.15 });
};

export default suite;
