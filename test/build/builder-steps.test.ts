import { afterAll, expect, test } from "vitest";
import { Sandbox, Snapshot, Template, unwrap } from "../../src/index.js";
import { failureOf } from "../support/rig.js";
import { useRig } from "../support/use-rig.js";
import { output, recorder } from "../image/support/images.js";
import { failure, Scratch } from "../image/support/tools.js";

const rig = useRig();
const scratch = new Scratch();
afterAll(scratch.remove);

test("each step is cached, and a builder is never changed", async () => {
  const site = scratch.folder({ "index.html": "page", "[odd].txt": "odd" });
  const shared = Template.from(rig.template)
    .env({ NAME: "$literal" })
    .user("user")
    .workdir("/srv/site")
    .copy(site, ".", { chown: "user" })
    .copy(`${site}/[odd].txt`, "copies/", { chmod: 0o600 })
    .copy(site, "deep/site", { chmod: 0o750 });
  const left = await unwrap(
    shared.run('echo "$NAME $ONCE" > left', { env: { ONCE: "once" } }).build({ name: "left" }),
  );
  const { onProgress, begun } = recorder();
  const right = await unwrap(
    shared.run(["touch", "/right"], { user: "root" }).build({ onProgress }),
  );
  expect(begun("step")).toEqual(["Step 7 (run touch /right)"]);
  expect([left.name, right.memoryMiB]).toEqual(["left", rig.template.memoryMiB]);

  await using sandbox = await unwrap(Sandbox.create("left", { runtime: rig.runtime }));
  const command =
    'cat left; echo "$(id -un) $ONCE"; stat -c "%n %a %U" copies/* deep deep/site index.html; ls /right; true';
  expect((await output(sandbox, command)).split("\n")).toEqual([
    "$literal once",
    "user ",
    "copies/[odd].txt 600 root",
    "deep 755 root",
    "deep/site 750 root",
    "index.html 644 user",
  ]);
});

test("start leaves a service warm and ready, also in a template built on that one", async () => {
  const serving =
    "sleep 1; cat /proc/sys/kernel/random/uuid > /tmp/id; echo up; exec httpd -f -p 8080 -h /tmp";
  const template = await unwrap(
    Template.from(rig.template)
      .start(serving, { ready: { port: 8080 } })
      .start("(sleep 1; touch /tmp/late) &", { ready: "test -e /tmp/late" })
      .build(),
  );
  const ask = async (from: Template) => {
    await using sandbox = await unwrap(Sandbox.create(from));
    return await output(sandbox, "test -e /tmp/late && wget -q -O - http://127.0.0.1:8080/id");
  };
  const id = await ask(template);
  expect([id.length, await ask(template)]).toEqual([36, id]);
  expect(await ask(await unwrap(Template.from(template).env({ MORE: "1" }).build()))).toHaveLength(
    36,
  );
});

test("a service that dies or is never ready, and a step that times out, fail the build", async () => {
  const base = Template.from(rig.template);
  const died = await failureOf(
    base.start("echo no config >&2; exit 2", { ready: { port: 1 } }).build({ keepFailed: true }),
  );
  await using kept = await unwrap(Sandbox.create(died.snapshotId!, { runtime: rig.runtime }));
  expect(await unwrap(kept.logs())).toBe("no config\n");
  expect(died).toMatchObject({ ...failure("build_failed", "no config"), result: { exitCode: 2 } });
  const late = await failureOf(base.start("sleep 99", { ready: "false", timeoutMs: 500 }).build());
  expect(late).toMatchObject(failure("build_failed", "not ready within 500 ms"));
  const slow = await failureOf(base.run("sleep 99", { timeoutMs: 100 }).build());
  expect(slow).toMatchObject(failure("build_failed", "Step 1 (run sleep 99) timed out"));
  expect(slow.snapshotId).toBeUndefined();

  const abort = new AbortController();
  const options = { signal: abort.signal, onOutput: () => abort.abort() };
  expect(await failureOf(base.run("echo; sleep 99").build(options))).toMatchObject({
    code: "aborted",
  });
});

test("keepFailed gives the guest of a failed step, with its folder, user and variables", async () => {
  const step = "echo half > made; env sleep 99 >/dev/null 2>&1 & exit 4";
  const builder = Template.from(rig.template).run(step, {
    env: { A: "1" },
    user: "user",
    cwd: "/tmp",
  });
  const error = await failureOf(builder.build({ keepFailed: true }));
  expect(error).toMatchObject({ code: "build_failed", result: { exitCode: 4 } });
  const snapshot = await unwrap(Snapshot.get(error.snapshotId!, { runtime: rig.runtime }));
  await using sandbox = await unwrap(Sandbox.create(snapshot));
  expect(await output(sandbox, "echo $A $(id -un) $(cat made) $(pidof sleep | wc -w)")).toBe(
    "1 user half 1",
  );
  const changes = await unwrap(snapshot.changes({ under: "/tmp" }));
  expect(changes).toContainEqual({ path: "/tmp/made", kind: "added", type: "file" });
});

test("a mistake throws nothing, and is reported by build", async () => {
  const base = Template.from(rig.template);
  for (const [builder, code, why] of [
    [base.run([]), "invalid_argument", "command of run"],
    [base.run("true", { timeout: 1 } as never), "invalid_argument", '"timeout"'],
    [base.copy("a", "b", { chmod: "rwx" }), "invalid_argument", "no mode"],
    [base.copy(`${scratch.root}/absent`, "/"), "build_failed", "absent"],
    [Template.from(null as never), "invalid_argument", "a Template or a Snapshot"],
  ] as const) {
    expect(await failureOf(builder.build())).toMatchObject(failure(code, why));
  }
});
